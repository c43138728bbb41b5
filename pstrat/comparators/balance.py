"""Covariate balance and differential attrition between the arms of the instrument."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from pstrat.comparators.guards import compute_design_weights, require_one_clustering
from pstrat.comparators.joint_test import compute_joint_test
from pstrat.data.columns import is_missing, read_column
from pstrat.data.counts import expand_counts
from pstrat.data.frames import convert_to_frame, format_values, select_columns
from pstrat.data.influence import Statistic, subtract_median
from pstrat.data.linear import Array, Projection
from pstrat.data.regressor import Regressor
from pstrat.data.study import Study
from pstrat.data.terms import normalize_names
from pstrat.data.validation import DesignOptions, prepare_study
from pstrat.inference.robust_regression import RobustRegression, StdErrors, validate_std_errors
from pstrat.results import plots
from pstrat.results.reference import ReferenceDistribution, describe_references
from pstrat.results.table import Table

#: The conventional limit on an absolute standardised mean difference.
BALANCE_THRESHOLD = 0.1
_MAX_ARMS = 12


def balance(
    data: Any,
    *,
    instrument: str,
    covariates: Sequence[str] | str = (),
    outcomes: Sequence[str] | str = (),
    outcome: str | None = None,
    treatment: str | None = None,
    std_errors: StdErrors = "leverage",
    **design: Unpack[DesignOptions],
) -> Table:
    """Compare covariate means and attrition between the arms of the instrument.

    With blocks, differences are taken within blocks. A covariate with missing values is
    compared on its observed rows.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    instrument : str
        The assignment column, with at most 12 values.
    covariates : sequence of str or str, default ()
        The covariate columns X, or one formula.
    outcomes : sequence of str or str, default ()
        Columns whose proportion of missing values is also compared.
    outcome : str, optional
        One more such column.
    treatment : str, optional
        Ignored. It is accepted so that one dict of roles serves every estimator.
    std_errors : {"leverage", "classical"}, default "leverage"
        "leverage" is HC2 or CR2 with Satterthwaite's degrees of freedom, and a score test for a
        rare or skewed outcome. "classical" is HC0 or CR0 with the normal distribution.
    **design
        `weights`, `cluster`, `blocks`, `counts`, `assignment_probability`, `levels` and
        `missing`, as in `ps.Model`.

    Returns
    -------
    Table
        One row per covariate column and per outcome with missing values. The columns are
        `mean_<arm>` for each arm, then `difference`, `std_difference` and `p_value` against the
        first arm; with more than two arms these three have the suffix `_<arm>`. `attrs` holds
        `joint_statistic`, `joint_df` and `joint_p_value`, the test that no covariate differs
        between the arms: Hotelling's, or with classical standard errors the chi-squared test.

    Raises
    ------
    ValueError
        If the instrument has more than 12 values, or there is nothing to compare.

    Examples
    --------
    >>> import pstrat as ps
    >>> study = ps.simulation.simulate("C", n=500, random_seed=1)
    >>> ps.balance(study.data, **study.roles).columns.tolist()
    ['mean_0', 'mean_1', 'difference', 'std_difference', 'p_value']
    """
    frame = convert_to_frame(data)
    options = dict[str, Any]({"missing": "model"} | design)
    if (counts := options.pop("counts", None)) is not None:
        frame = expand_counts(frame, counts)
    frame = frame.reset_index(drop=True)
    roles: dict[str, Any] = {"outcome": None, "treatment": None, "instrument": instrument}
    study = prepare_study(frame, **roles, covariates=covariates, **options)
    outcome_names = normalize_names("outcomes", outcomes) + normalize_names("outcome", outcome)
    missing_masks = {
        name: is_missing(read_column(name, column))[study.index]
        for name, column in select_columns(frame, outcome_names).items()
    }
    return compute_balance(study, missing_masks, std_errors)


def compute_balance(
    study: Study, missing_masks: dict[str, np.ndarray], std_errors: StdErrors = "leverage"
) -> Table:
    """Compute `balance` for a prepared study and a mask of each outcome's missing rows."""
    validate_std_errors(std_errors)
    require_one_clustering(study, "ps.balance")
    if study.n_arms > _MAX_ARMS:
        raise ValueError(
            f"The instrument {study.roles[study.arm_role]!r} has {study.n_arms:,} values; "
            f"balance compares at most {_MAX_ARMS} arms. Group the values first."
        )
    columns = _get_observed_covariates(study)
    attrition = {
        f"{name} is missing": 1.0 * is_missing_row
        for name, is_missing_row in missing_masks.items()
        if is_missing_row.any()
    }
    if not columns and not attrition:
        raise ValueError(
            "There is nothing to compare: covariates is empty and no outcome has missing values. "
            "Pass covariates=, or outcomes= with missing values."
        )
    arm_labels, weights = study.get_labels(study.arm_role), compute_design_weights(study)
    pairs = [_ArmPair(study, arm, weights, std_errors) for arm in range(1, study.n_arms)]
    rows, covariate_differences, references = {}, [], []
    for name, values in (columns | attrition).items():
        is_observed = ~np.isnan(values)
        arm_masks = [is_observed & (study.arm == arm) for arm in range(study.n_arms)]
        moments = np.array(
            [_compute_mean_and_variance(values[mask], weights[mask]) for mask in arm_masks]
        )
        row = {
            f"mean_{label}": value for label, value in zip(arm_labels, moments[:, 0], strict=True)
        }
        for pair in pairs:
            difference = pair.estimate_difference(values)
            suffix = f"_{arm_labels[pair.arm]}" if len(pairs) > 1 else ""
            pooled_sd = np.sqrt(moments[[0, pair.arm], 1].mean())
            row[f"difference{suffix}"] = difference.statistic.value
            row[f"std_difference{suffix}"] = difference.statistic.value / (pooled_sd or np.inf)
            row[f"p_value{suffix}"] = difference.p_value
            if difference.reference is not None:
                references.append(difference.reference)
                if name in columns:
                    covariate_differences.append((difference.statistic, difference.reference))
        rows[name] = row
    frame = pd.DataFrame.from_dict(rows, orient="index").rename_axis("covariate")

    arm_sizes = ", ".join(
        f"{n:,} in arm {a}" for a, n in zip(arm_labels, np.bincount(study.arm), strict=True)
    )
    notes = [
        f"Rows: {arm_sizes}. Differences are from arm {arm_labels[0]}"
        + (", within blocks" if study.blocks is not None else "")
        + "."
    ]
    if references:
        notes.append(f"Inference: {describe_references(references)}.")
    joint_test = compute_joint_test(covariate_differences, study.cluster)
    if joint_test.df:
        notes.append(f"Joint test of the covariates: {joint_test}.")
    if complete_outcomes := [
        name for name, is_missing_row in missing_masks.items() if not is_missing_row.any()
    ]:
        notes.append(f"No row lacks {format_values(complete_outcomes)}.")
    if omitted_names := [g.name for g in study.groupings if g is not study.blocks]:
        notes.append(f"Left out, for their many levels: {', '.join(omitted_names)}.")
    title = f"Balance between the arms of {study.roles[study.arm_role]!r}"
    table = Table(frame, title=title, draw=_draw_differences, notes=notes)
    table.attrs.update(
        joint_statistic=joint_test.statistic,
        joint_df=joint_test.df,
        joint_p_value=joint_test.p_value,
    )
    return table


