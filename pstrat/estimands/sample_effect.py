"""The effect among the sample's own members of a stratum, who are imputed in each draw."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from pstrat.designs.capabilities import Capability, UnsupportedEstimandError
from pstrat.designs.moments import OUTCOME
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.row_posterior import ObservedRows
from pstrat.inference.config import CONFIG
from pstrat.inference.engine import EstimandResult, Mode, compute_estimand
from pstrat.inference.estimates import Estimator, repeat_draws
from pstrat.inference.population import Population
from pstrat.model.features import find_unique_rows
from pstrat.model.terms import get_shape_submodel
from pstrat.sampling.posterior import PredictorDraws

_MEAN_NAMES = ("treated_mean", "control_mean")


def compute_sample_effect(estimand: MeanEffect, population: Population) -> EstimandResult:
    """Impute the sample's means. They get the population's correction, and the spread it adds."""
    context = estimand.context
    context.design.require_capability(Capability.DISCRETE_STRATA, "estimand='sample'")
    if len(estimand.contrast.comparisons) > 1:
        raise UnsupportedEstimandError(
            f"estimand='sample' is for one stratum, and {estimand.contrast.name!r} spans several. "
            "Use the population estimand."
        )
    means = _impute_sample_means(estimand, population.get_group_codes(context.study.n_obs))
    reported = compute_estimand(estimand, context, population)
    if reported.estimator is Estimator.ONE_STEP:
        model = compute_estimand(estimand, context, population, Mode.MODEL)
        variance_ratio = model["effect"].var(axis=0) / (reported["effect"].var(axis=0) + 1e-300)
        added_spread = np.sqrt(np.maximum(1 - variance_ratio, 0))
        for name in _MEAN_NAMES:
            centre = reported[name].mean(axis=0)
            correction = centre - model[name].mean(axis=0)
            means[name] = means[name] + correction + added_spread * (reported[name] - centre)
    effect = means["treated_mean"] - means["control_mean"]
    return replace(reported, draws={**reported.draws, **means, "effect": effect})


def _impute_sample_means(estimand: MeanEffect, group_codes: np.ndarray) -> dict[str, np.ndarray]:
    """Return draws of shape (n_draws, n_groups). A parametric family also imputes outcomes."""
    context, (stratum, *arms) = estimand.context, estimand.contrast.comparisons[0]
    specification, study, family = context.specification, context.study, context.family
    strata, pattern_indices = context.design.strata, context.inputs.pattern_indices
    labels = strata.mean_labels[stratum]
    could_be_member = np.array(strata.uptake[stratum])[study.arm] == study.uptake
    rows = np.flatnonzero(could_be_member & (group_codes >= 0))
    # Sorting by content makes the random stream independent of the rows' order.
    keys = (
        pattern_indices,
        specification.cell_indices,
        specification.rows.outcome,
        group_codes,
        study.weights,
    )
    rows = rows[np.argsort(find_unique_rows([key[rows] for key in keys], len(rows))[0])]
    observed_rows = ObservedRows(specification, rows)
    group_weights = sparse.csr_array(
        (study.weights[rows], (group_codes[rows], np.arange(len(rows)))),
        (group_codes.max() + 1, len(rows)),
    )
    # Neither the "mean" family nor a restricted mean describes a single outcome.
    imputes_outcomes = family.is_mixture and study.event is None

    def impute_means(predictors: PredictorDraws) -> dict[str | None, np.ndarray]:
        rng = predictors.create_rng()
        row_predictors = predictors.select_rows(pattern_indices[rows]).to_float64()
        membership = observed_rows.compute_membership(predictors)[:, stratum]
        is_member = rng.random(row_predictors.shape) < membership
        member_weights, means = (group_weights @ is_member.T).T, {}
        if not member_weights.all():
            raise UnsupportedEstimandError(
                f"In some draws a group has no {estimand.contrast.name}, so estimand='sample' is "
                "not defined. Use larger groups, or the population estimand."
            )
        for label, arm in {labels[arm]: arm for arm in arms}.items():
            mean = row_predictors.compute_response_mean(OUTCOME, stratum, arm)
            outcomes = context.unstandardise_outcome(row_predictors.broadcast_values(mean))
            if imputes_outcomes:
                predictor, log_shape = (
                    row_predictors.broadcast_values(row_predictors.get_predictor(submodel, label))
                    for submodel in (OUTCOME, get_shape_submodel(OUTCOME))
                )
                is_observed = np.array(labels)[study.arm[rows]] == label
                is_observed &= ~np.isnan(study.outcome[rows])
                imputed = family.draw_values(predictor, log_shape, rng)
                outcomes = np.where(is_observed, observed_rows.outcomes, imputed)
            means[label] = (group_weights @ (is_member * outcomes).T).T / member_weights
        return means

    means = context.thin_posterior(CONFIG.interval_budget, 2 * len(rows)).map_chunks(impute_means)
    return {
        name: repeat_draws(means[labels[arm]], context.draw_count)
        for name, arm in zip(_MEAN_NAMES, arms, strict=True)
    }
