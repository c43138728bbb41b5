"""`ObservationModel`: the probability that an outcome is observed, and the corrections for it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pstrat.data.censoring import CensoringModel, compute_observed_outcomes, restrict_times
from pstrat.data.linear import Array
from pstrat.data.study import Study
from pstrat.designs.moments import OUTCOME, EventTimeFunction, OutcomeFunction
from pstrat.inference.missingness import MissingnessModel


@dataclass(frozen=True, eq=False)
class ObservationModel:
    """Missingness and censoring of one study's outcome.

    Attributes
    ----------
    study : Study
        With every covariate, block and grouping that may predict either.
    horizon : float or None
        For censored times, the horizon of the restricted mean.
    is_missing_by_stratum : bool
        Whether missingness depends on the stratum (latent ignorability), and not on the cell.
    fitted_censoring : CensoringModel or None
        The study's, if it has been fitted already.
    """

    study: Study
    horizon: float | None = None
    is_missing_by_stratum: bool = False
    fitted_censoring: CensoringModel | None = None

    @cached_property
    def has_outcome(self) -> np.ndarray:
        return ~np.isnan(self.study.outcome)

    @cached_property
    def missingness(self) -> MissingnessModel:
        return MissingnessModel(self.study)

    @property
    def inverse_response_weights(self) -> Array:
        return self.missingness.inverse_response_weights

    def get_residual_weights(self, response: str) -> Array:
        """Return the factor on each row's residual, which is 0 where the response is missing."""
        if response != OUTCOME:
            return np.ones(self.study.n_obs)
        if self.is_missing_by_stratum:  # The scores divide by each stratum's own response rate.
            return 1.0 * self.has_outcome
        return self.inverse_response_weights

    @cached_property
    def _censoring(self) -> CensoringModel:
        return self.fitted_censoring or CensoringModel(self.study)

    def evaluate_function(self, response: str, function: OutcomeFunction) -> Array:
        """Return f(response), as pseudo-values if it is censored, and 0 where it is missing."""
        if response != OUTCOME:
            return 1.0 * function.evaluate(self.study.treatment)
        horizon, cause = self.horizon, self.study.roles["cause"]
        if horizon is None:
            values = 1.0 * function.evaluate(self.exact_outcomes)
        elif isinstance(function, EventTimeFunction):
            values = self._censoring.compute_pseudo_values(function.evaluate, function.cause)
        else:
            values = self._censoring.compute_pseudo_values(
                lambda times: function.evaluate(restrict_times(times, horizon, cause)), cause
            )
        return np.where(self.has_outcome, values, 0)

    @cached_property
    def exact_outcomes(self) -> Array:
        """The outcomes, up to any horizon. They are arbitrary where `exact_weights` is 0."""
        study, horizon = self.study, self.horizon
        outcomes = study.outcome if horizon is None else compute_observed_outcomes(study, horizon)
        return np.nan_to_num(outcomes, nan=np.nanmin(outcomes))

    @cached_property
    def exact_weights(self) -> Array:
        """The inverse probability of knowing the outcome exactly, or 0 where it is not known."""
        weights = self.get_residual_weights(OUTCOME)
        if self.horizon is None:
            return weights
        return weights * self._censoring.compute_inverse_weights(self.horizon)

    @cached_property
    def outcomes(self) -> Array:
        """The outcomes, or pseudo-values of the restricted times; 0 where they are missing."""
        return self.evaluate_function(OUTCOME, OutcomeFunction(np.asarray))

    def build_uncensored_study(self) -> Study:
        outcome = np.where(self.has_outcome, self.outcomes, np.nan)
        return replace(self.study, outcome=outcome, event=None)

    @property
    def is_in_complete_study(self) -> np.ndarray:
        missingness = self.missingness
        return missingness.has_pseudo_value if missingness.uses_auxiliaries else self.has_outcome

    def build_complete_study(self) -> Study:
        """Return the uncensored rows that have an outcome, with inverse probability weights.

        With auxiliary variables, the rows that lack it are kept, and all have pseudo-values.
        """
        if self.missingness.uses_auxiliaries:
            study = self.missingness.build_imputed_study(self.outcomes)
            return study.select_rows(self.is_in_complete_study)
        study = self.build_uncensored_study()
        if self.has_outcome.all():
            return study
        weights = (study.weights * self.inverse_response_weights)[self.has_outcome]
        return replace(study.select_rows(self.has_outcome), weights=weights / weights.mean())
