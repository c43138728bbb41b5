"""Codes for several arms and treatments that depend on the data and not on their labels."""

from collections.abc import Collection
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from pstrat.data.columns import convert_to_labels, parse_numbers
from pstrat.data.roles import has_full_compliance
from pstrat.data.study import Study, compute_joint_codes
from pstrat.data.uptake import UptakeRates

MAX_ARMS = 12
MAX_TREATMENTS = 40
#: In standard errors: a difference that determines the control arm.
_SIGNIFICANT_Z = 3.0
#: In standard errors: a difference that refutes a design, allowing for the many that are tested.
_REFUTING_Z = 3.5


def order_arms(study: Study, listed_columns: Collection[str]) -> Study:
    """Recode a study with several arms or treatments, and check the design that they imply.

    Levels of one encouragement are coded from the least encouraging. With several treatments,
    the control arm and its commonest treatment get code 0, and the other arms follow in
    descending order of their compliers' share. Any other study is returned unchanged.

    Parameters
    ----------
    study : Study
    listed_columns : collection of str
        The columns in the user's `levels`. A listed instrument keeps its order.

    Raises
    ------
    ValueError
        If the data contradict a declared order, or do not determine the control arm.
    """
    if study.instrument is None or not isinstance(study.roles["treatment"], str):
        return study
    if has_full_compliance(study.roles):  # Uptake cannot identify the control arm.
        return study
    if study.has_joint_uptake:  # Its design takes only binary columns.
        return study
    if study.has_dose and _has_treatment_labels(study, listed_columns):
        study = _recode_role(study, "treatment", np.arange(len(study.get_labels("treatment"))))
    if study.has_dose or (study.n_arms == 2 and study.uptake.max() == 1):
        return study
    check_design_size(study)
    uptake = UptakeRates.from_study(study)
    is_listed = any(study.roles["instrument"] == name for name in listed_columns)
    if uptake.rates.shape[1] == 2:
        return _order_encouragements(study, uptake, is_listed)
    return _order_offers(study, uptake, is_listed)


def check_design_size(study: Study) -> None:
    """Raise ValueError if the study has more arms or treatments than `Model` supports."""
    if study.n_arms > MAX_ARMS:
        raise ValueError(
            f"The instrument {study.roles['instrument']!r} has {study.n_arms:,} values, and Model "
            f"takes at most {MAX_ARMS} arms. Group its values, or use ps.tsls."
        )
    if (treatment_count := study.uptake.max() + 1) > MAX_TREATMENTS:
        raise ValueError(
            f"The treatment {study.roles['treatment']!r} has {treatment_count:,} labels, and Model "
            f"takes at most {MAX_TREATMENTS}. Group them, or convert a dose to numbers."
        )


def _has_treatment_labels(study: Study, listed_columns: Collection[str]) -> bool:
    """Whether ordered words name separate treatments: a dose needs a binary instrument."""
    name = study.roles["treatment"]
    if not 2 < study.n_arms <= MAX_ARMS or study.table[name].dtype != "category":
        return False
    labels = study.get_labels("treatment")
    shared_labels = set(labels) & set(study.get_labels("instrument"))
    is_text = np.isnan(parse_numbers(labels)).all()
    return bool(is_text and (name in listed_columns or len(shared_labels) > 1))


def _order_encouragements(study: Study, uptake: UptakeRates, is_listed: bool) -> Study:
    """Order the arms of one binary treatment by uptake, or check their declared order."""
    name, rates = study.roles["instrument"], uptake.rates[:, 1]
    if not isinstance(name, str):
        return study
    if not (is_listed or _has_intrinsic_order(study.table[name])):
        return _recode_role(study, "instrument", _sort_codes(rates, study.arm))
    labels = study.get_labels("instrument")
    threshold = _SIGNIFICANT_Z if study.n_arms == 3 else _REFUTING_Z
    for lower_arm, higher_arm in combinations(range(study.n_arms), 2):
        if uptake.compute_z_scores(lower_arm)[higher_arm, 1] < -threshold:
            sorted_labels = [labels[arm] for arm in _sort_codes(rates, study.arm)]
            raise ValueError(
                f"Uptake falls from {rates[lower_arm]:.0%} to {rates[higher_arm]:.0%} as {name!r} "
                f"goes from {labels[lower_arm]} to {labels[higher_arm]}, given any blocks and "
                "covariates. List its levels from the least encouraging to the most: "
                f"levels={{{name!r}: {sorted_labels}}}."
            )
    return study


