"""Warnings about a run's flags and steps, and what to try when it fails."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .command_line import changed_options
from .derived import ampere_flags, checkpointed_count, job_size, shard_count
from .flags import flag_name
from .options import Options, altered
from .result import CheckSection, ModelSection, Report, StepRecord, WarningRecord, timed_steps
from .text import check_text, size_text, those_that_apply
from .validation import would_be_refused

UNSTEADY_SPREAD = 0.1
MOSTLY_PADDING = 0.5
EXECUTOR_MODULES = {"cudnn": ("cudnn",), "nvfuser": ("nvfuser_direct", "nvfuser")}  # Those that Thunder looks for.


def has_no_attention_kernel(o: Options) -> bool:
    """Attention is then matmuls and a softmax, which a checkpoint cannot tell from others."""
    return o.kernels != "fused" and (o.attn_implementation == "eager" or o.sdpa_backend == "math")


def warn_about_idle_flags(o: Options, report: Report) -> None:
    """A warning and not a refusal, so that one command line can serve a comparison of methods or backends."""
    changed = changed_options(o)
    data = report.result["data"]
    for when, applies, names in (
        ("with --method full", o.method == "full", "lora_rank lora_alpha lora_dropout lora_targets adapter_dtype"),
        ("with --method full", o.method == "full", "use_dora use_rslora modules_to_save"),
        ("with --forward-only", o.forward_only, "lr lora_dropout"),
        ("with --forward-only", o.forward_only, "lr_scheduler warmup_steps optim weight_decay max_grad_norm"),
        ("in float32", o.dtype == "float32" and not o.config, "autocast"),
        ("with eager or math attention", has_no_attention_kernel(o), "keep_attention keep_attention_blocks"),
        ("without a compiler", o.jit_backend == "eager", "compile_scope"),
        ("without FSDP2", o.strategy != "fsdp2", "prefetch"),
        ("with no gradients to reduce", o.strategy == "auto" or o.forward_only, "reduce_dtype"),
        ("on one rank", o.devices == 1, "stall_timeout"),
        ("on a CPU", o.device == "cpu", "cpu_offload"),
        ("on token ids", data is None or data["tokenizer"] is None, "tokenizer"),
    ):
        for name in names.split():
            if applies and name in changed:
                report.warn("flag_unused", f"{flag_name(name)} has no effect {when}. Drop it.")
    if o.warmup_steps and o.lr_scheduler == "constant" and not o.forward_only:
        report.warn(
            "flag_unused",
            "--warmup-steps has no effect with --lr-scheduler constant, as in transformers. Use constant_with_warmup. "
            "To leave steps out of the timing, use --skip-iters.",
        )
    if o.keep_attention_blocks:
        checkpointed = checkpointed_count(o, report.result["model"]["layers"])
        if o.keep_attention_blocks > checkpointed:
            message = f"--keep-attention-blocks is {o.keep_attention_blocks}, but only {checkpointed} are checkpointed."
            report.warn("flag_unused", f"{message} All of them keep it, as with --keep-attention.")
    if o.kernels == "fused" and o.lora_dropout and o.check:
        report.warn(
            "masks_unchecked",
            "--check runs the fused dropout kernels at a rate of 0, so it does not cover their masks. "
            "To test those on this GPU, run: scripts/test tests/addons/test_fused_recipes.py",
        )
    if o.kernels == "fused" and o.adapter_dtype != o.dtype and not o.autocast:
        report.warn(
            "adapters_cast",
            f"The adapters are kept in {o.adapter_dtype}, but the fused route computes them in {o.dtype}. "
            "Drop --adapter-dtype or --kernels fused.",
        )


def warn_about_executors(report: Report, options: Options) -> None:
    ran = report.result["compile"]["executors"]
    excused = {"torch"}
    if options.device == "cpu" or options.packing or options.attn_implementation != "sdpa" or "cudnn" in ran:
        excused.add("sdpa")
    for name in options.thunder_executors or ():
        if name not in ran and name not in excused:
            report.warn(
                "executor_unused",
                f"Thunder's {name} executor took no operation, so the figures say nothing about it. "
                "Check --dtype, and its place in --thunder-executors.",
            )
    if left_out := executors_left_out(options):
        report.warn(
            "executor_not_chosen",
            f"Thunder could run {' and '.join(left_out)} here, and by itself it would, as in its own "
            f"benchmark_peft.py. This run does not. To measure that, add {','.join(left_out)} to --thunder-executors.",
        )


def executors_left_out(options: Options) -> list[str]:
    """Those of Thunder's own defaults that are installed and could take part of this job, and that it does not name."""
    if "thunder" not in options.jit_backend or options.device != "cuda":
        return []
    suits_cudnn = options.attn_implementation == "sdpa" and options.dtype != "float32" and not options.packing
    names = ["cudnn", "nvfuser"] if suits_cudnn else ["nvfuser"]
    unnamed = [name for name in names if name not in (options.thunder_executors or ())]
    return [name for name in unnamed if any(map(importlib.util.find_spec, EXECUTOR_MODULES[name]))]


