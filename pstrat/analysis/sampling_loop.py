"""Running the chains in rounds, until every variable of the ArviZ posterior has converged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from pstrat.analysis import inference_data
from pstrat.data.arguments import require_count
from pstrat.designs.summary_moments import list_summary_moments
from pstrat.diagnostics.convergence import (
    collect_sampler_failures,
    diagnose_convergence,
    find_unconverged_variables,
    has_converged,
)
from pstrat.estimands.summary import FitSummary, SummaryVariables, build_context, compute_summary
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode
from pstrat.inference.model_posterior import compute_model_draws
from pstrat.model.priors import Prior
from pstrat.sampling.convergence import MAX_R_HAT, ConvergenceDiagnostics
from pstrat.sampling.cores import count_available_cores
from pstrat.sampling.draws import Draws
from pstrat.sampling.posterior import Posterior, PreparedModel
from pstrat.sampling.restart import can_raise_noise_floor, raise_noise_floor
from pstrat.sampling.threads import run_chains

DEFAULT_DRAWS, DEFAULT_TUNE, PYMC_TUNE = 1000, 300, 1000
#: With more covariate patterns a sweep is expensive and its averages mix well, so runs start short.
LARGE_PATTERN_COUNT, SHORT_DRAWS, SHORT_TUNE = 50_000, 300, 200
#: A chain stops at this many sweeps, or at this many rows times trees times sweeps.
MAX_SWEEPS, MAX_WORK = 50_000, 2e11
#: Chains restart on a smoother model if, after the first number of sweeps, they would need over
#: the second. The last of the attempts has the whole budget.
_MIN_RESTART_SWEEPS, _MAX_PROJECTED_SWEEPS, _MAX_ATTEMPTS = 2500, 20_000, 3
#: The groups that `idata_kwargs` can request.
OPTIONAL_GROUPS = ("log_likelihood", "log_prior")


@dataclass(frozen=True)
class SamplingOptions:
    """The arguments of `Model.fit`.

    Attributes
    ----------
    pymc_keywords : dict
        The keywords for `pm.sample`.
    starts_short : bool
        Whether the first round has fewer draws, as it does with many rows.
    """

    draws: int | None
    tune: int | None
    chains: int
    cores: int | None
    thin: int
    progressbar: bool
    pymc_keywords: dict[str, Any]
    starts_short: bool

    def __post_init__(self) -> None:
        for name in ("draws", "tune", "chains", "cores", "thin"):
            if (value := getattr(self, name)) is not None or name in ("chains", "thin"):
                require_count(name, value, int(name != "tune"))

    @property
    def draw_count(self) -> int:
        return self.draws or (SHORT_DRAWS if self.starts_short else DEFAULT_DRAWS)

    @property
    def tune_count(self) -> int:
        if self.tune is not None:
            return self.tune
        return SHORT_TUNE if self.starts_short else DEFAULT_TUNE


@dataclass(frozen=True, eq=False)
class SamplingRound:
    """The draws after one round.

    Attributes
    ----------
    sweep_count : int
        The sweeps that each chain has run in all.
    retained_indices : range
        The draws of each chain's previous round that come first in this one.
    statistics : dict of ndarray of shape (n_chains, n_draws)
        PyMC's sampler statistics.
    groups : dict of xarray.Dataset
        PyMC's other groups.
    is_final : bool
        Whether the sampler runs only this round, as NUTS and pymc-bart do.
    edit_prior : Prior or None
        As in `Posterior`.
    """

    chains: list[Draws]
    sweep_count: int
    thin: int
    is_interrupted: bool
    retained_indices: range = range(0)
    is_edited: bool = False
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    groups: dict[str, xr.Dataset] = field(default_factory=dict)
    is_final: bool = False
    edit_prior: Prior | None = None


@dataclass(frozen=True, eq=False)
class _RoundResults:
    """The summary and diagnostics of one round. Each is computed on first use."""

    context: InferenceContext
    model_summary: SummaryVariables
    sampling_round: SamplingRound

    @cached_property
    def reported_summary(self) -> SummaryVariables:
        return compute_summary(self.context, Mode.REPORTED)

    @cached_property
    def _draw_groups(self) -> dict[str, xr.Dataset]:
        latest = self.sampling_round
        dataset = inference_data.build_posterior_dataset(
            self.context.posterior, self.reported_summary, self.model_summary
        )
        dataset.attrs.update(
            sweeps=latest.sweep_count, thin=latest.thin, interrupted=int(latest.is_interrupted)
        )
        dataset.update(latest.groups.get("posterior", {}))
        return inference_data.build_draw_groups(self.context, dataset, self.model_summary)

    @cached_property
    def _unconverged_variables(self) -> dict[str, ConvergenceDiagnostics]:
        return find_unconverged_variables(self._draw_groups["posterior"])

    @cached_property
    def _summary_convergence(self) -> dict[str, ConvergenceDiagnostics]:
        return diagnose_convergence(self.context.posterior, self.model_summary)

    def has_converged(self) -> bool:
        """Check the model's summary first, since that needs no one-step correction."""
        return has_converged(self._summary_convergence) and not self._unconverged_variables

    def is_stuck(self) -> bool:
        """Project the sweeps that R-hat needs. Its excess over 1 is inversely proportional."""
        sweep_count = self.sampling_round.sweep_count
        if sweep_count < _MIN_RESTART_SWEEPS:
            return False
        diagnostics = *self._summary_convergence.values(), *self._unconverged_variables.values()
        excess = max(each.r_hat for each in diagnostics) - 1
        return sweep_count * excess / (MAX_R_HAT - 1) > _MAX_PROJECTED_SWEEPS

    def build_outputs(self, stopping_reason: str) -> tuple[FitSummary, xr.DataTree]:
        latest = self.sampling_round
        failures = collect_sampler_failures(
            self._unconverged_variables, latest.statistics, stopping_reason
        )
        summary = FitSummary(
            self.reported_summary, self.model_summary, latest.is_interrupted, failures
        )
        idata = inference_data.build_inference_data(
            self.context.posterior, self._draw_groups, latest.statistics
        )
        for name, group in latest.groups.items():
            if name != "posterior":
                idata[name] = group
        return summary, idata


