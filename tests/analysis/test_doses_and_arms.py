"""Doses, several arms and several treatments: published figures and known truths."""

import numpy as np
import pandas as pd
import pytest
from linearmodels.iv import IV2SLS
from numpy.testing import assert_allclose
from scipy.special import expit

import pstrat as ps

SAMPLER_OPTIONS = dict(draws=250, tune=150, chains=2, cores=1, random_seed=1, progressbar=False)
ROLES = dict(outcome="y", treatment="w", instrument="z", covariates=["x"])
CARD_ROLES = dict(outcome="lwage", treatment="educ", instrument="nearc4")
CARD_COVARIATES = ["black", "smsa", "south", "smsa66", *(f"reg66{k}" for k in range(2, 10))]


def simulate_doses(row_count=4000, seed=0):
    """Simulate a confounded dose with a concave response, which is doubled at x > 0."""
    rng = np.random.default_rng(seed)
    x, confounder = rng.normal(size=(2, row_count))
    z = rng.random(row_count) < expit(0.7 * x)
    w0, w1 = (np.clip(np.round(1.5 + 0.5 * x + confounder + shift), 0, 6) for shift in (0, 1.5))
    y0, y1 = ((1 + (x > 0)) * np.sqrt(w + 1) + x + confounder for w in (w0, w1))
    y = np.where(z, y1, y0) + 0.5 * rng.normal(size=row_count)
    return pd.DataFrame(dict(y=y, w=np.where(z, w1, w0), z=1 * z, x=x, gain=y1 - y0, w0=w0, w1=w1))


def compute_causal_response(rows):
    return rows.gain.sum() / (rows.w1 - rows.w0).sum()


@pytest.fixture(scope="module")
def dose_fit():
    return ps.Model(simulate_doses(), **ROLES).fit(**SAMPLER_OPTIONS)


def test_dose_fit_recovers_average_causal_response(dose_fit, is_near_truth):
    rows = simulate_doses()
    assert is_near_truth(
        dose_fit.compare().loc[["Posterior", "DML", "Kappa"]], compute_causal_response(rows), 0.05
    )
    assert is_near_truth(
        dose_fit.effect("x", bins=[-9, 0, 9]),
        rows.groupby(rows.x > 0).apply(compute_causal_response).values,
        0.06,
    )
    step_counts = np.array([((rows.w0 < k) & (k <= rows.w1)).sum() for k in range(1, 7)])
    assert is_near_truth(dose_fit.dose_weights(), step_counts / step_counts.sum(), 0.015)
    assert not dose_fit.dose_weights().alerts


def test_dose_fit_supports_transport_sensitivity_report_and_save(dose_fit, is_near_truth, tmp_path):
    target = simulate_doses(500, 1).query("x > 0")
    assert is_near_truth(
        dose_fit.transport(target, among="compliers"), compute_causal_response(target), 0.06
    )
    assert dose_fit.predict(target).effect.mean() == pytest.approx(
        compute_causal_response(target), abs=0.1
    )
    shift = dose_fit.sensitivity(0.3).estimate.item() - dose_fit.late.estimate
    assert shift == pytest.approx(
        -0.3 / dose_fit.summary().estimate["effect on the dose"], rel=0.02
    )
    dose_fit.report(tmp_path / "report.html")
    assert "is left out" not in (tmp_path / "report.html").read_text()
    dose_fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").dose_weights().equals(dose_fit.dose_weights())
    with pytest.raises(ValueError, match="no strata"):
        dose_fit.membership()


def test_crossing_distributions_raise_an_alert():
    rows = simulate_doses().assign(w=lambda d: np.where(d.z, np.where(d.w0 < 1, 2, 3), d.w0))
    assert any("cross" in alert for alert in ps.Model(rows, **ROLES).fit(**SAMPLER_OPTIONS).alerts)


def test_card_schooling_matches_published_estimates(read_public_data):
    data = read_public_data("card_schooling")
    for options, expected in [
        (dict(covariates=["exper", "expersq", *CARD_COVARIATES]), [0.131504, 0.0539995]),
        (
            dict(
                covariates=["exper", "expersq", *CARD_COVARIATES], instrument=["nearc4", "nearc2"]
            ),
            [0.157059, 0.052413],
        ),
        ({}, [0.188063, 0.026134]),
    ]:
        actual = ps.tsls(data, **CARD_ROLES | options, std_errors="classical")
        assert_allclose([actual.estimate, actual.std_error], expected, atol=5e-7)
    assert ps.wald(data, **CARD_ROLES).estimate == pytest.approx(0.188063, abs=5e-7)
    fit = ps.Model(data, **CARD_ROLES, covariates=["age", *CARD_COVARIATES]).fit(
        random_seed=1, progressbar=False
    )
    assert fit.late.estimate == pytest.approx(0.0827, abs=0.0446)
    assert not any("converged" in alert for alert in fit.alerts)
    # Without centring, the effect and the baseline are correlated and need 47,800 sweeps or more.
    assert fit.idata.posterior.attrs["sweeps"] < 40_000


