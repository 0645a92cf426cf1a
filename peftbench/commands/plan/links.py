"""The time that a step's collectives would take."""

import math
from dataclasses import dataclass

from peftbench.core.derived import job_size, shard_count
from peftbench.core.options import Options
from peftbench.core.parallel.traffic import Collective

HOP_SECONDS = 5e-6  # Assumed, for each step around a ring.


@dataclass(frozen=True)
class Links:
    gpus_per_node: int
    link_bytes_per_second: float
    network_bytes_per_second: float  # For a whole node.

    def seconds(self, traffic: list[Collective], job: Options) -> float:
        total = 0.0
        for collective in traffic:
            latency = collective.count * hop_count(collective) * HOP_SECONDS
            total += collective.sent / self.ring_speed(collective, job) + latency
        return total

    def ring_speed(self, collective: Collective, job: Options) -> float:
        """A ring runs at the speed of its slowest hop. The rings that leave a node share its network."""
        stride = shard_count(job) if collective.kind == "all_reduce" else 1  # The distance between a ring's members.
        span = collective.ranks * stride
        stays_in_node = job_size(job) <= self.gpus_per_node or self.gpus_per_node % span == 0
        if stays_in_node:
            return self.link_bytes_per_second
        rings_leaving = min(stride, self.gpus_per_node)
        return min(self.link_bytes_per_second, self.network_bytes_per_second / rings_leaving)


def hop_count(collective: Collective) -> int:
    if collective.kind == "all_reduce":
        return 2 * math.ceil(math.log2(collective.ranks))  # Up and down NCCL's tree.
    return collective.ranks - 1
