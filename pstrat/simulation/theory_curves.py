"""Learning curves: the rate at which a learner's error decreases with the sample size."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.stats import qmc
from sklearn.base import BaseEstimator, RegressorMixin

from pstrat.comparators.learners import clone_with_seed, fit_predict
from pstrat.data.arguments import require_count
from pstrat.data.linear import Array
from pstrat.results import plots
from pstrat.results.table import Table

NOISE_SD = 0.7


def quadratic(x: Array) -> Array:
    """Evaluate 1 + 1.25 x + 1.5 x^2, the default regression function of `learning_curve`.

    Parameters
    ----------
    x : ndarray of shape (n_points,)
        Values of the covariate.

    Returns
    -------
    ndarray of shape (n_points,)
        The function at each value.

    Examples
    --------
    >>> import numpy as np
    >>> from pstrat.simulation import theory
    >>> theory.quadratic(np.array([0.0, 1.0])).tolist()
    [1.0, 3.75]
    """
    return 1 + 1.25 * x + 1.5 * x**2


class Histogram(RegressorMixin, BaseEstimator):
    """A regressogram: the mean of the target in round(n^(1/3)) equal-width bins of one covariate.

    Attributes
    ----------
    edges_ : ndarray of shape (n_bins - 1,)
        The interior bin edges.
    means_ : ndarray of shape (n_bins,)
        The mean of the target in each bin. An empty bin has the overall mean.

    Examples
    --------
    >>> import numpy as np
    >>> from pstrat.simulation import theory
    >>> x = np.arange(8.0)
    >>> theory.Histogram().fit(x[:, None], x).means_.tolist()
    [1.5, 5.5]
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Compute the bin edges and the mean of each bin.

        Parameters
        ----------
        X : array-like of shape (n_rows, 1)
            The covariate.
        y : array-like of shape (n_rows,)
            The target.

        Returns
        -------
        Histogram
            This estimator, fitted.

        Raises
        ------
        ValueError
            If `X` does not have exactly one column.

        Examples
        --------
        >>> import numpy as np
        >>> from pstrat.simulation import theory
        >>> x = np.arange(8.0)
        >>> theory.Histogram().fit(x[:, None], x).edges_.tolist()
        [3.5]
        """
        X, y = np.asarray(X), np.asarray(y)
        if X.shape[1] != 1:
            raise ValueError(f"Histogram requires X to have 1 column; got {X.shape[1]}.")
        bin_count = round(len(y) ** (1 / 3))
        self.edges_ = np.linspace(X.min(), X.max(), bin_count + 1)[1:-1]
        bin_indices = np.searchsorted(self.edges_, X[:, 0])
        counts = np.bincount(bin_indices, minlength=bin_count)
        sums = np.bincount(bin_indices, y, bin_count)
        self.means_ = np.divide(sums, counts, out=np.full(bin_count, y.mean()), where=counts > 0)
        return self

    def predict(self, X: Any) -> Array:
        """Predict the target by the mean of each row's bin.

        Parameters
        ----------
        X : array-like of shape (n_rows, 1)
            The covariate. A value outside the training range falls in the nearest bin.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predictions.

        Examples
        --------
        >>> import numpy as np
        >>> from pstrat.simulation import theory
        >>> x = np.arange(8.0)
        >>> theory.Histogram().fit(x[:, None], x).predict([[0.0], [100.0]]).tolist()
        [1.5, 5.5]
        """
        return self.means_[np.searchsorted(self.edges_, np.asarray(X)[:, 0])]


def learning_curve(
    learners: Any,
    truth: Callable[..., Array] = quadratic,
    *,
    target: Callable[..., Array] | None = None,
    n_covariates: int = 1,
    noise: float = NOISE_SD,
    smoothness: float = 1.0,
    sizes: Sequence[int] = (200, 400, 800, 1600, 3200, 6400),
    n_repeats: int = 120,
    random_seed: int | None = 0,
) -> Table:
    """Estimate the L2 error of regression learners as a function of the sample size.

    The data are Y = truth(X) + Normal(0, noise), with X uniform on [-1, 1]^d, and

        error = sqrt(mean over repetitions of E{fit(X) - target(X)}^2).

    No learner converges faster than the minimax rate n^(-s / (2 s + d)) on all functions with s
    bounded derivatives. AIPW requires two log-log slopes whose sum is below -1/2.

    Parameters
    ----------
    learners : scikit-learn regressor, or dict of them
        The learners. The keys of a dict label the results.
    truth : callable, default `quadratic`
        The regression function, with one array argument per covariate.
    target : callable or None, default None
        The function against which the error is measured. None uses `truth`.
    n_covariates : int, default 1
        The dimension d.
    noise : float, default 0.7
        The standard deviation of the noise.
    smoothness : float, default 1
        The number of bounded derivatives, s, in the minimax rate.
    sizes : sequence of int, default (200, 400, 800, 1600, 3200, 6400)
        The sample sizes.
    n_repeats : int, default 120
        The number of data sets per sample size.
    random_seed : int or None, default 0
        The seed of the data and the learners.

    Returns
    -------
    Table
        Indexed by `learner` and `n`, with the columns `error`, `root_n_error` (the error times
        sqrt(n)), `slope` (the learner's log-log slope) and `minimax` (the minimax rate at n).

    Raises
    ------
    ValueError
        If `sizes` has fewer than two distinct values or one below 2, or if `smoothness`,
        `n_covariates` or `n_repeats` is not positive.

    Examples
    --------
    >>> from pstrat.simulation import theory
    >>> table = theory.learning_curve(theory.Histogram(), sizes=(200, 6400), n_repeats=10)
    >>> round(float(table["slope"].iloc[0]), 1)
    -0.3
    """
    require_count("n_repeats", n_repeats, 1)
    require_count("n_covariates", n_covariates, 1)
    if len(set(sizes)) < 2 or min(sizes) < 2:
        raise ValueError(
            f"sizes must have at least two distinct values, each at least 2; got {sizes!r}."
        )
    if smoothness <= 0:
        raise ValueError(f"smoothness must be positive; got {smoothness!r}.")
    if not isinstance(learners, Mapping):
        learners = {type(learners).__name__: learners}
    rng, sample_sizes = np.random.default_rng(random_seed), np.unique(sizes)
    models = [clone_with_seed(learner, int(rng.integers(2**31))) for learner in learners.values()]
    test_points = 2 * qmc.Sobol(n_covariates, rng=rng).random(4096) - 1
    target_values = (target or truth)(*test_points.T)
    mse_sums = np.zeros((len(models), len(sample_sizes)))
    for size_index, n in enumerate(sample_sizes):
        for _ in range(n_repeats):
            x = rng.uniform(-1, 1, (n, n_covariates))
            y = truth(*x.T) + rng.normal(0, noise, n)
            mse_sums[:, size_index] += [
                np.mean((fit_predict(model, x, y, test_points) - target_values) ** 2)
                for model in models
            ]
    errors = np.sqrt(mse_sums / n_repeats)
    slopes = np.polyfit(np.log(sample_sizes), np.log(errors.T), 1)[0]
    minimax_rate = smoothness / (2 * smoothness + n_covariates)
    frame = pd.DataFrame(
        {
            "error": errors.ravel(),
            "root_n_error": (errors * np.sqrt(sample_sizes)).ravel(),
            "slope": np.repeat(slopes, len(sample_sizes)),
            "minimax": np.tile(sample_sizes**-minimax_rate, len(models)),
        },
        index=pd.MultiIndex.from_product([list(learners), sample_sizes], names=["learner", "n"]),
    )
    return Table(
        frame,
        title=f"L2 error against n, over {n_repeats:,} repetitions",
        draw=partial(_plot_learning_curves, minimax_rate=minimax_rate),
        notes=[f"minimax: n^-{minimax_rate:.3g}, for s = {smoothness:g} and d = {n_covariates}."],
    )


def _plot_learning_curves(table: Table, ax: Any = None, *, minimax_rate: float) -> Any:
    ax = plots.prepare_axes(ax)
    for index, (name, rows) in enumerate(table.groupby(level="learner", sort=False)):
        sizes = rows.index.get_level_values("n")
        label = f"{name}: slope {rows['slope'].iloc[0]:z.2f}"
        marker = plots.MARKERS[index % len(plots.MARKERS)]
        ax.loglog(sizes, rows["error"], marker=marker, label=label)
    label = f"minimax: slope {-minimax_rate:.2f}"
    ax.loglog(sizes, rows["minimax"], "--", color="0.5", label=label)
    # The default tick labels of a log axis use mathtext, which is disabled for tables' plots.
    ax.set_xticks(sizes, [f"{n:,}" for n in sizes])
    ax.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()
    ax.set(xlabel="n", ylabel="L2 error")
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax
