"""Each score is the derivative of its identification formula with respect to a row's weight."""

import numpy as np
import pytest

from pstrat.designs.moments import OUTCOME
from pstrat.inference.nuisances import Nuisances

from .studies import (
    build_estimator,
    build_model,
    evaluate_cells,
    get_complier_moments,
    simulate_data,
)


def compute_formula(data, weights, assumption):
    """Return the compliers' share times their treated mean, with `is_high` as the covariate."""
    z, w, is_high = data[["z", "w", "is_high"]].to_numpy().T
    y, has_outcome = data.y.fillna(0).to_numpy(), data.y.notna().to_numpy()

    def compute_difference(values, rows):
        control, treated = (np.average(values, weights=weights * rows * (z == a)) for a in (0, 1))
        return treated - control

    total = 0
    for rows in (is_high == 0, is_high == 1):
        if assumption == "principal_ignorability":
            mean = np.average(y, weights=weights * rows * z * w)
        else:
            mean = compute_difference(y * w, rows) / compute_difference(has_outcome * w, rows)
        total += np.average(rows, weights=weights) * compute_difference(w, rows) * mean
    return total


@pytest.mark.parametrize(
    "assumption", ["exclusion", "principal_ignorability", "latent_ignorability"]
)
def test_scores_equal_the_numerical_influence_function(assumption):
    data, is_latent = simulate_data(200, confounding=0.7), assumption == "latent_ignorability"
    if is_latent:
        data["y"] = data.y.mask(data.site < 3 + 3 * data.z)
    model = build_model(
        data, missing="model", principal_ignorability=assumption == "principal_ignorability"
    )

    def average_in_arm(values, arm):
        return values.where(data.z == arm).groupby(data.is_high).transform("mean").to_numpy(float)

    nuisances = Nuisances(
        evaluate_cells(model, lambda arm, w: average_in_arm(1.0 * (data.w == w), arm)),
        evaluate_cells(
            model, lambda arm, w: average_in_arm(1.0 * (data.w == w) * data.y.notna(), arm)
        ),
        {
            OUTCOME: evaluate_cells(
                model, lambda arm, w: average_in_arm(data.y.where(data.w == w), arm)
            )
        },
    )
    estimator = build_estimator(model, nuisances, is_latent)
    plug_in, residuals = next(estimator.iterate_scores([get_complier_moments(model).treated]))

    weights, step = np.ones(len(data)), 1e-6
    expected_value = compute_formula(data, weights, assumption)
    assert plug_in.mean() == pytest.approx(expected_value)
    propensity = data.z.groupby(data.is_high).transform("mean")
    influence = (
        plug_in[0] - expected_value + residuals[0] / np.where(data.z, propensity, 1 - propensity)
    )
    expected = [
        (compute_formula(data, weights + step * row, assumption) - expected_value)
        * len(data)
        / step
        for row in np.eye(len(data))[:40]
    ]
    np.testing.assert_allclose(influence[:40], expected, atol=1e-4)
