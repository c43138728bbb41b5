"""A fit's effect by every estimator that applies to its data."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from pstrat.comparators.kappa import estimate_kappa
from pstrat.comparators.late import RatioEstimate
from pstrat.comparators.tsls import estimate_tsls
from pstrat.data.study import Study
from pstrat.designs.capabilities import Assumption, Capability
from pstrat.designs.complier_event import remove_intermediate
from pstrat.designs.contrasts import Contrast
from pstrat.designs.intermediate import convert_uptake_to_event, get_monotonicity
from pstrat.designs.strata import EVENTS, UPTAKE
from pstrat.diagnostics.disagreement import find_disagreements
from pstrat.estimands.effects import MeanEffect
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.results.draws import compute_estimate_fields
from pstrat.results.estimate import Estimate

_ONE_STEP_LABEL = "Doubly robust posterior"
#: The estimators to which these reduce if the treatment is its own instrument.
_FULL_COMPLIANCE_LABELS = {"2SLS": "Least squares", "Kappa": "IPW", "DML": "AIPW"}
#: Returns an estimate, or the reason why the estimator does not apply.
type _ComparatorCall = Callable[[], Estimate | str]


class EstimatorComparison(NamedTuple):
    """Estimates of one effect, by the label of their estimator.

    Attributes
    ----------
    refusals : dict of str
        The reason of each estimator that has no estimate.
    disagreeing_labels : list of str
        The estimators that make the fit's assumptions, and differ significantly from it.
    """

    estimates: dict[str, Estimate]
    refusals: dict[str, str]
    disagreeing_labels: list[str]
    notes: list[str]


def build_comparator_study(context: InferenceContext, contrast: Contrast) -> Study:
    """Return two arms of complete, uncensored rows, as the frequentist estimators need them."""
    return context.design.select_two_arms(context.observation.build_complete_study(), contrast)


def _estimate_dml(context: InferenceContext, contrast: Contrast) -> RatioEstimate | str:
    from pstrat.comparators.doubly_robust import estimate_dml

    if context.design.strata.has_joint_uptake:
        return "DML does not allow for an intermediate event."
    try:
        return estimate_dml(build_comparator_study(context, contrast))
    except ValueError as error:
        return str(error)


def estimate_primary_dml(context: InferenceContext) -> RatioEstimate | str:
    """Return DML's estimate of the primary effect, or the reason why it has none."""
    return _estimate_dml(context, context.design.primary_contrast)


def compare_estimators(
    context: InferenceContext, contrast: Contrast, posterior: Estimate
) -> EstimatorComparison:
    estimates, refusals = {"Posterior": posterior}, {}
    for label, estimate_effect in _list_estimators(context, contrast, posterior).items():
        try:
            result = estimate_effect()
        except ValueError as error:
            result = str(error)
        if isinstance(result, str):
            refusals[label] = result
        else:
            estimates[label] = replace(result, estimand=posterior.estimand)

    comparable_labels = [_ONE_STEP_LABEL]
    if not context.observation.is_missing_by_stratum:
        comparable_labels += ["Multiply robust", *["DML"] * _assumes_valid_instrument(context)]
        comparable_labels.append(_FULL_COMPLIANCE_LABELS["DML"])
    disagreeing_labels = [
        label
        for label, other in estimates.items()
        if label in comparable_labels
        and find_disagreements(posterior.estimate, other.estimate, other.std_error)
    ]
    return EstimatorComparison(estimates, refusals, disagreeing_labels, _list_notes(context))


def _assumes_valid_instrument(context: InferenceContext) -> bool:
    return {Assumption.EXCLUSION, Assumption.MONOTONICITY} <= context.design.assumptions


