"""The posterior, and prediction from its stored draws in chunks."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import batched
from typing import Any
from weakref import finalize

import numpy as np

from pstrat.data.assignment import rake_propensity_scores
from pstrat.data.assignment_weights import compute_assignment_weights
from pstrat.data.study import Study
from pstrat.kernels.likelihood_routines import DATA_COLUMNS
from pstrat.model.arithmetic import NUMPY
from pstrat.model.families.base import round_to_grid
from pstrat.model.inputs import EncodedRows, ModelInputs
from pstrat.model.layout import ParameterLayout
from pstrat.model.likelihood import Predictors, RowData
from pstrat.model.priors import Prior
from pstrat.model.specification import ModelSpecification
from pstrat.sampling.chain import Chain
from pstrat.sampling.cores import limit_blas_threads
from pstrat.sampling.draws import Draws, PaddedRows
from pstrat.sampling.packing import PackedModel, TrainingData, pack_model
from pstrat.sampling.pilot import (
    adapt_specification,
    estimate_replication,
    floor_level_dose_noise,
    is_adaptable,
    run_pilot,
)
from pstrat.sampling.propensity import FeatureMap, PropensityModel

SAMPLE_DIMS = ("chain", "draw")
#: The maximum of n_draws * n_rows in one chunk, small enough to fit in the CPU cache.
_CHUNK_SIZE = 150_000


@dataclass(frozen=True, eq=False)
class PreparedModel:
    """A model specification and its fitted feature map, ready for sampling or prediction."""

    specification: ModelSpecification
    feature_map: FeatureMap

    @classmethod
    def from_specification(
        cls, specification: ModelSpecification, propensity: PropensityModel | None = None
    ) -> PreparedModel:
        """Fit the feature map, and adapt the forests' priors as `pstrat.sampling.pilot` describes.

        The propensity model is fitted too, unless `propensity` supplies it.
        """
        specification = floor_level_dose_noise(specification)
        model = cls(specification, FeatureMap.from_specification(specification, propensity))
        replication = estimate_replication(specification)
        if not is_adaptable(specification, replication):
            return model
        with limit_blas_threads():
            pilot = run_pilot(model.pack_model(weight_divisor=replication))
            adapted = adapt_specification(specification, pilot, model.fitted_rows, replication)
        if adapted is specification:
            return model
        return cls(adapted, FeatureMap.from_specification(adapted, model.feature_map.propensity))

    @cached_property
    def fitted_rows(self) -> PaddedRows:
        """The features of the study's covariate patterns."""
        return PaddedRows.from_covariates(
            self.feature_map.compute_features(self.specification.inputs.patterns)
        )

    @cached_property
    def propensity_scores(self) -> np.ndarray:
        """The propensity scores, of shape (n_arms, n_obs).

        Estimated scores are raked to the arm counts in each level of the confounding factors.
        """
        study, inputs = self.specification.study, self.specification.inputs
        log_odds = self.feature_map.propensity.predict_log_odds(inputs.patterns.raw)
        odds = np.exp(np.vstack([np.zeros(log_odds.shape[1]), log_odds]).clip(-30, 30))
        probabilities = (odds / odds.sum(axis=0))[:, inputs.pattern_indices]
        if study.assignment_probability is not None:
            return probabilities
        weights = compute_assignment_weights(study.arm, study.weights, inputs.confounding_factors)
        return rake_propensity_scores(probabilities, study.arm, weights, inputs.confounding_factors)

    @cached_property
    def likelihood_weights(self) -> np.ndarray:
        """Each row's weight in the likelihood, of shape (n_obs,)."""
        return np.maximum(round_to_grid(self.specification.study.weights), 2.0**-20)

    def pack_model(self, weight_divisor: float = 1.0) -> PackedModel:
        model, weights = self.specification, self.likelihood_weights / weight_divisor
        training_data = TrainingData(
            model.rows, model.cell_indices, model.inputs.pattern_indices, weights
        )
        return pack_model(model.layout, self.fitted_rows.padded, training_data)

    def initialize_chain(self, packed: PackedModel, tune: int, rng: np.random.Generator) -> Chain:
        chain, model = Chain(packed, tune, rng), self.specification
        if tune and model.layout.family.is_parametric and not model.design.has_default_assumptions:
            chain.select_initial_state()
        return chain

    def draw_prior(self, n_draws: int, rng: np.random.Generator) -> Draws:
        """Return nearly independent prior draws, by sampling with one row of zero weight."""
        model = self.specification
        if model.layout.pymc_bart_term_indices:
            raise ValueError(
                "Prior sampling is not available with engine='pymc-bart'. Use engine='numba', the "
                "default."
            )
        row = RowData(*(values[:1] if np.ndim(values) else values for values in model.rows))
        training_data = TrainingData(
            row, model.cell_indices[:1], model.inputs.pattern_indices[:1], np.ones(1)
        )
        packed = pack_model(model.layout, self.fitted_rows.padded, training_data)
        packed.data[DATA_COLUMNS.index("weight")] = 0
        chain = Chain(packed, 100, rng)
        chain.warm_up(100)
        return chain.draw_samples(n_draws, 10)


