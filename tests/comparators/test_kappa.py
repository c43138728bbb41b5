from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm

import pstrat as ps
from pstrat.comparators.kappa import VARIANTS, estimate_kappa
from pstrat.data.validation import prepare_study


@pytest.mark.parametrize("model", ["logit", "probit"])
def test_variants_follow_their_definitions(make_trial, roles, model):
    data = make_trial()
    y, w, z = data.y, data.w, data.z
    p = getattr(sm, model.title())(z, sm.add_constant(data[["a", "b"]])).fit(disp=0).predict()
    d = (z - p) / (p * (1 - p))
    k, k1, k0 = 1 - w * (1 - z) / (1 - p) - (1 - w) * z / p, w * d, (w - 1) * d

    def compute_arm_contrast(v):
        return np.average(v, weights=z / p) - np.average(v, weights=(1 - z) / (1 - p))

    expected = {
        "tau_u": compute_arm_contrast(y) / compute_arm_contrast(w),
        "tau_a10": k1 @ y / k1.sum() - k0 @ y / k0.sum(),
        "tau_a": d @ y / k.sum(),
        "tau_a1": d @ y / k1.sum(),
        "tau_a0": d @ y / k0.sum(),
    }
    for variant, value in expected.items():
        result = ps.kappa(data, **roles, variant=variant, propensity=model)
        assert result.estimate == pytest.approx(value, rel=1e-8)


@pytest.mark.parametrize("model", ["cbps", "logit", "probit"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_standard_error_is_the_infinitesimal_jackknife(make_trial, roles, variant, model):
    """Perturbing a cluster's weight gives its influence, including via the propensity score."""
    study = prepare_study(
        make_trial(200).assign(g=lambda d: d.g % 12), **roles, weights="v", cluster="g"
    )

    def estimate_perturbed(cluster, step):
        weights = study.weights * (1 + step * (study.cluster == cluster))
        return estimate_kappa(replace(study, weights=weights), variant, model, "classical").estimate

    influence = [
        (estimate_perturbed(g, 1e-4) - estimate_perturbed(g, -1e-4)) / 2e-4 for g in range(12)
    ]
    result = estimate_kappa(study, variant, model, "classical")
    assert result.std_error == pytest.approx(np.linalg.norm(influence), rel=1e-6)


def test_invalid_options_raise(make_trial, roles):
    with pytest.raises(ValueError, match="'tau_a10'"):
        ps.kappa(make_trial(), **roles, variant="tau")
    with pytest.raises(ValueError, match="'probit'"):
        ps.kappa(make_trial(), **roles, propensity="forest")
    with pytest.raises(ValueError, match="no logit model is fitted"):
        ps.kappa(make_trial(), **roles, propensity="logit", assignment_probability="p")
