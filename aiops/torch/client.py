"""The client that the wrappers use."""

from __future__ import annotations

import functools

import aiops


@functools.cache
def shared_client() -> aiops.BlockingClient:
    """This process's client, connected from the environment on first use and closed at exit."""
    return aiops.connect_blocking()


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


def is_eager(client: aiops.BlockingClient) -> bool:
    return isinstance(client.mode, aiops.Sync) and client.mode.eager


def is_local(client: aiops.BlockingClient) -> bool:
    """Says whether the mode runs optimizers on the trainer, and not on the servers."""
    return isinstance(client.mode, aiops.Geo | aiops.DiLoCo)
