"""The tables that make up a fit's report."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pstrat.designs.capabilities import Capability, UnsupportedEstimandError
from pstrat.inference.context import InferenceContext
from pstrat.results.table import Table


def compute_report_tables(
    fit: Any, context: InferenceContext
) -> tuple[dict[str, Table], list[str]]:
    """Compute the tables of `Fit.report`.

    Returns
    -------
    tables : dict of str to Table
        The tables by heading, in the order of the page.
    warnings : list of str
        One for each section that raised `UnsupportedEstimandError`. Any other exception, and any
        exception from the summary, propagates.
    """
    tables, warnings = {"Result": fit.summary()}, []
    for heading, compute_table in _select_sections(fit, context):
        try:
            tables[heading] = compute_table()
        except UnsupportedEstimandError as error:
            warnings.append(f"{heading} is left out. {error}")
    return tables, warnings


def _select_sections(
    fit: Any, context: InferenceContext
) -> Iterator[tuple[str, Callable[[], Table]]]:
    """Yield the heading and the table method of each section that applies to `fit`."""
    design, study, inputs = context.design, context.study, context.inputs
    yield "Comparison", fit.compare
    if study.event is not None and design.supports(Capability.DISCRETE_STRATA):
        yield "Survival", fit.survival
        if study.roles["cause"] is not None:
            yield "Cumulative incidence", fit.estimate_cumulative_incidence
    if design.supports(Capability.DOSE):
        yield "Steps of the dose", fit.dose_weights
    # With one stratum, whether declared or observed, there is no uptake to describe or test.
    has_noncompliance = len(design.strata) > 1 or design.supports(Capability.DOSE)
    if inputs.n_covariates and has_noncompliance:
        yield design.profile_heading, fit.profile
    if study.covariate_names or study.missing.any():
        yield "Balance", fit.balance

    yield "Diagnostics: model fit", fit.check_fit
    if design.supports(Capability.INSTRUMENT) and has_noncompliance:
        yield "Diagnostics: instrument strength", fit.instrument_strength
    if design.supports(Capability.BINARY_COMPLIANCE) and has_noncompliance:
        yield "Diagnostics: instrument validity", fit.inequalities
    if inputs.sources and not design.supports(Capability.FULL_COMPLIANCE):
        yield "Diagnostics: overlap", fit.overlap

    if design.has_default_assumptions and design.assumptions:
        yield "Sensitivity", fit.sensitivity
        is_always_stratum = design.primary_contrast.name == "always"
        if design.supports(Capability.INTERMEDIATE_EVENT) and is_always_stratum:
            yield "Sensitivity to monotonicity", partial(fit.sensitivity, defier_share=True)
            yield "Estimate without monotonicity", partial(fit.sensitivity, odds_ratio=True)
    if study.missing.any() and not context.observation.is_missing_by_stratum:
        yield "Sensitivity to missing outcomes", partial(fit.sensitivity, missing_shift=True)
    if context.specification.effect_prior is not None:
        yield "Sensitivity to the prior", fit.prior_sensitivity
