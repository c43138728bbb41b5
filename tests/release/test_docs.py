"""The documentation's code runs, and prints what the pages show.

Run this file as a script to rewrite the printed outputs and the images of the given pages, or of
every page: `python tests/release/test_docs.py [PAGE.md ...]`.
"""

import contextlib
import io
import math
import re
import sys
import tempfile
import textwrap
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import nbformat
import pytest

import pstrat as ps

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))

#: A Python block, then optionally its printed output and the image of its figure.
EXAMPLE_PATTERN = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?"
    r"(?:\n!\[[^\n]*\]\((?P<image>[^)]+)\))?",
    re.MULTILINE | re.DOTALL,
)
NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?"
TOKEN_PATTERN = re.compile(rf"(?P<number>{NUMBER})|\w+|-+|\S")
LINE_WIDTH = 100

# A seed gives other draws on another processor. These tolerances allow for that Monte Carlo error.
#: For an estimate or an interval limit, in standard errors.
ESTIMATE_TOLERANCE = 0.35
ESTIMATE_COLUMNS = ("estimate", "lower", "upper")
#: For a standard error, relative to itself.
STD_ERROR_TOLERANCE = 0.15
#: For a number with no standard error: relative to itself, and to the largest decimal in its line.
RELATIVE_TOLERANCE, LINE_TOLERANCE = 0.1, 0.03
#: These columns describe the chains. Non-convergence still fails, because it prints a warning.
UNCOMPARED_COLUMNS = ("ess", "r_hat")


class Token(NamedTuple):
    """A word or number of a printed output. With no `tolerance`, its text must match exactly."""

    text: str
    tolerance: float | None = None


def read_text(path):
    return path.read_text(encoding="utf-8")


def run_examples(page):
    """Execute the page's Python blocks in one namespace; yield each match and its output."""
    source, namespace = read_text(page), {"__name__": "__main__"}
    for example in EXAMPLE_PATTERN.finditer(source):
        # The padding makes a traceback give the page's line numbers.
        code = "\n" * source.count("\n", 0, example.start("code")) + example["code"]
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            exec(compile(code, page, "exec"), namespace)
        yield example, stdout.getvalue()
        plt.close("all")


def parse_number(text):
    return float(text.replace(",", ""))


def compute_last_digit_unit(text):
    mantissa, _, exponent = text.partition("e")
    return 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))


def tokenize_line(line, column_by_end):
    """Yield the line's tokens. `column_by_end` maps a header's end offsets to its column names."""
    matches = list(TOKEN_PATTERN.finditer(line))
    numbers = [match for match in matches if match["number"]]
    row = {column_by_end.get(match.end()): parse_number(match[0]) for match in numbers}
    if inline_error := re.search(rf"std\. error ({NUMBER})", line):
        column_by_end = {inline_error.end(): "std_error"}
        row = {"std_error": parse_number(inline_error[1])}
    std_error = row.get("std_error")
    if std_error is None and {"lower", "upper"} <= row.keys():
        std_error = (row["upper"] - row["lower"]) / 3.92
    largest_decimal = max((abs(parse_number(m[0])) for m in numbers if "." in m[0]), default=0)

    for match in matches:
        text, column = match[0], column_by_end.get(match.end())
        if not match["number"]:
            yield Token(text)
        elif column in UNCOMPARED_COLUMNS or line.startswith(" draws", match.end()):
            yield Token(text, math.inf)
        elif column == "std_error":
            yield Token(text, STD_ERROR_TOLERANCE * std_error)
        elif std_error and (column in ESTIMATE_COLUMNS or (inline_error and "." in text)):
            yield Token(text, ESTIMATE_TOLERANCE * std_error)
        else:
            is_decimal = "." in text
            tolerance = RELATIVE_TOLERANCE * abs(parse_number(text))
            tolerance += LINE_TOLERANCE * largest_decimal
            yield Token(text, tolerance if is_decimal or line.startswith("%", match.end()) else 0)


def tokenize_output(output):
    column_by_end = {}
    for line in output.splitlines():
        if {"std_error", "lower"} & set(line.split()) and not re.search(r"\d", line):
            column_by_end = {word.end(): word[0] for word in re.finditer(r"\S+", line)}
        # The length of a Markdown table's rule depends on the digits above it.
        yield from tokenize_line(re.sub("--+", "--", line), column_by_end if "  " in line else {})


def is_within_tolerance(documented_text, actual):
    if documented_text == actual.text:
        return True
    if actual.tolerance is None or not re.fullmatch(NUMBER, documented_text):
        return False
    texts = documented_text, actual.text
    if not actual.tolerance and not any("." in text for text in texts):
        return False  # Counts are exact.
    tolerance = actual.tolerance + max(map(compute_last_digit_unit, texts))
    return abs(parse_number(documented_text) - parse_number(actual.text)) <= tolerance


def find_differences(documented_output, actual_output):
    """Return the (documented, actual) tokens that differ. Line wrapping is ignored."""
    outputs = map(tokenize_output, (documented_output, actual_output))
    return [
        (documented.text, actual.text)
        for documented, actual in zip_longest(*outputs, fillvalue=Token(""))
        if not is_within_tolerance(documented.text, actual)
    ]


