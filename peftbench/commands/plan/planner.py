"""What a plan assumes of the hardware, and the memory and speed of any layout on it."""

import argparse
import bisect
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from peftbench.core.derived import averages_after_backward, checkpointed_count, job_size, shard_count
from peftbench.core.environment import new_report
from peftbench.core.file_account import record_config_file
from peftbench.core.flags import Json
from peftbench.core.hardware import GPUS, Gpu
from peftbench.core.keep_gathered import RESERVE_BYTES, USED_SHARE
from peftbench.core.model.config import Config
from peftbench.core.model.describe import Blueprint, draw_blueprint
from peftbench.core.model.flops import Flops
from peftbench.core.model.linear_attention import has_fla, runs_stock_delta_rule
from peftbench.core.options import FAST_EXTRAS, Options, altered
from peftbench.core.parallel.traffic import bytes_sent, count_traffic
from peftbench.core.result import Report
from peftbench.core.spare_memory import Extras
from peftbench.core.text import those_that_apply

from .estimate import Estimate, new_estimate, traceable
from .links import HOP_SECONDS, Links
from .strategies import family, strategy_name

HEADROOM = 0.05  # Of the peak, for the allocator's gaps and the estimate's error.
RUNTIME_BYTES = 0.75 * 2**30  # Assumed for CUDA's context, and as much again for NCCL.
LARGEST_BATCH = 1024


@dataclass(frozen=True)
class Planner:
    own: argparse.Namespace  # This command's own options.
    links: Links
    memory_bytes: int
    compute_rate: float | None  # Tokens/s on one GPU, if that is known.
    model: Any
    config: Config
    estimates: dict[Any, Estimate] = field(default_factory=dict)
    blueprint: Blueprint | None = None  # That of the job as given, which has `model` and `config`.
    extras: Extras = field(default_factory=Extras)

    def row(self, job: Options) -> Json:
        """A row of the plan's table. What only fills spare memory is in its peak, and has no say in what fits."""
        layout = {"gpus": job_size(job), "strategy": strategy_name(job), "shard_size": shard_count(job)}
        lean = self.memory(self.lean(job))
        job = self.keeping_what_fits(self.as_run(job))
        kept = {name: getattr(job, name) for name in FAST_EXTRAS} | {"keep_gathered": job.keep_gathered or 0}
        components = self.estimate(job).peak_of(job)(job.mbs)
        peak = {"peak_bytes": sum(components.values()), "by_component": components}
        return layout | kept | lean | peak | {"lean_peak_bytes": lean["peak_bytes"]} | self.speed(job)

    def as_run(self, job: Options) -> Options:
        """With what --fast would add to it on this card."""
        return self.extras.added_to(job, self.memory_bytes)

    def lean(self, job: Options) -> Options:
        job = self.extras.taken_from(job)
        return altered(job, keep_gathered=None) if job.keep_gathered == "auto" else job

    def keeping_what_fits(self, job: Options) -> Options:
        """With a number in place of --keep-gathered auto."""
        if job.keep_gathered != "auto":
            return job
        sharded = altered(job, keep_gathered=None)
        peak = sum(self.estimate(job).peak_of(sharded)(job.mbs).values())
        return altered(job, keep_gathered=self.blocks_that_fit(job, peak))

    def blocks_that_fit(self, job: Options, peak: int) -> int:
        """By the rule of a run's --keep-gathered auto. `peak` is the job's with none kept."""
        room = USED_SHARE * self.margin(peak, job) - RESERVE_BYTES
        rest, *blocks = self.estimate(job).group_bytes
        gathered_share = 1 - 1 / shard_count(job)
        return last_that_holds(lambda count: gathered_share * (rest + count * max(blocks)) <= room, len(blocks))

    def estimate(self, job: Options) -> Estimate:
        """The first job of each family is traced."""
        if family(job) not in self.estimates:
            self.estimates[family(job)] = new_estimate(self.model, self.config, job)
        return self.estimates[family(job)]

    def fits(self, peak: int, job: Options) -> bool:
        return self.margin(peak, job) >= 0

    def margin(self, peak: int, job: Options) -> float:
        """The bytes that are left over, or missing if it is negative."""
        runtime_bytes = RUNTIME_BYTES if job.strategy == "auto" else 2 * RUNTIME_BYTES
        return self.memory_bytes - peak * (1 + HEADROOM) - runtime_bytes

    def memory(self, job: Options) -> Json:
        components_at = self.estimate(job).peak_of(job)
        components = components_at(job.mbs)
        peak = sum(components.values())
        limit = max(LARGEST_BATCH, job.mbs)
        largest = last_that_holds(lambda rows: self.fits(sum(components_at(rows).values()), job), limit)
        return {
            "peak_bytes": peak,
            "by_component": components,
            "fits": self.fits(peak, job),
            "margin_bytes": math.floor(self.margin(peak, job)),
            "largest_mbs": largest,
            "larger_may_fit": largest == limit,
        }

    def speed(self, job: Options) -> Json:
        traffic = count_traffic(self.estimate(job).groups, job)
        tokens = job.mbs * job.seq_length * job.grad_acc_steps
        link_seconds = self.links.seconds(traffic, job)
        link_rate = tokens / link_seconds if link_seconds else None
        without_overlap = None
        with_full_overlap = None
        if self.compute_rate:
            without_overlap = tokens / (tokens / self.compute_rate + link_seconds)
            with_full_overlap = min(self.compute_rate, link_rate or math.inf)
        if averages_after_backward(job):  # Nothing is left to run beside the all-reduce.
            with_full_overlap = without_overlap
        return {
            "bytes_per_step": bytes_sent(traffic),
            "link_seconds_per_step": link_seconds,
            "link_tokens_per_second_per_gpu": link_rate,
            "compute_tokens_per_second_per_gpu": self.compute_rate,
            "tokens_per_second_per_gpu_low": without_overlap,
            "tokens_per_second_per_gpu_high": with_full_overlap,
        }


