"""The inputs that a fit's estimands share."""

import numpy as np
import pytest

import pstrat as ps
from pstrat.designs.moments import OUTCOME
from pstrat.inference.config import WorkBudget
from pstrat.inference.context import InferenceContext
from pstrat.inference.population import WHOLE_STUDY

from .studies import fit_model


@pytest.mark.parametrize(("row_count", "expected"), [(1, 50), (40, 25), (1000, 5)])
def test_work_budget_is_divided_among_rows_within_its_limits(trial, row_count, expected):
    assert len(trial.thin_posterior(WorkBudget(1000, 5, 50), row_count).draws) == expected


def test_standardised_outcomes_convert_back_to_the_data(trial, trial_data):
    outcomes = trial.unstandardise_outcome(trial.mean_estimator.responses[OUTCOME])
    np.testing.assert_allclose(outcomes, trial_data.y)


def test_random_streams_are_reproducible_and_distinct(trial):
    first, repeated, second = (trial.create_generator(stream).random() for stream in (1, 1, 2))
    assert first == repeated != second


def test_whole_study_sample_is_cached_by_taper_factor(poor_overlap):
    for factor in (1.0, 0.25, 1.0):
        expected = poor_overlap.arm_weighting.weight_population(WHOLE_STUDY, factor).arm_weights
        sample = poor_overlap.weight_population(WHOLE_STUDY, factor)
        np.testing.assert_array_equal(sample.arm_weights, expected)


def test_nuisances_exclude_the_cluster_effects_of_a_forest(trial_data):
    data = trial_data.assign(y=trial_data.y + trial_data.site % 4)
    options = {"covariates": ["is_high"], "cluster": "site", "assignment_probability": 0.5}
    fit = fit_model(data, 20, outcome_model=ps.BART(n_trees=5), **options)
    context = InferenceContext(fit.posterior)
    assert [factor.role for factor in context.inputs.grouping_factors] == ["cluster"]
    means = context.mean_estimator.nuisances.cell_means[OUTCOME]
    np.testing.assert_allclose(np.ptp(means[..., data.is_high == 1], axis=-1), 0, atol=1e-6)
