"""The hardware that `peftbench plan` knows, and the time that a step's collectives would take on it."""

import math
from dataclasses import dataclass

from peftbench.core.options import Options, job_size, shard_count
from peftbench.core.parallel.links import Collective

HOP_SECONDS = 5e-6  # Assumed, for each step around a ring.


@dataclass(frozen=True)
class Gpu:
    device_name: str  # As CUDA gives it, which finds its datasheet rate.
    memory_gib: float  # What a process can have, which is less than the name says.
    link_speed: float  # GB/s: an assumed bus bandwidth inside a node, about 80% of NVLink's one way or 60% of PCIe's.

    @property
    def has_fp8(self) -> bool:
        return not any(name in self.device_name for name in (" A", "3090"))  # Ampere has none.


GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", 79.2, 360),
    "h100-nvl": Gpu("NVIDIA H100 NVL", 93.1, 40),  # A bridge joins only pairs.
    "h100-pcie": Gpu("NVIDIA H100 PCIe", 79.2, 40),
    "h200": Gpu("NVIDIA H200", 139.7, 360),
    "b200": Gpu("NVIDIA B200", 178.3, 720),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 79.2, 240),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 39.4, 240),
    "a100-pcie": Gpu("NVIDIA A100 80GB PCIe", 79.2, 20),
    "l40s": Gpu("NVIDIA L40S", 44.4, 20),
    "l4": Gpu("NVIDIA L4", 22.0, 20),
    "a40": Gpu("NVIDIA A40", 44.3, 20),
    "a10": Gpu("NVIDIA A10", 22.0, 20),
    "a6000": Gpu("NVIDIA RTX A6000", 47.4, 20),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 23.5, 8),  # With no peer access, data goes through host memory.
    "rtx3090": Gpu("NVIDIA GeForce RTX 3090", 23.6, 8),
}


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
