"""`ModelInputs`: the encoded covariates and grouping factors, by covariate pattern."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pstrat.data.categories import match_fitted_levels
from pstrat.data.columns import get_labels
from pstrat.data.encoder import DesignMatrixEncoder
from pstrat.data.frames import convert_to_frame, get_column_names
from pstrat.data.groupings import GroupingFactor, is_high_cardinality
from pstrat.data.roles import get_role_columns
from pstrat.data.study import Study, build_grouping, build_joint_labels
from pstrat.data.terms import normalize_names
from pstrat.model.components import BART, GLM, Component
from pstrat.model.features import find_unique_rows

#: The mean number of rows per cluster at which the model includes cluster effects.
_MIN_ROWS_PER_CLUSTER = 4


def format_site_formula(column: str) -> str:
    """Return a formula that treats `column` as categorical."""
    return f"C(Q({column!r}))"


def list_extra_covariates(components: tuple[Component, ...]) -> list[Any]:
    """Return the column lists and formulas that the components add to the model's covariates."""
    covariates = [c.covariates for c in components if c.covariates is not None]
    return covariates + [format_site_formula(site) for site in _list_site_columns(components)]


def _list_site_columns(components: tuple[Component, ...]) -> list[str]:
    terms = (term for c in components if isinstance(c, GLM) for term in c.random_terms)
    return list(dict.fromkeys(site for site, _ in terms))


class EncodedRows(NamedTuple):
    """`raw`, of shape (n_columns, n_rows), and factor `codes`, of shape (n_factors, n_rows)."""

    raw: np.ndarray
    codes: np.ndarray

    def select_rows(self, rows: np.ndarray) -> EncodedRows:
        return EncodedRows(self.raw[:, rows], self.codes[:, rows])


class InputSelection(NamedTuple):
    """The indices of the raw columns and grouping factors that one component uses."""

    column_indices: tuple[int, ...]
    arm_share_indices: tuple[int, ...]
    factor_indices: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class EncodedGroupingFactor:
    """A grouping factor, with the numeric columns that are derived from it.

    Attributes
    ----------
    role : {"category", "blocks", "cluster", "site"}
    sources : tuple of str
        The table's columns that define it.
    level_values : ndarray of shape (n_levels + 1, n_derived_columns)
        The derived columns at each level. The last row is for a level that was not fitted.
    names : tuple of str
        The names of the derived columns.
    has_mixed_arms : bool
        Whether it is a site factor, and most rows are in sites where the arm varies.
    """

    grouping: GroupingFactor
    role: str
    sources: tuple[str, ...]
    level_values: np.ndarray
    names: tuple[str, ...] = ()
    has_mixed_arms: bool = False

    @property
    def has_level_effects(self) -> bool:
        """False only for a small number of blocks, which are indicator columns for the trees."""
        return self.role != "blocks" or is_high_cardinality(
            len(self.grouping), len(self.grouping.codes)
        )