@dataclass(frozen=True, eq=False)
class PredictorDraws(Predictors):
    """The model's predictors for one chunk of draws, evaluated at a set of rows.

    Each array has shape (n_draws, n_rows), or (n_draws, 1) if it is constant across rows.

    Attributes
    ----------
    shape : tuple of int
        `(n_draws, n_rows)`.
    seed : tuple of int
        The seed for random numbers that belong to this chunk.
    """

    shape: tuple[int, int]
    seed: tuple[int, ...]

    def create_rng(self) -> np.random.Generator:
        """Return a new generator, with the same stream each time this chunk is evaluated."""
        return np.random.default_rng(self.seed)

    def broadcast_values(self, values: Any) -> np.ndarray:
        """Broadcast `values` to shape (n_draws, n_rows)."""
        return np.broadcast_to(values, self.shape)

    def select_rows(self, rows: np.ndarray) -> PredictorDraws:
        """Select the rows with the indices `rows`."""
        values = [v if v.shape[1] == 1 else v.take(rows, axis=1) for v in self.values]
        return replace(self, values=values, shape=(self.shape[0], len(rows)))

    def average_over_rows(self) -> PredictorDraws:
        """Replace every term by its mean over the rows."""
        return replace(self, values=[value.mean(axis=1, keepdims=True) for value in self.values])

    def to_float64(self) -> PredictorDraws:
        """Convert every term to float64."""
        return replace(self, values=[np.asarray(value, np.float64) for value in self.values])


