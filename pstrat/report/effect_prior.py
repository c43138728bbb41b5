"""What each output says about `effect_prior`, and the table of an effect under several priors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd

from pstrat.model.effect_prior import SCEPTICAL_SCALE
from pstrat.model.priors import Prior
from pstrat.model.specification import ModelSpecification
from pstrat.results import plots
from pstrat.results.bounds import Bounds
from pstrat.results.draws import describe_draws
from pstrat.results.table import Table


def describe_effect_prior(specification: ModelSpecification) -> tuple[str, ...]:
    """Return a note that states the prior, or no note if there is none."""
    if (prior := specification.effect_prior) is None:
        return ()
    design = specification.design
    label = design.get_effect_label(design.primary_contrast)
    note = f"The {label} has the prior effect_prior={prior}."
    if not (specification.uncorrected_reason or design.is_identified(design.primary_contrast)):
        note += " The design does not identify it, so the one-step estimates do not use that prior."
    return (note,)


def note_unused_prior[T](result: T, subject: str, prior: Prior | None) -> T:
    """State that `result` does not use `prior`: in its notes, or else in `attrs["note"]`."""
    note, output = f"effect_prior is not used by {subject}.", cast(Any, result)
    if prior is None:
        return result
    if isinstance(output, Bounds):
        return cast(T, replace(output, notes=(*output.notes, note)))
    if isinstance(output, Table):
        output.notes = (*output.notes, note)
    else:
        output.attrs["note"] = note
    return result


def format_effect_priors(
    draws: Mapping[str, np.ndarray],
    priors: Mapping[str, Prior | None],
    estimand: str,
    ci_prob: float,
) -> Table:
    """Tabulate the effect under the priors "flat", "sceptical" and "supplied"."""
    index = pd.Index(list(draws), name="effect_prior")
    frame = describe_draws(np.column_stack(list(draws.values())), index, ci_prob)
    shifts = (frame["estimate"] - draws["flat"].mean()) / draws["flat"].std()
    return Table(
        frame.assign(shift=shifts),
        title=f"{estimand} under three priors, with {100 * ci_prob:g}% intervals",
        draw=partial(plots.plot_intervals, label=estimand),
        notes=[
            f"The supplied prior is {priors['supplied']}. The sceptical one is "
            f"{priors['sceptical']}, which gives 5% to an effect beyond {2 * SCEPTICAL_SCALE:g} "
            "standard deviations of the outcome.",
            "The shift is from the flat prior's estimate, in its standard errors.",
        ],
    )
