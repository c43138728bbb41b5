"""Atomic file output."""

import os
import uuid
from pathlib import Path
from typing import Any


def write_atomically(path: str | os.PathLike[str], content: bytes | memoryview) -> None:
    """Write `content` to `path`, or leave an existing file unchanged if the write fails.

    An existing file keeps its permissions, and a symbolic link keeps its target.
    """
    path = Path(path).expanduser()
    if path.is_fifo() or path.is_char_device():
        # A stream such as standard output has no content to preserve, and must not be replaced.
        path.write_bytes(content)
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if path.is_file():
                temporary_path.chmod(path.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        message = f"Could not write {path}: {error.strerror}. Any earlier file is unharmed."
        raise OSError(error.errno, message) from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_output(destination: Any, content: str | bytes, encoding: str | None = None) -> None:
    """Write `content` to an open file, or atomically to a path. Text defaults to UTF-8."""
    if not isinstance(destination, str | os.PathLike):
        destination.write(content)
    elif isinstance(content, str):
        write_atomically(destination, content.encode(encoding or "utf-8"))
    else:
        write_atomically(destination, content)
