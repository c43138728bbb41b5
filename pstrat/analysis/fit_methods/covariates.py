"""The methods of `Fit` that describe covariates and single rows."""

from typing import Any

import pandas as pd
import xarray as xr

from pstrat.analysis import inference_data
from pstrat.analysis.fit_methods.base import FitState
from pstrat.data.frames import convert_to_frame
from pstrat.designs.capabilities import Capability
from pstrat.designs.contrasts import StratumNames
from pstrat.estimands.importance import compute_importance
from pstrat.estimands.profile import estimate_covariate_profile
from pstrat.estimands.row_posterior import compute_membership
from pstrat.model.auxiliary import require_no_auxiliaries
from pstrat.report import covariates
from pstrat.results.table import Table


class CovariateMethods(FitState):
    """A part of `Fit`."""

    def importance(self) -> Table:
        """Measure how much each covariate changes the fitted effect and first stage.

        Returns
        -------
        Table
            For each covariate, the root mean square change when it is shuffled: in `effect`, and
            in `complier_probability`, `stratum_probability` or a dose's `first_stage`.

        Raises
        ------
        ValueError
            If the model has no covariates.

        Examples
        --------
        >>> fit.importance().columns.tolist()
        ['effect', 'complier_probability']
        """
        require_no_auxiliaries(self._context.study, "Fit.importance")
        table = covariates.format_importance(compute_importance(self._context), self._design)
        return self._note_unused_prior(table, "Fit.importance")

    def profile(self, ci_prob: float = 0.95, *, intervals: bool = False) -> Table:
        """Estimate each covariate's mean in each stratum, and in everyone.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the intervals.
        intervals : bool, default False
            Whether to give a row, with an interval, for each covariate and stratum.

        Returns
        -------
        Table
            For each covariate, a column for each stratum whose share the summary gives, and `all`.
            With `intervals`, the columns are `estimate`, `std_error`, `lower`, `upper` and
            `std_difference`.

        Raises
        ------
        ValueError
            If the model has no covariates.

        Examples
        --------
        >>> fit.profile().columns.tolist()
        ['never_taker', 'complier', 'always_taker', 'all']
        """
        if self._design.supports(Capability.FULL_COMPLIANCE):
            self._design.require_capability(Capability.INSTRUMENT, "Fit.profile")
        profile, notes = (
            estimate_covariate_profile(self._context.flat_context),
            self._design.profile_notes,
        )
        table = covariates.format_profile(profile, self._context.inputs, notes, intervals, ci_prob)
        return self._note_unused_prior(table, "Fit.profile")

    def predict(
        self, data: Any, *, stratum: StratumNames = None, corrected: bool = True
    ) -> xr.Dataset:
        """Draw the conditional effect and stratum probabilities at new rows.

        Parameters
        ----------
        data : DataFrame
            The covariates of the rows.
        stratum : str or list of str, optional
            A stratum, a union of strata or an effect of the summary. By default, the primary one.
        corrected : bool, default True
            Whether to adjust the draws so that they average to the summary's estimates. The effect
            of forests is also corrected along each covariate. With False, or in an uncorrected
            fit, the draws are the model's.

        Returns
        -------
        xarray.Dataset
            `effect`, over (chain, draw, row); and `stratum_probability`, over (chain, draw, row,
            stratum), or for a dose `first_stage`.

        Raises
        ------
        ValueError
            If a covariate is absent or has an unseen category, or the draws exceed the memory.

        Examples
        --------
        >>> fit.predict(data.head(3))["effect"].shape
        (4, 1000, 3)
        """
        require_no_auxiliaries(self._context.study, "Fit.predict")
        contrast = self._design.get_contrast(stratum)
        draws = inference_data.build_predictions(
            self._context, contrast, convert_to_frame(data), corrected
        )
        return self._note_unused_prior(draws, "Fit.predict")

    def membership(self) -> pd.DataFrame:
        """Compute each fitted row's probability of each stratum, given its own data.

        Returns
        -------
        DataFrame of shape (n_rows, n_strata)

        Raises
        ------
        ValueError
            If the treatment is a dose.

        Examples
        --------
        >>> fit.membership().shape
        (1000, 3)
        """
        if self._context.family.is_mixture:  # Otherwise the outcome does not enter.
            require_no_auxiliaries(self._context.study, "Fit.membership", "See Fit.profile.")
        columns = pd.Index(self._design.strata.names, name="stratum")
        frame = pd.DataFrame(compute_membership(self._context), self._context.study.index, columns)
        return self._note_unused_prior(frame, "Fit.membership")