def _has_intrinsic_order(column: pd.Series) -> bool:
    """Whether it is an ordered Categorical or an amount. Consecutive integers are only codes."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return bool(column.dtype.ordered)
    return bool((np.diff(np.unique(column)) != 1).any())


def _order_offers(study: Study, uptake: UptakeRates, is_listed: bool) -> Study:
    """Order the arms and treatments of a study in which each arm offers one treatment."""
    name = study.roles["instrument"]
    is_declared = is_listed or study.n_arms == 2 or not isinstance(name, str)
    control_arm = 0 if is_declared else _infer_control_arm(study, uptake)
    _check_offers(study, uptake, control_arm)
    gains = uptake.rates - uptake.rates[control_arm]
    arm_order = np.arange(study.n_arms)
    if not is_declared:
        sort_keys = np.where(arm_order == control_arm, -np.inf, -gains.max(axis=1))
        arm_order = _sort_codes(sort_keys, study.arm)
        study = _recode_role(study, "instrument", arm_order)
    by_frequency = _sort_codes(-np.bincount(study.uptake, study.weights), study.uptake)
    control_rates = uptake.rates[control_arm, by_frequency].round(9)
    offers = gains[arm_order[1:]].argmax(axis=1)
    treatment_order = dict.fromkeys([by_frequency[control_rates.argmax()], *offers, *by_frequency])
    return _recode_role(study, "treatment", np.array(list(treatment_order)))


def _find_raised_treatments(uptake: UptakeRates, control_arm: int) -> np.ndarray:
    """Where an arm's rate clearly exceeds `control_arm`'s: shape (n_arms, n_treatments)."""
    return uptake.compute_z_scores(control_arm) > _REFUTING_Z


def _infer_control_arm(study: Study, uptake: UptakeRates) -> int:
    """The arm against which each other arm raises one treatment only.

    If several qualify, it is the one that clearly takes most of the fallback treatment.
    """
    candidates = [
        arm
        for arm in range(study.n_arms)
        if _find_raised_treatments(uptake, arm).sum(axis=1).max() <= 1
    ]
    if len(candidates) == 1:
        return candidates[0]
    control_arm, fallback_rates = uptake.estimate_control_arm(), uptake.compute_fallback_rates()
    runner_up, fallback = np.argsort(fallback_rates)[-2:]
    margin = fallback_rates[fallback] - fallback_rates[runner_up]
    z_scores = np.delete(uptake.compute_z_scores(control_arm)[:, fallback], control_arm)
    is_determined = (
        control_arm in candidates
        and margin > _SIGNIFICANT_Z * uptake.std_errors[control_arm, :, fallback].max()
        and z_scores.max() < -_SIGNIFICANT_Z
    )
    if is_determined or not candidates:  # With no candidate, `_check_offers` gives the cause.
        return control_arm
    name, labels = study.roles["instrument"], study.get_labels("instrument")
    raise ValueError(
        f"The uptake of {study.roles['treatment']!r} does not determine which arm of {name!r} is "
        f"the control: it could be any of {[labels[arm] for arm in candidates]}. List every arm, "
        f"with the control first: levels={{{name!r}: [control, ...]}}."
    )


def _check_offers(study: Study, uptake: UptakeRates, control_arm: int) -> None:
    """Raise ValueError if an arm raises the uptake of more than one treatment."""
    name, arms = study.roles["instrument"], study.get_labels("instrument")
    for arm, is_raised in enumerate(_find_raised_treatments(uptake, control_arm)):
        if is_raised.sum() > 1:
            treatments = np.array(study.get_labels("treatment"))[is_raised].tolist()
            raise ValueError(
                f"Against the control arm {arms[control_arm]!r} of {name!r}, the arm {arms[arm]!r} "
                f"raises the uptake of each of {treatments}, but an arm is assumed to offer one "
                f"treatment. If another arm is the control, list it first in levels={{{name!r}: "
                "[...]}. For a different design, list strata=."
            )


def _sort_codes(sort_keys: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The codes by ascending key. Ties go to the commoner code, then to the earlier first row."""
    _, first_rows, row_counts = np.unique(codes, return_index=True, return_counts=True)
    return np.lexsort((first_rows, -row_counts, sort_keys.round(9)))


def _recode_role(study: Study, role: str, code_order: np.ndarray) -> Study:
    """Give new code k to old code `code_order[k]`, in the table too, so that saving keeps it."""
    name, labels = study.roles[role], study.get_labels(role)
    column = convert_to_labels(name, study.table[name])
    # An ordered treatment would be read as a dose.
    column = column.set_categories([labels[k] for k in code_order], ordered=role == "instrument")
    table = study.table.assign(**{name: column})
    levels = {key: value for key, value in study.roles["levels"].items() if key != name}
    changes: dict = {
        role: compute_joint_codes(table, [name]),
        "roles": study.roles | {"levels": levels},
    }
    return replace(study, table=table, **changes)
