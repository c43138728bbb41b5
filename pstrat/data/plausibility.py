"""Statistical checks that the columns' joint values are consistent with their roles."""

import numpy as np
import pandas as pd

from pstrat.data.groupings import GroupingFactor, is_constant_within, is_high_cardinality
from pstrat.data.linear import Projection
from pstrat.data.regressor import Regressor
from pstrat.data.study import Study

#: In standard errors. It is large so that sampling error almost never rejects valid data.
_Z_THRESHOLD = 5.0


def check_instrument_direction(study: Study) -> None:
    """Raise ValueError if a binary instrument significantly lowers uptake."""
    try:
        first_stage = Regressor.from_column(study.arm, study.projection).estimate_slope(
            study.treatment
        )
    except ValueError:  # The first stage is not estimable, which each estimator reports itself.
        return
    std_error = max(
        first_stage.compute_std_error(None), first_stage.compute_std_error(study.cluster)
    )
    if study.n_obs - study.projection.rank >= 6 and first_stage.value < -3 * std_error - 1e-9:
        name = study.roles["instrument"]
        raise ValueError(
            f"The instrument {name!r} lowers uptake of {study.roles['treatment']!r} by "
            f"{-first_stage.value:.3f} (standard error {std_error:.3f}), allowing for any "
            "covariates. It must be 1 where treatment is encouraged: name that value, as in "
            f"levels={{{name!r}: 0}}, or check the coding of the treatment."
        )


def check_assignment_probability(study: Study) -> None:
    """Raise ValueError if the observed assignments contradict `assignment_probability`."""
    probability, weights = study.assignment_probability, study.weights
    if probability is None:
        return
    if study.n_arms > 2:
        raise ValueError(
            f"assignment_probability={study.roles['assignment_probability']!r} requires two arms, "
            f"but {study.roles[study.arm_role]!r} has {study.n_arms}. Omit it to have the "
            "propensity scores estimated."
        )
    quartiles = np.searchsorted(np.quantile(probability, [0.25, 0.5, 0.75]), probability)
    for rows in [quartiles >= 0, *(quartiles == quartile for quartile in np.unique(quartiles))]:
        residuals = (weights * (study.arm - probability))[rows]
        variance = (weights**2 * probability * (1 - probability))[rows].sum()
        if study.cluster is not None:
            variance = max(variance, (np.bincount(study.cluster[rows], residuals) ** 2).sum())
        mean_residual = residuals.sum() / weights[rows].sum()
        if abs(residuals.sum()) > _Z_THRESHOLD * np.sqrt(variance) and abs(mean_residual) > 0.03:
            mean_probability = np.average(probability[rows], weights=weights[rows])
            raise ValueError(
                "The data contradict "
                f"assignment_probability={study.roles['assignment_probability']!r}: in "
                f"{rows.sum():,} rows it averages {mean_probability:.2f}, but "
                f"{study.roles[study.arm_role]!r} is 1 in {mean_probability + mean_residual:.0%} "
                "of them. It must be each row's probability of a 1, not of a 0 or of its observed "
                "arm. Correct it, or leave it out to have it estimated."
            )


def check_integer_covariates(study: Study) -> list[str]:
    """Check for integer covariates that predict the assignment as categories, not quantities.

    Raises ValueError for a high-cardinality one, and returns a note for each other.
    """
    notes = []
    for name in study.encoder.names:
        column = study.table.get(name)
        if column is None or column.dtype.kind not in "if" or (column[:200] % 1).any():
            continue
        codes, values = pd.factorize(column.fillna(column.median()), sort=True)
        if (values % 1).any() or not 4 <= len(values) <= 0.75 * study.n_obs:
            continue
        grouping = GroupingFactor(name, ("",) * len(values), codes)
        has_many_levels = is_high_cardinality(len(grouping), study.n_obs)
        if _is_explained_by_design(study, grouping) or not (
            _has_irregular_arm_shares(study, grouping)
            or (has_many_levels and _is_outcome_predicted_by_shares(study, grouping))
        ):
            continue
        message = (
            f"The covariate {name!r} holds whole numbers, but is associated with "
            f"{study.roles[study.arm_role]!r} as a category would, not as a quantity, so it is "
            f"ambiguous. If its values are labels, use data[{name!r}].astype('category'), or "
            f"blocks={name!r} if assignment was random within them."
        )
        if has_many_levels:
            raise ValueError(f"{message} If it is a quantity, write I({name}) in a formula.")
        notes.append(f"{message} It is read as a quantity.")
    return notes


