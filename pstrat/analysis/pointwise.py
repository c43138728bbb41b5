"""The ArviZ groups that have a value for each row, for `az.loo`, `az.compare` and LOO-PIT.

`az.loo` and `az.compare` need one variable in `log_likelihood`, and `az.plot_loo_pit` needs the
same variables in `observed_data` and `posterior_predictive`. So each group has only "outcome",
whose log-likelihood includes the uptake's.

The "mean" family fits censored times through pseudo-values, whose density is not comparable with
the likelihood of a censored time. Its groups have two variables instead, the uptake and
"restricted_time", so `az.compare` raises for any pair of fits of the two kinds.
"""

import numpy as np
import xarray as xr

from pstrat.analysis.memory import require_bytes
from pstrat.designs.moments import OUTCOME
from pstrat.diagnostics.replicates import Replicator
from pstrat.estimands.row_posterior import ObservedRows
from pstrat.model.arithmetic import NUMPY
from pstrat.model.likelihood import compute_log_constants
from pstrat.model.specification import ModelSpecification
from pstrat.model.terms import MISSINGNESS
from pstrat.sampling.posterior import SAMPLE_DIMS, Posterior, PredictorDraws

_PSEUDO_VALUE_NAME = "restricted_time"


def _has_pseudo_values(specification: ModelSpecification) -> bool:
    return specification.study.event is not None and not specification.layout.family.is_mixture


def _select_variables(
    specification: ModelSpecification, values_by_role: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Name observed or replicated values as the log-likelihood's variables are named."""
    outcome, role = values_by_role[OUTCOME], specification.study.uptake_role
    # ArviZ gives NaN a PIT of 0. An outcome that ties with its replicates gets a uniform PIT.
    if (is_absent := np.isnan(specification.modelled_outcome)).any():
        outcome = np.where(is_absent, -np.inf, outcome)
    if _has_pseudo_values(specification):
        return {role: values_by_role[role], _PSEUDO_VALUE_NAME: outcome}
    return {OUTCOME: outcome}


def _label_row_draws(posterior: Posterior, draws: dict[str, np.ndarray]) -> xr.Dataset:
    variables = {
        name: ((*SAMPLE_DIMS, "row"), posterior.reshape_by_chain(v)) for name, v in draws.items()
    }
    return xr.Dataset(variables, posterior.coords)


def build_observed_data(posterior: Posterior) -> xr.Dataset:
    specification = posterior.specification
    variables = _select_variables(specification, Replicator(specification).observed_data)
    return xr.Dataset({name: ("row", values.copy()) for name, values in variables.items()})


def build_log_likelihood(posterior: Posterior) -> xr.Dataset:
    """Return log p(uptake | arm) + log p(outcome | arm, uptake, outcome recorded) for each row."""
    specification = posterior.specification
    is_split = _has_pseudo_values(specification)
    byte_count = 8 * (1 + is_split) * len(posterior.draws) * posterior.study.n_obs
    require_bytes(byte_count, "The log-likelihood", "Fit with fewer draws.")
    rows, distinct_indices = ObservedRows.from_distinct_rows(specification)

    def evaluate_draws(predictors: PredictorDraws) -> dict[str, np.ndarray]:
        joint = rows.compute_log_likelihood(predictors)
        if MISSINGNESS in posterior.layout.responses:
            # A model of outcomes that are missing at random has no factor for the indicator.
            likelihood = rows.build_likelihood(predictors)
            joint = joint - likelihood.uptake_and_missingness_log_likelihood
            joint = joint + likelihood.uptake_log_likelihood
        variables = {OUTCOME: joint}
        if is_split:
            uptake = np.broadcast_to(_compute_uptake_log_likelihood(rows, predictors), joint.shape)
            variables = {posterior.study.uptake_role: uptake, _PSEUDO_VALUE_NAME: joint - uptake}
        return {name: values.take(distinct_indices, axis=1) for name, values in variables.items()}

    return _label_row_draws(posterior, posterior.map_chunks(evaluate_draws))


def _compute_uptake_log_likelihood(rows: ObservedRows, predictors: PredictorDraws) -> np.ndarray:
    likelihood = rows.build_likelihood(predictors)
    constant, _ = compute_log_constants(predictors.layout, likelihood.row, rows.outcomes, NUMPY)
    return np.add(likelihood.uptake_log_likelihood, constant, dtype=np.float64)


def build_posterior_predictive(posterior: Posterior) -> xr.Dataset:
    byte_count = 9 * len(posterior.draws) * posterior.study.n_obs
    require_bytes(
        byte_count, "Replicating the data", "Use Fit.posterior_predictive, with fewer draws."
    )
    replicator = Replicator(posterior.specification)

    def draw_replicates(predictors: PredictorDraws) -> dict[str, np.ndarray]:
        return _select_variables(posterior.specification, replicator.draw_replicates(predictors))

    return _label_row_draws(posterior, posterior.map_chunks(draw_replicates))
