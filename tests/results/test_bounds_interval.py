"""The confidence interval of bounds that are separated, equal or crossed."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pstrat as ps
from pstrat.results.bounds import Limit


def build_bounds(lower, upper, lower_std_error=1.0, upper_std_error=1.0):
    return ps.Bounds(
        lower_limits=(Limit(lower, lower_std_error),),
        upper_limits=(Limit(upper, upper_std_error),),
        n_obs=100,
        estimand="effect",
        method="test",
    )


@pytest.mark.parametrize("ci_prob", [0.01, 0.5, 0.8, 0.95, 0.999999])
@pytest.mark.parametrize("width", [0, 1e-16, 1e-3, 1, 50, 1e300])
def test_critical_value_solves_the_imbens_manski_equation(width, ci_prob):
    critical_value = -build_bounds(0, width).interval(ci_prob)[0]
    coverage = stats.norm.cdf(critical_value + width) - stats.norm.cdf(-critical_value)
    assert coverage == pytest.approx(ci_prob, abs=1e-9)


@pytest.mark.parametrize("half_gap", [1e-12, 0.5, 10])
def test_crossed_bounds_give_the_interval_of_their_average(half_gap):
    interval = build_bounds(half_gap, -half_gap).interval()
    assert interval == pytest.approx(stats.norm.interval(0.95))


def test_crossed_bounds_give_more_weight_to_the_precise_limit():
    interval = build_bounds(40, 0, lower_std_error=3).interval()
    assert interval == pytest.approx(stats.norm.interval(0.95, loc=10, scale=1.5))


def test_interval_equals_the_bounds_without_sampling_error():
    assert build_bounds(1, 2, 0, 0).interval() == (1, 2)
    assert build_bounds(1, 1, 0, 0).interval() == (1, 1)


def test_full_compliance_gives_the_intention_to_treat_interval():
    rng = np.random.default_rng(0)
    offered = rng.integers(2, size=300)
    data = pd.DataFrame({"z": offered, "w": offered, "y": rng.random(300) < 0.3 + 0.2 * offered})
    roles = dict(outcome="y", treatment="w", instrument="z")
    bounds, expected = ps.bounds(data, **roles), ps.itt(data, **roles)
    assert (bounds.lower, bounds.upper) == pytest.approx((expected.estimate, expected.estimate))
    assert bounds.interval() == pytest.approx(expected.interval(), abs=1e-3)


def test_equal_survival_gives_the_survivors_difference_in_means():
    rng = np.random.default_rng(0)
    arm, alive = np.arange(160) % 2, np.arange(160) < 120
    outcome = np.where(alive, 2 * arm + rng.normal(size=160), np.nan)
    data = pd.DataFrame({"z": arm, "alive": alive, "y": outcome})
    roles = dict(outcome="y", treatment="z", intermediate="alive")
    expected = data.groupby("z")["y"].mean().diff()[1]

    bounds = ps.bounds(data, **roles)
    lower, upper = bounds.interval()
    assert (bounds.lower, bounds.upper) == pytest.approx((expected, expected))
    assert lower < expected < upper

    fit = ps.Model(data, **roles).fit(50, 50, 1, random_seed=1, progressbar=False)
    assert fit.summary().estimate["lower bound"] == pytest.approx(expected, abs=0.1)
