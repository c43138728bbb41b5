"""A population's row weights, and the units over which its errors are measured."""

import numpy as np
import pytest
from scipy import stats

from pstrat.inference.population import Population

from .studies import build_model, build_sample


def test_group_averages_use_sampling_and_importance_weights(trial_data):
    study = build_model(trial_data, weights="weight").specification.study
    codes, importance = trial_data.site.to_numpy() % 3 - 1, np.exp(trial_data.x.to_numpy())
    sample = build_sample(study, population=Population(codes, importance))
    weights = trial_data.weight * importance
    expected = [np.average(trial_data.y, weights=weights * (codes == group)) for group in (0, 1)]
    np.testing.assert_allclose(sample.average_by_group(study.outcome[None])[0], expected)


def test_variance_of_a_plug_in_mean_is_the_squared_standard_error(trial_data):
    sample = build_sample(build_model(trial_data).specification.study)
    scores = trial_data.x.to_numpy()[None], np.zeros((1, len(trial_data)))
    influence = sample.compute_influence(*scores, sample.sum_scores(*scores))
    assert np.sum(influence**2) == pytest.approx(stats.sem(trial_data.x) ** 2)


def test_group_of_few_clusters_is_conditional_on_them(trial_data):
    study = build_model(trial_data, cluster="site").specification.study
    sample = build_sample(study, population=Population(1 * (study.cluster >= 4)))
    assert sample.is_conditional_on_units.tolist() == [True, False]
    assert sample.units.count_units(np.ones(study.n_obs, bool)).tolist() == [4 * 30, 16]


def test_group_has_no_variance_estimate_if_one_cluster_makes_up_an_arm(trial_data):
    study = build_model(
        trial_data.assign(z=trial_data.site % 2), cluster="site"
    ).specification.study
    sample = build_sample(study, population=Population(1 * (study.cluster >= 3)))
    assert sample.has_variance_estimate.tolist() == [False, True]


@pytest.mark.parametrize(
    ("population", "covers_all_rows", "is_whole_study"),
    [
        (Population(), True, True),
        (Population(np.array([0, 0])), True, True),
        (Population(np.array([0, 1])), True, False),
        (Population(np.array([0, -1])), False, False),
        (Population(importance_weights=np.array([1, 2])), False, False),
    ],
)
def test_population_is_classified_by_its_rows(population, covers_all_rows, is_whole_study):
    assert population.covers_all_rows == covers_all_rows
    assert population.is_whole_study == is_whole_study
