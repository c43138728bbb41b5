"""The terms of a BART component."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pstrat.designs.strata import Strata
from pstrat.model.columns import ComponentFeatures, GroupingFactorRef
from pstrat.model.components import BART
from pstrat.model.families import LOG_ODDS, Family, Mean
from pstrat.model.priors import (
    Prior,
    build_log_half_normal_prior,
    build_log_half_t_prior,
    build_log_rayleigh_t_prior,
    build_normal_prior,
)
from pstrat.model.terms import SINGLE_PREDICTOR, Coefficient, ForestPrior, LevelEffects, Term


class TermRole(NamedTuple):
    """The prior settings of one kind of term. Scales are in log odds; see `ForestPrior`.

    `tree_multiplier` multiplies the default number of trees. `max_linear_scale` limits the
    forest's scale under any link but the logit, in that link's units.
    """

    scale: float
    slope_scale: float
    tree_multiplier: float
    n_ridges: int
    slope_scale_ratio: float = 0.0
    sigmoid_probability: float = 0.0
    max_linear_scale: float = 3.0
    leaf_df: float = 0.0


STRATUM = TermRole(scale=1.0, slope_scale=0.5, tree_multiplier=0.6, n_ridges=0)
#: The treatment's effect on the log odds of an event, which is shrunk towards one direction.
EVENT_SHIFT = TermRole(scale=0.5, slope_scale=0.5, tree_multiplier=0.6, n_ridges=0)
BASELINE = TermRole(scale=1.0, slope_scale=0.5, tree_multiplier=2.0, n_ridges=6)
#: With `slope_scale_ratio=0`, weak nonlinearity is fitted as linear and intervals are too narrow.
EFFECT = TermRole(
    scale=0.5,
    slope_scale=0.3,
    tree_multiplier=1.0,
    n_ridges=8,
    slope_scale_ratio=0.2,
    sigmoid_probability=0.5,
    leaf_df=2.0,
)
#: With a larger limit, the few trees interpolate the outliers of a small cell, and do not mix.
DEVIATION = TermRole(
    scale=0.3, slope_scale=0.3, tree_multiplier=0.4, n_ridges=0, max_linear_scale=0.4
)
LOG_SIGMA = TermRole(scale=0.3, slope_scale=0.3, tree_multiplier=0.0, n_ridges=0)

#: The prior standard deviation of an intercept, on the link scale of a standardised outcome.
INTERCEPT_SD = 2.0
#: The scale of the logistic distribution relative to the standard normal.
_LOGISTIC_SCALE = 1.7
#: The upper limit of a forest's scale, for the logit link.
_MAX_LOGIT_SCALE = 10.0
#: A higher noise floor shows outliers, which trees with t leaves would isolate, and not mix.
_MAX_T_LEAF_NOISE_FLOOR = 0.1
#: The mean number of rows per level that level effects need in terms other than the baseline.
MIN_ROWS_PER_LEVEL = 10


class TermTemplate(NamedTuple):
    """A term to build: its name, its role and the predictors that it adds to."""

    name: str
    role: TermRole
    predictors: tuple[str, ...]


def list_shared_terms(strata: Strata, reference: int) -> list[TermTemplate]:
    """Decompose the means into a baseline, effects and deviations, each shrunk separately.

    Candidates are considered in that order, and kept if they raise the rank of the matrix that
    maps terms to means. Deviations are from the stratum with index `reference`.
    """

    def select_labels(pairs: list[tuple[int, int]]) -> tuple[str, ...]:
        selected = {strata.mean_labels[s][arm] for s, arm in pairs}
        return tuple(label for label in strata.labels if label in selected)

    # With several arms, strata are weakly identified, and large steps can prevent mixing.
    effect = (
        EFFECT if len(strata.arms) == 2 else EFFECT._replace(sigmoid_probability=0.0, leaf_df=0.0)
    )
    stratum_arm_pairs = [(s, arm) for s in range(len(strata)) for arm in strata.arms]
    candidates = [TermTemplate("baseline", BASELINE, strata.labels)]
    exposure = {(s, arm): strata.exposures[s][arm] for s, arm in stratum_arm_pairs}
    for k in range(1, max(exposure.values()) + 1):
        name = "effect" if max(exposure.values()) == 1 else f"effect_{k}"
        candidates.append(
            TermTemplate(
                name,
                effect,
                select_labels([item for item in stratum_arm_pairs if exposure[item] == k]),
            )
        )
    other_strata = [s for s in range(len(strata)) if s != reference]
    if strata.has_joint_uptake:  # Noncompliers are listed last, and need their own deviations.
        other_strata.reverse()
    for s in other_strata:
        stratum_labels = select_labels([(s, arm) for arm in strata.arms])
        candidates.append(TermTemplate(f"{strata.names[s]}_deviation", DEVIATION, stratum_labels))
    for s in [*other_strata, reference]:
        for arm in reversed(strata.arms):
            name = f"{strata.names[s]}_effect" + (
                f"_{arm}" if len(strata.arms) > 2 or not arm else ""
            )
            candidates.append(TermTemplate(name, effect, select_labels([(s, arm)])))
    templates: list[TermTemplate] = []
    for candidate in candidates:
        incidence = [
            [label in item.predictors for label in strata.labels]
            for item in (*templates, candidate)
        ]
        if np.linalg.matrix_rank(np.array(incidence, float)) > len(templates):
            templates.append(candidate)
    return templates


def compute_default_tree_count(n_rows: int) -> int:
    """Return from 10 to 30 trees, in proportion to the cube root of `n_rows`."""
    return int(np.clip(round(1.4 * n_rows ** (1 / 3)), 10, 30))


def build_scale_prior(width: float, slope_scale_ratio: float, limit: float) -> Prior:
    """Return the prior of a forest's log scale, where the scale is at most `limit`."""
    # A nonzero `slope_scale_ratio` favours scales near 0, where the Rayleigh density vanishes.
    build_prior = build_log_rayleigh_t_prior if slope_scale_ratio else build_log_half_t_prior
    return build_prior(width, limit)


