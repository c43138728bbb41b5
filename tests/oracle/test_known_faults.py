"""Regression tests: one small design for each way in which outputs have been wrong."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pstrat as ps

ROLES = {"outcome": "y", "treatment": "w", "instrument": "z"}
LATENT_OPTIONS = {"missing": "model", "missingness": "latent_ignorable"}
FIT_OPTIONS = {"tune": 200, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
COLUMNS = ["estimate", "std_error", "lower", "upper"]


def fit_model(columns, draws=250, **arguments):
    return ps.Model(pd.DataFrame(columns), **ROLES | arguments).fit(draws=draws, **FIT_OPTIONS)


def draw_compliance(rng, row_count, complier_share, always_share=0.0):
    """The arm, the uptake, and whether each row is a complier."""
    arm, resistance = rng.integers(2, size=row_count), rng.random(row_count)
    uptake = resistance < always_share + complier_share * arm
    is_complier = (always_share <= resistance) & (resistance < always_share + complier_share)
    return arm, uptake.astype(int), is_complier


def assert_near_truth(row, truth, max_std_error):
    assert 0 < row["std_error"] < max_std_error
    assert abs(row["estimate"] - truth) < 4 * row["std_error"]


def simulate_latent_missingness(is_binary):
    """Compliers have lower outcomes than never-takers, and are recorded more often."""
    rng, row_count = np.random.default_rng(0), 8000
    z, w, is_complier = draw_compliance(rng, row_count, 0.5)
    if is_binary:
        y = rng.random(row_count) < np.where(is_complier, 0.25 + 0.1 * w, 0.85)
    else:
        y = np.where(is_complier, w, 3) + rng.normal(size=row_count)
    is_recorded = rng.random(row_count) < np.where(is_complier, 0.95, 0.35)
    return {"z": z, "w": w, "y": np.where(is_recorded, y, np.nan)}


@pytest.fixture(scope="module")
def latent_binary_fit():
    return fit_model(simulate_latent_missingness(is_binary=True), **LATENT_OPTIONS)


def test_distribution_uses_latent_ignorability(latent_binary_fit):
    assert_near_truth(latent_binary_fit.effect().iloc[0], 0.1, 0.04)
    assert_near_truth(latent_binary_fit.distribution().iloc[1], 0.1, 0.04)


def test_no_posterior_row_assumes_missing_at_random(latent_binary_fit):
    comparison = latent_binary_fit.compare()
    posterior_rows = comparison[comparison.index.str.contains("osterior")]
    assert len(posterior_rows)
    for _, row in posterior_rows.iterrows():
        assert_near_truth(row, 0.1, 0.04)


def test_quantiles_use_latent_ignorability():
    fit = fit_model(simulate_latent_missingness(is_binary=False), **LATENT_OPTIONS)
    for _, row in fit.quantiles([0.25, 0.5, 0.75]).iterrows():
        assert_near_truth(row, 1.0, 0.15)


def test_results_table_models_missing_outcomes():
    rng, row_count = np.random.default_rng(0), 4000
    z, w, is_complier = draw_compliance(rng, row_count, 0.65)
    y = w - 2.0 * is_complier + rng.normal(size=row_count)
    is_recorded = rng.random(row_count) < np.select([w == 1, z == 1], [0.97, 0.35], 0.8)
    data = pd.DataFrame({"z": z, "w": w, "y": np.where(is_recorded, y, np.nan)})
    late = fit_model(data, missing="model").late
    options = {"missing": "model", "random_seed": 0, "cores": 1, "progressbar": False}
    table = ps.results_table(data, outcomes=["y"], treatment="w", instrument="z", **options)
    assert abs(late.estimate - 1) < 4 * late.std_error
    assert table["posterior"].item() == pytest.approx(late.estimate, abs=0.3 * late.std_error)


@pytest.mark.parametrize("by", [None, "segment"])
def test_rare_event_ratio_is_central(by):
    """The mean of a ratio's draws does not exist, and drifts far above their median."""
    for seed in range(6):
        rng, row_count = np.random.default_rng(seed), 2000 if by is None else 4000
        z, w, is_complier = draw_compliance(rng, row_count, 0.5, 0.1)
        y = rng.random(row_count) < np.where(is_complier, 0.04 * (1 + w), 0.09)
        segment = rng.choice(["new", "returning"], row_count)
        fit = fit_model({"z": z, "w": w, "y": y, "segment": segment}, covariates=["segment"])
        table = fit.effect(by, scale="ratio", ci_prob=0.4)
        assert table["estimate"].between(table["lower"], table["upper"]).all(), seed


