"""The mkdocs hook that executes notebooks, tested on a site with one small notebook."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

ROOT = Path(__file__).resolve().parents[2]
FIGURE_CELL = "from IPython.display import Image\ndisplay(Image(b'\\x89PNG', format='png'))"


@pytest.fixture
def build_site(tmp_path):
    """Return a function that runs a strict build of a notebook with the given code cells."""
    shutil.copytree(ROOT / "scripts" / "site", tmp_path / "scripts" / "site")
    for directory in ("docs", "examples"):
        (tmp_path / directory).mkdir()
    (tmp_path / "requirements-dev.txt").touch()
    (tmp_path / "docs" / "install.md").write_text("# Notebooks\n[One](../examples/one.ipynb)")
    (tmp_path / "mkdocs.yml").write_text("site_name: a\nhooks: [scripts/site/notebooks.py]")

    def run_mkdocs(*code):
        cells = [new_markdown_cell("# One\n$x^2$"), *map(new_code_cell, code)]
        nbformat.write(new_notebook(cells=cells), tmp_path / "examples" / "one.ipynb")
        command = [sys.executable, "-m", "mkdocs", "build", "--strict"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run_mkdocs


def test_page_contains_cell_outputs(build_site, tmp_path):
    process = build_site("print(f'<{6 * 7}>')", FIGURE_CELL)
    assert process.returncode == 0, process.stderr
    page = (tmp_path / "site" / "examples" / "one" / "index.html").read_text()
    assert "&lt;42&gt;" in page and "<msup>" in page
    assert next((tmp_path / "site" / "examples").glob("*.png")).name in page
    assert 'examples/one/">One</a>' in (tmp_path / "site" / "install" / "index.html").read_text()


@pytest.mark.parametrize(
    ("code", "message"),
    [("1 / 0", "ZeroDivisionError"), ("import warnings; warnings.warn('odd')", "warned")],
)
def test_cell_error_or_warning_fails_the_build(build_site, code, message):
    process = build_site(code, FIGURE_CELL)
    assert process.returncode != 0 and message in process.stderr