def sample_on_threads(
    prepared_model: PreparedModel, options: SamplingOptions, seed: int
) -> tuple[InferenceContext, FitSummary, xr.DataTree]:
    """Run pstrat's sampler, and restart it with a higher noise floor if its chains are stuck."""
    attempts_left, spent_sweeps = _MAX_ATTEMPTS, 0
    while True:
        attempts_left -= 1
        may_restart = attempts_left > 0 and can_raise_noise_floor(prepared_model.specification)
        rounds = iterate_thread_rounds(prepared_model, options, seed)
        context, summary, idata = sample_until_converged(
            prepared_model, rounds, options, seed, may_restart
        )
        if summary.failures.stopping_reason != "stuck":
            idata["posterior"].attrs["discarded_sweeps"] = spent_sweeps
            return context, summary, idata
        spent_sweeps += idata["posterior"].attrs["sweeps"]
        prepared_model = raise_noise_floor(context.posterior)


def sample_until_converged(
    prepared_model: PreparedModel,
    rounds: Iterator[SamplingRound],
    options: SamplingOptions,
    seed: int,
    stops_if_stuck: bool = False,
) -> tuple[InferenceContext, FitSummary, xr.DataTree]:
    """Take rounds of increasing length. The stopping rule reads the draws, never a clock."""
    results, moment_draws, stopping_reason = None, np.empty(0), "limit"
    posterior_seed = int(np.random.default_rng(seed).integers(2**62))
    cores = options.cores or count_available_cores()
    try:
        for latest in rounds:
            draws = Draws.concatenate_draws(latest.chains)
            posterior = Posterior(
                prepared_model, draws, len(latest.chains), posterior_seed, cores, latest.is_edited
            )
            posterior = replace(posterior, edit_prior=latest.edit_prior)
            moment_draws = _update_moment_draws(posterior, latest, moment_draws)
            context = build_context(posterior, moment_draws)
            results = _RoundResults(context, compute_summary(context, Mode.MODEL), latest)
            if reason := _find_stopping_reason(results, options):
                stopping_reason = reason
                break
            if stops_if_stuck and results.is_stuck():
                stopping_reason = "stuck"
                break
    except KeyboardInterrupt:
        if results is None:
            raise
        stopping_reason = "interrupted"
    assert results is not None
    return results.context, *results.build_outputs(stopping_reason)


def _find_stopping_reason(results: _RoundResults, options: SamplingOptions) -> str | None:
    if results.sampling_round.is_interrupted:
        return "interrupted"
    if results.sampling_round.is_final:
        return "single_round"
    if options.draws:
        return "draws"
    return "converged" if results.has_converged() else None


def _update_moment_draws(
    posterior: Posterior, latest: SamplingRound, previous: np.ndarray
) -> np.ndarray:
    """Evaluate the summary's moments in the new draws, and reuse those of the retained draws."""
    moments = list_summary_moments(posterior.specification.design)
    if not latest.retained_indices:
        return compute_model_draws(posterior, moments)
    new_draws = Draws.concatenate_draws(
        [chain[len(latest.retained_indices) :] for chain in latest.chains]
    )
    new = compute_model_draws(replace(posterior, draws=new_draws), moments)
    by_chain = (
        posterior.reshape_by_chain(previous)[:, latest.retained_indices],
        posterior.reshape_by_chain(new),
    )
    return np.concatenate(np.concatenate(by_chain, axis=1))


