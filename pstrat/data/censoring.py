"""Doubly robust pseudo-values of any function of a right-censored time and its cause.

With Q(t) = E[f(T) | T >= t, x], f(T) is Q(0) plus the increments of Q along a row's follow-up. Its
pseudo-value divides each observed increment by P(uncensored at that time | x) (Rubin and van der
Laan 2007). The conditional mean is that of f(T) if the model of either the events or censoring is
right. Without covariates, a cell's mean is its Kaplan-Meier or Aalen-Johansen estimate.

A row's hazards are its cell's, times one factor for each of a few intervals. So every sum over
times is shared by the cell's rows, and the cost is linear in the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pstrat.data.follow_up import LifeTable, accumulate_backwards
from pstrat.data.groupings import is_high_cardinality
from pstrat.data.hazards import HazardBasis, HazardData, fit_relative_hazards
from pstrat.data.linear import Array
from pstrat.data.study import Study

#: Covariates raise a row's inverse probability of being uncensored to at most this.
_MAX_INVERSE_PROBABILITY = 50.0
_INTERVAL_COUNT = 12
_MAX_HAZARD = 1 - 1e-12


@dataclass(frozen=True, eq=False)
class _LifeTableCell:
    """One cell's life table, divided into the study's time intervals.

    Attributes
    ----------
    rows : ndarray of shape (n_cell_rows,)
        Indices among the study's rows that have a time.
    starts : ndarray of shape (n_intervals + 1,)
        Each interval's first index in `table.times`, and then their number.
    """

    rows: np.ndarray
    table: LifeTable
    starts: np.ndarray

    @cached_property
    def intervals(self) -> np.ndarray:
        """The interval of each of `table.times`."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def sum_by_interval(self, values: Array) -> Array:
        return np.diff(_accumulate_from_zero(values)[..., self.starts])

    def tabulate_exits(self, exit_code: int) -> tuple[Array, Array]:
        """Return the rows' exits and their expectations, of shape (n_cell_rows, n_intervals)."""
        table = self.table
        is_event, is_informative = table.exit_codes > 0, table.hazards[exit_code] < _MAX_HAZARD
        stops = table.time_indices + 1
        if exit_code == 0:
            stops = stops - is_event
            # The end of the study censors every survivor, and would dilute a covariate's effect.
            is_informative &= np.arange(len(table.times)) < table.time_indices.max(
                where=is_event, initial=0
            )
        cumulative = _accumulate_from_zero(table.hazards[exit_code] * is_informative)
        exposures = np.diff(cumulative[np.minimum(stops[:, None], self.starts)])
        counts = np.zeros(exposures.shape)
        is_counted = (table.exit_codes == exit_code) & is_informative[table.time_indices]
        counts[np.arange(len(counts)), self.intervals[table.time_indices]] = is_counted
        return counts, exposures

    def compute_exponents(self, hazards: Array, factors: Array) -> Array:
        """Return the power of the cell's survival in each interval that gives each row's.

        It is `factors` for continuous times. With ties they multiply the discrete `hazards`.
        """
        typical = self.sum_by_interval(hazards**2) / (self.sum_by_interval(hazards) + 1e-300)
        typical = typical.clip(1e-9, 0.99)
        return np.log1p(-np.minimum(factors * typical, 0.99)) / np.log1p(-typical)


def _accumulate_from_zero(values: Array) -> Array:
    return np.cumulative_sum(values, axis=-1, include_initial=True)


