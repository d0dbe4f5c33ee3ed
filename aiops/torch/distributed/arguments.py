"""Reads the several forms in which torch and its users pass arguments to a process group."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp


@dataclass
class Options:
    op: Any = ReduceOp.SUM
    root: int = 0
    seconds: float | None = None  # In place of the group's timeout.
    is_async: bool = True


def options(*args: Any, **kwargs: Any) -> Options:
    """Takes one of torch's objects of options, or any of a root, an operation and a timeout."""
    found, timeout = Options(), None
    for given in (*args, *kwargs.values()):
        if isinstance(given, ReduceOp | ReduceOp.RedOpType):
            found.op = given
        elif isinstance(given, int):
            found.root = given
        elif isinstance(given, timedelta):
            timeout = given
        elif given is not None:
            found.op, found.root = (
                getattr(given, "reduceOp", found.op),
                getattr(given, "rootRank", 0),
            )
            found.is_async, timeout = getattr(given, "asyncOp", True), given.timeout
    if timeout is not None and timeout > timedelta(0):
        found.seconds = timeout.total_seconds()
    return found


def listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    """A group's methods also take one tensor in place of a list."""
    return [tensors] if isinstance(tensors, Tensor) else tensors


def nested(tensors: list[Any]) -> list[Any]:
    return [tensors] if not tensors or isinstance(tensors[0], Tensor) else tensors
