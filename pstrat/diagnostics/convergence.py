"""Convergence of a fit's summary and of its ArviZ posterior, by the criteria of `az.diagnose`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from pstrat.estimands.summary import SamplerFailures, SummaryVariables, label_summary_rows
from pstrat.sampling.convergence import (
    MAX_R_HAT,
    MIN_ESS,
    ConvergenceDiagnostics,
    compute_indicator_ess,
)
from pstrat.sampling.posterior import Posterior

type SummaryConvergence = dict[str, ConvergenceDiagnostics]

#: ArviZ's defaults. Its tail ESS is at the ends of the 89% equal-tailed interval.
_TAIL_PROBABILITIES, _MIN_ESS_PER_CHAIN, MIN_BFMI = (0.055, 0.945), 100, 0.3


def diagnose_convergence(
    posterior: Posterior, model_variables: SummaryVariables
) -> SummaryConvergence:
    """Diagnose each row that is not constant.

    It takes the model's own draws, since the correction's errors would hide poor mixing.
    """
    sections = label_summary_rows(posterior.specification.design, model_variables)
    if posterior.specification.design.strata.has_varying_direction:
        # A nearly empty stratum's share mixes slowly on its own small scale. It is 1 less the other
        # shares, so their convergence bounds its absolute Monte Carlo error.
        labels = "share of if_treated", "share of if_control"
        del sections.shares[min(labels, key=lambda label: sections.shares[label].mean())]
    return {
        label: ConvergenceDiagnostics.from_draws(posterior.reshape_by_chain(draws))
        for section in sections
        for label, draws in section.items()
        if not _is_constant(draws)
    }


def _is_constant(draws: np.ndarray) -> bool:
    return draws.size >= 8 and bool(np.ptp(draws) <= 1e-9 * np.abs(draws).max())


def has_converged(convergence: SummaryConvergence) -> bool:
    return all(diagnostics.is_converged for diagnostics in convergence.values())


def compute_min_ess(chain_count: int) -> int:
    return max(MIN_ESS, _MIN_ESS_PER_CHAIN * chain_count)


def find_unconverged_variables(dataset: xr.Dataset) -> dict[str, ConvergenceDiagnostics]:
    """Return each variable that fails, with the diagnostics of its first failing entry.

    Their `ess` is the minimum of the bulk and tail effective sample sizes.
    """
    min_ess, unconverged = compute_min_ess(dataset.sizes["chain"]), {}
    for name, variable in dataset.data_vars.items():
        entries = np.moveaxis(variable.values.reshape(*variable.shape[:2], -1), -1, 0)
        for draws in entries:
            draws = draws.astype(np.float64)
            # A user's Deterministic can be undefined, which no further sampling would change.
            if not np.isfinite(draws).all() or _is_constant(draws):
                continue
            diagnostics = _diagnose_bulk_and_tails(draws)
            if not (diagnostics.r_hat <= MAX_R_HAT and diagnostics.ess >= min_ess):
                unconverged[str(name)] = diagnostics
                break
    return unconverged


def _diagnose_bulk_and_tails(draws: np.ndarray) -> ConvergenceDiagnostics:
    bulk = ConvergenceDiagnostics.from_draws(draws)
    indicators = (draws <= quantile for quantile in np.quantile(draws, _TAIL_PROBABILITIES))
    tail_sizes = [compute_indicator_ess(i) for i in indicators if not i.all()]
    return replace(bulk, ess=min([bulk.ess, *tail_sizes]))


def collect_sampler_failures(
    unconverged_variables: Mapping[str, ConvergenceDiagnostics],
    statistics: Mapping[str, np.ndarray],
    stopping_reason: str,
) -> SamplerFailures:
    """Count the failures in any NUTS `statistics`, each of shape (n_chains, n_draws)."""
    low_bfmi_chain_count = 0
    if "energy" in statistics and (energy := statistics["energy"]).shape[1] > 1:
        is_low = np.mean(np.diff(energy) ** 2, axis=1) < MIN_BFMI * energy.var(axis=1, ddof=1)
        low_bfmi_chain_count = int(is_low.sum())
    return SamplerFailures(
        unconverged_variables=unconverged_variables,
        divergence_count=int(np.sum(statistics.get("diverging", 0))),
        max_depth_count=int(np.sum(statistics.get("reached_max_treedepth", 0))),
        low_bfmi_chain_count=low_bfmi_chain_count,
        stopping_reason=stopping_reason,
    )
