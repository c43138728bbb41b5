"""One simulated study: its table, its fit and its oracle."""

from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

import pstrat as ps

from .axes import Axes, build_pairwise_cover, draw_axes
from .measures import PopulationSource, SampleSource
from .simulator import StructuralModel
from .tables import TableBuilder

CHAIN_COUNT = 2
#: With this many people for each row, the oracle's own error adds about 1% to a squared z-score.
POPULATION_FACTOR = 40
TARGET_ROW_COUNT = 1000


class Expectation(NamedTuple):
    """An estimand's true value, and the plain reference estimator's result on the sample."""

    truth: float
    reference: float
    reference_std_error: float


@dataclass(frozen=True, eq=False)
class Study:
    """`axes` and `seed` fix the structural model; `sample_index` selects an independent sample."""

    axes: Axes
    seed: int
    row_count: int
    sample_index: int = 0
    draw_count: int = 250
    fit_seed: int = 0
    outcome_scale: float = 1.0
    replicate_count: int = 100
    population_factor: int = POPULATION_FACTOR
    #: Whether a fit's slowest outputs run in only half of the studies.
    is_abridged: bool = False

    @classmethod
    def from_seed(cls, seed):
        """A random study of 500 to 3,000 rows, log-uniformly."""
        row_count = 500 * 6 ** np.random.default_rng([seed, 101]).random()
        return cls(draw_axes(seed), seed, int(row_count), is_abridged=True)

    def _create_rng(self, stream):
        return np.random.default_rng([self.seed, stream, self.sample_index])

    @cached_property
    def model(self):
        return StructuralModel(self.axes, self.seed, self.outcome_scale)

    @cached_property
    def sample(self):
        return self.model.draw_sample(self._create_rng(1), self.row_count)

    @cached_property
    def population(self):
        person_count = self.population_factor * self.row_count
        people = self.model.draw_population(self._create_rng(2), person_count)
        return PopulationSource(self.model, people)

    @cached_property
    def reference(self):
        return SampleSource(self.model, self.sample, self._create_rng(3), self.replicate_count)

    def compute_expectation(self, formula, *arguments, **options):
        """Evaluate a formula of estimands.py on the population and on the sample."""
        truth = formula(self.population, *arguments, **options)[0]
        return summarize_replicates(truth, formula(self.reference, *arguments, **options))

    @cached_property
    def builder(self):
        return TableBuilder(self.model)

    @cached_property
    def data(self):
        return self.builder.build_table(self.sample)

    @cached_property
    def target(self):
        """The covariates of a transport's target population, with survey weights."""
        people, weight = self.model.draw_target(self._create_rng(4), TARGET_ROW_COUNT)
        return self.builder.build_covariates(people).assign(target_weight=weight)

    @cached_property
    def new_rows(self):
        """Covariates drawn from the source population.

        A row of no fitted pair is predicted for a typical pair, which is not the average over
        pairs. So a study of pairs uses its own rows, drawn in proportion to their weights.
        """
        if self.axes.assignment == "pairs":
            weights = self.data.reindex(columns=["weight", "count"], fill_value=1).prod(axis=1)
            rng = self._create_rng(5)
            return self.data.sample(
                TARGET_ROW_COUNT, replace=True, weights=weights, random_state=rng
            )
        people = self.model.draw_population(self._create_rng(5), TARGET_ROW_COUNT)
        return self.builder.build_covariates(people)

    @property
    def comparator_arguments(self):
        builder = self.builder
        arguments = builder.build_roles() | builder.build_design_options()
        return arguments | builder.build_censoring_options() | {"covariates": builder.covariates}

    @property
    def model_arguments(self):
        arguments = self.comparator_arguments
        if self.axes.missingness == "auxiliary":
            arguments |= {"missing": "model", "auxiliary": ["visit"]}
        elif self.axes.missingness != "none":
            arguments |= {"missing": "model", "missingness": self.axes.missingness}
        if self.axes.design == "principal_ignorability":
            arguments["principal_ignorability"] = True
        if self.axes.components == "glm":
            arguments |= {"strata_model": ps.GLM(), "outcome_model": ps.GLM()}
        return arguments

    @property
    def fit_options(self):
        return {
            "draws": self.draw_count,
            "tune": 200,
            "chains": CHAIN_COUNT,
            "cores": 1,
            "progressbar": False,
            "random_seed": 1000 * self.seed + self.fit_seed,
        }

    @cached_property
    def fit(self):
        return ps.Model(self.data, **self.model_arguments).fit(**self.fit_options)

    @cached_property
    def _results(self):
        return {}

    def call_fit(self, method, *arguments, **options):
        """Call a method of the fit, once for each set of arguments."""
        key = repr((method, arguments, options))
        if key not in self._results:
            self._results[key] = getattr(self.fit, method)(*arguments, **options)
        return self._results[key]

    @cached_property
    def results_table(self):
        arguments = self.model_arguments
        outcomes = [arguments.pop("outcome")]
        options = {"random_seed": self.seed, "cores": 1, "progressbar": False}
        return ps.results_table(self.data, outcomes=outcomes, **arguments, **options)

    @cached_property
    def primary_key(self):
        """The key of the stratum whose effect `Fit.late` reports."""
        if self.axes.design != "several_treatments":
            return self.model.effect_strata[0]
        keys = {f"effect of {self.builder.get_stratum_name(k)}": k for k in self.model.strata}
        return keys[self.call_fit("summary").index[0]]

    @property
    def primary_stratum(self):
        return self.model.strata[self.primary_key]

    @cached_property
    def outcome_sd(self):
        return float(self.population.people.outcome.std())

    def describe_axes(self):
        """The axes, and the variants of their values that the seed selected."""
        model = self.model
        censoring = "dependent" if model.has_dependent_censoring else "independent"
        return self.axes._asdict() | {
            "censoring": censoring if self.axes.outcome == "censored_time" else "none",
            "varying_direction": model.has_varying_direction,
            "known_propensity": model.has_known_propensity,
            "size": "under_1200" if self.row_count < 1200 else "from_1200",
        }


def summarize_replicates(truth, replicates):
    """The reference's standard error is NaN if its estimate is undefined in some replicate."""
    is_defined = np.isfinite(replicates).all()
    std_error = replicates[1:].std(ddof=1) if is_defined else np.nan
    return Expectation(float(truth), float(replicates[0]), float(std_error))


def list_cover_studies():
    """The pairwise cover. Rare outcomes get more rows, for enough events in every subgroup.

    One more study has the independent censoring that the unadjusted comparators need.
    """
    studies = [
        Study(axes, seed, 3000 if axes.outcome == "rare_binary" else 1500)
        for seed, axes in enumerate(build_pairwise_cover())
    ]
    candidates = (Study(Axes(outcome="censored_time"), seed, 1500) for seed in count(len(studies)))
    return [*studies, next(s for s in candidates if not s.model.has_dependent_censoring)]
