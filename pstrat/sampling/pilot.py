"""Adaptation of the forests' priors to a table, from one short pilot chain.

A tree mixes if the data cannot resolve a single leaf, so that other trees can replace it. That
depends on a forest's information ratio: a leaf's prior variance, times the sum of the rows' noise
precisions. It is large if the covariates predict the outcome closely, or if some rows have almost
no noise, as at an outcome's minimum. Such a model gets more and smaller trees, and a noise floor.
A forest of log odds has no noise floor, so its scale is limited: always for the strata, and for an
outcome if it nearly separates the rows. A component whose prior the user has set is not changed.
"""

from dataclasses import dataclass, replace

import numpy as np

from pstrat.data.groupings import is_constant_within
from pstrat.designs.moments import DOSE, OUTCOME
from pstrat.model.arithmetic import NUMPY
from pstrat.model.bart_terms import DEVIATION, add_dense_slopes, build_scale_prior
from pstrat.model.components import BART, Component
from pstrat.model.families import Bernoulli, Mean
from pstrat.model.features import Feature, find_unique_rows, fit_feature
from pstrat.model.likelihood import Likelihood, Predictors
from pstrat.model.specification import ModelSpecification
from pstrat.model.terms import STRATA, Term, get_variance_submodel
from pstrat.sampling.chain import Chain
from pstrat.sampling.draws import Draws, PaddedRows
from pstrat.sampling.packing import PackedModel

#: With more rows, additional trees cost more time than they save.
_MAX_ROWS = 5000
_PILOT_SWEEPS, _PILOT_DRAWS, _PILOT_THIN = 120, 8, 5
#: Chains mix slowly above this information ratio, or above this ratio of the rows' mean noise
#: precision to the precision of the pooled residuals.
_MAX_INFORMATION_RATIO, _MAX_PRECISION_RATIO = 100.0, 2.0
#: They also do if outliers have already raised the noise floor above this.
_MAX_OUTLIER_FLOOR = 0.05
#: The information ratio at which trees are added, and at which the noise floor is raised further.
_TREE_INFORMATION_RATIO, _FLOOR_INFORMATION_RATIO = 10.0, 200.0
_MAX_BASELINE_TREES, _MAX_OTHER_TREES, _MAX_SCALE = 200, 60, 1.0
#: The least noise floor of an adapted model, for an outcome that is an exact function.
_MIN_FLOOR = 0.02
#: The noise floor, relative to the standard deviation of the pooled residuals.
_FLOOR_RATIO = 1.0
#: Least squares needs this many rows per column, and must leave at most this share of the
#: outcome's standard deviation, for the outcome to count as linear.
_MIN_ROWS_PER_SLOPE, _MAX_LINEAR_RESIDUAL_SD = 10, 0.5
#: Its residuals must also be smaller than the pilot's by this factor or, if the chains mix slowly,
#: larger by at most this factor.
_LINEAR_MARGIN = 1.1
#: A deviation's scale is at most this multiple of the pilot's, or else the noise floor. Its trees
#: otherwise alternate slowly between a scale near 0 and one that isolates outliers.
_DEVIATION_SCALE_MARGIN = 2.0
#: Rows count as copies if a distinct row has this many on average, there are this many distinct
#: rows, and at most this share of the outcome's variance is within them.
_MIN_REPLICATION, _MIN_DISTINCT_ROWS, _MAX_REPLICATE_VARIANCE = 1.2, 100, 0.01
#: With copies, the scale limit of a forest of log odds is divided by their number, down to this.
_MIN_LOG_ODDS_SCALE_LIMIT = 0.4
#: A forest of log odds with a scale of 1 gets no further trees below this many rows for each.
_MIN_ROWS_PER_TREE = 50


@dataclass(frozen=True)
class LogOddsRule:
    """The adaptation of a submodel's forests of log odds.

    If any of the pilot's scales exceeds `scale_threshold`, each forest gets `tree_multiplier`
    times its trees and a scale of at most `max_scale`.
    """

    scale_threshold: float
    max_scale: float
    tree_multiplier: int


_STRATA_RULE = LogOddsRule(scale_threshold=0.0, max_scale=1.0, tree_multiplier=3)
_BINARY_RULE = LogOddsRule(scale_threshold=1.5, max_scale=3.0, tree_multiplier=2)


