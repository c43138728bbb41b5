"""HC2, CR2 and their reference distributions, against statsmodels, scipy and dense formulas."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from pstrat.data.groupings import GroupingFactor
from pstrat.data.linear import Projection
from pstrat.inference.robust_regression import RobustRegression
from pstrat.results.reference import ReferenceDistribution

ROW_COUNT = 120


def build_regression(regressors, *, covariates=None, blocks=None, weights=None, **options):
    row_count = len(regressors)
    covariates = np.empty((row_count, 0)) if covariates is None else covariates
    weights = np.ones(row_count) if weights is None else weights
    groupings = []
    if blocks is not None:
        groupings = [GroupingFactor("block", tuple(map(str, range(blocks.max() + 1))), blocks)]
    projection = Projection.from_covariates(covariates, groupings, weights)
    residuals = projection.compute_residuals(1.0 * regressors)
    return RobustRegression(projection, residuals, **{"clusters": None} | options)


def compute_variance(regression, outcome):
    return regression.compute_covariance(regression.estimate_coefficients(outcome)[1])


def compute_dense_cr2(design, outcome, weights, clusters):
    """Bell and McCaffrey's variance and degrees of freedom of the first coefficient."""
    root = np.sqrt(weights)
    inverse = np.linalg.pinv(design * root[:, None])
    annihilator = np.eye(len(outcome)) - design * root[:, None] @ inverse
    score_maps = []
    for cluster in np.unique(clusters):
        rows = clusters == cluster
        values, vectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        adjustment = vectors * np.where(values > 1e-9, values, np.inf) ** -0.5 @ vectors.T
        score_maps.append(inverse[0, rows] @ adjustment @ annihilator[rows] * root)
    score_maps = np.array(score_maps)
    eigenvalues = np.linalg.eigvalsh(score_maps @ score_maps.T)
    return np.sum((score_maps @ outcome) ** 2), eigenvalues.sum() ** 2 / np.sum(eigenvalues**2)


@pytest.fixture
def columns():
    rng = np.random.default_rng(0)
    outcome, *normals = rng.standard_normal((5, ROW_COUNT))
    return outcome, np.transpose(normals[:2]), np.transpose(normals[2:]), rng.uniform(0.2, 3, 120)


