"""Intervals for a speed and for a ratio of speeds. They are made on logarithms, where noise is a share of the speed."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mpmath

from peftbench.core.stats import STUDENT_T_975, interval_waves

RUN_NOISE = 0.01  # The standard deviation between runs that is assumed where none is repeated.
MOST_FREEDOM = 200  # Student's t hardly changes beyond it.


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


class Variance(NamedTuple):
    value: float
    freedom: float


@functools.cache
def student_t(freedom: float, tail: float) -> float:
    """The value that Student's t exceeds with the probability `tail`."""

    def excess(log_t: float) -> float:
        x = freedom / (freedom + mpmath.exp(2 * log_t))
        return mpmath.log(mpmath.betainc(freedom / 2, 0.5, 0, x, regularized=True) / (2 * tail))

    return math.exp(mpmath.findroot(excess, (0.5, 1.5), tol=1e-12))


def margin(parts: Sequence[Variance], tail: float) -> float:
    """For a sum of independent errors, with Satterthwaite's degrees of freedom."""
    if not (total := sum(part.value for part in parts)):
        return 0
    freedom = 1 / sum((part.value / total) ** 2 / part.freedom for part in parts) + 1e-9
    rounded = math.floor(freedom * 10) / 10 if freedom < 10 else min(math.floor(freedom), MOST_FREEDOM)
    return student_t(rounded, tail) * math.sqrt(total)


@dataclass(frozen=True)
class Speeds:
    """The runs of one configuration. The rest is about the first run, and counts only if it is the only one."""

    rates: Sequence[float]
    interval: tuple[float, float] | None = None
    timed_steps: int = 0

    @property
    def mean(self) -> float:
        return self.rates[0] if len(self.rates) == 1 else statistics.geometric_mean(self.rates)

    @property
    def squares(self) -> float:
        mean = self.mean
        return sum(math.log(rate / mean) ** 2 for rate in self.rates)

    def between_runs(self) -> Variance:
        count = len(self.rates)
        return Variance(self.squares / (count - 1) / count, count - 1)

    def within_run(self) -> Variance | None:
        if self.interval is None:
            return None
        waves = interval_waves(self.timed_steps)
        return Variance(((self.interval[1] / self.mean - 1) / STUDENT_T_975[waves]) ** 2, waves)


def around(value: float, width: float) -> Estimate:
    factor = math.exp(min(width, 100))
    return Estimate(value, value / factor, value * factor)


def speed(runs: Speeds) -> Estimate:
    if len(runs.rates) == 1:
        return Estimate(runs.mean, *runs.interval or ())
    return around(runs.mean, margin([runs.between_runs()], 0.025))


def ratio(runs: Speeds, baseline: Speeds, run_noise: float = RUN_NOISE, tail: float = 0.025) -> Estimate:
    """The truth lies above the interval with the probability `tail`, and as likely below it."""
    value, counts = runs.mean / baseline.mean, (len(runs.rates), len(baseline.rates))
    if counts == (1, 1):
        parts = [part for one in (runs, baseline) if (part := one.within_run())]
        assumed = Variance(2 * run_noise**2, MOST_FREEDOM)
        if len(parts) < 2:
            return Estimate(value)
        # Apart, or the assumed noise would lend its degrees of freedom to the steps, and narrow the interval.
        return around(value, math.hypot(margin(parts, tail), margin([assumed], tail)))
    freedom = sum(counts) - 2
    pooled = (runs.squares + baseline.squares) / freedom * sum(1 / count for count in counts)
    widths = [margin([Variance(pooled, freedom)], tail)]
    if min(counts) > 1:  # Welch's allows for unlike spreads, but is too narrow when one side has two or three runs.
        widths.append(margin([runs.between_runs(), baseline.between_runs()], tail))
    return around(value, max(widths))


def all_slower(runs: Speeds, baseline: Speeds, limit: float, tail: float) -> bool:
    """Whether even the fastest run is clearly slower. One very slow run widens `ratio`'s interval, but not this."""
    if len(baseline.rates) == 1:
        return False
    fastest = ratio(Speeds([max(runs.rates)]), baseline, tail=tail)
    return fastest.value < 1 - limit and verdict(fastest) == "slower"


def verdict(found: Estimate) -> str:
    if found.low is None or found.high is None:
        return "too few steps to tell"
    return "faster" if found.low > 1 else "slower" if found.high < 1 else "no clear difference"
