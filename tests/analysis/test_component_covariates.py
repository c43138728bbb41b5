"""Components that specify their covariates separately from the model."""

import numpy as np
import pandas as pd
import pytest

import pstrat as ps


@pytest.mark.parametrize("container", [tuple, np.array, pd.Index])
def test_fit_loads_if_components_list_covariates_in_different_containers(data, tmp_path, container):
    model = ps.Model(
        data.head(300),
        outcome="y",
        treatment="w",
        instrument="z",
        strata_model=ps.GLM(covariates=["x"]),
        outcome_model=ps.GLM(covariates=container(["x"])),
    )
    fit = model.fit(draws=10, tune=10, chains=1, random_seed=0, progressbar=False)
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(ps.load(tmp_path / "fit.nc").membership(), fit.membership())