@dataclass(frozen=True)
class NoiseSummary:
    """The outcome's noise in a pilot chain, in standardised units.

    Attributes
    ----------
    residual_sd : float
        The root mean square of the outcome's residuals.
    precision : float
        The mean over the rows of the inverse noise variance.
    total_weight : float
        The likelihood weight of the rows that have an outcome.
    """

    residual_sd: float
    precision: float
    total_weight: float


def floor_level_dose_noise(specification: ModelSpecification) -> ModelSpecification:
    """Give a dose that is constant within the levels of a grouping factor a noise floor of 1.

    The level effects would otherwise interpolate it, and its sigma would fall to the prior's lower
    bound. No other term of the dose could then move. This case needs no pilot chain.
    """
    layout, factors = specification.layout, specification.inputs.grouping_factors
    family, dose = layout.responses.get(DOSE), specification.study.treatment
    if not isinstance(family, Mean) or specification.uncorrected_reason:
        return specification
    if not any(
        is_constant_within(dose, factors[effects.factor_index].grouping.codes)
        for term in layout.terms
        if term.submodel == DOSE and term.component == "BART"
        for effects in term.level_effects
    ):
        return specification
    responses = layout.responses | {DOSE: replace(family, noise_floor=max(family.noise_floor, 1.0))}
    return replace(specification, layout=replace(layout, responses=responses))


def estimate_replication(specification: ModelSpecification) -> float:
    """Return the mean number of copies of a row that has an outcome, or 1 if rows are distinct.

    Rows that share a cell and a covariate pattern usually show the noise. If they also share their
    outcome, as with `counts`, the likelihood is greatest where the forests interpolate them.
    """
    rows = np.flatnonzero(_get_outcome_weights(specification))
    keys = [specification.cell_indices[rows], specification.inputs.pattern_indices[rows]]
    groups, source_rows = find_unique_rows(keys, len(rows))
    replication = len(rows) / max(len(source_rows), 1)
    if replication < _MIN_REPLICATION or len(source_rows) < _MIN_DISTINCT_ROWS:
        return 1.0
    outcome = specification.rows.outcome[rows]
    deviations = outcome - (np.bincount(groups, outcome) / np.bincount(groups))[groups]
    variance = deviations @ deviations / (len(rows) - len(source_rows))
    return replication if variance < _MAX_REPLICATE_VARIANCE * outcome.var() else 1.0


def is_adaptable(specification: ModelSpecification, replication: float) -> bool:
    """Return whether the outcome has the default forests, family and link, on few rows."""
    family = specification.layout.family
    return (
        (isinstance(family, Mean) or (isinstance(family, Bernoulli) and family.link == "logit"))
        and has_default_outcome_forests(specification)
        and specification.study.n_obs <= _MAX_ROWS * replication
    )


def has_default_outcome_forests(specification: ModelSpecification) -> bool:
    """Return whether the outcome of a model with strata has forests whose priors may change."""
    layout = specification.layout
    return (
        _has_default_forests(specification.components[1])
        and not layout.pymc_bart_term_indices
        and DOSE not in layout.responses
        and any(term.forest for term in layout.terms if term.submodel == OUTCOME)
    )


def _has_default_forests(component: Component) -> bool:
    return (
        isinstance(component, BART)
        and component.engine == "numba"
        and component.n_trees is None
        and not component.has_custom_priors
    )


def run_pilot(packed: PackedModel) -> Draws:
    """Run one chain with a fixed seed, so that the model does not depend on a fit's seed."""
    chain = Chain(packed, _PILOT_SWEEPS, np.random.default_rng(0))
    chain.warm_up(_PILOT_SWEEPS)
    return chain.draw_samples(_PILOT_DRAWS, _PILOT_THIN)


def adapt_specification(
    specification: ModelSpecification, draws: Draws, patterns: PaddedRows, replication: float
) -> ModelSpecification:
    """Return `specification` with priors under which its chains should mix.

    `draws` are the pilot's, and `patterns` holds the features of the study's covariate patterns.
    The pilot's likelihood weights must have been divided by `replication`.
    """
    layout = specification.layout
    scales = dict(zip(layout.forest_term_indices, draws.scales.mean(axis=0).tolist(), strict=True))
    outcome_scales, strata_scales = (
        {t: scale for t, scale in scales.items() if layout.terms[t].submodel == submodel}
        for submodel in (OUTCOME, STRATA)
    )
    if isinstance(layout.family, Mean):
        noise = summarize_noise(specification, draws, patterns)
        adapted = _adapt_numeric_outcome(specification, outcome_scales, noise, replication)
    else:
        adapted = _adapt_log_odds(specification, outcome_scales, _BINARY_RULE, replication)
    if _has_default_forests(specification.components[0]):
        adapted = _adapt_log_odds(adapted, strata_scales, _STRATA_RULE, replication)
    return adapted


