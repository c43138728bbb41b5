"""Each estimand as a formula of a source of measures.

Every function takes the source first and returns shape (replicate_count,). `weight` is a function
from `People` to each person's weight, such as the indicator of a subgroup. `side` is 0 for the
treated arm, 1 for the control arm, or None for their difference.
"""

from functools import wraps

import numpy as np

from .simulator import ALL_STRATA, compute_target_density


def weight_equally(people):
    return 1.0


def _select_side(formula):
    """From a formula of one arm's measure, one of a stratum and a `side`."""

    @wraps(formula)
    def compute_side(source, stratum, side=None, **options):
        if side is None:
            treated, control = (compute_side(source, stratum, k, **options) for k in (0, 1))
            return treated - control
        return formula(source.get_outcomes(stratum, stratum.compared_arms[side]), **options)

    return compute_side


@_select_side
def compute_mean(measure, weight=weight_equally, outcome_function=np.asarray):
    return measure.compute_mean(outcome_function(measure.outcome), weight(measure.people))


@_select_side
def compute_quantile(measure, level):
    order = np.argsort(measure.outcome)
    cumulative = measure.weights[:, order].cumsum(axis=1)
    # Counting the values below the level also inverts a signed, non-monotone distribution.
    index = (cumulative < level * cumulative[:, -1:]).sum(axis=1)
    return measure.outcome[order][index.clip(max=len(order) - 1)]


def compute_share(source, stratum, weight=weight_equally):
    """The stratum's share; with a dose, the instrument's effect on the mean dose."""
    values = weight(source.people)
    total = source.get_members(stratum).compute_total(values)
    return total / source.get_members(ALL_STRATA).compute_total(values)


def compute_itt(source, **options):
    return compute_mean(source, ALL_STRATA, **options)


def compute_effect(source, stratum, weight=weight_equally, **options):
    """The stratum's average effect; with a dose, the average causal response."""
    if source.model.axes.design == "dose":
        itt = compute_itt(source, weight=weight, **options)
        return itt / compute_share(source, stratum, weight)
    return compute_mean(source, stratum, weight=weight, **options)


def compute_effect_contrast(source, stratum, weights):
    first, second = (compute_effect(source, stratum, weight) for weight in weights)
    return second - first


def compute_log_ratio(source, stratum, scale, weight=weight_equally):
    """NaN where a mean lies outside the domain of the `scale`."""
    means = np.array([compute_mean(source, stratum, side, weight=weight) for side in (0, 1)])
    with np.errstate(invalid="ignore", divide="ignore"):
        treated, control = np.log(means / (1 - means) if scale == "odds_ratio" else means)
        return treated - control


def compute_treated_effect(source, stratum):
    """The effect among the stratum's members who are assigned to an arm that treats them."""
    if source.model.axes.design != "multi_level":
        treated_arm = stratum.compared_arms[0]
        return compute_effect(source, stratum, lambda people: people.propensity[treated_arm])
    masses, effects = [], []
    for arm in (1, 2):
        step = source.model.strata[f"step_{arm}"]
        probability = source.people.propensity[arm:].sum(axis=0)
        masses.append(source.get_members(step).compute_total(probability))
        effects.append(compute_effect(source, step, lambda _, values=probability: values))
    return np.average(effects, axis=0, weights=masses)


def compute_covariate_mean(source, stratum, covariate):
    return source.get_members(stratum).compute_mean(covariate(source.people))


def compute_outcome_mass(source, stratum, side, outcome_function):
    """E[1{in the stratum} outcome_function(Y)], in one of its arms."""
    mean = compute_mean(source, stratum, side, outcome_function=outcome_function)
    return compute_share(source, stratum) * mean


def compute_dose_weight(source, dose):
    """The weight of the step from `dose - 1` to `dose` in the average causal response."""
    treated, control = (source.get_exposures(arm) for arm in (1, 0))
    moved = treated.compute_total(treated.exposure >= dose)
    moved -= control.compute_total(control.exposure >= dose)
    return moved / compute_share(source, source.model.strata["complier"])


def compute_violated_effect(source, stratum, direct_effect=0, defier_share=0, defier_effect=0):
    """The compliers' effect that gives the same observed data under the stated violation."""
    share = compute_share(source, stratum)
    itt = share * compute_effect(source, stratum)
    return (itt - direct_effect + defier_share * defier_effect) / (share + defier_share)


