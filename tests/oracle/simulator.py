"""A random structural model, from which a population and samples are drawn.

Each person has an uptake and an outcome in every arm. The identifying assumptions of the design
hold by construction: uptake crosses ordered thresholds (monotonicity), and the outcome depends
either on the arm only through uptake (exclusion) or not on the latent resistance to uptake
(principal ignorability).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri, softmax

GROUP_COUNT, BLOCK_COUNT, X_BIN_COUNT, MAX_DOSE = 3, 4, 8, 4
HORIZON, FOLLOW_UP_END = 12.0, 20.0
CLUSTER_SIZE, SITE_COUNT, MAX_SITE_SIZE = 8, 40, 100
#: With `counts`, continuous outcomes are rounded up to multiples of this, so that rows repeat.
ROUNDING_STEP = 0.5
#: With an auxiliary variable, this share of the rows has neither it nor the outcome.
EARLY_DROPOUT_RATE = 0.08
TYPICAL_OUTCOMES = {"binary": 0.5, "rare_binary": 0.5, "ordinal": 1.5, "censored_time": 7.0}
TYPICAL_OUTCOMES |= {"numeric": 3.0, "skewed": 3.0}
INTERMEDIATE_DESIGNS = ("intermediate", "truncation", "complier_event")
IGNORABLE_DESIGNS = ("principal_ignorability", *INTERMEDIATE_DESIGNS)


class Stratum(NamedTuple):
    """The people with no uptake in `low_arm` and some in `high_arm`; None drops that condition.

    Attributes:
        compared_arms: The (treated, control) arms between which its effect is defined.
        fixed_treatment: In "complier_event", the treatment of a noncomplier. With None, the
            stratum holds only compliers.
    """

    low_arm: int | None
    high_arm: int | None
    compared_arms: tuple[int, int] = (1, 0)
    fixed_treatment: int | None = None


ALL_STRATA = Stratum(None, None)
#: In place of an arm: the one in which the event is rarer, or commoner, at a person's covariates.
RARER_ARM, COMMONER_ARM = "rarer", "commoner"


@dataclass(frozen=True, eq=False)
class People:
    """Arrays of shape (person_count,), or (arm_count, person_count) for a value in each arm.

    Attributes:
        propensity: By arm, the probability of assignment to it.
        uptake: By arm, the binary uptake or event, the treatment's code, or the dose.
        exposure: The same, with any of several treatments coded as 1.
        uptake_probability: By arm, P(exposure > 0) given the covariates and the unit's effects.
        outcome: By arm, the potential outcome. A time is restricted to `HORIZON`.
        unrestricted_outcome: The same, without that restriction.
        block_cell: In pairs and sites, an index of the terciles of the unit's effects on uptake
            and on the baseline; else constant. An estimator that is given the blocks can use them.
        treatment: By arm, the treatment that precedes an event: the arm, but in "complier_event".
            There `uptake_probability` is that of a complier.
    """

    x: np.ndarray
    group: np.ndarray
    block: np.ndarray
    propensity: np.ndarray
    uptake: np.ndarray
    exposure: np.ndarray
    uptake_probability: np.ndarray
    outcome: np.ndarray
    unrestricted_outcome: np.ndarray
    block_cell: np.ndarray
    treatment: np.ndarray

    def has_treatment(self, fixed_treatment=None):
        """Whether each person always has that treatment or, by default, follows the arm."""
        is_fixed = self.treatment[0] == self.treatment[1]
        if fixed_treatment is None:
            return ~is_fixed
        return is_fixed & (self.treatment[0] == fixed_treatment)

    @cached_property
    def is_increasing(self):
        return self.uptake_probability[1] >= self.uptake_probability[0]

    def select_arm(self, values_by_arm, arm):
        if arm not in (RARER_ARM, COMMONER_ARM):
            return values_by_arm[arm]
        is_treated_arm = self.is_increasing == (arm == COMMONER_ARM)
        return np.where(is_treated_arm, values_by_arm[1], values_by_arm[0])

    @cached_property
    def covariate_cell(self):
        """An index of the combination of block, group and interval of x."""
        x_bin = ((self.x + 1) / 2 * X_BIN_COUNT).astype(int)
        return (self.block * GROUP_COUNT + self.group) * X_BIN_COUNT + x_bin


@dataclass(frozen=True, eq=False)
class Sample:
    """What a study observes of `people`. Arrays have shape (row_count,).

    Attributes:
        unit: The index of the independent sampling unit: a row, cluster, pair or site.
        auxiliary: A measurement after assignment, or None. It is NaN after an early dropout.
        is_recorded: Whether the outcome is not missing.
        censoring_time: Infinite unless the outcome is a time.
        uncensored_probability: P(censoring_time >= the restricted outcome).
    """

    people: People
    unit: np.ndarray
    weight: np.ndarray
    arm: np.ndarray
    auxiliary: np.ndarray | None
    is_recorded: np.ndarray
    censoring_time: np.ndarray
    uncensored_probability: np.ndarray

    def select_observed(self, values_by_arm):
        return values_by_arm[self.arm, np.arange(len(self.arm))]


class StructuralModel:
    """The parameters that `seed` draws for a study with these `axes`."""

    def __init__(self, axes, seed, outcome_scale=1.0):
        rng = np.random.default_rng([seed, 0])
        self.axes, self.outcome_scale = axes, outcome_scale
        self.arm_count = 3 if axes.design in ("multi_level", "several_treatments") else 2
        self.is_ignorable = axes.design in IGNORABLE_DESIGNS
        self.has_intermediate = axes.design in INTERMEDIATE_DESIGNS
        self.has_noncompliers = axes.design == "complier_event"
        self.is_truncated = axes.design in ("truncation", "complier_event")
        self.has_binary_outcome = axes.outcome in ("binary", "rare_binary")
        self.is_linear = axes.components == "glm"
        self.has_constant_propensity = axes.assignment not in ("blocks", "confounded")

        coin_flips = (rng.random(4) < 0.5).tolist()
        self.lowers_event = self.has_intermediate and coin_flips[0]
        #: Whether the treatment raises the event on one side of x = 0, and lowers it on the other.
        self.has_varying_direction = (
            self.has_intermediate and np.random.default_rng([seed, 27]).random() < 0.5
        )
        self.has_count_outcome = axes.outcome == "skewed" and coin_flips[1]
        self.has_dependent_censoring = axes.outcome == "censored_time" and coin_flips[2]
        self.has_known_propensity = (
            axes.assignment == "confounded" and self.arm_count == 2 and coin_flips[3]
        )

        self.coefficients = {
            predictor: self._draw_coefficients(rng)
            for predictor in ("uptake", "baseline", "effect", "response", "censoring")
        }
        self.assignment_coefficients = [self._draw_coefficients(rng) for _ in range(3)]
        self.arm_log_odds = rng.uniform(-0.3, 0.3, 3)
        self.thresholds = self._draw_thresholds(rng)
        self.threshold_slope = rng.uniform(-0.5, 0.5)
        self.average_effect = rng.choice([-1, 1]) * rng.uniform(0.3, 1.0)
        confounding = rng.choice([-1, 1], 2) * rng.uniform(0.4, 1.0, 2)
        self.baseline_confounding, self.effect_confounding = confounding * (not self.is_ignorable)
        self.selection_slopes = rng.choice([-1, 1], 3) * rng.uniform(0.5, 1.0, 3)
        # Log odds of a recorded outcome: by arm and exposure, or by compliance type and exposure.
        self.response_log_odds = rng.permutation(np.linspace(0.2, 2.6, 6)).reshape(3, 2)
        self.censoring_rates = rng.uniform(0.015, 0.06, 3)

    def _draw_coefficients(self, rng):
        return {
            "slope": rng.choice([-1, 1]) * rng.uniform(0.3, 0.8),
            "curvature": rng.uniform(-1, 1) * (not self.is_linear),
            "group": rng.uniform(-0.4, 0.4, GROUP_COUNT),
            "block": rng.permutation(np.linspace(-0.5, 0.5, BLOCK_COUNT)),
        }

    def _draw_thresholds(self, rng):
        """By arm, the log odds of uptake at average covariates."""
        centers = {
            "one_sided": [-np.inf, 0.6],
            "two_sided": [-1.6, 0.9],
            "principal_ignorability": [-1.3, 0.9],
            "multi_level": [-1.9, 0.0, 1.9],
            "several_treatments": [-np.inf, 0.9, 0.3],
            "dose": [0.0, 2.4],
            "intermediate": [0.0, 1.6],
            "truncation": [0.3, 1.7],
            "complier_event": [0.3, 1.7],
        }[self.axes.design]
        thresholds = centers + rng.uniform(-0.25, 0.25, 3)[: self.arm_count]
        return thresholds[::-1] if self.lowers_event else thresholds

    @cached_property
    def strata(self):
        """The strata, and unions of strata, whose shares the design identifies."""
        strata = self._list_strata()
        for treatment, name in enumerate(("never_taker", "always_taker") * self.has_noncompliers):
            strata[f"{name}_with_event"] = Stratum(None, 0, fixed_treatment=treatment)
            strata[f"{name}_without_event"] = Stratum(0, None, fixed_treatment=treatment)
        return strata

    def _list_strata(self):
        design, last_arm = self.axes.design, self.arm_count - 1
        if design == "dose":
            return {"complier": Stratum(0, 1)}
        if design == "several_treatments":
            return {f"treatment_{arm}": Stratum(0, arm, (arm, 0)) for arm in (1, 2)}
        if self.has_varying_direction:
            return {
                "always": Stratum(None, RARER_ARM),
                "if_treated": Stratum(RARER_ARM, 1),
                "if_control": Stratum(RARER_ARM, 0),
                "never": Stratum(COMMONER_ARM, None),
            }
        if self.has_intermediate:
            low_arm, high_arm = (1, 0) if self.lowers_event else (0, 1)
            return {
                "always": Stratum(None, low_arm),
                "if_control" if self.lowers_event else "if_treated": Stratum(low_arm, high_arm),
                "never": Stratum(high_arm, None),
            }
        strata = {
            "complier": Stratum(0, last_arm, (last_arm, 0)),
            "never_taker": Stratum(last_arm, None),
        }
        if design != "one_sided":
            strata["always_taker"] = Stratum(None, 0)
        if design == "multi_level":
            strata |= {f"step_{arm}": Stratum(arm - 1, arm, (arm, arm - 1)) for arm in (1, 2)}
        return strata

    @cached_property
    def effect_strata(self):
        """The keys of `strata` that have an effect to estimate."""
        if self.is_truncated:
            return ["always"]
        return [key for key in self.strata if self.is_ignorable or not key.endswith("_taker")]

    @cached_property
    def outcome_resolution(self):
        """The spacing of the outcome's values; 0 if it is continuous."""
        if self.has_binary_outcome or self.has_count_outcome or self.axes.outcome == "ordinal":
            return 1.0
        return ROUNDING_STEP * self.axes.counts * self.outcome_scale

    def _compute_predictor(self, coefficients, x, group, block):
        predictor = coefficients["slope"] * x + coefficients["curvature"] * (np.abs(x) - 0.5)
        block_effect = coefficients["block"][block] if self.axes.assignment == "blocks" else 0
        return predictor + coefficients["group"][group] + block_effect

    def _compute_propensity(self, x, group, block):
        log_odds = np.zeros((self.arm_count, len(x)))
        if self.axes.assignment not in ("pairs", "sites"):
            log_odds += self.arm_log_odds[: self.arm_count, None]
        for arm, coefficients in enumerate(self.assignment_coefficients[1 : self.arm_count], 1):
            if self.axes.assignment == "blocks":
                log_odds[arm] += 1.5 * coefficients["block"][block]
            elif self.axes.assignment == "confounded":
                log_odds[arm] += 1.2 * self._compute_predictor(coefficients, x, group, block)
        return softmax(log_odds, axis=0)

    def _draw_traits(self, rng, person_count):
        """Rows x, resistance to uptake, and an unobserved modifier of the effect."""
        x = rng.uniform(-1, 1, person_count)
        if self.axes.counts:
            x = (np.floor(2 * x) + 0.5) / 2
        return np.array([x, rng.logistic(size=person_count), rng.normal(size=person_count)])

    def _build_people(self, rng, traits, unit):
        x, resistance, modifier = traits
        person_count, assignment = len(x), self.axes.assignment
        group = rng.integers(GROUP_COUNT, size=person_count)
        if assignment == "clusters":
            group = group[unit]
        block = rng.integers(BLOCK_COUNT if assignment == "blocks" else 1, size=person_count)
        unit_effects = np.zeros((3, person_count))
        if assignment in ("clusters", "pairs", "sites"):
            unit_effects = rng.normal(0, [[0.4], [0.4], [0.3]], (3, unit.max() + 1))[:, unit]
        uptake_index, baseline, effect = unit_effects + [
            self._compute_predictor(self.coefficients[predictor], x, group, block)
            for predictor in ("uptake", "baseline", "effect")
        ]

        arms = np.arange(self.arm_count)[:, None]
        log_odds = self.thresholds[:, None] + uptake_index + self.threshold_slope * x * arms / 2
        if self.has_varying_direction:
            log_odds = log_odds.mean(axis=0) + np.diff(self.thresholds) * x * (2 * arms - 1)
        treatment = np.broadcast_to(arms, log_odds.shape)
        uptake = (resistance < log_odds).astype(int)
        if self.has_noncompliers:
            treatment = 1 * (rng.logistic(size=person_count) < [[-1.9], [1.7]] + 0.5 * x)
            # Noncompliers differ from compliers in both the event and the outcome.
            type_shift = 0.7 * (treatment.sum(axis=0) - 1)
            uptake = 1 * (resistance < np.take_along_axis(log_odds, treatment, 0) - type_shift)
            baseline += type_shift
        if self.axes.design == "dose":
            uptake = sum(resistance < log_odds - 1.1 * step for step in range(MAX_DOSE))
        elif self.axes.design == "several_treatments":
            is_redrawn = rng.random(person_count) < 0.5
            second_resistance = np.where(is_redrawn, rng.logistic(size=person_count), resistance)
            uptake[2] = 2 * (second_resistance < log_odds[2])
        exposure = uptake if self.axes.design == "dose" else np.minimum(uptake, 1)

        bounded_resistance = np.tanh(resistance / 2)
        baseline += self.baseline_confounding * bounded_resistance
        effect += self.average_effect + self.effect_confounding * bounded_resistance
        effect += 0.4 * modifier
        if self.is_ignorable:
            intensity = 0.7 * treatment + 0.6 * uptake
            noise_index = treatment
        else:
            intensity = uptake**0.7 * (0.6 if self.axes.design == "dose" else 1.0)
            noise_index = uptake
        noise = np.take_along_axis(
            rng.uniform(1e-12, 1, (noise_index.max() + 1, person_count)), noise_index, axis=0
        )
        outcome = self._compute_outcome(baseline + intensity * effect, noise, x)
        restricted = outcome.clip(max=HORIZON) if self.axes.outcome == "censored_time" else outcome
        propensity = self._compute_propensity(x, group, block)
        terciles = np.digitize(unit_effects[:2], [-0.17, 0.17]) * (assignment != "clusters")
        potential_values = uptake, exposure, expit(log_odds), restricted, outcome
        return People(x, group, block, propensity, *potential_values, [3, 1] @ terciles, treatment)

    def _compute_outcome(self, predictor, uniform_noise, x):
        match self.axes.outcome:
            case "binary":
                return 1.0 * (uniform_noise < expit(predictor))
            case "rare_binary":
                return 1.0 * (uniform_noise < expit(0.6 * predictor - 2.8))
            case "ordinal":
                return 1.0 * np.digitize(predictor + logit(uniform_noise), [-1.2, 0.0, 1.2])
            case "numeric":
                outcome = 3 + predictor + (1 + 0.3 * x) * ndtri(uniform_noise)
            case "skewed":
                outcome = 3 * np.exp(0.4 * predictor + 0.7 * ndtri(uniform_noise))
            case "censored_time":
                outcome = 9 * np.exp(0.5 * predictor) * (-np.log(uniform_noise)) ** 0.75
        if self.has_count_outcome:
            return np.floor(outcome)
        return self.outcome_scale * self._round_up(outcome)

    def _round_up(self, values):
        return ROUNDING_STEP * np.ceil(values / ROUNDING_STEP) if self.axes.counts else values

    def draw_population(self, rng, person_count):
        """Independent people, each in a unit of their own."""
        return self._build_people(
            rng, self._draw_traits(rng, person_count), np.arange(person_count)
        )

    def draw_sample(self, rng, row_count):
        """A study of about `row_count` rows: a whole number of units."""
        unit_size = {
            "clusters": CLUSTER_SIZE,
            "pairs": self.arm_count,
            "sites": min(row_count // SITE_COUNT, MAX_SITE_SIZE),
        }.get(self.axes.assignment, 1)
        row_count -= row_count % unit_size
        unit = np.arange(row_count) // unit_size
        if self.axes.assignment == "clusters":
            # Clusters of unequal size; a size does not depend on the cluster's effects.
            unit = np.unique(rng.choice(unit, row_count), return_inverse=True)[1]
        traits, weight = self._select_traits(rng, row_count)
        people = self._build_people(rng, traits, unit)
        arm = self._assign_arms(rng, people, unit)
        rows = np.arange(row_count)
        is_always, is_never = people.exposure[0] > 0, people.exposure[-1] == 0
        auxiliary = self.draw_auxiliary(rng, people.outcome[arm, rows])
        response_probability = self.compute_response_probability(
            people, arm, people.exposure[arm, rows], is_always + 2 * is_never, auxiliary
        )
        response_variate = rng.random(row_count)
        is_recorded = response_variate < response_probability
        if auxiliary is not None:
            auxiliary[response_variate > 1 - EARLY_DROPOUT_RATE] = np.nan
        censoring = self._draw_censoring(rng, people, arm, people.outcome[arm, rows])
        return Sample(people, unit, weight, arm, auxiliary, is_recorded, *censoring)

    def _select_traits(self, rng, row_count):
        """Rejection sampling whose probability depends on unobserved traits, and its weights."""
        if not self.axes.weights:
            return self._draw_traits(rng, row_count), np.ones(row_count)
        candidates = self._draw_traits(rng, 6 * row_count)
        scores = np.sign(candidates) if self.axes.counts else candidates
        probability = 0.2 + 0.8 * expit(self.selection_slopes @ scores)
        selected = np.flatnonzero(rng.random(len(probability)) < probability)[:row_count]
        return candidates[:, selected], 1 / probability[selected]

    def _assign_arms(self, rng, people, unit):
        variate = rng.random(len(unit))
        if self.axes.assignment == "clusters":
            variate = variate[unit]
        elif self.axes.assignment in ("blocks", "pairs", "sites"):
            # Evenly spaced variates within a block fix the sizes of its arms.
            block = people.block if self.axes.assignment == "blocks" else unit
            sizes = np.bincount(block)
            rank = np.lexsort([variate, block]).argsort() - (sizes.cumsum() - sizes)[block]
            variate = (rank + rng.random(len(sizes))[block]) / sizes[block]
        return (variate > people.propensity.cumsum(axis=0)[:-1]).sum(axis=0)

    def draw_auxiliary(self, rng, outcome):
        """A noisy measurement of the outcome, if missingness depends on one."""
        if self.axes.missingness != "auxiliary":
            return None
        score = np.tanh(outcome / TYPICAL_OUTCOMES[self.axes.outcome] * 2 - 2)
        auxiliary = score + 0.4 * rng.normal(size=len(outcome))
        return auxiliary.round() if self.axes.counts else auxiliary

    def compute_response_probability(self, people, arm, exposure, compliance_type, auxiliary):
        """P(outcome recorded). `compliance_type` is 0 (complier), 1 (always) or 2 (never)."""
        if self.axes.missingness == "none":
            return np.ones(len(arm))
        index = compliance_type if self.axes.missingness == "latent_ignorable" else arm
        predictor = self._compute_predictor(
            self.coefficients["response"], people.x, people.group, people.block
        )
        log_odds = self.response_log_odds[index, np.minimum(exposure, 1)] + predictor
        if auxiliary is None:
            return expit(log_odds)
        # The arms lose opposite ends of their outcomes, so that the biases add.
        log_odds += np.where(arm == 0, -1.0, 1.0) * np.nan_to_num(auxiliary)
        return (1 - EARLY_DROPOUT_RATE) * expit(log_odds)

    def _draw_censoring(self, rng, people, arm, restricted_time):
        if self.axes.outcome != "censored_time":
            return np.full(len(arm), np.inf), np.ones(len(arm))
        rate = np.full(len(arm), self.censoring_rates[0])
        if self.has_dependent_censoring:
            predictor = self._compute_predictor(
                self.coefficients["censoring"], people.x, people.group, people.block
            )
            rate = self.censoring_rates[arm] * np.exp(predictor)
        censoring_time = self._round_up(rng.exponential(1 / rate)).clip(max=FOLLOW_UP_END)
        return censoring_time, np.exp(-rate * (restricted_time - self.outcome_resolution))

    def draw_target(self, rng, row_count):
        """People of a transport's target population, and their survey weights.

        Its density relative to the source population is `compute_target_density`.
        """
        traits = self._draw_traits(rng, 8 * row_count)
        x = traits[0]
        weight = 1.5 + x if self.axes.weights else np.ones(len(x))
        acceptance = compute_target_density(x) / weight
        selected = np.flatnonzero(rng.random(len(x)) < acceptance / acceptance.max())[:row_count]
        return self._build_people(rng, traits[:, selected], np.arange(row_count)), weight[selected]


def compute_target_density(x):
    return np.exp(0.8 * x)
