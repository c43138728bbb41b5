"""Metropolis-Hastings for the posterior times an edit's density.

Let p be the tilted posterior (see `tilting`), and w the edit's density divided by the tilt, so that
the target is p w. A proposal is a block of updates that are each reversible for p. The same block
in reverse order is its time reversal, so the acceptance ratio is w(proposal) / w(current), and
neither p nor the proposal's density is evaluated. The order is kept after an acceptance and
reversed after a rejection. That satisfies skew detailed balance, and mixes like a systematic scan.

The edit's own continuous parameters move with the proposal, by a linear function of its change in
the terms. That map preserves volume and is undone by the reverse move, so the ratio is unchanged.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from pstrat.kernels.likelihood_routines import DATA_COLUMNS
from pstrat.kernels.reversible import COEFFICIENTS, list_updates, run_updates
from pstrat.sampling.chain import Chain
from pstrat.sampling.tilting import find_tilt_directions

#: The number of unedited sweeps from which the tilt's directions are estimated, and the number of
#: them per evaluation of the edit's gradient.
_DIRECTION_SWEEPS, _GRADIENT_INTERVAL = 24, 3
#: The tilt's learning rate in the first half of adaptation. It then decays as 1 / n.
_INITIAL_LEARNING_RATE = 0.15
#: Below this acceptance rate of whole sweeps, each update is accepted or rejected separately.
_MIN_SWEEP_ACCEPTANCE = 0.1
#: The minimum z-score of a nonzero regression slope of an added parameter on a direction.
_MIN_SLOPE_Z_SCORE = 3.0
#: The minimum number of sweeps from which those slopes and the acceptance rate are estimated.
_MIN_ADAPTATION_SWEEPS = 20


class EditDensity(Protocol):
    """The log density that an edit adds, in two stages so that the first can be reused."""

    def compute_summary(self, chain: Chain) -> Any:
        """Return everything that the density needs from the chain's current state."""

    def compute_log_density(self, summary: Any, parameters: np.ndarray) -> float:
        """Return the log density, given the flattened values of the added parameters."""

    def compute_term_gradient(self, chain: Chain, parameters: np.ndarray) -> np.ndarray:
        """Return an approximate gradient in the terms' values, of shape (n_terms, n_rows)."""


class _AdaptationRecord(NamedTuple):
    projection: np.ndarray
    parameters: np.ndarray
    acceptance: float


