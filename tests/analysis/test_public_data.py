"""The default model accepts and fits every public data set that has a binary instrument."""

import numpy as np
import pytest

import pstrat as ps

#: By file: the outcome, treatment and instrument, the columns measured after assignment, and the
#: design. Every other column is a covariate.
STUDIES = {
    "actg175": (
        "days adhered treat",
        "offtrt cd420 cd496 cd820 arms",
        dict(event="cens"),
    ),
    "angrist_evans_counts": ("worked morekids samesex", "", dict(counts="n")),
    "cai_insurance": (
        "takeup_survey pre_takeup_rate default",
        "",
        dict(cluster="address", missing="drop"),
    ),
    "card_schooling": ("lwage educ nearc4", "exper expersq", {}),
    "flu_shot": ("wcxho79 fluy2 grp", "", {}),
    "hip_counts": ("bc_death screened invited", "", dict(counts="n")),
    "jobcorps_years": ("earny4 years_trained assignment", "trainy1 trainy2 pworky4", {}),
    "jobs2": ("job_seek comply treat", "depress2 work1", {}),
    "jtpa": ("earnings training assignmt", "", {}),
    "k401_sipp1991": ("net_tfa p401 e401", "", {}),
    "lipids": ("improved took assigned", "", {}),
    "newhaven_factorial": ("turnout_98 inperson inperson_rand", "phone", dict(missing="model")),
    "oregon": ("doc_num medicaid selected", "", dict(cluster="household_id", weights="weight")),
    "sipp_draft": ("lwage nvstat rsncode", "", {}),
    "vitamin_a": ("survived received assigned", "", {}),
}
#: No other test fits these.
UNFITTED_STUDIES = ["actg175", "angrist_evans_counts", "cai_insurance", "hip_counts", "lipids"]


def build_public_model(data, name):
    if name == "actg175":
        data = data.assign(adhered=data.treat * (1 - data.offtrt))
    responses, excluded, design = STUDIES[name]
    roles = dict(zip(("outcome", "treatment", "instrument"), responses.split(), strict=True))
    used_columns = {*roles.values(), *excluded.split(), *design.values()}
    covariates = [column for column in data if column not in used_columns]
    return ps.Model(data, **roles, **design, covariates=covariates)


@pytest.mark.parametrize("name", STUDIES)
def test_default_model_accepts_public_data(name, read_public_data):
    assert build_public_model(read_public_data(name), name).specification.study.n_arms == 2


@pytest.mark.parametrize("name", UNFITTED_STUDIES)
def test_default_model_fits_public_data(name, read_public_data):
    model = build_public_model(read_public_data(name), name)
    fit = model.fit(draws=100, tune=100, chains=1, random_seed=0, progressbar=False)
    assert np.isfinite(fit.summary().estimate).all() and fit.late.std_error > 0
    references = {"angrist_evans_counts": -0.08484221, "hip_counts": -24 / 20200}
    references |= {"cai_insurance": 0.791097}
    if name in references:
        assert fit.late.estimate == pytest.approx(references[name], abs=fit.late.std_error)
