"""Principal strata, and the cells of arm and uptake that are compatible with each."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

#: Under a binary instrument: each stratum's treatment with the instrument at 0 and at 1.
UPTAKE = {"never_taker": (0, 0), "complier": (0, 1), "always_taker": (1, 1), "defier": (1, 0)}
#: Under a binary treatment: whether each stratum has the intermediate event without it and with.
EVENTS = {"never": (0, 0), "if_treated": (0, 1), "always": (1, 1), "if_control": (1, 0)}
#: With an instrument too, those strata are the compliers. Uptake is then 2 * treatment + event.
COMPLIER_EVENTS = {name: (control, 2 + treated) for name, (control, treated) in EVENTS.items()}
NONCOMPLIER_EVENTS = {
    "never_taker_with_event": (1, 1),
    "never_taker_without_event": (0, 0),
    "always_taker_with_event": (3, 3),
    "always_taker_without_event": (2, 2),
}
#: If the direction of monotonicity varies: the labels of the event's log odds in each arm.
EVENT_PREDICTORS = ("event_control", "event_treated")


@dataclass(frozen=True)
class Stratum:
    """One principal stratum, for the `strata` argument of a `Model`.

    Parameters
    ----------
    name : str
        "never_taker", "complier", "always_taker" or "defier". With an intermediate event:
        "never", "if_treated", "always" or "if_control". With `uptake`: any name.
    exclusion : bool, default True
        Whether the exclusion restriction holds: the stratum's outcome is the same in all arms
        in which its treatment is the same.
    uptake : dict, optional
        The stratum's treatment at each value of the instrument. The first key is the reference
        arm. If the instrument or treatment has several columns, its values are tuples.

    Raises
    ------
    ValueError
        If `uptake` is None and `name` is unknown, or `exclusion` is False for "complier" or
        "defier".
    TypeError
        If `uptake` is not a dict with at least two entries.

    Examples
    --------
    >>> import pstrat as ps
    >>> ps.Stratum("never_taker", exclusion=False)
    Stratum(name='never_taker', exclusion=False, uptake=None)
    >>> stratum = ps.Stratum("mover", uptake={"control": "home", "offer": "centre"})
    >>> stratum.uptake["offer"]
    'centre'
    """

    name: str
    exclusion: bool = True
    uptake: Mapping[Any, Any] | None = None

    def __post_init__(self) -> None:
        if self.uptake is not None:
            if not isinstance(self.uptake, Mapping) or len(self.uptake) < 2:
                raise TypeError(
                    "uptake must be a dict from each value of the instrument to a treatment, as "
                    f"in uptake={{'control': 'home', 'offer': 'centre'}}; got {self.uptake!r}."
                )
            object.__setattr__(self, "uptake", dict(self.uptake))
        elif self.name not in UPTAKE | EVENTS:
            raise ValueError(
                f"There is no stratum {self.name!r}. Choose from {', '.join(UPTAKE)}, or say what "
                "it takes in each arm with ps.Stratum(name, uptake={...})."
            )
        elif self.name in ("complier", "defier") and not self.exclusion:
            raise ValueError(
                f"A {self.name}'s instrument and treatment move together, so their effects cannot "
                "be told apart. Switch exclusion off for never_taker or always_taker only, and "
                "see Fit.sensitivity for a direct effect on everyone."
            )

    def __hash__(self) -> int:
        return hash((self.name, self.exclusion))


class Cell(NamedTuple):
    """The rows that share an arm and an uptake."""

    arm: int
    uptake: int

    @property
    def label(self) -> str:
        """The cell's name in variable names, such as `z1_w0`."""
        return f"z{self.arm}_w{self.uptake}"


