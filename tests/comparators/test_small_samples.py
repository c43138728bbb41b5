"""Default inference with few clusters, pairs, rare outcomes and informative weights."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multivariate import test_mvmean_2indep as run_hotelling_test

import pstrat as ps
from pstrat.analysis.summary_index import build_summary_index
from pstrat.comparators.learners import Parametric
from pstrat.data.validation import prepare_study

ROLES = {"outcome": "y", "treatment": "w", "instrument": "z"}


@pytest.fixture
def villages():
    """Ten villages in five pairs, with full compliance."""
    rng, village = np.random.default_rng(0), np.repeat(np.arange(10), 6)
    values = rng.normal(size=(10, 3))[village] + rng.normal(size=(60, 3))
    design = {"village": village, "pair": village // 2, "z": village % 2, "w": village % 2}
    return pd.DataFrame(values, columns=["y", "a", "b"]).assign(**design)


def build_event_table(treated_events, control_events, treated_count=80, control_count=320):
    z = np.repeat([1, 0], [treated_count, control_count])
    y = np.r_[np.arange(treated_count) < treated_events, np.arange(control_count) < control_events]
    return pd.DataFrame({"y": y, "w": z, "z": z})


@pytest.mark.parametrize("name", ["wald", "itt", "tsls", "kappa", "dml"])
def test_equal_clusters_reproduce_the_t_test_of_cluster_means(villages, name):
    means = villages.groupby("village").y.mean()
    expected = stats.ttest_ind(means[1::2], means[::2])
    result = getattr(ps, name)(villages, **ROLES, cluster="village")
    assert result.p_value == pytest.approx(expected.pvalue)
    assert result.interval() == pytest.approx(expected.confidence_interval())
    assert "CR2 standard error, t test with 8 df" in repr(result)


@pytest.mark.parametrize("name", ["wald", "itt", "tsls", "kappa"])
def test_paired_clusters_reproduce_the_paired_t_test(villages, name):
    means = villages.groupby("village").y.mean()
    expected = stats.ttest_rel(means[1::2], means[::2])
    result = getattr(ps, name)(villages, **ROLES, cluster="village", blocks="pair")
    assert result.interval() == pytest.approx(expected.confidence_interval())


def test_balance_reproduces_the_paired_t_test(villages):
    means = villages.groupby("village").a.mean()
    table = ps.balance(villages, instrument="z", covariates=["a"], cluster="village", blocks="pair")
    assert table.p_value["a"] == pytest.approx(stats.ttest_rel(means[1::2], means[::2]).pvalue)
    assert "Inference: CR2 standard error, t test with 4 df." in table.notes


def test_joint_balance_test_reproduces_hotellings_test(villages):
    means = villages.groupby("village")[["y", "a", "b"]].mean()
    table = ps.balance(villages, instrument="z", covariates=list(means), cluster="village")
    expected = run_hotelling_test(means[1::2], means[::2])
    assert table.attrs["joint_p_value"] == pytest.approx(expected.pvalue)


def test_joint_balance_test_with_more_covariates_than_clusters_is_bonferronis(villages):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(60, 12))).add_prefix("x")
    data = villages.join(noise.assign(x0=noise.x0 + 2 * villages.z))
    table = ps.balance(data, instrument="z", covariates=list(noise), cluster="village")
    assert table.attrs["joint_p_value"] == pytest.approx(12 * table.p_value.min())


def test_covariate_that_is_constant_within_blocks_is_balanced(villages):
    data = villages.assign(c=villages.pair / 7)
    table = ps.balance(data, instrument="z", covariates=["c", "a"], blocks="pair")
    assert (table.p_value["c"], table.attrs["joint_df"]) == (1, 1)


@pytest.mark.parametrize("name", ["wald", "itt", "tsls", "kappa", "dml"])
def test_arm_without_events_is_not_significant_unless_fishers_test_is(name):
    data, estimator = build_event_table(0, 8), getattr(ps, name)
    assert stats.fisher_exact([[0, 80], [8, 312]]).pvalue > 0.05
    result = estimator(data, **ROLES)
    assert result.p_value > 0.05 and result.interval()[1] > 0
    assert "score test" in repr(result)
    assert estimator(data, **ROLES, std_errors="classical").p_value < 0.01
    assert estimator(build_event_table(0, 25), **ROLES).p_value < 0.01


def test_exact_size_with_rare_events_is_below_the_level():
    size = 0.0
    for treated_events in range(8):
        for control_events in range(not treated_events, 19):
            data = build_event_table(treated_events, control_events)
            probabilities = stats.binom.pmf([treated_events, control_events], [80, 320], 0.025)
            size += probabilities.prod() * (ps.itt(data, **ROLES).p_value < 0.05)
    assert 0.01 < size < 0.05


def test_counts_equal_repeated_rows():
    data = build_event_table(1, 9)
    counted = ps.wald(data.value_counts().reset_index(), **ROLES, counts="count")
    assert counted.interval() == pytest.approx(ps.wald(data, **ROLES).interval())


@pytest.mark.parametrize("name", ["wald", "kappa", "dml"])
@pytest.mark.parametrize("block_size", [2, 4])
def test_small_blocks_keep_informative_weights(name, block_size):
    """Half of the rows have an effect of 4 and a weight of 9, so the population's is 3.6."""
    rng, rows = np.random.default_rng(0), np.arange(4000)
    is_undersampled, z, block = rng.random(4000) < 0.5, rows % 2, rows // block_size
    y = 4 * is_undersampled * z + rng.normal(size=2000)[block] + rng.normal(size=4000)
    data = pd.DataFrame({"y": y, "w": z, "z": z, "block": block, "v": 1 + 8 * is_undersampled})
    roles = ("outcome", "treatment", "propensity") if name == "dml" else ()
    learners = {f"{role}_learner": Parametric() for role in roles}
    result = getattr(ps, name)(data, **ROLES, blocks="block", weights="v", **learners)
    assert abs(result.estimate - 3.6) < 3 * result.std_error < 0.25


def test_summary_index_imputes_arm_means_and_keeps_their_variance():
    rng, z = np.random.default_rng(0), np.arange(400) % 2
    first, second = rng.normal(size=400), rng.normal(z)
    second[rng.random(400) < 0.7] = np.nan
    first[0] = second[0] = np.nan
    study = prepare_study(pd.DataFrame({"z": z}), outcome=None, treatment=None, instrument="z")
    index = build_summary_index({"a": first, "b": second}, study, np.zeros(400, int))
    assert np.isnan(index.imputed[0]) and np.isnan(index.linearized[0])
    components = pd.DataFrame({"a": first, "b": second}).groupby(z)
    for values in index:
        means = pd.Series(values).groupby(z).mean()
        assert means.to_numpy() == pytest.approx(components.mean().mean(axis=1))
    std_errors = pd.Series(index.linearized).groupby(z).sem().to_numpy()
    assert std_errors == pytest.approx(np.linalg.norm(components.sem(), axis=1) / 2, rel=0.1)
