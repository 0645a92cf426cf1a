"""The gate: whether any row is clearly slower than its baseline, takes more memory, or has stopped working."""

from typing import Literal, NamedTuple

from peftbench.core.flags import Json
from peftbench.core.stats import STEPS_FOR_INTERVAL
from peftbench.core.text import size_text

from . import noise
from .rows import Row
from .settings import Settings

SEVERITIES = ("failed", "undecided", "passed")  # The worst first.
JUDGED_PEAKS = {"peak_allocated_bytes": "memory", "host_peak_bytes": "host memory"}  # The first that a row has.


class Finding(NamedTuple):
    status: Literal["failed", "undecided", "passed"]
    message: str


def judge_runs(row: Row, baseline: Row) -> Finding | None:
    """None if the two rows' speeds can be compared."""
    subject = f"Row {row.number}"
    both_fail_at_times = row.good and any(run.failed for run in baseline.runs)
    if any(run.failed for run in row.runs) and not both_fail_at_times:
        return Finding("failed", f"{subject} fails, where row {baseline.number} runs.")
    if not row.good:
        return Finding("undecided", f"{subject} has not run. Finish its sweep.")
    if row.first.parameters[:1] != baseline.first.parameters[:1]:  # Those of the base model.
        message = f"{subject} is another model than row {baseline.number}. Run both with the same one."
        return Finding("undecided", message)
    return None


def judge_speed(row: Row, baseline: Row, limit: float, run_noise: float, tail: float) -> Finding | None:
    """None if the row passes, and there is nothing to add."""
    subject = f"Row {row.number}"
    ratio = noise.ratio(row.speeds, baseline.speeds, run_noise, tail)
    if ratio.low is None or ratio.high is None:
        message = f"{subject} has no interval. Time {STEPS_FOR_INTERVAL} steps or more, or add repeats."
        return Finding("undecided", message)
    is_over_limit = ratio.value < 1 - limit
    loss = f"{1 - ratio.value:.1%}"
    if is_over_limit and ratio.high < 1:
        return Finding("failed", f"{subject} is {loss} slower than row {baseline.number}.")
    if noise.all_slower(row.speeds, baseline.speeds, limit, tail):
        message = f"{subject}'s runs differ much, but even the fastest is slower than row {baseline.number}."
        return Finding("failed", message)
    if is_over_limit:
        return Finding("passed", f"{subject} measured {loss} slower, but noise could do that. Add repeats.")
    if ratio.low < 1 - max(3 * limit, 0.1):
        return Finding("passed", f"{subject} is so noisy that a loss of {1 - ratio.low:.0%} could hide. Add repeats.")
    return None


def judge_unpaired(rows: list[Row]) -> Finding | None:
    """Unpaired rows on both sides suggest that a flag changed between them, which could hide a loss."""
    baselines = {row.baseline for row in rows}
    unpaired = [row for row in rows if row.good and not row.baseline and row not in baselines]
    if not unpaired:
        return None
    text = f"Row(s) {', '.join(str(row.number) for row in unpaired)} have no counterpart with a speed"
    if len({row.in_first_argument for row in unpaired}) > 1:
        return Finding("undecided", f"{text}, on both sides. Run both with the same flags.")
    return Finding("passed", f"{text}, and are not judged.")


def judged_peak(row: Row) -> str | None:
    return next((key for key in JUDGED_PEAKS if row.peak(key)), None)


def judge_memory(row: Row, baseline: Row, limit: float) -> Finding | None:
    key = judged_peak(row)
    if key is None or key != judged_peak(baseline):
        message = f"Row {row.number} and row {baseline.number} have no like peaks. Run both on one kind of device."
        return Finding("undecided", message)
    extras = {*row.first.fast_extras, *baseline.first.fast_extras}
    if any((row.options[name] or 0) != (baseline.options[name] or 0) for name in extras):
        cause = f"--fast kept different amounts in spare memory in row {row.number} and row {baseline.number}."
        lean = "--keep-gathered 0 and --no-keep-attention, which in a sweep is --keep-attention off"
        return Finding("undecided", f"{cause} To judge memory, give both {lean}.")
    peak = row.peak(key) or 0
    before = baseline.peak(key) or 0
    if peak - before <= limit * before:
        return None
    return Finding(
        "failed",
        f"Row {row.number} takes {peak / before - 1:.1%} more {JUDGED_PEAKS[key]} than row {baseline.number}: "
        f"{size_text(peak)} against {size_text(before)}.",
    )


def judge_figures(row: Row, baseline: Row, settings: Settings, tail: float) -> list[Finding | None]:
    """Those that have a limit."""
    findings = []
    if settings.fail_if_slower is not None:
        findings.append(judge_speed(row, baseline, settings.fail_if_slower, settings.run_noise, tail))
    if settings.fail_if_more_memory is not None:
        findings.append(judge_memory(row, baseline, settings.fail_if_more_memory))
    return findings


def judge_loss(row: Row) -> Finding | None:
    """It needs no counterpart. In the baseline it is only noted, or the change that mends it could not pass."""
    if not row.diverged:
        return None
    if row.in_first_argument:
        return Finding("passed", f"Row {row.number}, of the baseline, has a loss or gradient that is not finite.")
    return Finding("failed", f"Row {row.number} has a loss or gradient that is not finite.")


def gate(rows: list[Row], settings: Settings) -> Json:
    """A row fails if it is beyond a limit, if its loss is not finite, or if it fails where the baseline runs."""
    pairs = [(row, row.baseline) for row in rows if row.baseline]
    tail = min(0.025, 0.05 / max(len(pairs), 1))  # However many rows there are, false alarms stay under 5%.
    found = [judge_loss(row) for row in rows]
    used = set()
    for row, baseline in pairs:
        obstacle = judge_runs(row, baseline)
        of_pair = [obstacle] if obstacle else judge_figures(row, baseline, settings, tail)
        statuses = {finding.status for finding in of_pair if finding}
        if row.diverged or "failed" in statuses or "undecided" not in statuses:
            used.add(baseline)
        found += of_pair
    found.append(judge_unpaired(rows))
    if not pairs:
        message = "Nothing can be held to the baseline. It needs a speed; with several rows, the same flags."
        found.append(Finding("undecided", message))
    findings = sorted(filter(None, found), key=lambda finding: SEVERITIES.index(finding.status))
    baselines = [row for row in rows if row.in_first_argument]
    return {
        "limit": settings.fail_if_slower,
        "memory_limit": settings.fail_if_more_memory,
        "status": findings[0].status if findings else "passed",
        "rows_judged": len(pairs),
        "baseline_rows": len(baselines),
        "baseline_rows_not_judged": [row.number for row in baselines if row not in used],
        "messages": [finding.message for finding in findings],
    }
