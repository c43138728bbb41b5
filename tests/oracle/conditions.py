"""Predicates on a study, and the refusals that several outputs share."""

from .registry import Refusal

INSTRUMENT_DESIGNS = ("one_sided", "two_sided")


def has_dose(study):
    return study.axes.design == "dose"


def has_times(study):
    return study.axes.outcome == "censored_time"


def has_intermediate(study):
    return study.model.has_intermediate


def has_principal_scores(study):
    """Whether the principal-score estimators apply: they take no instrument before an event."""
    return study.model.is_ignorable and not study.model.has_noncompliers


def has_exclusion(study):
    return not study.model.is_ignorable


def has_latent_missingness(study):
    return study.axes.missingness == "latent_ignorable"


def has_auxiliary(study):
    return study.axes.missingness == "auxiliary"


def has_complete_outcomes(study):
    return study.axes.missingness == "none" and not has_times(study)


def has_binary_instrument(study):
    """Whether the design has two arms and exclusion."""
    return study.model.arm_count == 2 and has_exclusion(study)


def has_weighted_pairs(study):
    """A fixed effect for each pair cancels part of the weights, and so changes the estimand."""
    return study.axes.assignment == "pairs" and study.axes.weights


def is_linear_iv_consistent(study):
    """Regressions weight people equally only if the propensity is constant or given."""
    is_propensity_fixed = study.model.has_constant_propensity or study.model.has_known_propensity
    return is_propensity_fixed and not has_weighted_pairs(study)


def is_wald_consistent(study):
    is_unconfounded = study.axes.assignment != "confounded" or study.model.has_known_propensity
    return is_unconfounded and not has_weighted_pairs(study)


def is_logit_propensity_correct(study):
    is_linear_confounding = study.axes.assignment == "confounded" and study.model.is_linear
    return is_linear_confounding or is_wald_consistent(study)


def is_score_weighting_consistent(study):
    """It needs a randomised treatment and logistic principal scores."""
    model = study.model
    return model.has_constant_propensity and model.is_linear and not has_weighted_pairs(study)


def is_selected(study, index, period):
    """Select one study in `period`, for outputs that are too slow to run on all."""
    return study.seed % period == index


def runs_slow_outputs(study):
    return not study.is_abridged or is_selected(study, 0, 2)


def runs_cross_fitting(study):
    """The standalone estimators that fit forests, which `Fit.compare` also runs."""
    return is_selected(study, 1, 2)


DOSE_REFUSAL = Refusal(has_dose, "dose")
INSTRUMENT_REFUSAL = Refusal(
    lambda s: has_intermediate(s) and has_principal_scores(s), "instrument"
)
#: The model's own posterior ignores auxiliary variables.
AUXILIARY_REFUSAL = Refusal(has_auxiliary, "auxiliary")
TIME_REFUSAL = Refusal(lambda study: not has_times(study), "event")
#: These outputs are identified under latent ignorability, but need not be implemented for it.
LATENT_REFUSAL = Refusal(has_latent_missingness, "latent_ignorable", is_required=False)
