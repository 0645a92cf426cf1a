"""Stats."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

STUDENT_T_975 = {2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}

STEPS_FOR_INTERVAL = 8


def interval_waves(steps: int) -> int:
    """The degrees of freedom of `rate_interval`."""
    return min(max(int(0.4 * steps ** (2 / 3)), min(STUDENT_T_975)), max(STUDENT_T_975))


def rate_interval(tokens: Sequence[float], seconds: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval for sum(tokens) / sum(seconds), or None from too few steps.

    The variance comes from the slowest cosine waves in the residuals (the equal-weighted cosine estimator of
    Lazarus, Lewis, Stock and Watson, 2018), so steps that are like their neighbours widen the interval.
    """
    count, rate = len(seconds), sum(tokens) / sum(seconds)
    if count < STEPS_FOR_INTERVAL:
        return None
    waves = interval_waves(count)
    residuals = np.asarray(tokens) - rate * np.asarray(seconds)
    cosines = np.cos(np.pi * np.outer(np.arange(1, waves + 1), np.arange(count) + 0.5) / count)
    margin = STUDENT_T_975[waves] * math.sqrt(2 * np.mean((cosines @ residuals) ** 2)) / sum(seconds)
    return max(rate - margin, 0.0), rate + margin
