"""Arm weights: normalisation, inverse propensities, blocks, covariate balance and the taper."""

import numpy as np
import pandas as pd
import pytest

from pstrat.inference.arm_weights import ArmWeighting
from pstrat.inference.population import WHOLE_STUDY, Population

from .studies import build_model, simulate_data


def build_weighting(data, **options):
    model = build_model(data, **options)
    return ArmWeighting(model.prepared_model, model.specification.study)


@pytest.fixture(scope="module")
def confounded_data():
    return simulate_data(8000, confounding=2)


@pytest.fixture(scope="module")
def confounded_weighting(confounded_data):
    return build_weighting(
        confounded_data, covariates=["x"], assignment_probability="propensity", weights="weight"
    )


def test_weights_sum_to_one_in_each_arm_of_each_group(confounded_data, confounded_weighting):
    codes = confounded_data.site.to_numpy() % 4 - 1
    weights = confounded_weighting.weight_population(Population(codes)).arm_weights
    totals = pd.Series(weights).groupby([codes, confounded_data.z]).sum()
    np.testing.assert_allclose(totals, [0, 0] + [1] * 6)


def test_weights_without_covariates_are_sampling_times_importance_weights(trial_data):
    weighting = build_weighting(trial_data, weights="weight", assignment_probability=0.5)
    importance = np.exp(trial_data.x.to_numpy())
    weights = weighting.weight_population(Population(None, importance)).arm_weights
    expected = trial_data.weight * importance
    np.testing.assert_allclose(weights, expected / expected.groupby(trial_data.z).transform("sum"))


def test_weights_are_inverse_propensities_if_those_balance_the_covariate():
    data = simulate_data(400).assign(
        z=np.repeat([0, 1, 0, 1], [140, 60, 80, 120]), propensity=np.repeat([0.3, 0.6], 200)
    )
    weighting = build_weighting(data, assignment_probability="propensity")
    expected = 1 / np.where(data.z, data.propensity, 1 - data.propensity) / len(data)
    np.testing.assert_allclose(weighting.weight_population(WHOLE_STUDY).arm_weights, expected)


def test_each_arm_gives_a_block_its_share_of_the_rows():
    data = simulate_data(600).assign(
        z=np.repeat([0, 1, 0, 1], [120, 80, 160, 240]), block=np.repeat(["a", "b"], [200, 400])
    )
    weights = build_weighting(data, blocks="block").weight_population(WHOLE_STUDY).arm_weights
    totals = pd.Series(weights).groupby([data.z, data.block]).sum()
    np.testing.assert_allclose(totals, [1 / 3, 2 / 3] * 2, atol=1e-6)


@pytest.mark.parametrize(("factor", "threshold"), [(1, 0.2), (0.25, 0.05), (10, 0.6)])
def test_taper_is_linear_below_the_threshold(
    confounded_data, confounded_weighting, factor, threshold
):
    """With 8,000 rows the default threshold is 4 / 8000 ** (1 / 3) = 0.2."""
    propensity = confounded_data.propensity
    share = np.average(propensity, weights=confounded_data.weight)
    expected = (np.minimum(propensity / share, (1 - propensity) / (1 - share)) / threshold).clip(
        0, 1
    )
    np.testing.assert_allclose(confounded_weighting.compute_taper(factor), expected, rtol=1e-5)


def test_arms_are_balanced_to_the_tapered_population(confounded_data, confounded_weighting):
    weights = confounded_weighting.weight_population(WHOLE_STUDY).arm_weights
    target_weights = confounded_data.weight * confounded_weighting.compute_taper()
    means = (weights * confounded_data.x).groupby(confounded_data.z).sum()
    np.testing.assert_allclose(
        means, np.average(confounded_data.x, weights=target_weights), atol=1e-3
    )


def test_clusters_are_the_independent_units(trial_data):
    weighting = build_weighting(trial_data, cluster="site", assignment_probability=0.5)
    np.testing.assert_array_equal(
        weighting.weight_population(WHOLE_STUDY).unit_codes, trial_data.site
    )


def test_each_arm_of_a_block_has_the_blocks_tapered_total(trial_data):
    weighting = build_weighting(trial_data, blocks="is_high")
    taper = np.linspace(0.1, 1, len(trial_data))
    weights = pd.Series(weighting._compute_inverse_propensities(taper))
    totals = weights.groupby([trial_data.z, trial_data.is_high]).sum()
    np.testing.assert_allclose(totals, np.tile(np.bincount(trial_data.is_high, taper), 2))
