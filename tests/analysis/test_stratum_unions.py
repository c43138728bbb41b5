"""Effects in a union of strata."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pstrat as ps

ROLES = dict(outcome="y", treatment="z", intermediate="adhered", covariates=["x"])
ADHERERS = ["always", "if_treated"]


@pytest.fixture(scope="module")
def trial():
    """The effect is 1 in always, 3 in if_treated and 0 in never."""
    rng, row_count = np.random.default_rng(0), 3000
    x, resistance, z = (
        rng.normal(size=row_count),
        rng.random(row_count),
        rng.random(row_count) < 0.5,
    )
    events = np.array([resistance < expit(x - 0.5), resistance < expit(x + 1)])
    outcomes = x + events * np.array([[2], [3]]) + rng.normal(size=(2, row_count))
    return pd.DataFrame(
        dict(
            y=np.where(z, *outcomes[::-1]),
            z=1 * z,
            adhered=1 * np.where(z, *events[::-1]),
            x=x,
            effect=np.where(events[1], 3 - 2 * events[0], np.nan),
        )
    )


@pytest.fixture(scope="module")
def adherence_fit(trial):
    components = dict(strata_model=ps.GLM(), outcome_model=ps.GLM())
    model = ps.Model(trial, **ROLES, **components)
    return model.fit(draws=250, tune=150, chains=2, cores=1, random_seed=1, progressbar=False)


def test_union_effect_matches_potential_outcomes(trial, adherence_fit, is_near_truth):
    table = adherence_fit.effect(stratum=ADHERERS)
    assert is_near_truth(table, trial.effect.mean(), 0.1)
    assert "'if_treated or always' strata" in table.title
    assert table.equals(adherence_fit.effect(stratum=("if_treated", "always", "always")))


def test_union_of_all_strata_is_the_intention_to_treat(adherence_fit):
    effect = adherence_fit.effect(stratum=list(adherence_fit.model.strata)).iloc[0]
    itt = adherence_fit.summary().loc["intention to treat"]
    assert effect["estimate"] == pytest.approx(itt["estimate"], abs=0.05 * itt["std_error"])
    assert effect["std_error"] == pytest.approx(itt["std_error"], rel=0.05)


def test_other_outputs_accept_a_union(trial, adherence_fit):
    expected = trial.effect.mean()
    transported = adherence_fit.transport(trial, among="compliers", stratum=ADHERERS)
    assert transported.estimate == pytest.approx(expected, abs=0.2)
    assert np.allclose(adherence_fit.compare(stratum=ADHERERS)["estimate"], expected, atol=0.2)
    assert 1 < adherence_fit.quantiles([0.5], stratum=ADHERERS)["estimate"].item() < 3
    assert 1 < adherence_fit.predict(trial[:5], stratum=ADHERERS)["effect"].mean() < 3


def test_list_of_one_stratum_is_that_stratum(adherence_fit):
    assert adherence_fit.effect(stratum=["never"]).equals(adherence_fit.effect(stratum="never"))


@pytest.mark.parametrize("stratum", [[], ["always", "complier"], [["always"]], 1])
def test_invalid_union_is_rejected(adherence_fit, stratum):
    with pytest.raises(ValueError, match="stratum must be one of"):
        adherence_fit.effect(stratum=stratum)


@pytest.mark.parametrize("method", ["bounds", "sensitivity"])
def test_single_stratum_outputs_refuse_a_union(adherence_fit, method):
    with pytest.raises(ValueError, match=f"Fit.{method} is for one stratum"):
        getattr(adherence_fit, method)(stratum=ADHERERS)


def test_union_needs_an_outcome_in_both_arms(trial):
    model = ps.Model(trial.assign(y=trial.y.where(trial.adhered == 1)), **ROLES)
    with pytest.raises(ValueError, match="'if_treated' has no effect"):
        model.specification.design.get_contrast(ADHERERS)


def test_union_of_different_uptakes_contrasts_the_instrument(trial):
    model = ps.Model(trial, outcome="y", treatment="adhered", instrument="z")
    design = model.specification.design
    contrast = design.get_contrast(["complier", "always_taker"])
    assert design.get_cause_label(contrast) == "the instrument"
    assert {comparison[1:] for comparison in contrast.comparisons} == {(1, 0)}
