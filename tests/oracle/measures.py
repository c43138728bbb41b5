"""Weighted distributions of a stratum's covariates and outcomes, from two sources.

`PopulationSource` reads them from every person's potential outcomes: it is the oracle.
`SampleSource` estimates them from observed data by inverse probability weighting, with the true
probabilities and no covariate adjustment: it is the plain reference estimator. A formula in
estimands.py takes either source.
"""

from typing import NamedTuple

import numpy as np

from .simulator import ALL_STRATA, COMMONER_ARM, RARER_ARM, People


class Measure(NamedTuple):
    """Signed weights on people, in units of the whole population's mass.

    Attributes:
        weights: Shape (replicate_count, person_count). Row 0 gives the point value, and any other
            rows are bootstrap replicates.
        exposure, outcome: Shape (person_count,), in the measure's arm; None if it has no arm.
    """

    people: People
    weights: np.ndarray
    exposure: np.ndarray | None = None
    outcome: np.ndarray | None = None

    def compute_total(self, values=1.0):
        return self.weights @ np.broadcast_to(values, self.weights.shape[1:]).astype(float)

    def compute_mean(self, values, weight=1.0):
        return self.compute_total(values * weight) / self.compute_total(weight)


class PopulationSource:
    """Exact measures, by selecting people on their potential uptakes."""

    def __init__(self, model, people, weight=None):
        self.model, self.people = model, people
        weight = np.ones(len(people.x)) if weight is None else weight
        self._weights = (weight / weight.sum())[None]

    def get_members(self, stratum):
        """With a dose, a person counts once for each step that the instrument adds."""
        exposure = self.people.exposure
        high = 1 if stratum.high_arm is None else self.people.select_arm(exposure, stratum.high_arm)
        low = 0 if stratum.low_arm is None else self.people.select_arm(exposure, stratum.low_arm)
        is_member = stratum == ALL_STRATA or self.people.has_treatment(stratum.fixed_treatment)
        return Measure(self.people, self._weights * (high - low) * is_member)

    def get_exposures(self, arm):
        """In "complier_event", this and the outcomes of `ALL_STRATA` are the compliers'."""
        weights = self._weights * self.people.has_treatment()
        return Measure(self.people, weights, self.people.exposure[arm])

    def get_outcomes(self, stratum, arm):
        weights = self.get_members(stratum).weights * self.people.has_treatment()
        return Measure(self.people, weights, self.people.exposure[arm], self.people.outcome[arm])


class SampleSource:
    """Estimated measures, with Bayesian bootstrap replicates over the sampling units."""

    def __init__(self, model, sample, rng, replicate_count):
        self.model, self.people, self._sample = model, sample.people, sample
        multipliers = rng.exponential(size=(1 + replicate_count, sample.unit.max() + 1))
        multipliers[0] = 1
        weights = multipliers[:, sample.unit] * sample.weight
        self._weights = _normalize_rows(weights)
        self._arm_weights = {
            arm: _normalize_rows(weights * (sample.arm == arm) / propensity)
            for arm, propensity in enumerate(self.people.propensity)
        } | {None: 0.0}
        if model.has_noncompliers:
            treatment = sample.select_observed(self.people.treatment)
            self._noncomplier_weights = [
                self._arm_weights[1 - w] * (treatment == w) for w in (0, 1)
            ]
            for arm, weights in enumerate(self._noncomplier_weights):  # Abadie's weights.
                self._arm_weights[arm] = self._arm_weights[arm] * (treatment == arm) - weights
        if model.has_varying_direction:
            for arm in (RARER_ARM, COMMONER_ARM):
                self._arm_weights[arm] = self.people.select_arm(self._arm_weights, arm)
        self._exposure = sample.select_observed(self.people.exposure)
        self._outcome = sample.select_observed(self.people.outcome)
        self._outcome_measures = {}

    def _compute_cell_difference(self, stratum, is_exposed):
        """Abadie's weights of the stratum's rows with, or without, exposure."""
        difference = self._arm_weights[stratum.high_arm] - self._arm_weights[stratum.low_arm]
        return difference * (self._exposure if is_exposed else self._exposure - 1)

    def get_members(self, stratum):
        if stratum == ALL_STRATA:
            return Measure(self.people, self._weights)
        is_exposed = stratum.high_arm is not None
        if stratum.fixed_treatment is not None:
            weights = self._noncomplier_weights[stratum.fixed_treatment]
            return Measure(self.people, weights * (self._exposure == is_exposed))
        return Measure(self.people, self._compute_cell_difference(stratum, is_exposed))

    def get_exposures(self, arm):
        return Measure(self.people, self._arm_weights[arm], self._exposure)

    def get_outcomes(self, stratum, arm):
        if (stratum, arm) not in self._outcome_measures:
            weights = self._compute_outcome_weights(stratum, arm)
            measure = Measure(self.people, weights, self._exposure, self._outcome)
            self._outcome_measures[stratum, arm] = measure
        return self._outcome_measures[stratum, arm]

    def _compute_outcome_weights(self, stratum, arm):
        model, sample = self.model, self._sample
        if stratum == ALL_STRATA and model.axes.missingness == "latent_ignorable":
            parts = [part for key, part in model.strata.items() if not key.startswith("step")]
            return sum(self.get_outcomes(part, arm).weights for part in parts)
        is_exposed = stratum.low_arm is None or arm == stratum.high_arm
        if stratum == ALL_STRATA:
            weights = self._arm_weights[arm]
        elif model.is_ignorable:
            probability = self.people.uptake_probability
            high = (
                1
                if stratum.high_arm is None
                else self.people.select_arm(probability, stratum.high_arm)
            )
            low = (
                0
                if stratum.low_arm is None
                else self.people.select_arm(probability, stratum.low_arm)
            )
            cell_probability = probability[arm] if is_exposed else 1 - probability[arm]
            is_in_cell = self._exposure == is_exposed
            weights = self._arm_weights[arm] * (is_in_cell * (high - low) / cell_probability)
        else:
            weights = self._compute_cell_difference(stratum, is_exposed)
        # Under latent ignorability the other strata cancel between the arms, so every row takes
        # the response probability of this stratum.
        compliance_type = 1 if stratum.low_arm is None else 2 if stratum.high_arm is None else 0
        response_probability = model.compute_response_probability(
            self.people, sample.arm, self._exposure, compliance_type, sample.auxiliary
        )
        is_observed = sample.is_recorded & (sample.censoring_time >= self._outcome)
        return weights * (is_observed / response_probability / sample.uncensored_probability)


def _normalize_rows(weights):
    return weights / weights.sum(axis=1, keepdims=True)
