"""Advice."""

from __future__ import annotations

import math

import numpy as np

from .options import Options, changed_options
from .result import Report


def warn_about_executors(report: Report, options: Options) -> None:
    ran = report.result["compile"]["executors"]
    no_use_for_sdpa = (
        options.device == "cpu" or options.packing or options.attn_implementation != "sdpa" or "cudnn" in ran
    )
    for name in options.thunder_executors or ():
        if name not in (*ran, "torch") and not (name == "sdpa" and no_use_for_sdpa):
            message = f"Thunder's {name} executor took no operation, so the figures say nothing about it."
            report.warn("executor_unused", f"{message} Check --dtype, and its place in --thunder-executors.")


def warn_about_steps(report: Report, options: Options) -> None:
    result = report.result
    timed = [step for step in result["steps"] if not step["warmup"]]
    seconds, slots = np.array([step["seconds"] for step in timed]), np.array([step["slots"] for step in timed])
    expected = np.polyval(np.polyfit(slots, seconds, 1), slots) if np.ptp(slots) else seconds.mean()
    if (spread := np.std(seconds - expected) / seconds.mean()) > 0.1:
        report.warn(
            "unsteady_steps",
            f"Step times vary by {spread:.0%} (slowest: step {timed[seconds.argmax()]['step']}). If the first steps "
            "are the slow ones, raise --skip-iters; otherwise stop other work on this machine, or raise --max-steps.",
        )
    if recompiles := result["compile"]["recompiles_while_timed"]:
        report.warn(
            "recompiled_while_timed",
            f"{recompiles} graph(s) were compiled during the timed steps, so the speed is understated. "
            "Raise --skip-iters; TORCH_LOGS=recompiles shows the cause.",
        )
    if (padding := 1 - sum(step["tokens"] for step in timed) / slots.sum()) > 0.5:
        remedy = "Lower --mbs" if options.var_seq_length else "Use --packing or --var-seq-length"
        report.warn(
            "mostly_padding",
            f"{padding:.0%} of the slots are padding, which is timed but not counted. {remedy}, or lower --seq-length.",
        )
    if bad := [s["step"] for s in result["steps"] if not math.isfinite(s["loss"] + (s["grad_norm"] or 0))]:
        report.warn(
            "loss_not_finite",
            f"The loss or gradient is not finite from step {bad[0]}, and such values run at another speed. "
            "Lower --lr, or run --check.",
        )
    wall = result["timing"]["timed_wall_seconds"]
    if result["status"] == "ok" and abs(wall - seconds.sum()) > 0.02 * wall + 0.02:
        report.warn(
            "clocks_disagree",
            f"The steps add up to {seconds.sum():.3f} s, but the wall clock says {wall:.3f} s. Distrust this run; "
            "repeat it on an idle machine.",
        )


def warn_about_idle_flags(o: Options, report: Report) -> None:
    """A warning and not a refusal, so that one command line can serve a comparison of methods or backends."""
    changed, tokenizer = changed_options(o), (report.result["data"] or {}).get("tokenizer")
    for when, applies, names in (
        ("with --method full", o.method == "full", "lora_rank lora_alpha lora_dropout lora_targets adapter_dtype"),
        ("with --forward-only", o.forward_only, "lr lora_dropout"),
        ("without a compiler", o.jit_backend == "eager", "compile_scope"),
        ("without FSDP2", o.strategy != "fsdp2", "prefetch"),
        ("with no gradients to reduce", o.strategy == "auto" or o.forward_only, "reduce_dtype"),
        ("on one rank", o.devices == 1, "stall_timeout"),
        ("on a CPU", o.device == "cpu", "cpu_offload"),
        ("on token ids", tokenizer is None, "tokenizer"),
    ):
        for name in names.split():
            if applies and name in changed:
                report.warn("flag_unused", f"--{name.replace('_', '-')} has no effect {when}. Drop it.")
    if o.kernels == "fused" and o.adapter_dtype != o.dtype:
        message = f"The adapters are kept in {o.adapter_dtype}, but the fused route computes them in {o.dtype}."
        report.warn("adapters_cast", f"{message} Drop --adapter-dtype or --kernels fused.")
