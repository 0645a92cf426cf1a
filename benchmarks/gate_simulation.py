"""How often `peftbench compare` errs, on simulated runs whose true speeds are known.

python -m benchmarks.gate_simulation
"""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from peftbench.commands import stored
from peftbench.commands.compare import noise
from peftbench.commands.compare.regressions import gate
from peftbench.commands.compare.rows import Row
from peftbench.commands.compare.settings import Settings
from peftbench.commands.sweep.folder import run_order
from peftbench.core.stats import rate_interval

STEPS = 98
STEP_NOISE = 0.03
CORRELATION = 0.7  # Of a step's noise with the next one's.
DRIFT = 0.001  # The machine slows by this much from each run to the next.
LIMIT = 0.03  # The gate's.
LOSS = 0.1  # The true one that it should catch.


class Scenario(NamedTuple):
    repeats: int
    run_noise: float
    interleaved: bool  # As in one sweep. Otherwise all the baseline's runs come first.


SCENARIOS = (
    Scenario(1, 0.01, False),
    Scenario(3, 0.01, False),
    Scenario(3, 0.02, False),
    Scenario(3, 0.02, True),
    Scenario(5, 0.03, True),
    Scenario(1, 0.03, False),
    Scenario(3, 0.05, True),
)
# Row n gives step n's noise from independent draws: a stationary autoregression.
LAGS = np.abs(np.subtract.outer(np.arange(STEPS), np.arange(STEPS)))
MIXING = STEP_NOISE * np.linalg.cholesky(CORRELATION**LAGS)


def simulated_run(rate: float, random: np.random.Generator) -> stored.Run:
    seconds = (1 + MIXING @ random.standard_normal(STEPS)) / rate
    interval = rate_interval([1] * STEPS, seconds.tolist())
    steps = ((0.0, False),) * STEPS
    return stored.Run(Path(), {}, "ok", rate=STEPS / seconds.sum(), interval=interval, steps=steps)


def simulated_row(truth: float, scenario: Scenario, random: np.random.Generator) -> Row:
    """It runs at `truth` times its baseline, which runs at 1 in the middle of the series."""
    baseline = Row("before")
    row = Row("after", baseline=baseline)
    if scenario.interleaved:
        series = [side for side, _ in run_order([baseline, row], scenario.repeats)]
    else:
        series = [baseline] * scenario.repeats + [row] * scenario.repeats
    middle = (len(series) - 1) / 2
    for place, side in enumerate(series):
        true_rate = truth if side is row else 1.0
        luck = scenario.run_noise * random.standard_normal() - DRIFT * (place - middle)
        side.runs.append(simulated_run(true_rate * math.exp(luck), random))
    return row


def covers(estimate: noise.Estimate, truth: float) -> bool:
    return estimate.low is not None and estimate.high is not None and estimate.low <= truth <= estimate.high


def fails_the_gate(row: Row) -> bool:
    return gate([row], Settings(fail_if_slower=LIMIT))["status"] == "failed"


def shares(scenario: Scenario, count: int) -> dict[str, float]:
    """How often each thing happens, in `count` comparisons."""
    random = np.random.default_rng(0)
    tally: Counter[str] = Counter()
    for _ in range(count):
        equal = simulated_row(1, scenario, random)
        slower = simulated_row(1 - LOSS, scenario, random)
        assert slower.baseline is not None
        tally["false alarms"] += fails_the_gate(equal)
        tally["loss caught"] += fails_the_gate(slower)
        tally["ratio covered"] += covers(noise.ratio(slower.speeds, slower.baseline.speeds), 1 - LOSS)
        tally["speed covered"] += covers(noise.speed(equal.speeds), 1)
    return {name: times / count for name, times in tally.items()}


def main() -> None:
    for scenario in SCENARIOS:
        figures = [f"{name} {share:.1%}" for name, share in shares(scenario, 4000).items()]
        print(scenario, *figures, sep="  ")


if __name__ == "__main__":
    main()
