"""Readers of a fit's effects: the summary, subgroups, scales, estimands and predictions."""

import re
from itertools import combinations

import numpy as np

from . import estimands
from .bound_outputs import compute_bound_expectations
from .conditions import (
    AUXILIARY_REFUSAL,
    DOSE_REFUSAL,
    LATENT_REFUSAL,
    has_auxiliary,
    has_dose,
    has_intermediate,
    is_selected,
    runs_slow_outputs,
)
from .measures import PopulationSource
from .records import build_record, read_estimate, read_interval, read_row
from .registry import Refusal, define_output
from .simulator import ALL_STRATA
from .study import Expectation
from .tables import BLOCK_LABELS, GROUP_LABELS

X_EDGES = [-1, 0, 1]
X_INTERVALS = {"x <= 0": lambda people: people.x <= 0, "x > 0": lambda people: people.x > 0}
GROUPS = {
    str(label): lambda people, code=code: people.group == code
    for code, label in enumerate(GROUP_LABELS)
}


def expect_effect(study, weight=estimands.weight_equally, **options):
    """The expectation of the primary effect."""
    stratum = study.primary_stratum
    return study.compute_expectation(estimands.compute_effect, stratum, weight, **options)


@define_output("late", "Fit.late")
def read_late(study):
    yield read_estimate("late", study.fit.late, expect_effect(study))


def _list_summary_formulas(study):
    """By the summary's row label: (kind, a label that ignores the arms' names, formula)."""
    primary = study.primary_stratum
    formulas = {
        "LATE": ("effect", "effect in complier", estimands.compute_effect, primary),
        "average causal response": ("effect", "response", estimands.compute_effect, primary),
        "intention to treat": ("effect", "itt", estimands.compute_itt),
        "effect on the dose": ("share", "effect on the dose", estimands.compute_share, primary),
    }
    for key, stratum in study.model.strata.items():
        name = study.builder.get_stratum_name(key)
        quoted = repr(name) if " " in name else name
        for label in (f"effect in {quoted}", f"effect of {name}"):
            formulas[label] = "effect", f"effect in {key}", estimands.compute_effect, stratum
        for label in (f"share of {quoted}", f"share of compliers for {quoted}"):
            formulas[label] = "share", f"share of {key}", estimands.compute_share, stratum
        prefixes = [f"mean in {quoted}", f"compliers' mean for {quoted}"]
        for prefix in prefixes + ["compliers' mean"] * (key == "complier"):
            for side, arm in enumerate(("treated", "control")):
                formula = estimands.compute_mean, stratum, side
                formulas[f"{prefix}, {arm}"] = "mean", f"{arm} mean in {key}", *formula
    return formulas


def _read_summary_rows(study, requested_kind):
    """Raises KeyError for a row that has no oracle."""
    formulas = _list_summary_formulas(study)
    for row_label, row in study.call_fit("summary").iterrows():
        if (
            row_label in ("share of if_treated", "share of if_control")
            and row_label not in formulas
        ):
            if requested_kind == "share":  # The stratum is empty in this study.
                yield read_row(row_label, row, Expectation(0.0, 0.0, np.nan))
        elif row_label not in ("lower bound", "upper bound"):
            kind, label, *formula = formulas[row_label]
            if kind == requested_kind:
                yield read_row(label, row, study.compute_expectation(*formula))


@define_output("summary: effects", "Fit.summary")
def read_summary_effects(study):
    return _read_summary_rows(study, "effect")


@define_output("summary: shares", "Fit.summary")
def read_summary_shares(study):
    return _read_summary_rows(study, "share")


@define_output("summary: means", "Fit.summary", lambda study: not has_dose(study))
def read_summary_means(study):
    return _read_summary_rows(study, "mean")


