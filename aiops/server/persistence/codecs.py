"""Turns named tuples into maps and lists and back, under keys that are spelled out.

A field's name is never stored. So it can be renamed, and a field without a key fails at import.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Codec(Generic[T]):
    """Converts a `T` to what msgpack or JSON can store, and back."""

    def __init__(self, encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
        self.encode, self.decode = encode, decode


PLAIN: Codec[Any] = Codec(lambda value: value, lambda stored: stored)
TUPLE: Codec[Any] = Codec(list, tuple)


class Key(NamedTuple):
    """Where and how one field of a record is stored."""

    name: str | None  # With None, the keys of the field's own record join those of this one.
    codec: Codec[Any] = PLAIN
    optional: bool = False  # It is left out while it has its default, and may be missing.


def record(kind: type[T], /, **keys: str | Key) -> Codec[T]:
    """Stores a named tuple as a map."""
    spelled = {field: Key(key) if isinstance(key, str) else key for field, key in keys.items()}
    defaults = _defaults(kind, keys)

    def encode(value: T) -> dict[str, Any]:
        stored = {}
        for field, key in spelled.items():
            item = getattr(value, field)
            if key.name is None:
                stored.update(key.codec.encode(item))
            elif not (key.optional and _is_default(item, defaults[field])):
                stored[key.name] = key.codec.encode(item)
        return stored

    def decode(stored: dict[str, Any]) -> T:
        return kind(
            **{
                field: key.codec.decode(stored if key.name is None else stored[key.name])
                for field, key in spelled.items()
                if not key.optional or key.name in stored
            }
        )

    return Codec(encode, decode)


def row(kind: type[T], /, **codecs: Codec[Any]) -> Codec[T]:
    """Stores a named tuple as a list, in the order that is given here."""
    _defaults(kind, codecs)

    def decode(stored: list[Any]) -> T:
        pairs = zip(codecs.items(), stored, strict=True)
        return kind(**{field: codec.decode(item) for (field, codec), item in pairs})

    return Codec(lambda value: [c.encode(getattr(value, f)) for f, c in codecs.items()], decode)


def list_of(codec: Codec[T]) -> Codec[list[T]]:
    return Codec(
        lambda values: [*map(codec.encode, values)], lambda stored: [*map(codec.decode, stored)]
    )


def map_of(codec: Codec[T]) -> Codec[dict[Any, T]]:
    return Codec(
        lambda values: {key: codec.encode(value) for key, value in values.items()},
        lambda stored: {key: codec.decode(value) for key, value in stored.items()},
    )


def or_none(codec: Codec[T]) -> Codec[T | None]:
    return Codec(
        lambda value: None if value is None else codec.encode(value),
        lambda stored: None if stored is None else codec.decode(stored),
    )


def _is_default(item: object, default: object) -> bool:
    return type(item) is type(default) and item == default


def _defaults(kind: Any, spelled: dict[str, Any]) -> dict[str, Any]:
    """Returns a named tuple's defaults, after checking that exactly its fields are spelled."""
    if odd := spelled.keys() ^ set(kind._fields):
        raise TypeError(f"{kind.__name__} and its stored form differ in {sorted(odd)}")
    return dict(kind._field_defaults)
