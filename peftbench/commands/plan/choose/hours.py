"""From the work of a step to a range of hours, which is as wide as the evidence for it is thin."""

import math
from dataclasses import dataclass

from peftbench.core.options import Options
from peftbench.core.text import those_that_apply

from .speed import Work

# By its basis, how far the true speed is taken to lie from the estimate, either way. See docs/guide/cost.md.
SPREADS = {"measured": 0.03, "calibrated": 0.14, "scaled": 0.14, "extrapolated": 0.25, "datasheet": 0.35, "rough": 0.6}
LINK_SPREAD = 0.35
HOST_RANGE = (0.3, 1.5)  # Of the time to launch kernels, which depends on the CPU.


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @property
    def middle(self) -> float:
        return math.sqrt(self.low * self.high)

    def times(self, factor: float, error: float = 0) -> "Range":
        """`error` is that of the factor, as a share."""
        return Range(self.low * factor * max(1 - error, 0.01), self.high * factor * (1 + error))


def around(seconds: float, spread: float) -> Range:
    """`spread` is that of the speed."""
    return Range(seconds / (1 + spread), seconds / (1 - spread))


def step_seconds(work: Work, link_seconds: float, basis: str, correction: float = 1, overlaps: bool = True) -> Range:
    """From a link that hides behind the kernels, if it `overlaps`, to one that does not. `correction` is measured."""
    gpu = around(correction * work.gpu_seconds(), SPREADS[basis])
    link = around(link_seconds, LINK_SPREAD)
    quick_host, slow_host = (share * work.host_seconds for share in HOST_RANGE)
    least = max(gpu.low, link.low) if overlaps else gpu.low + link.low
    return Range(max(least, quick_host), max(gpu.high + link.high, slow_host))


def uncalibrated_parts(job: Options, has_linear_attention: bool) -> list[str]:
    """What no kept measurement covers, or the terms are known to miss."""
    return those_that_apply(
        {
            "Thunder": "thunder" in job.jit_backend,
            f"--kernels {job.kernels}": job.kernels not in ("stock", "fused"),
            job.dtype: job.dtype != "bfloat16",
            "float32 adapters": job.dtype == "bfloat16" and job.adapter_dtype == "float32",
            "DoRA": job.use_dora,
            job.optim: job.optim != "adamw",
            "--cpu-offload": job.cpu_offload,
            "--forward-only": job.forward_only,
            f"--sdpa-backend {job.sdpa_backend}": job.sdpa_backend != "auto",
            "eager attention": job.attn_implementation == "eager" and job.kernels != "fused",
            "linear attention without the fused kernels": has_linear_attention and job.kernels != "fused",
        }
    )