def test_job_corps_years_match_reference_estimates(read_public_data):
    data = read_public_data("jobcorps_years")
    roles = dict(outcome="earny4", treatment="years_trained", instrument="assignment")
    actual = ps.wald(data, **roles, std_errors="classical")
    assert_allclose([actual.estimate, actual.std_error], [36.204965, 9.259228], atol=5e-7)
    fit = ps.Model(data, **roles).fit(**SAMPLER_OPTIONS)
    assert fit.late.estimate == pytest.approx(36.204965, abs=9.26)
    assert_allclose(fit.dose_weights().estimate, [0.636055, 0.363945], atol=5e-7)


def test_job_corps_subgroup_effects_match_subgroup_tsls(read_public_data):
    data = read_public_data("jobcorps_years")
    roles = dict(outcome="earny4", treatment="trainy1", instrument="assignment")
    roles["covariates"] = list(data.columns[6:])
    table = ps.Model(data, **roles).fit(**SAMPLER_OPTIONS).effect("hispanic")
    for (_, row), (_, rows) in zip(table.iterrows(), data.groupby("hispanic"), strict=True):
        expected = ps.tsls(rows, **roles)
        assert row.estimate == pytest.approx(expected.estimate, abs=0.6 * expected.std_error)
        assert row.std_error == pytest.approx(expected.std_error, rel=0.1)
    assert table.lower[1] < -34.29  # The Wald estimate for Hispanic participants.


def test_new_haven_factorial_matches_reference_estimates(read_public_data):
    data, treatments = read_public_data("newhaven_factorial"), ["inperson", "phone"]
    roles = dict(treatment=treatments, instrument=["inperson_rand", "phone_rand"])
    fit = ps.Model(data, outcome="turnout_98", **roles).fit(**SAMPLER_OPTIONS)
    for name, estimate, std_error in zip(
        treatments, (0.0997, -0.2114), (0.0774, 0.132), strict=True
    ):
        table = fit.compare(stratum=name)
        assert table.estimate["2SLS"] == pytest.approx(estimate, abs=5e-5)
        assert table.estimate["Posterior"] == pytest.approx(estimate, abs=std_error)
        assert table.std_error["Posterior"] == pytest.approx(std_error, rel=0.15)


def test_multilevel_instrument_has_a_late_for_each_step(is_near_truth, tmp_path):
    rng, row_count = np.random.default_rng(0), 6000
    x = rng.normal(size=row_count)
    level = rng.integers(3, size=row_count)
    uptake_threshold = rng.choice(4, row_count, p=[0.1, 0.4, 0.2, 0.3])
    w = level >= uptake_threshold
    y = (
        x
        - 0.4 * uptake_threshold
        + w * np.choose(uptake_threshold, [0, 1, 3, 0])
        + rng.normal(size=row_count)
    )
    rows = pd.DataFrame(dict(y=y, w=w, x=x, z=np.array(["none", "small", "large"])[level]))
    fit = ps.Model(rows, **ROLES).fit(**SAMPLER_OPTIONS)
    steps = [f"effect in 'complier from {step}'" for step in ("none to small", "small to large")]
    assert is_near_truth(fit.summary().loc[["LATE", *steps]], [5 / 3, 1, 3], [0.1, 0.12, 0.25])
    fit.report(tmp_path / "report.html")


