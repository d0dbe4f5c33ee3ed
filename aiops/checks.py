"""Checks of plain arguments, with the same words wherever they are made."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from aiops.errors import InvalidArgument, InvalidType, LimitExceeded

NAME_BYTES_MAX = 1024
_NAMES_SHOWN = 8


def number(what: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """A finite float that is at least zero."""
    if type(value) is not float:
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise InvalidType(f"{what} must be a number, got {type(value).__name__}")
        try:
            value = float(value)
        except OverflowError:
            value = math.inf
    if not 0 <= value < below or (positive and value == 0):
        lowest = "above 0" if positive else "at least 0"
        highest = "finite" if below == math.inf else f"below {below:g}"
        raise InvalidArgument(f"{what} must be {lowest} and {highest}, got {value!r}")
    return float(value)


def integer(what: str, value: Any, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidType(f"{what} must be an integer, got {type(value).__name__}")
    result = operator.index(value)
    if not lowest <= result <= highest:
        raise InvalidArgument(f"{what} must be from {lowest} to {highest}, got {result}")
    return result


def flag(what: str, value: object) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, np.bool_):
        raise InvalidType(f"{what} must be True or False, got {type(value).__name__}")
    return bool(value)


def choice(what: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgument(f"{what} must be one of {', '.join(choices)}; got {value!r}")
    return value


def settings(what: str, given: Collection[str], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            raise InvalidType(f"{what} has no setting {key!r}; it has {', '.join(known)}")


def name(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidType(f"{what} must be a string, got {type(value).__name__}")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise InvalidArgument(f"{what} must be valid Unicode, got {value!r}") from None
    if not size:
        raise InvalidArgument(f"{what} must not be empty")
    if size > NAME_BYTES_MAX:
        raise LimitExceeded(f"{what} has {size} bytes and the limit is {NAME_BYTES_MAX}")
    return str(value)


def names(doing: str, given: Any) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InvalidType(f"{doing} takes a list of names, got {type(given).__name__}")
    return [name("a parameter's name", each) for each in given]


def mapping(doing: str, of: str, given: Any) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        raise InvalidType(f"{doing} takes a dict of {of}, got {type(given).__name__}")
    return given


def features(doing: str, given: Any) -> list[tuple[Any, Any]]:
    """The pairs of a table's name and its ids that make a batch."""
    pairs = [*given.items()] if isinstance(given, Mapping) else given
    if not isinstance(pairs, list | tuple) or not pairs:
        raise InvalidType(
            f"{doing} takes a dict of tables' names and ids, or a list of such pairs, with at "
            f"least one entry; got {type(given).__name__}"
        )
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidType(f"{doing} takes pairs (name, ids), got {type(pair).__name__}")
    return [*pairs]


def some(names: Collection[str]) -> str:
    """Lists the first few, for a message."""
    shown, more = ", ".join(map(repr, [*names][:_NAMES_SHOWN])), len(names) - _NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown or "none"
