"""A GLM's outcome means share the intercepts of blocks that have few rows."""

import numpy as np
import pandas as pd
import pytest

import pstrat as ps


def build_block_model(block_size, row_count=400):
    """Blocks have a standard deviation of 2, and the skewed noise has 1."""
    rng, block = np.random.default_rng(0), np.arange(row_count) // block_size
    z = np.arange(row_count) % 2
    w = rng.random(row_count) < 0.15 + 0.6 * z
    y = w + 2 * rng.normal(size=block.max() + 1)[block] + rng.exponential(size=row_count)
    return ps.Model(
        pd.DataFrame(dict(y=y, w=w, z=z, block=block)),
        **dict(outcome="y", treatment="w", instrument="z", blocks="block"),
        strata_model=ps.GLM(),
        outcome_model=ps.GLM(),
    )


def test_large_blocks_have_intercepts_in_each_mean():
    variables = {v.name: v for v in build_block_model(10).specification.variables}
    assert variables["outcome_level_effect"].indices.shape == (4, 40)


def test_pairs_recover_block_and_noise_sd_and_are_saved(tmp_path):
    model = build_block_model(2)
    fit = model.fit(500, chains=2, cores=1, random_seed=0, progressbar=False)
    means = fit.idata.posterior.dataset.mean(["chain", "draw"])
    assert means["outcome_level_effect"].shape == (1, 200)
    assert means["outcome_level_sd"].item() == pytest.approx(2, rel=0.2)
    assert means["sigma"].median().item() == pytest.approx(1, rel=0.3)
    assert model.pymc_model["outcome_level_sd"].eval().shape == (1,)
    assert "200 block intercepts" in str(model)
    fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").summary().equals(fit.summary())