def simulate_preschool(row_count=5000):
    """Simulate an offer whose effect is 2 for compliers from home and 0.5 from other care."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    z = rng.integers(2, size=row_count)
    stratum = rng.choice(4, row_count, p=[0.2, 0.2, 0.4, 0.2])
    w = np.where(z & (stratum > 1), "centre", np.array(["home", "other"])[stratum % 2])
    y = (
        x
        + 0.5 * stratum
        + (w == "centre") * np.where(stratum == 2, 2, 0.5)
        + rng.normal(size=row_count)
    )
    return pd.DataFrame(dict(y=y, w=w, x=x, z=np.where(z, "offer", "control")))


def test_listed_strata_report_which_effects_are_identified(is_near_truth, tmp_path):
    strata = [
        ps.Stratum(name, uptake={"control": control_uptake, "offer": offer_uptake})
        for name, control_uptake, offer_uptake in [
            ("home", "home", "home"),
            ("other", "other", "other"),
            ("switcher", "home", "centre"),
            ("mover", "other", "centre"),
        ]
    ]
    fit = ps.Model(simulate_preschool(), **ROLES, strata=strata).fit(**SAMPLER_OPTIONS)
    assert is_near_truth(fit.late, 1.5, 0.1)
    assert any("'switcher'" in alert and "prior decides" in alert for alert in fit.alerts)
    assert fit.effect(stratum="switcher").std_error.item() > 3 * fit.late.std_error
    assert is_near_truth(fit.summary().filter(like="share", axis=0), [0.2, 0.2, 0.4, 0.2], 0.02)
    fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").summary().equals(fit.summary())
    default_strata_fit = ps.Model(simulate_preschool(), **ROLES, levels={"z": "offer"}).fit(
        **SAMPLER_OPTIONS
    )
    assert is_near_truth(default_strata_fit.late, 1.5, 0.1)


def simulate_three_arms(acceptance_rates):
    rng, row_count = np.random.default_rng(0), 4500
    x, arm, u = rng.normal(size=row_count), rng.integers(3, size=row_count), rng.random(row_count)
    treatment = np.where(u < np.array(acceptance_rates)[arm], arm, 0)
    y = x + 2 * u + np.array([0, 1, -1])[treatment] + rng.normal(size=row_count)
    names = np.array(["usual", "drug", "therapy"])
    return pd.DataFrame(dict(y=y, w=names[treatment], x=x, z=names[arm]))


def test_three_arm_trial_needs_no_listed_strata(is_near_truth):
    table = ps.Model(simulate_three_arms([0, 0.7, 0.5]), **ROLES).fit(**SAMPLER_OPTIONS).summary()
    assert is_near_truth(table.iloc[:2], [1, -1], 0.1) and "drug against usual" in table.index[0]


def test_contrast_without_first_stage_has_weak_instrument_alert():
    strata = [
        ps.Stratum(
            f"{drug_uptake}, {therapy_uptake}",
            uptake={"usual": "usual", "drug": drug_uptake, "therapy": therapy_uptake},
        )
        for drug_uptake, therapy_uptake in [
            ("usual", "usual"),
            ("drug", "usual"),
            ("drug", "therapy"),
        ]
    ]
    fit = ps.Model(simulate_three_arms([0, 0.7, 0.003]), **ROLES, strata=strata).fit(
        **SAMPLER_OPTIONS
    )
    assert any("weak for 'therapy" in alert for alert in fit.alerts)


def test_two_way_clusters_and_several_instruments_match_linearmodels():
    rng = np.random.default_rng(0)
    rows = simulate_doses(800).assign(
        a=rng.integers(30, size=800), b=rng.integers(25, size=800), one=1.0
    )
    rows["u"] = rng.normal(size=800) + 0.3 * (rows.w1 - rows.w0)
    reference_model = IV2SLS(rows.y, rows[["one", "x"]], rows.w, rows[["z", "u"]])
    roles = ROLES | dict(instrument=["z", "u"])
    expected = reference_model.fit(cov_type="clustered", clusters=rows[["a", "b"]], debiased=False)
    actual = ps.tsls(rows, **roles, cluster=["a", "b"], std_errors="classical")
    assert_allclose([actual.estimate, actual.std_error], [expected.params.w, expected.std_errors.w])
    overidentification = reference_model.fit(cov_type="robust").wooldridge_overid
    assert ps.tsls(rows, **roles).overidentification.statistic == pytest.approx(
        overidentification.stat, rel=0.02
    )


def test_fuzzy_discontinuity_has_alert_and_tsls_recovers_effect(is_near_truth):
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-1, 1, (2, 4000))
    w = u < np.where(x > 0, 0.6, -0.6)
    rows = pd.DataFrame(
        dict(x=x, z=x > 0, w=w, y=2 * w + 3 * np.abs(x) + u + rng.normal(size=4000))
    )
    assert any(
        "discontinuity" in alert for alert in ps.Model(rows, **ROLES).fit(**SAMPLER_OPTIONS).alerts
    )
    assert is_near_truth(
        ps.tsls(rows[rows.x.abs() < 0.5], **ROLES | dict(covariates="x * z")), 2, 0.2
    )


def test_three_arms_report_only_the_shares_that_are_identified(is_near_truth):
    model = ps.Model(simulate_three_arms([0, 0.7, 0.5]), **ROLES)
    fit = model.fit(random_seed=1, progressbar=False)
    shares = fit.summary().filter(like="share", axis=0)
    assert is_near_truth(shares, [0.7, 0.5], 0.015) and "'drug against usual'" in shares.index[0]
    assert fit.alerts == () and "do not identify the shares" in repr(fit)
