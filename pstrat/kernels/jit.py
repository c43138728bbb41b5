"""The compilation options of every kernel, and the disk cache of their machine code."""

import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator
from numba.core.serialize import dumps
from platformdirs import user_cache_dir

from pstrat.kernels.vectors import CPU_FEATURES, CPU_NAME
from pstrat.results.files import write_atomically

_LOGGER = logging.getLogger("pstrat")
# Kernels allocate nothing, so they run without reference counts, on which threads would contend.
# fastmath keeps NaN semantics, so that a kernel can reject a proposal that overflowed.
_ENTRY_OPTIONS: dict[str, Any] = dict(
    nogil=True,
    error_model="numpy",
    _nrt=False,
    no_cfunc_wrapper=True,
    fastmath={"contract", "nsz", "reassoc"},
)
_INTERNAL_OPTIONS: dict[str, Any] = _ENTRY_OPTIONS | {"no_cpython_wrapper": True}
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Return a directory that is specific to the kernels' source, the environment and the CPU.

    numba tracks only the source file that defines a kernel, and not those of its callees.
    """
    kernel_directory = Path(__file__).parent
    digest = hashlib.sha256(f"{kernel_directory} {sys.version} {numba.__version__}".encode())
    digest.update(f"{CPU_NAME} {CPU_FEATURES}".encode())
    priors_path = kernel_directory.parent / "model" / "priors.py"
    for path in (*sorted(kernel_directory.glob("*.py")), priors_path):
        digest.update(path.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or user_cache_dir("pstrat")
    return Path(root) / digest.hexdigest()[:16]


CACHE_DIRECTORY = get_cache_directory()


@cache
def _warn_once(message: str) -> None:
    _LOGGER.warning(message)


class _ChecksummedStore:
    """One file for each compiled signature: a SHA-256 checksum, then the payload.

    It replaces numba's store, which executes corrupted machine code without checking it.
    """

    def __init__(self, filename_prefix: str) -> None:
        self._filename_prefix = filename_prefix

    def _get_path(self, key: Any) -> Path:
        key_digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return CACHE_DIRECTORY / f"{self._filename_prefix}.{key_digest}.nbc"

    def load(self, key: Any) -> Any:
        """Return the data saved under `key`, or None if the file is unreadable or corrupted."""
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        saved_key, data = pickle.loads(payload)
        return data if saved_key == key else None

    def save(self, key: Any, data: Any) -> None:
        payload = dumps((key, data))
        write_atomically(self._get_path(key), hashlib.sha256(payload).digest() + payload)


class _CacheLocator(UserProvidedCacheLocator):
    """Always selects `CACHE_DIRECTORY`, where numba's locators would fall back or raise."""

    @classmethod
    def from_function(cls, py_func: Any, py_file: str) -> _CacheLocator:
        return cls(py_func, py_file)

    def get_cache_path(self) -> str:
        return str(CACHE_DIRECTORY)


class _CacheImplementation(CompileResultCacheImpl):
    _locator_classes = (_CacheLocator,)  # type: ignore[assignment]


class _KernelCache(FunctionCache):
    """A cache whose failures cost a compilation, and never stop a fit."""

    _impl_class = _CacheImplementation  # type: ignore[assignment]

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _ChecksummedStore(self._impl.filename_base)

    def load_overload(self, signature: Any, context: Any) -> Any:
        compiled = super().load_overload(signature, context)
        if compiled is None:
            _warn_once(
                "pstrat is compiling its sampler. This takes 15 seconds, the first time only."
            )
        return compiled

    def save_overload(self, signature: Any, data: Any) -> None:
        try:
            super().save_overload(signature, data)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            _warn_once(
                f"pstrat could not cache its compiled sampler in {CACHE_DIRECTORY}: {reason}. Set "
                "NUMBA_CACHE_DIR to a writable directory, or each process will compile it again."
            )


def compile_entry_point(function: Callable[..., Any]) -> Any:
    """Decorate a kernel that Python calls. Its machine code, callees included, is cached."""
    dispatcher: Any = numba.njit(**_ENTRY_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)
    return dispatcher


#: The decorator of a kernel that only other kernels call.
compile_kernel: Any = numba.njit(**_INTERNAL_OPTIONS)
#: Like `compile_kernel`, and inlined into each caller.
compile_inline: Any = numba.njit(inline="always", **_INTERNAL_OPTIONS)