def add_dense_slopes(term: Term, feature_names: dict[int, str]) -> Term:
    """Give `term` a coefficient for each feature index in `feature_names` that has none.

    HMC updates coefficients jointly, so collinear ones mix, which a forest's slopes do not.
    """
    present, unit = {c.feature_index for c in term.coefficients}, term.coefficients[0].unit
    prior = build_normal_prior(0, 1.0)
    slopes = [
        Coefficient(name, prior, j, unit) for j, name in feature_names.items() if j not in present
    ]
    return replace(term, coefficients=(*term.coefficients, *slopes))


@dataclass(frozen=True, eq=False)
class BARTTermBuilder:
    """Builds the terms of a BART component."""

    bart: BART
    features: ComponentFeatures
    n_rows: int

    def build_variance_terms(self, submodel: str) -> list[Term]:
        """Build the term by which log sigma depends on the features, if the component has one."""
        if not (self.bart.shared and self.bart.engine == "numba" and self.features.indices):
            return []
        # Use `n_trees=0`: variance trees isolate outliers and prevent mixing.
        forest = replace(
            self._build_forest_prior(LOG_SIGMA, is_logit=True), n_trees=0, scale_prior=None
        )
        return [Term("spread", submodel, (SINGLE_PREDICTOR,), (), forest=forest, component="BART")]

    def build_term(self, submodel: str, template: TermTemplate, family: Family = LOG_ODDS) -> Term:
        bart, features, is_logit = self.bart, self.features, family.link == "logit"
        base_scale = bart.prior_scale / (1 if is_logit else _LOGISTIC_SCALE)
        shift, unit = family.coefficient_units
        centre, shift = (family.location, shift) if template.role is BASELINE else (0.0, 0.0)
        intercept = build_normal_prior(centre, bart.prior_scale * INTERCEPT_SD)
        coefficients = [Coefficient("Intercept", intercept, 0, unit, shift)]
        if bart.shared and template.role is BASELINE:
            coefficients += [
                Coefficient(
                    features.names[j], build_normal_prior(0, base_scale), features.indices[j], unit
                )
                for j in features.confounder_indices
            ]
        level_effects = [
            LevelEffects(
                factor.name,
                factor.factor_index,
                factor.n_levels,
                build_log_half_normal_prior(base_scale * template.role.scale),
            )
            for factor in features.groupings
            if self._has_level_effects(factor, template.role)
        ]
        role = template.role
        if isinstance(family, Mean) and family.noise_floor > _MAX_T_LEAF_NOISE_FLOOR:
            role = role._replace(leaf_df=0.0)
        forest = self._build_forest_prior(role, is_logit) if features.indices else None
        return Term(
            template.name,
            submodel,
            template.predictors,
            (*coefficients,),
            (*level_effects,),
            forest,
            "BART",
        )

    def _has_level_effects(self, factor: GroupingFactorRef, role: TermRole) -> bool:
        if role is BASELINE or role is DEVIATION:
            return role is BASELINE
        has_enough_rows = self.n_rows >= MIN_ROWS_PER_LEVEL * factor.n_levels
        return has_enough_rows and (role is STRATUM or not factor.is_cluster)

    def _build_forest_prior(self, role: TermRole, is_logit: bool) -> ForestPrior:
        bart, feature_indices = self.bart, self.features.indices
        base_scale = bart.prior_scale / (1 if is_logit else _LOGISTIC_SCALE)
        if not bart.shared:
            scale = base_scale * 1.5 * _LOGISTIC_SCALE
            return ForestPrior(
                bart.n_trees or 20,
                feature_indices=feature_indices,
                alpha=bart.alpha,
                beta=bart.beta,
                concentration=1e9,
                scale=scale,
                engine=bart.engine,
            )
        limit = bart.prior_scale * (_MAX_LOGIT_SCALE if is_logit else role.max_linear_scale)
        if bart.engine != "numba":
            return ForestPrior(
                bart.n_trees or 20,
                feature_indices=feature_indices,
                alpha=bart.alpha,
                beta=bart.beta,
                concentration=1e9,
                scale=base_scale * role.scale,
                engine=bart.engine,
            )
        return ForestPrior(
            n_trees=bart.n_trees
            or round(role.tree_multiplier * compute_default_tree_count(self.n_rows)),
            feature_indices=feature_indices,
            alpha=bart.alpha,
            beta=bart.beta,
            concentration=4 * np.sqrt(len(feature_indices)),
            scale=base_scale * role.scale,
            scale_prior=build_scale_prior(base_scale * role.scale, role.slope_scale_ratio, limit),
            slope_scale=base_scale * role.slope_scale,
            slope_sparsity=max(1, 0.15 * len(feature_indices)),
            has_delayed_warmup=role is DEVIATION or role is LOG_SIGMA,
            n_ridges=min(role.n_ridges, self.features.n_nonbinary),
            slope_scale_ratio=role.slope_scale_ratio,
            sigmoid_probability=role.sigmoid_probability,
            leaf_df=role.leaf_df,
        )
