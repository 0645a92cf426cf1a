"""The GPUs that MFU and `peftbench plan` know."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    device_name: str  # As CUDA gives it.
    memory_gib: float  # What a process can have, which is less than the name says.
    link_speed: float  # GB/s: an assumed bus bandwidth inside a node, about 80% of NVLink's one way or 60% of PCIe's.
    bfloat16_tflops: float = 0  # Dense, from the datasheet.
    float32_tflops: float = 0  # Without TF32.
    same_rates: tuple[str, ...] = ()  # The names of other cards that have these two rates.

    @property
    def has_fp8(self) -> bool:
        return not any(name in self.device_name for name in (" A", "3090"))  # Ampere has none.


GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", 79.2, 360, 989.4, 66.9),
    "h100-nvl": Gpu("NVIDIA H100 NVL", 93.1, 40, 835.5, 60.0, ("NVIDIA H200 NVL",)),  # A bridge joins only pairs.
    "h100-pcie": Gpu("NVIDIA H100 PCIe", 79.2, 40, 756.0, 51.2),
    "h200": Gpu("NVIDIA H200", 139.7, 360, 989.4, 66.9),
    "b200": Gpu("NVIDIA B200", 178.3, 720, 2250.0, 75.0),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 79.2, 240, 312.0, 19.5),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 39.4, 240, 312.0, 19.5),
    "a100-pcie": Gpu("NVIDIA A100 80GB PCIe", 79.2, 20, 312.0, 19.5, ("NVIDIA A100-PCIE-40GB",)),
    "l40s": Gpu("NVIDIA L40S", 44.4, 20, 362.05, 91.6),
    "l4": Gpu("NVIDIA L4", 22.0, 20, 121.0, 30.3),
    "a40": Gpu("NVIDIA A40", 44.3, 20, 149.7, 37.4),
    "a10": Gpu("NVIDIA A10", 22.0, 20, 125.0, 31.2),
    "a6000": Gpu("NVIDIA RTX A6000", 47.4, 20, 154.8, 38.7),
    # These two have no peer access, so data goes through host memory.
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 23.5, 8, 165.2, 82.6),
    "rtx3090": Gpu("NVIDIA GeForce RTX 3090", 23.6, 8, 71.0, 35.6),
}


def datasheet_rate(device_name: str, dtype: str) -> float | None:
    """Dense FLOP/s, or None for a device that is not in the table. Hyphens in its name count as spaces."""
    for gpu in GPUS.values():
        names = [name.replace("-", " ") for name in (gpu.device_name, *gpu.same_rates)]
        if device_name.replace("-", " ") in names:
            return (gpu.float32_tflops if dtype == "float32" else gpu.bfloat16_tflops) * 1e12
    return None
