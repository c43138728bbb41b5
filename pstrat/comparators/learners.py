"""The built-in nuisance learners, and the fitting of any scikit-learn learner."""

from collections.abc import Mapping
from copy import copy
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.base import BaseEstimator, RegressorMixin, clone, is_classifier
from sklearn.utils.validation import check_array, check_is_fitted, has_fit_parameter, validate_data
from threadpoolctl import ThreadpoolController

from pstrat.comparators.folds import assign_folds, encode_units
from pstrat.comparators.regression import compute_logit_loss, fit_binary_regression
from pstrat.data.linear import Array, standardize_columns
from pstrat.model.families.base import round_to_grid


def is_binary(target: NDArray) -> bool:
    """Return whether every value is 0 or 1."""
    return bool(((target == 0) | (target == 1)).all())


class _ClippedScaler:
    """Standardises with training moments, after clipping values far outside the training range."""

    def __init__(self, values: Array) -> None:
        self.minimum, self.maximum = values.min(axis=0), values.max(axis=0)
        self.centre = values.mean(axis=0)
        self.scale = np.where(self.maximum > self.minimum, values.std(axis=0), np.inf)

    def __call__(self, values: Array) -> Array:
        value_range = self.maximum - self.minimum
        values = np.clip(values, self.minimum - value_range, self.maximum + value_range)
        return (values - self.centre) / self.scale


_MIN_UPWEIGHTING_ROWS = 400
#: Up to this total, integer weights repeat rows. Above it they only scale the likelihood.
_MAX_REPEATED_ROWS = 10_000


class Forest(RegressorMixin, BaseEstimator):
    """The default nuisance learner: the posterior mean of pstrat's BART regression.

    It combines trees with linear terms and basis functions, so it fits linear and smooth
    effects, steps and interactions without tuning. It is a scikit-learn regressor.

    Parameters
    ----------
    random_state : int, optional
        The seed of the Markov chain. None is the seed 0, or an estimator's `random_seed`.

    Examples
    --------
    >>> import pstrat as ps
    >>> ps.Forest(random_state=1).get_params()
    {'random_state': 1}
    """

    def __init__(self, random_state: int | None = None) -> None:
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        n_score_columns: int = 0,
        undersmoothing_factor: float = 1.0,
    ) -> Self:
        """Fit the regression.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The covariates.
        y : array-like of shape (n_rows,)
            The numeric or binary target.
        sample_weight : array-like of shape (n_rows,), optional
            Frequency weights, as in scikit-learn: a weight of 2 counts as two rows. Scale
            sampling weights to a mean of 1.
        groups : array-like of shape (n_rows,), optional
            Each row's integer cluster code.
        n_score_columns : int, default 0
            The number of final columns of `X` that are balancing scores, whose slopes are not
            shrunk.
        undersmoothing_factor : float, default 1.0
            From 1, which keeps the shrinkage of the other slopes, to 2, which removes it. It
            also multiplies the row weights if there are too many rows to interpolate.

        Returns
        -------
        Forest
            This learner, fitted.

        Examples
        --------
        >>> import numpy as np
        >>> import pstrat as ps
        >>> X = np.linspace(0, 1, 100)[:, None]
        >>> y = 4 * X[:, 0] + np.random.default_rng(0).normal(0, 0.1, 100)
        >>> ps.Forest().fit(X, y)
        Forest()
        """
        from pstrat.sampling.regression import fit_bart_regression

        X, y, weights = _validate_training_data(self, X, y, sample_weight, normalize=False)
        is_frequency = weights.sum() <= _MAX_REPEATED_ROWS and not (weights % 1).any()
        rows = np.repeat(np.arange(len(y)), weights.astype(int) if is_frequency else weights > 0)
        X, y, weights = X[rows], y[rows], np.ones(len(rows)) if is_frequency else weights[rows]
        self.order_ = _compute_column_order(X, y)
        self.origin_ = 0.0 if is_binary(y) else float(np.median(y))
        columns, y = X.T[self.order_], y - self.origin_
        upweighting_fraction = np.clip(
            min(len(y) - _MIN_UPWEIGHTING_ROWS, 10 * len(y) / len(columns)) / 1000, 0, 1
        )
        self.regression_ = fit_bart_regression(
            columns,
            y,
            (1 + (undersmoothing_factor - 1) * upweighting_fraction) * weights,
            linear_columns=np.flatnonzero(self.order_ >= X.shape[1] - n_score_columns).tolist(),
            cluster=None if groups is None else np.asarray(groups)[rows],
            seed=self.random_state or 0,
        )
        if undersmoothing_factor > 1 and not is_binary(y) and len(y) >= 4 * len(columns):
            self.regression_ = self.regression_.add_residual_fit(
                columns, y, weights, undersmoothing_factor - 1
            )
        return self

    def predict(self, X: Any) -> Array:
        """Predict the conditional mean of the target.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The covariates.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted means, which are probabilities for a binary target.

        Examples
        --------
        >>> import numpy as np
        >>> import pstrat as ps
        >>> X = np.linspace(0, 1, 100)[:, None]
        >>> y = 4 * X[:, 0] + np.random.default_rng(0).normal(0, 0.1, 100)
        >>> ps.Forest().fit(X, y).predict([[0.25], [0.75]]).round().tolist()
        [1.0, 3.0]
        """
        X = _validate_test_data(self, X)
        return self.origin_ + self.regression_.predict_mean(X.T[self.order_])


