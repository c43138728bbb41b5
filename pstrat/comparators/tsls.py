"""Linear instrumental-variable estimators: 2SLS, LIML and UJIVE."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np

from pstrat.comparators.censored_times import CensoringOptions, estimate_mean_effect
from pstrat.comparators.guards import (
    build_interval_notes,
    require_complete_outcomes,
    require_one_treatment,
    require_two_arms,
)
from pstrat.comparators.hat_blocks import LEVERAGE_TOLERANCE
from pstrat.comparators.instrument_diagnostics import InstrumentDiagnostics
from pstrat.comparators.instrument_space import InstrumentSpace
from pstrat.comparators.iv_result import TslsEstimate
from pstrat.comparators.late import get_estimand_name, require_first_stage
from pstrat.data.influence import Statistic
from pstrat.data.linear import Array
from pstrat.data.roles import get_role_columns
from pstrat.data.study import Study
from pstrat.data.validation import prepare_study
from pstrat.inference.covariance import compute_matrix_power
from pstrat.inference.robust_regression import RobustRegression, StdErrors, validate_std_errors
from pstrat.results.reference import ReferenceDistribution

IvMethod = Literal["ujive", "liml", "tsls"]
_METHOD_NAMES = {"ujive": "UJIVE", "liml": "LIML", "tsls": "2SLS"}


def tsls(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    instrument: str | list[str],
    covariates: Sequence[str] | str = (),
    std_errors: StdErrors = "leverage",
    horizon: float | None = None,
    **design: Unpack[CensoringOptions],
) -> TslsEstimate:
    """Estimate the LATE by two-stage least squares.

        estimate = Cov(Y, Z~) / Cov(W, Z~),    Z~ = Z minus its linear projection on X

    This is the LATE if Z is independent of X. Otherwise it weights compliers unequally, and
    some negatively if E(Z | X) is not linear. Blocks are fixed effects. With many instruments
    it is biased towards least squares: `ps.estimate_iv` is not.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcome : str
        The numeric or binary outcome column, Y.
    treatment : str
        The binary or numeric treatment column, W.
    instrument : str or list of str
        The instrument columns, Z. A numeric column enters linearly. A text or Categorical
        column enters as one indicator per label.
    covariates : sequence of str or str, default ()
        The covariate columns X, or one formula. A formula may interact a covariate with the
        instrument, as in a regression discontinuity.
    std_errors : {"leverage", "classical"}, default "leverage"
        "leverage" is HC2 or CR2 with Satterthwaite's degrees of freedom, and the Anderson-Rubin
        interval if the instrument is weak. "classical" is HC0 or CR0 with the normal interval.
    horizon : float, optional
        For censored times, the upper limit of the restricted mean, as in `ps.Model`.
    **design
        The design options of `ps.Model`, with `event`, `censored` and `cause`.
        `cluster` may list two columns.

    Returns
    -------
    TslsEstimate
        The estimate, with its first stage and overidentification test.

    Raises
    ------
    ValueError
        If a column is invalid, outcomes are missing, the covariates determine the instrument, or
        the instrument has no effect on the treatment.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> round(ps.tsls(ps.datasets.vitamin_a(), **roles).estimate, 4)
    0.0032
    """
    roles: dict[str, Any] = {"outcome": outcome, "treatment": treatment, "instrument": instrument}
    return estimate_iv(
        data,
        **roles,
        covariates=covariates,
        method="tsls",
        std_errors=std_errors,
        horizon=horizon,
        **design,
    )


def estimate_iv(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    instrument: str | list[str],
    covariates: Sequence[str] | str = (),
    method: IvMethod = "ujive",
    std_errors: StdErrors = "leverage",
    horizon: float | None = None,
    **design: Unpack[CensoringOptions],
) -> TslsEstimate:
    """Estimate the effect of a treatment from any number of instruments, such as judges.

        estimate = Y'G W / W'G W

    With H the projection onto the instruments given the controls, and M the first stage's residual
    matrix, G is H for 2SLS, H - (kappa - 1) M for LIML, and H - diag(H_ii / M_ii) M for UJIVE.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcome : str
        The numeric or binary outcome column, Y.
    treatment : str
        The binary or numeric treatment column, W.
    instrument : str or list of str
        The instrument columns. A numeric column enters linearly. A text or Categorical column
        enters as one indicator per label, and may have thousands.
    covariates : sequence of str or str, default ()
        The covariate columns, or one formula. Categories and blocks are fixed effects.
    method : {"ujive", "liml", "tsls"}, default "ujive"
        UJIVE predicts each row's treatment without that row, or without its cluster, and drops
        rows of leverage 1. LIML assumes a constant effect. "tsls" is `ps.tsls`.
    std_errors : {"leverage", "classical"}, default "leverage"
        As in `ps.tsls`. For UJIVE, "leverage" also allows for heterogeneous effects and for many
        instruments.
    horizon : float, optional
        For censored times, the upper limit of the restricted mean, as in `ps.Model`.
    **design
        The design options of `ps.Model`, with `event`, `censored` and `cause`.
        `cluster` may list two columns, or be the instrument.

    Returns
    -------
    TslsEstimate
        The estimate, with its `effective_f` and `anderson_rubin()`.

    Raises
    ------
    ValueError
        If `method` or `std_errors` is unknown, a column is invalid, outcomes are missing, the
        covariates determine the instrument, or the instrument has no effect on the treatment.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> result = ps.estimate_iv(ps.datasets.vitamin_a(), **roles)
    >>> result.method, round(result.estimate, 4)
    ('UJIVE', 0.0032)
    """
    if not isinstance(method, str) or method not in _METHOD_NAMES:
        raise ValueError(f"method must be one of {list(_METHOD_NAMES)}; got {method!r}.")
    validate_std_errors(std_errors)
    roles: dict[str, Any] = {"outcome": outcome, "treatment": treatment, "instrument": instrument}
    study = prepare_iv_study(data, **roles, covariates=covariates, **design)
    estimate_effect = partial(estimate_tsls, std_errors=std_errors, method=method)
    return estimate_mean_effect(estimate_effect, study, horizon)


def prepare_iv_study(data: Any, **roles: Any) -> Study:
    """Validate `data`, allowing the instrument to be in a formula's interactions or a cluster."""
    return prepare_study(
        data, **roles, allow_instrument_interactions=True, allow_instrument_cluster=True
    )


