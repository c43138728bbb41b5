"""From the strata's probabilities and means to the cells'."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import logit

from pstrat.designs.moments import OUTCOME
from pstrat.designs.strata import Cell
from pstrat.inference.nuisances import Nuisances, evaluate_nuisances
from pstrat.model.arithmetic import NUMPY

from .studies import build_model

SHARES = {"never_taker": 0.2, "complier": 0.5, "always_taker": 0.3}
MEANS = {"never_taker": 1.0, "complier_control": 2.0, "complier_treated": 4.0, "always_taker": 8.0}
RESPONSE_RATES = dict(zip(MEANS, [0.6, 0.7, 0.9, 0.4], strict=True))


@pytest.mark.parametrize(
    ("is_missing_by_stratum", "complier_mass", "always_taker_mass"),
    [(False, 0.5, 0.3), (True, 0.5 * 0.9, 0.3 * 0.4)],
)
def test_cell_mean_is_the_mixture_of_its_respondents(
    trial_data, is_missing_by_stratum, complier_mass, always_taker_mass
):
    data = trial_data.assign(y=trial_data.y.mask(trial_data.site < 5))
    layout = build_model(data, missing="model", missingness="latent_ignorable").specification.layout
    strata = layout.strata
    predictors = SimpleNamespace(
        layout=layout,
        values=[np.zeros(1)],
        shape=(1, 1),
        xp=NUMPY,
        stratum_probabilities=[SHARES[name] for name in strata.names],
        get_predictor=lambda _, label: logit(RESPONSE_RATES[label]),
        compute_response_mean=lambda _, stratum, arm: MEANS[strata.mean_labels[stratum][arm]],
    )
    nuisances = evaluate_nuisances(predictors, (OUTCOME,), is_missing_by_stratum)
    index, mass = strata.cells.index(Cell(1, 1)), complier_mass + always_taker_mass
    assert nuisances.cell_probabilities[index].item() == pytest.approx(0.8)
    assert nuisances.respondent_probabilities[index].item() == pytest.approx(mass)
    expected = (4 * complier_mass + 8 * always_taker_mass) / mass
    assert nuisances.cell_means[OUTCOME][index].item() == pytest.approx(expected)


def test_average_of_linear_terms_weights_the_means_by_respondents():
    probabilities, respondents, means = np.random.default_rng(0).random((3, 4, 5, 6))
    terms = Nuisances(probabilities, respondents, {OUTCOME: means}).stack_linear_terms()
    average = Nuisances.from_linear_terms(terms.mean(axis=1), (OUTCOME,))
    np.testing.assert_allclose(average.cell_probabilities, probabilities.mean(axis=1))
    np.testing.assert_allclose(average.cell_means[OUTCOME], np.average(means, 1, respondents))