class ModelInputs:
    """The encoded covariates of a study. A covariate pattern is a unique row of them.

    The raw columns are the covariates, then the columns derived from grouping factors, and last a
    known assignment probability, if it varies. Unless None, `wide` sets whether categorical
    covariates are grouping factors or indicator columns.

    Attributes
    ----------
    patterns : EncodedRows
        The covariate patterns, in sorted order.
    pattern_indices : ndarray of shape (n_rows,)
        Each row's covariate pattern.
    representative_rows, pattern_counts : ndarray of shape (n_patterns,)
        The index of one row with each pattern, and the number of such rows.
    n_covariates : int
        The number of raw columns that encode the user's covariates.
    grouping_factors : list of EncodedGroupingFactor
    selections : list of InputSelection
        The inputs of each component.
    """

    def __init__(
        self, study: Study, components: tuple[Component, ...], wide: bool | None = None
    ) -> None:
        encoders: dict[str | tuple[str, ...] | None, DesignMatrixEncoder] = {}

        def get_encoder(covariates: Any) -> DesignMatrixEncoder:
            # A saved fit keeps the names but not their container, so the key must ignore it too.
            is_scalar = isinstance(covariates, str | None)
            key = covariates if is_scalar else tuple(normalize_names("covariates", covariates))
            if key is None and wide is None:
                encoders[key] = study.encoder
            elif key not in encoders:
                resolved = study.roles["covariates"] if covariates is None else covariates
                encoders[key] = study.build_encoder(resolved, wide=wide)
            return encoders[key]

        component_encoders = [get_encoder(component.covariates) for component in components]
        # The propensity model uses the model's covariates, even if neither component does.
        get_encoder(None)
        self._encoders = list(encoders.values())
        self.n_covariates = sum(len(encoder.names) for encoder in self._encoders)
        self._factor_encoders: list[DesignMatrixEncoder | None] = []
        self.grouping_factors = self._find_grouping_factors(
            study, components, with_clusters=wide is None
        )
        probabilities = study.assignment_probability
        probability_varies = probabilities is not None and np.ptp(probabilities) > 0
        self.assignment_column: str | None = (
            study.roles["assignment_probability"] if probability_varies else None
        )
        self._assignment_encoder = (
            study.build_encoder([self.assignment_column]) if probability_varies else None
        )
        self.selections = [self._select_inputs(encoder) for encoder in component_encoders]

        matrices = [
            study.covariates if encoder is study.encoder else encoder.transform(study.table)
            for encoder in self._encoders
        ]
        columns = [column for matrix in matrices for column in matrix.T]
        codes = [factor.grouping.codes for factor in self.grouping_factors]
        assignment_columns = (
            [probabilities] if probabilities is not None and probability_varies else []
        )
        self.pattern_indices, self.representative_rows = find_unique_rows(
            [*columns, *assignment_columns, *codes], study.n_obs
        )
        self.pattern_counts = np.bincount(self.pattern_indices)
        columns, codes, assignment_columns = (
            [values[self.representative_rows] for values in part]
            for part in (columns, codes, assignment_columns)
        )
        self.patterns = self._stack_columns(
            columns, codes, assignment_columns, len(self.representative_rows)
        )

    def _find_grouping_factors(
        self, study: Study, components: tuple[Component, ...], with_clusters: bool
    ) -> list[EncodedGroupingFactor]:
        factors_by_name: dict[str, EncodedGroupingFactor] = {}
        encoders_by_name: dict[str, DesignMatrixEncoder] = {}
        if study.blocks is not None:
            sources = tuple(get_role_columns(study.roles, "blocks"))
            factors_by_name[study.blocks.name] = _encode_confounding_factor(
                study, study.blocks, "blocks", sources
            )
        for encoder in self._encoders:
            for grouping in (
                encoder.build_groupings(encoder.read_columns(study.table))
                if encoder.grouping_sources
                else ()
            ):
                if grouping.name not in factors_by_name:
                    sources = encoder.grouping_sources[grouping.name]
                    factors_by_name[grouping.name] = _encode_confounding_factor(
                        study, grouping, "category", sources
                    )
                    encoders_by_name[grouping.name] = encoder
        factors = list(factors_by_name.values())
        self._factor_encoders = [encoders_by_name.get(name) for name in factors_by_name]
        effect_columns = [(site, "site") for site in _list_site_columns(components)]
        name = study.roles["cluster"]
        has_default_bart = any(isinstance(c, BART) and not c.has_custom_priors for c in components)
        # Without cluster effects, trees would attribute cluster-level noise to the covariates.
        if with_clusters and has_default_bart and self.n_covariates and study.cluster is not None:
            has_enough_rows = study.n_obs >= _MIN_ROWS_PER_CLUSTER * (study.cluster.max() + 1)
            if has_enough_rows and all(factor.sources != (name,) for factor in factors):
                effect_columns.append((name, "cluster"))
        for column, role in effect_columns:
            grouping = build_grouping(study.table, [column])
            has_mixed_arms = role == "site" and _has_within_level_variation(study, grouping)
            factors.append(
                EncodedGroupingFactor(
                    grouping,
                    role,
                    (column,),
                    np.empty((len(grouping) + 1, 0)),
                    has_mixed_arms=has_mixed_arms,
                )
            )
            self._factor_encoders.append(None)
        return factors

    def _select_inputs(self, encoder: DesignMatrixEncoder) -> InputSelection:
        start = sum(len(e.names) for e in self._encoders[: self._encoders.index(encoder)])
        columns = list(range(start, start + len(encoder.names)))
        arm_share_indices: list[int] = []
        factor_indices: list[int] = []
        start = self.n_covariates
        for k, factor in enumerate(self.grouping_factors):
            derived = range(start, start := start + len(factor.names))
            if factor.role == "blocks" or (
                factor.role == "category" and factor.grouping.name in encoder.grouping_sources
            ):
                columns += derived
                arm_share_indices += derived if factor.has_level_effects else ()
                if factor.has_level_effects:
                    factor_indices.append(k)
        return InputSelection(tuple(columns), tuple(arm_share_indices), tuple(factor_indices))

    def _stack_columns(
        self, columns: list, codes: list, assignment_columns: list, n_rows: int
    ) -> EncodedRows:
        derived = [
            c
            for factor, factor_codes in zip(self.grouping_factors, codes, strict=True)
            for c in factor.level_values[factor_codes].T
        ]
        raw = np.empty((len(columns) + len(derived) + len(assignment_columns), n_rows))
        for j, column in enumerate([*columns, *derived, *assignment_columns]):
            raw[j] = column
        return EncodedRows(raw, np.array(codes, np.int32).reshape(len(codes), n_rows))

    def encode_rows(self, data: Any) -> EncodedRows:
        """Encode new rows. A block or cluster that was not fitted gets the code -1."""
        frame = convert_to_frame(data)
        columns = [c for encoder in self._encoders for c in encoder.transform(frame).T]
        codes = [self._encode_factor(k, frame) for k in range(len(self.grouping_factors))]
        assignment_columns = (
            list(self._assignment_encoder.transform(frame).T) if self._assignment_encoder else []
        )
        return self._stack_columns(columns, codes, assignment_columns, len(frame))

    def _encode_factor(self, factor_index: int, frame: pd.DataFrame) -> np.ndarray:
        factor, encoder = self.grouping_factors[factor_index], self._factor_encoders[factor_index]
        name, labels = factor.grouping.name, list(factor.grouping.labels)
        if encoder is not None:
            return next(
                g.codes
                for g in encoder.build_groupings(encoder.read_columns(frame))
                if g.name == name
            )
        if factor.role != "site" and not set(factor.sources) <= set(get_column_names(frame)):
            return np.full(len(frame), -1)
        row_labels = build_joint_labels(frame, list(factor.sources))
        if factor.role == "site":
            return match_fitted_levels(name, row_labels, labels).codes
        return np.append(pd.Index(labels).get_indexer(get_labels(row_labels)), -1)[row_labels.codes]

    @property
    def sources(self) -> tuple[str, ...]:
        """The table's columns that are needed to encode a row."""
        names = [name for encoder in self._encoders for name in encoder.sources]
        names += [
            name
            for factor in self.grouping_factors
            if factor.role != "cluster"
            for name in factor.sources
        ]
        return tuple(
            dict.fromkeys(names + ([self.assignment_column] if self.assignment_column else []))
        )

    @property
    def categories(self) -> set[str]:
        """The columns that are treated as categorical, even if they hold numbers."""
        named = {name for encoder in self._encoders for name in encoder.categorical_sources}
        return named | {name for factor in self.grouping_factors for name in factor.sources}

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the raw columns."""
        names = [name for encoder in self._encoders for name in encoder.names]
        names += [name for factor in self.grouping_factors for name in factor.names]
        return tuple(names + ([self.assignment_column] if self.assignment_column else []))

    @property
    def column_sources(self) -> tuple[str, ...]:
        """For each raw column, the column or formula term that it is derived from."""
        names = [name for encoder in self._encoders for name in encoder.term_names]
        names += [factor.grouping.name for factor in self.grouping_factors for _ in factor.names]
        return tuple(names + ([self.assignment_column] if self.assignment_column else []))

    @property
    def confounding_factors(self) -> list[GroupingFactor]:
        """The grouping factors within whose levels the arms must be compared."""
        factors_by_name: dict[str, GroupingFactor] = {}
        for factor in self.grouping_factors:
            if factor.role in ("category", "blocks") or factor.has_mixed_arms:
                factors_by_name.setdefault(factor.grouping.name, factor.grouping)
        return list(factors_by_name.values())

    @property
    def randomised_sites(self) -> GroupingFactor | None:
        """The coarsest site factor whose levels are the units of assignment, or None."""
        site_factors = [
            factor.grouping
            for factor in self.grouping_factors
            if factor.role == "site" and not factor.has_mixed_arms
        ]
        return min(site_factors, key=len, default=None)

    def add_component_covariates(self, study: Study) -> Study:
        """Return the study with every covariate and grouping factor that any component uses."""
        if self.n_covariates > study.covariates.shape[1]:
            study = replace(
                study, covariates=self.patterns.raw[: self.n_covariates, self.pattern_indices].T
            )
        groupings = sorted(self.confounding_factors, key=lambda grouping: grouping is study.blocks)
        is_unchanged = [g.name for g in groupings] == [g.name for g in study.groupings]
        return study if is_unchanged else replace(study, groupings=tuple(groupings))

    def get_untransformed_columns(self, source: str) -> list[int] | None:
        """Return a covariate's raw column indices, or None if a formula or factor uses it."""
        return self._untransformed_columns.get(source)

    @cached_property
    def _untransformed_columns(self) -> dict[str, list[int]]:
        indices_by_source: dict[str, list[int]] = {}
        for j, source in enumerate(self.column_sources):
            indices_by_source.setdefault(source, []).append(j)
        transformed_sources = {name for factor in self.grouping_factors for name in factor.sources}
        transformed_sources |= {
            name for encoder in self._encoders for name in encoder.formula_sources
        }
        return {
            source: columns
            for source, columns in indices_by_source.items()
            if source not in transformed_sources
        }

    def find_imputed_patterns(self, column_index: int) -> np.ndarray:
        """Return a mask of the covariate patterns in which a raw column's value is imputed."""
        names, indicator_name = self.names, f"{self.column_sources[column_index]} is missing"
        if indicator_name not in names or indicator_name == names[column_index]:
            return np.zeros(len(self.pattern_counts), bool)
        return self.patterns.raw[names.index(indicator_name)] == 1


