"""Checks that the parts of a loaded fit agree. The compiled kernels do not check their indices."""

import numpy as np

from pstrat.sampling.posterior import Posterior


def check_consistency(posterior: Posterior) -> None:
    """Raise ValueError if the draws, the model and the data of `posterior` disagree."""
    _check_draws(posterior)
    _check_response_codes(posterior)
    _check_covariate_encoding(posterior)


def _check_draws(posterior: Posterior) -> None:
    layout, draws = posterior.layout, posterior.draws
    feature_count, groupings = (
        len(posterior.prepared_model.feature_map.features),
        posterior.inputs.grouping_factors,
    )
    feature_indices = [
        *(coefficient.feature_index for coefficient in layout.coefficients),
        *(effects.feature_index for _, effects in layout.level_effects),
        *(index for term in layout.terms if term.forest for index in term.forest.feature_indices),
    ]
    is_consistent = (
        draws.coefficients.shape[1] == len(layout.coefficients)
        and draws.forests.counts.shape == (len(draws), len(layout.forest_term_indices))
        and all(0 <= index <= feature_count for index in feature_indices)
        and all(
            0 <= effects.factor_index < len(groupings)
            and effects.n_levels == len(groupings[effects.factor_index].grouping)
            for _, effects in layout.level_effects
        )
    )
    if not is_consistent:
        raise ValueError("its draws do not match its model")


def _check_response_codes(posterior: Posterior) -> None:
    study = posterior.study
    uptake = np.zeros_like(study.arm) if study.has_dose else study.uptake
    in_known_cell = np.zeros(study.n_obs, bool)
    for cell in posterior.layout.strata.cells:
        in_known_cell |= (study.arm == cell.arm) & (uptake == cell.uptake)
    if not in_known_cell.all():
        raise ValueError(f"{(~in_known_cell).sum():,} of its rows belong to none of its strata")


def _check_covariate_encoding(posterior: Posterior) -> None:
    """Compare each feature's stored center with the mean of its column.

    The covariates are encoded from the table at load time. If the encoding differed from the one
    at fit time, the draws would multiply the wrong columns.
    """
    inputs, basis = posterior.inputs, posterior.prepared_model.feature_map
    encoded = inputs.patterns.raw
    # The log odds of each arm but the first follow the encoded columns.
    column_count = len(encoded) + posterior.study.n_arms - 1
    for feature_index, feature in enumerate(basis.features, start=1):
        if not 0 <= feature.source_index < column_count:
            raise ValueError(
                f"feature {feature_index} reads column {feature.source_index}, but its table "
                f"encodes to {column_count} columns"
            )
        if feature.source_index < len(encoded):
            clipped = np.clip(
                encoded[feature.source_index], feature.lower_limit, feature.upper_limit
            )
            mean = np.average(clipped, weights=inputs.pattern_counts)
            if not np.isclose(mean, feature.centre, rtol=1e-9, atol=1e-6 * feature.unit):
                raise ValueError(
                    f"the encoded covariate {inputs.names[feature.source_index]!r} has mean "
                    f"{mean:g}, but had mean {feature.centre:g} at fit time"
                )
