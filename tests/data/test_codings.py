"""Common codings are parsed correctly, or raise an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pstrat as ps

ROLES = dict(outcome="y", treatment="w", instrument="z")


@pytest.fixture
def stratified_trial():
    """The probability of the offer is 0.2 or 0.7."""
    rng = np.random.default_rng(0)
    probability = rng.choice([0.2, 0.7], 1000)
    z = 1 * (rng.random(1000) < probability)
    w = z * (rng.random(1000) < 0.7)
    return pd.DataFrame(
        dict(y=w + 3 * probability + rng.normal(size=1000), w=w, z=z, probability=probability)
    )


@pytest.mark.parametrize("estimator", [ps.Model, ps.wald, ps.kappa, ps.dml])
@pytest.mark.parametrize(
    "miscode",
    [lambda d: 1 - d.probability, lambda d: d.probability.where(d.z == 1, 1 - d.probability)],
    ids=["of control", "of observed arm"],
)
def test_contradicted_assignment_probability_raises(miscode, estimator, stratified_trial):
    estimator(stratified_trial, **ROLES, assignment_probability="probability")
    with pytest.raises(ValueError, match="'probability'"):
        estimator(
            stratified_trial.assign(probability=miscode),
            **ROLES,
            assignment_probability="probability",
        )


def test_contradicted_scalar_assignment_probability_raises(stratified_trial):
    with pytest.raises(ValueError, match="assignment"):
        ps.wald(stratified_trial, **ROLES, assignment_probability=0.8)


def test_a_power_in_a_formula_is_not_dropped(trial, prepare_checked):
    with pytest.raises(ValueError, match=r"I\(age ?\*\* ?2\)"):
        prepare_checked(trial, covariates="age + age**2")


def test_incomplete_pair_does_not_change_tsls(trial):
    pairs = trial.assign(pair=trial.index // 2, z=trial.index % 2, w=lambda d: d.z * (d.age > 40))
    expected = ps.tsls(pairs.iloc[2:], **ROLES, blocks="pair").estimate
    incomplete_pairs = pairs.iloc[1:]
    assert ps.tsls(incomplete_pairs, **ROLES, blocks="pair").estimate == pytest.approx(expected)
    declared = incomplete_pairs.astype({"pair": "category"})
    assert ps.tsls(declared, **ROLES, covariates=["pair"]).estimate == pytest.approx(expected)


def test_an_outcome_of_0_and_100_keeps_its_units(trial):
    passed = trial.assign(y=1 * (trial.y > 0))
    percent = passed.assign(y=100 * passed.y)
    assert ps.wald(percent, **ROLES).estimate == pytest.approx(
        100 * ps.wald(passed, **ROLES).estimate
    )
    late = ps.Model(percent, **ROLES).fit(200, 100, 1, random_seed=0, progressbar=False).late
    assert late.estimate == pytest.approx(
        ps.wald(percent, **ROLES).estimate, abs=0.5 * late.std_error
    )


def test_a_categorical_of_integers_is_a_category_or_a_number_as_its_role_needs(
    trial, prepare_checked
):
    coded = trial.assign(site=pd.Categorical(pd.factorize(trial.site, sort=True)[0]))
    assert_allclose(prepare_checked(coded).covariates, prepare_checked(trial).covariates)
    scores = trial.assign(y=trial.y.round().astype(int))
    assert_allclose(prepare_checked(scores.astype({"y": "category"})).outcome, scores.y)


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_treatment_missing_in_the_control_arm_raises(missing, trial, prepare_checked):
    with pytest.raises(ValueError, match=r"'w'.*'z'.*fillna"):
        prepare_checked(trial.assign(w=trial.w.where(trial.z == 1)), missing=missing)


def test_recoded_column_is_reported_in_notes():
    deaths = ps.datasets.ardsnet().assign(died=lambda d: 1 - d.survived)
    bounds = ps.bounds(
        deaths, outcome="y", treatment="assigned", intermediate="died", levels={"died": 0}
    )
    assert "'died' is recoded: here 1 stands for its value '0'" in repr(bounds)
