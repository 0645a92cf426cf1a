"""Released names. The code is in `plan.links` and `core.hardware`."""

from peftbench.core.hardware import GPUS, Gpu

from .plan.links import HOP_SECONDS, Links

__all__ = ["GPUS", "HOP_SECONDS", "Gpu", "Links"]