class _CellPseudoValues:
    """The linear map from f to one cell's pseudo-values, for an f that is 0 without an event.

    Within an interval, a row's Q(t) is its value Q at the interval's end, plus the sum over causes
    of `risk_ratio` * E[(f(T) - Q) 1{that cause in the rest of the interval} | T >= t, the cell].
    `factors` has shape (1 + n_causes, n_cell_rows, n_intervals).
    """

    def __init__(self, cell: _LifeTableCell, factors: Array) -> None:
        self.cell, table = cell, cell.table
        self._is_event = table.exit_codes > 0
        self._inverse_probability = 1 / table.uncensored_probability[:-1]
        self._row_masses = (
            self._is_event
            * table.weights
            * (table.survival[:-1] / table.at_risk)[table.time_indices]
        )
        self._mass_indices = (table.exit_codes - 1).clip(0) * len(table.times) + table.time_indices
        self._log_uncensored = _accumulate_from_zero(
            np.log1p(-table.hazards[0].clip(0, _MAX_HAZARD))
        )
        self._censoring_exponents = cell.compute_exponents(table.hazards[0], factors[0])
        self._weight_ratios = self._compute_weight_ratios()

        risks, interval_sums, last_sums = self._sum_increments(np.ones(len(cell.rows)))
        risk_ratios = self._compute_risk_ratios(risks, factors[1:])
        row_indices, last_intervals = np.arange(len(cell.rows)), cell.intervals[table.time_indices]
        last_ratios = self._weight_ratios[row_indices, last_intervals]
        self._event_weights = (
            self._is_event * last_ratios * self._inverse_probability[table.time_indices]
        )
        self._last_coefficients = last_ratios * risk_ratios[:, row_indices, last_intervals]
        is_completed = np.arange(risks.shape[1]) < last_intervals[:, None]
        sum_coefficients = risk_ratios * (self._weight_ratios * is_completed)

        # The coefficient of the row's Q at each interval's end, and then of each interval's risks.
        end_coefficients = -np.einsum("kij,kj->ij", sum_coefficients, interval_sums)
        end_coefficients[row_indices, last_intervals] -= self._event_weights + np.sum(
            self._last_coefficients * last_sums, axis=0
        )
        survival = 1 - np.einsum("kij,kj->ij", risk_ratios, risks)
        start_coefficients = np.ones(survival.shape)
        for j in range(survival.shape[1] - 1):
            start_coefficients[:, j + 1] = (
                start_coefficients[:, j] * survival[:, j] + end_coefficients[:, j]
            )
        self._coefficients = np.hstack([*(risk_ratios * start_coefficients), *sum_coefficients])

    def _compute_weight_ratios(self) -> Array:
        """Return the cell's P(uncensored) over each row's, at each interval's average event."""
        cell, log_uncensored = self.cell, self._log_uncensored
        masses = -np.diff(cell.table.survival) + 1e-9
        offsets = log_uncensored[:-1] - log_uncensored[cell.starts[cell.intervals]]
        partial_logs = cell.sum_by_interval(masses * offsets) / (
            cell.sum_by_interval(masses) + 1e-300
        )
        excess, interval_logs = self._censoring_exponents - 1, np.diff(log_uncensored[cell.starts])
        log_ratios = -_accumulate_from_zero(excess * interval_logs)[:, :-1] - excess * partial_logs
        log_limits = np.log(_MAX_INVERSE_PROBABILITY) + log_uncensored[cell.starts[:-1]]
        return np.exp(np.minimum(log_ratios, (log_limits + partial_logs).clip(0)))

    def _compute_risk_ratios(self, risks: Array, factors: Array) -> Array:
        """Return each row's risk of each cause in each interval, over the cell's `risks`."""
        total_risks = risks.sum(axis=0).clip(0, 1)
        total_factors = np.einsum("kij,kj->ij", factors, risks) / (total_risks + 1e-300) + 1e-300
        exponents = self.cell.compute_exponents(self.cell.table.hazards[1:].sum(0), total_factors)
        row_risks = 1 - (1 - total_risks) ** exponents
        return factors * (row_risks / (total_risks * total_factors + 1e-300))

    def _sum_increments(self, values: Array) -> tuple[Array, Array, Array]:
        """Summarise u(t) = E[f(T) 1{a cause in the rest of the interval} | T >= t], by cause.

        Returns u at each interval's start, and the sum of its weighted increments over each
        interval, both (n_causes, n_intervals); and that sum over each row's last, partial interval.
        """
        cell, table = self.cell, self.cell.table
        shape = len(table.hazards) - 1, len(table.times)
        masses = np.bincount(self._mass_indices, self._row_masses * values, shape[0] * shape[1])
        tails = np.zeros((shape[0], shape[1] + 1))
        tails[:, :-1] = accumulate_backwards(masses.reshape(shape))
        end_tails, survival = tails[:, cell.starts[cell.intervals + 1]], table.survival + 1e-300
        before = (tails[:, :-1] - end_tails) / survival[:-1]
        after = (tails[:, 1:] - end_tails) / survival[1:]
        increments = _accumulate_from_zero(self._inverse_probability * (after - before))
        indices = table.time_indices
        last_sums = increments[:, indices + ~self._is_event]
        last_sums -= increments[:, cell.starts[cell.intervals[indices]]]
        last_sums -= self._is_event * (self._inverse_probability * before)[:, indices]
        start_values = -np.diff(tails[:, cell.starts]) / survival[cell.starts[:-1]]
        return start_values, np.diff(increments[:, cell.starts]), last_sums

    def transform_values(self, values: Array) -> Array:
        start_values, interval_sums, last_sums = self._sum_increments(values)
        shared_part = self._coefficients @ np.append(start_values, interval_sums)
        last_part = np.sum(self._last_coefficients * last_sums, axis=0)
        return shared_part + last_part + self._event_weights * values

    def compute_inverse_weights(self, horizon: float) -> Array:
        table = self.cell.table
        # Beyond the cell's last time, its survival curve is held constant.
        end = min(int(np.searchsorted(table.times, horizon)), len(table.times) - 1)
        end_weights = (
            self._weight_ratios[:, self.cell.intervals[end]] * self._inverse_probability[end]
        )
        return np.where(table.time_indices >= end, end_weights, self._event_weights)

    def draw_censoring_times(self, draw_count: int, rng: np.random.Generator) -> Array:
        cell, cumulative = self.cell, -self._log_uncensored
        row_cumulative = _accumulate_from_zero(
            self._censoring_exponents * np.diff(cumulative[cell.starts])
        )
        thresholds = rng.standard_exponential((draw_count, len(cell.rows)))
        intervals = np.zeros(thresholds.shape, np.intp)
        for boundary in row_cumulative[:, 1:-1].T:
            intervals += thresholds > boundary
        indices = np.arange(len(cell.rows)), intervals
        remainders = (thresholds - row_cumulative[indices]) / self._censoring_exponents[indices]
        time_indices = np.searchsorted(
            cumulative[1:], cumulative[cell.starts[intervals]] + remainders
        )
        last_time = cell.table.times[-1] if cell.table.hazards[0, -1] > 0 else np.inf
        return np.append(cell.table.times, last_time)[time_indices]


