"""Robust covariances of a regression, against statsmodels and dense matrix formulas."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import linalg

from pstrat.data.linear import Projection
from pstrat.inference.robust_regression import RobustRegression

from .studies import simulate_data

DATA = simulate_data(80)
Y, Z, X = DATA[["y", "z", "x"]].to_numpy(float).T
DESIGN_MATRIX = np.column_stack([Z, X, np.ones(len(Y))])
CLUSTERS = np.column_stack([np.sqrt(DATA.index).astype(int), DATA.index % 7])


def build_regression(weights, clusters, std_errors="leverage"):
    projection = Projection.from_covariates(X[:, None], (), weights)
    return RobustRegression(projection, projection.compute_residuals(Z), clusters, std_errors)


@pytest.mark.parametrize(
    ("clusters", "std_errors", "cov_type"),
    [(None, "leverage", "HC2"), (None, "classical", "HC0"), (CLUSTERS, "classical", "cluster")],
)
def test_coefficient_and_variance_match_statsmodels(clusters, std_errors, cov_type):
    weights = DATA.weight.to_numpy()
    regression = build_regression(weights, clusters, std_errors)
    coefficients, residuals = regression.estimate_coefficients(Y)
    options = None if clusters is None else {"groups": clusters, "use_correction": False}
    root_weights = np.sqrt(weights)
    expected = sm.OLS(root_weights * Y, root_weights[:, None] * DESIGN_MATRIX).fit(
        cov_type=cov_type, cov_kwds=options
    )
    assert coefficients.item() == pytest.approx(expected.params[0])
    assert regression.compute_covariance(residuals).item() == pytest.approx(
        expected.cov_params()[0, 0]
    )


def test_cr2_variance_and_degrees_of_freedom_match_dense_formulas():
    clusters, solver = CLUSTERS[:, 0], linalg.pinv(DESIGN_MATRIX)
    annihilator = np.eye(len(Y)) - DESIGN_MATRIX @ solver
    score_weights = np.array(
        [
            solver[0, rows]
            @ linalg.inv(linalg.sqrtm(annihilator[np.ix_(rows, rows)]))
            @ annihilator[rows]
            for rows in clusters == np.unique(clusters)[:, None]
        ]
    )
    eigenvalues = linalg.svdvals(score_weights) ** 2
    regression = build_regression(np.ones(len(Y)), clusters)
    variance = regression.compute_covariance(regression.estimate_coefficients(Y)[1]).item()
    assert variance == pytest.approx(np.sum((score_weights @ Y) ** 2))
    assert regression.degrees_of_freedom == pytest.approx(
        eigenvalues.sum() ** 2 / np.sum(eigenvalues**2)
    )
