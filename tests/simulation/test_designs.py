import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from pstrat.comparators.linear import estimate_linear_first_stage
from pstrat.data.validation import prepare_study
from pstrat.simulation import DEATHS, DESIGNS, HELD_OUT, TUNING, simulate


@pytest.mark.parametrize(("name", "expected_late"), [("B", 0.1248), ("C", -0.1623), ("D", -0.1623)])
def test_vignette_late_matches_reference_value(name, expected_late):
    assert simulate(name).late == pytest.approx(expected_late, abs=1e-4)


def test_design_a_late_matches_closed_form():
    # Compliers have 0 < v < 4, and P(e1 > 0 | v > 0) = 1/2 + arcsin(0.5) / pi.
    assert simulate("A").late == pytest.approx(np.arcsin(0.5) / np.pi, abs=1e-4)


@pytest.mark.parametrize("name", DEATHS)
def test_survivor_effect_matches_simulated_data(name):
    sample = simulate(name, 200_000, random_seed=0)
    is_always_survivor = sample.truth.stratum == "always"
    data, propensity_score = (
        sample.data[is_always_survivor],
        sample.truth.propensity[is_always_survivor],
    )
    assert data.survived.all() and sample.data.y.isna().equals(sample.data.survived == 0)
    effect = (
        (data.z - propensity_score)
        / (propensity_score * (1 - propensity_score))
        * (data.y - data.y.mean())
    )
    assert abs(effect.mean() - sample.late) < 4 * effect.sem() < abs(sample.late)


@pytest.mark.parametrize("name", [name for name in DESIGNS if name not in DEATHS])
def test_late_and_potential_outcomes_match_simulated_data(name):
    sample = simulate(name, 60_000, random_seed=0)
    data, truth = sample.data, sample.truth
    is_complier = truth.stratum == "complier"
    assert (data.w == np.where(is_complier, data.z, truth.stratum == "always_taker")).all()
    assert (data.y == np.where(data.w, truth.y1, truth.y0)).all()
    effect = (truth.y1 - truth.y0)[is_complier]
    assert abs(effect.mean() - sample.late) <= 4 * effect.sem()
    # Given its propensity score, the instrument identifies the LATE.
    ipw_weight = (data.z - truth.propensity) / (truth.propensity * (1 - truth.propensity))
    moment = ipw_weight * (data.y - data.y.mean() - sample.late * data.w)
    assert abs(moment.mean()) < 4 * moment.sem()


@pytest.mark.parametrize("name", TUNING + HELD_OUT)
def test_realistic_design_passes_validation_with_strong_instrument(name):
    sample = simulate(name, random_seed=0)
    study = prepare_study(sample.data, **sample.roles)
    assert 200 <= study.n_obs <= 5000 and 10 <= len(study.covariate_names) <= 50
    assert estimate_linear_first_stage(study).f_statistic > 15


@pytest.mark.parametrize("design_names", [TUNING, HELD_OUT])
def test_design_set_covers_outcome_and_assignment_types(design_names):
    samples = [simulate(name, 5000, random_seed=0) for name in design_names]
    binary_outcomes = [sample.data.y for sample in samples if sample.data.y.nunique() == 2]
    numeric_outcomes = [sample.data.y for sample in samples if sample.data.y.nunique() > 2]
    assert {y.mean() < 0.1 for y in binary_outcomes} == {True, False}
    assert any((y == 0).mean() > 0.3 for y in numeric_outcomes) and any(
        y.skew() > 3 for y in numeric_outcomes
    )
    assert {sample.truth.propensity.nunique() == 1 for sample in samples} == {True, False}
    assert any(sample.late == 0 for sample in samples)


def test_hard_design_matches_documented_statistics():
    sample = simulate("hard", random_seed=0)
    x = sample.data[sample.roles["covariates"]]
    assert x.shape == (6808, 48) and (x.nunique() == 2).sum() == 44
    assert np.linalg.matrix_rank(x - x.mean()) < 48
    data = simulate("hard", 50_000, random_seed=0).data
    shares = [data.z.mean(), *data.groupby("z").w.mean(), data.y.mean()]
    assert shares == pytest.approx([0.56, 0.18, 0.23, 0.67], abs=0.01)
    x = data[list(x)]
    scores = {name: LogisticRegression().fit(x, data[name]).decision_function(x) for name in "zwy"}
    aucs = [roc_auc_score(data[name], score) for name, score in scores.items()]
    assert aucs == pytest.approx([0.80, 0.62, 0.78], abs=0.01)


def test_overlap_bounds_propensity_score():
    propensity_score = simulate("C", 5000, overlap=0.1, random_seed=0).truth.propensity
    assert (propensity_score.min(), propensity_score.max()) == pytest.approx((0.1, 0.9), abs=0.002)
    for design, overlap, message in [("C", 0.7, "at most"), ("therapy", 0.1, "no overlap")]:
        with pytest.raises(ValueError, match=message):
            simulate(design, overlap=overlap)


def test_random_seed_determines_data():
    first, same_seed, other_seed = (simulate("credit", random_seed=seed).data for seed in (1, 1, 2))
    pd.testing.assert_frame_equal(first, same_seed)
    assert not first.equals(other_seed)
