"""What a profiler's trace says about a step: its phases, its kinds of work, and what to try."""

import math
import statistics
from typing import Any

from .hints import hints
from .timeline import split

__all__ = ["split", "summarise"]


def mean_of(values: list[Any]) -> Any:
    """Of numbers, or of each key of some dicts. A part that the trace cannot tell stays None."""
    first = values[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: mean_of([value[key] for value in values]) for key in first}
    return statistics.fmean(values)


def summarise(
    ranks: list[dict[str, Any]], unprofiled_seconds: float, options: Any, can_record: bool, data_wait: float = math.inf
) -> dict[str, Any]:
    """The mean of the ranks' splits, with hints.

    `can_record` is whether the run's flags allow a CUDA graph. `data_wait` is an unprofiled step's wait for batches.
    """
    keys = ("step_seconds", "phases", "device", "communication_hidden_seconds")
    summary = {key: mean_of([rank[key] for rank in ranks]) for key in keys}
    summary["unprofiled_step_seconds"] = unprofiled_seconds
    summary["hints"] = hints(summary, options, can_record, data_wait)
    return summary
