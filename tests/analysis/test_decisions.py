"""Heterogeneity, policies and extrapolation."""

import io
import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit

import pstrat as ps
from pstrat.analysis import decisions
from pstrat.estimands.policy import _find_budget_threshold
from pstrat.estimands.policy_tree import search_policy_tree
from pstrat.estimands.tree_rules import find_leaf_indices
from pstrat.inference.cross_fitting import SHORT_CHAIN, CrossFit, fit_row_subsets

COST = 1.2


def compute_offer_gains(data):
    """The effect of an offer given the covariates, in the fixture `data`."""
    return (0.3 + 0.5 * data.x) * data.gain


@pytest.fixture(scope="module")
def policy(continuous_fit):
    return continuous_fit.learn_policy(COST)


@pytest.fixture(scope="module")
def tree_policy(continuous_fit):
    return continuous_fit.learn_policy(COST, depth=2)


def test_refit_does_not_depend_on_omitted_outcomes(fit_model, data):
    rows, is_kept = data.head(200), np.arange(200) < 100
    outcomes = rows.y.to_numpy()
    # Permuting the omitted outcomes keeps the outcome's scale, which the priors use.
    changed = rows.assign(y=np.append(outcomes[:100], outcomes[:99:-1]))
    first, second = (
        fit_row_subsets(fit_model(frame, draws=5)._context, [is_kept], SHORT_CHAIN)[0]
        for frame in (rows, changed)
    )
    np.testing.assert_allclose(first.draws.coefficients, second.draws.coefficients, atol=1e-4)


def test_folds_keep_clusters_and_ignore_the_row_order(fit_model, data):
    rows = data.head(300)
    folds = [
        pd.Series(decisions.assign_row_folds(fit._context, 5), fit.posterior.study.index)
        for fit in (fit_model(f, cluster="school", glm=True, draws=5) for f in (rows, rows[::-1]))
    ]
    assert folds[0].equals(folds[1].sort_index())
    assert folds[0].groupby(rows.school).nunique().max() == 1 and folds[0].nunique() == 5


@pytest.mark.parametrize(("is_noise", "expected_factor"), [(False, 1), (True, np.sqrt(2))])
def test_errors_are_inflated_only_for_unstable_weights(is_noise, expected_factor):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(5, 100)) if is_noise else np.tile(rng.normal(size=100), (5, 1))
    draws = 3 + rng.normal(size=50)
    inflated = CrossFit(None, [], None).inflate_errors(draws, values, np.full(100, 0.01))
    assert inflated.mean() == pytest.approx(draws.mean())
    assert inflated.std() == pytest.approx(expected_factor * draws.std())


def test_heterogeneity_is_detected_and_measured(continuous_fit, data):
    test = continuous_fit.test_heterogeneity()
    assert test.p_value < 1e-4 and "p-value" in repr(test)
    spread = data.gain[data.stratum == "complier"].std()
    assert abs(test.estimate - spread) < 3 * test.std_error < 0.5
    assert test.groups.estimate.iloc[-1] > test.groups.estimate.iloc[0] + 1


def test_varying_compliance_is_heterogeneity_of_the_offer_only(fit_model, data):
    fit = fit_model(data.assign(y=data.y + data.w * (4 - data.gain)), draws=20)
    assert fit.test_heterogeneity(of="offer").p_value < 0.001
    assert fit.test_heterogeneity().p_value > 0.05
    area = fit.estimate_qini_curve().attrs["area"]
    assert abs(area.estimate) < 3 * area.std_error < 0.15


def test_projection_recovers_a_linear_effect(continuous_fit, is_near_truth):
    table = continuous_fit.project_effect()
    assert table.index.tolist() == ["intercept", "x", "noise", "region[north]", "region[south]"]
    assert is_near_truth(table, [1, 2, 0, 0, 1], 0.5)
    assert "region[east]" in table.notes[0]


def test_projection_on_a_category_gives_the_groups_effects(continuous_fit):
    coefficients = continuous_fit.project_effect("region", of="offer").estimate.to_numpy()
    groups = continuous_fit.effect("region", of="offer")
    errors = coefficients[0] + np.append(0, coefficients[1:]) - groups.estimate
    assert (errors.abs() < 0.3 * groups.std_error).all()


