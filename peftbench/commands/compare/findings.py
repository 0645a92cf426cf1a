"""From rows to the comparison: each row's figures, the warnings, and the gate's verdict."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass

from peftbench.core.command_line import recipe_flags
from peftbench.core.flags import Json
from peftbench.core.options import Options
from peftbench.core.stats import STEPS_FOR_INTERVAL

from . import labels, noise
from .rows import WORK, Row, choose_baselines, scaling_references


@dataclass(frozen=True)
class Settings:
    baseline: int | None = None
    price: float | None = None  # Of one GPU for an hour.
    run_noise: float = noise.RUN_NOISE
    fail_if_slower: float | None = None


def with_interval(name: str, found: noise.Estimate | None, prefix: str) -> Json:
    keys = (name, f"{prefix}ci95_low", f"{prefix}ci95_high")
    return dict(zip(keys, found, strict=True)) if found else dict.fromkeys(keys)


def unlike_work(row: Row, other: Row) -> list[str]:
    names = WORK if row.options["dataset"] else (*WORK, "packing", "var_seq_length")  # They shorten random documents.
    found = [f"--{name.replace('_', '-')}" for name in names if row.values([name]) != other.values([name])]
    return found or ["the number of parameters"] * (row.first.parameters != other.first.parameters)


def compile_seconds(row: Row) -> float:
    """The longest, since repeats find the first run's work in the caches."""
    return max(run.compile_seconds for run in row.good)


def payback_steps(row: Row, baseline: Row) -> int:
    saved = row.first.tokens_per_step * (1 / baseline.speeds.mean - 1 / row.speeds.mean)
    return max(math.ceil((compile_seconds(row) - compile_seconds(baseline)) / saved), 0)


def figures(row: Row, reference: Row | None, settings: Settings) -> Json:
    good, baseline = row.good, row.baseline
    speed = noise.speed(row.speeds) if good else None
    ratio = noise.ratio(row.speeds, baseline.speeds, settings.run_noise) if good and baseline else None
    scaling = noise.ratio(row.speeds, reference.speeds, settings.run_noise) if reference else None
    verdict, mfus = ratio and noise.verdict(ratio), [run.mfu for run in good if run.mfu]
    pays_back = baseline and verdict == "faster" and not unlike_work(row, baseline)
    peaks = ("peak_allocated_bytes", "peak_reserved_bytes", "host_peak_bytes")
    return {
        **with_interval("tokens_per_second_per_gpu", speed, ""),
        "baseline_row": baseline and baseline.number,
        **with_interval("ratio", ratio, "ratio_"),
        "verdict": verdict,
        "mfu": statistics.geometric_mean(mfus) if mfus else None,
        **{key: max((run.memory[key] or 0 for run in good), default=0) or None for key in peaks},
        "compile_seconds": compile_seconds(row) if good else None,
        "compile_cached": all(run.cached for run in good) if good else None,
        "payback_steps": payback_steps(row, baseline) if baseline and pays_back else None,
        "scaling_row": reference and reference.number,
        **with_interval("scaling_efficiency", noise.Estimate(1.0) if reference is row else scaling, "scaling_"),
        "cost_per_million_tokens": settings.price / 3600 / speed.value * 1e6 if speed and settings.price else None,
    }


def entry(row: Row, name: tuple[str, str], varying: list[str], found: Json) -> Json:
    failures = Counter((run.status, run.error) for run in row.runs if run.status != "ok")
    worst = next((run for run in row.runs if run.failed), row.first)
    warnings = dict(warning for run in row.runs for warning in run.warnings)  # One of each kind.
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
        "command": row.first.command,
        "failures": [{"status": status, "error": error, "count": n} for (status, error), n in failures.items()],
        "warnings": [{"code": code, "message": message} for code, message in warnings.items()],
        "files": [str(run.path) for run in row.runs if run.status != "not_run"],
    }


def unlike(row: Row, other: Row) -> dict[str, str]:
    """How two rows differ, beyond the recipes that are being compared."""

    def changes(mine: Json, theirs: Json) -> str:
        names = [name for name in mine if name in theirs and mine[name] != theirs[name]]
        return "; ".join(f"{name.replace('_', ' ')} {mine[name]} against {theirs[name]}" for name in names)

    machines = [dict(one.first.machine) for one in (row, other)]
    if row.options["devices"] != other.options["devices"]:  # Ranks share out the cores.
        machines[0].pop("cpu_threads", None)
    found = {
        "unlike_hardware": (changes(*machines), "The hardware is not the baseline's: {}."),
        "unlike_versions": (
            changes(row.first.software, other.first.software),
            "The software is not the baseline's: {}.",
        ),
        "unlike_work": (", ".join(unlike_work(row, other)), "A token is other work than the baseline's: {} differs."),
    }
    return {code: text.format(detail) for code, (detail, text) in found.items() if detail}


