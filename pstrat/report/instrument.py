"""Tables about the assignment: an instrument's strength and inequalities, and overlap."""

from functools import partial

import numpy as np
import pandas as pd

from pstrat.comparators.late import WEAK_INSTRUMENT_F
from pstrat.data.study import Study
from pstrat.diagnostics.instrument import InstrumentStrength
from pstrat.results import plots
from pstrat.results.draws import describe_draws, describe_normal
from pstrat.results.table import Table


def format_instrument_strength(
    strength: InstrumentStrength, first_stage_label: str, ci_prob: float
) -> Table:
    stages, dml = strength.linear_stages.values(), strength.dml
    labels = [
        "first stage (linear)" + (f", {name}" if name else "") for name in strength.linear_stages
    ]
    f_statistics = [stage.f_statistic for stage in stages]
    frames = [
        describe_draws(strength.posterior_draws, [f"{first_stage_label} (posterior)"], ci_prob),
        describe_normal(
            [s.estimate for s in stages], [s.std_error for s in stages], labels, ci_prob
        ),
    ]
    robust_set = f"none. {dml}" if isinstance(dml, str) else repr(dml.anderson_rubin(ci_prob))
    return Table(
        pd.concat(frames).assign(f_statistic=[np.nan, *f_statistics]),
        title="Strength of the instrument",
        draw=partial(plots.plot_intervals, label="effect of the instrument on uptake"),
        alerts=[f"The instrument is weak: F is below {WEAK_INSTRUMENT_F}."]
        * (min(f_statistics) < WEAK_INSTRUMENT_F),
        notes=[f"DML's Anderson-Rubin set for the effect, valid at any strength: {robust_set}"],
    )


def format_inequalities(frame: pd.DataFrame) -> Table:
    verdicts = set(frame["verdict"])
    alert = "An inequality fails significantly: randomness, exclusion or monotonicity is wrong."
    note = "Strained: negative, but within chance after a Bonferroni correction."
    return Table(
        frame,
        title="Inequalities that a valid instrument implies",
        draw=partial(
            plots.plot_intervals, label="implied share of compliers (must not be negative)"
        ),
        alerts=[alert] * ("violated" in verdicts),
        notes=[note] * ("strained" in verdicts),
    )


def format_overlap(study: Study, propensities: np.ndarray) -> Table:
    """Count each arm's rows by the propensity of the second arm, or of the least likely one."""
    role, arm_labels = study.arm_role, study.get_labels(study.arm_role)
    propensity, subject = propensities.min(axis=0), "of the least likely arm"
    extreme_share = np.mean(propensity < 0.05)
    if study.n_arms == 2:
        propensity, subject = propensities[1], f"that the {role} is {arm_labels[1]}"
    edges = np.linspace(0, 1, 21)
    frame = pd.DataFrame(
        {
            f"{role} {label}": np.histogram(propensity[study.arm == arm], edges)[0]
            for arm, label in enumerate(arm_labels)
        },
        pd.IntervalIndex.from_breaks(edges.round(2), closed="left", name="propensity"),
    )
    note = f"Propensities run from {propensity.min():.3f} to {propensity.max():.3f}."
    if 0 < extreme_share < 0.9:
        note += (
            f" In {extreme_share:.1%} of rows an arm's is below 0.05. Fit.effect(trim=0.05) leaves "
            "those out, which changes the estimand."
        )
    xlabel = f"probability {subject}, given the covariates"
    return Table(
        frame[frame.sum(axis=1) > 0],
        title=f"Overlap of the {role}'s propensity",
        draw=partial(plots.plot_histograms, xlabel=xlabel, ylabel="rows"),
        notes=[note],
    )
