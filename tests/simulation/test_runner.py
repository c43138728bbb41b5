import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import pstrat as ps
from pstrat.simulation import Results, Sample

run_study = partial(ps.simulation.run, repetitions=4, random_seed=1, workers=1, progressbar=False)


def make_estimator(before_fit=lambda data: None):
    """Return a local function, which is serialized by value, as a notebook's functions are."""

    def estimate_noisy_mean(data, *, outcome, treatment, instrument, covariates, random_seed):
        before_fit(data)
        value = data[outcome].mean() + np.random.default_rng(random_seed).normal()
        return ps.Estimate(estimate=value, std_error=1, n_obs=len(data), estimand="", method="")

    return estimate_noisy_mean


def assert_results_equal(actual, expected):
    """Compare two `Results` or tables of repetitions exactly, except for timings."""
    tables = [
        getattr(results, "repetitions", results).drop(columns="seconds").reset_index(drop=True)
        for results in (actual, expected)
    ]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_grid_expands_arguments_and_design_defaults():
    table = run_study(
        ["A", "therapy"], make_estimator(), n=[50, 80], overlaps=[0.02, 0.05]
    ).repetitions
    assert table.groupby("design").size().to_dict() == {"A": 16, "therapy": 8}
    assert table.estimate.is_unique and table.error.isna().all()
    assert table[table.design == "therapy"].overlap.isna().all()
    defaults = run_study("tutoring", make_estimator(), repetitions=1).repetitions
    assert defaults[["n", "overlap"]].to_numpy().tolist() == [[300, 0.15]]


def test_results_depend_only_on_seed_and_scenario():
    single_scenario = run_study("C", make_estimator(), repetitions=2)
    mutating_estimator = make_estimator(lambda data: data.__setitem__("y", 0))
    estimators = {"mutating": mutating_estimator, "estimate_noisy_mean": make_estimator()}
    table = run_study(["A", "C"], estimators, overlaps=[0.05, 0.02], n=np.array([400])).repetitions
    scenario = table.query("design == 'C' and overlap == 0.02 and repetition < 2")
    assert_results_equal(single_scenario, scenario.query("estimator == 'estimate_noisy_mean'"))
    unseeded = run_study("C", make_estimator(), repetitions=2, random_seed=None)
    assert not unseeded.repetitions.estimate.isin(single_scenario.repetitions.estimate).any()
    assert_results_equal(
        unseeded, run_study("C", make_estimator(), repetitions=2, random_seed=unseeded.random_seed)
    )


def test_dask_results_match_serial_results():
    study = (["C", "therapy"], make_estimator())
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        assert_results_equal(run_study(*study, client=client, workers=None), run_study(*study))


def test_parallel_results_match_serial_results_without_main_guard(tmp_path):
    script = tmp_path / "study.py"
    script.write_text(
        "import os, threadpoolctl, pstrat as ps\n"
        "def estimate_mean(data, **roles):\n"
        "    assert {pool['num_threads'] for pool in threadpoolctl.threadpool_info()} == {1}\n"
        "    return ps.Estimate(estimate=data.y.mean(), std_error=os.getpid(), n_obs=1,\n"
        "                       estimand='', method='')\n"
        "serial, parallel = (\n"
        "    ps.simulation.run('C', estimate_mean, repetitions=6, random_seed=1, workers=count)\n"
        "    .repetitions for count in (1, 2))\n"
        "assert serial.estimate.equals(parallel.estimate) and serial.estimate.notna().all()\n"
        "assert os.getpid() not in set(parallel.std_error)\n"
    )
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("6/6") == 2


def test_interrupted_study_resumes_from_checkpoint(tmp_path):
    path, calls = tmp_path / "study.jsonl", []

    def interrupt_fourth_call(data):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt

    run_with_checkpoint = partial(
        run_study, ["A", "therapy"], make_estimator(interrupt_fourth_call), checkpoint=path
    )
    with pytest.warns(UserWarning, match="Interrupted"):
        assert run_with_checkpoint().summary().alerts == ("Interrupted after 3 of 8 fits.",)
    path.write_bytes(path.read_bytes()[:-20])
    expected = run_study(["A", "therapy"], make_estimator())
    assert_results_equal(run_with_checkpoint(), expected)
    assert len(calls) == 4 + 6  # The third fit, whose record was truncated, ran again.
    assert_results_equal(run_with_checkpoint(random_seed=None), expected)
    assert len(run_with_checkpoint(repetitions=1).repetitions) == 2 and len(calls) == 10
    with pytest.raises(ValueError, match="random_seed=1, not 2"):
        run_with_checkpoint(random_seed=2)


def test_checkpoint_from_version_0_3_resumes(tmp_path):
    path = tmp_path / "study.jsonl"
    path.write_bytes((Path(__file__).parent / "checkpoint_0_3.jsonl").read_bytes())
    fitted_data = []
    estimators = {"noisy_mean": make_estimator(fitted_data.append)}
    resumed = run_study(["C", "therapy"], estimators, random_seed=None, checkpoint=path)
    assert len(fitted_data) == 4  # The file stores 4 of the 8 fits.
    expected = run_study(["C", "therapy"], estimators)
    assert list(resumed.repetitions.estimate) == pytest.approx(list(expected.repetitions.estimate))


