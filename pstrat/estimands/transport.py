"""A contrast's effect in another population."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.moments import Moment, WeightFunction
from pstrat.estimands.effects import ContrastEstimand
from pstrat.estimands.late import late_draws
from pstrat.estimands.prediction import compute_mean_contrast
from pstrat.estimands.target_population import BayesianBootstrap, TargetPopulation
from pstrat.inference.config import CONFIG
from pstrat.inference.estimates import MomentEstimates, repeat_draws
from pstrat.inference.population import Population
from pstrat.sampling.draws import PaddedRows
from pstrat.sampling.posterior import PredictorDraws
from pstrat.sampling.regression import fit_bart_regression


@dataclass(frozen=True, eq=False)
class TransportedEffect(ContrastEstimand):
    """The quantity "effect": the conditional effect, averaged over a target population.

    It is the model's average over the target, plus an estimate of the model's error among source
    rows that are weighted to resemble the target.

    Attributes
    ----------
    is_among_members : bool
        Whether to average over those who would be in the contrast's strata, not over everyone.
    trim : float
        Target rows whose selection score is above 1 - trim are left out.
    """

    target: TargetPopulation
    is_among_members: bool
    trim: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.trim < 0.5:
            raise ValueError(f"trim must lie between 0 and 0.5, such as 0.05; got {self.trim!r}.")

    # The selection model

    @cached_property
    def _source_means(self) -> np.ndarray:
        """The posterior mean first stage and effect, of shape (2, n_patterns)."""
        return compute_mean_contrast(self.context, self.contrast, self.context.marginal_rows)

    @cached_property
    def member_weights(self) -> np.ndarray:
        """Each source pattern's weight among the contrast's strata."""
        pattern_weights = np.bincount(
            self.context.inputs.pattern_indices, self.context.study.weights
        )
        return self._source_means[0].clip(1e-6) * pattern_weights

    @cached_property
    def selection_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """P(target | x) at the source's patterns and the target's rows, for equal sample sizes."""
        return self._estimate_selection_scores(self.member_weights)

    def _estimate_selection_scores(
        self, source_weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        samples = source_weights, self.target.weights
        size = min(self.member_weights.sum(), self.target.bootstrap.effective_size)
        covariates = np.hstack([self.context.inputs.patterns.raw, self.target.rows.raw])
        is_target = np.repeat([0.0, 1.0], [len(sample) for sample in samples])
        weights = np.concatenate([size * sample / sample.sum() for sample in samples])
        scores = (
            fit_bart_regression(covariates, is_target, weights)
            .predict_mean(covariates)
            .clip(1e-6, 1 - 1e-6)
        )
        return scores[is_target == 0], scores[is_target == 1]

    def _estimate_density_ratio(self) -> np.ndarray:
        """Return the target's density over the source members', at each source pattern.

        A target such as "the over 65s" has a sharp boundary, which a fitted score would smooth. So
        patterns beyond the target's range are excluded first, where they are too many for chance.
        """
        source, target = self.context.inputs.patterns.raw, self.target.rows.raw
        is_beyond = np.vstack([source < target.min(1)[:, None], source > target.max(1)[:, None]])
        beyond_shares = is_beyond @ self.member_weights / self.member_weights.sum()
        is_boundary = (
            beyond_shares * self.target.bootstrap.effective_size > CONFIG.min_boundary_rows
        )
        is_inside = ~is_beyond[is_boundary].any(axis=0)
        scores = self.selection_scores[0]
        is_kept = scores <= 1 - self.trim
        if not is_inside.all() and self.member_weights @ is_inside >= CONFIG.min_members_in_range:
            scores = self._estimate_selection_scores(self.member_weights * is_inside)[0]
            is_kept &= is_inside
        return scores / (1 - scores) * is_kept + 1e-9

    @cached_property
    def is_kept(self) -> np.ndarray:
        """Which of the target's rows `trim` keeps."""
        is_kept = self.selection_scores[1] <= 1 - self.trim
        if not is_kept.any():
            raise ValueError(f"trim={self.trim:g} leaves no row of the target. Lower it.")
        return is_kept

    def build_population(self) -> Population:
        """Weight the source so that its members resemble the target, or the target's members."""
        ratio = self._estimate_density_ratio()
        if self.is_among_members:
            ratio = ratio * self._source_means[0].clip(1e-6)
        ratio = ratio[self.context.inputs.pattern_indices]
        # Truncation at the square root of the rows bounds the variance (Ionides 2008).
        weights = ratio.clip(max=ratio.mean() * np.sqrt(len(ratio)))
        return Population(importance_weights=weights, extra_row_count=self._target_rows.n_rows)

    # The model's average over the target

    @cached_property
    def _target_rows(self) -> PaddedRows:
        return self.context.posterior.prepare_rows(self.target.rows)

    def _average_target(self, predictors: PredictorDraws, weights: np.ndarray) -> np.ndarray:
        contrast = self.context.design.evaluate_contrast(predictors, self.contrast)
        first_stage = contrast.first_stage if self.is_among_members else 1.0
        return late_draws(
            first_stage, predictors.broadcast_values(contrast.effect), 0.0, weights * self.is_kept
        )

    @cached_property
    def _target_draws(self) -> dict[str, np.ndarray]:
        """Draws of the "error" from sampling the target, and of the effect's "spread" within it."""
        context, target = self.context, self.target
        source = BayesianBootstrap.from_rows(
            context.inputs.pattern_indices, context.study.weights, context.study.cluster
        )

        def bootstrap_target(predictors: PredictorDraws) -> dict[str, np.ndarray]:
            rng, draw_count = predictors.create_rng(), predictors.shape[0]
            weights = target.bootstrap.draw_weights(rng, draw_count)
            if target.imputation is not None:  # The donors are a sample too.
                source_weights = source.draw_weights(rng, draw_count)
                weights = target.imputation.distribute_weights(
                    weights, source_weights, source.totals
                )
            effects = predictors.broadcast_values(
                context.design.evaluate_contrast(predictors, self.contrast).effect
            )
            average = self._average_target(predictors, target.weights)
            variance = np.average(
                (effects - average[:, None]) ** 2, 1, target.weights * self.is_kept
            )
            # Rounding error must not count as spread where all effects are equal.
            spread = np.sqrt(variance) * (np.ptp(effects, axis=1) > 0)
            return {"error": self._average_target(predictors, weights) - average, "spread": spread}

        posterior = context.thin_posterior(CONFIG.interval_budget, self._target_rows.n_rows)
        return posterior.map_chunks(bootstrap_target, self._target_rows)

    @property
    def effect_spread(self) -> float:
        """The standard deviation of the modelled effects within the target."""
        return float(self._target_draws["spread"].mean() * self.context.family.mean_units[1])

    # The estimand

    @cached_property
    def _fitted_effect_moment(self) -> Moment:
        fitted_effects = WeightFunction(self._source_means[1][self.context.inputs.pattern_indices])
        return self.contrast_moments.denominator.with_weight_function(fitted_effects)

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        return [*self.contrast_moments, self._fitted_effect_moment]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        denominator, treated, control = self.get_contrast_draws(estimates)
        unit = self.context.get_response_unit(self._fitted_effect_moment.response)
        # Centring on the fitted effects removes the error from having sampled the source's rows.
        residual = treated - control - estimates[self._fitted_effect_moment] * unit
        correction = estimates.compute_ratio(residual.subtract_model(), denominator)

        def average_target(predictors: PredictorDraws) -> dict[str, np.ndarray]:
            return {"effect": self._average_target(predictors, self.target.weights)}

        averages = estimates.posterior.map_chunks(average_target, self._target_rows)["effect"]
        draw_count = len(correction)
        target_errors = repeat_draws(self._target_draws["error"], draw_count)
        effect = (
            repeat_draws(averages, draw_count)
            + correction[:, 0]
            + target_errors
            - target_errors.mean()
        )
        return {"effect": self.context.family.mean_units[1] * effect[:, None]}


def bound_modifier_bias(gamma: np.ndarray, modifier_sd: float) -> np.ndarray:
    """Return the Cauchy-Schwarz bound on the bias, for a density ratio within a factor `gamma`."""
    return modifier_sd * (gamma - 1) / np.sqrt(gamma)


def find_tipping_gamma(bias: float, modifier_sd: float) -> float:
    """Invert `bound_modifier_bias`."""
    ratio = bias / modifier_sd
    return float((ratio + np.sqrt(ratio**2 + 4)) ** 2 / 4)
