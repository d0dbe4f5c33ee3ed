"""Compiles kernels with numba when they are defined, through its cache on disk."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target

from aiops.kernels.cache import Cache, ReadOnlyCache

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("aiops.kernels")

# NumPy's error model lets divisions and roots vectorise. Kernels allocate nothing, so they can
# do without reference counts, which would cost more than a short row's arithmetic.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

folders: set[Path | None] = set()  # Where the kernels so far are cached. None means nowhere.


def kernel(signature: str, **options: Any) -> Callable[[F], F]:
    """Compiles the decorated function now. In `signature`, `{real}` is float32 and float64."""
    signatures = sorted({signature.format(real=real) for real in ("f4", "f8")})

    def compile_now(function: F) -> F:
        settings = {**_OPTIONS, **options}
        for open_cache in (ReadOnlyCache, functools.partial(Cache, on_miss=_announce)):
            # Whatever goes wrong with a cache, compiling works without it. A fault in the kernel
            # itself is raised again then.
            with contextlib.suppress(Exception):
                cache = open_cache(function)
                compiled = numba.njit(**settings)(function)
                compiled._cache = cache
                with cache.checked():
                    for each in signatures:
                        compiled.compile(each)
                compiled.disable_compile()
                folders.add(cache.folder)
                return cast(F, compiled)
        _announce()
        folders.add(None)
        return cast(F, numba.njit(signatures, **settings)(function))

    return compile_now


def inlined(function: F) -> F:
    """Makes a helper that numba compiles into each kernel that calls it."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def cpu_name() -> str:
    """Returns the kind of CPU that the kernels are compiled for."""
    return str(cpu_target.target_context.codegen().magic_tuple()[1])


@functools.cache  # Says it once.
def _announce() -> None:
    log.info(
        "compiling the kernels for this CPU (%s), which takes up to a minute; "
        "`aiops compile` does that ahead",
        cpu_name(),
    )