@dataclass(frozen=True, eq=False)
class Posterior:
    """A model and its stored draws.

    Attributes
    ----------
    draws : Draws
        The draws of all chains, concatenated. The chains have equal lengths.
    cores : int
        The number of threads for prediction. Results do not depend on it.
    is_edited : bool
        Whether the user edited the model in PyMC before it was sampled.
    edit_prior : Prior or None
        The prior on the primary effect that the edit amounts to, if it keeps the correction.
    """

    prepared_model: PreparedModel
    draws: Draws
    n_chains: int
    seed: int
    cores: int
    is_edited: bool = False
    edit_prior: Prior | None = None

    @property
    def specification(self) -> ModelSpecification:
        return self.prepared_model.specification

    @property
    def study(self) -> Study:
        return self.specification.study

    @property
    def layout(self) -> ParameterLayout:
        return self.specification.layout

    @property
    def inputs(self) -> ModelInputs:
        return self.specification.inputs

    @property
    def uncorrected_reason(self) -> str | None:
        """The reason for reporting the posterior without the one-step correction, or None."""
        if self.is_edited and self.edit_prior is None:
            return "you edited it in PyMC"
        return self.specification.uncorrected_reason

    @property
    def coords(self) -> dict[str, Any]:
        """The xarray coordinates of the `chain` and `draw` dimensions."""
        sizes = self.n_chains, len(self.draws) // self.n_chains
        return dict(zip(SAMPLE_DIMS, map(np.arange, sizes), strict=True))

    @cached_property
    def draw_keys(self) -> np.ndarray:
        """A random identifier for each draw, by which the PyMC model looks up its forests."""
        entropy = self.draws.coefficients[[0, -1]].astype(np.float32).view(np.uint32).ravel()
        return np.random.default_rng([self.seed, *entropy.tolist()]).random(len(self.draws))

    def reshape_by_chain(self, values: np.ndarray) -> np.ndarray:
        """Reshape `values` from (n_chains * n_draws, ...) to (n_chains, n_draws, ...)."""
        return values.reshape(self.n_chains, len(values) // self.n_chains, *values.shape[1:])

    def prepare_rows(self, rows: EncodedRows) -> PaddedRows:
        """Return the padded features of new rows, for prediction."""
        if self.draws.tabulated:
            raise ValueError(
                "engine='pymc-bart' stores its forests at the fitted rows only. To predict at new "
                "rows, fit with engine='numba', the default."
            )
        return PaddedRows.from_covariates(self.prepared_model.feature_map.compute_features(rows))

    def thin_draws(self, max_draws: float) -> Posterior:
        """Return at most `max_draws` evenly spaced draws, as one chain."""
        n_draws = min(int(max_draws), len(self.draws))
        indices = np.arange(n_draws) * len(self.draws) // n_draws
        return replace(self, draws=self.draws[indices], n_chains=1)

    def map_chunks(
        self, function: Callable[[PredictorDraws], dict[Any, Any]], rows: PaddedRows | None = None
    ) -> dict[Any, np.ndarray]:
        """Apply `function` to each chunk, and concatenate each of its arrays along the draws.

        `function` returns a dict of arrays whose first axis is the chunk's draws. `rows` defaults
        to the fitted covariate patterns.
        """
        offset, results = 0, dict[Any, np.ndarray]()
        for chunk_results in self.iterate_chunks(function, rows):
            for name, values in chunk_results.items():
                if name not in results:
                    results[name] = np.empty((len(self.draws), *values.shape[1:]), values.dtype)
                results[name][offset : offset + len(values)] = values
            offset += len(values)
        return results

    def compute_mean(
        self, function: Callable[[PredictorDraws], np.ndarray], rows: PaddedRows | None = None
    ) -> np.ndarray:
        """Return the posterior mean of `function`, without holding its value for all draws."""
        sums = self.iterate_chunks(
            lambda chunk: function(chunk).sum(axis=0, dtype=np.float64), rows
        )
        return reduce(np.add, sums) / len(self.draws)

    def iterate_chunks(
        self, function: Callable[[PredictorDraws], Any], rows: PaddedRows | None = None
    ) -> Iterator[Any]:
        """Yield the result of `function` for each chunk of draws, in order."""
        padded_rows, layout = rows or self.prepared_model.fitted_rows, self.layout
        chunk_draws = max(_CHUNK_SIZE // max(padded_rows.n_rows, self.study.n_obs // 8, 100), 1)

        def evaluate_chunk(start: int) -> Any:
            draws = self.draws[start : start + chunk_draws]
            values, shape = (
                draws.evaluate_terms(layout, padded_rows),
                (len(draws), padded_rows.n_rows),
            )
            predictors = PredictorDraws(layout, values, NUMPY, shape, (self.seed, start))
            return function(predictors.to_float64() if layout.family.is_parametric else predictors)

        starts = range(0, len(self.draws), chunk_draws)
        with limit_blas_threads():
            if self.cores == 1 or len(starts) == 1:
                yield from map(evaluate_chunk, starts)
                return
            with ThreadPoolExecutor(self.cores) as pool:
                for batch in batched(starts, 4 * self.cores, strict=False):
                    yield from pool.map(evaluate_chunk, batch)


_REGISTERED_POSTERIORS: set[Posterior] = set()


def register_posterior(posterior: Posterior, owner: object) -> None:
    """Make the draws of `posterior` available to `find_draw` until `owner` is garbage collected."""
    finalize(owner, _REGISTERED_POSTERIORS.discard, posterior)
    _REGISTERED_POSTERIORS.add(posterior)


def find_draw(key: float) -> tuple[PreparedModel, Draws]:
    """Return the model and the draw with the identifier `key`, from any registered posterior."""
    for posterior in list(_REGISTERED_POSTERIORS):
        if len(indices := np.flatnonzero(posterior.draw_keys == key)):
            return posterior.prepared_model, posterior.draws[indices[0] : indices[0] + 1]
    raise ValueError(
        "These draws refer to the forests of a Fit that is not open here. Save it with Fit.save, "
        'and pass ps.load(path).idata["sampler_state"].dataset.'
    )