def _compute_column_order(X: Array, y: Array) -> NDArray[np.intp]:
    """Order the columns by value, so that the fit is invariant to renaming category levels."""
    return np.argsort(
        np.round(standardize_columns(y - y[0]) @ standardize_columns(X) / len(y), 9), kind="stable"
    )


class Parametric(RegressorMixin, BaseEstimator):
    """Linear regression, or logistic regression for a binary target, on standardised covariates.

    Parameters
    ----------
    penalty : float, default 0.1
        The ridge penalty. The default only regularises collinear and separating columns.

    Examples
    --------
    >>> Parametric(penalty=0).fit([[0], [1], [2]], [1, 3, 5]).predict([[3]]).round(3).tolist()
    [7.0]
    """

    def __init__(self, penalty: float = 0.1) -> None:
        self.penalty = penalty

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the regression.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The covariates.
        y : array-like of shape (n_rows,)
            The numeric or binary target.
        sample_weight : array-like of shape (n_rows,), optional
            The row weights. Their scale does not matter.

        Returns
        -------
        Parametric
            This learner, fitted.
        """
        X, y, weights = _validate_training_data(self, X, y, sample_weight)
        self.scale_, self.binary_ = _ClippedScaler(X), is_binary(y)
        design = self._build_design_matrix(X)
        ridge = np.r_[1e-8, np.full(X.shape[1], self.penalty)]
        if self.binary_:
            self.coef_ = fit_binary_regression(design, y, weights, compute_logit_loss, ridge)
        else:
            target_mean, weighted_design = y.mean(), design.T * weights
            self.coef_ = np.linalg.solve(
                weighted_design @ design + np.diag(ridge), weighted_design @ (y - target_mean)
            )
            self.coef_[0] += target_mean
        return self

    def predict(self, X: Any) -> Array:
        """Predict the conditional mean of the target.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The covariates.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted means, which are probabilities for a binary target.
        """
        linear_predictor = self._build_design_matrix(_validate_test_data(self, X)) @ self.coef_
        return expit(linear_predictor) if self.binary_ else linear_predictor

    def _build_design_matrix(self, X: Array) -> Array:
        return np.column_stack([np.ones(len(X)), self.scale_(X)])


class Boosted(RegressorMixin, BaseEstimator):
    """Scale-invariant gradient-boosted trees, whose number and size grow with the row count.

    Examples
    --------
    >>> X = np.linspace(0, 1, 100)[:, None]
    >>> Boosted().fit(X, 1 + 2 * (X[:, 0] > 0.5)).predict([[0.1], [0.9]]).round().tolist()
    [1.0, 3.0]
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the trees.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The covariates.
        y : array-like of shape (n_rows,)
            The numeric or binary target.
        sample_weight : array-like of shape (n_rows,), optional
            The row weights. Their scale does not matter.

        Returns
        -------
        Boosted
            This learner, fitted.
        """
        X, y, weights = _validate_training_data(self, X, y, sample_weight)
        from sklearn.ensemble import HistGradientBoostingRegressor

        self.values_ = [np.unique(column) for column in X.T]
        self.target_ = _ClippedScaler(y)
        self.trees_ = HistGradientBoostingRegressor(
            learning_rate=0.2,
            max_iter=int(np.clip(2 * len(y) ** (1 / 3), 10, 200)),
            max_leaf_nodes=int(np.clip(len(y) ** (1 / 4), 3, 31)),
            min_samples_leaf=int(np.clip(len(y) ** (1 / 2), 5, 50)),
            max_bins=int(np.clip(len(y) ** (1 / 2), 16, 255)),
            early_stopping=False,
            random_state=0,
        )
        self.threads_ = 1 if X.size < 1e6 else None  # threading slows small fits
        with _get_thread_controller().limit(limits=self.threads_, user_api="openmp"):
            self.trees_.fit(
                self._compute_ranks(X),
                round_to_grid(self.target_(y)),
                sample_weight=None if np.ptp(weights) == 0 else round_to_grid(weights),
            )
        return self

    def predict(self, X: Any) -> Array:
        """Predict the conditional mean of the target.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The covariates.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted means, which are probabilities for a binary target.
        """
        X = _validate_test_data(self, X)
        with _get_thread_controller().limit(limits=self.threads_, user_api="openmp"):
            predictions = self.trees_.predict(self._compute_ranks(X))
        scaler = self.target_
        scale = np.nan_to_num(scaler.scale, posinf=0.0)
        return np.clip(scaler.centre + scale * predictions, scaler.minimum, scaler.maximum)

    def _compute_ranks(self, X: Array) -> Array:
        """Return each value's training rank, which is robust to units and outliers."""
        return np.column_stack(
            [values.searchsorted(column) for values, column in zip(self.values_, X.T, strict=True)]
        )


