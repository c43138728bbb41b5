"""`effect_prior`, against conjugate answers, quadrature and importance sampling."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pstrat as ps
from pstrat.estimands.summary import build_context, compute_summary
from pstrat.inference.engine import Mode
from pstrat.inference.prior_update import update_draws
from pstrat.model.priors import GRID_PROBABILITIES, Prior, build_normal_prior
from pstrat.report import page
from pstrat.sampling.posterior import PreparedModel

ROLES = {"outcome": "y", "treatment": "w", "instrument": "z", "covariates": ["x", "group"]}
GLM_COMPONENTS = {"strata_model": ps.GLM(), "outcome_model": ps.GLM()}
FIT_OPTIONS = {"draws": 500, "random_seed": 1, "progressbar": False, "cores": 1}


@cache
def simulate_trial(row_count=1500):
    rng = np.random.default_rng(0)
    x, rank = rng.normal(size=row_count).round(1), rng.random(row_count)
    z, group, arm = (rng.integers(0, count, row_count) for count in (2, 3, 3))
    w = 1 * ((rank < 0.15) | ((rank < 0.8) & (z == 1)))
    y = x / 2 + w * (0.5 + group / 2) + rng.normal(size=row_count)
    times, censoring_times = np.exp(y / 2), rng.exponential(6, row_count)
    offered = np.where(rank < 0.7, arm, 0)
    return pd.DataFrame(
        {
            "x": x,
            "group": pd.Categorical.from_codes(group, list("abc")),
            "z": z,
            "w": w,
            "y": y,
            "score": np.digitize(y, [-1, 0, 1, 2]),
            "is_rare": y > 3.2,
            "time": np.minimum(times, censoring_times),
            "event": times < censoring_times,
            "dose": w * (1 + rng.poisson(2, row_count)),
            "arm": pd.Categorical.from_codes(arm, ["none", "A", "B"]),
            "offered": pd.Categorical.from_codes(offered, ["none", "A", "B"]),
            "arm_outcome": x / 2 + offered + rng.normal(size=row_count),
            "survivor_outcome": np.where(w == 1, y, np.nan),
            "site": rng.integers(0, 40, row_count),
        }
    )


MODEL_OPTIONS = {
    "numeric": {},
    "forests": {"strata_model": ps.BART(n_trees=5), "outcome_model": ps.BART(n_trees=5)},
    "clusters": {"cluster": "site"},
    "mixture": {"family": "gaussian"},
    "score": {"outcome": "score"},
    "rare": {"outcome": "is_rare"},
    "censored": {"outcome": "time", "event": "event", "horizon": 3},
    "lognormal": {"outcome": "time", "event": "event", "horizon": 3, "family": "lognormal"},
    "dose": {"treatment": "dose"},
    "arms": {"outcome": "arm_outcome", "treatment": "offered", "instrument": "arm"},
    "survivors": {
        "outcome": "survivor_outcome",
        "treatment": "z",
        "instrument": None,
        "intermediate": "w",
    },
}


@cache
def fit_flat(kind):
    model = ps.Model(simulate_trial(), **ROLES | GLM_COMPONENTS | MODEL_OPTIONS[kind])
    return model.fit(**FIT_OPTIONS)


@cache
def fit_with_prior(kind, distance, width):
    """Reuse the flat fit's draws. The normal prior is in that fit's standard errors."""
    flat = fit_flat(kind)
    mean, error = flat.late.estimate, flat.late.std_error
    model = flat.model.variant(
        effect_prior=build_normal_prior(mean + distance * error, width * error)
    )
    prepared_model = PreparedModel(model.specification, flat.posterior.prepared_model.feature_map)
    context = build_context(replace(flat.posterior, prepared_model=prepared_model))
    summary = replace(flat._summary, reported=compute_summary(context, Mode.REPORTED))
    return ps.Fit(model, context, summary, flat.idata.copy())


def compute_conjugate(distance, width):
    """Return the posterior mean and standard deviation, for a standard normal likelihood."""
    return distance / (1 + width**2), width / np.sqrt(1 + width**2)


@pytest.mark.parametrize("distance", [0, 2, -8, 30])
@pytest.mark.parametrize("width", [1e-4, 0.05, 1, 20])
def test_update_matches_the_conjugate_normal_posterior(distance, width):
    draws = np.random.default_rng(0).normal(size=4000)
    draws = 500 + 40 * stats.zscore(draws)
    prior = build_normal_prior(500 + 40 * distance, 40 * width)
    updated = (update_draws(draws, prior, len(draws)) - 500) / 40
    mean, sd = compute_conjugate(distance, width)
    assert updated.mean() == pytest.approx(mean, abs=0.01 * sd)
    assert updated.std() == pytest.approx(sd, rel=0.01)


BIMODAL = stats.Mixture([stats.Normal(mu=-2), stats.Normal(mu=3, sigma=0.5)], weights=[0.7, 0.3])


@pytest.mark.parametrize(
    ("likelihood", "prior"),
    [
        (stats.norm(), stats.t(3, 6, 0.5)),
        (stats.norm(), stats.cauchy(4, 0.05)),
        (stats.norm(), stats.halfnorm(5, 2)),
        (stats.norm(), stats.uniform(-0.5, 3)),
        (stats.norm(), stats.laplace(-2, 0.3)),
        (stats.gamma(4), stats.norm(8, 1.5)),
        (stats.t(4), stats.norm(3, 1)),
        (BIMODAL, stats.norm(2, 2)),
    ],
)
def test_update_matches_quadrature(likelihood, prior):
    probabilities = (np.random.default_rng(0).permutation(4000) + 0.5) / 4000
    draws = (likelihood.icdf if likelihood is BIMODAL else likelihood.ppf)(probabilities)
    updated = update_draws(draws, Prior("test", prior.ppf(GRID_PROBABILITIES)), len(draws))
    grid = np.linspace(-15, 25, 200_001)
    cdf = np.cumsum(likelihood.pdf(grid) * prior.pdf(grid))
    # The Kolmogorov distance. Independent exact draws would be at about 0.014.
    assert stats.kstest(updated, lambda x: np.interp(x, grid, cdf / cdf[-1])).statistic < 0.03


@pytest.mark.parametrize("kind", MODEL_OPTIONS)
@pytest.mark.parametrize(("distance", "width"), [(-2, 1), (-5, 0.01)])
def test_every_design_matches_the_conjugate_posterior(kind, distance, width):
    flat, fit = fit_flat(kind).late, fit_with_prior(kind, distance, width)
    mean, sd = compute_conjugate(distance, width)
    assert (fit.late.estimate - flat.estimate) / flat.std_error == pytest.approx(mean, abs=0.1 * sd)
    assert fit.late.std_error / flat.std_error == pytest.approx(sd, rel=0.06)
    assert fit.effect()["estimate"].item() == pytest.approx(fit.late.estimate)


@pytest.mark.parametrize("kind", ["numeric", "mixture", "rare", "survivors"])
def test_summary_matches_importance_sampling(kind):
    flat, fit = fit_flat(kind), fit_with_prior(kind, -1.5, 1)
    weights = stats.norm(-1.5).pdf(stats.zscore(flat.late.draws))
    for name, draws in flat._summary.reported.items():
        mean = np.average(draws, 0, weights)
        sd = np.sqrt(np.average((draws - mean) ** 2, 0, weights))
        actual = fit._summary.reported[name]
        assert (np.abs(actual.mean(axis=0) - mean) < 0.1 * sd).all(), name
        assert_allclose(actual.std(axis=0), sd, rtol=0.08, err_msg=name)


@pytest.mark.parametrize("kind", ["numeric", "mixture"])
def test_wide_prior_changes_nothing(kind):
    flat, fit = fit_flat(kind), fit_with_prior(kind, 0, 1e4)
    assert_allclose(fit.late.draws, flat.late.draws, atol=1e-3 * flat.late.std_error)
    for options in ({"by": "group"}, {"estimand": "treated"}):
        actual, expected = fit.effect(**options), flat.effect(**options)
        assert_allclose(actual["estimate"], expected["estimate"], atol=0.05 * flat.late.std_error)
        assert_allclose(actual["std_error"], expected["std_error"], rtol=0.05)


@pytest.mark.parametrize("kind", ["numeric", "forests", "clusters", "mixture", "dose"])
def test_subgroups_average_to_the_effect(kind):
    flat, fit = fit_flat(kind), fit_with_prior(kind, -5, 0.01)
    table, flat_table = fit.effect("group"), flat.effect("group")
    average = table["estimate"] @ np.array(table.attrs["share"])
    assert average == pytest.approx(fit.late.estimate, abs=0.1 * flat.late.std_error)
    # Knowing the average of 3 similar, independent groups removes a third of each one's variance.
    assert (table["std_error"] / flat_table["std_error"]).mean() == pytest.approx(0.82, abs=0.1)
    assert any("has the prior effect_prior" in note for note in table.notes)


@pytest.mark.parametrize("kind", ["numeric", "clusters", "mixture"])
def test_populations_like_the_study_follow_the_prior(kind):
    flat, fit = fit_flat(kind), fit_with_prior(kind, -5, 0.01)
    error = flat.late.std_error
    for compute_row in (
        lambda fit: fit.effect(estimand="treated").iloc[0],
        lambda fit: fit.transport(simulate_trial(), among="compliers"),
    ):
        actual, unconditioned = compute_row(fit), compute_row(flat)
        assert (actual.estimate - unconditioned.estimate) / error == pytest.approx(-5, abs=0.5)
        assert actual.std_error < 0.5 * error


@pytest.mark.parametrize("kind", ["numeric", "mixture"])
def test_prior_of_no_effect_removes_the_intention_to_treat_effect(kind):
    flat = fit_flat(kind)
    fit = fit_with_prior(kind, -flat.late.estimate / flat.late.std_error, 0.01)
    actual, unconditioned = (f.summary().loc["intention to treat"] for f in (fit, flat))
    assert abs(actual["estimate"]) < 0.1 * unconditioned["std_error"]
    assert actual["std_error"] < 0.1 * unconditioned["std_error"]
    assert any("conflicts with the data" in alert for alert in fit.alerts)
    assert not any("differs significantly" in alert for alert in fit.alerts)


def test_distribution_implies_the_effect():
    fit, error = fit_with_prior("score", -4, 0.05), fit_flat("score").late.std_error
    implied_effect = fit.distribution()["estimate"] @ np.arange(5)
    assert implied_effect == pytest.approx(fit.late.estimate, abs=0.1 * error)


@pytest.mark.parametrize("kind", ["censored", "lognormal"])
def test_survival_curves_and_restricted_means_imply_the_effect(kind):
    fit, error = fit_with_prior(kind, -4, 0.05), fit_flat(kind).late.std_error
    area = fit.survival((np.arange(60) + 0.5) / 20)["estimate"].sum() / 20
    assert area == pytest.approx(fit.late.estimate, abs=0.15 * error)
    row = fit.restricted_mean(2.99).iloc[0]
    assert row["estimate"] == pytest.approx(fit.late.estimate, abs=0.15 * error)
    assert row["std_error"] < 0.15 * error
    table = fit.restricted_mean(2.99, by="group")
    average = table["estimate"] @ np.array(table.attrs["share"])
    assert average == pytest.approx(row["estimate"], abs=0.15 * error)


def test_sensitivity_starts_from_the_effect():
    fit = fit_with_prior("numeric", -2, 1)
    assert fit.sensitivity([0.0])["estimate"].item() == pytest.approx(fit.late.estimate)


def test_outputs_without_the_prior_say_so():
    flat, fit = fit_flat("rare"), fit_with_prior("rare", -2, 1)
    for name in ("effect_tree", "importance", "profile", "check_fit", "inequalities"):
        table = getattr(fit, name)()
        assert f"effect_prior is not used by Fit.{name}." in table.notes
        assert table.equals(getattr(flat, name)())
    for estimand in ("mixed", "sample"):
        table = fit.effect(estimand=estimand)
        assert table.equals(flat.effect(estimand=estimand))
        assert [n for n in table.notes if "effect_prior" in n] == [
            f"effect_prior is not used by Fit.effect(estimand={estimand!r})."
        ]
    assert "effect_prior is not used by Fit.bounds." in fit.bounds().notes
    assert "Fit.membership" in fit.membership().attrs["note"]
    assert "Fit.predict" in fit.predict(simulate_trial().head(2)).attrs["note"]
    assert "note" not in flat.membership().attrs


def test_prior_is_fitted_saved_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_encode_plot", lambda table: "")
    flat = fit_flat("numeric")
    model = ps.Model(simulate_trial(), **ROLES, effect_prior=pm.Normal.dist(0.8, 0.1))
    fit = model.variant(**GLM_COMPONENTS).fit(**FIT_OPTIONS)
    mean, error = flat.late.estimate, flat.late.std_error
    expected, _ = compute_conjugate((0.8 - mean) / error, 0.1 / error)
    assert fit.late.estimate == pytest.approx(mean + error * expected, abs=0.05 * error)
    assert np.array_equal(fit.idata["posterior"]["late"].values.ravel(), fit.late.draws)
    assert not fit.alerts

    fit.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc")
    assert loaded.effect("group").equals(fit.effect("group"))
    loaded.report(tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    for text in (repr(loaded), repr(loaded.model.variant(family="gaussian")), report):
        assert "effect_prior=Normal(median 0.8," in " ".join(text.split())
    assert "sceptical" in report
    assert "effect_prior" not in repr(loaded.model.variant(effect_prior=None))

    table = loaded.prior_sensitivity()
    assert table.index.tolist() == ["flat", "sceptical", "supplied"]
    sceptical, _ = compute_conjugate(-mean / error, 0.1 * simulate_trial()["y"].std() / error)
    assert_allclose(table["shift"], [0, sceptical, expected], atol=0.05)
    assert table["estimate"].iloc[[0, 2]].tolist() == pytest.approx([mean, fit.late.estimate])


@pytest.mark.parametrize(
    ("build_prior", "error_type", "message"),
    [
        (lambda: 0.3, TypeError, "0.3 is not a prior"),
        (lambda: stats.norm(), TypeError, "pm.Normal.dist"),
        (lambda: pm.Normal.dist([0, 1], 1), TypeError, "one number"),
        (lambda: pm.Flat.dist(), ValueError, "quantile function"),
        (lambda: pm.Geometric.dist(0.5), ValueError, "continuous"),
        (lambda: pm.Normal.dist(0, -1), ValueError, "Normal"),
        (lambda: pm.Normal.dist(pm.Normal.dist(), 1), ValueError, "random parameter"),
        (lambda: pm.Normal.dist(30, 5), ValueError, r"outside \[-1, 1\]"),
    ],
)
def test_invalid_prior_is_refused(build_prior, error_type, message):
    with pytest.raises(error_type, match=f"effect_prior.*{message}"):
        ps.Model(simulate_trial(), **ROLES | {"outcome": "is_rare"}, effect_prior=build_prior())


def test_prior_on_an_unidentified_effect_leaves_one_step_estimates_unchanged():
    names = ["AA", "AB", "AC", "BC", "BB", "CC"]
    strata = [ps.Stratum(name, uptake=dict(enumerate(name))) for name in names]
    trial, rng = simulate_trial(), np.random.default_rng(1)
    pairs = rng.choice(names, len(trial))
    trial = trial.assign(w=[pair[z] for pair, z in zip(pairs, trial["z"], strict=True)])
    model = ps.Model(trial, **ROLES | {"covariates": []}, strata=strata)
    options = FIT_OPTIONS | {"draws": 100}
    flat = model.fit(**options)
    fit = model.variant(effect_prior=build_normal_prior(0.2, 1e-3)).fit(**options)
    assert fit.late.estimate == pytest.approx(0.2, abs=1e-3)
    assert fit.summary().loc["share of AA"].equals(flat.summary().loc["share of AA"])
    assert "one-step estimates do not use that prior" in fit.model.notes[0]