def step_time_spread(timed: list[StepRecord]) -> float:
    """The standard deviation as a share of the mean, after allowing for the steps' lengths."""
    seconds = np.array([step["seconds"] for step in timed])
    slots = np.array([step["slots"] for step in timed])
    expected = np.polyval(np.polyfit(slots, seconds, 1), slots) if np.ptp(slots) else seconds.mean()
    return np.std(seconds - expected) / seconds.mean()


def warn_about_skipped_updates(overflowed: list[StepRecord], report: Report) -> None:
    skipped = [step for step in overflowed if not math.isfinite(step["grad_norm"] or 0)]
    if timed := timed_steps(skipped):
        report.warn(
            "updates_skipped",
            f"float16 overflowed in {len(timed)} timed step(s), the last of them step {timed[-1]['step']}. Each halved "
            "the loss scale and made no update, so it took less time. If they are the first, raise --skip-iters; "
            "otherwise use --dtype bfloat16.",
        )


def warn_about_steps(report: Report, options: Options) -> None:
    result = report.result
    timed = timed_steps(result["steps"])
    spread = step_time_spread(timed)
    if spread > UNSTEADY_SPREAD:
        slowest = max(timed, key=lambda step: step["seconds"])
        report.warn(
            "unsteady_steps",
            f"Step times vary by {spread:.0%} (slowest: step {slowest['step']}). If the first steps "
            "are the slow ones, raise --skip-iters; otherwise stop other work on this machine, or raise --max-steps.",
        )
    if recompiles := result["compile"]["recompiles_while_timed"]:
        report.warn(
            "recompiled_while_timed",
            f"{recompiles} graph(s) were compiled during the timed steps, so the speed is understated. "
            "Raise --skip-iters; TORCH_LOGS=recompiles shows the cause.",
        )
    padding = 1 - sum(step["tokens"] for step in timed) / sum(step["slots"] for step in timed)
    if padding > MOSTLY_PADDING:
        remedy = "Lower --mbs" if options.var_seq_length else "Use --packing or --var-seq-length"
        report.warn(
            "mostly_padding",
            f"{padding:.0%} of the slots are padding, which is timed but not counted. {remedy}, or lower --seq-length.",
        )
    not_finite = [step for step in result["steps"] if not math.isfinite(step["loss"] + (step["grad_norm"] or 0))]
    if options.dtype == "float16":
        warn_about_skipped_updates(not_finite, report)
        not_finite = [step for step in not_finite if not math.isfinite(step["loss"])]
    if not_finite:
        report.warn(
            "loss_not_finite",
            f"The loss or gradient is not finite from step {not_finite[0]['step']}, and such values run at another "
            "speed. Lower --lr, or run --check.",
        )
    wall = result["timing"]["timed_wall_seconds"] or 0
    summed = sum(step["seconds"] for step in timed)
    if result["status"] == "ok" and abs(wall - summed) > 0.02 * wall + 0.02:
        report.warn(
            "clocks_disagree",
            f"The steps add up to {summed:.3f} s, but the wall clock says {wall:.3f} s. Distrust this run; "
            "repeat it on an idle machine.",
        )