def _adapt_log_odds(
    specification: ModelSpecification,
    scales: dict[int, float],
    rule: LogOddsRule,
    replication: float,
) -> ModelSpecification:
    if replication == 1 and max(scales.values(), default=0.0) <= rule.scale_threshold:
        return specification
    terms = list(specification.layout.terms)
    max_scale = max(rule.max_scale / replication, _MIN_LOG_ODDS_SCALE_LIMIT)
    factors = specification.inputs.grouping_factors
    max_tree_count = round(max_scale**2 * specification.study.n_obs / _MIN_ROWS_PER_TREE)
    for t in scales:
        if replication > 1 and terms[t].submodel == STRATA:
            # Copies share their uptake, which the model would take for a cluster's effect.
            level_effects = [
                e for e in terms[t].level_effects if factors[e.factor_index].role != "cluster"
            ]
            terms[t] = replace(terms[t], level_effects=tuple(level_effects))
        tree_count = min(rule.tree_multiplier * _count_trees(terms[t]), max_tree_count)
        terms[t] = _shrink_leaves(terms[t], tree_count, max_scale)
    return replace(specification, layout=replace(specification.layout, terms=tuple(terms)))


def summarize_noise(
    specification: ModelSpecification, draws: Draws, patterns: PaddedRows
) -> NoiseSummary:
    layout, rows = specification.layout, specification.rows
    assert isinstance(layout.family, Mean)
    values = [
        value if value.shape[1] == 1 else value[:, specification.inputs.pattern_indices]
        for value in draws.evaluate_terms(layout, patterns)
    ]
    predictors, weights = Predictors(layout, values, NUMPY), _get_outcome_weights(specification)
    variances = layout.family.compute_variance(predictors.compute_log_sigma(OUTCOME, rows), NUMPY)
    residuals = rows.outcome - Likelihood(predictors, rows).cell_mean
    return NoiseSummary(
        residual_sd=float(np.sqrt(np.average(np.mean(residuals**2, axis=0), weights=weights))),
        precision=float(np.average(np.mean(1 / variances, axis=0), weights=weights)),
        total_weight=float(weights.sum()),
    )


def _adapt_numeric_outcome(
    specification: ModelSpecification,
    scales: dict[int, float],
    noise: NoiseSummary,
    replication: float,
) -> ModelSpecification:
    layout, family = specification.layout, specification.layout.family
    assert isinstance(family, Mean)
    terms, features = list(layout.terms), specification.features
    leaf_variance = max(scale**2 / _count_trees(terms[t]) for t, scale in scales.items())
    total_weight = noise.total_weight / replication
    mixes_slowly = (
        leaf_variance * noise.precision * total_weight > _MAX_INFORMATION_RATIO
        or family.noise_floor > _MAX_OUTLIER_FLOOR
        or replication > 1
        # The pseudo-values of rows that outlast the horizon have almost no noise.
        or specification.study.event is not None
        or noise.precision * noise.residual_sd**2 > _MAX_PRECISION_RATIO
    )
    baseline_index = min(scales)
    unclipped = _remove_winsorization(specification, terms[baseline_index])
    linear_sd, linear_floor = _fit_least_squares(specification, list(unclipped.values()))
    margin = _LINEAR_MARGIN if mixes_slowly else 1 / _LINEAR_MARGIN
    is_linear = linear_sd < min(margin * noise.residual_sd, _MAX_LINEAR_RESIDUAL_SD)
    if not (mixes_slowly or is_linear):
        return specification

    scales = {t: min(scale, _MAX_SCALE) for t, scale in scales.items()}
    if is_linear:
        # Trees would otherwise approximate the slopes beyond the winsorization limits.
        features = tuple(unclipped.get(j, feature) for j, feature in enumerate(features, start=1))
        names = {j: specification.inputs.names[f.source_index] for j, f in unclipped.items()}
        terms[baseline_index] = add_dense_slopes(terms[baseline_index], names)
        for t in scales:  # Trees that start with the slopes take a part of the trend, and keep it.
            terms[t] = _delay_warm_up(terms[t])
        scales = {t: min(scale, linear_sd) for t, scale in scales.items()}
        noise_floor = max(linear_floor, _FLOOR_RATIO * linear_sd)
    else:
        noise_floor = max(family.noise_floor, _FLOOR_RATIO * noise.residual_sd)
    min_precision = _FLOOR_INFORMATION_RATIO * _MAX_BASELINE_TREES / total_weight
    noise_floor = max(noise_floor, max(scales.values()) / np.sqrt(min_precision), _MIN_FLOOR)
    for t, scale in scales.items():
        tree_count = scale**2 * total_weight / noise_floor**2 / _TREE_INFORMATION_RATIO
        max_tree_count = _MAX_BASELINE_TREES if t == baseline_index else _MAX_OTHER_TREES
        max_scale = _MAX_SCALE
        if terms[t].name.endswith("_deviation"):
            max_scale = max(_DEVIATION_SCALE_MARGIN * scale, noise_floor)
            max_scale = min(max_scale, DEVIATION.max_linear_scale)
        terms[t] = _shrink_leaves(terms[t], min(round(tree_count), max_tree_count), max_scale)
    if is_linear and linear_sd < _MIN_FLOOR:  # There is no noise whose variance could be modelled.
        terms = [term for term in terms if term.submodel != get_variance_submodel(OUTCOME)]
    noise_floor *= np.sqrt(replication)  # All copies of a row then have the precision of one.
    responses = layout.responses | {OUTCOME: replace(family, noise_floor=round(noise_floor, 2))}
    layout = replace(layout, responses=responses, terms=tuple(terms))
    return replace(specification, features=features, layout=layout)


