"""The strata's shares allow for rows whose direction of monotonicity is mistaken."""

import numpy as np
import pandas as pd
import pytest

import pstrat as ps
from pstrat.inference.context import InferenceContext
from pstrat.inference.direction_bias import allow_for_bias, estimate_direction_bias


@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize("max_bias", [0.2, -0.2])
def test_draws_keep_their_mean_and_widen_with_the_bias(max_bias, scale):
    draws, noise = np.random.default_rng(0).normal(size=(2, 100, 1))
    draws *= scale
    adjusted = allow_for_bias(draws, max_bias, noise)
    assert adjusted.mean() == pytest.approx(draws.mean())
    assert adjusted.std() == pytest.approx(draws.std() + 0.15)


def test_bias_is_the_excess_of_the_selected_arms_rate_over_the_minimum():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=300), rng.integers(2, size=300)
    alive = rng.random(300) < 0.6 + 0.1 * z * np.sign(x)
    data = pd.DataFrame({"x": x, "z": z, "alive": alive, "y": np.where(alive, x, np.nan)})
    model = ps.Model(data, outcome="y", treatment="z", intermediate="alive", covariates=["x"])
    fit = model.fit(100, tune=100, chains=2, cores=1, random_seed=0, progressbar=False)
    context = InferenceContext(fit.posterior)

    shares = fit.predict(data, corrected=False)["stratum_probability"]
    control, treated = (
        shares.sel(stratum=["always", name]).sum("stratum").values
        for name in ("if_control", "if_treated")
    )
    is_increasing = context.direction.held_out
    selected = is_increasing * control + (1 - is_increasing) * treated
    expected = np.mean(selected - np.minimum(control, treated))
    assert expected > 0.005
    assert estimate_direction_bias(context) == pytest.approx(expected, rel=1e-3)
