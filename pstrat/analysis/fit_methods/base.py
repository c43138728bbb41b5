"""The state of a fit, and the steps that its groups of methods share."""

from functools import cached_property
from typing import Any

import xarray as xr

from pstrat.designs.contrasts import Contrast
from pstrat.diagnostics.alerts import (
    check_group_disagreement,
    collect_alerts,
)
from pstrat.diagnostics.convergence import SummaryConvergence, diagnose_convergence, has_converged
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.group_effects import EffectOptions, GroupEffects, estimate_group_effects
from pstrat.estimands.groups import RowGroups, find_groups
from pstrat.estimands.summary import FitSummary
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import compute_estimand
from pstrat.report.effect_prior import (
    describe_effect_prior,
    note_unused_prior,
)
from pstrat.report.effects import format_effects
from pstrat.results.draws import build_estimate
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table
from pstrat.sampling.posterior import register_posterior


class FitState:
    """A part of `Fit`."""

    def __init__(
        self, model: Any, context: InferenceContext, summary: FitSummary, idata: xr.DataTree
    ) -> None:
        self.model, self.posterior, self._idata = model, context.posterior, idata
        self._context, self._design, self._summary = context, context.design, summary
        register_posterior(self.posterior, idata)

    @cached_property
    def late(self) -> Estimate:
        """The primary effect in the population, as an `Estimate` with its `.draws`.

        It is the compliers' effect; for a dose, the average causal response per unit; and with an
        intermediate event, the effect in the "always" stratum.

        Examples
        --------
        >>> fit.late.draws.shape
        (4000,)
        """
        return self._estimate_contrast(self._design.primary_contrast)

    @cached_property
    def alerts(self) -> tuple[str, ...]:
        """The reasons to distrust the effects, the gravest first; empty if there are none.

        Examples
        --------
        >>> any("not converged" in alert for alert in fit.alerts)
        False
        """
        return collect_alerts(self._context, self._summary, self._convergence)

    @cached_property
    def _convergence(self) -> SummaryConvergence:
        return diagnose_convergence(self.posterior, self._summary.model)

    @property
    def _has_converged(self) -> bool:
        return has_converged(self._convergence) and not self._summary.failures.unconverged_variables

    def _find_groups(self, by: Any, bins: Any = None) -> RowGroups:
        return find_groups(self._context.study.table, self._context.inputs, by, bins)

    def _estimate_groups(
        self, estimand: MeanEffect, groups: RowGroups, options: EffectOptions
    ) -> GroupEffects:
        stored_draws = {}
        if estimand.outcome_function is None:
            stored_draws = self._summary.get_effect_draws(self._design, estimand.contrast)
        return estimate_group_effects(estimand, groups, options, stored_draws)

    def _format_effects(
        self, effects: GroupEffects, horizon: float | None, threshold: float | None, ci_prob: float
    ) -> Table:
        alerts = [*self.alerts, *filter(None, [check_group_disagreement(effects)])]
        table = format_effects(effects, horizon, threshold, alerts, ci_prob)
        return self._note_used_prior(table) if effects.estimand.context.effect_prior else table

    def _note_used_prior(self, table: Table) -> Table:
        table.notes = (*table.notes, *describe_effect_prior(self._context.specification))
        return table

    def _note_unused_prior[T](self, result: T, subject: str) -> T:
        return note_unused_prior(result, subject, self._context.specification.effect_prior)

    def _estimate_contrast(self, contrast: Contrast) -> Estimate:
        context, effect_count = self._context, len(self._design.contrasts)
        draws = self._summary.get_effect_draws(self._design, contrast)
        draws = draws or dict(compute_estimand(MeanEffect(context, contrast), context).draws)
        notes = [f"This is one of {effect_count} effects: see Fit.summary."] * (effect_count > 1)
        return build_estimate(
            draws["effect"],
            n_obs=context.study.n_obs,
            estimand=self._design.get_estimand_name(
                contrast, context.study, context.family.horizon
            ),
            method="posterior",
            notes=(*self.alerts, *self.model.notes, *notes),
        )
