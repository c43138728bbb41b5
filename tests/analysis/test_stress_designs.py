"""One data set from each stress design, on which a pooled model is biased and overconfident.

benchmarks/stress_coverage.py measures coverage. Here each estimate must be near its true value,
with a standard error no larger than a design-based estimator's.
"""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

import pstrat as ps

module_spec = importlib.util.spec_from_file_location(
    "stress", Path(__file__).parents[2] / "benchmarks" / "stress.py"
)
stress = sys.modules["stress"] = importlib.util.module_from_spec(module_spec)
module_spec.loader.exec_module(stress)


def simulate_design(name, scale=1):
    return stress.DESIGNS[name](np.random.default_rng(0), scale).build_observed_data()


def fit_default_model(data, roles):
    return ps.Model(data, **roles).fit(300, 200, 1, 1, 0, progressbar=False)


def test_small_subgroup_matches_subgroup_tsls():
    data, roles = simulate_design("subgroup")
    row = fit_default_model(data, roles).effect("minority").loc[1]
    expected = ps.tsls(data[data.minority == 1], **roles)
    assert row.estimate == pytest.approx(expected.estimate, abs=0.6 * expected.std_error)
    assert 0.7 < row.std_error / expected.std_error < 1.15


def test_rare_large_effect_is_not_shrunk(is_near_truth):
    table = fit_default_model(*simulate_design("rare_large_effect")).effect("x0", bins=[0, 0.98, 1])
    assert is_near_truth(table, [0, 10], [0.06, 0.7])


def test_rare_purchase_effect_is_confined_to_its_subgroup(is_near_truth):
    data, roles = simulate_design("rare_purchases")
    fit = fit_default_model(data, roles)
    assert is_near_truth(fit.effect("x0", bins=[0, 90, 100]), [0, 250], [2.5, 30])
    assert is_near_truth(fit.transport(data.query("60 < x0 < 88")), 0, 5)


def test_heteroskedastic_std_error_matches_tsls():
    data, roles = simulate_design("unequal_spread")
    expected = ps.tsls(data, **roles).std_error
    assert fit_default_model(data, roles).late.std_error == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    "design",
    [
        {},
        dict(cluster="lottery"),
        dict(covariates=[], blocks="lottery"),
    ],
    ids=["covariate", "and cluster", "blocks"],
)
def test_small_lotteries_are_adjusted_for(design, is_near_truth):
    data, roles = simulate_design("small_lotteries")
    roles |= design
    assert is_near_truth(fit_default_model(data, roles).compare(), 1, 0.15)
    [(lower, upper)] = ps.tsls(data, **roles).anderson_rubin(0.999).intervals
    assert lower < 1 < upper < lower + 1


def test_integer_coded_lotteries_are_rejected_as_ambiguous():
    data, roles = simulate_design("small_lotteries")
    for estimator in (ps.Model, ps.tsls, ps.dml):
        with pytest.raises(ValueError, match=r"'lottery'.*categor"):
            estimator(data.astype({"lottery": int}), **roles)


def test_design_effect_is_computed_per_quantity():
    data, roles = simulate_design("clustered_uptake")
    std_errors = fit_default_model(data, roles).summary().std_error
    for row, column in (("intention to treat", "y"), ("share of complier", "w")):
        expected = ps.itt(data, outcome=column, instrument="z", cluster="clinic").std_error
        assert std_errors[row] == pytest.approx(expected, rel=0.15)
    assert std_errors["LATE"] == pytest.approx(ps.tsls(data, **roles).std_error, rel=0.15)


@pytest.mark.parametrize("name", ["many_weak_confounders", "strong_selection"])
def test_shrinkage_does_not_bias_late_relative_to_valid_tsls(name):
    studies = [
        stress.DESIGNS[name](np.random.default_rng(seed)).build_observed_data() for seed in range(6)
    ]
    pairs = [
        (fit_default_model(data, roles).late, ps.tsls(data, **roles)) for data, roles in studies
    ]
    assert (
        abs(np.mean([(late.estimate - tsls.estimate) / tsls.std_error for late, tsls in pairs]))
        < 0.75
    )
    assert 0.85 < np.median([late.std_error / tsls.std_error for late, tsls in pairs]) < 1.3


def test_default_learners_adjust_for_nonlinear_confounding(is_near_truth):
    data, roles = simulate_design("curved_confounding")
    assert not is_near_truth(ps.tsls(data, **roles), 0.5, np.inf)
    assert is_near_truth(ps.dml(data, **roles), 0.5, 0.07)
    itt = ps.aipw(data, outcome="y", treatment="z", covariates=roles["covariates"])
    assert is_near_truth(itt, 0.3, 0.045)


def test_cure_fraction_is_recovered_without_a_family(is_near_truth):
    fit = fit_default_model(*simulate_design("cure_fraction", 10))
    restricted_mean = 0.5 * 10 + 0.5 * 2 * 0.902745  # The last factor is Gamma(1 + 1 / 1.5).
    rows = fit.summary().loc[["LATE", "compliers' mean, control"]]
    assert is_near_truth(rows, [0, restricted_mean], 0.16)


def test_transport_correction_uses_only_rows_in_the_target_support(is_near_truth):
    data, roles = simulate_design("rare_large_effect")
    fit, target = fit_default_model(data, roles), data[data.x0 > 0.98]
    perturbed_data = data.assign(y=data.y + 5 * data.w * data.x0.between(0.97, 0.98))
    transported = fit_default_model(perturbed_data, roles).transport(target)
    assert transported.estimate == pytest.approx(fit.transport(target).estimate, abs=0.3)
    assert is_near_truth(transported, 10, 0.7)
