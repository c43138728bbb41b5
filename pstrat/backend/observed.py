"""The observed variables: uptake, the indicator of a recorded outcome, and the outcome.

Each is conditional on the preceding ones, with the stratum marginalised out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pstrat.designs.moments import DOSE, OUTCOME
from pstrat.model.arithmetic import NUMPY
from pstrat.model.likelihood import Likelihood, Predictors, RowData, compute_log_constants
from pstrat.model.simulate import draw_outcome, draw_uptake
from pstrat.model.specification import ModelSpecification
from pstrat.model.terms import MISSINGNESS


def get_observed_data(specification: ModelSpecification) -> dict[str, np.ndarray]:
    """Return each observed variable's values. The outcome omits the rows where it is missing."""
    study, layout, outcome = (
        specification.study,
        specification.layout,
        specification.modelled_outcome,
    )
    data = {study.uptake_role: study.uptake.astype(float if study.has_dose else np.int64)}
    if MISSINGNESS in layout.responses:
        data[MISSINGNESS] = (~np.isnan(outcome)).astype(np.int64)
    is_discrete = layout.family.support in ("binary", "count")
    return data | {OUTCOME: outcome[~np.isnan(outcome)].astype(np.int64 if is_discrete else float)}


@dataclass(frozen=True, eq=False)
class ObservedDistributions:
    """The log density and the random generator of each observed variable.

    In each method, `terms` holds the value of every term at that variable's rows.
    """

    specification: ModelSpecification

    @cached_property
    def recorded_rows(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.specification.modelled_outcome))

    def _build_likelihood(
        self, terms: Sequence[Any], uptake: Any, xp: Any, **row_fields: Any
    ) -> Likelihood:
        layout = self.specification.layout
        row = RowData(
            **{"arm": self.specification.study.arm, "outcome": 0.0} | row_fields, uptake=uptake
        )
        if dose := layout.responses.get(DOSE):
            row = row._replace(uptake=0, dose=dose.standardise_values(uptake, xp))
        return Likelihood(Predictors(layout, terms, xp), row)

    def compute_uptake_logp(self, value: Any, *terms: Any) -> Any:
        likelihood = self._build_likelihood(terms, value, pt)
        layout = self.specification.layout
        return (
            likelihood.uptake_log_likelihood
            + compute_log_constants(layout, likelihood.row, 1.0, pt)[0]
        )

    def sample_uptake(self, *terms: Any, rng: np.random.Generator, size: Any) -> np.ndarray:
        return draw_uptake(self._build_likelihood(terms, 0, NUMPY), tuple(size), rng)

    def compute_recorded_logp(self, value: Any, uptake: Any, *terms: Any) -> Any:
        likelihood = self._build_likelihood(terms, uptake, pt, is_observed=pt.eq(value, 1))
        return likelihood.uptake_and_missingness_log_likelihood - likelihood.uptake_log_likelihood

    def sample_recorded(self, uptake: Any, *terms: Any, rng: Any, size: Any) -> np.ndarray:
        likelihood = self._build_likelihood(terms, uptake, NUMPY)
        return rng.random(size) < np.exp(
            likelihood.uptake_and_missingness_log_likelihood - likelihood.uptake_log_likelihood
        )

    def _build_outcome_likelihood(
        self, terms: Sequence[Any], uptake: Any, xp: Any, outcome: Any
    ) -> Likelihood:
        rows, recorded_index = self.specification.rows, self.recorded_rows
        event = rows.is_uncensored[recorded_index] if np.ndim(rows.is_uncensored) else True
        return self._build_likelihood(
            terms, uptake, xp, arm=rows.arm[recorded_index], outcome=outcome, is_uncensored=event
        )

    def compute_outcome_logp(self, value: Any, uptake: Any, *terms: Any) -> Any:
        layout, value = self.specification.layout, value.astype("float64")
        likelihood = self._build_outcome_likelihood(
            terms, uptake, pt, layout.family.standardise_values(value, pt)
        )
        log_base_measure = compute_log_constants(layout, likelihood.row, value, pt)[1]
        return (
            likelihood.joint_log_likelihood
            - likelihood.uptake_and_missingness_log_likelihood
            + log_base_measure
        )

    def sample_outcome(self, uptake: Any, *terms: Any, rng: Any, size: Any) -> np.ndarray:
        specification = self.specification
        if specification.study.truncated:  # A truncated outcome is recorded only after the event.
            uptake = uptake | 1
        outcomes = draw_outcome(
            self._build_outcome_likelihood(terms, uptake, NUMPY, 0.0), tuple(size), rng
        )
        if specification.rows.is_uncensored is True:
            return outcomes
        return np.minimum(
            outcomes,
            specification.censoring_model.draw_censoring_times(1, rng)[0, self.recorded_rows],
        )


def add_observed(weights: np.ndarray, specification: ModelSpecification, terms: list[Any]) -> None:
    """Add the observed variables to the active model. Each term has shape (n_rows,) or ()."""
    model = pm.modelcontext(None)
    distributions = ObservedDistributions(specification)
    data = get_observed_data(specification)

    def add_variable(
        name: str, logp: Callable, sample: Callable, parents: list, rows: np.ndarray
    ) -> Any:
        dimension = "row" if len(rows) == specification.study.n_obs else "recorded_row"
        model.add_coord(dimension, rows)
        parents = [value[rows] if value.ndim and dimension != "row" else value for value in parents]
        variable = pm.CustomDist(
            name,
            *parents,
            logp=logp,
            random=sample,
            observed=data[name],
            dtype=data[name].dtype.name,
            dims=dimension,
            class_name=name.capitalize(),
        )
        if np.ptp(weights):
            pm.Potential(f"{name}_weights", (weights[rows] - 1) * logp(variable, *parents))
        return variable

    all_rows = np.arange(specification.study.n_obs)
    role = specification.study.uptake_role
    parents = [
        add_variable(
            role, distributions.compute_uptake_logp, distributions.sample_uptake, terms, all_rows
        ),
        *terms,
    ]
    if MISSINGNESS in data:
        add_variable(
            MISSINGNESS,
            distributions.compute_recorded_logp,
            distributions.sample_recorded,
            parents,
            all_rows,
        )
    add_variable(
        OUTCOME,
        distributions.compute_outcome_logp,
        distributions.sample_outcome,
        parents,
        distributions.recorded_rows,
    )