def test_offer_effect_is_the_intention_to_treat(continuous_fit, data, is_near_truth):
    expected = continuous_fit.summary().loc["intention to treat", ["estimate", "std_error"]]
    value, row = continuous_fit.evaluate_policy(True), continuous_fit.effect(of="offer").iloc[0]
    for result in (value, row):
        assert [result.estimate, result.std_error] == pytest.approx(expected.tolist(), rel=1e-4)
    table = continuous_fit.effect("region", of="offer")
    assert table.title == "The effect of an offer among everyone"
    assert is_near_truth(table, compute_offer_gains(data).groupby(data.region).mean(), 0.25)


def test_qini_curve_follows_the_true_ranking(continuous_fit, data, is_near_truth):
    table = continuous_fit.estimate_qini_curve(of="offer")
    gains = np.sort(compute_offer_gains(data))[::-1]
    curve = np.cumsum(gains) / len(gains)
    assert table.iloc[0].tolist() == [0] * 5
    assert is_near_truth(table.iloc[1:], curve[119::120], 0.12)
    area, expected_area = table.attrs["area"], curve.mean() - curve[-1] / 2
    assert abs(area.estimate - expected_area) < 3 * area.std_error < 0.1
    # Reversing both the ranking and the sign of the gain keeps the area.
    reversed_table = continuous_fit.estimate_qini_curve(of="offer", minimize=True)
    assert reversed_table.attrs["area"].estimate == pytest.approx(area.estimate)
    assert reversed_table.estimate.iloc[-1] == pytest.approx(-table.estimate.iloc[-1])


@pytest.mark.parametrize("name", ["policy", "tree_policy"])
def test_policy_has_low_regret_and_a_correct_value(request, name, simulate_data):
    policy, new_rows = request.getfixturevalue(name), simulate_data(3000, seed=1)
    gains = compute_offer_gains(new_rows) - COST
    value = np.mean(policy.predict(new_rows[["x", "noise", "region"]]) * gains)
    assert value > 0.85 * gains.clip(0).mean()
    assert abs(policy.value.estimate - value) < 3 * policy.value.std_error < 0.25


def test_tree_rules_select_the_predicted_rows(tree_policy, policy, data):
    offers = tree_policy.predict(data)
    for rule, row in tree_policy.rules.iterrows():
        query = rule.replace("is not south", "!= 'south'").replace("is south", "== 'south'")
        selected = offers[data.eval(query)]
        assert (selected == row.offer).all() and len(selected) == round(row.share * len(data))
    assert policy.rules is None and policy.predict(data.head(0)).empty


def test_tree_search_is_optimal_at_depth_two(continuous_fit):
    """The gain's sign is an interaction, which no single split improves on."""
    context = continuous_fit._context
    raw, shares = context.inputs.patterns.raw, np.full(1200, 1 / 1200)
    gains = np.where((raw[0] > 0.5) == (raw[1] > 0.3), 1.0, -1.0)
    leaves, leaf_offers = search_policy_tree(context, [0, 1, 2], gains, shares, 2, 1.0)
    assert np.mean(np.array(leaf_offers)[find_leaf_indices(leaves, raw)] == (gains > 0)) > 0.96


@pytest.mark.parametrize("depth", [None, 2])
def test_budget_limits_the_offers_to_the_largest_gains(continuous_fit, data, depth):
    policy = continuous_fit.learn_policy(budget=0.2, depth=depth)
    offers, gains = policy.predict(data), compute_offer_gains(data)
    assert 0.15 < offers.mean() == pytest.approx(policy.offer_share) and offers.mean() <= 0.2
    assert gains[offers].mean() > gains.quantile(0.8)


@pytest.mark.parametrize(("budget", "expected_count"), [(0.1, 0), (0.25, 1), (0.5, 1), (1, 3)])
def test_budget_is_not_exceeded_at_a_tie(budget, expected_count):
    gains = np.array([2.0, 3.0, -1.0, 2.0])
    assert np.sum(gains > _find_budget_threshold(gains, np.full(4, 0.25), budget)) == expected_count


def test_uptake_cost_selects_by_the_compliers_effect(continuous_fit, data):
    offers = continuous_fit.learn_policy(uptake_cost=2.3).predict(data)
    assert np.mean(offers == (data.gain > 2.3)) > 0.85
    share = continuous_fit.summary().estimate["share of complier"]
    free, costed = (continuous_fit.evaluate_policy(1, c, uptake_cost=2 * c) for c in (0, 0.5))
    assert free.estimate - costed.estimate == pytest.approx(0.5 + share, rel=1e-4)


