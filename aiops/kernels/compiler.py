"""Compiles kernels with numba when they are defined, through its cache on disk."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from aiops.kernels.cache import Cache, ReadOnlyCache

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("aiops.kernels")

# NumPy's error model lets divisions and roots vectorise. Kernels allocate nothing, so they can
# do without reference counts, which would cost more than a short row's arithmetic.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

folders: set[Path | None] = set()  # Where the kernels so far are cached. None means nowhere.
on_first_miss: list[Callable[[], None]] = []  # Called before a kernel is compiled for a cache.


def kernel(signature: str, **options: Any) -> Callable[[F], F]:
    """Compiles the decorated function now. In `signature`, `{real}` is float32 and float64."""
    signatures = sorted({signature.format(real=real) for real in ("f4", "f8")})

    def compile_now(function: F) -> F:
        settings = {**_OPTIONS, **options}
        for open_cache in (ReadOnlyCache, functools.partial(Cache, on_miss=_missed)):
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


def linked(compiled: F) -> F:
    """Returns a kernel for other kernels to call through a symbol. Given the kernel itself, numba
    would compile a copy of it into each caller, which takes seconds."""
    dispatcher: Any = compiled
    prefix = f"{compiled.__module__}.{compiled.__name__}"
    for kinds, result in dispatcher.overloads.items():
        address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        binding.add_symbol(f"{prefix}{kinds}", address)

    def call(typing_context: Any, *given: Any) -> Any:
        chosen = typing_context.resolve_overload(prefix, dispatcher.nopython_signatures, given, {})

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            values = zip(cgutils.unpack_tuple(builder, args[0]), given, chosen.args, strict=True)
            cast_values = [context.cast(builder, *each) for each in values]
            convention, kinds = context.call_conv, (chosen.return_type, chosen.args)
            function = cgutils.get_or_insert_function(
                builder.module, convention.get_function_type(*kinds), f"{prefix}{chosen.args}"
            )
            return convention.call_function(builder, function, *kinds, cast_values)[1]

        return chosen and (chosen.return_type(types.StarArgTuple.from_types(given)), generate)

    return cast(F, intrinsic(call))


def cpu_name() -> str:
    """Returns the kind of CPU that the kernels are compiled for."""
    return str(cpu_target.target_context.codegen().magic_tuple()[1])


def _missed() -> None:
    _announce()
    while on_first_miss:
        on_first_miss.pop()()


@functools.cache  # Says it once.
def _announce() -> None:
    log.info(
        "compiling the kernels for this CPU (%s), which takes up to a minute; "
        "`aiops compile` does that ahead",
        cpu_name(),
    )
