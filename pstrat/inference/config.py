"""Every threshold and work budget of the inference engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkBudget:
    """How many draws or thresholds to evaluate: `work` over the rows, within two limits."""

    work: float
    min_count: int
    max_count: float = float("inf")

    def compute_count(self, row_count: int) -> int:
        return int(min(max(self.work / row_count, self.min_count), self.max_count))


@dataclass(frozen=True)
class InferenceConfig:
    """The constants of inference. Each comment gives the reason for the value below it."""

    # Work budgets

    #: Posterior means of functions of the covariates. The correction removes their Monte Carlo
    #: error to first order, so a few dozen draws suffice where rows are many.
    mean_budget: WorkBudget = WorkBudget(2e6, 32, 400)
    #: The posterior spread that the correction leaves, which is a small part of the variance.
    correction_budget: WorkBudget = WorkBudget(1e6, 32, 200)
    #: Variances that are averaged over draws. They are also sums over rows, so few draws suffice.
    variance_budget: WorkBudget = WorkBudget(1e5, 2, 24)
    #: Intervals that are quantiles of the model's own draws.
    interval_budget: WorkBudget = WorkBudget(2e7, 400)
    #: Replicated data and membership probabilities, which are read to two decimals.
    replication_budget: WorkBudget = WorkBudget(2e6, 200, 1000)
    #: Draws of an estimate that uses only posterior means: an interval's ends then have a Monte
    #: Carlo error of 0.04 standard errors, however short the chains are.
    design_based_draw_count: int = 4000
    #: More groups are not contrasted pairwise, so their errors are drawn independently.
    max_joint_groups: int = 50

    #: Up to this many weighted means of the rows, a dense product is faster than a sparse one.
    max_dense_averages: int = 4

    #: The thresholds of a distribution function. Quantiles are interpolated between them.
    threshold_budget: WorkBudget = WorkBudget(1e7, 60, 100)
    #: Only one covariate's strata are compared, and a joint covariance grows as the square.
    profile_batch_size: int = 20
    #: Importance only ranks covariates. The row count is a multiple of the kernels' vector length.
    importance_draw_count: int = 50
    importance_row_count: int = 512

    # Arm weights

    #: Weights are tapered where an arm's propensity, relative to its average, is below this
    #: number over the cube root of the rows. The threshold shrinks, so the estimator is consistent.
    taper_scale: float = 4.0
    max_taper_threshold: float = 0.6
    #: The factor on that threshold for moments that the model does not describe, since no
    #: posterior spread then accounts for the tapered rows.
    unmodelled_taper_factor: float = 0.25
    #: The ridge penalty of covariate balancing and of working regressions, in rows per column.
    ridge_rows: float = 2.0
    #: Balancing uses covariates clipped at this many standard deviations, so that no single row
    #: determines the weights.
    max_standard_score: float = 4.0

    # Missing outcomes

    #: The floor on a probability of observing the outcome, which caps a row's weight at 25.
    min_response_probability: float = 0.04
    #: Under latent ignorability, a stratum's response rate relative to its cells' is floored at
    #: this number over the cube root of the rows, so the floor vanishes in large samples.
    rate_floor_scale: float = 6.0
    max_rate_floor: float = 0.7

    # Small samples

    #: Below 3 degrees of freedom the t distribution has no variance to report.
    min_degrees_of_freedom: float = 3.0
    #: Fewer independent units cannot measure the variance between them. It is also the fewest
    #: clusters that a study may have.
    min_group_units: int = 5
    #: With fewer rows per level, as in matched pairs, a level's effect is fitted mostly to each
    #: row's own response. That would bias the correction, so the nuisance functions omit it.
    min_level_effect_rows: int = 8
    #: A unit with leverage 1 has no residual, so the correction is capped below that.
    max_leverage: float = 0.75
    #: Jeffreys's prior: half an observation of each kind in each cell adds to the variance, so
    #: that an interval stays open where a group has had no event.
    pseudo_observation_weight: float = 0.5

    # Ratios and ranges

    #: A denominator is floored at this many standard errors, which keeps a ratio's draws finite.
    min_denominator_z: float = 1.5
    #: A mean outcome this many standard errors outside the outcome's range refutes the
    #: instrument. With two means and two limits, the false alarm rate is below 0.3%.
    refutation_z: float = 3.0
    #: The level of the test that two estimates of one quantity differ.
    disagreement_level: float = 0.05

    # Shrinkage under poor overlap

    #: A bias of 0.4 standard errors lowers the coverage of a 95% interval to 93%.
    max_shrinkage_z: float = 0.4
    #: Shrinkage grows to that maximum as the taper removes this share of the population's weight.
    #: In a randomised trial it removes none, and the estimate is not shrunk.
    full_shrinkage_taper: float = 0.1
    #: Shrinkage fades out over the last standard deviation before the gap to the model reaches
    #: this many, since the model is then wrong.
    max_shrinkage_gap_z: float = 2.75
    #: The gap's standard deviation is a difference of variances, and so needs a floor, which is
    #: this share of the standard error.
    min_gap_error_ratio: float = 0.2

    # Discrete outcomes, doses and trimming bounds

    #: An outcome with at most this many values is a scale of categories, such as a 0 to 10 score.
    max_outcome_categories: int = 12
    #: A dose with more steps than a plot can label is cut at its deciles.
    max_dose_steps: int = 30
    #: Trimming thresholds are quantiles within bins of the fitted mean. A smaller bin would overfit
    #: its quantile, which makes the bounds too narrow.
    trimming_bin_rows: int = 80
    max_trimming_bins: int = 8

    # Transport

    #: A target has a boundary where it lacks rows and would be expected to have this many, which
    #: happens by chance with probability exp(-10).
    min_boundary_rows: float = 10.0
    #: With fewer members of the stratum inside the boundaries, no correction could be estimated.
    min_members_in_range: float = 15.0
    #: Imputing a target's absent covariates: enough completed rows to add a negligible error, from
    #: pools that are large enough to keep the covariates' variance.
    imputed_row_count: int = 4000
    min_donor_pool_rows: int = 30

    def compute_min_relative_rate(self, row_count: int) -> float:
        return min(self.rate_floor_scale / row_count ** (1 / 3), self.max_rate_floor)


CONFIG = InferenceConfig()
