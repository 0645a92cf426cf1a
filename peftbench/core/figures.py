"""Figures."""

from __future__ import annotations

import functools
import itertools
import statistics

import numpy as np
from torch import Tensor

from .data.batches import Data
from .hardware import datasheet_rate
from .memory import tensor_bytes
from .model.flops import Flops
from .options import UNSHARDED, Json, Options, altered, rows_per_step, shard_count
from .parallel.links import LINK_BOUND_SHARE, bytes_sent, count_traffic
from .result import Report
from .stats import rate_interval
from .summary import size_text, wiring_text


def throughput_figures(timed: list[Json], flops: Flops | str, data: Data, device_name: str) -> Json:
    options, seconds = data.options, [step["seconds"] for step in timed]
    per_gpu = [step["tokens"] / options.devices for step in timed]
    rate, (low, high) = sum(per_gpu) / sum(seconds), rate_interval(per_gpu, seconds) or (None, None)
    flops_rate, mfu, reason = None, None, flops if isinstance(flops, str) else f"no datasheet rate for {device_name}"
    if isinstance(flops, Flops):
        per_token, rows = functools.cache(flops.per_token), data.rows(timed[0]["step"], len(timed))
        lengths = map(data.length, itertools.chain(*map(data.members, rows)))
        flops_rate = sum(length * per_token(length) for length in lengths) / sum(seconds) / options.devices
        if options.fp8 or "transformer_engine" in (options.thunder_executors or ()):
            reason = f"{'--fp8' if options.fp8 else 'Transformer Engine'} runs some of the matmuls in FP8"
        elif peak := datasheet_rate(device_name, options.dtype):
            mfu = flops_rate / peak
    return {
        "tokens_per_second_per_gpu": rate,
        "ci95_low": low,
        "ci95_high": high,
        "tokens_per_second_total": rate * options.devices,
        "step_median_seconds": statistics.median(seconds),
        "step_p90_seconds": float(np.percentile(seconds, 90)),
        "model_flops_per_second_per_gpu": flops_rate,
        "mfu": mfu,
        "mfu_reason": reason if mfu is None else None,
    }


def link_remedies(groups: list[list[Tensor]], o: Options, result: Json) -> dict[str, bool]:
    """The changes that would move fewer bytes for each token, and whether each should fit."""
    link, memory, whole = result["link"], result["memory"], tensor_bytes(itertools.chain(*groups))
    held = sum(memory["by_component"][f"{part}_bytes"] for part in ("weights", "gradients", "optimizer"))
    peak = memory["peak_allocated_bytes"] or memory["host_peak_bytes"]
    spare = min(rank["spare_bytes"] for rank in link["ranks"])
    room = spare - 0.05 * (peak + spare)  # The allocator cannot use every byte.
    trainable = tensor_bytes(weight for group in groups for weight in group if weight.requires_grad)
    state, here = whole + 3 * trainable * (not o.forward_only), o.devices // link["nodes"]
    accumulated = 0 if o.strategy == "ddp" or o.grad_acc_steps > 1 else 2 * trainable  # Perhaps in float32.
    accumulated //= shard_count(o) if o.method == "full" else 1
    candidates: list[tuple[str, Json, float]] = [
        ("--strategy ddp", UNSHARDED | {"strategy": "ddp"}, state - held),
        ("--no-reshard-after-forward", {"no_reshard_after_forward": True}, whole),
        (f"--grad-acc-steps {4 * o.grad_acc_steps}", {"grad_acc_steps": 4 * o.grad_acc_steps}, accumulated),
        (f"--mbs {2 * o.mbs}", {"mbs": 2 * o.mbs}, peak - held),
    ]
    found = {}
    if 1 < here < shard_count(o):
        extra = state * (1 / here - 1 / shard_count(o))
        found[f"--shard-size {here} (gathers stay inside a node)"] = extra <= room
    for flags, changes, extra in candidates:
        other = altered(o, **changes)
        share = bytes_sent(count_traffic(groups, other)) / link["bytes_per_step"]
        share *= rows_per_step(o) / rows_per_step(other)
        if share < 0.8:
            found[f"{flags} ({share:.1%} of the bytes a token)"] = extra <= max(room, 0)
    return found


def judge_links(groups: list[list[Tensor]], options: Options, report: Report) -> None:
    link, step = report.result["link"], report.result["throughput"]["step_median_seconds"]
    link["share_of_step"] = share = link["seconds_per_step"] / step
    columns = {key: [rank[key] for rank in link["ranks"]] for key in ("seconds", "tokens", "matmul_flops_per_second")}
    link["spread"] = {key: 1 - min(values) / max(values) for key, values in columns.items()}
    if share > LINK_BOUND_SHARE:
        hidden = options.device == "cuda" and share < 0.8  # It may all be behind compute.
        verdict = "The links limit this run, or come close to it" if hidden else "The links limit this run"
        remedies = link_remedies(groups, options, report.result)
        fit, too_large = (", ".join(flags for flags in remedies if remedies[flags] == fits) for fits in (True, False))
        report.warn(
            "link_bound",
            f"{verdict}. Each rank sends {size_text(link['bytes_per_step'])} a step "
            f"({wiring_text(link)}), which takes {link['seconds_per_step']:.3g} s, or {share:.0%} of the {step:.3g} s "
            "step. "
            + (f"These should help and fit: {fit}." if fit else "No flag that would help fits.")
            + f" Too large for the memory: {too_large}." * bool(too_large),
        )
