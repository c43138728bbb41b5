"""The bodies of the `Fit` methods that describe heterogeneity, policies and extrapolation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pstrat.analysis.policy import FitContents, Policy
from pstrat.comparators.folds import assign_folds, compute_canonical_order, encode_units
from pstrat.data.events import describe_restricted_mean
from pstrat.data.terms import normalize_names
from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.designs.contrasts import StratumNames
from pstrat.designs.moments import WeightFunction
from pstrat.diagnostics.alerts import check_group_disagreement
from pstrat.estimands import effect_tree
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.extrapolation import ExtrapolatedEffects
from pstrat.estimands.heterogeneity import estimate_heterogeneity, estimate_qini_draws
from pstrat.estimands.offer import build_offer_effect, select_mean_effect
from pstrat.estimands.policy import (
    CrossFittedRule,
    OfferGain,
    PolicyOptions,
    PolicyValue,
    cross_fit_offer_rule,
)
from pstrat.estimands.prediction import require_covariates
from pstrat.estimands.projection import estimate_projection
from pstrat.estimands.strata_means import StrataMeans
from pstrat.estimands.survival import get_restriction
from pstrat.estimands.tree_rules import select_split_columns
from pstrat.estimands.user_offers import read_offers
from pstrat.inference.context import InferenceContext
from pstrat.inference.cross_fitting import FOLD_COUNT, CrossFit, fit_folds
from pstrat.inference.engine import compute_estimand
from pstrat.model.auxiliary import require_no_auxiliaries
from pstrat.report.effect_prior import describe_effect_prior, note_unused_prior
from pstrat.report.effects import format_effects
from pstrat.report.extrapolation import format_extrapolation, format_strata_means
from pstrat.report.heterogeneity import (
    CROSS_FITTED_METHOD,
    HeterogeneityTest,
    format_heterogeneity,
    format_projection,
    format_qini_curve,
)
from pstrat.report.policy import format_policy_value
from pstrat.results.estimate import Estimate, compute_tail_probabilities
from pstrat.results.table import Table


def assign_row_folds(context: InferenceContext, fold_count: int) -> np.ndarray:
    """Return each row's fold. Sampling units stay intact, and the fit's seed has no influence."""
    study, unit_codes = context.study, context.arm_weighting.unit_codes
    order, folds = compute_canonical_order(study), np.empty(study.n_obs, np.intp)
    units = encode_units(None if unit_codes is None else unit_codes[order], study.n_obs)
    cell_indices = context.specification.cell_indices[order]
    folds[order] = assign_folds(cell_indices, units, fold_count, np.random.default_rng(0))
    return folds


def _fit_halves(context: InferenceContext) -> effect_tree.SampleSplit:
    return effect_tree.fit_sample_split(context, assign_row_folds(context, 2) == 0)


def _fit_folds(context: InferenceContext) -> CrossFit:
    return fit_folds(context, assign_row_folds(context, FOLD_COUNT))


def _get_cross_fit(effect: MeanEffect, analysis_name: str) -> CrossFit:
    """Return the fit's refits, which run on first use, if the design identifies `effect`."""
    context = effect.context
    require_covariates(context)
    if not all(map(context.is_identified, effect.contrast_moments)):
        raise UnsupportedEstimandError(
            f"{analysis_name} checks predictions against held-out rows, but under these strata "
            f"the data do not identify {effect.name}. Refit with the default strata."
        )
    return context.get_cached(_fit_folds)


def _list_horizon_notes(context: InferenceContext) -> list[str]:
    horizon, cause = get_restriction(MeanEffect(context, context.design.primary_contrast))
    return (
        [] if horizon is None else [f"The outcome is {describe_restricted_mean(horizon, cause)}."]
    )


def _list_reported_notes(context: InferenceContext) -> list[str]:
    return [*_list_horizon_notes(context), *describe_effect_prior(context.specification)]


def _list_cross_fit_notes(context: InferenceContext, analysis_name: str) -> list[str]:
    has_prior = context.specification.effect_prior is not None
    prior_notes = [f"effect_prior is not used by {analysis_name}."] * has_prior
    return [*_list_horizon_notes(context), *_list_refit_notes(context), *prior_notes]


def _list_refit_notes(context: InferenceContext) -> list[str]:
    return ["The refits do not use your edits to pymc_model."] * context.posterior.is_edited


def tabulate_effect_tree(
    context: InferenceContext,
    alerts: Sequence[str],
    depth: int,
    min_share: float,
    covariates: Any,
    ci_prob: float,
) -> Table:
    column_indices = effect_tree.validate_tree_options(context, depth, min_share, covariates)
    split = context.flat_context.get_cached(_fit_halves)
    effects, row_counts = effect_tree.estimate_tree_effects(split, depth, min_share, column_indices)
    alerts = [*alerts, *filter(None, [check_group_disagreement(effects)])]
    table = format_effects(effects, context.family.horizon, None, alerts, ci_prob)
    table["n_held_out"], table["n_obs"] = table["n_obs"], row_counts
    note = "Half of the rows chose the leaves. The estimates use only the held-out half."
    table.notes = (note, *table.notes, *_list_refit_notes(context))
    return note_unused_prior(table, "Fit.effect_tree", context.specification.effect_prior)


