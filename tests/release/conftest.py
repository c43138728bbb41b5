import os
import subprocess
import sys

import pytest
from nbclient import NotebookClient


@pytest.fixture
def run_script(tmp_path):
    """Run source as a script, in a new interpreter and a temporary directory; return its output."""

    def run_source(source, *arguments):
        script = tmp_path / "script.py"
        script.write_text(source, encoding="utf-8")
        process = subprocess.run(
            [sys.executable, script, *arguments],
            cwd=tmp_path,
            env=os.environ | {"MPLBACKEND": "Agg", "PYTHONUTF8": "1"},
            capture_output=True,
            encoding="utf-8",
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_source


@pytest.fixture
def run_notebook(tmp_path):
    """Execute a notebook in a temporary directory; return the outputs of all its cells."""

    def execute_notebook(notebook):
        NotebookClient(notebook).execute(cwd=tmp_path)
        return [output for cell in notebook.cells for output in cell.get("outputs", [])]

    return execute_notebook