def _is_explained_by_design(study: Study, grouping: GroupingFactor) -> bool:
    """Whether the levels are constant within clusters or blocks, or the propensity is known."""
    units = [factor.codes for factor in study.groupings]
    if study.cluster is not None and study.assigned_by_cluster:
        units.append(study.cluster)
    has_known_probability = study.assignment_probability is not None
    return has_known_probability or any(
        is_constant_within(grouping.codes, codes) for codes in units
    )


def _has_irregular_arm_shares(study: Study, grouping: GroupingFactor) -> bool:
    """Whether the assigned share oscillates between adjacent values, beyond sampling error."""
    level_sizes, arm = grouping.sum_by_level(np.ones(study.n_obs)), study.arm > 0
    share = grouping.sum_by_level(arm) / level_sizes
    variance = arm.mean() * (1 - arm.mean()) / level_sizes
    # A trend or a step puts each share between its neighbours'. Labels in no order do not.
    neighbour_min = np.minimum(share[:-2], share[2:])
    neighbour_max = np.maximum(share[:-2], share[2:])
    deviations = np.maximum(neighbour_min - share[1:-1], share[1:-1] - neighbour_max).clip(0)
    scores = deviations**2 / (variance[1:-1] + np.maximum(variance[:-2], variance[2:]))
    # The null mean of a score is under 0.4. The largest is omitted to allow a unimodal trend.
    score_count = len(scores) - 1
    return bool(
        np.sort(scores)[:-1].sum() > 0.5 * score_count + _Z_THRESHOLD * (np.sqrt(score_count) + 2)
    )


def _is_outcome_predicted_by_shares(study: Study, grouping: GroupingFactor) -> bool:
    """Whether a level's assigned share predicts the outcome, given a smooth trend."""
    is_observed = ~np.isnan(study.outcome)
    if is_observed.sum() < 50 or study.roles["outcome"] is None:
        return False
    arm = (study.arm > 0) * 1.0
    share = grouping.average_by_level(arm, np.ones(study.n_obs))[grouping.codes]
    bins = GroupingFactor("", ("",) * 10, grouping.codes * 10 // len(grouping)).select_rows(
        is_observed
    )
    controls = np.column_stack([arm, grouping.codes])[is_observed].astype(np.float64)
    projection = Projection.from_covariates(controls, [bins], study.weights[is_observed])
    try:
        slope = Regressor.from_column(share[is_observed], projection).estimate_slope(
            study.outcome[is_observed]
        )
    except ValueError:
        return False
    std_error = max(
        slope.compute_std_error(None), slope.compute_std_error(grouping.codes[is_observed])
    )
    # With large levels the share is the propensity itself, which may depend on a quantity.
    has_small_levels = study.n_obs < 30 * len(grouping) and _has_low_autocorrelation(
        grouping.average_by_level(arm, np.ones(len(arm)))
    )
    return has_small_levels and abs(slope.value) > _Z_THRESHOLD * std_error


def _has_low_autocorrelation(shares: np.ndarray) -> bool:
    """Whether the von Neumann ratio of the shares is near 2, its value for independent ones."""
    return bool(np.mean(np.diff(shares) ** 2) > 1.6 * shares.var())


def describe_repeated_outliers(study: Study, verified_names: list[str]) -> list[str]:
    """Return a note for each repeated extreme value that may be a code for missing data."""
    notes = []
    roles = study.roles
    for name in (roles["outcome"], roles["treatment"], *study.encoder.sources):
        column = study.table.get(name) if isinstance(name, str) else None
        if column is None or column.dtype.kind not in "if" or name in verified_names:
            continue
        values = column.dropna().to_numpy(np.float64)
        for extreme in (values.min(), values.max()) if len(values) else ():
            other_values = values[values != extreme]
            count = len(values) - len(other_values)
            if count < 2 or count > len(values) / 2 or not np.ptp(other_values):
                continue
            relative_distance = np.abs(other_values - extreme).min() / np.ptp(other_values)
            if extreme and relative_distance > 10:
                notes.append(
                    f"{name!r} is {extreme:,.10g} in {count:,} rows, far beyond its other values. "
                    "It is read as a number: if it is a code for missing, replace it with NaN."
                )
    return notes
