"""Intervals for a speed and for a ratio of speeds. They are made on logarithms, where noise is a share of the speed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import stdtrit  # scipy.stats takes several times as long to import.

from peftbench.core.stats import interval_factor, interval_waves

RUN_NOISE = 0.01  # The standard deviation between runs that is assumed where none is repeated.
MOST_FREEDOM = 200  # Student's t hardly changes beyond it.


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


class Variance(NamedTuple):
    value: float
    freedom: float


def student_t(freedom: float, tail: float) -> float:
    """The value that Student's t exceeds with the probability `tail`."""
    return -float(stdtrit(freedom, tail))


def margin(parts: Sequence[Variance], tail: float) -> float:
    """For a sum of independent errors, with Satterthwaite's degrees of freedom."""
    total = sum(part.value for part in parts)
    if not total:
        return 0
    freedom = 1 / sum((part.value / total) ** 2 / part.freedom for part in parts)
    freedom += 1e-9  # Or a whole number that came out just too low would be rounded down.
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
        relative_margin = self.interval[1] / self.mean - 1
        standard_error = relative_margin / interval_factor(self.timed_steps)
        return Variance(standard_error**2, interval_waves(self.timed_steps))


def around(value: float, width: float) -> Estimate:
    factor = math.exp(min(width, 100))
    return Estimate(value, value / factor, value * factor)


def speed(runs: Speeds) -> Estimate:
    if len(runs.rates) > 1:
        return around(runs.mean, margin([runs.between_runs()], 0.025))
    if runs.interval is None:
        return Estimate(runs.mean)
    return Estimate(runs.mean, *runs.interval)


def margin_of_single_runs(run: Speeds, baseline: Speeds, run_noise: float, tail: float) -> float | None:
    """None if either has too few steps for an interval of its own."""
    in_run = run.within_run()
    in_baseline = baseline.within_run()
    if in_run is None or in_baseline is None:
        return None
    assumed = Variance(2 * run_noise**2, MOST_FREEDOM)
    # Apart, or the assumed noise would lend its degrees of freedom to the steps, and narrow the interval.
    return math.hypot(margin([in_run, in_baseline], tail), margin([assumed], tail))


def margin_of_repeats(runs: Speeds, baseline: Speeds, tail: float) -> float:
    counts = (len(runs.rates), len(baseline.rates))
    freedom = sum(counts) - 2
    pooled_variance = (runs.squares + baseline.squares) / freedom * sum(1 / count for count in counts)
    pooled = margin([Variance(pooled_variance, freedom)], tail)
    if min(counts) == 1:
        return pooled
    # Welch's allows for unlike spreads, but is too narrow when one side has two or three runs.
    welch = margin([runs.between_runs(), baseline.between_runs()], tail)
    return max(pooled, welch)


def ratio(runs: Speeds, baseline: Speeds, run_noise: float = RUN_NOISE, tail: float = 0.025) -> Estimate:
    """The truth lies above the interval with the probability `tail`, and as likely below it."""
    value = runs.mean / baseline.mean
    if len(runs.rates) > 1 or len(baseline.rates) > 1:
        return around(value, margin_of_repeats(runs, baseline, tail))
    width = margin_of_single_runs(runs, baseline, run_noise, tail)
    return Estimate(value) if width is None else around(value, width)


def all_slower(runs: Speeds, baseline: Speeds, limit: float, tail: float) -> bool:
    """Whether even the fastest run is clearly slower. One very slow run widens `ratio`'s interval, but not this."""
    if len(baseline.rates) == 1:
        return False
    fastest = ratio(Speeds([max(runs.rates)]), baseline, tail=tail)
    return fastest.value < 1 - limit and verdict(fastest) == "slower"


def verdict(found: Estimate) -> str:
    if found.low is None or found.high is None:
        return "too few steps to tell"
    if found.low > 1:
        return "faster"
    if found.high < 1:
        return "slower"
    return "no clear difference"
