"""The oracle itself: the simulated data identify what it computes from the potential outcomes."""

import ast
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linprog

from . import estimands
from .axes import Axes, build_pairwise_cover
from .simulator import MAX_DOSE
from .study import Study

#: One study of each design, and each with latent ignorable missingness.
LARGE_STUDY_AXES = list(
    {(a.design, a.missingness == "latent_ignorable"): a for a in build_pairwise_cover()}.values()
)


def list_formulas(study):
    """Pairs of a label and a function of a source."""
    model, threshold = study.model, study.population.people.outcome.mean()
    for key, stratum in model.strata.items():
        yield f"share of {key}", partial(estimands.compute_share, stratum=stratum)
        profile = partial(estimands.compute_covariate_mean, covariate=lambda people: people.x)
        yield f"x in {key}", partial(profile, stratum=stratum)
    for key in model.effect_strata:
        stratum = model.strata[key]
        effect = partial(estimands.compute_effect, stratum=stratum)
        target_weight = estimands.build_transport_weight(study.population, stratum, "everyone")
        yield f"effect in {key}", effect
        if not (model.has_varying_direction and key.startswith("if_")):  # Empty for half of x.
            yield f"subgroup of {key}", partial(effect, weight=lambda people: people.x > 0)
            yield f"transport of {key}", partial(effect, weight=target_weight)
        yield f"distribution of {key}", partial(effect, outcome_function=lambda y: y <= threshold)
        if study.axes.design != "dose":
            yield f"mean of {key}", partial(estimands.compute_mean, stratum=stratum, side=1)
    if study.axes.design != "dose":
        stratum = model.strata[model.effect_strata[0]]
        yield "treated", partial(estimands.compute_treated_effect, stratum=stratum)
        yield "ratio", partial(estimands.compute_log_ratio, stratum=stratum, scale="ratio")
        if not model.outcome_resolution:
            yield "quantile", partial(estimands.compute_quantile, stratum=stratum, level=0.25)
    if study.axes.design == "dose":
        for dose in range(1, MAX_DOSE + 1):
            yield f"weight of dose {dose}", partial(estimands.compute_dose_weight, dose=dose)
    if not model.is_truncated and model.arm_count == 2:
        yield "itt", estimands.compute_itt
    if model.has_intermediate:
        for end in (0, 1):
            yield f"bound {end}", lambda s, end=end: estimands.compute_trimming_bounds(s)[end]


def compute_reference_z_scores(study):
    z_scores = {}
    for label, formula in list_formulas(study):
        truth, reference, std_error = study.compute_expectation(formula)
        z_scores[label] = (reference - truth) / std_error / np.sqrt(1 + 1 / study.population_factor)
    return z_scores


@pytest.mark.parametrize(("seed", "axes"), list(enumerate(LARGE_STUDY_AXES)), ids=str)
def test_reference_estimator_converges_to_oracle(seed, axes):
    study = Study(axes, seed, 40_000, replicate_count=60, population_factor=6)
    z_scores = compute_reference_z_scores(study)
    assert {label: z for label, z in z_scores.items() if not abs(z) < 4} == {}


@pytest.mark.parametrize(("seed", "outcome"), list(enumerate(["numeric", "binary", "ordinal"] * 2)))
def test_trimming_bounds_are_nested_around_true_effect(seed, outcome):
    population = Study(Axes("truncation", outcome), seed, 2000).population
    effect = estimands.compute_effect(population, population.model.strata["always"])[0]
    sharp, plain, with_defiers, without_monotonicity = (
        estimands.compute_trimming_bounds(population, **options)[:, 0]
        for options in ({"by_cell": True}, {}, {"defier_share": 0.04}, {"monotonicity": False})
    )
    lower, upper = np.transpose([sharp, plain, with_defiers, without_monotonicity])
    assert (np.diff([*lower[::-1], effect, *upper]) > -1e-9).all()
    assert lower[3] < lower[2] < lower[1] and upper[1] < upper[2] < upper[3]


@pytest.mark.parametrize("design", ["one_sided", "two_sided"])
def test_instrument_bounds_solve_balke_and_pearls_linear_program(design):
    """Its feasible set holds the true distribution of types, so they contain the true effect."""
    population = Study(Axes(design, "binary"), 0, 2000).population
    people = population.people
    response_types = np.array(list(product((0, 1), repeat=4)))
    uptakes, outcomes = response_types[:, :2], response_types[:, 2:]
    constraints, probabilities = [], []
    for arm, uptake, outcome in product((0, 1), repeat=3):
        constraints.append((uptakes[:, arm] == uptake) & (outcomes[:, uptake] == outcome))
        is_in_cell = (people.uptake[arm] == uptake) & (people.outcome[arm] == outcome)
        probabilities.append(is_in_cell.mean())
    effects = outcomes[:, 1] - outcomes[:, 0]
    for end, sign in enumerate((1, -1)):
        expected = sign * linprog(sign * effects, A_eq=constraints, b_eq=probabilities).fun
        assert estimands.compute_instrument_bound(population, end)[0] == pytest.approx(expected)


def test_ignoring_the_weights_biases_the_sample():
    study = Study(Axes(weights=True), 0, 20_000, population_factor=5)
    sample_mean = study.sample.people.x.mean()
    assert abs(sample_mean - study.population.people.x.mean()) > 0.03
    assert np.average(study.sample.people.x, weights=study.sample.weight) == pytest.approx(
        0, abs=0.02
    )


@pytest.mark.parametrize("module", ["axes", "simulator", "tables", "measures", "estimands"])
def test_oracle_does_not_import_the_package(module):
    tree = ast.parse((Path(__file__).parent / f"{module}.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not any(
        "pstrat" in ast.unparse(node) or "study" in ast.unparse(node) for node in imports
    )
