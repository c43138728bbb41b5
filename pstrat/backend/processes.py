"""The start method of the processes that PyMC and pymc-bart create.

With "spawn" or "forkserver" a child process imports the main module, so a script without a main
guard would run again in it. With "fork" it does not.
"""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def can_fork() -> bool:
    """Return whether child processes may fork: on Linux, unless the program selected "spawn".

    "forkserver" does not count as a selection, because any use of the default context sets it.
    """
    start_method = multiprocessing.get_start_method(allow_none=True)
    return start_method == "fork" or (sys.platform == "linux" and start_method != "spawn")


@contextmanager
def prefer_fork() -> Iterator[None]:
    """Make "fork" the default start method inside the block, if `can_fork` allows it.

    pymc-bart starts a `multiprocessing.Manager` and accepts no context for it.
    """
    previous_method = multiprocessing.get_start_method(allow_none=True)
    if can_fork():
        multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(previous_method, force=True)
