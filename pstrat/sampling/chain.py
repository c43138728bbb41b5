"""One Markov chain: its initialisation, warm-up and sampling."""

import numpy as np

from pstrat.kernels import state
from pstrat.kernels.hamiltonian import HMCState
from pstrat.kernels.records import RECORD, count_max_records
from pstrat.kernels.state import (
    LEAF,
    NONE,
    ConditionalLikelihood,
    ForestSnapshot,
    ForestState,
    LinearState,
    Workspace,
)
from pstrat.kernels.sweep import DrawBuffers, SamplerConfig, run_sweeps
from pstrat.sampling.draws import Draws, ForestDraws
from pstrat.sampling.hessian_directions import initialize_from_directions
from pstrat.sampling.metric import MetricAdapter
from pstrat.sampling.packing import PackedModel
from pstrat.sampling.slope_selection import select_new_slopes

#: The fractions of warm-up at which an adaptation window starts, and the metric is updated.
_WINDOW_FRACTIONS = (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.7, 0.8)
#: The initial fraction of warm-up that accepts every proposal that increases the likelihood.
_GREEDY_FRACTION = 0.1
#: The fractions of warm-up at which the split pseudo-counts are updated; the last removes them.
_DIRECTION_SEARCH_FRACTIONS = (0.02, 0.1, 0.3, 0.7)
#: The initial fraction of warm-up during which deferred forests are not sampled.
_DEFERRED_FRACTION = 0.6
_N_PILOT_RUNS, _PILOT_SWEEPS = 8, 40
TARGET_ACCEPT = 0.85


def _allocate_aligned(*shape: int) -> np.ndarray:
    """Return float32 zeros aligned to 64 bytes, so that no vector load spans two cache lines."""
    buffer = np.zeros(int(np.prod(shape)) + 16, np.float32)
    offset = -buffer.ctypes.data % 64 // 4
    return buffer[offset : offset + len(buffer) - 16].reshape(shape)


def _allocate_forests(settings: np.ndarray, n_columns: int, n_rows: int) -> ForestState:
    """Return forests that are zero everywhere: each tree is a single leaf."""
    trees = np.zeros(settings["n_trees"].sum(), state.TREE)
    trees["column"] = LEAF
    return ForestState(
        settings=settings.copy(),
        trees=trees,
        ridges=np.zeros(settings["n_ridges"].sum(), state.RIDGE),
        leaf_indices=np.ones((len(trees), n_rows), np.uint8),
        split_counts=np.zeros((len(settings), n_columns), np.int64),
        slopes=np.zeros((len(settings), n_columns)),
        tree_sum=_allocate_aligned(len(settings), n_rows),
        fit=_allocate_aligned(len(settings), n_rows),
        expansion_points=_allocate_aligned(len(settings), n_rows),
    )


def _allocate_likelihood(packed: PackedModel) -> ConditionalLikelihood:
    n_rows = packed.n_rows
    return ConditionalLikelihood(
        cell_bounds=packed.cell_bounds,
        data=packed.data,
        term_values=_allocate_aligned(len(packed.arrays.terms), n_rows),
        cache=_allocate_aligned(packed.n_cache_columns, n_rows),
        fit=_allocate_aligned(2, n_rows),
        gradient=_allocate_aligned(2, n_rows),
        curvature=_allocate_aligned(2, n_rows),
        log_likelihood=_allocate_aligned(2, n_rows),
        context=np.zeros(1, state.TERM_CONTEXT),
    )


def _allocate_workspace(forests: ForestState, n_effects: int) -> Workspace:
    n_rows, n_columns = forests.fit.shape[1], forests.slopes.shape[1]
    snapshot = ForestSnapshot(
        trees=np.zeros_like(forests.trees),
        ridges=np.zeros_like(forests.ridges),
        split_counts=np.zeros(n_columns, np.int64),
        slopes=np.zeros(n_columns),
        fit=_allocate_aligned(n_rows),
    )
    return Workspace(
        zeros=_allocate_aligned(n_rows),
        region_codes=np.zeros(n_rows, np.uint8),
        right_mask=np.zeros(n_rows, np.uint8),
        basis=_allocate_aligned(n_rows),
        proposed_basis=_allocate_aligned(n_rows),
        step=_allocate_aligned(n_rows),
        regions=np.zeros(1, state.REGIONS),
        proposed_ridge=np.zeros(1, state.RIDGE),
        levels=np.zeros(n_effects, state.LEVEL),
        snapshot=snapshot,
    )