def _get_outcome_weights(specification: ModelSpecification) -> np.ndarray:
    return specification.study.weights * specification.rows.is_observed


def _count_trees(term: Term) -> int:
    assert term.forest is not None
    return term.forest.n_trees


def _shrink_leaves(term: Term, min_tree_count: int, max_scale: float) -> Term:
    assert term.forest is not None
    forest = replace(
        term.forest,
        n_trees=max(term.forest.n_trees, min_tree_count),
        scale_prior=build_scale_prior(term.forest.scale, term.forest.slope_scale_ratio, max_scale),
    )
    return replace(term, forest=forest)


def _delay_warm_up(term: Term) -> Term:
    assert term.forest is not None
    return replace(term, forest=replace(term.forest, has_delayed_warmup=True))


def _remove_winsorization(specification: ModelSpecification, term: Term) -> dict[int, Feature]:
    """Return the term's covariates by feature index, with limits that include every row."""
    assert term.forest is not None
    raw, counts = specification.inputs.patterns.raw, specification.inputs.pattern_counts
    return {
        j: fit_feature(raw, feature.source_index, counts, for_trees=True, winsorize=False)
        for j, feature in enumerate(specification.features, start=1)
        if j in term.forest.feature_indices
    }


def _fit_least_squares(
    specification: ModelSpecification, features: list[Feature]
) -> tuple[float, float]:
    """Regress the outcome on `features` and the cells.

    Returns the standard deviation of the leave-one-out residuals, which is infinite if there are
    too few rows, and the noise floor that their outliers need.
    """
    inputs, weights = specification.inputs, _get_outcome_weights(specification)
    rows = np.flatnonzero(weights)
    if len(rows) < _MIN_ROWS_PER_SLOPE * len(features):
        return np.inf, 0.0
    raw, cells = inputs.patterns.raw[:, inputs.pattern_indices[rows]], specification.cell_indices
    columns = [feature.standardise_values(raw) for feature in features]
    columns += [cells[rows] == cell for cell in np.unique(cells)]
    root_weights = np.sqrt(weights[rows])
    design = np.array(columns, np.float64) * root_weights
    eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)
    is_estimable = eigenvalues > 1e-10 * eigenvalues[-1]
    basis = (eigenvectors[:, is_estimable] / np.sqrt(eigenvalues[is_estimable])).T @ design
    outcome = specification.rows.outcome[rows] * root_weights
    leverage = np.minimum(np.sum(basis**2, axis=0), 0.75)
    residuals = (outcome - basis @ outcome @ basis) / (1 - leverage) / root_weights
    residual_sd = float(np.sqrt(np.average(residuals**2, weights=weights[rows])))
    relative_floor = Mean.from_values(residuals, "identity").fit_noise_floor(residuals).noise_floor
    return residual_sd, relative_floor * residual_sd
