"""How scripts/setup selects its interpreter. Stub interpreters replace the real installation."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()
OTHER_VERSION = "3.99"
INTERPRETER_STUB = """#!/bin/bash
case "$*" in
    --version) echo "Python {version}.0" ;;
    "-m venv --clear .venv") rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python ;;
    "-m pip install "*) cp "$0" .venv/bin/uv ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy of the script, and a `bin` directory that has the other Python as `python3`."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / ".python-version", tmp_path)
    write_interpreter(tmp_path / "bin" / "python3", OTHER_VERSION)
    for command in ("bash", "cp", "dirname", "mkdir", "rm"):
        (tmp_path / "bin" / command).symlink_to(shutil.which(command))
    return tmp_path


def write_interpreter(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(INTERPRETER_STUB.format(version=version))
    path.chmod(0o755)


def run_setup(checkout, **variables):
    environment = {"PATH": f"{checkout / 'shims'}:{checkout / 'bin'}"} | variables
    command = [checkout / "scripts" / "setup"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def assert_environment_has_required_version(checkout, process):
    assert process.returncode == 0, process.stderr
    version = subprocess.check_output([checkout / ".venv/bin/python", "--version"], text=True)
    assert version == f"Python {REQUIRED_VERSION}.0\n"


def test_search_continues_after_a_failing_shim(checkout):
    (checkout / "shims").mkdir()
    (checkout / "shims" / f"python{REQUIRED_VERSION}").symlink_to(shutil.which("false"))
    write_interpreter(checkout / "bin" / f"python{REQUIRED_VERSION}", REQUIRED_VERSION)
    assert_environment_has_required_version(checkout, run_setup(checkout))


def test_environment_of_another_version_is_replaced(checkout):
    for command in ("python", "uv"):
        write_interpreter(checkout / ".venv" / "bin" / command, OTHER_VERSION)
    interpreter = checkout / "custom directory" / "python"
    write_interpreter(interpreter, REQUIRED_VERSION)
    assert_environment_has_required_version(checkout, run_setup(checkout, PYTHON=str(interpreter)))


def test_missing_interpreter_is_a_one_line_error_and_keeps_the_environment(checkout):
    write_interpreter(checkout / ".venv" / "bin" / "python", OTHER_VERSION)
    process = run_setup(checkout)
    [message] = process.stderr.splitlines()
    assert process.returncode == 1 and f"uv python install {REQUIRED_VERSION}" in message
    assert (checkout / ".venv" / "bin" / "python").exists()
