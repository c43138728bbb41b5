"""`ParameterLayout`: a model's strata, response families and terms, with their indices."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np

from pstrat.designs.strata import Strata
from pstrat.model.families.base import Family
from pstrat.model.terms import Coefficient, LevelEffects, Term


@dataclass(frozen=True, eq=False)
class ParameterLayout:
    """The structure of the likelihood and of its parameter vectors.

    Attributes
    ----------
    responses : dict of str to Family
        The family of each response submodel: the outcome, and any missingness indicator or dose.
    is_dose_centred : bool
        Whether a dose's effect multiplies the dose minus the first arm's mean dose. This
        decorrelates the baseline from the effect, so that the trees mix faster.
    """

    strata: Strata
    responses: dict[str, Family]
    terms: tuple[Term, ...]
    is_dose_centred: bool = False

    @property
    def family(self) -> Family:
        """The outcome's family."""
        return self.responses["outcome"]

    @cached_property
    def coefficients(self) -> tuple[Coefficient, ...]:
        """The coefficients of all terms, concatenated."""
        return tuple(c for term in self.terms for c in term.coefficients)

    @cached_property
    def coefficient_slices(self) -> list[slice]:
        """Each term's slice of `coefficients`."""
        return _build_slices([len(term.coefficients) for term in self.terms])

    @cached_property
    def level_effects(self) -> tuple[tuple[int, LevelEffects], ...]:
        """Every set of level effects, with its term's index."""
        return tuple(
            (t, effects) for t, term in enumerate(self.terms) for effects in term.level_effects
        )

    @cached_property
    def level_slices(self) -> list[slice]:
        """Each set's slice of the concatenated level effects."""
        return _build_slices([effects.n_levels for _, effects in self.level_effects])

    @cached_property
    def forest_term_indices(self) -> tuple[int, ...]:
        """The indices of the terms that have a forest."""
        return tuple(t for t, term in enumerate(self.terms) if term.forest is not None)

    @cached_property
    def pymc_bart_term_indices(self) -> tuple[int, ...]:
        """The indices of the terms whose forest pymc-bart samples."""
        return tuple(t for t, term in enumerate(self.terms) if _uses_pymc_bart(term))

    @cached_property
    def nonparametric_term_indices(self) -> tuple[int, ...]:
        """The indices of the terms with a numba forest or BART level effects.

        Neither is a named variable of the PyMC model.
        """
        return tuple(
            t
            for t, term in enumerate(self.terms)
            if term.component == "BART"
            and (term.level_effects or (term.forest and t not in self.pymc_bart_term_indices))
        )

    def get_term_indices(self, submodel: str) -> list[int]:
        """Return the indices of a submodel's terms."""
        return [t for t, term in enumerate(self.terms) if term.submodel == submodel]

    def compute_predictor(self, values: Sequence[Any], submodel: str, label: str) -> Any:
        """Sum the `values` of the terms that add to the predictor `label`; 0 if there are none."""
        summands = [
            values[t] for t in self.get_term_indices(submodel) if label in self.terms[t].predictors
        ]
        return reduce(add, summands) if summands else 0.0


def _uses_pymc_bart(term: Term) -> bool:
    return term.forest is not None and term.forest.engine != "numba"


def _build_slices(sizes: list[int]) -> list[slice]:
    ends = np.cumsum([0, *sizes]).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]