def _is_within_budget(prepared_model: PreparedModel, row_count: int, sweep_count: int) -> bool:
    layout = prepared_model.specification.layout
    tree_count = sum(term.forest.n_trees for term in layout.terms if term.forest)
    work = sweep_count * row_count * (tree_count + len(layout.coefficients))
    return sweep_count <= MAX_SWEEPS and work <= MAX_WORK


@contextmanager
def _show_progress(
    is_enabled: bool, description: str, total: int
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar in a terminal or a notebook, and nothing in a log."""
    if is_enabled:
        from rich.console import Console

        console = Console()
        is_enabled = console.is_terminal or console.is_jupyter
    if not is_enabled:
        yield lambda sweep_count: None
        return
    from rich.progress import Progress

    with Progress(
        console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda sweep_count: bar.advance(task, sweep_count)


def iterate_thread_rounds(
    prepared_model: PreparedModel, options: SamplingOptions, seed: int
) -> Iterator[SamplingRound]:
    """Run pstrat's sampler. Each round doubles the thinning, and drops the first quarter."""
    packed, draw_count, thin = prepared_model.pack_model(), options.draw_count, options.thin
    sweep_count = tune = options.tune_count
    generators = np.random.default_rng(seed).spawn(options.chains)
    chains = [prepared_model.initialize_chain(packed, tune, rng) for rng in generators]
    cores = options.cores or count_available_cores()
    description = f"Sampling {len(chains)} chains"
    retained: list[Draws] = []
    new_count, retained_indices = draw_count, range(0)
    while True:
        total = len(chains) * (tune + new_count * thin)
        with _show_progress(options.progressbar, description, total) as report_progress:
            draws, is_interrupted = run_chains(chains, new_count, thin, cores, report_progress)
        if is_interrupted and (retained or not draws):
            raise KeyboardInterrupt
        if retained:
            draws = [
                Draws.concatenate_draws([old, new])
                for old, new in zip(retained, draws, strict=True)
            ]
        sweep_count += len(draws[0]) * thin if is_interrupted else new_count * thin
        yield SamplingRound(draws, sweep_count, thin, is_interrupted, retained_indices)
        if (
            draw_count < DEFAULT_DRAWS
        ):  # A short run grows to the default length before it is thinned.
            retained_indices = range(draw_count // 8, draw_count)
            draw_count = min(3 * draw_count // 2, DEFAULT_DRAWS)
        else:
            retained_indices, thin = range(draw_count // 4 + 1, draw_count, 2), 2 * thin
        retained = [chain[retained_indices.start :: retained_indices.step] for chain in draws]
        tune, new_count = 0, draw_count - len(retained[0])
        description = "Not converged yet: sampling on"
        if not _is_within_budget(prepared_model, packed.n_rows, sweep_count + new_count * thin):
            return


def iterate_pymc_rounds(
    prepared_model: PreparedModel, pymc_model: Any, options: SamplingOptions, seed: int
) -> Iterator[SamplingRound]:
    """Run `pm.sample`. It cannot resume, so each round restarts with four times the thinning."""
    from pstrat.backend.processes import can_fork
    from pstrat.backend.sample import PymcSampler

    sampler, thin = PymcSampler(prepared_model, pymc_model, options.pymc_keywords), options.thin
    if thin > 1 and not sampler.uses_only_sweep_step:
        raise ValueError(
            f"thin={thin} is for pstrat's own sampler. With NUTS or pymc-bart, raise draws."
        )
    tune = (
        PYMC_TUNE
        if options.tune is None and not sampler.uses_only_sweep_step
        else options.tune_count
    )
    keywords = {"draws": options.draw_count, "tune": tune, "chains": options.chains}
    # Without fork, PyMC's processes would rerun a script that has no main guard, and hang.
    keywords |= {"cores": options.cores or (count_available_cores() if can_fork() else 1)}
    while True:
        chains, statistics, groups = sampler.sample(
            thin, random_seed=seed, progressbar=options.progressbar, **keywords
        )
        is_interrupted = len(chains) < options.chains or len(chains[0]) < options.draw_count
        sweep_count = tune + len(chains[0]) * thin
        yield SamplingRound(
            chains,
            sweep_count,
            thin,
            is_interrupted,
            range(0),
            sampler.is_edited,
            statistics,
            groups,
            is_final=not sampler.uses_only_sweep_step,
        )
        thin *= 4
        row_count = prepared_model.specification.study.n_obs
        if not _is_within_budget(prepared_model, row_count, options.draw_count * thin):
            return