class EditedChain:
    """Samples an edited posterior, with proposals from a chain of the unedited one.

    Parameters
    ----------
    chain : Chain
        Its packed model must come from `add_tilt_columns`, and belong to this chain alone.
    density : EditDensity
    parameters : ndarray of shape (n_parameters,)
        The initial values of the added continuous parameters.

    Attributes
    ----------
    summary : object
        `density.compute_summary` of the current state.
    log_density : float
        The edit's log density in the current state.
    blocks : list of ndarray of UPDATE
        Each is one proposal, in its current order.
    directions : ndarray of shape (n_directions, n_terms * n_rows)
    tilt : ndarray of shape (n_directions,)
        The tilt is `tilt @ directions`.
    parameter_slopes : ndarray of shape (n_parameters, n_directions)
        The move of the added parameters, per unit of a proposal's move in each direction.
    hmc_acceptance : float
        The acceptance probability of the latest HMC transition.
    """

    def __init__(self, chain: Chain, density: EditDensity, parameters: np.ndarray) -> None:
        self.chain, self.density, self.parameters = chain, density, parameters
        self.blocks = [list_updates(chain.packed.arrays.terms, chain.forests.settings)]
        self.hmc_acceptance = 1.0
        # Rejection copies bytes, which is many times faster than copying structured elements.
        state_arrays = (*chain.linear, *chain.forests, chain.likelihood.term_values)
        self._state = [array.reshape(-1).view(np.uint8) for array in state_arrays]
        self._saved_state = [array.copy() for array in self._state]
        self._term_values = chain.likelihood.term_values.reshape(-1)
        self._history: list[_AdaptationRecord] = []
        self.set_directions(np.zeros((0, len(self._term_values))))
        self.refresh_state()

    def refresh_state(self) -> None:
        """Recompute the cached values, after anything but `run_sweep` has changed the state."""
        self.chain.compute_log_posterior()
        self.summary = self.density.compute_summary(self.chain)
        self.set_parameters(self.parameters)

    def set_parameters(self, parameters: np.ndarray) -> None:
        self.parameters = parameters
        self.log_density = self.density.compute_log_density(self.summary, parameters)

    def set_directions(self, directions: np.ndarray) -> None:
        """Replace `directions`, and reset `tilt` and `parameter_slopes` to zero."""
        self.directions = directions
        self.parameter_slopes = np.zeros((len(self.parameters), len(directions)))
        self.set_tilt(np.zeros(len(directions)))

    def set_tilt(self, tilt: np.ndarray) -> None:
        self.tilt, data = tilt, self.chain.packed.data
        weight, columns = data[DATA_COLUMNS.index("weight")], data[len(DATA_COLUMNS) :]
        # The likelihood multiplies each row by its weight. Directions are 0 where the weight is.
        row_tilt = (tilt @ self.directions).reshape(columns.shape)
        np.divide(row_tilt, weight, out=columns, where=weight > 0, casting="same_kind")

    def run_sweep(self) -> float:
        """Propose each block once, and return the fraction that was accepted."""
        return self._run_blocks()[0]

    def _run_blocks(self) -> tuple[float, np.ndarray]:
        """Return the fraction of accepted blocks, and the sum of their proposed projected moves."""
        accepted_count, total_move = 0, np.zeros(len(self.directions))
        for block_index, updates in enumerate(self.blocks):
            for saved, array in zip(self._saved_state, self._state, strict=True):
                saved[:] = array
            projection = self.directions @ self._term_values
            self._run_updates(updates)
            move = self.directions @ self._term_values - projection
            total_move += move
            parameters = self.parameters + self.parameter_slopes @ move
            summary = self.density.compute_summary(self.chain)
            log_density = self.density.compute_log_density(summary, parameters)
            # A state outside the edit's support accepts every proposal, until one is inside it.
            if not np.isfinite(self.log_density) or (
                log_density - self.log_density - self.tilt @ move
                > -self.chain.rng.standard_exponential()
            ):
                self.summary, self.parameters, self.log_density = summary, parameters, log_density
                accepted_count += 1
            else:
                for saved, array in zip(self._saved_state, self._state, strict=True):
                    array[:] = saved
                self.blocks[block_index] = updates[::-1].copy()
        return accepted_count / len(self.blocks), total_move

    def _run_updates(self, updates: np.ndarray) -> None:
        chain = self.chain
        state = chain.linear, chain.forests, chain.likelihood, chain.workspace, chain.hmc
        acceptance = run_updates(
            chain.packed.arrays, *state, updates, float(chain.step_size), chain.rng
        )
        if len(updates) > 1 or updates[0]["kind"] == COEFFICIENTS:
            self.hmc_acceptance = acceptance

    def estimate_directions(self) -> None:
        """Run unedited sweeps, and set `directions` from the edit's gradients in their states."""
        increments = np.empty((_DIRECTION_SWEEPS, len(self._term_values)), np.float32)
        gradients = np.empty_like(increments[::_GRADIENT_INTERVAL])
        for sweep_index, increment in enumerate(increments):
            increment[:] = -self._term_values
            for updates in self.blocks:
                self._run_updates(updates)
            increment += self._term_values
            if sweep_index % _GRADIENT_INTERVAL == 0:
                gradient = self.density.compute_term_gradient(self.chain, self.parameters)
                gradients[sweep_index // _GRADIENT_INTERVAL] = gradient.ravel()
        gradients[~np.isfinite(gradients).all(axis=1)] = 0
        self.set_directions(find_tilt_directions(gradients, increments))
        self.refresh_state()

    def run_adaptive_sweep(self, sweep_index: int, sweep_count: int) -> float:
        """Run one of `sweep_count` warm-up sweeps, and return the fraction that was accepted.

        The tilt follows a Robbins-Monro recursion to the value at which proposals have no drift.
        """
        is_in_support = np.isfinite(self.log_density)
        acceptance, move = self._run_blocks()
        if is_in_support:
            decay_count = max(sweep_index - sweep_count // 2, 0)
            self.set_tilt(self.tilt - move / (1 / _INITIAL_LEARNING_RATE + decay_count))
            projection = self.directions @ self._term_values
            self._history.append(_AdaptationRecord(projection, self.parameters, acceptance))
        if sweep_index + 1 in (sweep_count // 4, sweep_count // 2, sweep_count):
            self._adapt_proposal(may_split=sweep_index + 1 == sweep_count)
        return acceptance

    def _adapt_proposal(self, may_split: bool) -> None:
        if len(self._history) < _MIN_ADAPTATION_SWEEPS:
            return
        projections, parameters, acceptances = map(np.array, zip(*self._history, strict=True))
        self._history.clear()
        self.parameter_slopes = _estimate_significant_slopes(projections, parameters)
        if may_split and acceptances.mean() < _MIN_SWEEP_ACCEPTANCE:
            updates = np.concatenate(self.blocks)
            self.blocks = np.split(updates, len(updates))


def _estimate_significant_slopes(predictors: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Return least squares slopes of shape (n_responses, n_predictors), or 0 within their noise.

    The predictors must have a scale near 1, since a unit ridge penalty is added.
    """
    predictors, responses = predictors - predictors.mean(0), responses - responses.mean(0)
    inverse = np.linalg.inv(predictors.T @ predictors + np.eye(predictors.shape[1]))
    slopes = responses.T @ predictors @ inverse
    residual_variance = np.var(responses - predictors @ slopes.T, axis=0)
    standard_errors = np.sqrt(np.outer(residual_variance, np.diag(inverse)))
    return slopes * (np.abs(slopes) > _MIN_SLOPE_Z_SCORE * standard_errors)