def _list_estimators(
    context: InferenceContext, contrast: Contrast, posterior: Estimate
) -> dict[str, _ComparatorCall]:
    design, estimand = context.design, MeanEffect(context, contrast)

    def estimate_one_step() -> Estimate:
        draws = compute_estimand(estimand, context, mode=Mode.DESIGN_BASED)["effect"]
        return replace(posterior, **compute_estimate_fields(draws), notes=())

    def estimate_contrast_by_dml() -> RatioEstimate | str:
        if contrast == design.primary_contrast:
            return context.get_cached(estimate_primary_dml)
        return _estimate_dml(context, contrast)

    estimators: dict[str, _ComparatorCall] = {}
    if all(map(context.is_identified, estimand.contrast_moments)):
        estimators[_ONE_STEP_LABEL] = estimate_one_step
    if contrast.is_union:  # The comparators estimate one stratum's effect.
        return estimators
    if design.strata.has_joint_uptake:
        if contrast == design.primary_contrast:
            estimators["Naive 2SLS"] = lambda: _estimate_naive_tsls(context)
        return estimators
    if design.supports(Capability.INTERMEDIATE_EVENT) or design.strata.is_ignorable:
        estimators |= _list_principal_score_estimators(context, contrast)
    is_complier_effect = contrast.name == "complier" or (
        design.is_identified(contrast) and design.is_treatment_effect(contrast)
    )
    has_full_compliance = design.supports(Capability.FULL_COMPLIANCE)
    if has_full_compliance or (design.supports(Capability.INSTRUMENT) and is_complier_effect):
        get_study = cache(lambda: build_comparator_study(context, contrast))
        estimators["2SLS"] = lambda: estimate_tsls(get_study())
        estimators["Kappa"] = lambda: estimate_kappa(get_study())
        estimators["DML"] = estimate_contrast_by_dml
    if has_full_compliance:
        return {_FULL_COMPLIANCE_LABELS.get(k, k): call for k, call in estimators.items()}
    return estimators


def _estimate_naive_tsls(context: InferenceContext) -> Estimate:
    """Estimate by 2SLS among the rows with the intermediate event."""
    observation = context.observation
    study = remove_intermediate(observation.build_uncensored_study())
    study = replace(study, weights=study.weights * observation.inverse_response_weights)
    result = estimate_tsls(
        study.select_rows(observation.has_outcome & (context.study.intermediate == 1))
    )
    note = "It selects rows by the event, and is biased if the treatment changes that."
    return replace(result, notes=(note, *result.notes))


def _list_principal_score_estimators(
    context: InferenceContext, contrast: Contrast
) -> dict[str, _ComparatorCall]:
    from pstrat.comparators.principal import PrincipalScoreEstimator

    study, horizon, observation = context.study, context.family.horizon, context.observation
    if observation.missingness.uses_auxiliaries:
        study, horizon = observation.missingness.build_imputed_study(observation.outcomes), None
    study = convert_uptake_to_event(study)
    stratum = dict(zip(UPTAKE, EVENTS, strict=True)).get(contrast.name, contrast.name)
    monotonicity = get_monotonicity(context.design.strata) or "conditional"
    get_estimator = cache(
        lambda: PrincipalScoreEstimator.from_study(
            study,
            "This estimator",
            horizon,
            monotonicity=monotonicity,
            direction=context.direction,
        )
    )
    return {
        "Naive difference": lambda: get_estimator().estimate(stratum, "naive"),
        "Principal-score weighting": lambda: get_estimator().estimate(stratum, "weighting"),
        "Multiply robust": lambda: get_estimator().estimate(stratum, "multiply_robust"),
    }


def _list_notes(context: InferenceContext) -> list[str]:
    """State the assumptions that differ between the rows."""
    notes = [context.design.ignorability_note] * context.design.strata.is_ignorable
    if context.observation.missingness.uses_auxiliaries:
        notes.append("The frequentist rows use doubly robust pseudo-values of the outcome.")
    elif context.study.missing.any():
        notes.append(
            "The frequentist rows use inverse probability weighting of the observed outcomes, "
            "which assumes that outcomes are missing at random."
        )
    if context.study.event is not None:
        notes.append("The frequentist rows use doubly robust pseudo-values of the censored times.")
    if context.design.supports(Capability.INSTRUMENT) and not _assumes_valid_instrument(context):
        notes.append(
            "2SLS, kappa and DML assume exclusion and no defiers, which the model does not."
        )
    return notes