@pytest.fixture(scope="module")
def refuted_fit():
    """The arm adds 0.12 to every risk, so the Wald ratio is 1.7 for a true effect of 0.5."""
    rng, row_count = np.random.default_rng(0), 30_000
    z, w, is_complier = draw_compliance(rng, row_count, 0.1, 0.35)
    y = rng.random(row_count) < 0.12 * z + np.where(is_complier, 0.25 + 0.5 * w, 0.4)
    return fit_model({"z": z, "w": w, "y": y})


def test_refuted_instrument_has_an_alert(refuted_fit):
    assert any("refute" in alert.lower() for alert in refuted_fit.alerts)


def test_refuted_instrument_keeps_its_sampling_error(refuted_fit):
    assert refuted_fit.late.std_error > 0.02


def test_sensitivity_removes_the_true_direct_effect(refuted_fit):
    assert_near_truth(refuted_fit.sensitivity(direct_effect=[0.12]).iloc[0], 0.5, 0.12)


def test_single_cluster_subgroups_cover_their_effects():
    rng, site_count, site_size = np.random.default_rng(0), 40, 100
    site = np.arange(site_count * site_size) // site_size
    z, w, _ = draw_compliance(rng, len(site), 0.7)
    baselines, effects = rng.normal([[0], [1]], [[1], [0.5]], (2, site_count))
    y = baselines[site] + effects[site] * w + rng.normal(size=len(site))
    labels = np.array([f"site {k:02}" for k in range(site_count)])
    fit = fit_model({"z": z, "w": w, "y": y, "site": labels[site]}, blocks="site", cluster="site")
    table = fit.effect("site").loc[labels]
    # 95% intervals cover fewer than 33 of 40 with probability 0.0007.
    assert ((table["lower"] <= effects) & (effects <= table["upper"])).sum() >= 33
    # Each site's own Wald estimate has a standard error of 0.29.
    assert table["std_error"].median() < 0.5


def simulate_censored_trial(seed, row_count):
    rng = np.random.default_rng(seed)
    z, w, _ = draw_compliance(rng, row_count, 0.85)
    event_time = rng.exponential(8 + 10 * w)
    censoring_time = rng.uniform(8, 30, row_count)
    return {
        "z": z,
        "w": w,
        "y": np.minimum(event_time, censoring_time),
        "event": event_time <= censoring_time,
        "age": rng.choice(["old", "young"], row_count),
        "marker": rng.normal(size=row_count),
    }


def test_effect_prior_moves_survival_curves_with_restricted_mean():
    import pymc as pm

    components = {"strata_model": ps.GLM(), "outcome_model": ps.GLM()}
    data = pd.DataFrame(simulate_censored_trial(0, 400))
    model = ps.Model(data, **ROLES, event="event", horizon=15, **components)
    with model.pymc_model as graph:
        pm.Potential("belief", pm.logp(pm.Normal.dist(0, 0.3), graph["late_mixed"]))
    fit = model.fit(draws=200, **FIT_OPTIONS)
    restricted_mean = fit.restricted_mean(15).iloc[0]
    # The data alone give about 3.4, with a standard error of 0.6.
    assert restricted_mean["estimate"] < 1.7
    try:
        curves = fit.survival(np.arange(0.05, 15, 0.1))
    except ValueError as error:
        assert "pymc_model" in str(error)
    else:
        area = 0.1 * curves["estimate"].sum()
        tolerance = 0.25 * restricted_mean["std_error"]
        assert area == pytest.approx(restricted_mean["estimate"], abs=tolerance)