def compute_cell_shares(population, stratum):
    """By `People.covariate_cell`, the stratum's share of the population; 0 in an empty cell."""
    cell = population.people.covariate_cell
    members, cell_masses = (
        np.bincount(cell, population.get_members(part).weights[0]) for part in (stratum, ALL_STRATA)
    )
    return members / np.maximum(cell_masses, 1e-300)


def build_transport_weight(population, stratum, among):
    """The `weight` that gives the stratum the covariates of the target, or of its members."""
    shares = compute_cell_shares(population, stratum)

    def compute_weight(people):
        density = compute_target_density(people.x)
        return density / shares[people.covariate_cell] if among == "everyone" else density

    return compute_weight


def compute_gap_slope(population, stratum):
    """What one unit of `outcome_gap` adds to the stratum's effect under principal ignorability.

    Where both of its cells hold other strata, their mean is higher by the gap in arm 1 and lower
    by it in arm 0. Where only one does at any covariate values, their mean is higher there.
    """
    people, members = population.people, population.get_members(stratum)
    cell = people.covariate_cell
    is_member = members.weights[0] > 0
    other_shares = []
    for exposure in people.exposure:
        is_in_cell = (exposure == exposure[is_member][0]) & people.has_treatment()
        others, rows = (np.bincount(cell, mask) for mask in (is_in_cell & ~is_member, is_in_cell))
        other_shares.append(members.compute_mean((others / np.maximum(rows, 1))[cell])[0])
    if stratum.low_arm is None or stratum.high_arm is None:
        return other_shares[0] - other_shares[1]
    return -sum(other_shares) if other_shares[1] else other_shares[0]


def compute_instrument_bound(source, end):
    """The lower (`end` 0) or upper (1) bound on everyone's effect, for a binary outcome.

    It sets the potential outcomes that no arm reveals to 0 or 1. Balke and Pearl's bounds equal
    these wherever the population has no defiers.
    """
    strata = source.model.strata
    bound = compute_share(source, strata["complier"]) * compute_effect(source, strata["complier"])
    bound += compute_outcome_mass(source, strata["never_taker"], 1, lambda y: end - y)
    if "always_taker" in strata:
        bound += compute_outcome_mass(source, strata["always_taker"], 0, lambda y: y - (1 - end))
    return bound


def compute_trimming_bounds(
    source, *, by_cell=False, monotonicity=True, dominance=False, defier_share=0.0
):
    """Shape (2, replicate_count): Lee's, or Zhang and Rubin's, bounds on the effect in "always".

    With `by_cell` they are the sharp bounds given the covariates and the blocks.
    """
    people = source.people
    cell = (9 * people.covariate_cell + people.block_cell) * by_cell
    cell = 2 * cell + people.is_increasing * monotonicity
    order = np.argsort(cell, kind="stable")
    exposures = [source.get_exposures(arm) for arm in (0, 1)]
    outcomes = [source.get_outcomes(ALL_STRATA, arm) for arm in (0, 1)]
    always_share = source.get_members(source.model.strata["always"]).compute_total()
    totals, member_mass = 0.0, 0.0
    for rows in np.split(order, np.flatnonzero(np.diff(cell[order])) + 1):
        event_masses = [part.weights[:, rows] @ part.exposure[rows] for part in exposures]
        if monotonicity:
            rarer_arm = 1 - people.is_increasing[rows[0]]
            mass = event_masses[rarer_arm] * (1 - defier_share / always_share)
        else:
            mass = (sum(event_masses) - exposures[0].weights[:, rows].sum(axis=1)).clip(1e-12)
        tail_means = [
            _compute_tail_means(part, rows[part.exposure[rows] == 1], mass / event_mass)
            for part, event_mass in zip(outcomes, event_masses, strict=True)
        ]
        totals, member_mass = totals + mass * np.array(tail_means), member_mass + mass
    (control_low, control_high), (treated_low, treated_high) = totals / member_mass
    if dominance:
        control_low, treated_low = (p.compute_mean(p.outcome, p.exposure) for p in outcomes)
    return np.array([treated_low - control_high, treated_high - control_low])


def _compute_tail_means(measure, rows, fraction):
    """The mean outcome of the lowest, and of the highest, `fraction` of `rows`."""
    rows = rows[np.argsort(measure.outcome[rows])]
    means = []
    for ordered_rows in (rows, rows[::-1]):
        cumulative = measure.weights[:, ordered_rows].cumsum(axis=1)
        kept = np.minimum(cumulative, fraction[:, None] * cumulative[:, -1:])
        means.append(np.diff(kept, prepend=0) @ measure.outcome[ordered_rows] / kept[:, -1])
    return means
