"""Readers of a fit's heterogeneity, policies and extrapolation."""

import numpy as np

from . import estimands
from .conditions import (
    AUXILIARY_REFUSAL,
    INSTRUMENT_DESIGNS,
    has_dose,
    has_intermediate,
    is_selected,
)
from .effect_outputs import GROUPS, expect_effect
from .records import read_estimate, read_row
from .registry import Refusal, define_output
from .simulator import ALL_STRATA

OFFER_REFUSALS = (
    Refusal(lambda study: study.model.arm_count > 2, "two arms"),
    Refusal(lambda study: study.model.is_truncated, "truncated"),
)
COMPLIANCE_REFUSAL = Refusal(
    lambda study: study.axes.design not in INSTRUMENT_DESIGNS, "binary instrument|exclusion"
)


def has_offer(study):
    return not any(refusal.condition(study) for refusal in OFFER_REFUSALS)


def runs_fixed_rules(study):
    return is_selected(study, 1, 2)


def runs_refits(study):
    return is_selected(study, 1, 3)


def list_effects(study):
    """Yield each value of `of=` that the study has, with the stratum of its effect."""
    yield "treatment", study.primary_stratum
    if has_offer(study):
        yield "offer", ALL_STRATA


def compute_effect_total(source, stratum, values):
    """E[values * effect * 1{in the stratum}]. With a dose, the stratum counts steps."""
    outcome_stratum = ALL_STRATA if source.model.axes.design == "dose" else stratum
    treated, control = (source.get_outcomes(outcome_stratum, a) for a in stratum.compared_arms)
    return treated.compute_total(treated.outcome * values) - control.compute_total(
        control.outcome * values
    )


@define_output("effect: offer", "Fit.effect", runs_fixed_rules, OFFER_REFUSALS)
def read_offer_effects(study):
    table = study.fit.effect(study.builder.columns["group"], of="offer")
    for label, weight in GROUPS.items():
        expectation = study.compute_expectation(estimands.compute_itt, weight=weight)
        yield read_row(label, table.loc[label], expectation)


def compute_projection(source, stratum, index):
    """A coefficient of the effect's regression on 1, x, north and south, within the stratum."""
    people, members = source.people, source.get_members(stratum)
    columns = [np.ones(len(people.x)), people.x, people.group == 1, people.group == 2]
    gram = np.transpose([[members.compute_total(a * b) for a in columns] for b in columns])
    totals = np.transpose([compute_effect_total(source, stratum, column) for column in columns])
    return np.linalg.solve(gram, totals[..., None])[:, index, 0]


@define_output("project_effect", "Fit.project_effect", runs_fixed_rules)
def read_projection(study):
    for of, stratum in list_effects(study):
        table = study.fit.project_effect(study.builder.covariates, of=of)
        for index, (_, row) in zip(range(4), table.iterrows(), strict=True):
            expectation = study.compute_expectation(compute_projection, stratum, index)
            yield read_row(f"{of}, coefficient {index}", row, expectation)


def compute_cell_effects(study, stratum):
    """Each person's effect given their covariate cell, and the stratum's weights of the people."""
    source, cell = study.population, study.population.people.covariate_cell
    members = source.get_members(stratum).weights[0]
    treated, control = (source.people.outcome[arm] for arm in stratum.compared_arms)
    counted = source.get_members(ALL_STRATA).weights[0] if has_dose(study) else members
    totals = np.bincount(cell, counted * (treated - control))
    return totals / np.maximum(np.bincount(cell, members), 1e-300), members / members.sum()


def expect_covariance(study, stratum, cell_values):
    """The effect's covariance with a function of the covariate cell, in the stratum."""

    def compute_covariance(source):
        values, members = cell_values[source.people.covariate_cell], source.get_members(stratum)
        mean_effect = compute_effect_total(source, stratum, 1.0) / members.compute_total()
        total = compute_effect_total(source, stratum, values)
        return (total - mean_effect * members.compute_total(values)) / members.compute_total()

    return study.compute_expectation(compute_covariance)