def test_overall_effect_is_the_average_of_its_subgroups():
    for seed in range(4):
        columns = simulate_censored_trial(seed, 300)
        fit = fit_model(columns, 1000, event="event", horizon=15, covariates=["age", "marker"])
        young_share = fit.profile().loc["age[young]", "complier"]
        average = np.dot([1 - young_share, young_share], fit.effect("age")["estimate"])
        assert average == pytest.approx(fit.late.estimate, abs=0.05 * fit.late.std_error), seed


@pytest.fixture(scope="module")
def binary_columns():
    rng, row_count = np.random.default_rng(0), 800
    z, w, is_complier = draw_compliance(rng, row_count, 0.5, 0.15)
    x = rng.uniform(-1, 1, row_count)
    y = rng.random(row_count) < 0.3 + 0.2 * x + 0.2 * w + 0.1 * is_complier
    return {"z": z, "w": w, "y": y, "x": x}


@pytest.fixture(scope="module")
def binary_fit(binary_columns):
    return fit_model(binary_columns, covariates=["x"])


def test_binary_effect_is_the_same_in_distribution(binary_fit):
    actual, expected = binary_fit.distribution().iloc[1], binary_fit.effect().iloc[0]
    assert actual[COLUMNS].tolist() == pytest.approx(expected[COLUMNS].tolist(), abs=2e-4)


def test_clustered_bounds_equal_sensitivity_without_defiers():
    rng, cluster_count = np.random.default_rng(0), 24
    cluster = np.arange(cluster_count * 40) // 40
    z = cluster % 2
    is_alive = rng.random(len(z)) < 0.6 + 0.2 * z
    y = z + rng.normal(size=cluster_count)[cluster] + rng.normal(size=len(z))
    columns = {"z": z, "alive": is_alive, "y": np.where(is_alive, y, np.nan), "cluster": cluster}
    fit = fit_model(
        columns, treatment="z", instrument=None, intermediate="alive", cluster="cluster"
    )
    bounds, row = fit.bounds(), fit.sensitivity(defier_share=[0]).iloc[0]
    actual = row[["lower_bound", "upper_bound", "lower", "upper"]].tolist()
    assert actual == pytest.approx([bounds.lower, bounds.upper, *bounds.interval()], abs=1e-3)


def test_profile_omits_unidentified_strata():
    rng, row_count = np.random.default_rng(0), 900
    z, x = rng.choice(["usual", "drug", "therapy"], row_count), rng.normal(size=row_count)
    w = np.where(rng.normal(size=row_count) < 0.4 + np.where(z == "drug", x, -x), z, "usual")
    columns = {"z": z, "w": w, "y": (w != "usual") + rng.normal(size=row_count), "x": x}
    fit = fit_model(columns, covariates=["x"])
    assert not any("usual to" in label for label in fit.summary().index)
    profile = fit.profile().reindex(columns=[*fit.model.strata, "all"])
    assert profile.pop("all").notna().all()
    assert profile.isna().all(axis=None)


def test_subgroup_with_no_treated_row_has_no_estimate():
    rng, row_count = np.random.default_rng(0), 1200
    z, w, _ = draw_compliance(rng, row_count, 0.7)
    region = rng.choice(["city", "remote", "town"], row_count)
    w = w * (region != "remote")
    columns = {"z": z, "w": w, "y": w + rng.normal(size=row_count), "region": region}
    table = fit_model(columns, covariates=["region"]).effect("region")
    assert np.isnan(table.loc["remote", "estimate"])
    assert_near_truth(table.loc["city"], 1.0, 0.3)


def test_sensitivity_refuses_never_takers(binary_fit):
    with pytest.raises(ValueError, match="never_taker"):
        binary_fit.sensitivity(direct_effect=[0.05], stratum="never_taker")


