"""The likelihood of a row. The kernels, the PyMC graph and the estimands all run this code.

With the stratum summed out, a row's likelihood is

    sum over the strata that its cell allows of
        P(stratum | x) P(missingness | stratum, x) f(y | stratum, arm, x)

The "mean" family averages the strata's means instead of their densities. A dose has no strata:

    w | z, x    ~ Normal(dose_z(x), sigma_z)
    y | z, w, x ~ Normal(baseline(x) + effect(x) w + selection(x) (w - dose_z(x)), sigma_z)

so that effect(x) is the instrument's effect on the outcome over its effect on the dose. If the
layout has `is_dose_centred`, it multiplies w - dose_0(x).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple, cast

from pstrat.designs.moments import DOSE, OUTCOME
from pstrat.designs.strata import EVENT_PREDICTORS, EVENTS, Cell
from pstrat.model.arithmetic import compare_equal, select_by_code, where
from pstrat.model.families import Bernoulli, Mean
from pstrat.model.layout import ParameterLayout
from pstrat.model.terms import (
    MISSINGNESS,
    SINGLE_PREDICTOR,
    STRATA,
    get_shape_submodel,
    get_variance_submodel,
)

#: The bound on the absolute change in log sigma that the covariates can cause.
_MAX_LOG_SIGMA_SHIFT = 1.5
_LOG_ZERO = -1e30
#: The odds of a stratum that the direction excludes. They keep its mean effect defined.
_EXCLUDED_ODDS = 1e-7


class RowData(NamedTuple):
    """The standardised data of some rows. A Python int or bool applies to all of them.

    Attributes
    ----------
    is_observed : bool or array
        Whether the outcome is observed. Where it is not, `outcome` is a placeholder.
    is_uncensored : bool or array
        Whether the outcome is an exact value instead of a censoring time.
    outcome_variance : float or array
        In the "mean" family, the variance of the outcomes that were merged into the row.
    """

    arm: Any
    uptake: Any
    outcome: Any
    is_observed: Any = True
    is_uncensored: Any = True
    dose: Any = 0.0
    outcome_variance: Any = 0.0


class CandidateStratum(NamedTuple):
    """A stratum that is compatible with some of the rows.

    Attributes
    ----------
    is_compatible : bool or array
        Whether each row's arm and uptake allow the stratum.
    weight : array
        Its odds times the probability of the row's missingness; 0 in incompatible rows.
    eta, log_shape : array
        The predictors of its outcome in each row's arm.
    """

    stratum: int
    is_compatible: Any
    weight: Any
    eta: Any
    log_shape: Any


def sum_values(values: Sequence[Any]) -> Any:
    return reduce(add, values)


@dataclass(frozen=True, eq=False)
class Predictors:
    """A model's predictors at some rows, from the `values` of its terms there."""

    layout: ParameterLayout
    values: Sequence[Any]
    xp: Any

    @cached_property
    def _predictor_cache(self) -> dict[tuple[str, str | None], Any]:
        return {}

    def get_predictor(self, submodel: str, label: str | None) -> Any:
        if (submodel, label) not in self._predictor_cache:
            self._predictor_cache[submodel, label] = self.layout.compute_predictor(
                self.values, submodel, label or ""
            )
        return self._predictor_cache[submodel, label]

    @cached_property
    def odds(self) -> list[Any]:
        """The odds of each stratum against the first, or any common multiple of them."""
        if self.layout.strata.has_varying_direction:
            return self._compute_event_odds()
        names = self.layout.strata.names
        return [1.0, *(self.xp.exp(self.get_predictor(STRATA, name)) for name in names[1:])]

    def _compute_event_odds(self) -> list[Any]:
        """Return the odds of the strata of `EVENTS`, from the event's odds in each arm.

        With an instrument, each other stratum has its own log odds against all of those.
        """
        control, treated = (self.xp.exp(self.get_predictor(STRATA, k)) for k in EVENT_PREDICTORS)
        lower = self.xp.minimum(control, treated)
        if_treated, if_control = (odds - lower + _EXCLUDED_ODDS for odds in (treated, control))
        odds = [1 + lower, if_treated, lower + control * treated, if_control]
        odds_by_name, total = dict(zip(EVENTS, odds, strict=True)), (1 + control) * (1 + treated)
        return [
            odds_by_name[name]
            if name in EVENTS
            else total * self.xp.exp(self.get_predictor(STRATA, name))
            for name in self.layout.strata.names
        ]

    @cached_property
    def stratum_probabilities(self) -> list[Any]:
        """Each stratum's probability."""
        inverse = 1 / sum_values(self.odds)
        return [odds * inverse for odds in self.odds]

    @property
    def dose_effect(self) -> Any:
        """The change in the standardised outcome for each standardised unit of the dose."""
        return self.get_predictor(OUTCOME, "effect")

    def get_response_unit(self, response: str) -> float:
        return self.layout.responses[response].mean_units[1]

    def compute_outcome_at_dose(self, dose: Any) -> Any:
        """Return the mean outcome if an arm's mean standardised dose were `dose`."""
        centred_dose = (
            dose - self.get_predictor(DOSE, "z0") if self.layout.is_dose_centred else dose
        )
        return self.get_predictor(OUTCOME, "baseline") + self.dose_effect * centred_dose

    def compute_response_mean(self, response: str, stratum: int, arm: int) -> Any:
        """Return a stratum's standardised mean in an arm; 0 where the response does not exist."""
        label = self.layout.strata.mean_labels[stratum][arm]
        if label is None:
            return 0.0
        if response == OUTCOME and DOSE in self.layout.responses:
            return self.compute_outcome_at_dose(self.get_predictor(DOSE, label))
        if (response, label) not in self._response_means:
            parameters = (
                self.get_predictor(response, label),
                self.get_predictor(get_shape_submodel(response), label),
            )
            family = self.layout.responses[response]
            self._response_means[response, label] = family.compute_mean(*parameters, self.xp)
        return self._response_means[response, label]

    @cached_property
    def _response_means(self) -> dict[tuple[str, str], Any]:
        return {}

    def compute_log_sigma(self, submodel: str, row: RowData) -> Any:
        """Return the "mean" family's log sigma: the cell's, plus a bounded covariate term."""
        strata, xp = self.layout.strata, self.xp
        uptakes = range(max(cell.uptake for cell in strata.cells) + 1)
        arm_log_sigmas = [
            select_by_code(
                row.uptake,
                [
                    self.get_predictor(get_shape_submodel(submodel), Cell(a, u).label)
                    for u in uptakes
                ],
                xp,
            )
            for a in strata.arms
        ]
        cell_log_sigma = select_by_code(row.arm, arm_log_sigmas, xp)
        if not self.layout.get_term_indices(get_variance_submodel(submodel)):
            return cell_log_sigma
        shift = self.get_predictor(get_variance_submodel(submodel), SINGLE_PREDICTOR)
        return cell_log_sigma + shift / xp.sqrt(1 + shift * shift / _MAX_LOG_SIGMA_SHIFT**2)


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The factors of some rows' likelihood, without the terms that are constant."""

    predictors: Predictors
    row: RowData

    @property
    def xp(self) -> Any:
        return self.predictors.xp

    def _select_arm_predictor(self, submodel: str, stratum: int) -> Any:
        labels = self.predictors.layout.strata.mean_labels[stratum]
        return select_by_code(
            self.row.arm, [self.predictors.get_predictor(submodel, k) for k in labels], self.xp
        )

    @cached_property
    def _compatible_rows(self) -> dict[int, Any]:
        """For each stratum that is compatible with any row, the mask of those rows."""
        row, masks = self.row, {}
        for stratum, uptake in enumerate(self.predictors.layout.strata.uptake):
            stratum_uptake = select_by_code(row.arm, uptake, self.xp)
            are_constant = isinstance(stratum_uptake, int) and isinstance(row.uptake, int)
            is_compatible = (
                stratum_uptake == row.uptake
                if are_constant
                else compare_equal(stratum_uptake - row.uptake, 0, self.xp)
            )
            if is_compatible is not False:
                masks[stratum] = is_compatible
        return masks

    def _get_compatible_odds(self, stratum: int) -> Any:
        return where(self._compatible_rows[stratum], self.predictors.odds[stratum], 0.0, self.xp)

    def compute_missingness_probability(self, stratum: int, is_observed: Any) -> Any:
        """Return the probability of the indicator `is_observed` in a stratum."""
        layout, xp = self.predictors.layout, self.xp
        is_observed = where(is_observed, 1.0, 0.0, xp)
        probability = cast(Bernoulli, layout.responses[MISSINGNESS]).compute_probability(
            is_observed, self._select_arm_predictor(MISSINGNESS, stratum), xp
        )
        outcome_exists = [label is not None for label in layout.strata.mean_labels[stratum]]
        return where(
            select_by_code(self.row.arm, outcome_exists, xp), probability, 1 - is_observed, xp
        )

    @cached_property
    def candidates(self) -> list[CandidateStratum]:
        candidates = []
        for stratum, is_compatible in self._compatible_rows.items():
            weight = self._get_compatible_odds(stratum)
            if MISSINGNESS in self.predictors.layout.responses:
                weight = weight * self.compute_missingness_probability(
                    stratum, self.row.is_observed
                )
            eta, log_shape = (
                self._select_arm_predictor(submodel, stratum)
                for submodel in (OUTCOME, get_shape_submodel(OUTCOME))
            )
            candidates.append(CandidateStratum(stratum, is_compatible, weight, eta, log_shape))
        return candidates

    def _compute_log_probability(self, weights: Sequence[Any]) -> Any:
        return self.xp.log(sum_values(weights) / sum_values(self.predictors.odds))

    @cached_property
    def dose_mean(self) -> Any:
        return self._select_arm_predictor(DOSE, 0)

    @cached_property
    def uptake_log_likelihood(self) -> Any:
        """log P(w | z, x)."""
        predictors, row = self.predictors, self.row
        if dose_family := predictors.layout.responses.get(DOSE):
            log_sigma = predictors.compute_log_sigma(DOSE, row)
            return dose_family.compute_log_density(row.dose, self.dose_mean, log_sigma, self.xp)
        return self._compute_log_probability(
            [self._get_compatible_odds(stratum) for stratum in self._compatible_rows]
        )

    @cached_property
    def uptake_and_missingness_log_likelihood(self) -> Any:
        """log P(w, missingness | z, x)."""
        if MISSINGNESS not in self.predictors.layout.responses:
            return self.uptake_log_likelihood
        return self._compute_log_probability([c.weight for c in self.candidates])

    @cached_property
    def cell_mean(self) -> Any:
        """The outcome's mean, given the row's covariates, arm, uptake and missingness."""
        get_predictor, row, candidates = self.predictors.get_predictor, self.row, self.candidates
        if DOSE in self.predictors.layout.responses:
            dose_residual = row.dose - self.dose_mean
            structural_mean = self.predictors.compute_outcome_at_dose(row.dose)
            return structural_mean + get_predictor(OUTCOME, "selection") * dose_residual
        family = self.predictors.layout.family
        means = [family.compute_mean(c.eta, c.log_shape, self.xp) for c in candidates]
        if all(mean is means[0] for mean in means):
            return means[0]
        inverse = 1 / sum_values([c.weight for c in candidates])
        return sum_values([c.weight * inverse * m for c, m in zip(candidates, means, strict=True)])

    @cached_property
    def joint_weights(self) -> tuple[list[Any], Any]:
        """Each candidate's weight times its outcome density, and the log of their common factor."""
        family, row, xp = self.predictors.layout.family, self.row, self.xp
        weights = [c.weight for c in self.candidates]
        if row.is_observed is False:
            return weights, 0.0
        if isinstance(family, Mean):
            log_sigma = self.predictors.compute_log_sigma(OUTCOME, row)
            log_density = family.compute_log_density(
                row.outcome, self.cell_mean, log_sigma, xp, row.outcome_variance
            )
            return weights, where(row.is_observed, log_density, 0.0, xp)
        log_densities = [self._compute_log_density(c) for c in self.candidates]
        # Probabilities of a binary outcome cannot overflow, so they need no common factor.
        log_factor = 0.0 if family.support == "binary" else reduce(xp.maximum, log_densities)
        return [
            w * xp.exp(d - log_factor) for w, d in zip(weights, log_densities, strict=True)
        ], log_factor

    def _compute_log_density(self, candidate: CandidateStratum) -> Any:
        family, row, xp = self.predictors.layout.family, self.row, self.xp
        arguments = row.outcome, candidate.eta, candidate.log_shape, xp
        log_density = family.compute_log_density(*arguments)
        if row.is_uncensored is not True:
            log_density = xp.where(
                row.is_uncensored, log_density, family.compute_log_survival(*arguments)
            )
        return where(
            candidate.is_compatible, where(row.is_observed, log_density, 0.0, xp), _LOG_ZERO, xp
        )

    @cached_property
    def joint_log_likelihood(self) -> Any:
        """log P(w, missingness, y | z, x)."""
        weights, log_factor = self.joint_weights
        if isinstance(self.predictors.layout.family, Mean):
            return self.uptake_and_missingness_log_likelihood + log_factor
        return self._compute_log_probability(weights) + log_factor


def compute_log_constants(
    layout: ParameterLayout, row: RowData, outcome: Any, xp: Any
) -> tuple[Any, Any]:
    """Return the constants that `Likelihood` omits for the uptake and unstandardised `outcome`."""
    dose_family = layout.responses.get(DOSE)
    has_density = where(row.is_observed, where(row.is_uncensored, 1.0, 0.0, xp), 0.0, xp)
    return dose_family.compute_log_constant(
        row.dose, xp
    ) if dose_family else 0.0, has_density * layout.family.compute_log_constant(outcome, xp)