def has_cell_rankings(study):
    """With sites, a ranking can use their own effects, and so beat that of the covariates."""
    return runs_refits(study) and study.axes.assignment != "sites"


@define_output("test_heterogeneity", "Fit.test_heterogeneity", has_cell_rankings)
def read_effect_spread(study):
    """It lies between 0 and the standard deviation of the conditional effects."""
    cell = study.population.people.covariate_cell
    for of, stratum in list_effects(study):
        effects, weights = compute_cell_effects(study, stratum)
        deviations = effects - effects[cell] @ weights
        scores = deviations / np.sqrt(deviations[cell] ** 2 @ weights)
        expectation = expect_covariance(study, stratum, scores)
        result = study.fit.test_heterogeneity(of=of)
        yield read_estimate(of, result, expectation, truth_range=(0, expectation.truth))


@define_output("estimate_qini_curve", "Fit.estimate_qini_curve", has_cell_rankings)
def read_qini_curve(study):
    """It ends at the average effect. Its area lies between 0 and that of the true ranking."""
    cell = study.population.people.covariate_cell
    for of, stratum in list_effects(study):
        table = study.fit.estimate_qini_curve(of=of)
        average = expect_effect(study)
        if of == "offer":
            average = study.compute_expectation(estimands.compute_itt)
        yield read_row(f"{of}, share 1", table.iloc[-1], average)
        effects, weights = compute_cell_effects(study, stratum)
        shares = np.bincount(cell, weights)
        ranks = (effects[:, None] > effects) @ shares + shares / 2
        best = expect_covariance(study, stratum, ranks - 0.5)
        yield read_estimate(f"{of}, area", table.attrs["area"], best, truth_range=(0, best.truth))


def compute_policy_value(source, select_people, cost, uptake_cost):
    offers = 1.0 * select_people(source.people)
    value = compute_effect_total(source, ALL_STRATA, offers)
    value -= cost * source.get_members(ALL_STRATA).compute_total(offers)
    if uptake_cost:
        compliers = source.get_members(source.model.strata["complier"])
        value -= uptake_cost * compliers.compute_total(offers)
    return value


@define_output("evaluate_policy", "Fit.evaluate_policy", runs_fixed_rules, OFFER_REFUSALS)
def read_policy_value(study):
    cost, uptake_cost = (
        0.1 * study.outcome_sd,
        0.2 * study.outcome_sd * (not has_intermediate(study)),
    )
    offers = study.data[study.builder.columns["x"]] > 0
    result = study.fit.evaluate_policy(offers, cost, uptake_cost=uptake_cost)
    formula = compute_policy_value, lambda people: people.x > 0, cost, uptake_cost
    yield read_estimate("x > 0", result, study.compute_expectation(*formula))


@define_output(
    "learn_policy", "Fit.learn_policy", runs_refits, (*OFFER_REFUSALS, AUXILIARY_REFUSAL)
)
def read_learned_policy(study):
    """The cost is the average effect, so that the best rule is neither everyone nor nobody."""
    cost = estimands.compute_itt(study.population)[0] if has_offer(study) else 0.0
    # Only a tree ignores the fitted sites, which the population does not have.
    depth = 2 if study.axes.assignment == "sites" or study.seed % 2 else None
    policy = study.fit.learn_policy(cost, depth=depth)

    def select_people(people):
        keys = np.round(100 * people.x) + 1000 * people.group + 10_000 * people.block
        _, indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return policy.predict(study.builder.build_covariates(people).iloc[indices]).values[inverse]

    expectation = study.compute_expectation(compute_policy_value, select_people, cost, 0)
    # The scored rules are the refits', which may select more people than this one does.
    widest = study.compute_expectation(compute_policy_value, estimands.weight_equally, cost, 0)
    expectation = expectation._replace(reference_std_error=widest.reference_std_error)
    yield read_estimate(f"depth {depth}", policy.value, expectation)


