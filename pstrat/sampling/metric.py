"""Adaptation of the HMC metric (mass matrix), from finite differences of the gradient."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import block_diag

from pstrat.kernels.hamiltonian import HMCState
from pstrat.kernels.joint_slopes import JointSlopes
from pstrat.kernels.state import JOINT_SLOPE, LinearState

#: The finite-difference step in the random effects.
_EFFECT_STEP = 0.02


class MetricAdapter:
    """Owns a chain's `HMCState`, and sets its metric from a running mean of negative Hessians.

    Parameters
    ----------
    linear : LinearState
    initial_sd : float
        A guess at the posterior standard deviation of a raw coefficient or a slope.
    compute_log_posterior : callable
        Evaluates the log posterior at `linear`, and stores its gradients in `hmc`.

    Attributes
    ----------
    hmc : HMCState
    n_estimates : int
        The number of Hessians in the running mean.
    """

    def __init__(
        self, linear: LinearState, initial_sd: float, compute_log_posterior: Callable[[], float]
    ) -> None:
        self._linear, self._compute_log_posterior = linear, compute_log_posterior
        self._initial_sd = initial_sd
        # Its columns have about one posterior standard deviation, with every slope nonzero.
        self._step_basis = initial_sd * np.eye(len(linear.raw))
        self._allocate_state(np.zeros(0, JOINT_SLOPE))

    def add_slopes(self, entries: np.ndarray) -> None:
        """Add JOINT_SLOPE `entries` to the position. This discards the earlier Hessians."""
        self._step_basis = block_diag(self._step_basis, self._initial_sd * np.eye(len(entries)))
        self._allocate_state(np.concatenate([self.hmc.slopes.entries, entries], dtype=JOINT_SLOPE))

    def _allocate_state(self, entries: np.ndarray) -> None:
        size, n_slopes, n_effects = len(self._step_basis), len(entries), len(self._linear.effects)
        self.hmc = HMCState(
            covariance_factor=self._initial_sd * np.eye(size),
            shear=np.zeros((size, n_effects)),
            slopes=JointSlopes(
                entries,
                directions=np.eye(size)[size - n_slopes :],
                curvature=np.eye(n_slopes) / self._initial_sd**2,
                cholesky_factor=np.zeros((n_slopes, n_slopes)),
            ),
            momentum=np.zeros(size),
            gradient=np.zeros(size),
            effect_gradient=np.zeros(n_effects),
            initial_raw=np.zeros(len(self._linear.raw)),
            initial_effects=np.zeros(n_effects),
        )
        self._precision, self.n_estimates = np.zeros((size, size)), 0

    def update_metric(self, reset: bool) -> None:
        """Add the Hessian at the current state to the mean. `reset` discards the earlier ones."""
        hmc, size = self.hmc, len(self._step_basis)
        hmc.slopes.entries["precision"] = 1.0  # As for the raw coefficients.
        steps = 0.3 * self._step_basis
        gradient = self._compute_gradient(np.zeros(size), 0.0)
        differences = np.array([gradient - self._compute_gradient(step, 0.0) for step in steps.T])
        curvature = np.linalg.solve(steps.T, differences)
        position_block, cross_block = curvature[:, :size], curvature[:, size:]
        shear = self._estimate_shear(cross_block, gradient[size:])
        precision = position_block - shear @ cross_block.T  # The Schur complement.
        if not np.isfinite(precision).all():
            return
        self.n_estimates = 1 if reset else self.n_estimates + 1
        self._precision += ((precision + precision.T) / 2 - self._precision) / self.n_estimates
        hmc.shear[:] += (shear - hmc.shear) / self.n_estimates
        eigenvalues, eigenvectors = np.linalg.eigh(self._precision)
        # The prior is standard normal, so clip the precision at 1.
        eigenvalues = np.maximum(np.abs(eigenvalues), 1)
        self._step_basis = eigenvectors / np.sqrt(eigenvalues)
        self._factorize_precision(eigenvectors * eigenvalues @ eigenvectors.T)

    def _factorize_precision(self, precision: np.ndarray) -> None:
        """Set the coefficients' factor given the slopes, and the slopes' marginal curvature."""
        slopes, count = self.hmc.slopes, len(self._linear.raw)
        factor = np.linalg.inv(np.linalg.cholesky(precision[:count, :count], upper=True))
        self.hmc.covariance_factor[:count, :count] = factor
        slopes.directions[:, :count] = -precision[count:, :count] @ factor @ factor.T
        prior_precision = np.eye(len(slopes.entries))
        slopes.curvature[:] = slopes.directions @ precision @ slopes.directions.T - prior_precision

    def _compute_gradient(self, step: np.ndarray, effect_step: np.ndarray | float) -> np.ndarray:
        """Return the gradient at the current state plus the steps: the position, then effects."""
        linear, hmc = self._linear, self.hmc
        raw, effects = linear.raw.copy(), linear.effects.copy()
        linear.raw[:] += step[: len(raw)]
        hmc.slopes.entries["step"] = step[len(raw) :]
        linear.effects[:] += effect_step
        self._compute_log_posterior()
        linear.raw[:], linear.effects[:], hmc.slopes.entries["step"] = raw, effects, 0.0
        return np.concatenate([hmc.gradient, hmc.effect_gradient])

    def _estimate_shear(self, cross_block: np.ndarray, effect_gradient: np.ndarray) -> np.ndarray:
        """Return `cross_block` times the inverse of the random effects' negative Hessian.

        `cross_block` has shape (size, n_effects). Within a grouping factor the Hessian is
        block diagonal by level, so one gradient per set of effects estimates every level's block.
        """
        sets, size = self._linear.sets, len(cross_block)
        shear, groupings = np.zeros_like(cross_block), np.unique(sets["grouping"])
        for grouping in groupings:
            factor_sets = sets[sets["grouping"] == grouping]
            indices = np.array(
                [np.arange(first, last) for first, last in factor_sets[["first", "last"]]]
            )
            differences = []
            for set_indices in indices:
                step = np.zeros(len(effect_gradient))
                step[set_indices] = _EFFECT_STEP
                gradient = self._compute_gradient(np.zeros(size), step)[size:]
                differences.append((effect_gradient - gradient)[indices] / _EFFECT_STEP)
            curvature = np.transpose(differences, (2, 0, 1))  # (n_levels, n_sets, n_sets)
            if not np.isfinite(curvature).all():
                continue
            # In units of the prior standard deviation, the prior precision is 1, so clip there.
            sd = np.exp(factor_sets["log_sd"])
            eigenvalues, eigenvectors = np.linalg.eigh(curvature * sd * sd[:, None])
            inverse = (
                eigenvectors / np.maximum(eigenvalues, 1)[:, None] @ eigenvectors.swapaxes(1, 2)
            )
            inverse *= sd * sd[:, None]
            shear[:, indices] = np.einsum("lij,kjl->kil", inverse, cross_block[:, indices])
        # Each crossed factor alone could offset the whole step, so divide it among them.
        return shear / max(len(groupings), 1)
