"""The result of `Fit.transport`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pstrat.designs.capabilities import Capability
from pstrat.diagnostics.target_coverage import TargetCoverage
from pstrat.estimands.transport import TransportedEffect, bound_modifier_bias, find_tipping_gamma
from pstrat.report.sensitivity import plot_sensitivity_curve
from pstrat.results import plots
from pstrat.results.draws import compute_estimate_fields
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table

#: A note warns of extrapolation if more of the target than this lies beyond the compliers.
_MAX_OUTSIDE_SHARE = 0.1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Transported(Estimate):
    """The compliers' conditional effect, averaged over a target population.

    Attributes
    ----------
    coverage_score : float
        The similarity of the source's compliers and the target, from 0 to 1: the Bhattacharyya
        coefficient of their distributions of a selection score.
    outside_share : float
        The share of the target whose score is beyond 99% of the compliers'.
    effect_spread : float
        The standard deviation of the modelled effects within the target.

    Examples
    --------
    >>> moved = fit.transport(data[data["x"] > 0.5])
    >>> 0 < moved.coverage_score < 1
    True
    """

    coverage_score: float
    outside_share: float
    effect_spread: float
    _score_shares: pd.DataFrame

    def coverage(self) -> Table:
        """Compare the compliers and the target by their selection scores.

        Returns
        -------
        Table
            For each tenth of the score's range, the shares of the `compliers` and the `target`.

        Examples
        --------
        >>> fit.transport(data[data["x"] > 0.5]).coverage().columns.tolist()
        ['compliers', 'target']
        """
        note = (
            f"Coverage score {self.coverage_score:.2f}; {self.outside_share:.1%} of the target "
            "lies beyond the compliers."
        )
        return Table(
            self._score_shares,
            title="How well the source's compliers cover the target",
            draw=partial(plots.plot_histograms, xlabel="selection score", ylabel="share"),
            notes=[note],
        )

    def sensitivity(
        self, gamma: Any = None, modifier_sd: float | None = None, ci_prob: float = 0.95
    ) -> Table:
        """Bound the effect, if an unmeasured modifier is distributed differently in the target.

        The bias is at most modifier_sd (gamma - 1) / sqrt(gamma).

        Parameters
        ----------
        gamma : float or array-like of float, optional
            Given the covariates, the modifier's density in the target is within this factor of its
            density among the compliers. By default, 13 values from 1 to 4.
        modifier_sd : float, optional
            The standard deviation of the effect that the modifier causes. By default it is that
            which the measured covariates cause, `effect_spread`.
        ci_prob : float, default 0.95
            The probability of the interval that is widened.

        Returns
        -------
        Table
            For each `gamma`, the columns `estimate`, `max_bias`, `lower` and `upper`.
            `.attrs["tipping_point"]` is the `gamma` from which the interval includes zero.

        Raises
        ------
        ValueError
            If `gamma` is below 1, or `modifier_sd` is not positive.

        Examples
        --------
        >>> moved = fit.transport(data[data["x"] > 0.5])
        >>> moved.sensitivity([1, 4], modifier_sd=0.2)["max_bias"].round(2).tolist()
        [0.0, 0.3]
        """
        gammas = np.atleast_1d(np.linspace(1, 4, 13) if gamma is None else np.asarray(gamma, float))
        spread = self.effect_spread if modifier_sd is None else modifier_sd
        if not (gammas.size and (gammas >= 1).all() and spread > 0):
            raise ValueError(
                "gamma must be at least 1, and modifier_sd must be given above 0; got "
                f"gamma={gammas.tolist()} and modifier_sd={spread!r}."
            )
        bias, (lower, upper) = bound_modifier_bias(gammas, spread), self.interval(ci_prob)
        columns = {
            "estimate": self.estimate,
            "max_bias": bias,
            "lower": lower - bias,
            "upper": upper + bias,
        }
        tipping_point = find_tipping_gamma(max(lower, -upper, 0), spread)
        xlabel = "largest density ratio of the modifier"
        table = Table(
            pd.DataFrame(columns, pd.Index(gammas, name="gamma")),
            title="Sensitivity to an unmeasured effect modifier",
            draw=partial(plot_sensitivity_curve, xlabel=xlabel, ylabel="effect"),
            notes=[
                f"With modifier_sd = {spread:.4g}, the bounds hold zero from "
                f"gamma = {tipping_point:.3g}."
            ],
        )
        table.attrs["tipping_point"] = tipping_point
        return table


def format_transport(
    estimand: TransportedEffect, draws: np.ndarray, coverage: TargetCoverage, alerts: Sequence[str]
) -> Transported:
    """Build the result of `Fit.transport`, with notes on extrapolation, imputation and trimming."""
    target, notes = estimand.target, list(alerts)
    has_full_compliance = estimand.context.design.supports(Capability.FULL_COMPLIANCE)
    source = "the participants" if has_full_compliance else "the compliers"
    if coverage.outside_share > _MAX_OUTSIDE_SHARE:
        notes.append(
            f"{coverage.outside_share:.0%} of the target is unlike {source}: an extrapolation."
        )
    if target.imputed_columns:
        notes.append(f"{list(target.imputed_columns)} filled in from similar source rows.")
    if estimand.trim:
        trimmed_share = np.average(~estimand.is_kept, weights=target.weights)
        notes.append(f"Trimmed {trimmed_share:.1%} of the target, for being unlike {source}.")
    return Transported(
        **compute_estimate_fields(draws),
        n_obs=target.row_count,
        estimand="Effect in the target" + ("'s compliers" if estimand.is_among_members else ""),
        method="transported",
        notes=tuple(notes),
        coverage_score=coverage.coverage_score,
        outside_share=coverage.outside_share,
        effect_spread=estimand.effect_spread,
        _score_shares=coverage.shares,
    )
