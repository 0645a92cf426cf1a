"""The statistics of `peftbench compare`, against tables, formulas and simulated runs."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import stdtrit

from benchmarks import gate_simulation
from peftbench.commands.compare import noise
from peftbench.core.stats import STUDENT_T_975

RATES = st.lists(st.floats(1, 1e6), min_size=2, max_size=6)


@pytest.mark.parametrize(
    ("freedom", "tail", "printed"), [(1, 0.025, 12.706), (4, 0.025, 2.776), (30, 0.005, 2.750), (2, 0.0005, 31.599)]
)
def test_students_t_is_that_of_the_tables(freedom, tail, printed):
    assert noise.student_t(freedom, tail) == pytest.approx(printed, abs=1e-3)


@pytest.mark.parametrize("tail", [0.025, 0.005, 0.0002])
def test_students_t_is_exact_where_it_has_a_formula(tail):
    assert noise.student_t(1, tail) == pytest.approx(1 / math.tan(math.pi * tail), rel=1e-9)
    assert noise.student_t(2, tail) == pytest.approx((1 - 2 * tail) / math.sqrt(2 * tail * (1 - tail)), rel=1e-9)


def test_the_cores_table_of_students_t_is_scipys():
    assert {freedom: round(stdtrit(freedom, 0.975), 3) for freedom in STUDENT_T_975} == STUDENT_T_975


@given(RATES, RATES)
def test_swapping_the_sides_inverts_the_ratio(one, other):
    ahead = noise.ratio(noise.Speeds(one), noise.Speeds(other))
    back = noise.ratio(noise.Speeds(other), noise.Speeds(one))
    assert ahead.low <= ahead.value <= ahead.high
    assert (ahead.value * back.value, ahead.low * back.high) == pytest.approx((1, 1))


@given(st.floats(0, 0.2), st.floats(0, 0.05), st.floats(0.001, 0.05))
def test_more_assumed_noise_never_narrows_an_interval(margin, less, step):
    run = noise.Speeds([1], (1 - margin, 1 + margin), 12)
    steady = noise.Speeds([1], (0.999, 1.001), 12)
    assert noise.ratio(run, steady, less).high < noise.ratio(run, steady, less + step).high


@pytest.mark.parametrize("scenario", gate_simulation.SCENARIOS[:5], ids=str)
def test_the_gate_keeps_its_error_rates(scenario):
    found = gate_simulation.shares(scenario, 600)
    assert found["false alarms"] <= 0.05
    assert found["loss caught"] >= 0.95
    assert 0.92 < found["ratio covered"] < 0.99
    assert scenario.repeats == 1 or 0.92 < found["speed covered"] < 0.98
