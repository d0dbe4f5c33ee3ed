"""`ParallelExecutor` runs a function as several local trainers, as `aiops run` does a script."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

from aiops import checks
from aiops.client import connect_blocking
from aiops.errors import Error, InvalidArgument, InvalidType
from aiops.launch import signals, trainers
from aiops.launch.devices import resolve
from aiops.launch.local import PROCESSES_MAX, LocalServers, local_servers, servers_for
from aiops.spawn import import_path

T = TypeVar("T")


class TrainerTraceback(Exception):
    """The cause of an exception that a trainer raised: the traceback that it had there."""


class ParallelExecutor:
    """Runs one replica of a training function on each device, in a process of its own.

    A device is "cpu", or a GPU as 0 or "cuda:0". Each trainer sees only its own, as "cuda".
    With `replicas=2` the run outlives the loss of one of its servers, of which there are then 3
    by default, and else 1.
    """

    def __init__(
        self, devices: Iterable[object], *, servers: int | None = None, replicas: int | None = None
    ) -> None:
        if isinstance(devices, str | bytes) or not isinstance(devices, Iterable):
            raise InvalidType(f"devices must be a list such as [0, 1] or ['cpu'], got {devices!r}")
        devices = list(devices)
        checks.integer("the number of devices", len(devices), 1, PROCESSES_MAX)
        if servers is not None:
            servers = checks.integer("servers", servers, 1, PROCESSES_MAX)
        self._servers, self._replicas = servers_for(servers, replicas), replicas
        self._gpus = resolve(devices)

    def run(
        self,
        function: Callable[..., Coroutine[Any, Any, T] | T],
        /,
        *args: Any,
        save: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> list[T]:
        """Calls `function(*args, **kwargs)` on each trainer, and returns the results by rank.

        In it, `aiops.connect()` and the PyTorch wrappers need no arguments. The first exception
        stops all trainers and is raised here. `save` names a folder for a checkpoint of the job
        "default", which is taken from the servers once all have finished.
        """
        from aiops.launch import calls  # Only here is multiprocessing worth loading.

        if not callable(function):
            raise InvalidType(f"run() needs a function, got {type(function).__name__}")
        if save is not None:
            save = _writable(save)
        with contextlib.ExitStack() as stack:
            call = stack.enter_context(tempfile.TemporaryFile())
            outcomes = [stack.enter_context(tempfile.TemporaryFile()) for _ in self._gpus]
            arguments = calls.write_call(call, function, args, kwargs)
            servers = stack.enter_context(local_servers(self._servers))
            stack.enter_context(signals.deferred())  # A stop signal waits for `save` too.
            replicas = [
                trainers.Trainer(
                    [*arguments, str(outcome.fileno())],
                    environment | import_path(),
                    [call.fileno(), outcome.fileno()],
                )
                for outcome, environment in zip(
                    outcomes, servers.environments(self._gpus, self._replicas), strict=True
                )
            ]
            if (failure := trainers.run(replicas)) is not None:
                _raise_first(failure, outcomes)
            for rank, outcome in enumerate(outcomes):
                if not os.fstat(outcome.fileno()).st_size:
                    raise Error(f"the trainer of rank {rank} exited before its function returned")
            results = [calls.read_outcome(outcome) for outcome in outcomes]
            if save is not None:
                _save(servers, save, results)
            return results


def _raise_first(failure: trainers.Failure, outcomes: Sequence[IO[bytes]]) -> NoReturn:
    from aiops.launch import calls

    raised = {}
    for rank, file in enumerate(outcomes):
        with contextlib.suppress(Exception):  # It was stopped before or while it wrote.
            if isinstance(outcome := calls.read_outcome(file), calls.Raised):
                raised[rank] = outcome
    if failure.rank not in raised:
        raise Error(str(failure))
    # The first to raise need not be the first to exit.
    rank = min(raised, key=lambda rank: raised[rank].when)
    cause = TrainerTraceback(f"in the trainer of rank {rank}\n{raised[rank].traceback.rstrip()}")
    raise raised[rank].error() from cause


def _writable(path: str | os.PathLike[str]) -> Path:
    """Checks the checkpoint's folder up front, so that a bad path does not waste the training."""
    from aiops.checkpoint import disk

    folder = disk.absolute(path)
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InvalidArgument(
            f"cannot save to {os.fspath(path)!r}: {str(existing)!r} is not a writable folder"
        )
    return folder


def _save(servers: LocalServers, path: str | os.PathLike[str], results: list[Any]) -> None:
    try:
        with connect_blocking(servers.addresses, token=servers.token, readonly=True) as reader:
            if not reader.names():
                raise InvalidArgument(
                    "there is nothing to save: the servers have no parameter of the job 'default'. "
                    "With DataParallel the model stays in the trainers, so return its state_dict()"
                )
            reader.save(path)
    except Error as error:
        vars(error)["results"] = results
        error.add_note("The trainers' results are in this exception's `results`.")
        raise