def test_minimize_reverses_the_benefit(continuous_fit, policy, data):
    assert continuous_fit.learn_policy(minimize=True).value.interval() == (0, 0)
    opposite = continuous_fit.learn_policy(-COST, minimize=True)
    assert opposite.predict(data).equals(~policy.predict(data))


def test_learned_offers_are_not_scored_on_the_rows_that_chose_them(continuous_fit, policy, data):
    value = continuous_fit.evaluate_policy(policy.predict(data), COST)
    assert (value.method, value.estimate) == ("cross-fitted", policy.value.estimate)


def test_offers_are_aligned_by_index(continuous_fit, data):
    offers = data.x > 0.5
    values = [continuous_fit.evaluate_policy(o).estimate for o in (offers.values, offers[::-1])]
    assert values[0] == values[1]


@pytest.mark.parametrize("name", ["policy", "tree_policy"])
def test_policy_round_trip(request, name, data, tmp_path):
    policy, path = request.getfixturevalue(name), tmp_path / "policy.nc"
    policy.save(path)
    loaded = ps.load_policy(path)
    assert loaded.predict(data).equals(policy.predict(data)) and repr(loaded) == repr(policy)


def test_load_policy_rejects_other_files(binary_fit, tmp_path):
    binary_fit.save(tmp_path / "fit.nc")
    with pytest.raises(ValueError, match="holds a fit and no policy"):
        ps.load_policy(tmp_path / "fit.nc")
    binary_fit.learn_policy(depth=1).save(tmp_path / "policy.nc")
    tree = xr.load_datatree(tmp_path / "policy.nc", engine="h5netcdf")
    document = json.loads(tree["policy"]["metadata"].values.tobytes())
    for changes in ({"version": 2}, {"leaves": [[[99, 0, True]]], "leaf_offers": [True]}):
        encoded = np.frombuffer(json.dumps(document | changes).encode(), np.uint8)
        tree["policy"] = tree["policy"].to_dataset().assign(metadata=("byte", encoded))
        tree.to_netcdf(tmp_path / "changed.nc", engine="h5netcdf")
        with pytest.raises(ValueError, match="cannot be loaded as a policy"):
            ps.load_policy(tmp_path / "changed.nc")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, _: fit.effect(of="dose"), "of must be one of"),
        (lambda fit, _: fit.effect(of="offer", stratum="complier"), "stratum='complier'"),
        (lambda fit, _: fit.effect(of="offer", estimand="treated"), "estimand='treated'"),
        (lambda fit, _: fit.project_effect("age"), "not covariates"),
        (lambda fit, _: fit.learn_policy(np.nan), "cost must be a finite number"),
        (lambda fit, _: fit.learn_policy(budget=500), "budget must be the largest share"),
        (lambda fit, _: fit.learn_policy(depth=9), "depth must be at most 4"),
        (lambda fit, _: fit.learn_policy(covariates="x"), "needs depth="),
        (lambda fit, _: fit.evaluate_policy([True, False]), "has shape"),
        (lambda fit, _: fit.evaluate_policy("x"), "a boolean or a probability"),
        (lambda fit, data: fit.evaluate_policy(data.y), "probabilities from 0 to 1"),
        (lambda fit, data: fit.evaluate_policy(data.x[5:] > 0), "lacks the labels 0, 1"),
        (lambda fit, data: fit.evaluate_policy(data.z), "known before assignment"),
        (lambda fit, data: fit.evaluate_policy(data.w), "known before assignment"),
    ],
)
def test_invalid_arguments_are_rejected(continuous_fit, data, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(continuous_fit, data)


def test_without_exclusion_only_the_offer_is_identified(fit_model, data):
    strata = ["complier", "always_taker", ps.Stratum("never_taker", exclusion=False)]
    fit = fit_model(data.head(600), glm=True, strata=strata, draws=20)
    with pytest.raises(ValueError, match="do not identify the effect for 'complier'"):
        fit.test_heterogeneity()
    with pytest.raises(ValueError, match="assumes exclusion"):
        fit.extrapolate_effect()
    assert fit.test_heterogeneity(of="offer").p_value < 0.05


@pytest.fixture(scope="module")
def angrist_evans_fit():
    """Counts from the data of Angrist and Evans (1998), by samesex, morekids and worked."""
    rows = pd.DataFrame(product((0, 1), repeat=3), columns=["z", "w", "y"])
    rows["n"] = [30205, 41843, 17543, 13651, 28164, 39499, 21338, 16890]
    model = ps.Model(rows, outcome="y", treatment="w", instrument="z", counts="n")
    return model.fit(500, chains=2, cores=1, random_seed=0, progressbar=False)


def test_angrist_evans_closed_forms(angrist_evans_fit):
    effects, means = angrist_evans_fit.extrapolate_effect(), angrist_evans_fit.compare_strata()
    table = pd.concat([pd.DataFrame(effects), pd.DataFrame(means).iloc[-2:]])
    expected = [-0.07791036, -0.09160436, -0.07110585, -0.025797, -0.035505]
    assert table.estimate.tolist() == pytest.approx(expected, abs=3e-4)
    expected_errors = [0.045419, 0.044769, 0.064169, 0.023238, 0.031321]
    assert table.std_error.tolist() == pytest.approx(expected_errors, rel=0.02)
    assert means.attrs["statistic"] == pytest.approx(2.514, rel=0.03)
    bounds = angrist_evans_fit.bounds()
    expected_bounds = [bounds.lower, bounds.upper]
    assert effects.loc["ATE"].iloc[-2:].tolist() == pytest.approx(expected_bounds, abs=1e-3)


def test_extrapolation_recovers_a_linear_marginal_effect(fit_model, is_near_truth):
    """Compliance, the instrument and the effect all vary with x, so pooling its values fails."""
    rng, row_count = np.random.default_rng(0), 40_000
    x, resistance = rng.integers(3, size=row_count), rng.random(row_count)
    z = rng.random(row_count) < expit(x - 1)
    w = resistance < 0.1 + 0.15 * x + z * (0.55 - 0.15 * x)
    effect = 2 * x - 3 * resistance
    y = x + resistance + w * effect + 0.3 * rng.normal(size=row_count)
    table = fit_model(pd.DataFrame(dict(x=x, z=z, w=w, y=y)), ["x"], glm=True).extrapolate_effect()
    assert is_near_truth(table, [effect.mean(), effect[w].mean(), effect[~w].mean()], 0.05)
    slope = table.attrs["slope"]
    assert abs(slope.estimate + 3) < 3.5 * slope.std_error < 0.5
    assert ((table.lower_bound < table.estimate) & (table.estimate < table.upper_bound)).all()


def test_one_sided_noncompliance_identifies_only_the_att(fit_model, data):
    fit = fit_model(data[data.stratum != "always_taker"], glm=True)
    table, expected = fit.extrapolate_effect(), fit.effect(estimand="treated").iloc[0]
    assert table.estimate.isna().tolist() == [True, False, True]
    assert table.estimate["ATT"] == pytest.approx(expected.estimate, abs=0.3 * expected.std_error)
    assert "the ATE and the ATU are not identified" in table.notes[0]
    assert len(fit.compare_strata()) == 4
    table.plot()


def test_results_plot_and_export(continuous_fit, policy, tree_policy):
    fit = continuous_fit
    tables = [fit.project_effect(), fit.estimate_qini_curve(), tree_policy.rules]
    tables += [fit.compare_strata(), fit.extrapolate_effect()]
    for table in tables:
        assert "\\toprule" in table.to_latex()
    for result in [*tables, fit.test_heterogeneity(), policy]:
        axes = result.plot()
        assert axes.has_data() and axes.get_xlabel()
        axes.figure.savefig(io.BytesIO(), dpi=20)


def test_full_compliance_has_one_effect(fit_model, data):
    fit = fit_model(data.head(600), treatment="z", glm=True, draws=50)
    treatment, offer = (fit.project_effect(of=of) for of in ("treatment", "offer"))
    np.testing.assert_allclose(treatment, offer, atol=1e-3)
    values = [fit.learn_policy(**{name: 1}).value.estimate for name in ("cost", "uptake_cost")]
    assert values[0] == pytest.approx(values[1]) and values[0] > 0
    with pytest.raises(ValueError, match="needs noncompliance"):
        fit.extrapolate_effect()


def test_effect_prior_reaches_only_the_outputs_without_refits(fit_model, data):
    import pymc as pm

    fit = fit_model(data.head(400), glm=True, effect_prior=pm.Normal.dist(0, 0.2))
    expected = fit.summary().estimate["intention to treat"]
    assert fit.evaluate_policy(True).estimate == pytest.approx(expected, rel=1e-3)
    value = fit.learn_policy().value
    assert value.estimate > expected + 2 * value.std_error
    assert "effect_prior is not used by Fit.learn_policy." in value.notes
