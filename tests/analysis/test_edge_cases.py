"""Degenerate data, interrupts and resource limits give a valid result or an error."""

import gc
import random
import signal
import threading
import warnings
import weakref
from contextlib import contextmanager

import numpy as np
import pandas as pd
import psutil
import pytest

import pstrat as ps
from pstrat.analysis import sampling_loop
from pstrat.report import page


def add_noise_columns(rows):
    columns = np.random.default_rng(0).normal(size=(40, 60))
    return rows.head(40).join(pd.DataFrame(columns).add_prefix("x"))


def truncate_cell(rows, retained_count):
    return rows.drop(rows.query("z == 0 and w == 1").index[retained_count:])


EDGE_CASES = {
    "30 rows": lambda d: d.head(30),
    "empty cell": lambda d: truncate_cell(d, 0),
    "one-row cell": lambda d: truncate_cell(d, 1),
    "perfect compliance": lambda d: d.assign(w=d.z),
    "no compliers": lambda d: d.assign(w=(d.noise < 0.5) * 1),
    "separated uptake": lambda d: d.assign(w=d.z * (d.x > 0.5)),
    "separated instrument": lambda d: d.assign(
        z=(d.x > 0.5) * 1, w=(d.x > 0.5) * (d.noise < 0.7) * 1
    ),
    "wide": add_noise_columns,
    "outlier": lambda d: d.assign(shock=1e6 * (d.index == 3)),
}
#: With 400 rows, unit noise and 55% compliers, the standard error should be about 0.18.
MAX_STD_ERRORS = {
    "30 rows": 1.2,
    "wide": 1.5,
    "no compliers": 5,
    "separated instrument": 3,
    "outlier": 2e4,
}
EXPECTED_ALERTS = {
    "30 rows": "has an effective sample size",
    "no compliers": "weak",
    "separated instrument": "Overlap",
    "wide": "cannot be measured",
    "outlier": "One row supplies",
}


@pytest.mark.parametrize("glm", [False, True], ids=["BART", "GLM"])
@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_gives_finite_estimates_near_the_truth(
    case, glm, fit_model, data, is_near_truth, tmp_path, monkeypatch
):
    monkeypatch.setattr(page, "_encode_plot", lambda table: "")
    rows = EDGE_CASES[case](data.head(400))
    rows["y"] = 2 * rows.w + rows.x + np.random.default_rng(1).normal(size=len(rows))
    rows["y"] += rows.get("shock", 0)
    fit = fit_model(rows, [name for name in rows if name.startswith("x")], glm=glm, draws=100)
    assert np.isfinite(fit.summary().iloc[:, :4]).all(axis=None)
    assert is_near_truth(fit.late, 2, MAX_STD_ERRORS.get(case, 0.3))
    assert case not in EXPECTED_ALERTS or any(
        EXPECTED_ALERTS[case] in alert for alert in fit.alerts
    )
    if not glm:
        fit.report(tmp_path / "report.html")
        assert " nan" not in (tmp_path / "report.html").read_text()


def test_separated_outcome_gives_late_near_one(fit_model, data):
    fit = fit_model(data.head(400).assign(y=lambda d: d.w), glm=True)
    assert 0.9 < fit.late.estimate < 1


def test_large_outcome_offset_preserves_precision(fit_model, data):
    fit = fit_model(data.head(300).assign(y=lambda d: d.y + 1e12), [], draws=1000)
    wald = ps.wald(data.head(300), outcome="y", treatment="w", instrument="z")
    row = fit.compare().loc["Doubly robust posterior"]
    assert row.estimate == pytest.approx(wald.estimate, abs=0.1 * wald.std_error)
    assert row.std_error == pytest.approx(wald.std_error, rel=0.06)
    # A p-value of 0.5 would mean that every replicate was counted as a tie.
    assert (fit.check_fit().p_value.filter(like="outcome") != 0.5).any()


def test_cell_without_outcomes_is_rejected(build_model, data):
    with pytest.raises(ValueError, match="instrument 1 and treatment 0"):
        build_model(data.assign(y=data.y.where(data.w >= data.z)), missing="model")


def test_category_with_500_levels_recovers_the_late(fit_model, simulate_data, is_near_truth):
    rows = simulate_data(1500).assign(town=lambda d: [f"t{k % 500}" for k in d.index])
    fit = fit_model(rows, ["x", "town"], draws=40)
    assert is_near_truth(fit.late, rows.gain[rows.stratum == "complier"].mean(), 0.15)
    assert fit.profile().index.tolist() == ["x"]


def test_request_exceeding_memory_is_rejected(build_model, data):
    with pytest.raises(MemoryError, match="Lower draws"):
        build_model(data).fit(draws=10**12)
    with pytest.raises(MemoryError, match="Lower draws"):
        build_model(data).prior_predictive(10**12)


def test_keyboard_interrupt_returns_completed_draws(
    build_model, data, compute_late_from_predictions, monkeypatch, request
):
    @contextmanager
    def interrupt_sampling(show, text, total):
        sweep_counts = []

        def report_progress(sweep_count):
            if sum(sweep_counts) < 400 <= sum(sweep_counts) + sweep_count:
                signal.raise_signal(signal.SIGINT)
            sweep_counts.append(sweep_count)

        yield report_progress

    monkeypatch.setattr(sampling_loop, "_show_progress", interrupt_sampling)
    # A suite that runs in the background starts with the signal ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    thread_count = threading.active_count()
    fit = build_model(data).fit(draws=50_000, tune=20, chains=2, cores=1, random_seed=0)
    assert 0 < len(fit.late.draws) < 100_000 and "cut short" in repr(fit)
    expected = compute_late_from_predictions(fit, data).mean()
    assert fit.idata.posterior.late_mixed.mean().item() == pytest.approx(expected, rel=1e-5)
    assert threading.active_count() == thread_count


def test_repeated_fits_leak_no_memory_threads_or_processes(build_model, data):
    rows, process = data.head(60), psutil.Process()

    def measure_after_fits(fit_count):
        for _ in range(fit_count):
            fit = build_model(rows, ["x"]).fit(8, 4, chains=2, cores=2, progressbar=False)
        model_reference = weakref.ref(fit.model)
        del fit
        gc.collect()
        assert model_reference() is None
        return process.memory_info().rss, (process.children(), threading.active_count())

    before, after = measure_after_fits(10), measure_after_fits(100)
    assert after[0] - before[0] < 10e6 and after[1] == before[1]


def test_default_fit_prints_nothing_and_preserves_global_state(data, capfd):
    def get_global_state():
        return random.getstate(), repr(np.random.get_state()), np.geterr()  # noqa: NPY002

    before = get_global_state()
    with warnings.catch_warnings(action="error"):
        model = ps.Model(data.head(300), outcome="y", treatment="w", instrument="z", covariates="x")
        assert model.fit(random_seed=0, progressbar=False).compare().alerts == ()
    assert get_global_state() == before and tuple(capfd.readouterr()) == ("", "")