@define_output("summary: bounds", "Fit.summary", has_intermediate)
def read_summary_bounds(study):
    summary = study.call_fit("summary")
    for end, expectation, truth_range in compute_bound_expectations(study):
        yield read_row(end, summary.loc[f"{end} bound"], expectation, truth_range=truth_range)


@define_output("effect: strata", "Fit.effect")
def read_stratum_effects(study):
    for key in study.model.effect_strata:
        options = (
            {} if key == study.primary_key else {"stratum": study.builder.get_stratum_name(key)}
        )
        expectation = study.compute_expectation(estimands.compute_effect, study.model.strata[key])
        yield read_row(key, study.call_fit("effect", **options).iloc[0], expectation)


@define_output("effect: union", "Fit.effect", lambda study: study.axes.design == "intermediate")
def read_union_effect(study):
    """Those who would have the event if treated."""
    row = study.fit.effect(stratum=["always", "if_treated"]).iloc[0]
    names = [name for name in ("always", "if_treated") if name in study.model.strata]

    def compute_union_effect(source):
        strata = [study.model.strata[name] for name in names]
        effects = [estimands.compute_effect(source, stratum) for stratum in strata]
        shares = [estimands.compute_share(source, stratum) for stratum in strata]
        return np.average(effects, axis=0, weights=shares)

    yield read_row("always or if_treated", row, study.compute_expectation(compute_union_effect))


@define_output("effect: subgroups", "Fit.effect")
def read_subgroup_effects(study):
    columns = study.builder.columns
    by_group = study.call_fit("effect", columns["group"])
    for label, weight in GROUPS.items():
        yield read_row(label, by_group.loc[label], expect_effect(study, weight))
    by_x = study.call_fit("effect", columns["x"], bins=X_EDGES)
    for (label, weight), (_, row) in zip(X_INTERVALS.items(), by_x.iterrows(), strict=True):
        yield read_row(label, row, expect_effect(study, weight))


@define_output("effect: blocks", "Fit.effect", lambda study: study.axes.assignment == "blocks")
def read_block_effects(study):
    table = study.fit.effect("block")
    for code, label in enumerate(BLOCK_LABELS.tolist()):
        expectation = expect_effect(study, lambda people, code=code: people.block == code)
        yield read_row(label, table.loc[label], expectation)


@define_output("effect: contrasts", "Fit.effect")
def read_effect_contrasts(study):
    table = study.call_fit("effect", study.builder.columns["group"], contrasts=True)
    for first, second in combinations(GROUPS, 2):
        label, weights = f"{second} minus {first}", (GROUPS[first], GROUPS[second])
        formula = estimands.compute_effect_contrast, study.primary_stratum, weights
        yield read_row(label, table.loc[label], study.compute_expectation(*formula))


def _is_ratio_weak(study, weights):
    """Whether a mean is within 5 reference standard errors of an end of its range."""
    if has_dose(study):
        return False
    for weight in weights:
        for side in (0, 1):
            formula = estimands.compute_mean, study.primary_stratum, side
            mean, _, std_error = study.compute_expectation(*formula, weight=weight)
            if min(mean, 1 - mean if study.model.has_binary_outcome else mean) < 5 * std_error:
                return True
    return False


def _read_ratios(study, scale, weights, **options):
    """On the log scale. A weakly identified ratio may be NaN or have any width."""
    table = study.fit.effect(scale=scale, **options)
    for (label, weight), (_, row) in zip(weights.items(), table.iterrows(), strict=True):
        formula = estimands.compute_log_ratio, study.primary_stratum, scale, weight
        expectation = study.compute_expectation(*formula)
        if _is_ratio_weak(study, [weight]):
            if np.isnan(row["estimate"]):
                continue
            expectation = expectation._replace(reference_std_error=np.nan)
        ratios = row[["estimate", "lower", "upper"]].to_numpy(float).clip(1e-300, 1e300)
        yield read_interval(f"log {scale}, {label}", *np.log(ratios), expectation)


