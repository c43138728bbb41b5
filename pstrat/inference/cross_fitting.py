"""Refits of a model to subsets of its rows, for estimands whose definition depends on the data.

A fit's posterior has seen every row, so a group or a ranking that is derived from it cannot be
evaluated on any of them. The refits reuse its features, propensity score and priors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pstrat.inference.context import InferenceContext
from pstrat.inference.nuisances import Nuisances
from pstrat.model.likelihood import RowData
from pstrat.sampling.packing import PackedModel, TrainingData, pack_model
from pstrat.sampling.posterior import Posterior, PreparedModel
from pstrat.sampling.threads import run_chains


@dataclass(frozen=True)
class ChainLength:
    """The warm-up sweeps, the retained draws and the sweeps per draw of one refit."""

    tune: int
    draw_count: int
    thin: int


#: Each refit has four fifths of the rows, so its rule is nearly as good as that of all rows.
FOLD_COUNT = 5
#: A refit's Monte Carlo error makes a selection less accurate, and biases no one-step estimate.
SHORT_CHAIN = ChainLength(tune=150, draw_count=50, thin=3)
#: With more rows than this the posterior is concentrated, so fewer sweeps select as well.
_LARGE_ROW_COUNT, _LARGE_STUDY_CHAIN = 10_000, ChainLength(tune=100, draw_count=40, thin=2)
#: For a refit whose own posterior quantiles are reported.
LONG_CHAIN = ChainLength(tune=300, draw_count=1000, thin=4)


def fit_row_subsets(
    context: InferenceContext, row_masks: Sequence[np.ndarray], length: ChainLength
) -> list[Posterior]:
    """Run one chain on the rows of each boolean mask. Edits to `pymc_model` are not applied."""
    posterior, prepared_model = context.posterior, _use_numba_forests(context.posterior)
    posterior = replace(posterior, prepared_model=prepared_model)
    generators = context.create_generator(stream=11).spawn(len(row_masks))
    chains = [
        prepared_model.initialize_chain(_pack_rows(prepared_model, mask), length.tune, rng)
        for mask, rng in zip(row_masks, generators, strict=True)
    ]
    draws, is_interrupted = run_chains(
        chains, length.draw_count, length.thin, posterior.cores, lambda sweep_count: None
    )
    if is_interrupted:
        raise KeyboardInterrupt
    return [
        replace(posterior, draws=chain_draws, n_chains=1, is_edited=False, edit_prior=None)
        for chain_draws in draws
    ]


def _pack_rows(prepared_model: PreparedModel, mask: np.ndarray) -> PackedModel:
    specification = prepared_model.specification
    training_data = TrainingData(
        RowData(*(values[mask] if np.ndim(values) else values for values in specification.rows)),
        specification.cell_indices[mask],
        specification.inputs.pattern_indices[mask],
        prepared_model.likelihood_weights[mask],
    )
    return pack_model(specification.layout, prepared_model.fitted_rows.padded, training_data)


def _use_numba_forests(posterior: Posterior) -> PreparedModel:
    """Return the model with pstrat's sampler for any forest of engine="pymc-bart"."""
    layout = posterior.layout
    if not layout.pymc_bart_term_indices:
        return posterior.prepared_model
    terms = tuple(
        replace(term, forest=replace(term.forest, engine="numba")) if term.forest else term
        for term in layout.terms
    )
    specification = replace(posterior.specification, layout=replace(layout, terms=terms))
    return replace(posterior.prepared_model, specification=specification)


def build_refit_context(context: InferenceContext, posterior: Posterior) -> InferenceContext:
    """Return a context of `posterior` that shares the weights and the draw count of `context`."""
    refit_context, source = InferenceContext(posterior), context.flat_context
    refit_context.draw_count, refit_context.study = source.draw_count, source.study
    refit_context.observation, refit_context.arm_weighting = (
        source.observation,
        source.arm_weighting,
    )
    return refit_context


@dataclass(frozen=True, eq=False)
class CrossFit:
    """A refit without each fold of the rows.

    Attributes
    ----------
    folds : ndarray of shape (n_rows,)
        Each row's fold.
    fold_contexts : list of InferenceContext
        For each fold, the refit to the other folds.
    context : InferenceContext
        For `Mode.DESIGN_BASED`: each row has the nuisance functions of the refit that omits it.
    """

    folds: np.ndarray
    fold_contexts: list[InferenceContext]
    context: InferenceContext

    def select_held_out(self, fold_values: np.ndarray) -> np.ndarray:
        """Reduce `fold_values` of shape (n_folds, n_rows) to each row's value in its own fold."""
        return fold_values[self.folds, np.arange(len(self.folds))]

    def inflate_errors(
        self, draws: np.ndarray, fold_values: np.ndarray, row_weights: np.ndarray
    ) -> np.ndarray:
        """Widen the draws of a moment whose weight function is the held-out `fold_values`.

        Each fold's rows also chose the other folds' weights, so the folds' errors are correlated
        (Wager 2024). To second order, this adds the variance that is due to the weights' own
        sampling error, which the jackknife over folds estimates. It doubles the variance where
        the weights are pure noise, and adds nothing where they are stable.
        """
        noise_variance = (len(fold_values) - 1) * fold_values.var(axis=0) @ row_weights
        total_variance = np.mean(fold_values**2, axis=0) @ row_weights
        factor = np.sqrt(1 + min(noise_variance / (total_variance + 1e-300), 1))
        return draws.mean() + factor * (draws - draws.mean())


def fit_folds(context: InferenceContext, folds: np.ndarray) -> CrossFit:
    """Refit the model without each value of `folds`, of shape (n_rows,)."""
    masks = [folds != fold for fold in range(folds.max() + 1)]
    length = _LARGE_STUDY_CHAIN if len(folds) > _LARGE_ROW_COUNT else SHORT_CHAIN
    posteriors = fit_row_subsets(context, masks, length)
    estimator = context.flat_context.mean_estimator
    terms = estimator.nuisances.stack_linear_terms()
    for mask, posterior in zip(masks, posteriors, strict=True):
        nuisances = build_refit_context(context, posterior).mean_estimator.nuisances
        terms[..., ~mask] = nuisances.stack_linear_terms()[..., ~mask]
    held_out_context = build_refit_context(context, context.posterior)
    held_out_context.mean_estimator = replace(
        estimator, nuisances=Nuisances.from_linear_terms(terms, context.design.responses)
    )
    fold_contexts = [build_refit_context(context, posterior) for posterior in posteriors]
    return CrossFit(folds, fold_contexts, held_out_context)
