"""Readers of the outputs for a trial's paper."""

import pstrat as ps

from . import estimands
from .conditions import is_selected, runs_slow_outputs
from .effect_outputs import GROUPS, expect_effect
from .records import read_estimate, read_row
from .registry import define_output


def _has_full_compliance_fit(study):
    has_itt = study.model.arm_count == 2 and not study.model.is_truncated
    # Missingness may depend on the uptake, which this model does not see.
    return has_itt and study.axes.missingness == "none" and is_selected(study, 0, 3)


@define_output("full compliance", "Fit.late", _has_full_compliance_fit)
def read_full_compliance_effect(study):
    """With the arm as both treatment and instrument, the effect is the intention to treat."""
    builder = study.builder
    arm = builder.columns["arm"]
    model = ps.Model(
        study.data,
        outcome=builder.columns["outcome"],
        treatment=arm,
        instrument=arm,
        covariates=builder.covariates,
        **builder.build_design_options(with_uptake=False),
        **builder.build_censoring_options(),
    )
    expectation = study.compute_expectation(estimands.compute_itt)
    yield read_estimate("treatment effect", model.fit(**study.fit_options).late, expectation)


@define_output("subgroups", "Fit.compare_subgroups", runs_slow_outputs)
def read_subgroups(study):
    factor = study.builder.columns["group"]
    table = study.fit.compare_subgroups([factor])
    rows = table.droplevel("factor")
    yield read_row("overall", rows.loc["all"], expect_effect(study))
    for label, weight in GROUPS.items():
        yield read_row(label, rows.loc[label], expect_effect(study, weight))