def _define_ratio_output(kind, scale, weights, by_x=False):
    refusals = [
        DOSE_REFUSAL,
        Refusal(lambda s: scale == "odds_ratio" and not s.model.has_binary_outcome, "binary"),
        Refusal(lambda study: _is_ratio_weak(study, weights.values()), "ratio", is_required=False),
    ]

    def read_records(study):
        options = {"by": study.builder.columns["x"], "bins": X_EDGES} if by_x else {}
        return _read_ratios(study, scale, weights, **options)

    return define_output(kind, "Fit.effect", refusals=refusals)(read_records)


_ALL_ROWS = {"all": estimands.weight_equally}
read_ratio = _define_ratio_output("effect: ratio", "ratio", _ALL_ROWS)
read_odds_ratio = _define_ratio_output("effect: odds ratio", "odds_ratio", _ALL_ROWS)
read_subgroup_ratios = _define_ratio_output("effect: subgroup ratios", "ratio", X_INTERVALS, True)


@define_output(
    "effect: treated",
    "Fit.effect",
    refusals=[
        Refusal(has_dose, "treated"),
        Refusal(lambda study: study.axes.design == "multi_level", "treated", is_required=False),
    ],
)
def read_treated_effect(study):
    row = study.fit.effect(estimand="treated").iloc[0]
    formula = estimands.compute_treated_effect, study.primary_stratum
    yield read_row("treated", row, study.compute_expectation(*formula))


@define_output(
    "effect: sample",
    "Fit.effect",
    refusals=[
        Refusal(has_dose, "sample"),
        Refusal(lambda study: study.model.arm_count > 2, "sample", is_required=False),
    ],
)
def read_sample_effect(study):
    row = study.fit.effect(estimand="sample").iloc[0]
    source = PopulationSource(study.model, study.sample.people, study.sample.weight)
    truth = estimands.compute_effect(source, study.primary_stratum)[0]
    yield read_row("sample", row, expect_effect(study)._replace(truth=truth))


@define_output("effect: trim", "Fit.effect", runs_slow_outputs)
def read_trimmed_effect(study):
    # Only a given propensity defines the trimmed population exactly. Otherwise the threshold is
    # below every true propensity.
    trim = 0.01
    if study.model.has_known_propensity:
        trim = round(np.quantile(study.population.people.propensity.min(axis=0), 0.3), 3)
    expectation = expect_effect(study, lambda people: people.propensity.min(axis=0) >= trim)
    yield read_row(f"trim={trim}", study.fit.effect(trim=trim).iloc[0], expectation)


@define_output("model: mixed effect", "Fit.effect", runs_slow_outputs, [AUXILIARY_REFUSAL])
def read_mixed_effect(study):
    row = study.fit.effect(estimand="mixed").iloc[0]
    yield read_row("mixed", row, expect_effect(study), is_model_based=True)


def _parse_rule(study, rule):
    """The indicator function of a leaf of a tree of depth 1."""
    x_name, group_name = map(re.escape, study.builder.covariates)
    if match := re.fullmatch(rf"{x_name} (<=|>) (\S+)", rule):
        return lambda people: (people.x > float(match[2])) == (match[1] == ">")
    if match := re.fullmatch(rf"{group_name} is (not )?(\w+)", rule):
        return lambda people: GROUPS[match[2]](people) != bool(match[1])
    raise KeyError(f"The rule {rule!r} has no oracle.")


@define_output("effect_tree", "Fit.effect_tree", lambda study: is_selected(study, 0, 2))
def read_effect_tree(study):
    table = study.fit.effect_tree(1, 0.2, covariates=study.builder.covariates)
    for rule, row in table.iterrows():
        weight = _parse_rule(study, rule) if len(table) > 1 else estimands.weight_equally
        expectation = expect_effect(study, weight)
        # The reference estimator uses every row, and a leaf's estimate uses half of them.
        std_error = np.sqrt(2) * expectation.reference_std_error
        yield read_row(rule, row, expectation._replace(reference_std_error=std_error))


