"""The terms of a GLM component, with the user's priors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pstrat.model.bart_terms import INTERCEPT_SD, MIN_ROWS_PER_LEVEL
from pstrat.model.columns import ComponentFeatures
from pstrat.model.components import GLM, PRIOR_ARGUMENTS
from pstrat.model.families import Family
from pstrat.model.priors import Prior, build_log_half_normal_prior, build_normal_prior
from pstrat.model.terms import MISSINGNESS, Coefficient, LevelEffects, Term


def select_prior(priors: Any, *keys: Any) -> Prior | None:
    """Return `priors` itself or, if it is a dict, its entry for the first of `keys` that it has."""
    if isinstance(priors, Mapping):
        return next((priors[key] for key in keys if key in priors), None)
    return priors


@dataclass(frozen=True, eq=False)
class GLMTermBuilder:
    """Builds the terms of a GLM component."""

    glm: GLM
    features: ComponentFeatures

    def build_term(
        self, submodel: str, name: str, predictors: tuple[str, ...], family: Family
    ) -> Term:
        """Build a linear term with an intercept, the features' coefficients and level effects."""
        glm, features = self.glm, self.features
        shift, unit = family.coefficient_units
        probability = select_prior(glm.probability, name)
        user_prior = probability.apply_logit() if probability else select_prior(glm.intercept, name)
        prior = (
            user_prior.apply_standardisation(shift, unit)
            if user_prior
            else build_normal_prior(family.location, INTERCEPT_SD)
        )
        coefficients = [
            Coefficient("Intercept", prior.scale_about_median(glm.prior_scale), 0, unit, shift)
        ]

        # The predictor's prior standard deviation is independent of the number of covariates.
        predictor_sd = {"logit": 2.5, "identity": 2.5, "probit": 1.5, "cloglog": 1.5}.get(
            family.link, 1
        )
        if submodel == MISSINGNESS:
            # A stratum's response rate is identified only by a difference between cells. Wider
            # slopes put it near 0 by chance, where the stratum's mean outcome is unconstrained.
            predictor_sd = 1
        default_prior = build_normal_prior(
            0, predictor_sd / np.sqrt(max(len(set(features.sources)), 1))
        )
        default_prior = default_prior.scale_about_median(glm.prior_scale)
        for j, (label, source) in enumerate(zip(features.names, features.sources, strict=True)):
            user_prior = select_prior(
                glm.coefficients, (name, label), (name, source), label, source
            )
            coefficient_unit = unit / features.units[j]
            prior = (
                user_prior.apply_standardisation(unit=coefficient_unit).scale_about_median(
                    glm.prior_scale
                )
                if user_prior
                else default_prior
            )
            coefficients.append(Coefficient(label, prior, features.indices[j], coefficient_unit))
        return Term(
            name, submodel, predictors, tuple(coefficients), self._build_level_effects(name, unit)
        )

    def share_small_levels(self, terms: list[Term], n_rows: int) -> list[Term]:
        """Move the effects of blocks and categories with few rows per level to one shared term.

        With its own effects, a predictor has about one row per level. It then interpolates those
        rows, and its sigma collapses. The user's random intercepts stay in every predictor.
        """
        small_factor_indices = {
            factor.factor_index
            for factor in self.features.groupings
            if n_rows < MIN_ROWS_PER_LEVEL * factor.n_levels
        }

        def select_effects(term: Term, is_small: bool) -> tuple[LevelEffects, ...]:
            return tuple(
                effects
                for effects in term.level_effects
                if (effects.factor_index in small_factor_indices) == is_small
            )

        if not (shared_effects := select_effects(terms[0], is_small=True)):
            return terms
        predictors = tuple(label for term in terms for label in term.predictors)
        return [
            *(replace(term, level_effects=select_effects(term, is_small=False)) for term in terms),
            Term("shared", terms[0].submodel, predictors, (), shared_effects),
        ]

    def _build_level_effects(self, predictor: str, unit: float) -> tuple[LevelEffects, ...]:
        features = self.features
        level_effects: list[LevelEffects] = []
        sites = {factor.name: factor for factor in features.sites}
        user_prior = select_prior(self.glm.site_sd, predictor)
        for site, covariate in self.glm.random_terms:
            name = "site" + _format_suffix(list(sites).index(site))
            sd_prior = (
                user_prior.apply_standardisation(unit=unit).apply_log()
                if user_prior
                else build_log_half_normal_prior(1.0)
            )
            feature_index, coefficient_unit = 0, unit
            if covariate is not None:
                j = self._get_feature_index(covariate)
                slope_count = sum(
                    effects.name.startswith(f"{name}_slope") for effects in level_effects
                )
                name, sd_prior = (
                    f"{name}_slope{_format_suffix(slope_count)}",
                    build_log_half_normal_prior(0.5),
                )
                feature_index, coefficient_unit = features.indices[j], unit / features.units[j]
            factor = sites[site]
            level_effects.append(
                LevelEffects(
                    name,
                    factor.factor_index,
                    factor.n_levels,
                    sd_prior,
                    feature_index,
                    coefficient_unit,
                )
            )
        for k, factor in enumerate(g for g in features.groupings if not g.is_cluster):
            sd_prior = build_log_half_normal_prior(1.0)
            name = "level" + _format_suffix(k)
            level_effects.append(
                LevelEffects(name, factor.factor_index, factor.n_levels, sd_prior, 0, unit)
            )
        return tuple(level_effects)

    def _get_feature_index(self, covariate: str) -> int:
        if covariate not in self.features.names:
            raise ValueError(
                f"random_slopes names {covariate!r}, which is not a numeric covariate of this "
                f"component. It has {list(self.features.names)}."
            )
        return self.features.names.index(covariate)

    def check_priors(self, submodel: str, predictors: tuple[str, ...], family: Family) -> None:
        """Raise ValueError if the user gave a prior for a parameter that the submodel lacks."""
        glm, features = self.glm, self.features
        covariates = list(dict.fromkeys([*features.names, *features.sources]))
        pairs = [(predictor, name) for predictor in predictors for name in covariates]
        for argument in PRIOR_ARGUMENTS:
            priors = getattr(glm, argument)
            valid_keys = covariates if argument == "coefficients" else list(predictors)
            for key in priors if isinstance(priors, Mapping) else ():
                if key not in valid_keys and not (argument == "coefficients" and key in pairs):
                    raise ValueError(
                        f"{argument} has a prior for {key!r}, which the {submodel} model lacks. "
                        f"It has the predictors {list(predictors)} and the covariates "
                        f"{covariates}."
                    )
        if glm.probability is not None and family.link != "logit":
            raise ValueError(
                "probability is for strata and binary outcomes with the logit link, but the "
                f"{submodel} model has the link {family.link!r}. Use intercept instead."
            )
        if glm.dispersion is not None and family.shape is None:
            raise ValueError(f"This {submodel} model has no dispersion. Leave that prior out.")
        if isinstance(glm.dispersion, Mapping) and not family.is_mixture:
            raise ValueError(
                "family='mean' has a sigma per cell, not per mean, but dispersion has priors for "
                f"{list(glm.dispersion)}. Give one prior."
            )


def _format_suffix(index: int) -> str:
    return str(index + 1) if index else ""
