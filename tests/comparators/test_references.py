"""Against Stata, linearmodels and DoubleML on public data."""

import pytest

import pstrat as ps

REFERENCE_NAMES = [
    *(f"{data}_wald" for data in ("vitamin_a", "k401")),
    *(
        f"{data}_{method}"
        for data in ("flu_shot", "jobs2_job_seek", "jobs2_depress2")
        for method in ("wald", "tsls")
    ),
    *(f"{data}_tsls" for data in ("jtpa_men", "jtpa_women", "sipp_draft", "k401", "oregon")),
    *(f"oregon_tsls_{design}" for design in ("clustered", "weighted", "weighted_clustered")),
    *(
        f"sipp_draft_kappa_{model}_tau_{variant}"
        for model in ("logit", "probit")
        for variant in ("a", "a1", "a0", "a10", "u")
    ),
    *(f"sipp_draft_kappa_cbps_tau_{variant}" for variant in ("a", "u")),
]


@pytest.mark.parametrize("name", REFERENCE_NAMES)
def test_estimates_match_references_to_six_digits(load_reference, name):
    entry, data, roles = load_reference(name)
    design = {"weights": entry["weights"], "cluster": entry["cluster"], "std_errors": "classical"}
    result = getattr(ps, entry["estimator"])(data, **roles, **design, **entry["options"])
    assert result.estimate == pytest.approx(entry["estimate"], rel=1e-6)
    assert result.std_error == pytest.approx(entry["std_error"], rel=1e-6)
    assert (result.n_obs, result.estimand) == (len(data), "LATE")


def test_default_dml_on_the_401k_data(load_reference):
    entry, data, roles = load_reference("k401_dml_forest")
    result = ps.dml(data, **roles)
    assert 10_000 < result.estimate < 13_500
    assert result.std_error == pytest.approx(entry["std_error"], rel=0.2)
