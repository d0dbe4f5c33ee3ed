"""What a launcher has told this process through its environment."""

from __future__ import annotations

import os

from aiops.errors import InvalidArgument


def rank() -> int | None:
    return _integer("RANK")


def world_size() -> int | None:
    return _integer("WORLD_SIZE")


def can_host(world_size: int | None) -> bool:
    """Whether so many trainers can start servers of their own, and find them."""
    return world_size == 1


def _integer(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise InvalidArgument(f"{variable} must be an integer, got {text!r}") from None
