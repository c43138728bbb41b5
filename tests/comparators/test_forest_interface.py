"""The built-in learners as scikit-learn estimators."""

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import pstrat as ps
from pstrat.comparators.learners import Boosted, Parametric, Stack


@parametrize_with_checks([ps.Forest()])
def test_forest_passes_estimator_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("learner_class", [ps.Forest, Parametric, Boosted, Stack])
def test_reordered_columns_are_refused(learner_class):
    features = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    learner = learner_class().fit(features, features.a)
    with pytest.raises(ValueError, match="same order"):
        learner.predict(features[["b", "a"]])
