"""The least-squares and 2SLS regressions that are reported for one specification."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pstrat.comparators.instrument_space import InstrumentSpace, read_instruments
from pstrat.comparators.iv_result import TslsEstimate
from pstrat.comparators.tsls import estimate_tsls
from pstrat.data.linear import Array
from pstrat.data.study import Study
from pstrat.inference.robust_regression import StdErrors
from pstrat.results.estimate import Estimate

#: With more instruments than this, a table of their coefficients is not readable.
MAX_LISTED_INSTRUMENTS = 5


@dataclass(frozen=True, eq=False)
class SpecificationRegressions:
    """The linear estimates for one study.

    Attributes
    ----------
    study : Study
    ols : Estimate
        The treatment's coefficient in the regression of the outcome on it and the controls.
    first_stage, reduced_form : dict of str to Estimate
        Each instrument's coefficient. They are empty for labels, and for collinear or more than
        `MAX_LISTED_INSTRUMENTS` instruments.
    tsls : TslsEstimate
    """

    study: Study
    ols: Estimate
    first_stage: dict[str, Estimate]
    reduced_form: dict[str, Estimate]
    tsls: TslsEstimate

    @classmethod
    def from_study(cls, study: Study, std_errors: StdErrors) -> Self:
        """Run the regressions, all with the same rows, controls, weights and clusters."""
        tsls, space = estimate_tsls(study, std_errors), InstrumentSpace.from_study(study)
        outcome, treatment = space.responses.T
        ols = _estimate_slope(space, treatment[:, None], outcome, space.clusters, std_errors)
        columns, factors = read_instruments(study)
        first_stage, reduced_form = {}, {}
        if not factors and space.instrument_count == len(columns) <= MAX_LISTED_INSTRUMENTS:
            centred = np.column_stack([column - column.mean() for column in columns.values()])
            instruments = space.controls.compute_residuals(centred)
            for index, name in enumerate(columns):
                regressors = np.roll(instruments, -index, axis=1)
                first_stage[name], reduced_form[name] = (
                    _estimate_slope(
                        space, regressors, response, space.first_stage_clusters, std_errors
                    )
                    for response in (treatment, outcome)
                )
        return cls(study, ols, first_stage, reduced_form, tsls)


def _estimate_slope(
    space: InstrumentSpace,
    regressors: Array,
    response: Array,
    clusters: dict[str, np.ndarray],
    std_errors: StdErrors,
) -> Estimate:
    """Estimate the first regressor's coefficient, given the others and the controls."""
    regression = space.build_regression(regressors, clusters, std_errors)
    coefficients, residuals = regression.estimate_coefficients(response)
    residuals *= space.compute_inflation(std_errors)
    variance = regression.compute_covariance(residuals)[0, 0]
    return Estimate(
        estimate=float(coefficients[0]),
        std_error=float(np.sqrt(variance)) if variance >= 0 else np.nan,
        n_obs=space.study.n_obs,
        estimand="Coefficient",
        method="least squares",
        reference=regression.build_reference(residuals),
    )