def estimate_tsls(
    study: Study, std_errors: StdErrors = "leverage", method: IvMethod = "tsls"
) -> TslsEstimate:
    """Compute `tsls`, or `estimate_iv` with another `method`, for a prepared study."""
    _validate_study(study, "ps.tsls" if method == "tsls" else "ps.estimate_iv")
    space = InstrumentSpace.from_study(study, exact_leverage=method == "ujive")
    if method == "ujive":
        space = _drop_exactly_fitted_rows(space)
    require_first_stage(np.abs(space.fitted[:, 1]).max() / np.ptp(study.treatment))
    diagnostics = InstrumentDiagnostics(space, std_errors)
    fit = _fit_ujive(diagnostics) if method == "ujive" else _fit_k_class(diagnostics, method)
    is_robust, notes = diagnostics.assess_interval(method, fit.estimate, fit.std_error)
    notes += build_interval_notes(space.study, Statistic(fit.estimate, fit.influence))
    overidentification, overidentification_notes = diagnostics.test_overidentification()
    return TslsEstimate(
        **fit._asdict(),
        n_obs=space.study.n_obs,
        estimand=get_estimand_name(study),
        method=_METHOD_NAMES[method],
        notes=(*notes, *overidentification_notes),
        first_stage=diagnostics.first_stage,
        ratio=diagnostics.anderson_rubin_test,
        effective_f=diagnostics.effective_f,
        homoskedastic_f=diagnostics.homoskedastic_f,
        instrument_count=space.instrument_count,
        overidentification=overidentification,
        _is_robust=is_robust,
    )


class _IvFit(NamedTuple):
    estimate: float
    std_error: float
    reference: ReferenceDistribution
    influence: Array


def _fit_k_class(diagnostics: InstrumentDiagnostics, method: IvMethod) -> _IvFit:
    """Fit 2SLS or LIML."""
    space = diagnostics.space
    products = space.compute_inner_products(space.fitted, space.fitted)
    if method == "liml" and space.instrument_count > 1:
        total = space.compute_inner_products(space.responses, space.responses)
        scales = np.sqrt(np.diag(total).clip(1e-300))
        whitening = compute_matrix_power(total / scales / scales[:, None], -0.5) / scales
        # The smallest share of any combination of the responses that the instruments explain.
        share = np.linalg.eigvalsh(whitening @ products @ whitening.T)[0]
        products = (products - share * total) / (1 - share)
    estimate, denominator = float(products[0, 1] / products[1, 1]), float(products[1, 1])
    regression = diagnostics.regression if space.instrument_count == 1 else None
    return _estimate_error(diagnostics, space.fitted[:, 1], estimate, denominator, regression)


