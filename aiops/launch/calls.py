"""Hands a function call to a child process, and its outcome back.

Both are pickled, into anonymous temporary files that only a parent and its children have open.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import mmap
import multiprocessing.spawn
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import IO, Any

from aiops.errors import Error, InvalidArgument, InvalidType

_importing_main = False


@dataclass(frozen=True)
class Raised:
    """An exception that the function raised in a child process."""

    when: float
    summary: str
    traceback: str
    pickled: bytes

    def error(self) -> BaseException:
        """Returns the child's exception, or a stand-in if it cannot be rebuilt here."""
        with contextlib.suppress(Exception):
            if isinstance(error := pickle.loads(self.pickled), BaseException):
                return error
        return Error(self.summary)


class _Pickler(pickle.Pickler):
    """Notes whether anything that it pickles is defined in the main script."""

    needs_main: str | None = None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            self.needs_main = value.__qualname__
        return NotImplemented


def write_call(file: IO[bytes], function: Callable[..., Any], args: Any, kwargs: Any) -> list[str]:
    """Writes a call to `file`, and returns the interpreter arguments of a child that makes it.

    The caller appends one more argument: the descriptor of the file for the outcome.
    """
    if _importing_main:
        raise InvalidArgument(
            "each trainer imports the main script, and that called run() again; put the call "
            'under `if __name__ == "__main__":`'
        )
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    try:
        pickler.dump((function, args, kwargs))
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise InvalidType(
            f"the function and its arguments cannot be sent to another process ({error}); define "
            "it at the top level of a module, and pass it plain data"
        ) from error
    start = file.tell()
    main = _main_module(pickler.needs_main) if pickler.needs_main else {}
    pickle.dump({"sys_argv": sys.argv, **main}, file)
    file.flush()
    return ["-P", "-c", f"from {__name__} import serve; serve()", str(file.fileno()), str(start)]


def read_outcome(file: IO[bytes]) -> Any:
    """Returns what the child wrote: the function's result, or a `Raised`."""
    file.seek(0)
    return pickle.load(file)


def serve() -> None:
    """Makes the call in the child process, and writes its outcome."""
    call, start, outcome = map(int, sys.argv[1:])
    with open(outcome, "wb") as file:
        try:
            result = _call(call, start)
            try:
                file.write(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
            except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
                raise InvalidType(
                    f"the function's result cannot be sent back ({error}); return plain data"
                ) from None
        except Exception as error:
            pickle.dump(_raised(error), file)
            sys.exit(1)


def _call(descriptor: int, start: int) -> Any:
    global _importing_main
    # Mapped, because all ranks share the descriptor's offset.
    with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as data:
        _importing_main = True
        multiprocessing.spawn.prepare(pickle.loads(data[start:]))
        function, args, kwargs = pickle.loads(data)
        _importing_main = False
    os.close(descriptor)
    result = function(*args, **kwargs)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _raised(error: Exception) -> Raised:
    when, pickled = time.monotonic(), b""
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    return Raised(when, summary, "".join(traceback.format_exception(error)), pickled)


def _main_module(needed_for: str) -> dict[str, str]:
    main = sys.modules["__main__"]
    name, path = getattr(main.__spec__, "name", "__main__"), getattr(main, "__file__", "")
    if name.rpartition(".")[2] != "__main__":
        return {"init_main_from_name": name}
    if not os.path.isfile(path):
        raise InvalidType(
            f"{needed_for} is defined in an interactive session, where the trainers cannot import "
            "it; move it to a file"
        )
    return {"init_main_from_path": path}
