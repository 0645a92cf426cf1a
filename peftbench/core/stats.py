"""The 95% interval of one run's speed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

# The only values of Student's t that a run needs, by degrees of freedom. The single file has no scipy to ask.
STUDENT_T_975 = {2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
STEPS_FOR_INTERVAL = 8


def interval_waves(steps: int) -> int:
    """The degrees of freedom of `rate_interval`."""
    waves = int(0.4 * steps ** (2 / 3))
    return min(max(waves, min(STUDENT_T_975)), max(STUDENT_T_975))


def interval_factor(steps: int) -> float:
    """How many standard errors `rate_interval` reaches on either side."""
    return STUDENT_T_975[interval_waves(steps)]


def rate_interval(tokens: Sequence[float], seconds: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval for sum(tokens) / sum(seconds), or None from too few steps.

    The variance comes from the slowest cosine waves in the residuals (the equal-weighted cosine estimator of
    Lazarus, Lewis, Stock and Watson, 2018), so steps that are like their neighbours widen the interval.
    """
    steps = len(seconds)
    if steps < STEPS_FOR_INTERVAL:
        return None
    rate = sum(tokens) / sum(seconds)
    residuals = np.asarray(tokens) - rate * np.asarray(seconds)
    frequencies = np.arange(1, interval_waves(steps) + 1)
    cosines = np.cos(np.pi * np.outer(frequencies, np.arange(steps) + 0.5) / steps)
    standard_error = math.sqrt(2 * np.mean((cosines @ residuals) ** 2)) / sum(seconds)
    margin = interval_factor(steps) * standard_error
    return max(rate - margin, 0.0), rate + margin
