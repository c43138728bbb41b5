"""Validation of the rule that `Fit.evaluate_policy` receives."""

from typing import Any

import numpy as np
import pandas as pd

from pstrat.data.frames import format_values
from pstrat.inference.context import InferenceContext
from pstrat.inference.population import WHOLE_STUDY

#: A rule that was fixed before assignment is balanced between the arms, up to chance.
_MAX_IMBALANCE_Z = 6.0


def read_offers(context: InferenceContext, offers: Any) -> np.ndarray:
    """Return each fitted row's probability of an offer, of shape (n_rows,)."""
    study = context.study
    if isinstance(offers, pd.Series) and not offers.index.equals(study.index):
        is_absent = ~study.index.isin(offers.index)
        if is_absent.any() or not offers.index.is_unique:
            problem = "has duplicate labels"
            if is_absent.any():
                problem = f"lacks the labels {format_values(study.index[is_absent].unique())}"
            raise ValueError(
                f"offers is aligned with the fitted rows by its index, which {problem}. Compute it "
                "from the DataFrame that was fitted, with a unique index."
            )
        offers = offers.reindex(study.index)
    try:
        values = np.asarray(offers, float)
    except (TypeError, ValueError) as error:
        raise TypeError(
            "offers must hold a boolean or a probability for each row, such as data['age'] > 40 or "
            f"policy.predict(data); got {type(offers).__name__} ({error})."
        ) from error
    if values.ndim and values.shape != (study.n_obs,):
        raise ValueError(
            f"offers has shape {values.shape}, and the fit has {study.n_obs:,} rows. Pass a Series "
            "with the data's index, which also allows for dropped and counted rows."
        )
    values = np.broadcast_to(values, study.n_obs)
    if not (is_valid := (values >= 0) & (values <= 1)).all():
        raise ValueError(
            f"offers must be booleans, or probabilities from 0 to 1; got {values[~is_valid][0]:g} "
            f"in {np.sum(~is_valid):,} row(s)."
        )
    _require_balance(context, values)
    return values


def _require_balance(context: InferenceContext, offers: np.ndarray) -> None:
    """Refuse a rule that depends on the arm, or on a confounder that the model lacks."""
    study, sample = context.study, context.flat_context.weight_population(WHOLE_STUDY)
    deviations = offers - offers @ sample.population_weights
    terms = (2 * study.arm - 1) * sample.arm_weights * deviations
    if abs(terms.sum()) > _MAX_IMBALANCE_Z * np.linalg.norm(sample.units.sum_rows(terms)) + 1e-9:
        raise ValueError(
            f"The share of offers differs by {abs(terms.sum()):.2g} between the arms of "
            f"{study.roles[study.arm_role]!r}, given the covariates. A rule may use only what is "
            "known before assignment: not the assignment, the uptake or the outcome. If it does, "
            "refit with its columns among the covariates."
        )
