"""The instruments' strength, their agreement, and the test that is valid when they are weak."""

import math
from functools import cached_property

import numpy as np
from scipy import special

from pstrat.comparators.anderson_rubin import ChiSquaredTest, JackknifeTest
from pstrat.comparators.instrument_space import InstrumentSpace, read_instruments
from pstrat.comparators.iv_result import Overidentification
from pstrat.comparators.jackknife import Jackknife
from pstrat.comparators.late import MIN_EFFECTIVE_F, AndersonRubinTest, FirstStage, RatioStatistics
from pstrat.data.linear import Array
from pstrat.inference.robust_regression import RobustRegression, StdErrors

#: A bias of this many standard errors raises the size of a 5% test to 6.3%.
_MAX_RELATIVE_BIAS = 1 / 3
#: From this many instruments, the bias of 2SLS is reported however small it is.
_MIN_MANY_INSTRUMENTS = 10
#: Beyond these limits the coefficients' covariance is too noisy to invert.
_MAX_JOINT_INSTRUMENTS, _MIN_UNITS_PER_INSTRUMENT = 30, 4
_MIN_RELATIVE_EIGENVALUE = 1e-10


class InstrumentDiagnostics:
    """The statistics that all the linear estimators share, each computed on first use.

    Parameters
    ----------
    space : InstrumentSpace
    std_errors : {"leverage", "classical"}
    """

    def __init__(self, space: InstrumentSpace, std_errors: StdErrors) -> None:
        self.space, self.std_errors = space, std_errors
        self.is_classical = std_errors == "classical"
        self._count, self._clusters = space.instrument_count, space.first_stage_clusters
        self._explained = space.compute_inner_products(space.fitted, space.fitted)
        spreads = np.abs(space.responses).max(axis=0)
        self._scales = np.where(spreads > 0, spreads, 1)

    @cached_property
    def jackknife(self) -> Jackknife:
        return Jackknife(self.space)

    @cached_property
    def _unit_count(self) -> int:
        counts = (int(codes.max()) + 1 for codes in self._clusters.values())
        return min(counts, default=self.space.study.n_obs)

    @cached_property
    def regression(self) -> RobustRegression:
        """The regression on dense instruments. A single column keeps its own units."""
        space, regressors = self.space, self._basis
        columns, factors = read_instruments(space.study)
        if len(columns) == 1 and not factors:
            (column,) = columns.values()
            regressors = regressors * space.compute_inner_products(regressors, column - column[0])
        elif self._count == 1:  # Collinear columns: the unit is their standard deviation.
            regressors = regressors * math.sqrt(space.controls.weights.sum())
        return space.build_regression(regressors, self._clusters, self.std_errors)

    @cached_property
    def _basis(self) -> Array:
        """The dense instruments. A single one has a positive first stage."""
        if self._count == 1:
            return self.space.fitted[:, 1:] / np.sqrt(self._explained[1, 1])
        assert self.space.basis is not None
        return self.space.basis

    @cached_property
    def _coefficients(self) -> Array:
        """The reduced form and the first stage: shape (2, n_instruments)."""
        return self.space.responses.T @ self.regression.linear_weights

    def _compute_covariance(self, residuals: Array) -> Array:
        """Return the covariance of `_coefficients`: shape (2, n_instruments, 2, n_instruments)."""
        inflated = residuals * self.space.compute_inflation(self.std_errors)
        return self.regression.compute_covariance(inflated).reshape(2, self._count, 2, self._count)

    @cached_property
    def _covariance(self) -> Array:
        return self._compute_covariance(self.space.residuals)

    @property
    def _has_few_instruments(self) -> bool:
        limit = min(_MAX_JOINT_INSTRUMENTS, self._unit_count // _MIN_UNITS_PER_INSTRUMENT)
        return self.space.basis is not None and self._count <= limit

    @cached_property
    def _noise(self) -> Array:
        return self.jackknife.estimate_noise(self.is_classical)

    @cached_property
    def effective_f(self) -> float:
        """The explained sum of squares of the treatment, over its expectation for no effect."""
        if self._count > 1:
            is_exact = abs(self._noise[1, 1]) <= 1e-20 * self._explained[1, 1]
            return math.inf if is_exact else float(self._explained[1, 1] / self._noise[1, 1])
        statistic = self.first_stage.f_statistic
        if self.is_classical:  # The small-sample factor of the F that pyfixest reports.
            row_count, unit_count = self.space.study.n_obs, self._unit_count
            statistic *= (row_count - self.space.full.rank) / (row_count - 1)
            statistic *= (unit_count - 1) / unit_count
        return statistic

    @property
    def homoskedastic_f(self) -> float:
        residuals = self.space.residuals[:, 1]
        residual_squares = self.space.compute_inner_products(residuals, residuals)
        if residual_squares <= 1e-20 * self._explained[1, 1]:
            return math.inf
        variance = residual_squares / (self.space.study.n_obs - self.space.full.rank)
        return float(self._explained[1, 1] / self._count / variance)

    @cached_property
    def first_stage(self) -> FirstStage:
        if self._count == 1:
            std_error = math.sqrt(max(self._covariance[1, 0, 1, 0], 0))
            return FirstStage(float(self._coefficients[1, 0]), std_error)
        f_statistic = self.effective_f
        if self._has_few_instruments and math.isfinite(f_statistic):
            covariance, slopes = self._covariance[1, :, 1], self._coefficients[1]
            if _is_positive_definite(covariance):
                f_statistic = slopes @ np.linalg.solve(covariance, slopes) / self._count
        spread = math.sqrt(self._explained[1, 1] / self.space.controls.weights.sum())
        return FirstStage(spread, spread / math.sqrt(abs(f_statistic)))

    def _compute_ratio_statistics(self) -> RatioStatistics:
        effect, uptake = self._coefficients[:, 0].tolist()
        contrast = np.array([1, -effect / uptake]) / uptake
        covariance = self._covariance[:, 0, :, 0]
        std_error = math.sqrt(max(contrast @ covariance @ contrast, 0))
        correlation = contrast @ covariance[1] / (std_error * self.first_stage.std_error or np.inf)
        return RatioStatistics(effect / uptake, std_error, self.first_stage, float(correlation))

    @cached_property
    def _jackknife_test(self) -> JackknifeTest:
        unit = float(self._scales[0] / self._scales[1])
        return JackknifeTest.from_quadratic_form(unit, *self.jackknife.quadratic_form)

    @cached_property
    def anderson_rubin_test(self) -> AndersonRubinTest:
        unit = float(self._scales[0] / self._scales[1])
        if self._count == 1:
            return self._compute_ratio_statistics()
        if self._has_few_instruments:
            # Residuals under the null make it a score test, whose size holds in small samples.
            residuals = self.space.residuals if self.is_classical else self.space.responses
            covariance = self._compute_covariance(residuals / self._scales)
            if _is_positive_definite(covariance[0, :, 0] + covariance[1, :, 1]):
                return ChiSquaredTest(unit, self._coefficients / self._scales[:, None], covariance)
        return self._jackknife_test

    def test_overidentification(self) -> tuple[Overidentification | None, list[str]]:
        """Return Hansen's two-step test, or its jackknife form for absorbed labels, and a note."""
        if self._count == 1:
            return None, []
        degrees = self._count - 1
        if self.space.basis is None:
            polynomial = self.jackknife.quadratic_form[0]
            estimate = -polynomial[1] / (2 * polynomial[2])
            z_statistic = self._jackknife_test.compute_z_statistic(estimate)
            statistic = max(degrees + math.sqrt(2 * degrees) * z_statistic, 0)
        elif (hansen_statistic := self._compute_hansen_statistic()) is not None:
            statistic = hansen_statistic
        else:
            return None, [
                f"Over-identification is not tested: the covariance of the {self._count:,} "
                "instruments is singular, as it is with few rows or clusters for each."
            ]
        test = Overidentification(statistic, degrees, float(special.chdtrc(degrees, statistic)))
        return test, [
            f"Over-identification: J = {test.statistic:,.{0 if statistic >= 100 else 2}f} on "
            f"{test.df:,} df, p = {test.p_value:.3g}."
        ]

    def _compute_hansen_statistic(self) -> float | None:
        space = self.space
        # The scores of as many clusters as instruments fit the moments exactly.
        if self._unit_count <= self._count:
            return None
        regression = space.build_regression(self._basis, self._clusters, "classical")
        residuals = space.responses @ [1, -self._explained[0, 1] / self._explained[1, 1]]
        covariance = regression.compute_covariance(residuals)
        if np.abs(residuals).max() < 1e-10 * self._scales[0] or not _is_positive_definite(
            covariance
        ):
            return None
        moments = regression.linear_weights.T @ np.column_stack([residuals, space.responses[:, 1]])
        products = moments.T @ np.linalg.solve(covariance, moments)
        return float(max(products[0, 0] - products[0, 1] ** 2 / products[1, 1], 0))

    def assess_interval(
        self, method: str, estimate: float, std_error: float
    ) -> tuple[bool, list[str]]:
        """Return whether the Anderson-Rubin set must replace the t interval, and the reasons."""
        notes, is_weak = [], self.effective_f < MIN_EFFECTIVE_F
        if is_weak and method != "tsls" and self._count > 1:
            # Many instruments with a low F can jointly be strong, for an unbiased estimator.
            is_weak = self._compute_jackknife_f() < MIN_EFFECTIVE_F
        is_biased, bias_notes = (
            self._assess_bias(estimate, std_error) if method == "tsls" else (False, [])
        )
        is_robust = (is_weak or is_biased) and not self.is_classical
        is_empty = is_robust and not self.anderson_rubin_test.compute_confidence_set(0.95).intervals
        if is_empty:
            remedy = (
                "so the t interval is unreliable. The Anderson-Rubin set is empty: the instruments "
                "disagree about the effect."
            )
        elif is_robust:
            remedy = "so the interval does not use the standard error."
        else:
            remedy = "so the interval is unreliable. Use .anderson_rubin()."
        if is_weak:
            subject = "The instrument is" if self._count == 1 else "The instruments are"
            notes.append(
                f"{subject} weak (effective F = {self.effective_f:.3g}, below {MIN_EFFECTIVE_F}), "
                + remedy
            )
        elif is_biased:
            notes.append(f"The bias is large, {remedy}")
        elif self.space.study.n_arms == 2 and self.first_stage.estimate < 0:
            notes.append("Once adjusted, the instrument lowers uptake: check how it is coded.")
        notes += bias_notes
        notes += [
            f"The instruments are nested in the clusters of {name!r}, so the F statistics, the "
            "Anderson-Rubin set and Hansen's test are not clustered by it."
            for name in self.space.clusters
            if name not in self._clusters
        ]
        return is_robust and not is_empty, notes

    def _compute_jackknife_f(self) -> float:
        """Return the squared t statistic of UJIVE's denominator, or 0 if that is negative."""
        space, jackknife = self.space, self.jackknife
        treatment, prediction = space.responses[:, 1], jackknife.predictions[:, 1]
        scores = (prediction + jackknife.apply_transpose(treatment)) * space.residuals[:, 1]
        denominator = max(float(space.compute_inner_products(treatment, prediction)), 0)
        return denominator**2 / max(jackknife.estimate_variance(scores), 1e-300)

    def _assess_bias(self, estimate: float, std_error: float) -> tuple[bool, list[str]]:
        """Return whether the many-instrument bias of 2SLS distorts its interval, and a note."""
        if self._count < 3:
            return False, []
        noise = self._noise * (self._count - 2) / self._count
        remedy = 'Use ps.estimate_iv(..., method="ujive"), which removes that bias.'
        subject = f"With {self._count:,} instruments, 2SLS"
        if self.effective_f < 1.2:
            return True, [f"{subject} may be as biased as least squares. {remedy}"]
        bias = (noise[0, 1] - estimate * noise[1, 1]) / (self._explained[1, 1] - noise[1, 1])
        is_biased = abs(bias) > _MAX_RELATIVE_BIAS * std_error > 0
        is_reported = self._count >= _MIN_MANY_INSTRUMENTS or self.effective_f < MIN_EFFECTIVE_F
        if not (is_biased or is_reported) or not std_error:
            return False, []
        return bool(is_biased), [
            f"{subject} keeps about {1 / self.effective_f:.0%} of the bias of least squares: an "
            f"estimated {bias:.2g}, or {abs(bias) / std_error:.1f} standard errors. {remedy}"
        ]


def _is_positive_definite(covariance: Array) -> bool:
    eigenvalues = np.linalg.eigvalsh(covariance)
    return bool(eigenvalues[0] > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1] > 0)