def failed_check_advice(check: CheckSection, options: Options, warnings: Sequence[WarningRecord] = ()) -> str:
    advice = "Put --kernels, --loss and --jit-backend back to their defaults one at a time to find the cause."
    if options.packing:
        advice += " Then drop --packing."
    if options.fp8:
        advice += " Then drop --fp8, whose rounding can send a router's tokens to other experts."
    for warning in warnings:
        if warning["code"] == "loss_depends_on_padding":
            advice = warning["message"]
    return f"The check failed: {check_text(check)}, worst in {check['worst_tensor']}. {advice}"


def holds_whole_logits(options: Options, model: ModelSection) -> bool:
    fused_loss = any(text.startswith("head and loss: fused") for text in model.get("kernel_changes", []))
    liger_loss = options.kernels == "liger" and not options.forward_only
    return not (options.loss == "chunked" or fused_loss or liger_loss)


def could_take(options: Options, **changes: Any) -> bool:
    """Whether these values are new to the job, and its other flags allow them."""
    is_new = any(getattr(options, name) != value for name, value in changes.items())
    return is_new and not would_be_refused(options, changes)


def could_take_sdpa(options: Options) -> bool:
    """In place of eager attention. For packed rows on a GPU it needs bfloat16."""
    packs_float32 = options.packing and options.device == "cuda" and options.dtype == "float32"
    return options.attn_implementation == "eager" and not packs_float32


def memory_remedies(options: Options, model: ModelSection, phase: str) -> str:
    """What to try after running out of memory in that phase."""
    running = phase not in ("set-up", "building the model")
    training = running and not options.forward_only
    whole_logits = running and holds_whole_logits(options, model)
    on_gpu = options.device == "cuda"
    sharded = options.strategy == "fsdp2"
    only_on_ampere = on_gpu and ampere_flags(altered(options, dtype="bfloat16")) != ampere_flags(options)
    bfloat16 = "--dtype bfloat16 if the GPU is Ampere or later" if only_on_ampere else "--dtype bfloat16"
    interpreted = options.kernels == "fused" and not on_gpu  # Triton's interpreter takes only float32.
    remedies = {
        "dropping --check": phase == "the check's reference",
        "a smaller --keep-gathered": options.keep_gathered not in (None, 0, "auto"),
        "--keep-gathered 0, which needs no such step": options.keep_gathered == "auto" and running,
        "a smaller --keep-attention-blocks": training and (options.keep_attention_blocks or 0) > 1,
        "--no-keep-attention": training and options.keep_attention,
        "--attn-implementation sdpa if the model has it": running and could_take_sdpa(options),
        "--loss chunked": whole_logits,
        "--gradient-checkpointing": training and could_take(options, gradient_checkpointing=True),
        "--activation-offload": training and on_gpu and could_take(options, activation_offload=True),
        "a smaller --mbs with more --grad-acc-steps": running and options.mbs > 1,
        "a shorter --seq-length": running,
        bfloat16: options.dtype == "float32" and not interpreted,
        "--method lora": running and options.method == "full",
        "--method qlora": options.method == "lora" and could_take(options, method="qlora"),
        "dropping --no-reshard-after-forward": options.no_reshard_after_forward,
        "a larger --shard-size": sharded and shard_count(options) < job_size(options),
        "a larger --simulate-world-size": options.simulate_world_size,
        "--strategy fsdp2 on more GPUs": could_take(options, strategy="fsdp2", devices=2 * options.devices),
        "--cpu-offload": sharded and on_gpu and could_take(options, cpu_offload=True),
        "--fixed-num-hidden-layers": not running,
    }
    advice = f"Try {', then '.join(those_that_apply(remedies))}."
    if not whole_logits:
        return advice
    logits = size_text(4 * options.mbs * options.seq_length * model["vocabulary"])
    return f"One float32 copy of the logits takes {logits} at {options.mbs} x {options.seq_length} tokens. {advice}"