def run_heterogeneity_test(
    context: InferenceContext, alerts: Sequence[str], of: str, stratum: StratumNames
) -> HeterogeneityTest:
    effect, name = select_mean_effect(context.flat_context, of, stratum), "Fit.test_heterogeneity"
    draws = estimate_heterogeneity(effect, _get_cross_fit(effect, name))
    return format_heterogeneity(effect, draws, alerts, _list_cross_fit_notes(context, name))


def tabulate_qini_curve(
    context: InferenceContext,
    alerts: Sequence[str],
    of: str,
    stratum: StratumNames,
    minimize: bool,
    ci_prob: float,
) -> Table:
    compute_tail_probabilities(ci_prob)
    effect, name = select_mean_effect(context.flat_context, of, stratum), "Fit.estimate_qini_curve"
    draws = estimate_qini_draws(effect, _get_cross_fit(effect, name), minimize)
    return format_qini_curve(effect, draws, alerts, _list_cross_fit_notes(context, name), ci_prob)


def tabulate_projection(
    context: InferenceContext,
    alerts: Sequence[str],
    covariates: Any,
    of: str,
    stratum: StratumNames,
    ci_prob: float,
) -> Table:
    effect = select_mean_effect(context, of, stratum)
    draws = estimate_projection(effect, covariates)
    return format_projection(effect, draws, alerts, _list_reported_notes(context), ci_prob)


def _create_rule_registry(context: InferenceContext) -> dict[bytes, CrossFittedRule]:
    """The rules that this fit has learned, by their offers to its rows."""
    return {}


def learn_policy(
    context: InferenceContext,
    alerts: Sequence[str],
    fit_contents: FitContents,
    options: PolicyOptions,
    covariates: Any,
) -> Policy:
    name, flat_context = "Fit.learn_policy", context.flat_context
    gain = OfferGain(build_offer_effect(flat_context, name), options)
    require_covariates(context)
    require_no_auxiliaries(context.study, name, "Value your own rules with Fit.evaluate_policy.")
    column_indices = []
    if options.depth is not None:
        column_indices = select_split_columns(context.inputs, covariates)
    elif normalize_names("covariates", covariates):
        raise ValueError(
            f"covariates={covariates!r} limits the splits of a tree, so it needs depth=. Without "
            "a depth, the policy uses all of the model's covariates."
        )
    if options.depth is None and context.posterior.draws.tabulated:
        raise UnsupportedEstimandError(
            f"With engine='pymc-bart' the forests cannot predict new rows, so {name} needs depth=."
        )
    rule = cross_fit_offer_rule(gain, _get_cross_fit(gain.effect, name), column_indices)
    if np.ptp(offers := rule.fitted.offers.astype(float)):
        flat_context.get_cached(_create_rule_registry)[offers.tobytes()] = rule
    notes = (*alerts, *_list_cross_fit_notes(context, name))
    value = format_policy_value(gain, rule.estimate_value(gain), CROSS_FITTED_METHOD, notes)
    return Policy(value, gain, rule.fitted.rule, fit_contents)


def evaluate_policy(
    context: InferenceContext, alerts: Sequence[str], offers: Any, options: PolicyOptions
) -> Estimate:
    name, flat_context = "Fit.evaluate_policy", context.flat_context
    gain = OfferGain(build_offer_effect(flat_context, name), options)
    values = read_offers(context, offers)
    if rule := flat_context.get_cached(_create_rule_registry).get(values.tobytes()):
        note = "Fit.learn_policy chose these offers from the same rows, so they are cross-fitted."
        notes = (*alerts, note, *_list_cross_fit_notes(context, name))
        return format_policy_value(gain, rule.estimate_value(gain), CROSS_FITTED_METHOD, notes)
    result = compute_estimand(PolicyValue(gain, WeightFunction(values)), context)
    notes = (*alerts, *result.warnings, *_list_reported_notes(context))
    return format_policy_value(gain, result["value"], "posterior", notes)


def tabulate_strata_means(
    context: InferenceContext, alerts: Sequence[str], ci_prob: float
) -> Table:
    estimand = StrataMeans(context, "Fit.compare_strata")
    result = compute_estimand(estimand, context)
    return format_strata_means(estimand, result, alerts, _list_reported_notes(context), ci_prob)


def tabulate_extrapolation(
    context: InferenceContext, alerts: Sequence[str], ci_prob: float
) -> Table:
    estimand = ExtrapolatedEffects(context, "Fit.extrapolate_effect")
    result = compute_estimand(estimand, context)
    return format_extrapolation(estimand, result, alerts, _list_reported_notes(context), ci_prob)