def list_causes(study: Study) -> list[int]:
    """Return the codes of the causes that occur, sorted."""
    assert study.event is not None
    return np.unique(study.event[(study.event > 0) & ~np.isnan(study.outcome)]).tolist()


def get_event_times(study: Study, cause: int | None) -> Array:
    """Return the time of each event of `cause`, or of any with None, and infinity elsewhere."""
    assert study.event is not None
    is_event = study.event > 0 if cause is None else study.event == cause
    return np.where(is_event & ~np.isnan(study.outcome), study.outcome, np.inf)


def restrict_times(times: Array, horizon: float, cause: int | None) -> Array:
    """Map times of events to the time before one, or with a `cause` to the time lost to it."""
    restricted = np.minimum(times, horizon)
    return restricted if cause is None else horizon - restricted


def recover_event_times(outcomes: Array, horizon: float, cause: int | None) -> Array:
    """Invert `restrict_times`, with infinity for no event before `horizon`."""
    times = outcomes if cause is None else horizon - outcomes
    return np.where(times < horizon, times, np.inf)


def compute_observed_outcomes(study: Study, horizon: float) -> Array:
    """Return the restricted outcome of each row's own follow-up, or NaN if it has no time."""
    cause = study.roles["cause"]
    times = study.outcome if cause is None else get_event_times(study, cause)
    return np.where(np.isnan(study.outcome), np.nan, restrict_times(times, horizon, cause))


