"""Replicated data, and their comparison with the observed data in each arm and cell."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pstrat.designs.capabilities import Capability
from pstrat.estimands.row_posterior import ObservedRows
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.model.simulate import draw_outcome, draw_uptake
from pstrat.model.specification import ModelSpecification
from pstrat.results.draws import describe_draws
from pstrat.sampling.posterior import SAMPLE_DIMS, Posterior, PredictorDraws


class CheckedVariable(NamedTuple):
    """A role's values in some rows, with a description of those rows."""

    role: str
    row_indices: np.ndarray
    description: str


@dataclass(frozen=True, eq=False)
class Replicator:
    """Draws each row's uptake given its arm, and its outcome given its observed uptake."""

    specification: ModelSpecification

    @property
    def has_discrete_uptake(self) -> bool:
        return self.specification.design.supports(Capability.DISCRETE_STRATA)

    @cached_property
    def variables(self) -> dict[str, CheckedVariable]:
        """The uptake in each arm, and the outcome in each cell."""
        study, cells = self.specification.study, self.specification.layout.strata.cells
        role = study.uptake_role
        arm_names = [f"{study.arm_role} {label}" for label in study.get_labels(study.arm_role)]
        variables = {
            f"{role}_z{arm}": CheckedVariable(role, np.flatnonzero(study.arm == arm), arm_name)
            for arm, arm_name in enumerate(arm_names)
        }
        design = self.specification.design
        if design.supports(Capability.FULL_COMPLIANCE):
            variables, arm_names = {}, [f"arm {label}" for label in study.get_labels(role)]
        uptake_labels = study.get_labels(role) if self.has_discrete_uptake else ()
        for cell in sorted(cells):
            is_in_cell = self.specification.cell_indices == cells.index(cell)
            if not len(rows := np.flatnonzero(is_in_cell & ~np.isnan(study.outcome))):
                continue
            name, description = f"outcome_z{cell.arm}", arm_names[cell.arm]
            if uptake_labels:
                name = f"outcome_{cell.label}"
                if not design.supports(Capability.FULL_COMPLIANCE):
                    description += f", {role} {uptake_labels[cell.uptake]}"
            variables[name] = CheckedVariable("outcome", rows, description)
        return variables

    @cached_property
    def observed_data(self) -> dict[str, np.ndarray]:
        """By role, arrays of shape (n_rows,)."""
        study, outcome = self.specification.study, self.specification.modelled_outcome
        if self.specification.layout.family.support == "binary" and not np.isnan(outcome).any():
            outcome = outcome.astype(np.int8)
        uptake = study.uptake.astype(np.int8) if self.has_discrete_uptake else study.uptake
        return {study.uptake_role: uptake, "outcome": outcome}

    @cached_property
    def _all_rows(self) -> ObservedRows:
        return ObservedRows(self.specification, np.arange(self.specification.study.n_obs))

    def draw_replicates(self, predictors: PredictorDraws) -> dict[str, np.ndarray]:
        """Return, by role, arrays of shape (n_draws, n_rows)."""
        specification, rng = self.specification, predictors.create_rng()
        draw_count = predictors.shape[0]

        def draw_cell(rows: ObservedRows, predictors: PredictorDraws) -> np.ndarray:
            likelihood, shape = (
                rows.build_likelihood(predictors),
                (draw_count, len(rows.row_indices)),
            )
            return np.array([draw(likelihood, shape, rng) for draw in (draw_uptake, draw_outcome)])

        uptake, outcome = self._all_rows.map_cells(draw_cell, predictors)
        if self.has_discrete_uptake:
            uptake = uptake.astype(np.int8)
        if specification.rows.is_uncensored is not True:
            outcome = np.minimum(
                outcome, specification.censoring_model.draw_censoring_times(draw_count, rng)
            )
        if specification.rows.is_observed is not True:
            outcome = np.where(specification.rows.is_observed, outcome, np.nan)
        return {specification.study.uptake_role: uptake, "outcome": outcome}

    def split_by_variable(self, data: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        values = {name: data[v.role][..., v.row_indices] for name, v in self.variables.items()}
        if self.specification.layout.family.support != "binary":
            return values
        return {name: array.astype(np.int8) for name, array in values.items()}

    def compute_statistics(self, data: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Summarise observed or replicated data. Only a parametric family claims a variance."""
        study, statistics = self.specification.study, {}
        is_uptake_fixed = self.has_discrete_uptake and len(self.specification.design.strata) == 1
        for role, rows, description in self.variables.values():
            if role != "outcome" and is_uptake_fixed:  # Replicates differ only by rounding.
                continue
            values, weights = data[role][..., rows], study.weights[rows] / study.weights[rows].sum()
            if role != "outcome" and self.has_discrete_uptake and study.uptake.max() > 1:
                for code, label in enumerate(study.get_labels(role)):
                    statistics[f"share taking {label}, at {description}"] = (
                        values == code
                    ) @ weights
                continue
            mean = statistics[f"mean of {role}, at {description}"] = values @ weights
            if role == "outcome" and self.specification.layout.family.is_parametric:
                variance = (values - mean[..., None]) ** 2 @ weights
                statistics[f"sd of outcome, at {description}"] = np.sqrt(variance)
        return statistics


def build_predictive_tree(posterior: Posterior, group_name: str) -> xr.DataTree:
    """Return the replicates in the group `group_name`, and the data in `observed_data`."""
    replicator = Replicator(posterior.specification)
    draws = posterior.map_chunks(
        lambda p: replicator.split_by_variable(replicator.draw_replicates(p))
    )
    replicates = {
        k: ((*SAMPLE_DIMS, f"{k}_row"), posterior.reshape_by_chain(v)) for k, v in draws.items()
    }
    observed = replicator.split_by_variable(replicator.observed_data)
    groups = {
        group_name: xr.Dataset(replicates, posterior.coords),
        "observed_data": xr.Dataset({name: (f"{name}_row", v) for name, v in observed.items()}),
    }
    return xr.DataTree.from_dict(groups)


def compute_predictive_checks(context: InferenceContext, ci_prob: float) -> pd.DataFrame:
    """Return each statistic's observed value, predictive interval and mid-p-value."""
    replicator = Replicator(context.specification)
    posterior = context.thin_posterior(CONFIG.replication_budget, context.study.n_obs)
    statistics = posterior.map_chunks(
        lambda p: replicator.compute_statistics(replicator.draw_replicates(p))
    )
    draws = np.stack(list(statistics.values()), axis=-1)
    observed = np.array(list(replicator.compute_statistics(replicator.observed_data).values()))
    # A share that the strata fix at 1 is a sum of weights, which has a rounding error.
    is_fixed = np.isclose(np.vstack([draws, observed]), 1, rtol=0, atol=1e-12).all(axis=0)
    draws[:, is_fixed] = observed[is_fixed] = 1
    frame = describe_draws(draws, pd.Index(statistics, name="statistic"), ci_prob)
    frame.insert(0, "observed", observed)
    is_tied = np.isclose(draws, observed, rtol=1e-15, atol=1e-6 * draws.std(axis=0))
    return frame.assign(p_value=np.mean(np.where(is_tied, 0.5, draws > observed), axis=0))
