"""The exact bias of AIPW, and a design whose nuisance functions are known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit

from pstrat.data.linear import Array
from pstrat.simulation.theory_curves import NOISE_SD, quadratic


@dataclass(frozen=True)
class Bias:
    """The bias of AIPW and its upper bound, as `aipw_bias` returns them.

    Parameters
    ----------
    bias : float
        The exact bias, conditional on the fitted nuisance functions.
    propensity_error : float
        The L2 error of the fitted propensity score.
    outcome_error : float
        The sum of the L2 errors of the two fitted outcome means.
    margin : float
        The minimum distance of a fitted propensity score from 0 or 1.
    bound : float
        `propensity_error * outcome_error / margin`, an upper bound on the absolute bias.

    Examples
    --------
    >>> from pstrat.simulation import theory
    >>> theory.aipw_bias([0.3], ([0.0], [0.0]), [0.5], ([1.0], [2.0]))
    Bias(bias=1.2, propensity_error=0.2, outcome_error=3, margin=0.5, bound=1.2)
    """

    bias: float
    propensity_error: float
    outcome_error: float
    margin: float
    bound: float

    def __repr__(self) -> str:
        return f"Bias({', '.join(f'{name}={value:.4g}' for name, value in vars(self).items())})"


def aipw_bias(
    propensity: ArrayLike, means: ArrayLike, fitted_propensity: ArrayLike, fitted_means: ArrayLike
) -> Bias:
    """Compute the bias of AIPW with fitted nuisance functions (marked ~) instead of the true ones.

        bias = E[(e~ - e) {(m1~ - m1) / e~ + (m0~ - m0) / (1 - e~)}]

    Evaluate every function at the same points: a sample or a grid from the distribution of the
    covariates, independent of the training rows.

    Parameters
    ----------
    propensity : array-like of shape (n_points,)
        The true propensity score, e.
    means : array-like of shape (2, n_points)
        The true outcome means, (m0, m1).
    fitted_propensity : array-like of shape (n_points,)
        The fitted propensity score, e~.
    fitted_means : array-like of shape (2, n_points)
        The fitted outcome means, (m0~, m1~).

    Returns
    -------
    Bias
        The exact bias, the L2 errors of the nuisance functions, and the bound that they imply.

    Raises
    ------
    ValueError
        If a value of `fitted_propensity` is not strictly between 0 and 1.

    Examples
    --------
    With the true propensity score, misspecified outcome means cause no bias.

    >>> import numpy as np
    >>> from pstrat.simulation import theory
    >>> truth, x = theory.Truth(), np.linspace(-1, 1, 101)
    >>> propensity, means = truth.propensity(x), truth.means(x)
    >>> theory.aipw_bias(propensity, means, propensity, means + 0.2).bias
    0.0
    """
    fitted_score = np.asarray(fitted_propensity, dtype=float)
    margin = float(np.minimum(fitted_score, 1 - fitted_score).min())
    if not margin > 0:
        raise ValueError(
            "fitted_propensity must be strictly between 0 and 1; got values from "
            f"{fitted_score.min():g} to {fitted_score.max():g}."
        )
    score_error = fitted_score - np.asarray(propensity)
    control_error, treated_error = np.subtract(fitted_means, means)
    weighted_error = treated_error / fitted_score + control_error / (1 - fitted_score)
    propensity_error = _compute_l2_norm(score_error)
    outcome_error = _compute_l2_norm(control_error) + _compute_l2_norm(treated_error)
    return Bias(
        bias=float(np.mean(score_error * weighted_error)),
        propensity_error=propensity_error,
        outcome_error=outcome_error,
        margin=margin,
        bound=propensity_error * outcome_error / margin,
    )


def _compute_l2_norm(values: Array) -> float:
    return float(np.mean(values**2) ** 0.5)


@dataclass(frozen=True)
class Truth:
    """A confounded design with quadratic nuisance functions, which a linear model misspecifies.

        X ~ Uniform(-1, 1)
        logit P(Z = 1 | X) = -0.5 + 0.5 X + 1.5 X^2
        Y = 1 + 1.25 X + 1.5 X^2 + W (1 + X) + Normal(0, 0.7)

    Parameters
    ----------
    noncompliance : bool, default False
        If false, W = Z and the estimand is the ATE. If true, the estimand is the LATE, with
        P(W(0) = 1 | X) = 0.05 + 0.2 X^2 and P(W(1) = 1 | X) = 0.8 + 0.15 X - 0.2 X^2.

    Examples
    --------
    >>> from pstrat.simulation import theory
    >>> outcome_effect, treatment_effect = theory.Truth(noncompliance=True).contrasts()
    >>> round(outcome_effect / treatment_effect, 3)
    1.081
    """

    noncompliance: bool = False

    def propensity(self, x: Array) -> Array:
        """Evaluate the propensity score, P(Z = 1 | X = x).

        Parameters
        ----------
        x : ndarray of shape (n_points,)
            Values of the covariate.

        Returns
        -------
        ndarray of shape (n_points,)
            The propensity score at each value.

        Examples
        --------
        >>> import numpy as np
        >>> from pstrat.simulation import theory
        >>> theory.Truth().propensity(np.array([0.0, 1.0])).round(2)
        array([0.38, 0.82])
        """
        return expit(-0.5 + 0.5 * x + 1.5 * x**2)

    def uptake(self, x: Array) -> Array:
        """Evaluate the probability of treatment, E(W | Z = z, X = x).

        Parameters
        ----------
        x : ndarray of shape (n_points,)
            Values of the covariate.

        Returns
        -------
        ndarray of shape (2, n_points)
            The probabilities for z = 0 and for z = 1.

        Examples
        --------
        >>> import numpy as np
        >>> from pstrat.simulation import theory
        >>> theory.Truth(noncompliance=True).uptake(np.zeros(1)).tolist()
        [[0.05], [0.8]]
        """
        if self.noncompliance:
            return np.array([0.05 + 0.2 * x**2, 0.8 + 0.15 * x - 0.2 * x**2])
        return np.array([np.zeros_like(x), np.ones_like(x)])

    def means(self, x: Array) -> Array:
        """Evaluate the outcome means, E(Y | Z = z, X = x).

        Parameters
        ----------
        x : ndarray of shape (n_points,)
            Values of the covariate.

        Returns
        -------
        ndarray of shape (2, n_points)
            The means for z = 0 and for z = 1.

        Examples
        --------
        >>> import numpy as np
        >>> from pstrat.simulation import theory
        >>> theory.Truth().means(np.array([0.0, 1.0])).tolist()
        [[1.0, 3.75], [2.0, 5.75]]
        """
        return quadratic(x) + (1 + x) * self.uptake(x)

    def contrasts(self) -> tuple[float, float]:
        """Compute the intention-to-treat effects, whose ratio is the estimand.

        Returns
        -------
        outcome_effect : float
            The average effect of Z on Y.
        treatment_effect : float
            The average effect of Z on W.

        Examples
        --------
        >>> from pstrat.simulation import theory
        >>> [round(effect, 3) for effect in theory.Truth(noncompliance=True).contrasts()]
        [0.667, 0.617]
        """
        x, weights = np.polynomial.legendre.leggauss(4)  # Exact for polynomials up to degree 7.
        outcome_effect, treatment_effect = (
            (means[1] - means[0]) @ weights / 2 for means in (self.means(x), self.uptake(x))
        )
        return float(outcome_effect), float(treatment_effect)

    def sample(self, n: int, random_seed: int | np.random.Generator | None = None) -> pd.DataFrame:
        """Draw a data set.

        Parameters
        ----------
        n : int
            The number of rows.
        random_seed : int, Generator or None, default None
            The source of randomness.

        Returns
        -------
        DataFrame of shape (n, 4)
            The covariate `x`, the instrument `z`, the treatment `w` and the outcome `y`.

        Examples
        --------
        >>> from pstrat.simulation import theory
        >>> theory.Truth().sample(100, random_seed=1).shape
        (100, 4)
        """
        rng = np.random.default_rng(random_seed)
        x = rng.uniform(-1, 1, n)
        z = (rng.random(n) < self.propensity(x)).astype(int)
        w = (rng.random(n) < np.choose(z, self.uptake(x))).astype(int)
        y = quadratic(x) + w * (1 + x) + rng.normal(0, NOISE_SD, n)
        return pd.DataFrame({"x": x, "z": z, "w": w, "y": y})