def last_that_holds(holds: Callable[[int], bool], limit: int) -> int:
    """From 1 to `limit`, by bisection. It is 0 if none does."""
    return bisect.bisect(range(1, limit + 1), False, key=lambda count: not holds(count))


def card_of(own: argparse.Namespace, kind: str) -> Gpu:
    """With the figures that the user gives in place of its own."""
    gpu = GPUS[kind]
    if tflops := getattr(own, "peak_tflops", None):  # Released callers may make their own `own`.
        gpu = replace(gpu, float32_tflops=tflops) if own.asks_for_float32 else replace(gpu, bfloat16_tflops=tflops)
    return replace(gpu, memory_gib=own.gpu_memory or gpu.memory_gib, link_speed=own.link_speed or gpu.link_speed)


def links_of(own: argparse.Namespace, gpu: Gpu) -> Links:
    return Links(own.gpus_per_node, gpu.link_speed * 1e9, own.network_speed * 1e9)


def make_planner(own: argparse.Namespace, job: Options, result: Json) -> Planner:
    """It also records in the result the model, what it assumes, and where that falls short."""
    gpu = card_of(own, own.gpu)
    recipe, not_traced = traceable(job)
    report = new_report(job, quiet=True)
    blueprint = draw_blueprint(recipe, report)
    mfu = assumed_mfu(own, job)
    compute_rate = own.one_gpu_rate if mfu is None else rate_at_mfu(mfu, gpu, blueprint, job, report)
    warn_about_limits(job, mfu is not None, report)
    warn_about_delta_rule(blueprint.model, job, report)
    links = links_of(own, gpu)
    memory_bytes = round(gpu.memory_gib * 2**30)
    record_config_file(job, report)
    result["config_file"] = report.result["config_file"]
    result["not_traced"] = not_traced
    result["model"] = blueprint.section
    result["assumptions"] = {
        "gpu": own.gpu,
        "memory_bytes": memory_bytes,
        "mfu": mfu,
        **asdict(links),
        "hop_seconds": HOP_SECONDS,
        "headroom": HEADROOM,
        "runtime_bytes": round(RUNTIME_BYTES),
    }
    result["warnings"] += report.result["warnings"]
    extras = getattr(own, "extras", Extras())  # Released callers may make their own `own`.
    return Planner(
        own, links, memory_bytes, compute_rate, blueprint.model, blueprint.config, blueprint=blueprint, extras=extras
    )