def _get_observed_covariates(study: Study) -> dict[str, Array]:
    """Return the covariate columns by name, with NaN in place of imputed values."""
    columns = dict(zip(study.covariate_names, study.covariates.T, strict=True))
    for name, source in zip(study.covariate_names, study.encoder.term_names, strict=True):
        indicator_name = f"{source} is missing"
        if indicator_name in columns and indicator_name != name:
            columns[name] = np.where(columns[indicator_name] == 1, np.nan, columns[name])
    return columns


def _compute_mean_and_variance(values: Array, weights: Array) -> tuple[float, float]:
    if not len(values):
        return np.nan, np.nan
    mean = np.average(values, weights=weights)
    return mean, np.average((values - mean) ** 2, weights=weights)


class _Difference(NamedTuple):
    """A difference of means. It has no `reference` if it cannot be tested."""

    statistic: Statistic
    p_value: float
    reference: ReferenceDistribution | None = None


class _ArmPair:
    """The comparison of one arm with the reference arm 0."""

    def __init__(self, study: Study, arm: int, weights: Array, std_errors: StdErrors) -> None:
        self.arm, self._study, self._weights, self._std_errors = arm, study, weights, std_errors
        self._rows = (study.arm == 0) | (study.arm == arm)

    def estimate_difference(self, values: Array) -> _Difference:
        """Estimate and test the within-block mean difference, on the rows that have a value."""
        study, rows = self._study, self._rows & ~np.isnan(values)
        influence = np.zeros(study.n_obs)
        if np.array_equal(rows, self._rows):
            regression = self._complete_regression
        else:
            try:
                regression = self._build_regression(rows)
            except ValueError:
                return _Difference(Statistic(np.nan, influence), np.nan)
        centred = subtract_median(values[rows])
        null_residuals = regression.projection.compute_residuals(centred)
        if np.abs(null_residuals).max() <= 1e-12 * np.ptp(centred):  # constant within blocks
            return _Difference(Statistic(0.0, influence), 1.0)
        (value,), residuals = regression.estimate_coefficients(centred)
        is_classical = self._std_errors == "classical"
        influence[rows] = regression.compute_influence(
            null_residuals if is_classical else residuals
        )
        statistic, reference = (
            Statistic(float(value), influence),
            regression.build_reference(residuals),
        )
        std_error = statistic.compute_std_error(study.cluster)
        p_value = reference.compute_p_value(value / std_error) if std_error else 0.0
        return _Difference(statistic, p_value, reference)

    @cached_property
    def _complete_regression(self) -> RobustRegression:
        return self._build_regression(self._rows)

    def _build_regression(self, rows: np.ndarray) -> RobustRegression:
        study = self._study
        if len(np.unique(study.arm[rows])) < 2:
            raise ValueError(f"Arm 0 or arm {self.arm} has 0 rows to compare.")
        blocks = [] if study.blocks is None else [study.blocks.select_rows(rows)]
        projection = Projection.from_covariates(
            np.empty((rows.sum(), 0)), blocks, self._weights[rows]
        )
        regressor = Regressor.from_column(1.0 * (study.arm[rows] > 0), projection)
        cluster = None if study.cluster is None else study.cluster[rows]
        return RobustRegression(projection, regressor.residual, cluster, self._std_errors)


def _draw_differences(table: Table, ax: Any = None, **options: Any) -> Any:
    differences = table.loc[:, table.columns.str.startswith("std_difference")]
    differences = differences.rename(
        columns=lambda name: name.replace("std_difference_", "arm ", 1)
    )
    return plots.plot_balance(differences, ax, threshold=BALANCE_THRESHOLD, **options)