def _has_within_level_variation(study: Study, grouping: GroupingFactor) -> bool:
    """Return whether most rows are in levels that contain both the first arm and another."""
    share = grouping.average_by_level(study.arm == 0, np.ones(study.n_obs))[grouping.codes]
    return bool(np.mean((share > 0) & (share < 1)) > 0.5)


def _encode_confounding_factor(
    study: Study, grouping: GroupingFactor, role: str, sources: tuple[str, ...]
) -> EncodedGroupingFactor:
    """Derive each level's share of each arm or, for a small number of blocks, indicators.

    Shrinkage of many level effects biases the treatment effect, unless the model includes the
    shares (Mundlak's device).
    """
    if is_high_cardinality(len(grouping), study.n_obs) or role != "blocks":
        ones = np.ones(study.n_obs)
        arms = range(1, study.n_arms)
        level_values = np.transpose(
            [grouping.average_by_level(study.arm == arm, ones) for arm in arms]
        )
        names = [f"{grouping.name}: share in arm {arm}" for arm in arms]
    else:
        first_level = int(len(grouping) <= 2)
        level_values = np.eye(len(grouping))[:, first_level:]
        names = [f"{grouping.name}[{label}]" for label in grouping.labels[first_level:]]
    varies = np.ptp(level_values, axis=0) > 0
    level_values = np.vstack([level_values, level_values[grouping.codes].mean(axis=0)])[:, varies]
    return EncodedGroupingFactor(
        grouping, role, sources, level_values, tuple(np.array(names)[varies].tolist())
    )
