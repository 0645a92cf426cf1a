"""What a profiler's trace says about a step: its phases, its kinds of work, and what to try."""

import math
import statistics
from typing import Any

from .hints import hints
from .timeline import split

__all__ = ["split", "summarise"]


def summarise(
    ranks: list[dict[str, Any]], unprofiled_seconds: float, options: Any, can_record: bool, data_wait: float = math.inf
) -> dict[str, Any]:
    """The mean of the ranks' splits, with hints.

    `can_record` is whether the run's flags allow a CUDA graph. `data_wait` is an unprofiled step's wait for batches.
    """

    def mean(values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: mean([value[key] for value in values]) for key in values[0]}
        return None if values[0] is None else statistics.fmean(values)

    keys = ("step_seconds", "phases", "device", "communication_hidden_seconds")
    found = {key: mean([rank[key] for rank in ranks]) for key in keys}
    found["unprofiled_step_seconds"] = unprofiled_seconds
    return found | {"hints": hints(found, options, can_record, data_wait)}
