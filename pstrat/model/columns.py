"""The features and grouping factors that one component's terms may use."""

from dataclasses import dataclass
from typing import NamedTuple


class GroupingFactorRef(NamedTuple):
    """A reference to a grouping factor, by its index in `ModelInputs.grouping_factors`."""

    name: str
    factor_index: int
    n_levels: int
    is_cluster: bool = False


@dataclass(frozen=True)
class ComponentFeatures:
    """The features and grouping factors of one component.

    Attributes
    ----------
    indices : tuple of int
        Each feature's index among the model's features.
    names, sources : tuple of str
        Each feature's name, and the column or formula term that it is derived from.
    units : tuple of float
        One unit of each feature, in the units of its source.
    confounder_indices : tuple of int
        The indices, in `names`, of the propensity scores and arm shares. The baseline has a
        linear coefficient for each.
    n_nonbinary : int
        The number of covariates with more than two values.
    groupings : tuple of GroupingFactorRef
        The high-cardinality categories, blocks and clusters.
    sites : tuple of GroupingFactorRef
        The factors named in a GLM's `random_intercepts` or `random_slopes`.
    """

    indices: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    units: tuple[float, ...] = ()
    confounder_indices: tuple[int, ...] = ()
    n_nonbinary: int = 0
    groupings: tuple[GroupingFactorRef, ...] = ()
    sites: tuple[GroupingFactorRef, ...] = ()