def assumed_mfu(own: argparse.Namespace, job: Options) -> float | None:
    """None if a measured speed is given."""
    if own.one_gpu_rate:
        return None
    if own.mfu:
        return own.mfu
    is_stock_eager = job.jit_backend == "eager" and job.kernels == "stock"
    return 0.4 if is_stock_eager else 0.5


def recomputed_share(job: Options, layers: int) -> float:
    """Of the blocks."""
    return checkpointed_count(job, layers) / layers


def rate_at_mfu(mfu: float, gpu: Gpu, blueprint: Blueprint, job: Options, report: Report) -> float | None:
    """Tokens/s on one GPU, or None with a warning if the model's FLOPs are unknown."""
    if not (isinstance(blueprint.flops, Flops) and isinstance(blueprint.forward_flops, Flops)):
        report.warn("compute_unknown", f"The speed of compute is unknown: {blueprint.flops}. Give --one-gpu-rate.")
        return None
    flops_per_token = blueprint.flops.per_token(job.seq_length)
    if job.gradient_checkpointing:
        recomputed = recomputed_share(job, blueprint.section["layers"])
        flops_per_token += recomputed * blueprint.forward_flops.per_token(job.seq_length)
    return mfu * (gpu.rate(job.dtype) or 0) / flops_per_token


def warn_about_limits(job: Options, assumes_mfu: bool, report: Report) -> None:
    if assumes_mfu and job.mbs * job.seq_length < 1024 and not job.cuda_graphs:
        message = "Under about 1,000 tokens a micro-batch, a GPU may wait for launches and miss the assumed MFU."
        report.warn("small_batch", f"{message} Raise --mbs or --seq-length, or give --one-gpu-rate.")
    if assumes_mfu and job.fp8:
        report.warn("fp8_not_timed", "The speed of compute is that of bfloat16. For FP8's, give --one-gpu-rate.")
    if job.var_seq_length or job.dataset:
        message = "Every row is taken to be full, so memory is the worst case."
        report.warn("full_rows", f"{message} With shorter rows, the link allows fewer tokens.")
    if job.method == "qlora":
        message = "The speeds leave out the decoding of NF4."
        if job.kernels != "fused":  # The trace sees what the fused kernels decode, but not inside bitsandbytes' call.
            message += " The memory leaves out one decoded weight."
        report.warn("nf4_not_timed", f"{message} Give --one-gpu-rate.")
    if job.activation_offload:
        message = "The speeds leave out --activation-offload's copies, and the fit leaves out host memory."
        report.warn("offload_not_timed", f"{message} Measure it with --simulate-world-size.")
    untimed = {"DoRA's norms": job.use_dora and job.method != "full", f"{job.optim}'s updates": job.optim != "adamw"}
    if assumes_mfu and (parts := those_that_apply(untimed)):
        message = f"The speeds leave out {' and '.join(parts)}, which take as long at any batch size."
        report.warn("recipe_not_timed", f"{message} Give --one-gpu-rate.")
    if job.cpu_offload:
        message = "The speeds leave out --cpu-offload's copies and host optimizer, and the fit leaves out host memory."
        report.warn("offload_not_timed", f"{message} Measure it with --simulate-world-size.")


def warn_about_delta_rule(model: Any, job: Options, report: Report) -> None:
    if has_fla() and runs_stock_delta_rule(model, job):
        message = "Linear attention is traced on transformers' own code, and not on flash-linear-attention's kernels."
        report.warn("linear_attention_not_traced", f"{message} Measure its memory with --simulate-world-size.")
