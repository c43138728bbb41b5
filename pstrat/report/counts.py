"""The numbers of rows and events in each arm."""

import numpy as np
import pandas as pd

from pstrat.data.study import Study
from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Capability


def count_by_arm(design: StudyDesign, study: Study, horizon: float | None) -> pd.DataFrame:
    """Count the rows, uptakes, events and missing outcomes: a column for each arm, and "all"."""
    roles, masks = study.roles, {"Rows": np.ones(study.n_obs, bool)}
    if design.supports(Capability.INSTRUMENT) and not design.supports(Capability.DOSE):
        for code, label in enumerate(study.get_labels("treatment")):
            masks[f"With {roles['treatment']!r} = {label}"] = study.treatment == code
    if study.intermediate is not None:
        masks[f"With {roles['intermediate']!r} = 1"] = study.intermediate == 1
    if study.event is not None and horizon is not None:
        is_observed = ~np.isnan(study.outcome)
        for cause in np.unique(study.event[is_observed & (study.event > 0)]).tolist():
            label = "Events" if roles["cause"] is None else f"Events of cause {cause}"
            masks[label] = is_observed & (study.event == cause)
            masks[f"{label}, up to {horizon:g}"] = masks[label] & (study.outcome <= horizon)
        masks["Censored"] = is_observed & (study.event == 0)
    elif study.binary_outcome:
        masks[f"Events: {roles['outcome']!r} = 1"] = study.outcome == 1
    if study.missing.any():
        masks[f"Lacking {roles['outcome']!r}"] = study.missing
    counts = np.array([np.bincount(study.arm[m], minlength=study.n_arms) for m in masks.values()])
    columns = [f"Arm {label}" for label in study.get_labels(study.arm_role)]
    return pd.DataFrame(counts, list(masks), columns).assign(all=counts.sum(axis=1))