@pytest.mark.parametrize(
    ("name", "value"), [("stratum", "never_taker"), ("dominance", True), ("monotonicity", False)]
)
def test_instrument_bounds_refuse_inapplicable_arguments(binary_fit, name, value):
    with pytest.raises(ValueError, match=name):
        binary_fit.bounds(**{name: value})


def test_standard_strata_given_by_uptake_have_inequalities(binary_columns, binary_fit):
    uptakes = {"never_taker": (0, 0), "complier": (0, 1), "always_taker": (1, 1)}
    strata = [ps.Stratum(name, uptake=dict(enumerate(row))) for name, row in uptakes.items()]
    actual = fit_model(binary_columns, covariates=["x"], strata=strata).inequalities()
    expected = binary_fit.inequalities()
    assert actual.index.equals(expected.index)
    assert (abs(actual["estimate"] - expected["estimate"]) < 0.25 * expected["std_error"]).all()


def test_dml_standard_error_allows_for_a_rare_arm():
    rng, row_count = np.random.default_rng(0), 30_000
    z, x = np.arange(row_count) < 0.003 * row_count, rng.integers(2, size=row_count)
    w = z & (rng.random(row_count) < 0.9)
    data = pd.DataFrame({"z": z, "w": w, "x": x, "y": w + 0.3 * x + rng.normal(size=row_count)})
    expected = ps.tsls(data, **ROLES, covariates=["x"]).std_error
    assert ps.dml(data, **ROLES, covariates=["x"]).std_error == pytest.approx(expected, rel=0.2)


def test_pairs_keep_informative_weights():
    """Half of the population complies, and compliers are sampled at four times the rate."""
    rng, row_count = np.random.default_rng(0), 1000
    z, is_complier = np.arange(row_count) % 2, rng.random(row_count) < 0.8
    w = z * is_complier
    columns = {"z": z, "w": w, "y": w + rng.normal(size=row_count)}
    columns |= {"pair": np.arange(row_count) // 2, "weight": np.where(is_complier, 1.1, 4.4)}
    summary = fit_model(columns, blocks="pair", weights="weight").summary()
    assert_near_truth(summary.loc["share of complier"], 0.5, 0.04)


def test_pair_effects_do_not_compress_the_distribution():
    """Pairs differ in their mean outcome, which is normal with variance 2, and half is missing."""
    rng, row_count = np.random.default_rng(0), 2000
    z, pair = np.arange(row_count) % 2, np.arange(row_count) // 2
    w = z * (rng.random(row_count) < 0.9)
    y = 1.9**0.5 * rng.normal(size=row_count // 2)[pair]
    y += 0.1**0.5 * rng.normal(size=row_count)
    columns = {"z": z, "w": w, "y": np.where(rng.random(row_count) < 0.5, y, np.nan), "pair": pair}
    table = fit_model(columns, blocks="pair", missing="model").quantiles([0.1, 0.9])
    expected = stats.norm.ppf([0.1, 0.9], scale=2**0.5)
    # A sample decile of 450 rows has a standard error of 0.11.
    np.testing.assert_allclose(table["treated"], expected, atol=0.3)


def test_restricted_distribution_keeps_the_mean_effect():
    """The lowest score is so rare that draws of its probability must be restricted to [0, 1]."""
    rng = np.random.default_rng(0)
    z, w, _ = draw_compliance(rng, 400, 0.3, 0.3)
    fit = fit_model({"z": z, "w": w, "y": rng.binomial(4, 0.6 + 0.2 * w)})
    table = fit.distribution()
    assert (table[["treated", "control"]] >= 0).all(axis=None)
    assert table.index.astype(float) @ table["estimate"] == pytest.approx(fit.late.estimate, 1e-3)


def test_instrument_bounds_refuse_monotonicity():
    z, w, is_complier = draw_compliance(np.random.default_rng(0), 200, 0.5)
    with pytest.raises(ValueError, match="monotonicity=False"):
        ps.bounds(pd.DataFrame({"z": z, "w": w, "y": is_complier}), **ROLES, monotonicity=False)