@dataclass(frozen=True)
class Strata:
    """Each stratum's uptake in each arm, and the label of its mean outcome there.

    The exclusion restriction repeats a label across a stratum's arms. Principal ignorability
    repeats a label across the strata of a cell.

    Attributes
    ----------
    uptake : nested tuple of int, of shape (n_strata, n_arms)
        The code of the treatment or event.
    mean_labels : nested tuple of str or None, of shape (n_strata, n_arms)
        None where the outcome does not exist, as after death.
    has_varying_direction : bool
        Whether the strata include those of `EVENTS`, and at any covariate values only one of
        "if_treated" and "if_control" occurs.
    """

    names: tuple[str, ...]
    uptake: tuple[tuple[int, ...], ...]
    mean_labels: tuple[tuple[str | None, ...], ...]
    has_varying_direction: bool = False

    @classmethod
    def from_single_stratum(cls, *labels: str) -> Strata:
        """Return one stratum that contains all rows, with one of `labels` for each arm."""
        return cls(("everyone",), ((0,) * len(labels),), (labels,))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def arms(self) -> range:
        """The arm codes."""
        return range(len(self.uptake[0]))

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The distinct labels of the outcome means, in order of first occurrence."""
        return tuple(dict.fromkeys(label for row in self.mean_labels for label in row if label))

    @cached_property
    def cells(self) -> tuple[Cell, ...]:
        """The cells, ordered so that those of one stratum or one uptake are mostly adjacent."""
        cells = {Cell(arm, row[arm]) for row in self.uptake for arm in self.arms}
        return tuple(sorted(cells, key=lambda cell: (cell.uptake, -cell.arm)))

    def get_cell_members(self, cell: Cell) -> tuple[int, ...]:
        """Return the indices of the strata that are compatible with `cell`."""
        return tuple(s for s, row in enumerate(self.uptake) if row[cell.arm] == cell.uptake)

    def get_cell_labels(self, cell: Cell) -> tuple[str, ...]:
        """Return the distinct labels of the outcome means of the strata in `cell`."""
        labels = (self.mean_labels[s][cell.arm] for s in self.get_cell_members(cell))
        return tuple(dict.fromkeys(label for label in labels if label))

    def find_label_holders(self, label: str) -> tuple[tuple[int, int], ...]:
        """Return (stratum, first arm) for each stratum that has the mean `label`."""
        return tuple(
            (s, row.index(label)) for s, row in enumerate(self.mean_labels) if label in row
        )

    @cached_property
    def is_ignorable(self) -> bool:
        """Whether strata that share a cell share its mean, given the covariates."""
        return any(len(self.find_label_holders(label)) > 1 for label in self.labels)

    @cached_property
    def has_joint_uptake(self) -> bool:
        """Whether an uptake codes both a treatment and an event, as in `COMPLIER_EVENTS`."""
        return ("always", COMPLIER_EVENTS["always"]) in zip(self.names, self.uptake, strict=True)

    @cached_property
    def exposures(self) -> tuple[tuple[int, ...], ...]:
        """By stratum and arm, the code of what has the effect: the treatment taken, or the arm."""
        if self.has_joint_uptake:
            return tuple(tuple(code // 2 for code in row) for row in self.uptake)
        if self.is_ignorable or any(None in row for row in self.mean_labels):
            return (tuple(self.arms),) * len(self)
        return self.uptake

    @cached_property
    def events(self) -> tuple[tuple[int, ...], ...]:
        """By stratum and arm, the intermediate event, or a binary uptake."""
        return tuple(tuple(code % 2 for code in row) for row in self.uptake)

    def get_mean_holders(self, stratum: int, arm: int) -> tuple[int, ...]:
        """Return the strata that share both the stratum's cell and its mean in `arm`."""
        label = self.mean_labels[stratum][arm]
        members = self.get_cell_members(Cell(arm, self.uptake[stratum][arm]))
        return tuple(s for s in members if self.mean_labels[s][arm] == label)

    def get_index(self, name: str) -> int:
        """Return the index of the stratum `name`, or raise ValueError if there is none."""
        if name not in self.names:
            raise ValueError(f"stratum must be one of {list(self.names)}; got {name!r}.")
        return self.names.index(name)