class Stack(RegressorMixin, BaseEstimator):
    """A weighted average of a constant, `Parametric` and `Boosted`.

    The weights minimise the squared error on a held-out quarter of the training rows. The base
    learners with positive weight are then refitted on all training rows.

    Attributes
    ----------
    ensemble_weights_ : ndarray of shape (3,)
        The weights of the three base learners, in that order.

    Examples
    --------
    >>> X = np.linspace(0, 1, 100)[:, None]
    >>> Stack().fit(X, 4 * X[:, 0]).ensemble_weights_.round().tolist()
    [0.0, 1.0, 0.0]
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the base learners and their weights.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The covariates.
        y : array-like of shape (n_rows,)
            The numeric or binary target.
        sample_weight : array-like of shape (n_rows,), optional
            The row weights. Their scale does not matter.
        groups : array-like of shape (n_rows,), optional
            Each row's cluster. A cluster is held out as a whole.

        Returns
        -------
        Stack
            This learner, fitted.
        """
        X, y, weights = _validate_training_data(self, X, y, sample_weight)
        # The penalty grows with the columns, so that together they explain a fixed amount.
        self.base_learners_: list[Any] = [Parametric(penalty=X.shape[1] / 8), Boosted()]
        self.mean_ = float(np.average(y, weights=weights))
        units = encode_units(groups, len(y))
        strata = y if is_binary(y) else np.zeros(len(y))
        is_held_out = assign_folds(strata, units, 4, np.random.default_rng(0)) == 0
        self.ensemble_weights_ = np.array([0.5, 0.5, 0.0])  # default if too few units to validate
        if units.max() >= 11 and np.ptp(y[~is_held_out]) > 0:
            training_data = X[~is_held_out], y[~is_held_out], weights[~is_held_out]
            predictions = [
                np.full(is_held_out.sum(), np.average(training_data[1], weights=training_data[2]))
            ]
            predictions += [
                learner.fit(*training_data).predict(X[is_held_out])
                for learner in self.base_learners_
            ]
            errors = (
                (np.array(predictions) - y[is_held_out]) * np.sqrt(weights[is_held_out]) / y.std()
            )
            self.ensemble_weights_ = _solve_stacking_weights(errors)
        for ensemble_weight, learner in zip(
            self.ensemble_weights_[1:], self.base_learners_, strict=True
        ):
            if ensemble_weight:
                learner.fit(X, y, weights)
        return self

    def predict(self, X: Any) -> Array:
        """Predict the conditional mean of the target.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The covariates.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted means, which are probabilities for a binary target.
        """
        X = _validate_test_data(self, X)
        predictions = np.full(len(X), self.mean_)
        for ensemble_weight, learner in zip(
            self.ensemble_weights_[1:], self.base_learners_, strict=True
        ):
            if ensemble_weight:
                predictions += ensemble_weight * (learner.predict(X) - self.mean_)
        return predictions


def _solve_stacking_weights(errors: Array) -> Array:
    """Return the convex weights on the rows of `errors` that minimise the squared error."""
    from scipy.optimize import nnls

    # An extra equation penalises a sum other than 1, and normalising makes the sum exact.
    system = np.vstack([errors.T / np.sqrt(errors.shape[1]), np.ones(len(errors))])
    weights = nnls(system, np.r_[np.zeros(errors.shape[1]), 1.0])[0]
    return weights / weights.sum()


