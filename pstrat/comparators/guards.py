"""Input validation, design weights and reliability notes shared by the comparators."""

from dataclasses import replace

import numpy as np

from pstrat.comparators.scores import compute_inverse_probability_weights
from pstrat.data.assignment_weights import compute_assignment_weights
from pstrat.data.frames import format_values
from pstrat.data.groupings import GroupingFactor
from pstrat.data.influence import Statistic
from pstrat.data.linear import Array
from pstrat.data.roles import has_full_compliance
from pstrat.data.study import Study

# With fewer rows or clusters than this in an arm, one of them may dominate the variance by chance.
MIN_EFFECTIVE_ARM_SIZE = 20


def compute_design_weights(study: Study) -> Array:
    """Return the sampling weights, divided by the known probability of the row's arm if given.

    Under these weights the arm is independent of X and compliers are weighted equally.
    Recentring the instrument instead would weight compliers by its conditional variance.
    """
    if study.assignment_probability is None:
        return study.weights
    return study.weights * compute_inverse_probability_weights(
        study.arm, study.assignment_probability
    )


def compute_min_effective_arm_size(study: Study) -> tuple[int, str]:
    """Return the smallest arm's Kish effective sample size, and its unit: "row" or "cluster"."""
    weights, effective_sizes = compute_design_weights(study), []
    for arm in range(study.n_arms):
        unit_weights = weights * (study.arm == arm)
        if study.cluster is not None:
            unit_weights = np.bincount(study.cluster, unit_weights)
        effective_sizes.append(round(unit_weights.sum() ** 2 / (unit_weights @ unit_weights)))
    return min(effective_sizes), "row" if study.cluster is None else "cluster"


def require_complete_outcomes(study: Study, method: str) -> None:
    if study.event is not None:
        raise ValueError(
            f"{method} does not support censoring (event=). Use ps.Model, ps.itt, ps.wald or "
            "ps.tsls."
        )
    if np.isnan(study.outcome).any():
        raise ValueError(
            f"{method} cannot model the {np.isnan(study.outcome).sum():,} missing outcomes. "
            'Pass missing="drop" to leave those rows out.'
        )


def require_one_clustering(study: Study, method: str) -> None:
    if isinstance(study.roles["cluster"], list):
        raise ValueError(
            f"{method} takes one cluster column; got cluster={study.roles['cluster']!r}. "
            "Only ps.tsls takes two."
        )


def require_two_arms(study: Study, method: str) -> None:
    """Raise ValueError unless there are two arms, each of effective sample size 2 or more."""
    require_one_clustering(study, method)
    role = study.arm_role
    if study.arm.dtype.kind == "f" or study.n_arms > 2:
        values = (
            np.unique(study.arm).tolist() if study.arm.dtype.kind == "f" else study.get_labels(role)
        )
        alternatives = " ps.Model and ps.tsls take several." if role == "instrument" else ""
        if has_full_compliance(study.roles):
            alternatives = " ps.Model takes several."
        raise ValueError(
            f"For {method} the {role} {study.roles[role]!r} must be binary, but it has "
            f"{len(values):,} values: {format_values(values)}. Compare two at a time.{alternatives}"
        )
    effective_size, unit = compute_min_effective_arm_size(study)
    if effective_size < 2:
        raise ValueError(
            f"One value of the {role} {study.roles[role]!r} has an effective sample size of "
            f"only 1 {unit}, so {method} cannot estimate a standard error. Each value needs at "
            f"least 2 {unit}s of similar weight."
        )


def require_one_treatment(study: Study, method: str) -> None:
    if has_full_compliance(study.roles) and study.n_arms > 2:
        require_two_arms(study, method)
    if not study.has_dose and (
        study.treatment.max() > 1 or isinstance(study.roles["treatment"], list)
    ):
        raise ValueError(
            f"For {method} the treatment {study.roles['treatment']!r} must be binary or a dose, "
            f"but it holds {format_values(study.get_labels('treatment'))}. If those are amounts, "
            "make them numbers or an ordered Categorical. For several treatments, use ps.Model."
        )


def validate_two_arm_study(study: Study, method: str, *, instrument: bool = True) -> None:
    """Raise ValueError unless the study suits `method`, a two-arm comparison of outcomes."""
    if instrument and study.instrument is None:
        raise ValueError(f"{method} needs an instrument. Without one, use ps.aipw.")
    if not instrument and study.instrument is not None:
        raise ValueError(f"{method} takes no instrument. With one, use ps.dml.")
    require_complete_outcomes(study, method)
    require_two_arms(study, method)
    require_one_treatment(study, method)


def drop_single_arm_levels(
    study: Study, groupings: tuple[GroupingFactor, ...] | None = None
) -> Study:
    """Drop the rows of each block or level that contains only one arm, and add a note."""
    for index in range(len(study.groupings if groupings is None else groupings)):
        grouping = (study.groupings if groupings is None else groupings)[index]
        arm_fractions = grouping.average_by_level(study.arm, np.ones(study.n_obs))
        is_single_arm = ((arm_fractions == 0) | (arm_fractions == 1))[grouping.codes]
        if study.assignment_probability is not None or not is_single_arm.any():
            continue
        if is_single_arm.all():
            raise ValueError(
                f"Each level of {grouping.name!r} lies in one arm, so it determines the "
                f"{study.arm_role}. If whole levels were assigned, pass it as cluster= only."
            )
        levels = [grouping.labels[code] for code in np.unique(grouping.codes[is_single_arm])]
        note = (
            f"Left out {is_single_arm.sum():,} row(s) where {grouping.name!r} is "
            f"{format_values(levels, 3)}: there the {study.arm_role} has only one value."
        )
        study = replace(study.select_rows(~is_single_arm), notes=(*study.notes, note))
        groupings = groupings and tuple(other.select_rows(~is_single_arm) for other in groupings)
    return study


def compute_level_propensities(study: Study) -> Array:
    """Return the weighted fraction outside arm 0 in each row's level; (n_rows, n_groupings)."""
    weights = compute_assignment_weights(study.arm, study.weights, study.groupings)
    propensities = [
        grouping.average_by_level(study.arm > 0, weights)[grouping.codes]
        for grouping in study.groupings
    ]
    return np.reshape(propensities, (len(propensities), study.n_obs)).T


def compute_arm_weights(study: Study) -> Array:
    """Return inverse probability weights, from the known or the within-block propensity score."""
    if study.blocks is None or study.assignment_probability is not None:
        return compute_design_weights(study)
    propensity = compute_level_propensities(study)[:, -1]
    return study.weights * compute_inverse_probability_weights(study.arm, propensity)


def build_interval_notes(study: Study, statistic: Statistic) -> tuple[str, ...]:
    """Return the study's notes, and any reason why a large-sample interval is unreliable."""
    notes = list(study.notes)
    has_few_units, unit = False, "row" if study.cluster is None else "cluster"
    if study.n_arms == 2:
        has_few_units = compute_min_effective_arm_size(study)[0] < MIN_EFFECTIVE_ARM_SIZE
    unit_variances = statistic.sum_influence_by_unit(study.cluster) ** 2
    if np.sqrt(unit_variances.sum()) < 1e-12 * np.nanstd(study.outcome):
        notes.append("The outcome is fitted exactly, so the standard error of zero means nothing.")
    elif not has_few_units and unit_variances.max() > unit_variances.sum() / 2:
        notes.append(
            f"One {unit} supplies {unit_variances.max() / unit_variances.sum():.0%} of the "
            "variance, so the interval is unreliable. Look for an outlier or an extreme weight."
        )
    return tuple(notes)