def wrap_output(output):
    """Wrap long sentences, but not the rows of a plain-text or Markdown table."""
    lines = []
    for line in map(str.rstrip, output.strip("\n").splitlines()):
        is_table_row = "  " in line or line.startswith("|")
        lines += [line] if is_table_row or not line else textwrap.wrap(line, LINE_WIDTH)
    return "\n".join(lines) + "\n"


def refresh_page(page):
    """Rewrite the page's printed outputs and images with the current ones."""
    source, replacements = read_text(page), []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for example, output in run_examples(page):
            if example["image"]:
                plt.savefig(page.parent / example["image"], dpi=110, bbox_inches="tight")
            block = f"\n```text\n{wrap_output(output)}```\n" if output.strip() else ""
            start = example.end("code") + len("```\n")
            end = start if example["output"] is None else example.end("output") + len("```\n")
            replacements.append((start, end, block))
    for start, end, block in reversed(replacements):
        source = source[:start] + block + source[end:]
    page.write_text(source, encoding="utf-8")


PAGES = [
    page
    for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))
    if EXAMPLE_PATTERN.search(read_text(page))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_print_the_documented_outputs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failures = [
        f"{example['code']}printed\n{output}(documented, actual): {differences[:5]}"
        for example, output in run_examples(page)
        if (differences := find_differences(example["output"] or "", output))
    ]
    command = f"python tests/release/test_docs.py {page.relative_to(ROOT)}"
    assert not failures, "\n\n".join([*failures, f"If the change is intended, run: {command}"])


SAMPLE_OUTPUT = """\
LATE (posterior): 20.31, std. error 0.1359, 95% interval [20.04, 20.58], n = 800
                   estimate std_error  lower  upper    ess  r_hat
LATE                   1.39      0.14   1.12   1.66  1,806  1.002
share of complier     0.552     0.028  0.494  0.607  3,008  1.003
800 rows; mean family; 4 chains of 1,000 draws.
The tipping point is 0.612.
"""


@pytest.mark.parametrize(
    ("old", "new", "is_accepted"),
    [
        ("20.31", "20.33", True),
        ("1.39", "1.41", True),
        ("1,806", "  950", True),
        ("0.612", "0.625", True),
        (", n = 800", ",\nn = 800", True),
        ("20.31", "20.38", False),  # Half a standard error, but only 0.3% of the estimate.
        ("0.552", "0.566", False),
        ("1.66", "1.73", False),
        ("0.1359", "0.1699", False),
        ("0.028", "0.036", False),
        (" 1.39", "-1.39", False),
        ("0.612", "0.750", False),
        ("800 rows", "799 rows", False),
        ("mean family", "gamma family", False),
        ("The tipping", "WARNING: The tipping", False),
        ("The tipping point is 0.612.\n", "", False),
    ],
)
def test_comparison_accepts_only_monte_carlo_error(old, new, is_accepted):
    assert old in SAMPLE_OUTPUT
    differences = find_differences(SAMPLE_OUTPUT, SAMPLE_OUTPUT.replace(old, new))
    assert (not differences) == is_accepted


def test_refresh_rewrites_outputs_and_images(tmp_path):
    plot = "```python\nimport matplotlib.pyplot as plt\nplt.plot([x])\n```\n\n![A plot](plot.png)\n"
    template = "```python\nx = 6\nprint(x)\n```\n{}\n```python\nprint(7 * x)\n```\n{}\n" + plot
    page = tmp_path / "page.md"
    page.write_text(template.format("\n```text\n5\n```\n", ""))
    refresh_page(page)
    assert read_text(page) == template.format("\n```text\n6\n```\n", "\n```text\n42\n```\n")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_committed_without_outputs(path):
    """The site build executes it."""
    assert not any(cell.get("outputs") for cell in nbformat.read(path, as_version=4).cells)


def test_main_example_shows_2sls_bias(run_script, tmp_path):
    printed = run_script(read_text(ROOT / "examples" / "main.py"))
    simulated = printed.split("design C")[1]
    truth = float(re.search(r"true LATE is (\S+)\.", simulated)[1])

    def covers_truth(label):
        row = re.search(rf"^{label} +(.*)", simulated, re.MULTILINE)[1].split()
        return float(row[2]) < truth < float(row[3])

    assert covers_truth("Posterior")
    assert not covers_truth("2SLS")
    assert "WARNING" not in printed
    assert (tmp_path / "output" / "comparison.png").read_bytes().startswith(b"\x89PNG")


def test_readme_links_exist_and_include_every_page():
    links = re.findall(r"\]\(([^):#]+)[)#]", read_text(ROOT / "README.md"))
    linked = {ROOT / link for link in links}
    assert [path for path in linked if not path.exists()] == []
    assert set(ROOT.glob("docs/*.md")) <= linked


def test_api_page_has_every_public_name():
    documented = re.findall(r"^::: (\S+)", read_text(ROOT / "docs" / "api.md"), re.MULTILINE)
    public = [getattr(module, name) for module in (ps, ps.simulation) for name in module.__all__]
    paths = {f"{member.__module__}.{member.__name__}" for member in public if callable(member)}
    assert paths <= set(documented)


if __name__ == "__main__":
    plt.switch_backend("Agg")
    for page_path in [Path(argument).resolve() for argument in sys.argv[1:]] or PAGES:
        refresh_page(page_path)
