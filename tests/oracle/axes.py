"""The axes along which simulated studies vary, and a seeded pairwise cover of them."""

from itertools import combinations, product
from typing import NamedTuple

import numpy as np

AXIS_VALUES = {
    "design": (
        *("one_sided", "two_sided", "principal_ignorability", "multi_level"),
        *("several_treatments", "dose", "intermediate", "truncation", "complier_event"),
    ),
    "outcome": ("binary", "rare_binary", "numeric", "skewed", "ordinal", "censored_time"),
    "assignment": ("simple", "blocks", "clusters", "pairs", "sites", "confounded"),
    "weights": (False, True),
    "counts": (False, True),
    "missingness": ("none", "at_random", "auxiliary", "latent_ignorable"),
    "components": ("bart", "glm"),
    "labels": ("integers", "words", "categoricals"),
    "row_order": ("random", "sorted"),
}


class Axes(NamedTuple):
    """One value of each axis in `AXIS_VALUES`."""

    design: str = "two_sided"
    outcome: str = "numeric"
    assignment: str = "simple"
    weights: bool = False
    counts: bool = False
    missingness: str = "none"
    components: str = "bart"
    labels: str = "integers"
    row_order: str = "random"

    def __str__(self):
        flags = {True: "{}", False: "no_{}"}
        return "-".join(flags.get(value, value).format(axis) for axis, value in self.list_values())

    def list_values(self):
        return list(zip(self._fields, self, strict=True))


def is_identified(axes):
    """Latent ignorability identifies an effect only with exclusion and ordered strata."""
    ordered_designs = ("one_sided", "two_sided", "multi_level")
    return axes.missingness != "latent_ignorable" or axes.design in ordered_designs


def draw_axes(seed):
    """Draw each axis uniformly, except that half of the studies have no missing outcome.

    The standalone comparators need complete outcomes, so they would otherwise rarely run.
    """
    rng = np.random.default_rng([seed, 100])
    values = {axis: options[rng.integers(len(options))] for axis, options in AXIS_VALUES.items()}
    axes = Axes(**values | {"missingness": "none"})
    if rng.random() < 0.5:
        return axes
    incomplete = axes._replace(missingness="latent_ignorable")
    is_latent = is_identified(incomplete) and rng.random() < 0.5
    if is_latent:
        return incomplete
    return axes._replace(missingness="auxiliary" if rng.random() < 0.5 else "at_random")


def list_valid_axes():
    return list(filter(is_identified, map(Axes._make, product(*AXIS_VALUES.values()))))


def build_pairwise_cover(seed=0):
    """Greedily select studies until each valid pair of values of two axes occurs in one."""
    candidates = list_valid_axes()
    candidates = [candidates[i] for i in np.random.default_rng(seed).permutation(len(candidates))]
    # Ties go to complete outcomes, on which the most outputs can be tested.
    candidates.sort(key=lambda axes: axes.missingness != "none")
    value_codes = np.array(
        [list(map(tuple.index, AXIS_VALUES.values(), axes, strict=True)) for axes in candidates]
    ).T
    radix = value_codes.max() + 1
    pair_codes = np.array(
        [
            (pair_index * radix + first) * radix + second
            for pair_index, (first, second) in enumerate(combinations(value_codes, 2))
        ]
    )
    is_uncovered = np.bincount(pair_codes.ravel()) > 0
    # A pair that few candidates contain limits the size of the cover, so it has priority.
    priority = 1 / np.maximum(np.bincount(pair_codes.ravel()), 1) ** 2
    cover = []
    while is_uncovered.any():
        best_index = (is_uncovered * priority)[pair_codes].sum(axis=0).round(14).argmax()
        is_uncovered[pair_codes[:, best_index]] = False
        cover.append(candidates[best_index])
    return cover
