"""A failure of the compilation cache costs a compilation, and never stops a fit."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from pstrat.kernels import jit


def double_value(value):
    return 2 * value


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "CACHE_DIRECTORY", tmp_path)
    return tmp_path


def count_cache_hits(argument=2.5):
    kernel = jit.compile_entry_point(double_value)
    assert kernel(argument) == 2 * argument
    return sum(kernel.stats.cache_hits.values())


def zero_machine_code(content):
    """Keep the pickle valid, so that only a checksum can detect the corruption."""
    start = content.index(b"\x7fELF") + 64 if sys.platform == "linux" else len(content) // 4
    return content[:start] + bytes(512) + content[start + 512 :]


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed machine code": zero_machine_code,
    "one flipped bit": lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_file_is_recompiled_and_replaced(corruption, cache_directory):
    assert (count_cache_hits(), count_cache_hits()) == (0, 1)
    [path] = cache_directory.iterdir()
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert (count_cache_hits(), count_cache_hits()) == (0, 1)


def test_file_of_another_signature_is_not_loaded(cache_directory):
    assert (count_cache_hits(2), count_cache_hits(2.5)) == (0, 0)
    first_path, second_path = cache_directory.iterdir()
    second_path.write_bytes(first_path.read_bytes())
    assert count_cache_hits(2) + count_cache_hits(2.5) == 1


def test_full_disk_logs_a_warning(cache_directory, monkeypatch, caplog):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert count_cache_hits() == 0 and "No space left" in caplog.text
    assert not any(cache_directory.iterdir())


def test_unwritable_directory_logs_one_warning(tmp_path, monkeypatch, caplog):
    # No user, not even root, can create a directory under a regular file.
    (tmp_path / "file").touch()
    monkeypatch.setattr(jit, "CACHE_DIRECTORY", tmp_path / "file" / "cache")
    assert (count_cache_hits(), count_cache_hits()) == (0, 0)
    assert caplog.text.count("Set NUMBA_CACHE_DIR") == 1
    assert not any(Path(__file__).parent.rglob("*double_value*.nb[ci]"))


def test_directory_depends_on_cpu_and_numba_version(monkeypatch):
    command = [
        sys.executable,
        "-c",
        "from pstrat.kernels.jit import CACHE_DIRECTORY; print(CACHE_DIRECTORY)",
    ]
    generic_cpu_directory = subprocess.check_output(
        command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, text=True
    )
    assert (
        generic_cpu_directory.strip() != str(jit.CACHE_DIRECTORY) == str(jit.get_cache_directory())
    )
    monkeypatch.setattr(numba, "__version__", "0")
    assert jit.get_cache_directory() != jit.CACHE_DIRECTORY