class CensoringModel:
    """The hazards of censoring and of each cause, given the cell and every baseline column."""

    def __init__(self, study: Study) -> None:
        assert study.event is not None
        self.study = study
        self._rows = rows = np.flatnonzero(~np.isnan(study.outcome))
        times, weights, causes = study.outcome[rows], study.weights[rows], list_causes(study)
        exit_codes = np.searchsorted([0, *causes], study.event[rows])
        cell_codes = np.unique(study.cell[rows], return_inverse=True)[1]
        edges, cells = _choose_interval_edges(times), []
        for code in range(cell_codes.max() + 1):
            members = np.flatnonzero(cell_codes == code)
            table = LifeTable.from_rows(
                times[members], exit_codes[members], weights[members], max(len(causes), 1)
            )
            cells.append(
                _LifeTableCell(members, table, np.searchsorted(table.times, edges, side="right"))
            )

        basis, groupings = _collect_predictors(study, rows, cell_codes)
        # On this scale, a sum of weights is an effective number of rows.
        row_weights = weights[:, None] * (weights.sum() / (weights @ weights))
        factors = []
        for exit_code in range(len(cells[0].table.hazards)):
            counts, exposures = np.empty((2, len(rows), len(edges) - 1))
            for cell in cells:
                counts[cell.rows], exposures[cell.rows] = cell.tabulate_exits(exit_code)
            data = HazardData(row_weights * counts, row_weights * exposures, cell_codes)
            factors.append(fit_relative_hazards(data, basis, groupings))
        self._cells = [
            _CellPseudoValues(cell, np.array([values[cell.rows] for values in factors]))
            for cell in cells
        ]

    def compute_pseudo_values(
        self, function: Callable[[Array], Array], cause: int | None = None
    ) -> Array:
        """Return pseudo-values of `function` of `get_event_times`; NaN where a time is missing."""
        baseline = 1.0 * function(np.full(self.study.n_obs, np.inf))
        values = (function(get_event_times(self.study, cause)) - baseline)[self._rows]
        return baseline + self._collect_cells(
            lambda cell: cell.transform_values(values[cell.cell.rows]), np.nan
        )

    def compute_restricted_outcomes(self, horizon: float) -> Array:
        """Return pseudo-values of the outcome of `restrict_times`."""
        cause = self.study.roles["cause"]
        return self.compute_pseudo_values(lambda t: restrict_times(t, horizon, cause), cause)

    def compute_inverse_weights(self, horizon: float) -> Array:
        """Return 1 / P(uncensored) where follow-up to `horizon` is complete, and 0 elsewhere."""
        return self._collect_cells(lambda cell: cell.compute_inverse_weights(horizon), 0.0)

    def draw_censoring_times(self, draw_count: int, rng: np.random.Generator) -> Array:
        """Draw each row's censoring time, of shape (draw_count, n_rows)."""
        return self._collect_cells(
            lambda cell: cell.draw_censoring_times(draw_count, rng), np.inf, (draw_count,)
        )

    def _collect_cells(
        self,
        compute: Callable[[_CellPseudoValues], Array],
        fill_value: float,
        leading_shape: tuple[int, ...] = (),
    ) -> Array:
        values = np.full((*leading_shape, self.study.n_obs), fill_value)
        for cell in self._cells:
            values[..., self._rows[cell.cell.rows]] = compute(cell)
        return values


def _choose_interval_edges(times: Array) -> Array:
    """Cut at quantiles of the times before the last, at which many rows may be censored."""
    earlier_times = np.append(times[times < times.max()], times.max())
    levels = np.arange(1, _INTERVAL_COUNT) / _INTERVAL_COUNT
    return np.unique([-np.inf, *np.quantile(earlier_times, levels, method="lower"), np.inf])


def _collect_predictors(
    study: Study, rows: np.ndarray, cell_codes: np.ndarray
) -> tuple[HazardBasis, list[np.ndarray]]:
    """Return the basis of the covariates and small groupings, and the codes that get frailties."""
    columns, groupings = [study.observation_predictors[rows]], []
    for grouping in study.groupings:
        if not is_high_cardinality(len(grouping), len(rows)):
            columns.append(grouping.select_rows(rows).build_indicators())
        groupings.append(grouping.codes[rows])
    if study.cluster is not None:
        groupings.append(study.cluster[rows])
    cell_count = cell_codes.max() + 1
    groupings += [codes * cell_count + cell_codes for codes in groupings]
    indicators = [cell_codes == code for code in range(cell_count)]
    indicators += [study.arm[rows] == arm for arm in range(study.n_arms)]
    covariates = np.hstack(columns)
    row_order = np.lexsort((*covariates.T[:3], study.outcome[rows], cell_codes))
    return HazardBasis(covariates, indicators, row_order), groupings
