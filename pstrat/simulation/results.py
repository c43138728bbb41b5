"""The result of a simulation study."""

from dataclasses import dataclass
from functools import partial

import pandas as pd

from pstrat.results.table import Table
from pstrat.simulation.metrics import summarize_repetitions
from pstrat.simulation.plots import plot_summary


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Results:
    """The fits of a simulation study, as `ps.simulation.run` returns them.

    Parameters
    ----------
    repetitions : DataFrame of shape (n_fits, 12)
        One row per fit, with the columns `design`, `n`, `overlap`, `repetition`, `estimator`,
        `true_late`, `estimate`, `std_error`, `lower` and `upper` (the 95% interval), `seconds`
        and `error`. `error` is the message of a failed fit, and is otherwise missing.
    random_seed : int
        The seed that reproduces the study.
    planned : int
        The number of fits requested. It exceeds `n_fits` if the study was interrupted.

    Examples
    --------
    >>> import pstrat as ps
    >>> results = ps.simulation.run("A", "2sls", repetitions=3, workers=1, progressbar=False)
    >>> results.planned, results.repetitions.shape
    (3, (3, 12))
    """

    repetitions: pd.DataFrame
    random_seed: int
    planned: int

    def summary(self, baseline: str | None = None) -> Table:
        """Compute each estimator's bias, mean squared error (MSE), coverage and interval width.

        Parameters
        ----------
        baseline : str or None, default None
            The estimator in the denominator of `relative_mse`. None uses "2sls" if the study
            includes it, and otherwise the first estimator.

        Returns
        -------
        Table
            Indexed by `design`, `n`, `overlap` and `estimator`, with these columns:

            - `repetitions`, `failures`: the numbers of attempted and failed fits.
            - `bias`, `mse`: the mean error and the MSE of the successful fits.
            - `relative_mse`: the MSE divided by the baseline's, on the data sets where both
              fits succeeded.
            - `coverage`, `width`: the coverage and mean width of the 95% interval.
            - `bias_mcse`, `mse_mcse`, `relative_mse_mcse`, `coverage_mcse`, `width_mcse`: the
              Monte Carlo standard errors.
            - `seconds`: the mean time per fit.

        Raises
        ------
        ValueError
            If `baseline` is not an estimator of the study.

        Examples
        --------
        >>> import pstrat as ps
        >>> options = dict(repetitions=3, random_seed=1, workers=1, progressbar=False)
        >>> results = ps.simulation.run("therapy", ["2sls", "kappa"], **options)
        >>> summary = results.summary(baseline="kappa")
        >>> summary.xs("kappa", level="estimator")["relative_mse"].tolist()
        [1.0]
        """
        names = list(self.repetitions["estimator"].unique())
        if baseline is None:
            baseline = next((name for name in names if name.casefold() == "2sls"), names[0])
        if baseline not in names:
            raise ValueError(f"baseline must be one of {', '.join(names)}; got {baseline!r}.")
        return Table(
            summarize_repetitions(self.repetitions, baseline),
            title=f"Simulation study (random_seed={self.random_seed})",
            draw=partial(plot_summary, baseline=baseline),
            alerts=self._build_alerts(),
            notes=[
                f"relative_mse is against {baseline}, on the data sets where both fits succeeded. "
                "mcse is the Monte Carlo standard error."
            ],
        )

    def _build_alerts(self) -> list[str]:
        alerts = [
            f"{name} failed in {errors.count():,} of {len(errors):,} fits, which are excluded from "
            f"its metrics. First error: {errors.dropna().iloc[0]}"
            for name, errors in self.repetitions.groupby("estimator", sort=False)["error"]
            if errors.count()
        ]
        if (finished_count := len(self.repetitions)) < self.planned:
            alerts.insert(0, f"Interrupted after {finished_count:,} of {self.planned:,} fits.")
        return alerts

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
