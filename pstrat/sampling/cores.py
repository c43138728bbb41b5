"""The number of usable CPU cores, and the limit on BLAS threads."""

import os
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()


def limit_blas_threads() -> Any:
    """Return a context manager that limits BLAS to one thread.

    BLAS then does not compete with the chains, and its rounding does not depend on the core count.
    """
    return _get_controller().limit(limits=1, user_api="blas")
