"""The reasons to distrust a fit's effects, each as a sentence."""

from statistics import NormalDist

import numpy as np

from pstrat.comparators.guards import MIN_EFFECTIVE_ARM_SIZE, compute_min_effective_arm_size
from pstrat.comparators.late import WEAK_INSTRUMENT_F
from pstrat.data.auxiliary import uses_auxiliaries
from pstrat.data.frames import format_values
from pstrat.designs.capabilities import Assumption, Capability, UnsupportedEstimandError
from pstrat.diagnostics.convergence import MIN_BFMI, SummaryConvergence, compute_min_ess
from pstrat.diagnostics.disagreement import find_draw_disagreements
from pstrat.diagnostics.instrument import estimate_first_stage
from pstrat.diagnostics.response_overlap import check_response_overlap
from pstrat.estimands.dose_steps import estimate_dose_steps
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.fit_bounds import check_fit_direction
from pstrat.estimands.group_effects import GroupEffects, build_population
from pstrat.estimands.summary import FitSummary, SamplerFailures
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.inference.summary_estimates import find_refuted_contrasts
from pstrat.model.priors import GRID_PROBABILITIES
from pstrat.results import plots
from pstrat.sampling.convergence import MAX_R_HAT, MIN_ESS

#: Overlap is poor if this share of the rows has a propensity below the limit, or below a fifth of
#: the smaller arm's share if that is less.
_POOR_OVERLAP_SHARE, _PROPENSITY_LIMIT = 0.1, 0.02
#: The share of fits with a false alert, if the true effect is drawn from `effect_prior`.
_PRIOR_CONFLICT_LEVEL = 0.01
#: The remedy for non-convergence, by `SamplerFailures.stopping_reason`. `results_table` stops only
#: at the limit, and takes no argument of `Model.fit`.
_CONVERGENCE_REMEDIES = {
    "draws": "Leave draws unset, so that the fit runs as long as it needs.",
    "interrupted": "Sampling was interrupted. Fit again.",
    "single_round": "This sampler runs for a fixed length. Raise draws and tune.",
    "limit": (
        "Sampling reached its iteration limit. Use fewer covariates, or fit this outcome with "
        "ps.Model, whose fit method can run longer chains."
    ),
}


def collect_alerts(
    context: InferenceContext, summary: FitSummary, convergence: SummaryConvergence
) -> tuple[str, ...]:
    """Return the alerts, the gravest first."""
    prior_conflict, context = _check_prior_conflict(context), context.flat_context
    alerts = [
        check_fit_direction(context),
        _check_refutation(context) or _check_model_disagreement(context, summary),
        _check_nuts_transitions(context, summary.failures),
        _check_convergence(context, convergence, summary.failures),
        prior_conflict,
        *_check_instrument_strength(context),
        context.design.describe_unidentified_effects(),
        _check_particle_sampler(context),
        check_dose_monotonicity(context),
        _check_overlap(context),
        check_response_overlap(context),
        _check_influential_units(context),
    ]
    return tuple(filter(None, alerts))


def _check_refutation(context: InferenceContext) -> str | None:
    if not (contrasts := context.get_cached(find_refuted_contrasts)):
        return None
    members = " and ".join(map(context.design.get_member_label, contrasts))
    return (
        f"The data refute the instrument: they imply a mean of {context.study.roles['outcome']!r} "
        f"among {members} that lies outside its range. So random assignment, exclusion or "
        "monotonicity fails, and the estimates are not causal effects. See Fit.inequalities and "
        "Fit.sensitivity."
    )


