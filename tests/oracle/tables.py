"""A simulated sample as a user's DataFrame, with the arguments that describe it."""

import numpy as np
import pandas as pd

from .simulator import HORIZON

GROUP_LABELS = np.array(["east", "north", "south"])
BLOCK_LABELS = np.array(["b1", "b2", "b3", "b4"])
ORDINAL_LABELS = ["none", "mild", "moderate", "severe"]
_SHORT_NAMES = {"arm": "z", "uptake": "w", "outcome": "y", "x": "x", "group": "g"}
_LONG_NAMES = {
    "arm": "study arm",
    "uptake": "Status (week 4)",
    "outcome": "final result",
    "x": "baseline score",
    "group": "home region",
}


class TableBuilder:
    """Labels the columns and the arms as the `labels` axis of `model` says."""

    def __init__(self, model):
        self.model, self.axes = model, model.axes
        self.columns = _SHORT_NAMES if self.axes.labels == "integers" else _LONG_NAMES
        self.covariates = [self.columns["x"], self.columns["group"]]
        self.arm_labels, self.uptake_labels = self._select_labels()

    def _select_labels(self):
        design, labels = self.axes.design, self.axes.labels
        if design == "several_treatments":
            # The control arm sorts first, last, or between the others.
            names = {
                "integers": ["arm0", "arm1", "arm2"],
                "words": ["usual", "drug", "counselling"],
                "categoricals": ["none", "diet", "therapy"],
            }[labels]
            return names, names
        arms = {
            "integers": [0, 1, 2],
            "words": ["waitlist", "letter", "visit"],
            "categoricals": ["none", "small", "large"]
            if design == "multi_level"
            else ["no", "yes"],
        }[labels][: self.model.arm_count]
        if design == "dose" or labels == "integers":
            return arms, [0, 1, 2, 3, 4]
        return arms, ["stopped", "completed"] if labels == "words" else [False, True]

    def get_stratum_name(self, key):
        """The package's name for a key of `StructuralModel.strata`."""
        prefix, _, suffix = key.partition("_")
        labels = self.arm_labels
        if prefix == "step":
            return f"complier from {labels[int(suffix) - 1]} to {labels[int(suffix)]}"
        return f"{labels[int(suffix)]} against {labels[0]}" if prefix == "treatment" else key

    def build_covariates(self, people):
        frame = pd.DataFrame(
            {self.columns["x"]: people.x, self.columns["group"]: GROUP_LABELS[people.group]}
        )
        if self.axes.assignment == "blocks":
            frame["block"] = BLOCK_LABELS[people.block]
        if self.model.has_known_propensity:
            frame["propensity"] = people.propensity[1]
        return frame

    def build_table(self, sample):
        axes, people, columns = self.axes, sample.people, self.columns
        frame = self.build_covariates(people)
        uptake = sample.select_observed(people.uptake)
        frame[columns["arm"]] = np.array(self.arm_labels)[sample.arm]
        if axes.labels == "categoricals":
            frame[columns["arm"]] = pd.Categorical.from_codes(
                sample.arm, self.arm_labels, ordered=axes.design == "multi_level"
            )
        frame[columns["uptake"]] = np.array(self.uptake_labels)[uptake]
        if self.model.has_noncompliers:
            frame["received"] = sample.select_observed(people.treatment)

        outcome = sample.select_observed(people.unrestricted_outcome)
        has_outcome = sample.is_recorded & ((uptake == 1) | (not self.model.is_truncated))
        if axes.outcome == "censored_time":
            frame["event"] = has_outcome & (outcome <= sample.censoring_time)
            outcome = np.minimum(outcome, sample.censoring_time)
        frame[columns["outcome"]] = np.where(has_outcome, outcome, np.nan)
        if axes.outcome == "ordinal":
            codes = np.where(has_outcome, outcome, -1).astype(int)
            frame[columns["outcome"]] = pd.Categorical.from_codes(
                codes, ORDINAL_LABELS, ordered=True
            )

        if axes.assignment in ("clusters", "pairs", "sites"):
            is_numbered = axes.labels == "integers"
            frame["unit"] = sample.unit if is_numbered else [f"u{unit}" for unit in sample.unit]
        if sample.auxiliary is not None:
            frame["visit"] = sample.auxiliary
        if axes.weights:
            frame["weight"] = sample.weight
        if axes.counts:
            groups = frame.groupby(list(frame), dropna=False, observed=True, sort=False)
            frame = groups.size().reset_index(name="count")
        if axes.row_order == "sorted":
            return frame.sort_values([columns["arm"], columns["outcome"]], kind="stable")
        return frame.sample(frac=1, random_state=0).reset_index(drop=True)

    def build_roles(self):
        arm, uptake = self.columns["arm"], self.columns["uptake"]
        roles = {"outcome": self.columns["outcome"]}
        if self.model.has_noncompliers:
            return roles | {"instrument": arm, "treatment": "received", "intermediate": uptake}
        if self.model.has_intermediate:
            return roles | {"treatment": arm, "intermediate": uptake}
        return roles | {"treatment": uptake, "instrument": arm}

    def build_design_options(self, *, with_uptake=True):
        """The keyword arguments that `ps.Model` and the comparators share."""
        options = {
            "blocks": {"blocks": "block"},
            "clusters": {"cluster": "unit"},
            "pairs": {"blocks": "unit"},
            "sites": {"blocks": "unit", "cluster": "unit"},
        }.get(self.axes.assignment, {})
        if self.model.has_known_propensity:
            options["assignment_probability"] = "propensity"
        if self.axes.weights:
            options["weights"] = "weight"
        if self.axes.counts:
            options["counts"] = "count"
        levels = {}
        if self.axes.labels == "words":
            if self.model.arm_count == 2:
                levels[self.columns["arm"]] = self.arm_labels[1]
            if with_uptake and len(self.uptake_labels) == 2:
                levels[self.columns["uptake"]] = self.uptake_labels[1]
        return options | ({"levels": levels} if levels else {})

    def build_censoring_options(self):
        is_time = self.axes.outcome == "censored_time"
        return {"event": "event", "horizon": HORIZON} if is_time else {}
