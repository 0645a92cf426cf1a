"""From rows to the comparison, as its JSON has it: each row's figures, the warnings, and the gate's verdict."""

import math
from collections import Counter

from peftbench.core.flags import Json

from ..stored_run import JOB_DIFFERS
from . import caveats, costs, labels, noise
from .caveats import unlike_work, warnings_about
from .names import name_rows
from .regressions import gate
from .rows import Row, choose_baselines, scaling_references
from .settings import Settings

PEAKS = ("peak_allocated_bytes", "peak_reserved_bytes", "host_peak_bytes")


def with_interval(name: str, found: noise.Estimate | None, prefix: str) -> Json:
    keys = (name, f"{prefix}ci95_low", f"{prefix}ci95_high")
    return dict(zip(keys, found, strict=True)) if found else dict.fromkeys(keys)


def compile_seconds(row: Row) -> float:
    """The longest, since repeats find the first run's work in the caches."""
    return max(run.compile_seconds for run in row.good)


def payback_steps(row: Row, baseline: Row) -> int:
    """How many steps a faster row takes to make up for its longer compile."""
    saved_a_step = row.first.tokens_per_step * (1 / baseline.speeds.mean - 1 / row.speeds.mean)
    extra_seconds = compile_seconds(row) - compile_seconds(baseline)
    return max(math.ceil(extra_seconds / saved_a_step), 0)


def scaling_efficiency(row: Row, reference: Row | None, run_noise: float) -> noise.Estimate | None:
    if reference is None:
        return None
    if reference is row:
        return noise.Estimate(1.0)
    return noise.ratio(row.speeds, reference.speeds, run_noise)


def figures(row: Row, reference: Row | None, settings: Settings) -> Json:
    """`reference` is the row that its scaling is measured against."""
    baseline = row.baseline
    speed = noise.speed(row.speeds) if row.good else None
    ratio = verdict = payback = cost = None
    if row.good and baseline:
        ratio = noise.ratio(row.speeds, baseline.speeds, settings.run_noise)
        verdict = noise.verdict(ratio)
        knows_compile_times = not row.first.trainer and not baseline.first.trainer
        if verdict == "faster" and knows_compile_times and not unlike_work(row, baseline):
            payback = payback_steps(row, baseline)
    if speed and (price := costs.price_of(row, settings.price)):
        cost = price.hourly / 3600 / speed.value * 1e6
    return {
        **with_interval("tokens_per_second_per_gpu", speed, ""),
        "baseline_row": baseline.number if baseline else None,
        **with_interval("ratio", ratio, "ratio_"),
        "verdict": verdict,
        "mfu": costs.mfu_of(row),
        **{key: row.peak(key) for key in PEAKS},
        "compile_seconds": compile_seconds(row) if row.good and not row.first.trainer else None,
        "compile_cached": all(run.cached for run in row.good) if row.good else None,
        "payback_steps": payback,
        "scaling_row": reference.number if reference else None,
        **with_interval("scaling_efficiency", scaling_efficiency(row, reference, settings.run_noise), "scaling_"),
        "cost_per_million_tokens": cost,
    }


def run_warnings(row: Row) -> list[Json]:
    """One of each kind, but every difference from a config file."""
    kept = {}
    for run in row.runs:
        for code, message in run.warnings:
            kind = (code, message) if code == JOB_DIFFERS else code
            kept[kind] = {"code": code, "message": message}
    return list(kept.values())


def entry(row: Row, name: tuple[str, str], varying: list[str], found: Json) -> Json:
    """A row of the comparison, around its `figures`."""
    failures = Counter((run.status, run.error) for run in row.runs if run.status != "ok")
    worst = next((run for run in row.runs if run.failed), row.first)
    return {
        "row": row.number,
        "label": " ".join(filter(None, name)) or labels.UNNAMED,
        "options": {option: row.options.get(option) for option in varying},
        "status": "ok" if row.good else worst.status,
        "runs": len(row.good),
        "runs_planned": len(row.runs),
        "simulated": bool(row.options["simulate_world_size"]),
        **found,
        "device_name": row.first.machine.get("device_name"),
        "command": row.first.command or None,
        "trainer": row.first.trainer or None,
        "failures": [{"status": status, "error": error, "count": count} for (status, error), count in failures.items()],
        "warnings": run_warnings(row),
        "files": [str(run.path) for run in row.runs if run.path.exists()],
    }


def compare(rows: list[Row], skipped: list[str], settings: Settings) -> Json:
    choose_baselines(rows, settings.baseline, settings.gating)
    references = scaling_references(rows)
    varying = labels.differing([row.options for row in rows])
    shared = {name: value for name, value in rows[0].options.items() if name not in varying}
    epoch_groups = costs.epoch_groups(rows)
    entries = [
        entry(row, name, varying, figures(row, references.get(row), settings))
        | {"names": short._asdict()}
        | costs.cost_figures(row, epoch_groups.get(row), settings.price)
        for row, name, short in zip(rows, labels.label_rows(rows), name_rows(rows), strict=True)
    ]
    left_out = [{"code": "skipped", "message": message, "rows": []} for message in skipped]
    return {
        "compare_schema_version": 1,
        "shared_options": shared,
        "shared_flags": labels.flags_text(rows[0].options, list(shared)),
        "price_per_gpu_hour": settings.price,
        "assumed_run_noise": settings.run_noise,
        "rows": entries,
        "warnings": warnings_about(rows, settings) + left_out,
        "gate": gate(rows, settings) if settings.gating else None,
    }


# Released names.
unlike = caveats.unlike
