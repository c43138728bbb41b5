"""The methods of `Fit`, for every kind of model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pstrat as ps
from pstrat.report import page

NO_EXCLUSION = [ps.Stratum("never_taker", exclusion=False), "complier", "always_taker"]
MODEL_OPTIONS = {
    "BART and GLM": dict(outcome_model=ps.GLM()),
    "GLM and BART": dict(strata_model=ps.GLM(), outcome="passed"),
    "gaussian": dict(family="gaussian"),
    **{k: dict(family=k, outcome="time") for k in ("lognormal", "gamma", "inverse_gaussian")},
    **{k: dict(family=k, outcome="count") for k in ("poisson", "negative_binomial")},
    "weibull": dict(family="weibull", outcome="time", event="observed", glm=True),
    "censored lognormal": dict(family="lognormal", outcome="time", event="observed", horizon=2.0),
    "defiers": dict(strata=["never_taker", "complier", "always_taker", "defier"]),
    "no exclusion": dict(strata=NO_EXCLUSION, outcome="passed"),
    "at random": dict(
        outcome="incomplete_y", covariates=["x", "incomplete_region"], missing="model"
    ),
    "latent": dict(outcome="incomplete_y", missing="model", missingness="latent_ignorable"),
    "survey": dict(weights="weight", cluster="school"),
    "known assignment": dict(assignment_probability="propensity_score", glm=True),
    "sites": dict(outcome_model=ps.GLM(random_intercepts="region"), covariates=["x"]),
}


@pytest.fixture(scope="module")
def rows(data):
    rows, rng = data.head(300), np.random.default_rng(1)
    return rows.assign(
        time=np.exp(rows.y / 3),
        count=rng.poisson(np.exp(rows.y / 3)),
        observed=rng.random(300) < 0.8,
        incomplete_y=rows.y.where(rows.noise < 0.8),
        incomplete_region=rows.region.where(rng.random(300) < 0.9),
    )


@pytest.mark.parametrize("kind", MODEL_OPTIONS)
def test_every_model_supports_all_methods_and_round_trips(
    kind, fit_model, rows, compute_late_from_predictions, tmp_path, monkeypatch
):
    # test_output.py renders each kind of plot; rendering them here would only add run time.
    monkeypatch.setattr(page, "_encode_plot", lambda table: "")
    original = fit_model(rows, **{"covariates": ["x"]} | MODEL_OPTIONS[kind], draws=20)
    original.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc")
    assert loaded.idata.identical(original.idata) and repr(loaded.model) == repr(original.model)
    assert loaded.predict(rows).identical(original.predict(rows))
    for compute_table in (
        lambda fit: fit.effect("x", bins=2),
        lambda fit: fit.effect(estimand="sample"),
        lambda fit: fit.membership(),
        lambda fit: fit.check_fit(),
    ):
        pd.testing.assert_frame_equal(compute_table(loaded), compute_table(original))
        assert np.isfinite(compute_table(original)).all(axis=None)
    weights = rows.weight if "weights" in MODEL_OPTIONS[kind] else 1.0
    expected = compute_late_from_predictions(original, rows, weights).mean()
    assert original.effect(estimand="mixed").estimate.item() == pytest.approx(expected, rel=1e-5)
    assert np.isfinite(
        original.compute_log_likelihood().log_likelihood.to_dataset().to_dataarray()
    ).all()
    prior = original.model.prior_predictive(20, 0).prior_predictive
    assert not any(draws.isnull().any() for draws in prior.values())
    original.report(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert "<th>DML</th>" in text
    assert "is left out" not in text
    assert ("<h2>Sensitivity" in text) == (kind not in ("defiers", "no exclusion"))


@pytest.mark.parametrize("outcome_model", [ps.BART(), ps.GLM()], ids=["BART", "GLM"])
@pytest.mark.parametrize("strata_model", [ps.BART(), ps.GLM()], ids=["BART", "GLM"])
def test_component_pairings_recover_group_effects(
    strata_model, outcome_model, fit_model, data, is_near_truth
):
    fit = fit_model(data, strata_model=strata_model, outcome_model=outcome_model, draws=100)
    truth = data[data.stratum == "complier"].groupby("region").gain.mean()
    assert is_near_truth(fit.effect("region"), truth, 0.2) and fit.late.std_error < 0.15


@pytest.mark.parametrize("family", ["weibull", "lognormal"])
def test_survival_recovers_known_curves(family, fit_model, simulate_data, is_near_truth):
    from scipy import integrate, stats

    rows, rng = simulate_data(2500, seed=3, confounded=False), np.random.default_rng(4)
    distribution = {"weibull": stats.weibull_min(1.5), "lognormal": stats.lognorm(0.7)}[family]
    time = (
        distribution.rvs(len(rows), rng)
        * (1 + rows.w)
        * np.where(rows.stratum == "complier", 1, 0.4)
    )
    # Censoring is far heavier in one arm, which must not look like an invalid instrument.
    censoring_time = rng.exponential(np.where(rows.z, 20, 2))
    rows = rows.assign(y=np.minimum(time, censoring_time), observed=time <= censoring_time)
    fit = fit_model(rows, [], family=family, event="observed", horizon=2.0)
    times = np.array([0.5, 1, 2])
    table = fit.survival(times)
    assert is_near_truth(table, distribution.sf(times / 2) - distribution.sf(times), 0.05)
    assert_allclose(
        table[["treated", "control"]].T,
        [distribution.sf(times / 2), distribution.sf(times)],
        atol=0.07,
    )
    restricted_mean_effect = integrate.quad(
        lambda t: distribution.sf(t / 2) - distribution.sf(t), 0, 2
    )[0]
    assert is_near_truth(fit.compare(), restricted_mean_effect, 0.07)
    dense_curve = fit.survival(np.linspace(0, 1.2, 100)).estimate
    area = np.trapezoid(dense_curve, dense_curve.index)
    assert fit.restricted_mean(1.2).estimate.item() == pytest.approx(area, rel=1e-3)
    assert "instrument_1" in fit.survival(1, stratum="never_taker")
    shares = fit.inequalities().estimate.groupby("treatment").sum()
    assert_allclose(shares, (rows.stratum == "complier").mean(), atol=0.05)
    assert not fit.inequalities().alerts and not fit.check_fit().alerts
    with pytest.raises(ValueError, match="follow-up"):
        fit.survival(1e3)


def test_survival_requires_censored_times(continuous_fit):
    for method in (continuous_fit.survival, continuous_fit.restricted_mean):
        with pytest.raises(ValueError, match="event="):
            method(1)


def test_draws_depend_on_seed_and_not_on_cores(build_model, rows):
    options = dict(draws=40, tune=40, chains=3, progressbar=False)
    serial, parallel, reseeded = (
        build_model(rows).fit(**options, cores=cores, random_seed=seed)
        for cores, seed in [(1, 1), (2, 1), (1, 2)]
    )
    assert serial.idata.identical(parallel.idata) and serial.effect("x").equals(
        parallel.effect("x")
    )
    assert not np.isin(serial.late.draws, reseeded.late.draws).any()


@pytest.mark.parametrize("glm", [False, True])
def test_draws_are_invariant_to_units_and_row_order(fit_model, rows, glm):
    original_rows = rows.copy(deep=True)
    options = dict(glm=glm, draws=40, weights="weight")
    draws = fit_model(rows, **options).late.draws
    pd.testing.assert_frame_equal(rows, original_rows)
    changes = [
        (rows.assign(y=1e12 * (rows.y + 3)), 1e12),
        (rows.assign(y=1e-12 * rows.y), 1e-12),
        (rows.assign(x=1e4 * rows.x - 77), 1),
        (rows.assign(weight=1e6 * rows.weight), 1),
    ]
    for changed, scale in changes:
        assert_allclose(fit_model(changed, **options).late.draws, scale * draws, rtol=1e-5)
    shuffled = fit_model(rows.sample(frac=1, random_state=0), **options)
    assert_allclose(shuffled.late.draws, draws, rtol=1e-5)


def test_equal_weights_match_unweighted_fit(fit_model, rows):
    weighted = fit_model(rows.assign(weight=7.0), weights="weight", draws=20)
    assert_array_equal(weighted.late.draws, fit_model(rows, draws=20).late.draws)


def test_duplicates_within_a_cluster_add_no_information(fit_model, rows):
    duplicated_rows = pd.concat([rows.assign(unit=range(len(rows)))] * 5)
    clustered, unclustered = (
        fit_model(duplicated_rows, [], cluster="unit", draws=600),
        fit_model(rows, [], draws=600),
    )
    assert clustered.late.std_error == pytest.approx(unclustered.late.std_error, rel=0.12)
    pd.testing.assert_series_equal(
        clustered.summary().std_error, unclustered.summary().std_error, rtol=0.12
    )
