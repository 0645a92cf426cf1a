"""How often `peftbench compare` errs, on simulated runs whose true speeds are known.

python -m benchmarks.gate_simulation
"""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from peftbench.commands import stored
from peftbench.commands.compare import findings, noise
from peftbench.commands.compare.rows import Row
from peftbench.commands.sweep.folder import run_order
from peftbench.core.stats import rate_interval

STEPS, STEP_NOISE, CORRELATION = 98, 0.03, 0.7
DRIFT = 0.001  # The machine slows by this much from each run to the next.
LIMIT, LOSS = 0.03, 0.1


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
    sides = [(baseline := Row("before"), 1.0), (row := Row("after", baseline=baseline), truth)]
    order = run_order(sides, scenario.repeats) if scenario.interleaved else []
    series = [side for side, _ in order] or [side for side in sides for _ in range(scenario.repeats)]
    for place, (side, rate) in enumerate(series):
        luck = scenario.run_noise * random.standard_normal() - DRIFT * (place - (len(series) - 1) / 2)
        side.runs.append(simulated_run(rate * math.exp(luck), random))
    return row


def covers(found: noise.Estimate, truth: float) -> bool:
    return found.low is not None and found.high is not None and found.low <= truth <= found.high


def shares(scenario: Scenario, count: int) -> dict[str, float]:
    random, settings, tally = np.random.default_rng(0), findings.Settings(fail_if_slower=LIMIT), Counter[str]()
    for _ in range(count):
        equal, slower = (simulated_row(truth, scenario, random) for truth in (1, 1 - LOSS))
        assert slower.baseline is not None
        tally["false alarms"] += findings.gate([equal], settings)["status"] == "failed"
        tally["loss caught"] += findings.gate([slower], settings)["status"] == "failed"
        tally["ratio covered"] += covers(noise.ratio(slower.speeds, slower.baseline.speeds), 1 - LOSS)
        tally["speed covered"] += covers(noise.speed(equal.speeds), 1)
    return {name: found / count for name, found in tally.items()}


def main() -> None:
    for scenario in SCENARIOS:
        print(scenario, *(f"{name} {share:.1%}" for name, share in shares(scenario, 4000).items()), sep="  ")


if __name__ == "__main__":
    main()
