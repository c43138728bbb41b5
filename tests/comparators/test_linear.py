import subprocess
import sys

import numpy as np
import pytest
import statsmodels.api as sm
from linearmodels.iv import IV2SLS

import pstrat as ps
from pstrat.comparators.linear import estimate_linear_first_stage
from pstrat.data.validation import prepare_study

DESIGNS = [{}, {"weights": "v"}, {"cluster": "g"}, {"weights": "v", "cluster": "g"}]


def fit_reduced_form(data, response, design):
    exog = sm.add_constant(data[["z", "a", "b"]])
    model = sm.WLS(response, exog, weights=data["v"] if "weights" in design else 1.0)
    if "cluster" in design:
        return model.fit(cov_type="cluster", cov_kwds={"groups": data.g, "use_correction": False})
    return model.fit(cov_type="HC0")


@pytest.mark.parametrize("design", DESIGNS)
def test_first_stage_matches_statsmodels(make_trial, roles, design):
    data = make_trial()
    expected = fit_reduced_form(data, data.w, design)
    stage = estimate_linear_first_stage(prepare_study(data, **roles, **design))
    assert stage.estimate == pytest.approx(expected.params["z"], rel=1e-10)
    assert stage.f_statistic == pytest.approx(ps.tsls(data, **roles, **design).first_stage_f)
    result = ps.tsls(data, **roles, **design, std_errors="classical")
    assert result.first_stage_f == pytest.approx(expected.tvalues["z"] ** 2, rel=1e-9)


def test_wald_with_a_design_matches_linearmodels(make_trial):
    data = make_trial()
    model = IV2SLS(data.y, np.ones(len(data)), data.w, data.z, weights=data.v)
    expected = model.fit(cov_type="clustered", clusters=data.g)
    result = ps.wald(
        data,
        outcome="y",
        treatment="w",
        instrument="z",
        weights="v",
        cluster="g",
        std_errors="classical",
    )
    assert result.estimate == pytest.approx(expected.params["w"], rel=1e-10)
    assert result.std_error == pytest.approx(expected.std_errors["w"], rel=1e-10)


@pytest.mark.parametrize("design", DESIGNS)
def test_anderson_rubin_inverts_the_reduced_form_test(make_trial, roles, design):
    shapes = set()
    for seed, compliers in [(0, 0.6), *((seed, 0.05) for seed in range(6))]:
        data = make_trial(seed=seed, compliers=compliers)
        data["y"] += 0.2 * seed * data.z  # violates exclusion, so that some sets are two rays
        result = ps.tsls(data, **roles, **design, std_errors="classical")
        confidence_set = result.anderson_rubin(0.9)
        endpoints = [end for pair in confidence_set.intervals for end in pair if np.isfinite(end)]
        shapes.add((len(confidence_set.intervals), confidence_set.bounded))
        for value in endpoints:
            fit = fit_reduced_form(data, data.y - value * data.w, design)
            assert fit.pvalues["z"] == pytest.approx(0.1, rel=1e-7)
        for value in (-1e6, -10, 0, 2, 10, 1e6):
            fit = fit_reduced_form(data, data.y - value * data.w, design)
            assert (value in confidence_set) == (fit.pvalues["z"] > 0.1)
    assert shapes == {(1, True), (1, False), (2, False)}


def test_anderson_rubin_covers_with_weak_instrument(make_trial, roles):
    fits = [ps.tsls(make_trial(300, seed, compliers=0.02), **roles) for seed in range(200)]
    assert 0.91 < np.mean([2 in fit.anderson_rubin() for fit in fits]) < 0.99
    assert all(("weak" in " ".join(fit.notes)) == (fit.effective_f < 23.1) for fit in fits)


def test_nearly_collinear_covariates_are_kept_and_collinear_ones_dropped(make_trial, roles):
    data = make_trial().assign(year=lambda d: 2000 + 3 * d.a)
    raw = data.assign(s=data.year**2, t=data.year**3, copy=1e-9 * data.year, one=0.1)
    well_scaled = data.assign(s=data.a**2, t=data.a**3)
    result = ps.tsls(raw, **roles | {"covariates": ["year", "s", "t", "copy", "one"]})
    expected = IV2SLS(
        well_scaled.y, sm.add_constant(well_scaled[["a", "s", "t"]]), well_scaled.w, well_scaled.z
    ).fit()
    assert result.estimate == pytest.approx(expected.params["w"], rel=1e-7)


def test_high_leverage_regression_keeps_coverage(make_trial, roles):
    covered = []
    for seed in range(150):
        data = make_trial(120, seed).assign(site=[f"s{i // 2}" for i in range(120)])
        fit = ps.tsls(data, **roles | {"covariates": ["a", "b", "site"]})
        covered.append(fit.interval()[0] < 2 < fit.interval()[1])
    assert np.mean(covered) > 0.91


def test_wald_rejects_covariates(make_trial, roles):
    with pytest.raises(ValueError, match=r"ps\.tsls"):
        ps.wald(make_trial(), **roles)


def test_estimators_import_only_required_dependencies():
    script = """
import sys, pandas as pd, pstrat as ps
data = pd.DataFrame({"y": range(8), "w": [0, 0, 0, 1, 0, 1, 1, 1], "z": [0] * 4 + [1] * 4})
roles = dict(outcome="y", treatment="w", instrument="z")
ps.wald(data, **roles), ps.kappa(data, **roles)
assert not {"linearmodels", "sklearn"} & set(sys.modules)
ps.tsls(data, **roles), ps.dml(data, **roles)
assert not {"pymc", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
