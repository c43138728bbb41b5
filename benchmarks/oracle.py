"""Coverage of every public output over random studies of 500 to 3,000 rows.

    python benchmarks/oracle.py --count 500 --workers 2    # resumes from --output
    python benchmarks/oracle.py --report                   # only summarise that file
    python benchmarks/oracle.py --seed 17                  # every record of one study

A study's seed fixes its axes, its structural model, its sample and its fit.
"""

import argparse
import json
import re
import sys
import time
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from threadpoolctl import threadpool_limits

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from oracle.consistency import list_inconsistencies  # noqa: E402
from oracle.outputs import OUTPUTS  # noqa: E402
from oracle.records import MAX_WIDTH_RATIO, MAX_Z_SCORE, Record  # noqa: E402
from oracle.registry import evaluate_outputs  # noqa: E402
from oracle.study import Study, list_cover_studies  # noqa: E402


def run_study(study, kind_pattern):
    """One line of the output file. Selecting kinds of output skips the consistency checks."""
    start_time = time.process_time()
    outputs = [output for output in OUTPUTS if re.search(kind_pattern, output.kind)]
    with threadpool_limits(1):
        evaluation = evaluate_outputs(study, outputs)
        is_complete = not kind_pattern and "fit" not in evaluation.exceptions
        inconsistencies = list_inconsistencies(study, evaluation.refusals) if is_complete else {}
    return asdict(evaluation) | {
        "seed": study.seed,
        "name": f"{study.axes}, {study.row_count} rows",
        "axes": study.describe_axes(),
        "inconsistencies": inconsistencies,
        "cpu_seconds": time.process_time() - start_time,
    }


