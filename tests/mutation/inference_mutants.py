"""Mutants of `pstrat/inference`, each of which some test must detect."""

from .mutant import Mutant
from .runner import ROOT

#: By module: (name, original source, mutated source).
EDITS = {
    "arm_weights": [
        (
            "arm_weights_ignore_sampling_weights",
            "study.weights * self._compute_inverse_propensities(taper)",
            "self._compute_inverse_propensities(taper)",
        ),
        (
            "propensity_of_wrong_arm",
            "self._propensities[study.arm, np",
            "self._propensities[1 - study.arm, np",
        ),
        (
            "calibration_target_not_tapered",
            "target_weights = study.weights * taper",
            "target_weights = study.weights",
        ),
        ("calibration_sign", "(1 + centred @ slopes)", "(1 - centred @ slopes)"),
        ("taper_threshold_rate", "study.n_obs ** (1 / 3)", "study.n_obs ** (1 / 2)"),
        (
            "blocks_not_balanced",
            "for grouping in sorted(groupings, key=len):",
            "for grouping in ():",
        ),
        (
            "units_ignore_clusters",
            "find_sampling_units(self._study.arm, clusters,",
            "find_sampling_units(self._study.arm, None,",
        ),
        (
            "arm_weights_ignore_importance",
            "    weights = weights * population.importance_weights",
            "    pass",
        ),
    ],
    "config": [
        (
            "budget_ignores_minimum",
            "max(self.work / row_count, self.min_count)",
            "self.work / row_count",
        ),
    ],
    "context": [
        ("outcome_origin_sign", "(values - origin) / unit", "(values + origin) / unit"),
        ("cluster_effects_kept", 'factor.role == "cluster"', "False"),
        ("random_streams_shared", "[self.posterior.seed, stream]", "[self.posterior.seed]"),
        (
            "cached_sample_ignores_taper",
            "weight_population(WHOLE_STUDY, taper_factor)",
            "weight_population(WHOLE_STUDY)",
        ),
    ],
    "correction": [
        (
            "remaining_errors_dropped",
            "self.values + errors +",
            "self.values +",
        ),
        ("benchmark_shift_adds_no_variance", "shifts[:, :, None] * shifts[:, None, :]", "0"),
        (
            "overfitting_variance_dropped",
            "[estimates.influence[:, None], overfitting]",
            "[estimates.influence[:, None]]",
        ),
        (
            "remaining_error_sign",
            "remaining = plug_in + correction",
            "remaining = plug_in - correction",
        ),
        (
            "remaining_covariance_counted_once",
            "1 + 2 * np.maximum(covariance, 0)",
            "1 + np.maximum(covariance, 0)",
        ),
        (
            "summary_variance_counted_twice",
            "residual_influence -= slopes @ controls.influence",
            "pass",
        ),
        ("conditional_errors_dropped", "@ slopes.T + errors", "@ slopes.T"),
    ],
    "covariance": [
        (
            "chance_correlation_kept",
            "by_group - basis @ (basis.swapaxes(1, 2) @ by_group)",
            "by_group",
        ),
        ("two_way_components_not_clipped", "compute_matrix_power(components, 1)", "components"),
        ("leverage_exponent", "[self._pair_index]) ** -0.5", "[self._pair_index]) ** -1"),
        ("degrees_of_freedom_not_reduced", "effective_count - 2", "effective_count"),
        ("groups_independent_under_clusters", "if is_joint else None", "if False else None"),
        ("t_scale_inverted", "errors *= np.sqrt(degrees", "errors /= np.sqrt(degrees"),
        ("factor_transposed", "0.5) * scales[..., None, :]", "0.5) * scales[..., :, None]"),
        (
            "joint_draws_drop_added_covariance",
            "joint[range(group_count), :, range(group_count)] = self.covariance",
            "pass",
        ),
    ],
    "engine": [
        (
            "assumptions_not_checked",
            "estimand.required_assumptions - design.assumptions",
            "frozenset()",
        ),
        (
            "design_based_accepts_unidentified",
            "(is_modelled and mode is not Mode.DESIGN_BASED)",
            "is_modelled",
        ),
        (
            "user_prior_ignored",
            "(context.uncorrected_reason or not is_identified)",
            "not is_identified",
        ),
        (
            "groups_not_benchmarked",
            "corrected.benchmark_groups(overall.draws.mean(axis=0)[0])",
            "corrected",
        ),
        (
            "group_posterior_without_sampling_error",
            "return add_sampling_error(context, estimates, population)",
            "return estimates",
        ),
        (
            "refuted_means_truncated",
            "if context.get_cached(summary_estimates.find_refuted_contrasts):",
            "if False:",
        ),
    ],
    "estimates": [
        ("restricted_groups_not_contracted", "if self.overall is None or", "if True or"),
        (
            "ratio_of_wrong_estimator",
            "self.estimator is Estimator.POSTERIOR",
            "self.estimator is Estimator.ONE_STEP",
        ),
        (
            "one_step_draws_clipped",
            "truncate_draws(draws, lower, upper)",
            "draws.clip(lower, upper)",
        ),
    ],
    "leverage": [
        ("row_leverage_exponent", "np.inf) ** -0.5", "np.inf) ** -1"),
        ("binomial_series_coefficient", "(1 - 0.5 / order)", "(1 - 1 / order)"),
        (
            "satterthwaite_cross_term",
            "(diagonal + 2 * product_diagonal)",
            "(diagonal + product_diagonal)",
        ),
    ],
    "model_posterior": [
        (
            "term_coefficient_dropped",
            "value if term.coefficient == 1 else term.coefficient * value",
            "value",
        ),
        (
            "model_mean_of_wrong_arm",
            "(response, term.stratum, term.arm)",
            "(response, term.stratum, 0)",
        ),
        ("design_effect_ignores_weights", " or np.ptp(context.study.weights)", ""),
        (
            "covariate_error_summed_over_draws",
            "influence / np.sqrt(len(posterior.draws))",
            "influence",
        ),
        (
            "design_variance_counted_twice",
            "(design_covariance - likelihood_covariance)",
            "design_covariance",
        ),
    ],
    "nuisances": [
        (
            "nonresponse_probability_used",
            "1.0, predictors.get_predictor(MISSINGNESS",
            "0.0, predictors.get_predictor(MISSINGNESS",
        ),
        ("cell_mean_not_normalised", "products / (respondents + np.finfo(dtype).tiny)", "products"),
        (
            "linear_terms_wrong_divisor",
            "p / (respondents + 1e-300)",
            "p / (probabilities + 1e-300)",
        ),
    ],
    "missingness": [
        (
            "response_weights_not_inverted",
            "is_known / np.maximum(probability",
            "is_known * np.maximum(probability",
        ),
        (
            "imputation_without_residuals",
            "means + self.residual_weights * (values - means)",
            "means + self.residual_weights * values",
        ),
    ],
    "smoother": [
        ("smoother_keeps_own_row", "fitted - self.leverages * values", "fitted - 0 * values"),
    ],
    "local_correction": [
        ("local_correction_sign", "(means + errors) @", "(errors - means) @"),
        (
            "columns_repeat_a_correction",
            "residuals - data.weights *",
            "residuals - 0 * data.weights *",
        ),
        ("correction_ignores_clusters", "if self.unit_codes is not None:", "if False:"),
    ],
    "direction_bias": [
        ("no_allowance_for_direction", "0.75 * abs(max_bias)", "0 * abs(max_bias)"),
    ],
    "prior_update": [
        (
            "prior_counted_twice",
            "log_masses += prior.compute_log_density(midpoints)",
            "log_masses += 2 * prior.compute_log_density(midpoints)",
        ),
    ],
    "cross_fitting": [
        (
            "folds_not_inflated",
            "np.sqrt(1 + min(noise_variance",
            "np.sqrt(1 + 0 * min(noise_variance",
        ),
    ],
    "observation": [
        ("latent_missingness_weighted_twice", "if self.is_missing_by_stratum:", "if False:"),
        (
            "event_time_functions_are_restricted",
            "isinstance(function, EventTimeFunction)",
            "False",
        ),
        (
            "complete_study_drops_sampling_weights",
            "(study.weights * self.inverse_response_weights)",
            "self.inverse_response_weights",
        ),
    ],
    "one_step": [
        (
            "correction_sign",
            "sums.plug_in[0] + sums.correction[0]",
            "sums.plug_in[0] - sums.correction[0]",
        ),
        (
            "stale_function_regression",
            "if function is not last_function:",
            "if last_function is None:",
        ),
        ("dose_augmentation_sign", "(1 - weights) * slope", "(weights - 1) * slope"),
    ],
    "population": [
        ("covariate_variance_dropped", "return covariate_influence + self", "return self"),
        ("residuals_not_centred", "(residuals - arm_means)", "residuals"),
        (
            "population_ignores_sampling_weights",
            "study.weights * (codes >= 0)",
            "1.0 * (codes >= 0)",
        ),
        (
            "group_shares_unweighted",
            "self.study.weights * (self.group_codes >= 0)",
            "1.0 * (self.group_codes >= 0)",
        ),
        ("single_cluster_arm_accepted", "np.equal(counts, 1)", "np.equal(counts, 0)"),
        ("few_clusters_not_conditional", "if codes is None or not has_few.any():", "if True:"),
    ],
    "dispersion": [
        ("dispersion_without_leverage", "/ noise_variances / (1 - leverage)", "/ noise_variances"),
        (
            "tapered_rows_rescaled",
            "context.arm_weighting.compute_taper() *",
            "np.ones(len(fitted)) *",
        ),
        ("spread_not_rescaled", "factors.astype(values.dtype) * (values", "(values"),
    ],
    "pseudo_observations": [
        ("pseudo_outcomes_unweighted", "response_weights[cell_indices] * residuals", "residuals"),
        ("binary_pseudo_outcomes_dropped", "and observation.study.binary_outcome:", "and False:"),
        (
            "pseudo_weight_squared",
            "np.sqrt(CONFIG.pseudo_observation_weight)",
            "CONFIG.pseudo_observation_weight",
        ),
    ],
    "ratios": [
        (
            "ratio_ignores_denominator_error",
            "numerator.draws - estimate * denominator.draws",
            "numerator.draws",
        ),
        (
            "posterior_ratio_error_sign",
            "numerator_errors - model_ratio",
            "numerator_errors + model_ratio",
        ),
        (
            "weak_denominator_drops_model_spread",
            "errors + shortfall * model_errors / model_divisors",
            "errors",
        ),
    ],
    "regression": [
        ("working_regression_in_sample", "self.leverage_odds * residuals", "0"),
        (
            "regression_unweighted",
            "weights[rows] / weights[rows].sum()",
            "np.full(len(rows), 1 / len(rows))",
        ),
        (
            "regression_slope_counted_twice",
            "remainder_solver -= np.outer(remainder_solver @ response[rows], slope_solver)",
            "pass",
        ),
    ],
    "robust_regression": [
        (
            "two_way_intersection_sign",
            "first + second - intersection",
            "first + second + intersection",
        ),
        (
            "leverage_omits_regressors",
            "UnitLeverage(whole, codes)",
            "UnitLeverage(projection, codes)",
        ),
    ],
    "scores": [
        ("principal_score_not_normalised", "share / (holder_share + 1e-30)", "share"),
        ("respondent_mean_not_centred", "response.means - mean)", "response.means)"),
        (
            "residuals_ignore_weight_function",
            "weights * plug_in, weights * residuals",
            "weights * plug_in, residuals",
        ),
    ],
    "skewness": [
        (
            "skewness_loses_weight_signs",
            "unit_weights**2 @ unit_weights /",
            "unit_weights**2 @ abs(unit_weights) /",
        ),
    ],
    "summary_estimates": [
        (
            "shrinkage_sign",
            "estimates.draws + shift * covariances",
            "estimates.draws - shift * covariances",
        ),
        ("shrinkage_to_wrong_model", "-limit, limit) * weight", "-limit, limit)"),
        (
            "upper_limit_not_refuted",
            "(total - lower * share, upper * share - total)",
            "(total - lower * share,)",
        ),
    ],
}


#: The modules whose tests need a fit, and so are outside `tests/inference`.
FIT_TESTS = {
    "prior_update": "tests/analysis/test_effect_prior.py",
    "cross_fitting": (
        "tests/analysis/test_decisions.py::test_errors_are_inflated_only_for_unstable_weights"
    ),
}


def list_test_files(module):
    """List the inference tests, those of `module` first, since a run ends at its first failure."""
    if module in FIT_TESTS:
        return [FIT_TESTS[module]]
    names = sorted(path.name for path in (ROOT / "tests/inference").glob("test_*.py"))
    names.sort(key=lambda name: name != f"test_{module}.py")
    return [f"tests/inference/{name}" for name in names]


INFERENCE_MUTANTS = [
    Mutant(name, f"inference/{module}.py", original, mutated, [list_test_files(module)])
    for module, edits in EDITS.items()
    for name, original, mutated in edits
]
