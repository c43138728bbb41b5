"""The floor on a stratum's response rate under latent ignorability."""

import numpy as np
import pytest

from pstrat.designs.moments import OUTCOME
from pstrat.inference.nuisances import Nuisances
from pstrat.inference.scores import ResponseFit

from .studies import (
    build_estimator,
    build_model,
    evaluate_cells,
    get_complier_moments,
    simulate_data,
)


@pytest.mark.parametrize(
    ("row_count", "complier_rate", "expected_rate"),
    # The two untreated cells have the rate (0.4 * 0.9 + 0.6 * complier_rate) / 1.
    [(1000, 0.5, 0.5), (1000, 0.05, 0.6 * 0.39), (8000, 0.05, 0.3 * 0.39)],
)
def test_rate_is_floored_relative_to_its_cells(row_count, complier_rate, expected_rate):
    model = build_model(simulate_data(row_count))
    probabilities = evaluate_cells(model, lambda arm, uptake: 0.8 if arm == uptake else 0.2)
    respondents = evaluate_cells(
        model, lambda arm, uptake: 0.18 + 0.6 * complier_rate * (arm == uptake)
    )
    means = 0 * probabilities
    nuisances = Nuisances(probabilities, respondents, {OUTCOME: means})
    cell_scores = build_estimator(model, nuisances, is_missing_by_stratum=True).build_cell_scores()
    unit_residuals = ResponseFit(means, np.ones((1, row_count)))
    scores = cell_scores.score_moment(get_complier_moments(model).control, unit_residuals)
    assert scores.residuals.max() == pytest.approx(1 / expected_rate)
