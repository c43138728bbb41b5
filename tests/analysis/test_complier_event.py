"""An instrument and an intermediate event together. `tests/oracle` tests each output's value."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.special import expit

import pstrat as ps

SAMPLER_OPTIONS = dict(draws=150, tune=100, chains=2, cores=1, random_seed=1, progressbar=False)
ROLES = dict(outcome="y", treatment="w", instrument="z", intermediate="s")
GLM_OPTIONS = dict(covariates=["x"], strata_model=ps.GLM(), outcome_model=ps.GLM())


def simulate_trial(row_count=4000, event_shift=1.2):
    """Simulate outcomes for all rows. The effect is 1 + x, plus 2 for a change in the event."""
    rng, rows = np.random.default_rng(0), np.arange(row_count)
    x, z = rng.normal(size=row_count), rng.integers(2, size=row_count)
    compliance_type = rng.choice([-1, 0, 1], row_count, p=[0.2, 0.65, 0.15])
    w = np.where(compliance_type == 0, z, compliance_type > 0)
    treatments = np.array([[0], [1]])
    events = rng.random(row_count) < expit(0.5 * x + compliance_type + event_shift * treatments)
    outcomes = x + 2 * compliance_type + 2 * events + treatments * (1 + x)
    y = outcomes[w, rows] + rng.normal(size=row_count)
    names = np.array([["never", "if_treated"], ["if_control", "always"]])
    stratum = np.where(compliance_type == 0, names[*(1 * events)], "noncomplier")
    effect = outcomes[1] - outcomes[0]
    return pd.DataFrame(
        dict(y=y, z=z, w=w, s=1 * events[w, rows], x=x, stratum=stratum, effect=effect)
    )


def truncate_outcome(data):
    return data.assign(y=data.y.where(data.s == 1))


@pytest.fixture(scope="module")
def trial():
    return truncate_outcome(simulate_trial())


@pytest.fixture(scope="module")
def complier_fit(trial):
    return ps.Model(trial, **ROLES, **GLM_OPTIONS).fit(**SAMPLER_OPTIONS)


def solve_bounds(data):
    """Optimise over the outcomes of 'always', within the treated compliers' distribution."""
    values = np.sort(data.y.dropna().unique())

    def compute_complier_masses(treatment):
        is_in_cell = (data.w == treatment).to_numpy()[:, None] & (
            data.y.to_numpy()[:, None] == values
        )
        return is_in_cell[data.z == treatment].mean(0) - is_in_cell[data.z != treatment].mean(0)

    control, treated = map(compute_complier_masses, (0, 1))
    constraints = dict(A_eq=[np.ones(len(values))], b_eq=[control.sum()])
    constraints["bounds"] = [(0, mass) for mass in treated]
    totals = np.array([sign * linprog(sign * values, **constraints).fun for sign in (1, -1)])
    return (totals - control @ values) / control.sum()


def test_bounds_solve_the_linear_program(trial):
    data = trial.assign(y=(trial.y / 2).round().clip(0, 3))
    bounds = ps.bounds(data, **ROLES)
    assert bounds.method == "Chen and Flores"
    assert_allclose([bounds.lower, bounds.upper], solve_bounds(data), atol=1e-4)


def test_bounds_without_noncompliers_are_lees(trial):
    data = trial[trial.stratum != "noncomplier"]
    lee = ps.bounds(data, outcome="y", treatment="z", intermediate="s")
    bounds = ps.bounds(data, **ROLES)
    assert_allclose([bounds.lower, bounds.upper], [lee.lower, lee.upper], atol=1e-3)
    assert_allclose(bounds.interval(), lee.interval(), atol=0.1 * lee.lower_std_error)


def test_estimate_lies_within_its_bounds(trial, complier_fit, is_near_truth):
    bounds = complier_fit.bounds()
    assert is_near_truth(complier_fit.late, trial.effect[trial.stratum == "always"].mean(), 0.15)
    assert bounds.lower < complier_fit.late.estimate < bounds.upper
    assert "principal ignorability among compliers" in " ".join(complier_fit.summary().notes)
    assert "Naive 2SLS" in complier_fit.compare().index


@pytest.mark.parametrize(
    ("monotonicity", "event_shift"), [("increasing", 1.2), ("decreasing", -1.2)]
)
def test_prespecified_direction_with_every_outcome(monotonicity, event_shift, is_near_truth):
    data = simulate_trial(event_shift=event_shift)
    fit = ps.Model(data, **ROLES, **GLM_OPTIONS, monotonicity=monotonicity).fit(**SAMPLER_OPTIONS)
    expected = data[data.stratum != "noncomplier"].groupby("stratum").effect.mean()
    assert set(expected.index) == {name for name in fit.model.strata if "taker" not in name}
    for stratum, effect in expected.items():
        assert is_near_truth(fit.effect(stratum=stratum), effect, 0.3)


def test_refuted_direction_is_reported(trial):
    bounds = ps.bounds(trial, **ROLES, monotonicity="decreasing")
    assert any("refute monotonicity='decreasing'" in note for note in bounds.notes)


def test_saved_fit_gives_the_same_results(complier_fit, tmp_path):
    complier_fit.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.summary(), complier_fit.summary())
    assert loaded.model.variant(monotonicity="increasing").strata[:2] == ("always", "if_treated")


def test_absent_noncompliers_are_left_out(trial):
    model = ps.Model(trial[trial.w <= trial.z], **ROLES)
    expected = ["never_taker_with_event", "never_taker_without_event"]
    assert [name for name in model.strata if "taker" in name] == expected


@pytest.mark.parametrize(
    ("modify_data", "options", "message"),
    [
        (lambda d: d, dict(strata=["always", "never"]), "strata= is not supported"),
        (lambda d: d, dict(principal_ignorability=False, family="gaussian"), "shape"),
        (lambda d: d, dict(missing="model", missingness="latent_ignorable"), "latent_ignorable"),
        (lambda d: d, dict(treatment="z"), "leave out instrument="),
        (lambda d: d.assign(w=d.w * (2 + d.x.abs())), {}, "treatment 'w' must be binary"),
        (lambda d: d.assign(z=d.z * (1 + (d.x > 0))), {}, "instrument 'z' must be binary"),
        (lambda d: d.assign(z=1 - d.z), {}, "lowers uptake"),
        (lambda d: d[(d.w == 1) | (d.s == 0)], {}, "no complier has the event"),
    ],
)
def test_unsupported_arguments_are_refused(trial, modify_data, options, message):
    with pytest.raises(ValueError, match=message):
        ps.Model(modify_data(trial), **ROLES | options)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("inequalities", {}, "Fit.inequalities is not available"),
        ("sensitivity", dict(direct_effect=0.1), "direct_effect is not available"),
        ("sensitivity", dict(defier_share=0.1, defier_effect=1), "defier_effect is not available"),
        ("bounds", dict(stratum="never_taker_with_event"), "Exclusion fixes"),
        ("effect", dict(stratum="never"), "has no effect"),
    ],
)
def test_unsupported_outputs_are_refused(complier_fit, method, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(complier_fit, method)(**options)