STRATA_MEANS = {
    "always-takers, treated": ("always_taker", 0),
    "compliers, treated": ("complier", 0),
    "compliers, untreated": ("complier", 1),
    "never-takers, untreated": ("never_taker", 1),
}


def compute_strata_mean(source, label):
    key, side = STRATA_MEANS[label]
    return estimands.compute_mean(source, source.model.strata[key], side)


def compute_strata_row(source, label):
    labels = list(STRATA_MEANS)
    pairs = {
        "always-takers minus compliers, treated": labels[:2],
        "compliers minus never-takers, untreated": labels[2:],
    }
    if label in pairs:
        return np.subtract(*(compute_strata_mean(source, name) for name in pairs[label]))
    return compute_strata_mean(source, label)


@define_output("compare_strata", "Fit.compare_strata", refusals=[COMPLIANCE_REFUSAL])
def read_strata_means(study):
    for label, row in study.fit.compare_strata().iterrows():
        yield read_row(label, row, study.compute_expectation(compute_strata_row, label))


def compute_extrapolation(source, label, cells):
    """The linear extrapolation within `cells`, a code for each person, with common slopes."""
    strata, codes = source.model.strata, np.unique(cells, return_inverse=True)[1]

    def sum_cells(measure, values=1.0):
        return np.array([np.bincount(codes, weights * values) for weights in measure.weights])

    def compute_cell_means(key, arm):
        measure = source.get_outcomes(strata[key], arm)
        return sum_cells(measure, measure.outcome) / sum_cells(measure).clip(1e-300)

    population = source.get_members(ALL_STRATA)
    masses = sum_cells(population)
    propensity = sum_cells(population, source.people.propensity[1]) / masses
    always, complier, never = (
        sum_cells(source.get_members(strata[key])) / masses
        for key in ("always_taker", "complier", "never_taker")
    )
    treated, untreated = compute_cell_means("complier", 1), compute_cell_means("complier", 0)
    slope = 0.0
    for sign, share, gap in (
        (1, always, treated - compute_cell_means("always_taker", 1)),
        (-1, never, compute_cell_means("never_taker", 0) - untreated),
    ):
        weights = masses * share * complier
        slope += sign * np.sum(weights * gap, 1) / np.sum(weights * (share + complier) / 2, 1)
    effect, slope = treated - untreated, slope[:, None]
    effects = (
        effect - slope * (always + complier) / 2,
        effect,
        effect + slope * (complier + never) / 2,
    )
    weights = (
        masses
        * {
            "ATE": np.array([always, complier, never]),
            "ATT": np.array([always, propensity * complier, 0 * never]),
            "ATU": np.array([0 * always, (1 - propensity) * complier, never]),
        }[label]
    )
    return np.sum(weights * effects, axis=(0, 2)) / weights.sum(axis=(0, 2))


@define_output("extrapolate_effect", "Fit.extrapolate_effect", refusals=[COMPLIANCE_REFUSAL])
def read_extrapolation(study):
    """The simulator's marginal effect is not linear, so the truth is the line's extrapolation."""
    table = study.fit.extrapolate_effect()
    if study.axes.design == "one_sided":
        assert table["estimate"].isna().tolist() == [True, False, True]
        formula = estimands.compute_treated_effect, study.primary_stratum
        yield read_row("ATT", table.loc["ATT"], study.compute_expectation(*formula))
        return
    cells = study.population.people.covariate_cell
    for label, row in table.iterrows():
        # The reference has no covariates, since a sample's cells are too small.
        expectation = study.compute_expectation(
            lambda source, label=label: compute_extrapolation(source, label, 0 * source.people.x)
        )
        truth = compute_extrapolation(study.population, label, cells)[0]
        yield read_row(label, row, expectation._replace(truth=truth))