def _validate_training_data(
    learner: BaseEstimator, X: Any, y: Any, sample_weight: Any, normalize: bool = True
) -> tuple[Array, Array, Array]:
    """Convert the arguments of `fit` to arrays, and record the column names in `learner`."""
    X, y = validate_data(learner, X, y, dtype=np.float64, y_numeric=True)
    weights = np.ones(len(y))
    if sample_weight is not None:
        weights = check_array(
            sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
        )
    if weights.shape != y.shape or weights.min() < 0 or not weights.any():
        raise ValueError(
            f"sample_weight must have shape {y.shape}, with no negative weight and not all weights "
            f"zero; got shape {weights.shape} and the range [{weights.min():g}, {weights.max():g}]."
        )
    return X, y.astype(np.float64), weights / weights.mean() if normalize else weights


def _validate_test_data(learner: BaseEstimator, X: Any) -> Array:
    """Convert `X` to an array; raise ValueError if its columns are not those of `fit`."""
    check_is_fitted(learner)
    return validate_data(learner, X, dtype=np.float64, reset=False)


@cache
def _get_thread_controller() -> ThreadpoolController:
    return ThreadpoolController()


def clone_with_seed(learner: Any, seed: int) -> Any:
    """Return a clone of `learner` with `seed` in every random state that is None."""
    if isinstance(learner, type) or not all(
        hasattr(learner, method) for method in ("fit", "get_params")
    ):
        raise ValueError(
            "A learner must be a scikit-learn estimator, such as RandomForestRegressor(); "
            f"got {learner!r}."
        )
    parameters = {}
    for name, value in learner.get_params().items():
        if name.endswith("random_state") and value is None:
            parameters[name] = seed
        elif hasattr(value, "split") and getattr(value, "random_state", 0) is None:
            parameters[name] = splitter = copy(value)  # Such as cv=KFold(shuffle=True).
            splitter.random_state = seed if getattr(value, "shuffle", True) else None
    return clone(learner).set_params(**parameters)


def is_builtin_learner(learner: Any) -> bool:
    """Return whether `learner` is one of pstrat's learners."""
    return isinstance(learner, Forest | Parametric | Boosted | Stack)


def fit_predict(
    learner: Any,
    covariates: Array,
    target: NDArray,
    test_covariates: Array,
    weights: Array | None = None,
    groups: NDArray | None = None,
    forest_options: Mapping[str, Any] | None = None,
) -> Array:
    """Fit a clone of `learner` and predict means or probabilities at `test_covariates`.

    `forest_options` are passed to `Forest.fit` and ignored for other learners.

    Returns
    -------
    ndarray of shape (n_test_rows,)
        The predictions.

    Raises
    ------
    ValueError
        If `learner` is incompatible with `target` or `weights`, or its predictions are invalid.
    """
    if np.ptp(target) == 0:  # As in one-sided noncompliance. Classifiers reject it.
        return np.full(len(test_covariates), float(target[0]))
    name, is_classification = type(learner).__name__, is_classifier(learner)
    if is_classification and not (is_binary(target) and hasattr(learner, "predict_proba")):
        raise ValueError(
            f"{name} is a classifier, which needs a 0/1 target and a predict_proba method. "
            "Use a regressor here."
        )
    options: dict[str, Any] = {"groups": groups} if isinstance(learner, Stack | Forest) else {}
    if isinstance(learner, Forest):
        options |= forest_options or {}
        if weights is not None:  # Sampling weights count as their effective number of rows.
            weights = weights * weights.sum() / (weights @ weights)
    if weights is not None:
        options[_find_weight_keyword(learner)] = weights
    model = clone(learner).fit(covariates, target, **options)
    predictions = (
        model.predict_proba(test_covariates)[:, 1]
        if is_classification
        else np.ravel(model.predict(test_covariates))
    )
    if not np.isfinite(predictions).all():
        raise ValueError(f"{name} predicted values that are not finite. Use another learner.")
    return predictions


def _find_weight_keyword(learner: Any) -> str:
    """Return the keyword that passes sample weights to `learner.fit`."""
    if hasattr(learner, "steps"):
        name, final_step = learner.steps[-1]
        return f"{name}__{_find_weight_keyword(final_step)}"
    if has_fit_parameter(learner, "sample_weight"):
        return "sample_weight"
    # Meta-estimators, such as searches and ensembles, forward the keyword.
    inner_learners = [getattr(learner, name, None) for name in ("estimator", "regressor")]
    inner_learners += [
        inner_learner
        for _, inner_learner in getattr(learner, "estimators", ())
        if inner_learner != "drop"
    ]
    keywords = {
        _find_weight_keyword(inner_learner)
        for inner_learner in inner_learners
        if inner_learner is not None
    }
    if len(keywords) == 1 or (not keywords and hasattr(learner, "regressor")):
        return next(iter(keywords), "sample_weight")
    raise ValueError(
        f"{type(learner).__name__} takes no sample_weight, so it cannot apply the study's "
        "weights. Use a learner that does."
    )
