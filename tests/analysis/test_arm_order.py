"""The design of several arms follows from the data, and not from the arms' labels."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pstrat as ps
from pstrat.data.uptake import UptakeRates
from pstrat.data.validation import prepare_study

ROLES = dict(outcome="y", treatment="w", instrument="z")
ARMS = ["usual", "leaflet", "visit"]
LEVELS = ["none", "small", "large"]


def simulate_offers(acceptance_rates, labels=ARMS, row_count=1800):
    """Arm k offers treatment k, whose effect is k. Those who decline take treatment 0."""
    rng = np.random.default_rng(0)
    arm, resistance = rng.integers(len(labels), size=row_count), rng.random(row_count)
    treatment = np.where(resistance < np.array(acceptance_rates)[arm], arm, 0)
    y = treatment - 2 * resistance + rng.normal(size=row_count)
    return pd.DataFrame(dict(y=y, w=np.array(labels)[treatment], z=np.array(labels)[arm]))


def simulate_blocked_rewards(row_count=4000):
    """Uptake rises by 0.2 a level in each block, but `large` is common where uptake is low."""
    rng = np.random.default_rng(0)
    block = rng.integers(2, size=row_count)
    level = np.digitize(rng.random(row_count), [0.2]) * (
        1 + (rng.random(row_count) < np.where(block, 0.9, 0.1))
    )
    w = rng.random(row_count) < np.where(block, 0.05, 0.55) + 0.2 * level
    y = w + rng.normal(size=row_count)
    return pd.DataFrame(dict(y=y, w=w, z=np.array(LEVELS)[level], block=block))


def build_specification(data, **options):
    return ps.Model(data, **ROLES, **options).specification


def get_effect_names(specification):
    return [effect.name for effect in specification.design.contrasts]


def assert_same_design(actual, expected):
    """The sampler reads only codes, so equal codes and strata give equal draws."""
    assert_array_equal(actual.study.arm, expected.study.arm)
    assert_array_equal(actual.study.uptake, expected.study.uptake)
    assert actual.design.strata.uptake == expected.design.strata.uptake
    assert [effect.comparisons for effect in actual.design.contrasts] == [
        effect.comparisons for effect in expected.design.contrasts
    ]


@pytest.mark.parametrize("acceptance_rates", [(0, 1, 0.5), (0, 0.8, 0.5)])
def test_offers_do_not_depend_on_labels_or_codes(acceptance_rates):
    data = simulate_offers(acceptance_rates)
    expected = build_specification(data)
    assert get_effect_names(expected) == ["leaflet against usual", "visit against usual"]
    for order in permutations(range(3)):
        codes = data.z.map(dict(zip(ARMS, order, strict=True)))
        renamed = data.replace({arm: "abc"[k] for arm, k in zip(ARMS, order, strict=True)})
        as_stata = renamed.astype(dict.fromkeys("wz", pd.CategoricalDtype(list("abc"), True)))
        for variant in (renamed, as_stata, data.assign(z=codes), data.assign(z=10 * codes)):
            assert_same_design(build_specification(variant), expected)


def test_full_compliance_requires_a_declared_control_arm():
    data = simulate_offers((0, 1, 1))
    with pytest.raises(ValueError, match=r"which arm of 'z' is the control.*levels=\{'z'"):
        build_specification(data)
    specification = build_specification(data, levels={"z": ["usual", "visit", "leaflet"]})
    assert get_effect_names(specification) == ["visit against usual", "leaflet against usual"]


def test_control_arm_inconsistent_with_data_is_rejected():
    with pytest.raises(ValueError, match=r"control arm 'leaflet'.*'visit' raises"):
        build_specification(
            simulate_offers((0, 1, 0.5)), levels={"z": ["leaflet", "usual", "visit"]}
        )


@pytest.mark.parametrize("columns", ["z", "w", "wz"])
def test_text_arms_and_treatments_can_be_listed(columns):
    data = simulate_offers((0, 0.8, 0.5))
    listed = build_specification(data, levels=dict.fromkeys(columns, ARMS))
    assert_same_design(listed, build_specification(data))


def test_variant_preserves_the_codes():
    model = ps.Model(simulate_offers((0, 0.5, 0.8)), **ROLES)
    assert_same_design(model.variant(outcome_model=ps.GLM()).specification, model.specification)


@pytest.mark.parametrize("arm_count", [7, 12])
def test_many_offer_arms_have_an_identified_effect_each(arm_count):
    labels = [f"option {k}" for k in range(arm_count)]
    data = simulate_offers(np.linspace(0.3, 0.8, arm_count), labels, 6000)
    design = build_specification(data).design
    assert {e.name for e in design.contrasts} == {f"{t} against option 0" for t in labels[1:]}
    assert all(design.is_identified(effect) for effect in design.contrasts)
    assert design.unidentified_shares == list(design.strata.names)


def test_five_offer_arms_with_crossover_have_identified_effects():
    labels = [f"option {k}" for k in range(5)]
    data = simulate_offers(np.linspace(0.3, 0.8, 5), labels, 6000)
    crossover = np.random.default_rng(1).choice(labels, len(data), p=[0.8, *[0.05] * 4])
    data["w"] = data.w.where(data.w != labels[0], crossover)
    design = build_specification(data).design
    overall_effects = [effect for effect in design.contrasts if "next best" in effect.name]
    assert len(overall_effects) == 4
    assert all(design.is_identified(effect) for effect in overall_effects)


@pytest.mark.parametrize("adjustment", [dict(blocks="block"), dict(covariates=["block"])])
def test_levels_are_ordered_and_checked_within_blocks(adjustment):
    data = simulate_blocked_rewards()
    assert data.groupby("z").w.mean().idxmax() == "small"
    expected = build_specification(data, **adjustment)
    assert expected.study.get_labels("instrument") == tuple(LEVELS)
    assert_same_design(build_specification(data, **adjustment, levels={"z": LEVELS}), expected)
    for order in permutations(range(3)):
        renumbered = data.assign(z=data.z.map(dict(zip(LEVELS, order, strict=True))))
        assert_same_design(build_specification(renumbered, **adjustment), expected)
    with pytest.raises(ValueError, match=r"Uptake falls.*from large to small"):
        build_specification(data, **adjustment, levels={"z": ["none", "large", "small"]})


def test_numeric_levels_preserve_their_order():
    data = simulate_blocked_rewards()
    amounts = data.assign(z=data.z.map({"none": 0, "small": 20, "large": 5}))
    with pytest.raises(ValueError, match=r"Uptake falls.*\['0', '20', '5'\]"):
        build_specification(amounts, blocks="block")


def test_uptake_rates_match_least_squares():
    data = simulate_blocked_rewards()
    study = prepare_study(data, **ROLES, blocks="block", levels={"z": LEVELS})
    regressors = np.column_stack([np.eye(3)[study.arm], data.block])
    solver = np.linalg.pinv(regressors)
    coefficients = solver @ data.w
    uptake = UptakeRates.from_study(study)
    assert_allclose(np.diff(uptake.rates[:, 1]), np.diff(coefficients[:3]))
