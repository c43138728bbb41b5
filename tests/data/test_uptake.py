"""Comparisons of the arms' uptake, on which the design of several arms depends."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit, softmax

import pstrat as ps
from pstrat.data.uptake import UptakeRates

ROLES = dict(outcome="y", treatment="w", instrument="z", covariates=["x"])
LABELS = np.array(["none", "diet", "therapy"])


def simulate_confounded_offers(seed, row_count=3000):
    """The covariate drives both the arm and the acceptance of each offer."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    probabilities = softmax(np.outer(x, [0, 1, -1]), axis=1)
    arm = (rng.random((row_count, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    uptake = arm * (rng.random(row_count) < expit(np.where(arm == 1, 2, 1) * x))
    y = uptake + x + rng.normal(size=row_count)
    return pd.DataFrame(dict(y=y, w=LABELS[uptake], z=LABELS[arm], x=x))


@pytest.mark.parametrize("seed", range(5))
def test_third_arm_does_not_contaminate_the_control_arm(seed):
    model = ps.Model(simulate_confounded_offers(seed), **ROLES)
    assert model.specification.study.get_labels("instrument")[0] == "none"


def test_difference_matches_the_regression_on_two_arms():
    data = simulate_confounded_offers(0)
    study = ps.Model(data, **ROLES).specification.study
    arm, treatment = (study.get_labels(role).index("diet") for role in ("instrument", "treatment"))
    pair = data.query("z != 'therapy'").assign(
        taken=lambda d: 1.0 * (d.w == "diet"), offered=lambda d: 1.0 * (d.z == "diet")
    )
    expected = smf.ols("taken ~ offered + x", pair).fit(cov_type="HC0")
    uptake = UptakeRates.from_study(study)
    assert uptake.differences[0, arm, treatment] == pytest.approx(expected.params["offered"])
    assert uptake.std_errors[0, arm, treatment] == pytest.approx(expected.bse["offered"])