def _fit_ujive(diagnostics: InstrumentDiagnostics) -> _IvFit:
    space, jackknife = diagnostics.space, diagnostics.jackknife
    prediction = jackknife.predictions[:, 1]
    # The prediction does not sum to exactly zero, so the published formula depends on the columns'
    # origins. Measuring from the minimum removes that, and agrees with it for counts and shares.
    responses = np.column_stack([space.study.outcome, space.study.treatment])
    responses = responses - responses.min(axis=0)
    numerator, denominator = space.compute_inner_products(responses, prediction).tolist()
    if abs(denominator) <= 1e-12 * space.compute_inner_products(*[space.responses[:, 1]] * 2):
        raise ValueError(
            f"Without a unit's own rows, instrument={space.study.roles['instrument']!r} does not "
            "predict its treatment, so UJIVE is undefined. Use method='tsls' and .anderson_rubin()."
        )
    estimate = numerator / denominator
    if diagnostics.is_classical:
        return _estimate_error(diagnostics, prediction, estimate, denominator)
    partial_prediction = space.controls.compute_residuals(prediction)
    fit = _estimate_error(diagnostics, partial_prediction, estimate, denominator)
    # A row also moves the estimate through the other rows' predictions.
    contrast = np.array([1, -estimate])
    scores = prediction * (space.responses @ contrast)
    scores += jackknife.apply_transpose(responses @ contrast) * space.residuals[:, 1]
    std_error = np.sqrt(jackknife.estimate_variance(scores)) / abs(denominator)
    if std_error <= fit.std_error:
        return fit
    reference = replace(fit.reference, covariance_type="heterogeneity-robust")
    influence = space.controls.weights * scores / denominator
    return _IvFit(estimate, float(std_error), reference, influence)


def _estimate_error(
    diagnostics: InstrumentDiagnostics,
    prediction: Array,
    estimate: float,
    denominator: float,
    regression: RobustRegression | None = None,
) -> _IvFit:
    """Estimate the error of `estimate`, which is prediction'errors / `denominator`."""
    space = diagnostics.space
    if regression is None:
        regression = space.build_regression(prediction, space.clusters, diagnostics.std_errors)
    # The regressor may be any multiple of `prediction`.
    scale = space.compute_inner_products(prediction, regression.regressors[:, 0]) / denominator
    residuals = space.responses @ np.array([scale, -estimate * scale])
    residuals *= space.compute_inflation(diagnostics.std_errors)
    variance = regression.compute_covariance(residuals)[0, 0]
    if variance < 0:
        raise ValueError(
            f"Clustered by both of {space.study.roles['cluster']}, the classical variance is "
            "negative, as it can be with few clusters. Use std_errors='leverage'."
        )
    reference, influence = (
        regression.build_reference(residuals),
        regression.compute_influence(residuals),
    )
    return _IvFit(estimate, float(np.sqrt(variance)), reference, influence)


def _validate_study(study: Study, function_name: str) -> None:
    if study.instrument is None:
        raise ValueError(f"{function_name} needs an instrument. Without one, use ps.aipw.")
    require_complete_outcomes(study, function_name)
    require_one_treatment(study, function_name)
    cluster_names = get_role_columns(study.roles, "cluster")
    if len(cluster_names) > 2:
        raise ValueError(f"{function_name} clusters in at most two ways; got {cluster_names}.")
    if len(cluster_names) < 2 and study.n_arms == 2:
        require_two_arms(study, function_name)


def _drop_exactly_fitted_rows(space: InstrumentSpace) -> InstrumentSpace:
    """Drop the rows of leverage 1, whose treatment no other row can predict."""
    is_kept = space.full.leverage < 1 - LEVERAGE_TOLERANCE
    if is_kept.all():
        return space
    note = (
        f"Dropped {(~is_kept).sum():,} row(s) that the instruments and controls fit exactly, such "
        "as the only row of a label."
    )
    study = replace(space.study.select_rows(is_kept), notes=(*space.study.notes, note))
    return InstrumentSpace.from_study(study, exact_leverage=True)
