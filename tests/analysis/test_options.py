"""Each option of `Model` recovers a true value that a fit without it does not."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import pstrat as ps


def simulate_trial(row_count, seed=0):
    """Simulate 60% compliers, 15% always-takers and 40 sites, and return (rows, rng)."""
    rng = np.random.default_rng(seed)
    stratum = rng.choice(3, row_count, p=[0.25, 0.6, 0.15])
    columns = dict(
        x=rng.normal(size=row_count),
        z=rng.integers(2, size=row_count),
        site=np.arange(row_count) % 40,
    )
    return pd.DataFrame(columns).assign(stratum=stratum, noise=rng.normal(size=row_count)), rng


def compute_treatment(rows):
    return np.where(rows.stratum == 1, rows.z, rows.stratum == 2)


def test_random_intercepts_remove_confounding_by_site(fit_model, is_near_truth):
    rows, rng = simulate_trial(4000)
    site_effects = stats.zscore(rng.normal(size=40))
    rows["z"] = 1 * (rng.random(4000) < expit(site_effects[rows.site]))
    rows = rows.assign(w=compute_treatment, y=lambda d: d.w + d.x + site_effects[d.site] + d.noise)
    assert not is_near_truth(fit_model(rows, ["x"], glm=True).late, 1, np.inf)
    fit = fit_model(rows, ["x"], glm=True, outcome_model=ps.GLM(random_intercepts="site"))
    assert is_near_truth(fit.late, 1, 0.065)
    [sd] = [v for k, v in fit.idata.posterior.items() if "site" in k and k.endswith("sd")]
    assert np.allclose(sd.mean(["chain", "draw"]), 1, atol=0.25)


def test_cluster_randomised_sites_give_clustered_std_error(fit_model, is_near_truth):
    rows, rng = simulate_trial(4000)
    rows = rows.assign(z=rows.site % 2, w=compute_treatment)
    rows["y"] = rows.w + rng.normal(size=40)[rows.site] + rows.noise
    late = fit_model(rows, ["x"], glm=True, outcome_model=ps.GLM(random_intercepts="site")).late
    expected = ps.wald(rows, outcome="y", treatment="w", instrument="z", cluster="site")
    assert (
        is_near_truth(late, 1, 1.2 * expected.std_error)
        and late.std_error > 0.85 * expected.std_error
    )


def test_random_slopes_and_second_grouping_factor_reduce_std_error(fit_model, is_near_truth):
    rows, rng = simulate_trial(4000)
    site_slopes, year_effects = rng.normal(size=40), rng.normal(size=7)
    rows = rows.assign(w=compute_treatment, year=rng.integers(7, size=4000))
    rows["y"] = (
        rows.w + site_slopes[rows.site] * rows.x + year_effects[rows.year] + 0.5 * rows.noise
    )
    outcome_model = ps.GLM(random_intercepts=["site", "year"], random_slopes={"site": "x"})
    fit = fit_model(rows, ["x"], glm=True, outcome_model=outcome_model)
    # Without the random effects, the standard error is three times as large.
    assert is_near_truth(fit.late, 1, 0.035)


def test_weights_correct_effect_dependent_sampling(fit_model, is_near_truth):
    rows, rng = simulate_trial(9000)
    effect_modifier = rng.normal(size=9000)
    rows = rows.assign(w=compute_treatment, v=1 / expit(-1 + 1.2 * effect_modifier.clip(-2, 2)))
    rows = rows.assign(y=rows.w * (1 + effect_modifier) + rows.noise)[rng.random(9000) < 1 / rows.v]
    assert not is_near_truth(fit_model(rows, ["x"]).late, 1, np.inf)
    assert is_near_truth(fit_model(rows, ["x"], weights="v").late, 1, 0.16)


def test_latent_ignorability_corrects_stratum_dependent_dropout(fit_model, is_near_truth):
    rows, rng = simulate_trial(12_000)
    rows = rows.assign(w=compute_treatment, y=lambda d: d.w + 3 * (d.stratum == 0) + d.noise)
    rows["y"] = rows.y.mask(rng.random(12_000) < np.array([0.6, 0.05, 0.2])[rows.stratum])
    assert not is_near_truth(fit_model(rows, [], missing="model").late, 1, np.inf)
    assert is_near_truth(
        fit_model(rows, [], missing="model", missingness="latent_ignorable").late, 1, 0.06
    )


@pytest.mark.parametrize(
    ("link", "inverse_link"),
    [("logit", expit), ("probit", stats.norm.cdf), ("cloglog", stats.gumbel_l.cdf)],
)
def test_coefficient_is_on_the_link_scale(link, inverse_link, fit_model):
    rows, rng = simulate_trial(6000)
    rows = rows.assign(
        w=compute_treatment, y=lambda d: rng.random(6000) < inverse_link(0.8 * d.x + d.w - 0.5)
    )
    slopes = fit_model(
        rows, ["x"], glm=True, outcome="y", link=link
    ).idata.posterior.outcome_coefficient
    slope = slopes.sel(outcome_predictor="complier_treated", outcome_term="x").values
    assert abs(slope.mean() - 0.8) < 3.5 * slope.std() < 0.3


def test_effect_tree_splits_only_on_selected_covariates(continuous_fit):
    assert "x " in continuous_fit.effect_tree(depth=1).index[0]
    leaves = continuous_fit.effect_tree(depth=1, covariates=["region"])
    assert leaves.index.tolist() == ["region is not south", "region is south"]


def test_transport_trimming_excludes_rows_outside_source_support(continuous_fit, data):
    supported_rows = data.head(600)
    target = pd.concat([supported_rows, supported_rows.head(300).assign(x=lambda d: 2 + d.x)])
    expected = continuous_fit.transport(supported_rows).estimate
    assert continuous_fit.transport(target, trim=0.1).estimate == pytest.approx(expected, abs=0.1)
    assert continuous_fit.transport(target).estimate > expected + 0.25


def test_predict_rejects_non_binary_codes_for_a_boolean(fit_model, data):
    fit = fit_model(data.head(200).assign(old=lambda d: d.x > 0.5), ["old"], draws=10)
    predictions = fit.predict(pd.DataFrame({"old": [0, 1]}))
    assert predictions.identical(fit.predict(pd.DataFrame({"old": [False, True]})))
    with pytest.raises(ValueError, match="'old'"):
        fit.predict(pd.DataFrame({"old": [1, 2]}))


def test_progress_bar_writes_nothing_without_a_terminal(build_model, data, capfd):
    build_model(data.head(200)).fit(20, 20, chains=2)
    assert tuple(capfd.readouterr()) == ("", "")
