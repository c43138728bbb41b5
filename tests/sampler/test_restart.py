"""Chains that are stuck restart on a model with a higher noise floor."""

import numpy as np
import pandas as pd
import pytest

import pstrat as ps
from pstrat.analysis import sampling_loop

ROLES = dict(outcome="y", treatment="w", instrument="z", covariates=["a", "b"])


@pytest.fixture
def trial(monkeypatch):
    """With rounds of 20 draws, no chain can converge, and any R-hat above 1 counts as stuck."""
    limits = dict(DEFAULT_DRAWS=20, MAX_SWEEPS=60, _MIN_RESTART_SWEEPS=0, _MAX_PROJECTED_SWEEPS=0)
    for name, value in limits.items():
        monkeypatch.setattr(sampling_loop, name, value)
    rng = np.random.default_rng(0)
    (a, b, noise), z = rng.normal(size=(3, 400)), np.arange(400) % 2
    return pd.DataFrame(dict(a=a, b=b, z=z, w=z * (rng.random(400) < 0.7), y=b + noise))


def test_each_restart_doubles_the_noise_and_is_saved(trial, tmp_path):
    model = ps.Model(trial, **ROLES)
    fit = model.fit(tune=40, random_seed=0, progressbar=False)
    family = fit.posterior.layout.family
    assert family.noise_floor * family.unit == pytest.approx(4, rel=0.15)
    assert fit.idata.posterior.attrs["discarded_sweeps"] == 2 * 60
    assert fit._summary.failures.stopping_reason == "limit"
    assert fit.model.prepared_model is fit.posterior.prepared_model
    assert model.prepared_model.specification.layout.family.noise_floor == 0
    assert fit.late.std_error == pytest.approx(ps.tsls(trial, **ROLES).std_error, rel=0.15)
    fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").predict(trial[:5]).equals(fit.predict(trial[:5]))


@pytest.mark.parametrize(
    ("model_options", "fit_options"),
    [
        ({"outcome_model": ps.BART(n_trees=10)}, {}),
        ({"family": "gaussian"}, {}),
        ({}, {"draws": 20}),
    ],
)
def test_user_settings_prevent_a_restart(trial, model_options, fit_options):
    model = ps.Model(trial, **ROLES, **model_options)
    fit = model.fit(tune=40, random_seed=0, progressbar=False, **fit_options)
    assert fit.model is model
    assert fit.idata.posterior.attrs["discarded_sweeps"] == 0
