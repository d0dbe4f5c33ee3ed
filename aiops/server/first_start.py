"""Loads a server's code. Where its kernels have to be compiled, a second process does some."""

from __future__ import annotations

import contextlib
import importlib
import os
import subprocess
import sys

from aiops.spawn import child_environment

_OWN = "aiops.kernels.blocks", "aiops.kernels.codecs", "aiops.server.service"
# These take about as long, and do not wait for the others. The helper ends with its input.
_HELPER = """
import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
import aiops.kernels.table_rows, aiops.kernels.routing
"""


def load() -> None:
    """The helper's kernels come through the cache. Any that it has not stored are compiled here."""
    from aiops.kernels import compiler

    with contextlib.ExitStack() as helpers:

        def start_helper() -> None:
            command, quiet = [sys.executable, "-P", "-c", _HELPER], subprocess.DEVNULL
            with contextlib.suppress(OSError):
                helper = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=quiet,
                    stderr=quiet,
                    env=child_environment(),
                )
                helpers.enter_context(helper)
                helpers.callback(helper.kill)

        if len(os.sched_getaffinity(0)) > 1:
            compiler.on_first_miss.append(start_helper)
            helpers.callback(compiler.on_first_miss.clear)
        for module in _OWN:
            importlib.import_module(module)
