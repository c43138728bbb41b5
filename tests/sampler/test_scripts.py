"""The package against the plain PyMC scripts in models/, which share none of its model code."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from arviz_stats.base import array_stats

import pstrat as ps

MODELS = Path(__file__).parents[2] / "models"


@pytest.mark.parametrize("name", ["glm_mixture", "glm_mean"])
def test_glm_posterior_matches_pymc_script(name):
    script = runpy.run_path(str(MODELS / f"{name}.py"))
    roles = dict(outcome="y", treatment="w", instrument="z", covariates=script["covariates"])
    model = ps.Model(script["data"], **roles, strata_model=ps.GLM(), outcome_model=ps.GLM())
    fit = model.fit(4000, random_seed=1, progressbar=False)
    actual, expected = fit.idata.posterior["late_mixed"].values, script["late"]

    def estimate_variance_of_mean(draws):
        return draws.var() / array_stats.ess(draws)

    mcse = np.sqrt(estimate_variance_of_mean(actual) + estimate_variance_of_mean(expected))
    assert mcse < 0.1 * expected.std()  # Otherwise a chain that does not mix would pass.
    assert abs(actual.mean() - expected.mean()) < 3.5 * mcse
    assert actual.std() == pytest.approx(expected.std(), abs=3.5 * mcse)
