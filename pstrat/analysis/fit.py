"""`Fit`: its summary and its files. Its other methods are in `fit_methods`."""

from functools import cached_property
from os import PathLike
from typing import Any

import xarray as xr

from pstrat.analysis.fit_methods.arviz import ArviZMethods
from pstrat.analysis.fit_methods.checks import CheckMethods
from pstrat.analysis.fit_methods.covariates import CovariateMethods
from pstrat.analysis.fit_methods.decisions import DecisionMethods
from pstrat.analysis.fit_methods.distributions import DistributionMethods
from pstrat.analysis.fit_methods.effects import EffectMethods
from pstrat.analysis.report_sections import compute_report_tables
from pstrat.designs.capabilities import Capability
from pstrat.estimands.summary import FitSummary, build_context
from pstrat.report.summary import format_summary
from pstrat.results.bounds import Bounds
from pstrat.results.files import write_atomically
from pstrat.results.table import Table
from pstrat.sampling.posterior import Posterior
from pstrat.storage import files


class Fit(
    EffectMethods,
    DistributionMethods,
    CovariateMethods,
    DecisionMethods,
    CheckMethods,
    ArviZMethods,
):
    """A fitted model, as `Model.fit` and `ps.load` return it.

    Its tables are DataFrames that have their own `.plot()`.

    Attributes
    ----------
    model : Model
        The model that was fitted.

    Examples
    --------
    The examples of the methods use this fit, of a simulated study.

    >>> import pstrat as ps
    >>> data = ps.simulation.simulate("C", n=1000, random_seed=1).data
    >>> roles = dict(outcome="y", treatment="w", instrument="z", covariates=["x"])
    >>> fit = ps.Model(data, **roles).fit(random_seed=1)
    >>> fit.late.estimand
    'LATE'
    """

    @classmethod
    def _from_posterior(
        cls, model: Any, posterior: Posterior, summary: FitSummary, idata: xr.DataTree
    ) -> Fit:
        return cls(model, build_context(posterior), summary, idata)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_posterior, (self.model, self.posterior, self._summary, self._idata)

    def summary(self, ci_prob: float = 0.95) -> Table:
        """Tabulate the effects, the strata's shares and the two means, after any bounds.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            The columns `estimate`, `std_error`, `lower`, `upper`, `ess` and `r_hat`.

        Examples
        --------
        >>> fit.summary().index[:2].tolist()
        ['LATE', 'intention to treat']
        """
        return format_summary(
            self.posterior,
            self._summary,
            self._convergence,
            self._summary_bounds,
            self.alerts,
            self.model.notes,
            ci_prob,
        )

    def report(self, path: str | PathLike[str]) -> None:
        """Write one self-contained HTML page: the estimand, counts, results and checks.

        Parameters
        ----------
        path : str or path-like
            The file to write. It is replaced atomically.

        Raises
        ------
        OSError
            If the file cannot be written. Any earlier file is left as it was.

        Examples
        --------
        >>> fit.report("report.html")
        """
        from pstrat.report.page import render_page

        tables, warnings = compute_report_tables(self, self._context)
        alerts = [*self.alerts, *warnings]
        specification, provenance = self._context.specification, self._summary.provenance
        page = render_page(specification, provenance, tables, alerts, repr(self.model))
        write_atomically(path, page.encode())

    def save(self, path: str | PathLike[str]) -> None:
        """Write one netCDF file, for `ps.load`. It holds the data's used columns.

        Parameters
        ----------
        path : str or path-like
            The file to write. It is replaced atomically.

        Raises
        ------
        OSError
            If the file cannot be written. Any earlier file is left as it was.

        Examples
        --------
        >>> fit.save("fit.nc")
        >>> ps.load("fit.nc").late.estimate == fit.late.estimate
        True
        """
        files.save_fit(path, self.model.model_arguments, self.posterior, self._summary, self._idata)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().html()

    @cached_property
    def _summary_bounds(self) -> Bounds | None:
        return self.bounds() if self._design.supports(Capability.INTERMEDIATE_EVENT) else None