def _check_model_disagreement(context: InferenceContext, summary: FitSummary) -> str | None:
    """Warn if the posterior mean differs significantly from the one-step estimate."""
    if context.posterior.edit_prior is not None:  # Only the model's effect includes the edit.
        return None
    if uses_auxiliaries(context.study):  # Only the one-step estimate uses them.
        return None
    estimand, family = MeanEffect(context, context.design.primary_contrast), context.family
    is_uncorrected_mean_model = context.uncorrected_reason and not family.is_parametric
    if is_uncorrected_mean_model or not all(map(context.is_identified, estimand.contrast_moments)):
        return None
    one_step = compute_estimand(estimand, context, mode=Mode.DESIGN_BASED)["effect"][:, 0]
    model = (summary.reported if family.is_parametric else summary.model)["late"]
    if family.is_parametric and context.specification.effect_prior is not None:
        model = compute_estimand(estimand, context)["effect"][:, 0]  # Without that prior.
    if not find_draw_disagreements(model, one_step):
        return None
    if family.is_parametric:
        return (
            f"This {family.name} fit ({model.mean():.4g}) differs significantly from the moment "
            f"estimate ({one_step.mean():.4g}, std. error {one_step.std():.3g}), so the "
            "distribution that it assumes is probably wrong. Leave family out: the default assumes "
            "none."
        )
    return (
        f"The model's own effect ({model.mean():.4g}) is far from the one-step estimate "
        f"({one_step.mean():.4g}), so the model is misspecified. The averages shown are "
        "corrected, but importance, membership and a GLM's predict are not. Use BART "
        "components, or a richer formula."
    )


def _check_prior_conflict(context: InferenceContext) -> str | None:
    """Warn if the estimate is in a tail of its prior predictive distribution."""
    if context.effect_prior is None or context.posterior.edit_prior is not None:
        return None
    prior, flat_context = context.effect_prior.prior, context.flat_context
    estimand = MeanEffect(flat_context, context.design.primary_contrast)
    draws = compute_estimand(estimand, flat_context)["effect"][:, 0]
    probability = np.interp(draws, prior.quantiles, GRID_PROBABILITIES).mean()
    if 2 * min(probability, 1 - probability) >= _PRIOR_CONFLICT_LEVEL:
        return None
    return (
        f"effect_prior={prior} conflicts with the data, which alone give {draws.mean():.4g} (std. "
        f"error {draws.std():.3g}). The result depends on the tails of both. Check the prior's "
        "units, and see Fit.prior_sensitivity."
    )


def check_group_disagreement(effects: GroupEffects) -> str | None:
    """Warn where a group's uncorrected posterior differs from its one-step estimate."""
    estimand, context = effects.estimand, effects.estimand.context
    if not effects.is_uncorrected or not all(map(context.is_identified, estimand.contrast_moments)):
        return None
    population = build_population(estimand, effects.groups, effects.options)
    one_step = compute_estimand(estimand, context, population, Mode.DESIGN_BASED)["effect"]
    disagrees = find_draw_disagreements(effects.result["effect"], one_step)
    if not disagrees.any():
        return None
    labels = [plots.format_index_key(label) for label in effects.groups.labels[disagrees]]
    subject = f"For {format_values(labels)} the" if len(disagrees) > 1 else "The"
    values = ", ".join(f"{value:.4g}" for value in one_step.mean(axis=0)[disagrees][:6])
    return (
        f"{subject} model's posterior differs significantly from the design-based difference "
        f"({values}). Its priors or its shape are outweighing the data there."
    )


def _check_convergence(
    context: InferenceContext, convergence: SummaryConvergence, failures: SamplerFailures
) -> str | None:
    failing = {label: row for label, row in convergence.items() if not row.is_converged}
    min_ess, others = MIN_ESS, "rows of the summary"
    if not failing:
        failing = {f"variable {name!r}": d for name, d in failures.unconverged_variables.items()}
        min_ess, others = compute_min_ess(context.posterior.n_chains), "variables of Fit.idata"
    if not failing:
        return None
    label, first = next(iter(failing.items()))
    evidence = (
        f"R-hat is {first.r_hat:.3f} (at most {MAX_R_HAT} is needed) and the effective sample "
        f"size {first.ess:.0f} (at least {min_ess})"
    )
    if np.isnan(first.ess):
        evidence = "there are too few draws to tell"
    remainder = f" Nor have {len(failing) - 1} more {others}." if len(failing) > 1 else ""
    remedy = _CONVERGENCE_REMEDIES.get(failures.stopping_reason, "Fit the model again.")
    return f"The {label} has not converged: {evidence}.{remainder} {remedy}"


def _check_nuts_transitions(context: InferenceContext, failures: SamplerFailures) -> str | None:
    problems, total = [], f"of {context.draw_count:,} transitions"
    if count := failures.divergence_count:
        problems.append(f"{count:,} {total} were divergent (raise target_accept)")
    if count := failures.max_depth_count:
        problems.append(
            f"{count:,} {total} reached the maximum tree depth (raise max_treedepth in nuts=)"
        )
    if count := failures.low_bfmi_chain_count:
        problems.append(f"{count} chain(s) have an E-BFMI below {MIN_BFMI} (reparametrise)")
    if not problems:
        return None
    return f"NUTS did not explore the posterior, so its draws may be biased: {'; '.join(problems)}."


