"""Trials with censored times, and their compliers' true values by brute force."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd
from scipy import optimize

POPULATION_SIZE = 500_000


@dataclass
class Trial:
    """People with a time and a cause without (row 0) and with (row 1) the treatment."""

    rng: np.random.Generator
    n: int
    covariate_count: int = 3
    complier_share: float = 0.75
    always_taker_share: float = 0.0
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.x = self.rng.standard_normal((self.covariate_count, self.n))
        self.z, self.resistance = self.rng.integers(2, size=self.n), self.rng.random(self.n)
        is_always_taker = self.resistance < self.always_taker_share
        self.is_complier = ~is_always_taker & (
            self.resistance < self.always_taker_share + self.complier_share
        )
        self.w = 1 * (is_always_taker | (self.is_complier & (self.z == 1)))
        self.columns = {f"x{j}": column for j, column in enumerate(self.x)}
        self.options = {"covariates": list(self.columns)} | self.options

    def set_times(self, times, censoring_times, causes=1):
        self.times = np.broadcast_to(times, (2, self.n))
        self.causes = np.broadcast_to(causes, (2, self.n))
        self.censoring_times = censoring_times
        return self

    def build_data(self):
        times, causes = (values[self.w, np.arange(self.n)] for values in (self.times, self.causes))
        return pd.DataFrame(self.columns).assign(
            z=self.z,
            w=self.w,
            time=np.minimum(times, self.censoring_times),
            status=causes * (times <= self.censoring_times),
        )

    @property
    def roles(self):
        roles = {"outcome": "time", "treatment": "w", "instrument": "z", "event": "status"}
        return roles | self.options


TREATED = np.array([[0], [1]])


def simulate_unequal_follow_up(rng, n=600):
    """No effect, the default horizon, and one arm followed three times as long as the other."""
    trial = Trial(rng, n, 0)
    return trial.set_times(rng.exponential(12, n), rng.uniform(6, 12, n) * (1 + 2 * trial.z))


def simulate_median_not_reached(rng, n=600):
    return Trial(rng, n, 0).set_times(rng.exponential(size=n) * (10 + 10 * TREATED), 8)


def simulate_nonlinear_censoring(rng, n=800):
    """Those near x0 = 0 live longest, and leave the treated arm early."""
    trial = Trial(rng, n, options={"horizon": 5})
    distance = np.abs(trial.x[0])
    log_times = 2 - 0.9 * distance - trial.resistance + 0.5 * rng.standard_normal(n)
    dropout_times = rng.exponential(np.where((distance < 0.7) & (trial.z == 1), 3, 30))
    return trial.set_times(np.exp(log_times) * 1.5**TREATED, dropout_times.clip(max=8))


def simulate_censoring_by_site(rng, n=800):
    """Three of six blocks have a high hazard of both the event and dropout."""
    trial = Trial(rng, n, 0, options={"horizon": 15, "blocks": "site"})
    trial.columns["site"] = rng.integers(6, size=n)
    is_high_risk = trial.columns["site"] % 2 == 1
    times = rng.exponential(size=n) * np.where(is_high_risk, 4 + 16 * TREATED, 30)
    return trial.set_times(times, np.where(is_high_risk, rng.exponential(8, n), 40))


def simulate_crossing_hazards(rng, n=600):
    """The treatment harms early and helps late. Noncompliance is two-sided."""
    trial = Trial(rng, n, complier_share=0.65, always_taker_share=0.15, options={"horizon": 6})
    times = rng.exponential(size=n) ** (0.5 + TREATED) * (4 + 2 * TREATED)
    times *= np.exp(0.4 * trial.x[0] - 0.5 * trial.resistance)
    return trial.set_times(times, rng.exponential(14 * np.exp(0.4 * trial.x[0])).clip(max=10))


def simulate_cure_fraction(rng, n=600):
    trial = Trial(rng, n, options={"horizon": 6})
    is_cured = rng.logistic(size=n) < trial.x[0] - 0.6 + 0.8 * TREATED - trial.resistance
    times = np.where(is_cured, np.inf, 2 * rng.weibull(1.3, n) * np.exp(0.3 * trial.x[1]))
    return trial.set_times(times, rng.uniform(1, 12, n) * np.where(trial.x[0] > 0, 0.7, 1))


def simulate_heavy_ties(rng, n=600):
    """Events and dropouts are recorded at six visits, the first at time 0."""
    trial = Trial(rng, n, options={"horizon": 5})
    rates = np.exp(0.6 * trial.x[0] - 0.5 * TREATED + trial.resistance) / 6
    dropout_times = np.floor(rng.exponential(8 * np.exp(-0.6 * trial.x[0])))
    return trial.set_times(np.floor(rng.exponential(size=n) / rates), dropout_times.clip(max=5))


def simulate_heavy_censoring(rng, n=800):
    """70% of the times are censored. The horizon is the default."""
    trial = Trial(rng, n)
    times = 11 * rng.weibull(1.2, n) * np.exp(0.5 * trial.x[0] + 0.4 * TREATED - trial.resistance)
    return trial.set_times(times, rng.exponential(3.6 * np.exp(0.3 * trial.x[0])))


def _draw_competing_times(rng, first_rates, second_rates):
    first, second = (
        rng.exponential(size=np.shape(rates)[-1]) / rates for rates in (first_rates, second_rates)
    )
    return np.minimum(first, second), 1 + (second < first)


def simulate_competing_risks(rng, n=600, covariate_count=3):
    """The treatment lowers one hazard and raises the other. Dropout has an interaction."""
    trial = Trial(rng, n, covariate_count, options={"horizon": 6, "cause": 1})
    x = trial.x
    is_frail = (x[0] > 0) & (x[1] > 0)
    times, causes = _draw_competing_times(
        rng,
        0.08 * np.exp(is_frail + 0.3 * x[2] - 0.6 * TREATED + 0.5 * trial.resistance),
        0.05 * np.exp(0.5 * x[0] + 0.3 * TREATED),
    )
    return trial.set_times(times, rng.exponential(np.where(is_frail, 5, 20)).clip(max=10), causes)


def simulate_many_sites(rng, n=800):
    """Two causes, and blocks of 20 whose frailty raises the hazards of one and of dropout."""
    trial = Trial(rng, n, 1, options={"horizon": 6, "cause": 1, "blocks": "site"})
    trial.columns["site"] = np.arange(n) // 20
    frailties = rng.gamma(2, 0.5, n // 20)[trial.columns["site"]]
    times, causes = _draw_competing_times(
        rng, 0.15 * frailties * np.exp(-0.5 * TREATED), 0.06 * np.exp(0.5 * trial.x[0])
    )
    return trial.set_times(times, rng.exponential(12 / frailties).clip(max=10), causes)


def simulate_prognostic_covariates(rng, n=600):
    """Full compliance and independent censoring, so that Kaplan-Meier is unbiased."""
    trial = Trial(rng, n, 6, complier_share=1, options={"horizon": 6})
    x = trial.x
    log_hazards = 0.7 * x[0] + 0.5 * x[1] + 0.8 * np.abs(x[2]) - 0.64 - 0.4 * TREATED
    times = 5 * (rng.exponential(size=n) / np.exp(log_hazards)) ** (1 / 1.3)
    return trial.set_times(times, rng.uniform(2, 14, n))


DEVELOPMENT_DESIGNS = [
    simulate_unequal_follow_up,
    simulate_median_not_reached,
    simulate_nonlinear_censoring,
    simulate_censoring_by_site,
    simulate_crossing_hazards,
]
HELD_OUT_DESIGNS = [
    simulate_cure_fraction,
    simulate_heavy_ties,
    simulate_heavy_censoring,
    simulate_competing_risks,
    simulate_many_sites,
]


class Truth:
    """The compliers' values in a design's population. Pairs are (control, treated)."""

    def __init__(self, design):
        trial = design(np.random.default_rng(0), POPULATION_SIZE)
        times, causes = trial.times[:, trial.is_complier], trial.causes[:, trial.is_complier]
        self._count, self._cause = times.shape[1], trial.options.get("cause")
        self._sorted_times = {
            cause: np.sort(np.where(causes == (cause or causes), times, np.inf))
            for cause in (None, 1, 2)
        }
        observed = trial.build_data().sort_values(["time", "status"], ascending=[True, False])
        self._observed_times = observed["time"].to_numpy()
        hazards = (observed["status"].to_numpy() == 0) / np.arange(len(observed), 0, -1)
        self._uncensored_probabilities = np.cumprod(np.append(1, 1 - hazards))

    def compute_risks(self, times, cause=None):
        counts = [np.searchsorted(t, times, side="right") for t in self._sorted_times[cause]]
        return np.array(counts) / self._count

    def compute_mean_effect(self, horizon):
        control, treated = self._sorted_times[self._cause].clip(max=horizon).mean(axis=1)
        return control - treated if self._cause else treated - control

    def compute_hazard_ratio(self, end, is_censored):
        """Solve Cox's score equation on 200 bins, whose events are spread evenly."""
        edges = np.union1d(np.linspace(0, end, 200), np.arange(np.floor(end) + 1))
        exits, events = (
            np.diff(self.compute_risks(edges, cause), prepend=0)[..., None]
            for cause in (None, self._cause)
        )
        at_risk = 1 - exits.cumsum(axis=1) + exits * np.linspace(0.05, 0.95, 10)
        if is_censored:
            indices = np.searchsorted(self._observed_times, edges)
            events = events * self._uncensored_probabilities[indices, None]

        def compute_score(ratio):
            return np.sum(events[1] - events.sum(axis=0) / (1 + at_risk[0] / at_risk[1] / ratio))

        return optimize.brentq(compute_score, 0.01, 100)


get_truth = cache(Truth)
