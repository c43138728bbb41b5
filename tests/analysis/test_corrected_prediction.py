import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="module")
def rows():
    """The effect is 0 where the noise is small, which a model of equal variances cannot see."""
    rng = np.random.default_rng(0)
    x, z = rng.integers(5, size=3000), rng.integers(2, size=3000)
    w = z * (rng.random(3000) < 0.7)
    y = 3.0 * w * (x > 0) + np.where(x > 0, 20, 0.5) * rng.normal(size=3000)
    return pd.DataFrame(dict(x=x, z=z, w=w, y=y))


def test_predictions_agree_with_subgroups_under_unequal_noise(fit_model, rows):
    fit, new_rows = fit_model(rows, ["x"]), pd.DataFrame({"x": range(5)})
    groups = fit.effect("x")
    corrected, uncorrected = (
        (fit.predict(new_rows, corrected=flag).effect.mean(["chain", "draw"]) - groups.estimate)
        / groups.std_error
        for flag in (True, False)
    )
    assert np.abs(corrected).max() < 2
    assert np.abs(uncorrected).max() > 3


def test_uncorrected_fit_predicts_with_its_model(fit_model, rows):
    fit = fit_model(rows.head(300), ["x"], draws=20, family="gaussian")
    assert fit.predict(rows.head(3)).identical(fit.predict(rows.head(3), corrected=False))


def test_glm_predictions_average_to_the_summary_under_unequal_weights(fit_model, rows):
    """The likelihood takes weights for counts, so the model's own spread is too small."""
    rows = rows.head(1000).assign(weight=np.where(np.arange(1000) % 5, 1, 20))
    fit = fit_model(rows, ["x"], glm=True, weights="weight")
    predictions, summary = fit.predict(rows), fit.summary()
    shares = predictions["stratum_probability"].sel(stratum="complier").values * rows.weight.values
    averages = {
        "LATE": np.sum(shares * predictions["effect"].values, axis=-1) / shares.sum(axis=-1),
        "share of complier": shares.sum(axis=-1) / rows.weight.sum(),
    }
    for label, draws in averages.items():
        estimate, std_error = summary.loc[label, ["estimate", "std_error"]]
        assert draws.mean() == pytest.approx(estimate, abs=0.1 * std_error)
        assert draws.std() == pytest.approx(std_error, rel=0.1)