def _check_instrument_strength(context: InferenceContext) -> list[str]:
    if Assumption.MONOTONICITY not in context.design.assumptions:
        return []  # The first stage is then not the share of compliers.
    alerts = []
    for name, contrast in context.design.first_stage_contrasts.items():
        qualifier = f" for {name!r}" if name else ""
        try:
            f_statistic = estimate_first_stage(context, contrast).f_statistic
        except UnsupportedEstimandError as error:
            alerts.append(f"The instrument's strength{qualifier} cannot be measured. {error}")
            continue
        if f_statistic < WEAK_INSTRUMENT_F:
            alerts.append(
                f"The instrument is weak{qualifier} (first-stage F = {f_statistic:.3g}, below "
                f"{WEAK_INSTRUMENT_F}): the data say little about compliers, and the prior "
                "shapes their effect. See Fit.instrument_strength and Fit.prior_sensitivity."
            )
    return alerts


def _check_particle_sampler(context: InferenceContext) -> str | None:
    if not context.posterior.layout.pymc_bart_term_indices:
        return None
    correction = "" if context.uncorrected_reason else " The summary's are corrected by the design."
    return (
        "pymc-bart's intervals are too narrow, often by half: its sampler centres each new leaf on "
        "the present fit and does not correct for that, so it does not draw from the posterior."
        f"{correction} Prefer the default engine."
    )


def check_dose_monotonicity(context: InferenceContext) -> str | None:
    """Warn if the instrument significantly lowers the probability of reaching some dose."""
    if not context.design.supports(Capability.DOSE):
        return None
    estimand, result = context.get_cached(estimate_dose_steps)
    shares = result["share_moved"]
    critical_value = NormalDist().inv_cdf(0.025 / shares.shape[1])
    doses = estimand.edges[1:][shares.mean(axis=0) < critical_value * shares.std(axis=0)]
    if not len(doses):
        return None
    return (
        f"The arms' distributions of the dose cross: the instrument makes people less likely to "
        f"reach {', '.join(f'{dose:g}' for dose in doses)}. That refutes monotonicity, so the "
        "effect weights some people's responses negatively. See Fit.dose_weights."
    )


def _check_overlap(context: InferenceContext) -> str | None:
    weights, role = context.study.weights, context.study.arm_role
    smaller_arm_share = (context.propensities @ weights).min() / len(weights)
    least_propensity = context.propensities.min(axis=0)
    is_extreme = least_propensity < min(_PROPENSITY_LIMIT, smaller_arm_share / 5)
    if (extreme_share := np.average(is_extreme, weights=weights)) < _POOR_OVERLAP_SHARE:
        return None
    remedy = "See Fit.overlap, and Fit.effect(trim=0.05)."
    if np.average(least_propensity >= 0.05, weights=weights) < _POOR_OVERLAP_SHARE:
        remedy = (
            "Hardly any row overlaps, so trimming cannot help. If a cutoff on a covariate decides "
            f"the {role}, this is a regression discontinuity: use ps.tsls in a window about the "
            "cutoff, as the recipes show."
        )
    return (
        f"Overlap is poor: in {extreme_share:.0%} of rows the covariates all but fix the {role}, "
        f"so the effect there is extrapolated. {remedy}"
    )


def _check_influential_units(context: InferenceContext) -> str | None:
    study = context.study
    unit_count, unit_name = compute_min_effective_arm_size(study)
    if unit_count < MIN_EFFECTIVE_ARM_SIZE:
        return (
            f"One value of the {study.arm_role} has an effective sample size of {unit_count} "
            f"{unit_name}(s), so the result depends on the prior and the model."
        )
    outcomes = study.outcome[~np.isnan(study.outcome)]
    squares = ((outcomes - outcomes.mean()) / outcomes.std()) ** 2
    if context.family.support == "real" and squares.max() > squares.sum() / 2:
        return (
            f"One row supplies {squares.max() / squares.sum():.0%} of the variance of the outcome "
            f"{study.roles['outcome']!r}, and determines the effect. Check it for an error."
        )
    return None
