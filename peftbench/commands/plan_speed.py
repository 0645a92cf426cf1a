"""The hardware that `peftbench plan` knows, and the time that a step's collectives would take on it."""

import math
from dataclasses import dataclass

from peftbench.core.derived import job_size, shard_count
from peftbench.core.hardware import GPUS, Gpu
from peftbench.core.options import Options
from peftbench.core.parallel.traffic import Collective

HOP_SECONDS = 5e-6  # Assumed, for each step around a ring.


__all__ = ["GPUS", "HOP_SECONDS", "Gpu", "Links"]


@dataclass(frozen=True)
class Links:
    gpus_per_node: int
    link_bytes_per_second: float
    network_bytes_per_second: float  # For a whole node.

    def seconds(self, traffic: list[Collective], job: Options) -> float:
        """A ring runs at the speed of its slowest hop. The rings that leave a node share its network."""
        total, shards = 0.0, shard_count(job)
        for one in traffic:
            stride = shards if one.kind == "all_reduce" else 1  # The distance between the members of a ring.
            speed, span = self.link_bytes_per_second, one.ranks * stride
            if job_size(job) > self.gpus_per_node and self.gpus_per_node % span:
                speed = min(speed, self.network_bytes_per_second / min(stride, self.gpus_per_node))
            hops = 2 * math.ceil(math.log2(one.ranks)) if one.kind == "all_reduce" else one.ranks - 1  # NCCL's tree.
            total += one.sent / speed + one.count * hops * HOP_SECONDS
        return total
