"""Covariate balance, Balke-Pearl bounds, multiple testing and power analysis."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pstrat as ps
from pstrat.comparators.multiplicity import compute_romano_wolf_p_values


def test_balke_pearl_bounds_match_published_values(read_public_data):
    lipids = ps.bounds(
        read_public_data("lipids"), outcome="improved", treatment="took", instrument="assigned"
    )
    assert_allclose([lipids.lower, lipids.upper], [0.391332, 0.779211], atol=5e-7)
    roles = dict(outcome="survived", treatment="received", instrument="assigned")
    vitamin = ps.bounds(ps.datasets.vitamin_a(), **roles)
    assert_allclose([vitamin.lower, vitamin.upper], [-0.194623, 0.005394], atol=5e-7)
    assert vitamin.interval()[0] < vitamin.lower and vitamin.upper < vitamin.interval()[1] < 0.01


@pytest.mark.parametrize("seed", range(8))
def test_balke_and_pearls_bounds_solve_the_linear_programme(seed):
    w0, w1, y0, y1 = np.indices((2, 2, 2, 2)).reshape(4, 16)
    type_counts = 1 + np.random.default_rng(seed).multinomial(
        2000, np.random.default_rng(seed).dirichlet(np.full(16, 0.3))
    )
    arms = [
        pd.DataFrame(dict(z=z, w=w, y=np.where(w, y1, y0), n=type_counts))
        for z, w in enumerate((w0, w1))
    ]
    constraints = np.array(
        [(a.w == w) & (a.y == y) for a in arms for w in (0, 1) for y in (0, 1)], float
    )
    expected_bounds = [
        sign
        * optimize.linprog(
            sign * (y1 - y0), A_eq=constraints, b_eq=constraints @ type_counts / type_counts.sum()
        ).fun
        for sign in (1, -1)
    ]
    result = ps.bounds(pd.concat(arms), outcome="y", treatment="w", instrument="z", counts="n")
    assert_allclose([result.lower, result.upper], expected_bounds, atol=1e-9)


def test_sample_size_matches_published_values_and_inverts():
    for compliance, expected in ((0.6, 733.43), (0.7, 523.01), (0.8, 384.60)):
        n = ps.sample_size(effect_size=0.4, compliance=compliance, power=0.8)
        assert n == pytest.approx(expected, abs=0.005)
    options = dict(compliance=0.5, assigned_share=0.3, r2_outcome=0.4, cluster_size=20, icc=0.05)
    n = ps.sample_size(effect_size=0.3, power=0.9, **options)
    assert ps.power(n=n, effect_size=0.3, **options) == pytest.approx(0.9, abs=1e-4)
    assert ps.detectable_effect(n=n, power=0.9, **options) == pytest.approx(0.3)


@pytest.mark.parametrize(
    "options", [{}, dict(assigned_share=0.25, r2_outcome=0.5), dict(cluster_size=10, icc=0.1)]
)
def test_computed_sample_size_achieves_power(options):
    cluster_size, assigned_share = (
        options.get("cluster_size", 1),
        options.get("assigned_share", 0.5),
    )
    cluster_count = int(
        np.ceil(
            ps.sample_size(effect_size=0.4, compliance=0.6, power=0.8, **options) / cluster_size
        )
    )
    r2 = options.get("r2_outcome", 0)
    icc = options.get("icc", 0)
    rng = np.random.default_rng(0)
    rejections = []
    unit = np.repeat(np.arange(cluster_count), cluster_size)
    for _ in range(300):
        z = (np.arange(cluster_count) < assigned_share * cluster_count)[unit]
        (x, e) = rng.normal(size=(2, len(unit)))
        u = rng.random(len(unit))
        w = u < 0.2 + 0.6 * z
        y = (
            r2**0.5 * x
            + icc**0.5 * rng.normal(size=cluster_count)[unit]
            + (1 - r2 - icc) ** 0.5 * e
            + 0.4 * w
        )
        roles = dict(outcome="y", treatment="w", instrument="z", covariates=["x"], cluster="unit")
        rejections.append(
            ps.tsls(pd.DataFrame(dict(y=y, w=w, z=z, x=x, unit=unit)), **roles).p_value < 0.05
        )
    assert 0.8 <= np.mean(rejections) < 0.96


def test_itt_matches_statsmodels(make_trial, roles):
    data = make_trial().assign(y=lambda d: d.y - 1.2 * d.z)
    regression = smf.ols("y ~ z + a + b", data)
    assert ps.itt(data, **roles).std_error == pytest.approx(regression.fit(cov_type="HC2").bse.z)
    expected, actual = regression.fit(cov_type="HC0"), ps.itt(data, **roles, std_errors="classical")
    assert_allclose(
        [actual.estimate, actual.std_error, actual.p_value],
        [expected.params.z, expected.bse.z, expected.pvalues.z],
    )


def test_balance_compares_within_blocks(make_trial):
    data = make_trial(3000).assign(
        block=lambda d: pd.qcut(d.p, 25, labels=False), y=lambda d: d.y.mask((d.z == 1) & (d.v > 2))
    )
    unblocked = ps.balance(data, instrument="z", covariates=["a", "v"], outcomes=["y"])
    means = data.groupby("z").a.agg(["mean", lambda a: a.var(ddof=0)]).to_numpy()
    assert_allclose(unblocked.loc["a", ["mean_0", "mean_1"]].tolist(), means[:, 0])
    assert unblocked.std_difference["a"] == pytest.approx(
        np.diff(means[:, 0])[0] / means[:, 1].mean() ** 0.5
    )
    assert unblocked.attrs["joint_p_value"] < 1e-9 and unblocked.p_value["y is missing"] < 1e-9
    blocked = ps.balance(data, instrument="z", covariates=["a", "v"], blocks="block")
    assert blocked.difference["a"] == pytest.approx(
        smf.ols("a ~ z + C(block)", data).fit().params.z
    )
    assert blocked.attrs["joint_p_value"] > 0.01
    blocked.plot().figure.canvas.draw()


def test_joint_balance_test_has_nominal_size():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(300):
        data = (
            pd.DataFrame(rng.exponential(size=(200, 6)))
            .add_prefix("x")
            .assign(z=np.arange(200) % 3 == 0)
        )
        p_values.append(
            ps.balance(data, instrument="z", covariates=list(data)[:6]).attrs["joint_p_value"]
        )
    assert 0.02 < np.mean(np.array(p_values) < 0.05) < 0.085


def test_adjusted_p_values_are_sidaks_if_independent_and_unchanged_if_identical():
    p = np.array([0.2, 0.01, 0.03])
    assert_allclose(
        compute_romano_wolf_p_values(p, np.eye(3)), [0.2, 1 - 0.99**3, 1 - 0.97**2], atol=0.004
    )
    assert_allclose(compute_romano_wolf_p_values(p, np.ones((3, 5))), p, atol=0.004)


def test_romano_wolf_controls_family_wise_error_rate():
    rng, false_rejections = np.random.default_rng(0), []
    for _ in range(300):
        y = rng.normal(size=(20, 300)) + rng.normal(size=300)
        scores = y.mean(axis=1) / stats.sem(y, axis=1)
        false_rejections.append(
            compute_romano_wolf_p_values(
                2 * stats.norm.sf(np.abs(scores)), y - y.mean(axis=1, keepdims=True)
            ).min()
            < 0.05
        )
    assert 0.02 < np.mean(false_rejections) <= 0.07
