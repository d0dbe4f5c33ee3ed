"""The command line of `aiops compile`."""

from __future__ import annotations

import importlib
import os
import pkgutil
import signal
from collections.abc import Sequence
from pathlib import Path

from aiops.arguments import Parser
from aiops.errors import Error


def main(argv: Sequence[str], prog: str) -> int:
    Parser(
        prog=prog,
        description="Compile the kernels now, as when building a container image, so that no "
        "server or trainer has to when it starts. $NUMBA_CACHE_DIR says where they are kept, and "
        "$NUMBA_CPU_NAME for which CPU they are.",
    ).parse_args(argv)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # LLVM would swallow the exception.
    from aiops.kernels import compiler

    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"aiops.kernels.{module.name}")
    if None in compiler.folders:
        raise Error(
            "the kernels could not be stored; set NUMBA_CACHE_DIR to a folder that this user can "
            "write to, here and wherever aiops runs"
        )
    folders = " and ".join(sorted(map(str, compiler.folders)))
    print(f"the kernels for the CPU {compiler.cpu_name()!r} are in {folders}")
    if "NUMBA_CPU_NAME" not in os.environ:
        print(
            "Another model of CPU will compile its own. For one build that serves many, set "
            "NUMBA_CPU_NAME (such as x86-64-v3) and an empty NUMBA_CPU_FEATURES, here and there."
        )
    return 0
