"""The gate of --fail-if-slower: whether any row is clearly slower than its baseline."""

from typing import Literal, NamedTuple

from peftbench.core.flags import Json
from peftbench.core.stats import STEPS_FOR_INTERVAL

from . import noise
from .rows import Row
from .settings import Settings

SEVERITIES = ("failed", "undecided", "passed")  # The worst first.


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


def gate(rows: list[Row], settings: Settings) -> Json:
    """A row fails if it is clearly slower, and by more than the limit; or if it fails where the baseline runs."""
    limit = settings.fail_if_slower or 0
    pairs = [(row, row.baseline) for row in rows if row.baseline]
    tail = min(0.025, 0.05 / max(len(pairs), 1))  # However many rows there are, false alarms stay under 5%.
    findings = []
    for row, baseline in pairs:
        if finding := judge_runs(row, baseline) or judge_speed(row, baseline, limit, settings.run_noise, tail):
            findings.append(finding)
    if finding := judge_unpaired(rows):
        findings.append(finding)
    if not pairs:
        message = "Nothing can be held to the baseline. It needs a speed; with several rows, the same flags."
        findings.append(Finding("undecided", message))
    findings.sort(key=lambda finding: SEVERITIES.index(finding.status))
    return {
        "limit": limit,
        "status": findings[0].status if findings else "passed",
        "rows_judged": len(pairs),
        "messages": [finding.message for finding in findings],
    }
