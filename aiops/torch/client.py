"""The client that the wrappers use, or what table modules read in its place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch

import aiops
from aiops.protocol.modes import Mode

if torch.__version__ < "2.6":  # This text compares as a version.
    raise ImportError(f"aiops.torch needs torch 2.6 or newer, and found {torch.__version__}")

Readable: TypeAlias = aiops.BlockingClient | aiops.Weights

_reading_from = ContextVar[Readable | None]("what new table modules read", default=None)
_shared_options = ContextVar[dict[str, Any]]("how the shared client connects")


@functools.cache
def shared_client() -> aiops.BlockingClient:
    """This process's client, connected from the environment on first use and closed at exit."""
    return aiops.connect_blocking(**_shared_options.get({}))


def shared_client_in(mode: Mode, job: str) -> aiops.BlockingClient:
    """The shared client, which has this mode and job unless it was connected before."""
    token = _shared_options.set({"mode": mode, "job": job})
    try:
        return shared_client()
    finally:
        _shared_options.reset(token)


def has_shared_client() -> bool:
    return bool(shared_client.cache_info().currsize)


def trainer(client: aiops.BlockingClient | None) -> aiops.BlockingClient:
    if client is None:
        return shared_client()
    if not isinstance(client, aiops.BlockingClient):
        raise aiops.InvalidType(
            f"client must come from aiops.connect_blocking(), got {type(client).__name__}"
        )
    return client


@contextlib.contextmanager
def reading_from(source: Readable) -> Iterator[None]:
    """Table modules that are made inside it, and get no `client=`, read this mirror, opened
    checkpoint or client for good."""
    token = _reading_from.set(readable(source))
    try:
        yield
    finally:
        _reading_from.reset(token)


def readable(given: Readable | None) -> Readable:
    given = _reading_from.get() if given is None else given
    if given is not None and not isinstance(given, Readable):
        raise aiops.InvalidType(
            "weights are read from a client of aiops.connect_blocking(), a mirror, or what "
            f"aiops.checkpoint.open() returns; got {type(given).__name__}"
        )
    return shared_client() if given is None else given


def is_eager(client: aiops.BlockingClient) -> bool:
    return isinstance(client.mode, aiops.Sync) and client.mode.eager


def is_local(client: aiops.BlockingClient) -> bool:
    """Says whether the mode runs optimizers on the trainer, and not on the servers."""
    return isinstance(client.mode, aiops.Geo | aiops.DiLoCo)