@pytest.mark.parametrize(("std_errors", "cov_type"), [("leverage", "HC2"), ("classical", "HC0")])
def test_weighted_covariance_with_blocks_matches_statsmodels(columns, std_errors, cov_type):
    outcome, regressors, covariates, weights = columns
    blocks = np.arange(ROW_COUNT) // 4
    regression = build_regression(
        regressors, covariates=covariates, blocks=blocks, weights=weights, std_errors=std_errors
    )
    design = np.hstack([regressors, covariates, np.eye(30)[blocks]])
    expected = sm.WLS(outcome, design, weights).fit(cov_type=cov_type)
    assert regression.estimate_coefficients(outcome)[0] == pytest.approx(expected.params[:2])
    assert compute_variance(regression, outcome) == pytest.approx(expected.cov_params()[:2, :2])


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("blocks", "clusters"),
    [
        pytest.param(np.arange(120) // 20, np.arange(120) // 10, id="paired clusters"),
        pytest.param(np.arange(120) // 5, np.arange(120) // 15, id="blocks within clusters"),
        pytest.param(np.arange(120) // 4, np.arange(120) % 7, id="few clusters crossing blocks"),
        pytest.param(np.arange(120) % 3, np.sqrt(np.arange(120)).astype(int), id="unequal sizes"),
        pytest.param(np.maximum(np.arange(120) // 2, np.arange(120) - 59), None, id="singleton"),
    ],
)
@pytest.mark.parametrize("max_dense_levels", [0, 50])
def test_cr2_and_degrees_of_freedom_match_dense_formulas(
    columns, blocks, clusters, is_weighted, max_dense_levels, monkeypatch
):
    monkeypatch.setattr("pstrat.inference.leverage._MAX_DENSE_LEVELS", max_dense_levels)
    outcome, regressors, covariates, weights = columns
    weights = weights if is_weighted else np.ones(ROW_COUNT)
    regression = build_regression(
        regressors, covariates=covariates, blocks=blocks, weights=weights, clusters=clusters
    )
    design = np.hstack([regressors, covariates, np.eye(blocks.max() + 1)[blocks]])
    units = np.arange(ROW_COUNT) if clusters is None else clusters
    variance, degrees_of_freedom = compute_dense_cr2(design, outcome, weights, units)
    assert compute_variance(regression, outcome)[0, 0] == pytest.approx(variance)
    assert regression.estimate_slope(outcome).compute_std_error(clusters) ** 2 == pytest.approx(
        variance
    )
    assert regression.degrees_of_freedom == pytest.approx(degrees_of_freedom)


def test_paired_clusters_reproduce_the_paired_t_test(columns):
    outcome, clusters = columns[0], np.arange(ROW_COUNT) // 10
    regression = build_regression(clusters % 2, blocks=clusters // 2, clusters=clusters)
    means = outcome.reshape(6, 2, 10).mean(axis=2)
    expected, slope = stats.ttest_rel(means[:, 1], means[:, 0]), regression.estimate_slope(outcome)
    assert slope.value / slope.compute_std_error(clusters) == pytest.approx(expected.statistic)
    assert regression.degrees_of_freedom == pytest.approx(5)


def test_two_sample_degrees_of_freedom_match_imbens_and_kolesar():
    n0, n1 = 27, 3
    expected = (n0 + n1) ** 2 * (n0 - 1) * (n1 - 1) / (n1**2 * (n1 - 1) + n0**2 * (n0 - 1))
    assert build_regression(np.arange(30) < n1).degrees_of_freedom == pytest.approx(expected)


def test_two_way_covariance_clips_each_variance_component(columns):
    regressor, weights = columns[1][:, 0], columns[3]
    first, second = np.arange(ROW_COUNT) // 12, np.arange(ROW_COUNT) % 6
    clusters, signs = np.column_stack([first, second]), set()
    for outcome in np.random.default_rng(1).standard_normal((8, ROW_COUNT)):
        *marginals, intersection, two_way = (
            compute_variance(build_regression(regressor, weights=weights, clusters=codes), outcome)
            for codes in (first, second, first * 6 + second, clusters)
        )
        components = np.ravel(marginals) - intersection.item()
        signs |= set(np.sign(components))
        assert two_way == pytest.approx(intersection + components.clip(0).sum())
    assert signs == {-1, 1}


def test_classical_two_way_covariance_matches_statsmodels(columns):
    outcome, regressors, *_ = columns
    clusters = np.column_stack([np.arange(ROW_COUNT) // 12, np.arange(ROW_COUNT) % 6])
    expected = sm.OLS(outcome, sm.add_constant(regressors)).fit(
        cov_type="cluster", cov_kwds={"groups": clusters, "use_correction": False}
    )
    regression = build_regression(regressors, clusters=clusters, std_errors="classical")
    assert compute_variance(regression, outcome) == pytest.approx(expected.cov_params()[1:, 1:])


def test_large_clusters_and_many_levels_need_no_quadratic_matrix():
    rows = np.arange(200_000)
    regression = build_regression(rows // 2 % 2, blocks=rows // 4, clusters=rows % 10)
    assert 1 < regression.degrees_of_freedom < 10


@pytest.mark.parametrize("event_count", [3, 10, 40])
def test_skewed_interval_reaches_jeffreys_poisson_limit(event_count):
    reference = ReferenceDistribution("HC2", skewness=event_count**-0.5)
    upper = event_count + reference.compute_margins(0.975)[1] * event_count**0.5
    assert upper == pytest.approx(stats.gamma.ppf(0.975, event_count + 0.5), rel=2e-3)


@pytest.mark.parametrize("skewness", [0, 0.1, -0.4, 3])
@pytest.mark.parametrize("degrees_of_freedom", [3, np.inf])
def test_p_value_at_each_end_of_the_interval_is_its_level(skewness, degrees_of_freedom):
    reference = ReferenceDistribution("HC2", degrees_of_freedom, skewness)
    for margin in reference.compute_margins(0.95):
        assert reference.compute_p_value(-margin) == pytest.approx(0.1)


def test_unknown_std_errors_is_refused():
    with pytest.raises(ValueError, match=r"std_errors must be 'leverage'.*got 'HC1'"):
        build_regression(np.arange(9) % 2, std_errors="HC1")
