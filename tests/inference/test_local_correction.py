import numpy as np
import pytest

from pstrat.inference.local_correction import (
    EffectResiduals,
    add_correction_terms,
    draw_correction_terms,
)

ROW_COUNT, DRAW_COUNT = 4000, 400


def draw_corrections(x, errors, noise, *, effects=0.0, unit_codes=None):
    """Return draws of the correction at the rows of `x`, which has shape (n_columns, n_rows)."""
    weights = np.full(ROW_COUNT, 1 / ROW_COUNT)
    data = EffectResiduals(effects + 0 * weights, weights, weights * (errors + noise), unit_codes)
    terms = draw_correction_terms(data, dict(enumerate(x)), DRAW_COUNT, np.random.default_rng(1))
    draws = np.zeros((DRAW_COUNT, ROW_COUNT))
    add_correction_terms(draws, terms, x)
    return draws


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_noise_alone_changes_little(rng):
    draws = draw_corrections(rng.random((5, ROW_COUNT)), 0, rng.normal(size=ROW_COUNT))
    assert np.sqrt(np.mean(draws.mean(axis=0) ** 2)) < 1 / np.sqrt(ROW_COUNT)


def test_missed_step_is_restored_once_by_duplicate_columns(rng):
    x = np.tile(rng.random(ROW_COUNT), (2, 1))
    errors = 0.3 + (x[0] > 0.5)
    draws = draw_corrections(x, errors, rng.normal(size=ROW_COUNT))
    assert np.mean(np.abs(draws.mean(axis=0) - errors)) < 0.1
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
    assert np.mean((lower < errors) & (errors < upper)) > 0.85


def test_group_with_little_noise_is_corrected_despite_a_noisy_one(rng):
    x = rng.random((1, ROW_COUNT))
    is_precise = x[0] < 0.5
    noise = np.where(is_precise, 1, 10) * rng.normal(size=ROW_COUNT)
    draws = draw_corrections(x, np.where(is_precise, 0.6, -0.6), noise)
    assert draws[:, is_precise].mean() == pytest.approx(0.6, abs=0.15)


def test_intervals_widen_only_along_an_effect_modifier(rng):
    x, noise = rng.random((1, ROW_COUNT)), rng.normal(size=ROW_COUNT)
    constant, varying = (draw_corrections(x, 0, noise, effects=k * x[0]).std(0) for k in (0, 1))
    assert varying.mean() > 3 * constant.mean()


def test_cluster_noise_is_not_taken_for_an_error(rng):
    clusters = np.arange(ROW_COUNT) // 100
    x, noise = rng.random((1, 40))[:, clusters], rng.normal(size=40)[clusters]
    independent, clustered = (
        np.abs(draw_corrections(x, 0, noise, unit_codes=codes).mean(axis=0)).mean()
        for codes in (None, clusters)
    )
    assert clustered < 0.1 < 0.3 < independent
