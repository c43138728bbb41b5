"""Shrinkage under poor overlap, and refutation of the instrument."""

import numpy as np
import pytest

from pstrat.inference.context import InferenceContext
from pstrat.inference.summary_estimates import (
    _compute_shrinkage,
    estimate_model_summary,
    estimate_one_step_summary,
    estimate_shrunken_summary,
    find_refuted_contrasts,
)

from .studies import estimate_moments, fit_model


@pytest.mark.parametrize(
    ("gap", "expected"),
    [(0.1, 0.1), (-0.3, -0.3), (1.0, 0.4), (-1.0, -0.4), (0.8 * 2.25, 0.2), (0.8 * 3, 0)],
)
def test_shrinkage_is_capped_and_fades_out_for_a_significant_gap(gap, expected):
    """With a model error of 0.6 standard errors, the gap's standard deviation is 0.8."""
    signs = np.array([-1.0, 1.0])
    shift = _compute_shrinkage(5 + 2 * signs, 5 + 2 * gap + 1.2 * signs, max_shift=0.4)
    assert shift == pytest.approx(expected)


def test_randomised_trial_is_not_shrunk(trial):
    expected = trial.get_cached(estimate_one_step_summary).draws
    np.testing.assert_array_equal(estimate_shrunken_summary(trial).draws, expected)


def test_poor_overlap_moves_the_effect_towards_the_model(poor_overlap, moments):
    def compute_effect(estimate_summary):
        estimates = poor_overlap.get_cached(estimate_summary)
        share, treated, control = (estimates[moment] for moment in moments)
        return estimates.compute_ratio(treated - control, share)

    one_step, model = map(compute_effect, (estimate_one_step_summary, estimate_model_summary))
    shift = (compute_effect(estimate_shrunken_summary).mean() - one_step.mean()) / one_step.std()
    assert shift == pytest.approx(_compute_shrinkage(one_step, model, 0.4), rel=0.05)
    assert shift * (model.mean() - one_step.mean()) > 0


def test_valid_instrument_limits_means_to_the_observed_range(trial, trial_data, moments):
    assert find_refuted_contrasts(trial) == []
    limits = trial.unstandardise_outcome(np.array(estimate_moments(trial, moments).outcome_limits))
    np.testing.assert_allclose(limits, [trial_data.y.min(), trial_data.y.max()])


@pytest.mark.parametrize("sign", [1, -1])
def test_direct_effect_refutes_the_instrument_and_removes_the_limits(trial_data, moments, sign):
    """Treated rows' outcomes follow the instrument, so the treated compliers' mean exceeds them."""
    y = sign * (30 * trial_data.w * (2 * trial_data.z - 1) + trial_data.y)
    fit = fit_model(trial_data.assign(y=y), 100, covariates=["x"], assignment_probability=0.5)
    context = InferenceContext(fit.posterior)
    assert find_refuted_contrasts(context) == [context.design.primary_contrast]
    assert estimate_moments(context, moments).outcome_limits == (-np.inf, np.inf)
