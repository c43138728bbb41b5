"""2SLS, LIML and UJIVE against published figures, linearmodels and dense matrix formulas."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linearmodels.iv import IV2SLS, IVGMM, IVLIML
from numpy.testing import assert_allclose
from scipy import stats

import pstrat as ps
from pstrat.comparators import instrument_space
from pstrat.data import absorption, linear
from pstrat.data.groupings import GroupingFactor
from pstrat.data.validation import prepare_study

ROLES = {"outcome": "y", "treatment": "w", "instrument": "judge"}
NUMERIC_ROLES = ROLES | {"instrument": ["z0", "z1", "z2"], "covariates": ["x"]}
CLASSICAL = {"std_errors": "classical"}
METHODS = ["ujive", "liml", "tsls"]
DESIGNS = [{}, {"weights": "v"}, {"cluster": "g"}, {"weights": "v", "cluster": "g"}]
PATENT_ROLES = {
    "outcome": "ln_total_patents_appl",
    "treatment": "dallowed",
    "instrument": "examiner",
    "blocks": "ind_year",
}
CAI_ROLES = {
    "outcome": "takeup_survey",
    "treatment": "pre_takeup_rate",
    "covariates": (
        "village + age + agpop + ricearea_2010 + disaster_prob + male + intensive + risk_averse"
        " + literacy"
    ),
    "cluster": "address",
    "missing": "drop",
    **CLASSICAL,
}


def simulate_cases(seed=0, row_count=400, judge_count=40, strength=1.0):
    """Simulate an effect of 1, with judges, three numeric instruments and two cluster columns."""
    rng = np.random.default_rng(seed)
    judge, z = np.arange(row_count) % judge_count, rng.normal(size=(row_count, 3))
    x, error = rng.normal(size=(2, row_count))
    w = strength * (rng.normal(size=judge_count)[judge] + z @ [0.6, 0.3, 0.1]) + error + x
    data = pd.DataFrame(z).add_prefix("z")
    return data.assign(
        y=w + x + error + rng.normal(size=row_count) * (1 + np.abs(x)),
        w=w,
        x=x,
        judge=[f"judge {code}" for code in judge],
        court=[f"court {code}" for code in rng.integers(35, size=row_count)],
        v=rng.uniform(0.5, 2, row_count),
        g=rng.integers(60, size=row_count),
        h=rng.integers(45, size=row_count),
        one=1.0,
    )


def build_dense_matrices(data, design):
    """Return the weighted outcome and treatment, H, M, and the mask of pairs in one unit."""
    scale = np.sqrt(data["v" if "weights" in design else "one"].to_numpy())[:, None]

    def build_hat_matrix(names):
        columns = scale * pd.get_dummies(data[names]).to_numpy(float)
        return columns @ np.linalg.pinv(columns)

    full = build_hat_matrix(["x", "court", "judge"])
    units = data["g"].to_numpy() if "cluster" in design else np.arange(len(data))
    responses = scale * (data[["y", "w"]] - data[["y", "w"]].min()).to_numpy()
    explained = full - build_hat_matrix(["x", "court"])
    return *responses.T, explained, np.eye(len(data)) - full, units[:, None] == units


@pytest.fixture(params=["dense", "sparse"])
def storage(request, monkeypatch):
    """Run a test with dense indicators, and again with every factor absorbed."""
    if request.param == "sparse":
        monkeypatch.setattr(instrument_space, "_MAX_DENSE_LABELS", 0)
        monkeypatch.setattr(instrument_space, "_MAX_DENSE_OPERATIONS", 0)
        monkeypatch.setattr(linear, "_MAX_DENSE_OPERATIONS", 0)


def assert_estimate(result, expected):
    assert_allclose([result.estimate, result.std_error], expected, rtol=0, atol=5e-7)


def test_patent_figures(read_public_data):
    data = read_public_data("patent_examiners")
    data["examiner"] = "examiner " + data["examiner"].astype(str)
    assert_estimate(ps.tsls(data, **PATENT_ROLES, **CLASSICAL), [0.377530, 0.019961])
    result = ps.estimate_iv(data, **PATENT_ROLES)
    assert_estimate(result, [0.323179, 0.099593])
    assert (result.n_obs, result.instrument_count) == (32_515, 4238)
    assert result.homoskedastic_f == pytest.approx(1.574013, abs=5e-7)
    assert not result.uses_anderson_rubin
    space = instrument_space.InstrumentSpace.from_study(prepare_study(data, **PATENT_ROLES))
    pruned = data[space.full.leverage < 1 - 1e-8]
    assert_estimate(ps.tsls(pruned, **PATENT_ROLES, **CLASSICAL), [0.373574, 0.022085])
    assert_estimate(ps.estimate_iv(pruned, **PATENT_ROLES, **CLASSICAL), [0.323179, 0.080114])
    subset = data[:1000]
    assert_estimate(ps.estimate_iv(subset, **PATENT_ROLES), [2.452387, 3.170663])
    assert_estimate(ps.estimate_iv(subset, **PATENT_ROLES, **CLASSICAL), [2.452387, 2.151380])


def test_cai_figures(read_public_data):
    data = read_public_data("cai_insurance").dropna()
    result = ps.tsls(data, **CAI_ROLES, instrument="default")
    assert_estimate(result, [0.791097, 0.267112])
    assert_estimate(result.first_stage, [0.118026, 0.033675])
    assert result.effective_f == pytest.approx(11.749, abs=5e-4)
    assert_allclose(result.anderson_rubin().intervals, [[0.336992, 1.669293]], atol=5e-7)

    offers = pd.get_dummies(data["village"], prefix="z").mul(data["default"], axis=0)
    roles = CAI_ROLES | {"instrument": list(offers.columns[offers.any()])}
    result = ps.tsls(data.join(offers), **roles)
    assert_estimate(result, [0.386081, 0.092288])
    assert (result.instrument_count, round(result.effective_f, 2)) == (36, 4.28)
    assert_estimate(ps.estimate_iv(data.join(offers), **roles, method="liml"), [0.381012, 0.096833])


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("method", "model_class"), [("tsls", IV2SLS), ("liml", IVLIML)])
def test_k_class_matches_linearmodels(method, model_class, design, storage):
    data = simulate_cases()
    controls = pd.get_dummies(data[["x", "court"]], dtype=float)
    judges = pd.get_dummies(data[["z0", "judge"]], drop_first=True, dtype=float)
    model = model_class(
        data.y, controls, data.w, judges, weights=data[design.get("weights", "one")]
    )
    options = {"cov_type": "clustered", "clusters": data.g} if "cluster" in design else {}
    expected = model.fit(**options)
    roles = ROLES | {"instrument": ["z0", "judge"], "covariates": ["x", "court"]}
    result = ps.estimate_iv(data, **roles, **design, method=method, **CLASSICAL)
    assert_allclose([result.estimate, result.std_error], [expected.params.w, expected.std_errors.w])


@pytest.mark.parametrize("design", DESIGNS)
def test_ujive_and_its_diagnostics_match_dense_formulas(design, storage):
    data = simulate_cases()
    y, w, explained, residual, is_same_unit = build_dense_matrices(data, design)
    diagonal_block, residual_block = explained * is_same_unit, residual * is_same_unit
    jackknife = explained - diagonal_block @ np.linalg.solve(residual_block, residual)
    result = ps.estimate_iv(data, **ROLES, covariates=["x", "court"], **design)
    assert result.estimate == pytest.approx(y @ jackknife @ w / (w @ jackknife @ w), rel=1e-9)

    eigenvalues, eigenvectors = np.linalg.eigh(residual_block)
    errors = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T @ residual @ w
    assert result.effective_f == pytest.approx(
        w @ explained @ w / (errors @ diagonal_block @ errors)
    )

    partial = explained + residual
    eigenvalues, eigenvectors = np.linalg.eigh(partial * is_same_unit)
    for value in result.anderson_rubin(0.9).intervals[0]:
        e = partial @ (y - value * w)
        adjusted = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T @ e
        scores = adjusted * ((jackknife + jackknife.T) @ e)
        z_statistic = e @ jackknife @ e / np.sqrt(scores @ is_same_unit @ scores / 2)
        assert stats.norm.sf(z_statistic) == pytest.approx(0.1, rel=1e-6)


@pytest.mark.parametrize("strength", [1.0, 0.15, 0.0])
def test_anderson_rubin_inverts_the_joint_wald_test(strength):
    data = simulate_cases(strength=strength)

    def compute_p_value(value):
        model = sm.OLS(data.y - value * data.w, data[["z0", "z1", "z2", "x", "one"]])
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": data.g, "use_correction": False})
        return float(fit.wald_test(np.eye(5)[:3], scalar=True).pvalue)

    confidence_set = ps.tsls(data, **NUMERIC_ROLES, cluster="g", **CLASSICAL).anderson_rubin(0.9)
    assert confidence_set.intervals
    for value in filter(np.isfinite, np.ravel(confidence_set.intervals)):
        assert compute_p_value(value) == pytest.approx(0.1, rel=1e-6)
    for value in (-1e6, -10, -1, 0, 1, 2, 3, 10, 1e6):
        assert (value in confidence_set) == (compute_p_value(value) > 0.1)


@pytest.mark.parametrize("instrument", ["z0", ["z0", "z1"], "judge"])
def test_weak_instruments_print_the_anderson_rubin_set(instrument):
    data = simulate_cases(strength=0.25)
    roles = ROLES | {"instrument": instrument, "covariates": ["x"]}
    result = ps.tsls(data, **roles)
    confidence_set = result.anderson_rubin()
    assert f"95% interval {confidence_set}" in repr(result)
    assert "weak" in result.notes[0]
    assert result.interval() == (confidence_set.intervals[0][0], confidence_set.intervals[-1][1])
    for level in (result.p_value**1.01, result.p_value**0.99):
        assert (0 in result.anderson_rubin(1 - level)) == (level < result.p_value)
    assert not ps.tsls(data, **roles, **CLASSICAL).uses_anderson_rubin


@pytest.mark.parametrize(("endogeneity", "expected"), [(0, False), (3, True)])
def test_strong_endogeneity_uses_anderson_rubin_at_moderate_f(endogeneity, expected):
    z, error, noise = np.random.default_rng(0).normal(size=(3, 1000))
    data = pd.DataFrame({"y": endogeneity * error + noise, "w": 0.3 * z + error, "judge": z})
    result = ps.tsls(data, **ROLES)
    assert result.effective_f > 50
    assert result.uses_anderson_rubin == expected


def test_empty_anderson_rubin_set_is_reported():
    data = simulate_cases(strength=0.2).assign(y=lambda d: d.y + 3 * d.z2 - 3 * d.z1)
    result = ps.tsls(data.assign(w=data.w + 0.15 * (data.z1 + data.z2)), **NUMERIC_ROLES)
    assert repr(result.anderson_rubin()) == "empty"
    assert "disagree" in result.notes[0]
    assert np.isfinite(result.interval()).all()


def test_tsls_reports_its_many_instrument_bias():
    data = simulate_cases(row_count=4000, judge_count=200, strength=0.3)
    result = ps.tsls(data, **ROLES, covariates=["x"])
    (note,) = (note for note in result.notes if 'method="ujive"' in note)
    reported_bias = float(note.split("an estimated ")[1].split(",")[0])
    ujive = ps.estimate_iv(data, **ROLES, covariates=["x"])
    assert reported_bias == pytest.approx(result.estimate - ujive.estimate, rel=0.1)
    assert not any("ujive" in note for note in ujive.notes)


@pytest.mark.parametrize("as_indicators", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_clustering_by_the_instrument_leaves_f_unchanged(method, as_indicators):
    data, roles = simulate_cases(strength=0), ROLES | {"covariates": ["x"], "method": method}
    if as_indicators:
        indicators = pd.get_dummies(data.judge, drop_first=True)
        data, roles = data.join(indicators), roles | {"instrument": list(indicators)}
    clustered = ps.estimate_iv(data, **roles, cluster="judge")
    assert clustered.effective_f == pytest.approx(ps.estimate_iv(data, **roles).effective_f)
    assert clustered.first_stage_f < 2
    assert "weak" in clustered.notes[0]


def test_other_estimators_refuse_an_instrument_that_is_the_cluster():
    with pytest.raises(ValueError, match="used twice, as instrument and as cluster"):
        ps.wald(simulate_cases(), **ROLES, cluster="judge")


def test_large_sample_degrees_of_freedom_are_near_the_exact_ones(monkeypatch):
    data = simulate_cases(row_count=12_000, judge_count=1500)
    roles = ROLES | {"instrument": "z0", "blocks": "judge"}
    approximate = ps.tsls(data, **roles).reference.degrees_of_freedom
    monkeypatch.setattr(instrument_space, "_MIN_APPROXIMATE_DEGREES", np.inf)
    exact = ps.tsls(data, **roles).reference.degrees_of_freedom
    assert approximate != exact
    assert approximate == pytest.approx(exact, rel=0.2)


def test_singular_hansen_test_leaves_the_estimate():
    data = simulate_cases().assign(g=lambda d: d.g % 8)
    result = ps.tsls(data, **ROLES, cluster="g")
    assert result.estimate == pytest.approx(ps.tsls(data, **ROLES).estimate)
    assert result.overidentification is None
    assert "singular" in result.notes[-1]


def test_hansen_test_matches_linearmodels():
    data = simulate_cases()
    arguments = data.y, data[["x", "one"]], data.w, data[["z0", "z1", "z2"]]
    expected = IVGMM(*arguments, weight_type="clustered", clusters=data.g).fit().j_stat
    actual = ps.tsls(data, **NUMERIC_ROLES, cluster="g").overidentification
    assert_allclose(actual, [expected.stat, expected.df, expected.pval])


@pytest.mark.parametrize("method", METHODS)
def test_two_cluster_columns_are_symmetric(method):
    data = simulate_cases()

    def compute_statistics(cluster):
        result = ps.estimate_iv(data, **NUMERIC_ROLES, cluster=cluster, method=method)
        test, (interval,) = result.overidentification, result.anderson_rubin().intervals
        return np.array([result.std_error, result.effective_f, test.statistic, *interval])

    both = compute_statistics(["g", "h"])
    assert_allclose(both, compute_statistics(["h", "g"]))
    assert both[2] not in (compute_statistics("g")[2], compute_statistics("h")[2])


def test_first_stage_is_in_the_units_of_a_continuous_instrument():
    data = simulate_cases().assign(z0=lambda d: 50 - 10 * d.z0)
    expected = sm.OLS(data.w, data[["z0", "x", "one"]]).fit(cov_type="HC2")
    stage = ps.tsls(data, **NUMERIC_ROLES | {"instrument": "z0"}).first_stage
    assert_allclose([stage.estimate, stage.std_error], [expected.params.z0, expected.bse.z0])


def test_collinear_instruments_count_once():
    data = simulate_cases().assign(copy=lambda d: 2 * d.z0)
    single = ps.tsls(data, **ROLES | {"instrument": "z0"})
    result = ps.tsls(data, **ROLES | {"instrument": ["z0", "copy"]})
    assert result.instrument_count == 1
    assert_allclose(result.interval(), single.interval())
    expected = single.first_stage.estimate * data.z0.std(ddof=0)
    assert result.first_stage.estimate == pytest.approx(expected)


@pytest.mark.parametrize("instrument", ["z0", ["z0", "z1"], "judge"])
@pytest.mark.parametrize("method", METHODS)
def test_results_are_invariant_to_units_and_origins(method, instrument):
    data, roles = simulate_cases(), ROLES | {"instrument": instrument, "covariates": ["x"]}
    converted = data.assign(y=1e9 + 1e6 * data.y, w=7 + 1e-3 * data.w, z0=1e8 * data.z0)

    def compute_statistics(frame):
        result = ps.estimate_iv(frame, **roles, method=method)
        return np.array([result.estimate, result.std_error, *result.anderson_rubin().intervals[0]])

    assert_allclose(compute_statistics(converted), 1e9 * compute_statistics(data), rtol=1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("instrument", ["offer", "judge"])
def test_perfect_compliance_has_an_infinite_f(method, instrument):
    data = simulate_cases().assign(offer=np.arange(400) % 2, w=np.arange(400) % 2)
    result = ps.estimate_iv(data, **ROLES | {"instrument": instrument}, method=method)
    assert result.estimate == pytest.approx(data.groupby("w").y.mean().diff()[1])
    assert result.effective_f == np.inf


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "jive"}, "method must be one of .*'jive'"),
        ({"std_errors": "HC3"}, "std_errors must be .*'HC3'"),
        ({"instrument": "case"}, "'case' gives 399 instrument columns"),
        ({"blocks": "copy"}, "determine the instrument"),
        ({"cluster": ["g", "h", "court"]}, "at most two ways"),
        ({"blocks": "judge"}, "used twice"),
    ],
)
def test_invalid_arguments_are_named(changes, message):
    data = simulate_cases().assign(case=[f"case {k}" for k in range(400)], copy=lambda d: d.judge)
    with pytest.raises(ValueError, match=message):
        ps.estimate_iv(data, **ROLES | changes)


@pytest.mark.parametrize("exact_leverage", [False, True])
@pytest.mark.parametrize("factor_count", [2, 3])
def test_sparse_projection_matches_dense_indicators(exact_leverage, factor_count, monkeypatch):
    rng = np.random.default_rng(0)
    half = np.arange(900) % 2  # The first two factors form two disconnected groups.
    codes = [2 * rng.integers(30, size=900) + half, 2 * rng.integers(20, size=900) + half]
    codes.append(rng.integers(15, size=900))
    groupings = [GroupingFactor("f", ("",) * (c.max() + 2), c) for c in codes[:factor_count]]
    covariates = np.column_stack([rng.normal(size=900), codes[1] ** 2])
    weights, values = rng.uniform(0.5, 2, 900), rng.normal(size=900)
    expected = linear.Projection.from_covariates(covariates, groupings, weights)
    monkeypatch.setattr(linear, "_MAX_DENSE_OPERATIONS", 0)
    actual = linear.Projection.from_covariates(covariates, groupings, weights, exact_leverage)
    assert (expected.crossed, actual.rank) == (None, expected.rank)
    assert_allclose(actual.compute_residuals(values), expected.compute_residuals(values), atol=1e-9)
    assert_allclose(actual.leverage, expected.leverage, atol=1e-9 if exact_leverage else 0.02)


def test_too_many_crossed_levels_are_refused(monkeypatch):
    monkeypatch.setattr(linear, "_MAX_DENSE_OPERATIONS", 0)
    monkeypatch.setattr(absorption, "MAX_FACTORIZED_LEVELS", 10)
    roles = ROLES | {"instrument": "z0", "covariates": ["judge", "court"]}
    with pytest.raises(ValueError, match=r"\['court'\] have 35 levels"):
        ps.estimate_iv(simulate_cases(), **roles)
