"""Nonresponse codes in the rows given to `predict` and `transport`."""

import numpy as np
import pandas as pd
import pytest

from pstrat.data.survey import read_survey_design
from pstrat.data.validation import prepare_study


def build_encoder(age, covariates=("age",), **options):
    index = np.arange(len(age))
    data = pd.DataFrame({"y": np.sin(index), "w": index % 2, "age": age})
    return prepare_study(data, outcome="y", treatment="w", covariates=covariates, **options).encoder


AGES = np.random.default_rng(0).integers(18, 60, 300)


@pytest.mark.parametrize("covariates", [["age"], "I(age**2)"])
@pytest.mark.parametrize("ages", [[999], [30, -99, 41], [*AGES, *[98, 99] * 10]])
def test_codes_are_refused(ages, covariates):
    with pytest.raises(ValueError, match=r"new row\(s\) the covariate 'age'.*from 18 to 59"):
        build_encoder(AGES, covariates).transform(pd.DataFrame({"age": ages}))


@pytest.mark.parametrize("ages", [[77], [5, 70, 150], list(range(60, 100))])
def test_real_values_beyond_the_fitted_range_are_accepted(ages):
    assert build_encoder(AGES).transform(pd.DataFrame({"age": ages})).ravel().tolist() == ages


def test_a_value_that_was_declared_real_is_accepted():
    encoder = build_encoder(np.append(AGES, [999] * 6), levels={"age": float})
    assert encoder.transform(pd.DataFrame({"age": [999, 10]})).ravel().tolist() == [999, 10]


def test_codes_in_target_weights_are_refused():
    weights = np.append(np.linspace(0.5, 3, 100), [999] * 3)
    with pytest.raises(ValueError, match=r"'weight'.*\[999\]"):
        read_survey_design(pd.DataFrame({"weight": weights}), "weight", None)