def _read_draws(label, draws, expectation):
    numbers = draws.mean(), draws.std(), np.quantile(draws, [0.025, 0.975])
    return build_record(label, *numbers, expectation, is_model_based=True)


@define_output("model: predict", "Fit.predict", refusals=[AUXILIARY_REFUSAL])
def read_prediction_averages(study):
    predictions = study.fit.predict(study.new_rows)
    if has_dose(study):
        share = predictions["first_stage"]
    else:
        names = predictions["stratum"].values.tolist()
        name = study.builder.get_stratum_name(study.primary_key)
        if study.axes.design == "several_treatments":
            treatment = name.split()[0]
            members = [stratum for stratum in names if treatment in stratum.split()]
        else:
            members = [stratum for stratum in names if stratum.startswith(name + " from")] or [name]
        share = predictions["stratum_probability"].sel(stratum=members).sum("stratum")
    effect = (share * predictions["effect"]).sum("row") / share.sum("row")
    yield _read_draws("average effect", effect.values, expect_effect(study))
    expectation = study.compute_expectation(estimands.compute_share, study.primary_stratum)
    yield _read_draws("average share", share.mean("row").values, expectation)


def _list_single_strata(study):
    """The keys of the identified strata that are not unions of others."""
    if study.axes.design == "several_treatments":
        return []
    is_multi_level = study.axes.design == "multi_level"
    return [key for key in study.model.strata if not (is_multi_level and key == "complier")]


@define_output(
    "model: membership",
    "Fit.membership",
    refusals=[
        DOSE_REFUSAL,
        Refusal(lambda s: has_auxiliary(s) and s.model.has_binary_outcome, "auxiliary"),
    ],
)
def read_membership_averages(study):
    membership = study.fit.membership()
    weights = study.data["weight"].loc[membership.index] if study.axes.weights else None
    for key in _list_single_strata(study):
        average = np.average(membership[study.builder.get_stratum_name(key)], weights=weights)
        expectation = study.compute_expectation(estimands.compute_share, study.model.strata[key])
        yield build_record(key, average, np.nan, None, expectation, is_model_based=True)


@define_output(
    "model: prior_sensitivity",
    "Fit.prior_sensitivity",
    # It refits the model, which is slow with an effect for each pair.
    lambda study: is_selected(study, 1, 8) and study.axes.assignment != "pairs",
    [AUXILIARY_REFUSAL],
)
def read_prior_sensitivity(study):
    row = study.fit.prior_sensitivity([2], **study.fit_options).iloc[0]
    yield read_row("scale 2", row, expect_effect(study), is_model_based=True)


@define_output("profile", "Fit.profile")
def read_profile(study):
    table = study.call_fit("profile", intervals=True)
    x_name, group_name = study.builder.covariates
    covariates = {
        "x": (x_name, lambda people: people.x),
        "north": (f"{group_name}[north]", GROUPS["north"]),
    }
    strata = {key: study.model.strata[key] for key in _list_single_strata(study)}
    for key, stratum in (strata | {"all": ALL_STRATA}).items():
        for label, (name, covariate) in covariates.items():
            formula = estimands.compute_covariate_mean, stratum, covariate
            row = table.loc[name, study.builder.get_stratum_name(key)]
            yield read_row(f"{label} in {key}", row, study.compute_expectation(*formula))


@define_output("transport", "Fit.transport", refusals=[LATENT_REFUSAL])
def read_transport(study):
    weights = "target_weight" if study.axes.weights else None
    for among in ("everyone", "compliers") if runs_slow_outputs(study) else ("everyone",):
        result = study.fit.transport(study.target, weights=weights, among=among)
        weight = estimands.build_transport_weight(study.population, study.primary_stratum, among)
        yield read_estimate(among, result, expect_effect(study, weight))