def read_results(path):
    """An interrupted write leaves a last line with no newline, which is ignored."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def run_studies(path, seeds, worker_count, kind_pattern):
    if path.exists():
        content = path.read_bytes()
        if content and not content.endswith(b"\n"):
            path.write_bytes(content[: content.rfind(b"\n") + 1])
    remaining = sorted(set(seeds) - {result["seed"] for result in read_results(path)})
    tasks = (delayed(run_study)(Study.from_seed(seed), kind_pattern) for seed in remaining)
    results = Parallel(worker_count, return_as="generator_unordered")(tasks)
    path.parent.mkdir(parents=True, exist_ok=True)
    for count, result in enumerate(results, start=1):
        with path.open("a") as file:
            file.write(json.dumps(result) + "\n")
        print(f"\r{count} of {len(remaining)} studies", end="", file=sys.stderr)
    print(file=sys.stderr)


def build_record_frame(results):
    rows = []
    for result in results:
        for kind, records in result["records"].items():
            for record in (Record(**fields) for fields in records):
                rows.append(
                    result["axes"]
                    | {name: result[name] for name in ("seed", "name")}
                    | {"kind": kind, "record": record, "is_model_based": record.is_model_based}
                    | {"z_score": record.z_score, "width_ratio": record.width_ratio}
                    | {"is_covered": np.nan if record.is_covered is None else record.is_covered}
                )
    return pd.DataFrame(rows).astype({"is_covered": float})


def summarize_coverage(records):
    """The Monte Carlo error treats studies, and not records, as independent."""
    by_study = records.dropna(subset="is_covered").groupby("seed")["is_covered"]
    covered_counts, record_counts = by_study.sum(), by_study.size()
    coverage = records["is_covered"].mean()
    residuals = (covered_counts - coverage * record_counts) / record_counts.sum()
    return pd.Series(
        {
            "studies": records["seed"].nunique(),
            "coverage": coverage,
            "mc_error": np.sqrt((residuals**2).sum()),
            "rms_z": np.sqrt((records["z_score"].clip(-10, 10) ** 2).mean()),
            "large_z": (~(records["z_score"].abs() <= MAX_Z_SCORE)).sum(),
            "width_ratio": records["width_ratio"].median(),
            "too_wide": (records["width_ratio"] > MAX_WIDTH_RATIO).sum(),
        }
    )


def print_coverage(title, groups):
    table = groups.apply(summarize_coverage).astype(dict.fromkeys(("studies", "large_z"), int))
    print(f"\n{title}\n{table.astype({'too_wide': int}).round(3).to_string()}")


def print_worst(title, records, scores, row_count):
    """One row for each study, so that a single study cannot fill the list."""
    print(f"\n{title}")
    ranked = records.loc[scores.sort_values(ascending=False).index]
    for row in ranked.drop_duplicates("seed").head(row_count).itertuples():
        print(f"seed {row.seed} ({row.name})\n    {row.kind}, {row.record}")


def print_messages(title, results, field):
    occurrences = defaultdict(list)
    for result in results:
        for label, message in result[field].items():
            error_type = message.partition(":")[0] if field == "exceptions" else ""
            occurrences[label, error_type].append((result["seed"], message))
    print(f"\n{title}: {sum(map(len, occurrences.values()))}")
    for (label, _), examples in sorted(occurrences.items()):
        seeds = [seed for seed, _ in examples]
        print(f"{label}: {len(seeds)} studies, seeds {seeds[:8]}\n    {examples[0][1][:300]}")


def print_report(results, worst_count):
    mean_seconds = np.mean([result["cpu_seconds"] for result in results])
    print(f"{len(results)} studies, {mean_seconds:.1f} CPU-seconds each")
    records = build_record_frame(results)
    print_coverage("Coverage of 95% intervals by kind of output", records.groupby("kind"))
    calibrated = records[~records["is_model_based"]]
    axes = list(results[0]["axes"])
    by_axis = calibrated.melt(calibrated.columns.difference(axes), axes, "axis")
    by_axis = by_axis.astype({"value": str}).groupby(["axis", "value"])
    print_coverage("By axis value, without the model-based outputs", by_axis)
    print_worst("Largest errors", records, records["z_score"].abs().fillna(np.inf), worst_count)
    print_worst("Widest intervals", records, records["width_ratio"], worst_count // 2)
    print_messages("Exceptions", results, "exceptions")
    print_messages("Inconsistencies", results, "inconsistencies")


def print_study(result):
    print(f"seed {result['seed']}: {result['name']}")
    for kind, records in result["records"].items():
        for record in (Record(**fields) for fields in records):
            print(f"{kind}, {record}", *(f"[{name}]" for name in record.list_violations()))
    for field in ("refusals", "exceptions", "inconsistencies"):
        for label, message in result[field].items():
            print(f"[{field}] {label}: {message}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500, help="the number of studies")
    parser.add_argument("--workers", type=int, default=1, help="the number of processes")
    parser.add_argument("--output", type=Path, default=ROOT / "output" / "oracle.jsonl")
    parser.add_argument("--kinds", default="", help="a regular expression for the kinds to run")
    parser.add_argument("--worst", type=int, default=20, help="the number of errors to list")
    parser.add_argument("--report", action="store_true", help="run no study")
    parser.add_argument("--seed", type=int, help="print one study, and write no file")
    parser.add_argument("--cover-index", type=int, help="the same, for a study of the test suite")
    arguments = parser.parse_args()
    if arguments.cover_index is not None:
        print_study(run_study(list_cover_studies()[arguments.cover_index], arguments.kinds))
        return
    if arguments.seed is not None:
        print_study(run_study(Study.from_seed(arguments.seed), arguments.kinds))
        return
    if not arguments.report:
        seeds = range(arguments.start, arguments.start + arguments.count)
        run_studies(arguments.output, seeds, arguments.workers, arguments.kinds)
    if not (results := read_results(arguments.output)):
        parser.error(f"--output {arguments.output} holds no study. Run some without --report.")
    print_report(results, arguments.worst)


if __name__ == "__main__":
    main()