@pytest.mark.parametrize("content", ["a,b\n1,2\n", "no newline"])
def test_unrelated_checkpoint_file_is_rejected_and_unmodified(tmp_path, content):
    path = tmp_path / "unrelated.csv"
    path.write_text(content)
    with pytest.raises(ValueError, match="not a checkpoint"):
        run_study("A", make_estimator(), checkpoint=path)
    assert path.read_text() == content


def test_failures_are_recorded_and_counted():
    def estimate_or_fail(data, **roles):
        value = [1.0, np.nan][data.k[0]]
        return ps.Estimate(estimate=value, std_error=1, n_obs=1, estimand="", method="")

    case_indices = iter([0, 1, 2, 0])
    results = run_study(
        {"custom": lambda n, rng: Sample(pd.DataFrame({"k": [next(case_indices)]}), {}, 0.5)},
        estimate_or_fail,
    )
    errors = results.repetitions.error
    assert "not finite" in errors[1] and errors[2].startswith("IndexError")
    summary = results.summary()
    row = summary.iloc[0]
    assert (row.repetitions, row.failures, row.bias, row.coverage) == (4, 2, 0.5, 1)
    assert "estimate_or_fail failed in 2 of 4" in repr(results)


def test_built_in_estimator_names_match_functions():
    names = ["2sls", "kappa", "dml"]
    by_name = run_study("A", names, repetitions=1, n=200, overlaps=0.3)
    assert by_name.repetitions.error.isna().all()
    assert_results_equal(
        by_name, run_study("A", [ps.tsls, ps.kappa, ps.dml], repetitions=1, n=200, overlaps=0.3)
    )


@pytest.mark.parametrize(
    ("designs", "estimators", "options", "message"),
    [
        ("E", "2sls", {}, "no design 'E'. Choose from A, B"),
        ("A", "ols", {}, "no estimator 'ols'"),
        ("A", [], {}, "at least one estimator"),
        ("A", [make_estimator(), make_estimator()], {}, "must have unique names"),
        ("A", "2sls", {"repetitions": 0}, "repetitions must be"),
        ("A", "2sls", {"n": 10.5}, "n must be"),
        ("A", "2sls", {"client": object()}, "not both"),
        ("therapy", "2sls", {"overlaps": 0.1}, "overlaps=0.1. Omit overlaps"),
    ],
)
def test_invalid_arguments_raise_value_error(designs, estimators, options, message):
    with pytest.raises(ValueError, match=message):
        run_study(designs, estimators, **options)


def build_synthetic_results(scenario_count, repetition_count):
    """Return independent scenarios whose true bias, relative MSE and coverage are known."""
    rng = np.random.default_rng(0)
    shared_error, independent_error = rng.normal(size=(2, scenario_count * repetition_count))
    frame = pd.DataFrame(
        {
            "design": np.repeat(range(scenario_count), repetition_count).astype(str),
            "n": 9,
            "overlap": np.nan,
        }
    ).assign(
        repetition=list(range(repetition_count)) * scenario_count,
        true_late=3.0,
        seconds=0.0,
        error=None,
    )
    deviations = {"2sls": shared_error, "$new$": 0.1 + 0.6 * shared_error + 0.3 * independent_error}
    half_width = 1 + rng.random(scenario_count * repetition_count)
    rows = [
        frame.assign(
            estimator=name,
            estimate=3 + deviation,
            lower=3 + deviation - half_width,
            upper=3 + deviation + half_width,
        )
        for name, deviation in deviations.items()
    ]
    return Results(
        repetitions=pd.concat(rows), random_seed=0, planned=2 * scenario_count * repetition_count
    )


def test_metrics_and_mcse_match_known_values():
    summary = build_synthetic_results(scenario_count=200, repetition_count=200).summary()
    candidate, baseline = (summary.xs(name, level="estimator") for name in ("$new$", "2sls"))
    # 0.8503 is the mean of P(|N(0, 1)| < r) over r from 1 to 2.
    for rows, metric, expected in [
        (candidate, "bias", 0.1),
        (candidate, "mse", 0.46),
        (candidate, "relative_mse", 0.46),
        (candidate, "width", 3),
        (baseline, "coverage", 0.8503),
    ]:
        assert abs(rows[metric].mean() - expected) < 4 * rows[metric].sem()
        assert rows[f"{metric}_mcse"].mean() == pytest.approx(rows[metric].std(), rel=0.2)


def test_plot_matches_summary_values():
    summary = build_synthetic_results(scenario_count=6, repetition_count=20).summary()
    axes = summary.plot()
    axes[0, 0].figure.canvas.draw()
    assert axes.shape == (2, 6) and {ax.get_yscale() for ax in axes[0]} == {"log"}
    for ax, metric in zip(axes[:, 5], ["relative_mse", "coverage"], strict=True):
        assert [line.get_ydata()[0] for line in ax.lines[:2]] == list(summary.loc["5"][metric])
    assert not any(text.get_parse_math() for text in axes[0, 0].figure.legends[0].texts)
    assert not any("$" in tick.get_text() for tick in axes[0, 0].get_yticklabels())