class Chain:
    """A Markov chain with overdispersed initial values.

    Its draws do not depend on how the sweeps are divided among calls.

    Parameters
    ----------
    packed : PackedModel
    tune : int
        The total number of warm-up sweeps.
    rng : numpy.random.Generator
    target_accept : float, default 0.85
        The HMC acceptance probability that step size adaptation targets.

    Attributes
    ----------
    step_size : float
        The leapfrog step size. Set it to 0 to hold the coefficients fixed.
    n_tuned : int
        The number of warm-up sweeps completed.
    """

    def __init__(
        self,
        packed: PackedModel,
        tune: int,
        rng: np.random.Generator,
        target_accept: float = TARGET_ACCEPT,
    ) -> None:
        self.packed, self.rng, self.target_accept = packed, rng, target_accept
        self.tune, self.n_tuned = tune, 0
        n_coefficients = len(packed.arrays.coefficients)
        n_effects = packed.effect_sets["last"].max(initial=0)
        self.linear = LinearState(
            raw=np.zeros(n_coefficients),
            coefficients=np.zeros(n_coefficients),
            sets=packed.effect_sets.copy(),
            effects=np.zeros(n_effects),
        )
        n_columns = packed.arrays.forest_columns.shape[1]
        self.forests = _allocate_forests(packed.forest_settings, n_columns, packed.n_rows)
        self.likelihood = _allocate_likelihood(packed)
        self.workspace = _allocate_workspace(self.forests, n_effects)
        total_weight = packed.data[0].sum(dtype=np.float64)
        self.step_size = 0.5
        self._metric_adapter = MetricAdapter(
            self.linear, 1 / np.sqrt(1 + total_weight), self.compute_log_posterior
        )
        self._window_starts = {round(fraction * tune) for fraction in _WINDOW_FRACTIONS}
        self._search_sweeps = {round(fraction * tune) for fraction in _DIRECTION_SEARCH_FRACTIONS}
        self._search_sweeps -= {0, tune}
        self._pseudo_counts = np.zeros_like(self.forests.split_counts)
        terms = packed.layout.terms
        self._is_deferred = np.array(
            [term.forest.has_delayed_warmup for term in terms if term.forest], bool
        )
        self._jitter_initial_state()

    @property
    def hmc(self) -> HMCState:
        return self._metric_adapter.hmc

    def _jitter_initial_state(self) -> None:
        """Start each predictor about 0.5 from its prior median on the link scale; jitter scales."""
        coefficients, rng = self.packed.layout.coefficients, self.rng
        slope_sd = 0.5 / np.sqrt(len(self.packed.arrays.features))
        jitter_sds = np.array([slope_sd if each.feature_index else 0.5 for each in coefficients])
        prior_sds = np.array([each.prior.width for each in coefficients])
        self.linear.raw[:] = (
            rng.normal(size=len(jitter_sds)) * jitter_sds / np.maximum(prior_sds, jitter_sds)
        )
        has_prior = self.forests.settings["scale_prior_index"] != NONE
        self.forests.settings["scale"][has_prior] *= rng.uniform(0.3, 1.6, has_prior.sum())
        layout = self.packed.layout
        for record, t in zip(self.forests.settings, layout.forest_term_indices, strict=True):
            # A scale that starts above its prior's upper limit can stay there.
            if (forest := layout.terms[t].forest) and forest.scale_prior:
                upper_quantile = np.exp(forest.scale_prior.transform_from_raw(2.0))
                record["scale"] = min(record["scale"], upper_quantile)
        self.linear.sets["log_sd"] += rng.uniform(-1, 0, len(self.linear.sets))

    def select_initial_state(self) -> None:
        """Take the coefficients of the short pilot run that ends at the highest log posterior.

        If only the outcome's distribution identifies the strata, a chain can otherwise stay in a
        local mode in which two strata are swapped.
        """
        pilots = (Chain(self.packed, _PILOT_SWEEPS, self.rng) for _ in range(_N_PILOT_RUNS))
        self.linear.raw[:] = max(pilots, key=Chain._run_pilot).linear.raw

    def _run_pilot(self) -> float:
        self.warm_up(self.tune)
        return self.compute_log_posterior()

    def compute_log_posterior(self) -> float:
        """Return the log posterior of the raw coefficients and random effects, given all else.

        It also stores their gradients in the HMC state.
        """
        return self._call_kernel(SamplerConfig(1, 0.0, 0.0, 0.0), self._allocate_buffers(0))[1]

    def warm_up(self, n_sweeps: int) -> Draws:
        """Run the next `n_sweeps` of the `tune` sweeps, and return the final state as one draw."""
        stop = self.n_tuned + n_sweeps
        while True:
            if self.n_tuned in self._window_starts and self.step_size:
                if _GREEDY_FRACTION * self.tune < self.n_tuned < max(self._window_starts):
                    self._add_joint_slopes()
                self._metric_adapter.update_metric(reset=self.n_tuned <= 0.25 * self.tune)
            if self.n_tuned in self._search_sweeps:
                self._update_pseudo_counts()
            window_start = max(sweep for sweep in self._window_starts if sweep <= self.n_tuned)
            window_stop = min(
                sweep for sweep in (*self._window_starts, stop) if sweep > self.n_tuned
            )
            fraction = window_start / self.tune
            adaptation_rate = 1.0 if fraction < 0.1 else 0.3 if fraction < 0.75 else 0.06
            is_paused = self._is_deferred & (window_start < round(_DEFERRED_FRACTION * self.tune))
            self.forests.settings["is_sampled"] = (
                self.packed.forest_settings["is_sampled"] * ~is_paused
            )
            buffers = self._run_sweeps(
                1,
                window_stop - self.n_tuned,
                adaptation_rate,
                is_greedy=fraction < _GREEDY_FRACTION,
            )
            self.n_tuned = window_stop
            if window_stop == stop:
                return _collect_draws(buffers)

    def _add_joint_slopes(self) -> None:
        self.compute_log_posterior()  # It leaves each term's scores in the cache.
        entries = select_new_slopes(
            self.packed.arrays, self.forests, self.likelihood.cache, self.hmc.slopes.entries
        )
        if len(entries):
            self._metric_adapter.add_slopes(entries)

    def _update_pseudo_counts(self) -> None:
        """Search for interactions, and favour their columns. The last call only undoes that."""
        self.forests.split_counts[:] -= self._pseudo_counts
        if self.n_tuned < max(self._search_sweeps):
            self.compute_log_posterior()  # It leaves each term's scores in the cache.
            counts = initialize_from_directions(
                self.packed.arrays, self.forests, self.likelihood.cache
            )
            self._pseudo_counts = np.maximum(self._pseudo_counts, counts)
            self.forests.split_counts[:] += self._pseudo_counts

    def draw_samples(self, n_draws: int, thin: int) -> Draws:
        """Run `n_draws * thin` sweeps, and return the state after every `thin` of them."""
        self.forests.settings["is_sampled"] = self.packed.forest_settings["is_sampled"]
        if not self._metric_adapter.n_estimates and self.step_size:
            self._metric_adapter.update_metric(reset=True)
        return _collect_draws(self._run_sweeps(n_draws, thin, 0.0, is_greedy=False))

    def _allocate_buffers(self, n_draws: int) -> DrawBuffers:
        settings, linear = self.forests.settings, self.linear
        return DrawBuffers(
            coefficients=np.empty((n_draws, len(linear.raw))),
            log_sds=np.empty((n_draws, len(linear.sets))),
            effects=np.empty((n_draws, len(linear.effects)), np.float32),
            scales=np.empty((n_draws, len(settings))),
            acceptance=np.empty(n_draws),
            records=np.empty(n_draws and n_draws * count_max_records(settings), RECORD),
            record_offsets=np.zeros(n_draws * len(settings) + 1, np.int64),
        )

    def _call_kernel(self, config: SamplerConfig, buffers: DrawBuffers) -> tuple[float, float]:
        chain_state = self.linear, self.forests, self.likelihood, self.workspace, self.hmc
        return run_sweeps(self.packed.arrays, *chain_state, config, self.rng, buffers)

    def _run_sweeps(
        self, n_draws: int, thin: int, adaptation_rate: float, is_greedy: bool
    ) -> DrawBuffers:
        buffers = self._allocate_buffers(n_draws)
        self.likelihood.context["is_greedy"] = is_greedy
        config = SamplerConfig(
            int(thin), float(self.step_size), adaptation_rate, self.target_accept
        )
        self.step_size, _ = self._call_kernel(config, buffers)
        return buffers


def _collect_draws(buffers: DrawBuffers) -> Draws:
    record_counts = np.diff(buffers.record_offsets).reshape(buffers.scales.shape)
    forests = ForestDraws(buffers.records[: buffers.record_offsets[-1]].copy(), record_counts)
    return Draws(
        buffers.coefficients,
        buffers.log_sds,
        buffers.effects,
        buffers.scales,
        buffers.acceptance,
        forests,
    )