def warnings_about(rows: list[Row], settings: Settings) -> list[Json]:
    found: dict[tuple[str, str], list[int]] = {}
    for row in (row for row in rows if row.good):
        messages = unlike(row, row.baseline) if row.baseline else {}
        if row.options["simulate_world_size"]:
            messages["simulated"] = "This is a simulated rank. Its speed, ratio and cost leave out communication."
        if row.options["fast"]:
            messages["fast_recipe"] = f"--fast chose {' '.join(recipe_flags(Options(**row.options)))}."
        if len({run.path.parent for run in row.good}) > 1:
            messages["pooled_folders"] = "Runs from several folders count as repeats. To compare those, name each."
        if len(row.good) == 1:
            messages["one_run"] = "One run, so the speed's interval leaves out how runs differ. Add repeats."
            if row.baseline and len(row.baseline.good) == 1:
                assumed = f"The ratio assumes that runs differ by {settings.run_noise * 100:g}% (--run-noise)."
                messages["assumed_noise"] = f"{assumed} On a shared machine or a CPU they differ by more."
        for pair in messages.items():
            found.setdefault(pair, []).append(row.number)
    return [{"code": code, "message": message, "rows": numbers} for (code, message), numbers in found.items()]


def gate(rows: list[Row], settings: Settings) -> Json:
    """A row fails if it is clearly slower, and by more than the limit; or if it fails where the baseline runs."""
    limit, pairs = settings.fail_if_slower or 0, [(row, row.baseline) for row in rows if row.baseline]
    tail = min(0.025, 0.05 / max(len(pairs), 1))  # However many rows there are, false alarms stay under 5%.
    failed, undecided, notes = [], [], []
    for row, baseline in pairs:
        subject = f"Row {row.number}"
        if any(run.failed for run in row.runs) and not (row.good and any(run.failed for run in baseline.runs)):
            failed.append(f"{subject} fails, where row {baseline.number} runs.")
        elif not row.good:
            undecided.append(f"{subject} has not run. Finish its sweep.")
        elif row.first.parameters[:1] != baseline.first.parameters[:1]:
            undecided.append(f"{subject} is another model than row {baseline.number}. Run both with the same one.")
        elif (found := noise.ratio(row.speeds, baseline.speeds, settings.run_noise, tail)).high is None:
            undecided.append(f"{subject} has no interval. Time {STEPS_FOR_INTERVAL} steps or more, or add repeats.")
        elif found.value < 1 - limit and found.high < 1:
            failed.append(f"{subject} is {1 - found.value:.1%} slower than row {baseline.number}.")
        elif noise.all_slower(row.speeds, baseline.speeds, limit, tail):
            failed.append(f"{subject}'s runs differ much, but even the fastest is slower than row {baseline.number}.")
        elif found.value < 1 - limit:
            notes.append(f"{subject} measured {1 - found.value:.1%} slower, but noise could do that. Add repeats.")
        elif (found.low or 0) < 1 - max(3 * limit, 0.1):
            notes.append(f"{subject} is so noisy that a loss of {1 - (found.low or 0):.0%} could hide. Add repeats.")
    used = {baseline for _, baseline in pairs}
    if alone := [row for row in rows if row.good and not row.baseline and row not in used]:
        text = f"Row(s) {', '.join(str(row.number) for row in alone)} have no counterpart with a speed"
        if len({row.in_first_argument for row in alone}) > 1:
            undecided.append(f"{text}, on both sides. Run both with the same flags.")
        else:
            notes.append(f"{text}, and are not judged.")
    if not pairs:
        undecided.append("Nothing can be held to the baseline. It needs a speed; with several rows, the same flags.")
    status = "failed" if failed else "undecided" if undecided else "passed"
    return {"limit": limit, "status": status, "rows_judged": len(pairs), "messages": failed + undecided + notes}


def compare(rows: list[Row], skipped: list[str], settings: Settings) -> Json:
    gating = settings.fail_if_slower is not None
    choose_baselines(rows, settings.baseline, gating)
    references, varying = scaling_references(rows), labels.differing([row.options for row in rows])
    entries = [
        entry(row, name, varying, figures(row, references.get(row), settings))
        for row, name in zip(rows, labels.label_rows(rows), strict=True)
    ]
    warnings = warnings_about(rows, settings) + [{"code": "skipped", "message": text, "rows": []} for text in skipped]
    shared = {name: value for name, value in rows[0].options.items() if name not in varying}
    return {
        "compare_schema_version": 1,
        "shared_options": shared,
        "shared_flags": labels.flags_text(rows[0].options, list(shared)),
        "price_per_gpu_hour": settings.price,
        "assumed_run_noise": settings.run_noise,
        "rows": entries,
        "warnings": warnings,
        "gate": gate(rows, settings) if gating else None,
    }
