"""Where each entry of a PyTorch model's `state_dict()` is among a job's parameters.

`aiops.torch` stores this beside the weights, and an export reads it without torch.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiops.errors import Mismatch
from wire.frames import field, items

LAYOUT, BUFFERS, UNTRAINED = "torch:layout", "torch:buffers", "untrained:"
VERSION = "torch:version"  # Counts the changes of the layout.
FORMAT = 2
_SHOWN = 8  # Keys in a message.


class Source(NamedTuple):
    """The parameter on the servers that holds a model's parameter."""

    name: str
    key: str  # The name without its prefixes. It stays when the model renames the parameter.
    dtype: str | None = None  # Format 1 records neither.
    shape: tuple[int, ...] | None = None


class Buffer(NamedTuple):
    """A buffer, whose bytes begin at offset `at` of the packed ones."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    at: int
    persistent: bool = True


@dataclass(frozen=True)
class ModelLayout:
    """Says for each key of `state_dict()` which parameter of the job has its value."""

    parameters: dict[str, Source]
    buffers: tuple[Buffer, ...]
    packed: str  # The parameter that holds the bytes of all buffers.
    unstored: tuple[str, ...]
    is_partial: bool = False  # A warm start has left it, so a model takes of it what fits.
    # The checksums of the frozen weights that are left off the servers, by their keys.
    frozen: dict[str, str] = dataclasses.field(default_factory=dict)

    def entries(self) -> dict[str, Source | Buffer]:
        """The parameters and persistent buffers, by their keys."""
        return {**self.parameters, **{each.name: each for each in self.buffers if each.persistent}}

    def to_json(self) -> bytes:
        fields: dict[str, Any] = {
            "format": FORMAT,
            "parameters": {key: source._asdict() for key, source in self.parameters.items()},
            "buffers": [buffer._asdict() for buffer in self.buffers],
            "packed": self.packed,
            "unstored": self.unstored,
        }
        if self.frozen:
            fields["frozen"] = self.frozen
        return json.dumps(fields | ({"partial": True} if self.is_partial else {})).encode()

    @classmethod
    def from_fields(cls, fields: dict[str, Any], owner: str, names: Container[str]) -> ModelLayout:
        """Reads the layout of the wrapper named `owner`, in a job that has these `names`."""
        if (version := field(fields, "format", int)) not in (1, FORMAT):
            raise ValueError(
                f"{prefixed(owner, LAYOUT)!r} has format {version}, and this release reads up to "
                f"{FORMAT}; upgrade aiops"
            )
        entries = field(fields, "parameters", dict)
        if version == 1:
            sources = {key: _format_1(field(entries, key, str), owner, names) for key in entries}
        else:
            sources = {key: _source(field(entries, key, dict)) for key in entries}
        frozen = field(fields, "frozen", dict) if "frozen" in fields else {}
        return cls(
            sources,
            tuple(map(_buffer, items(fields, "buffers", dict))),
            prefixed(owner, BUFFERS) if version == 1 else field(fields, "packed", str),
            tuple(items(fields, "unstored", str)),
            fields.get("partial") is True,
            {key: field(frozen, key, str) for key in frozen},
        )

    def require_frozen(self, own: Mapping[str, str], where: str) -> None:
        """Raises if one of these checksums is not that of the same key here."""
        if keys := [key for key in own if self.frozen.get(key, own[key]) != own[key]]:
            more = f" (and {len(keys) - 1} more differ)" if len(keys) > 1 else ""
            raise Mismatch(
                f"the frozen weight {keys[0]!r} is {own[keys[0]]} on this trainer, and "
                f"{self.frozen[keys[0]]} {where}{more}. With store_frozen=False the servers lack "
                "it, so give every trainer the same values, before the model is wrapped"
            )

    def note_on_unstored(self) -> str:
        """What to tell somebody who reads the model, if it has unstored keys."""
        more = f" and {len(self.unstored) - _SHOWN} more" if len(self.unstored) > _SHOWN else ""
        shown = list(self.unstored[:_SHOWN])
        return f"the servers do not hold {shown!r}{more} of this model; load with strict=False"


def prefixed(owner: str, name: str) -> str:
    """The name on the servers of something that belongs to the wrapper named `owner`."""
    return f"{owner}/{name}" if owner else name


def is_bookkeeping(name: str) -> bool:
    """Says whether a wrapper rewrites this parameter by itself after a checkpoint is loaded."""
    return name.rpartition("/")[2].partition("#")[0] in (VERSION, BUFFERS)


def _format_1(key: str, owner: str, names: Container[str]) -> Source:
    trained = prefixed(owner, key)
    return Source(trained if trained in names else prefixed(owner, UNTRAINED + key), key)


def _source(fields: dict[str, Any]) -> Source:
    name, key, dtype = (field(fields, each, str) for each in ("name", "key", "dtype"))
    return Source(name, key, dtype, tuple(items(fields, "shape", int)))


def _buffer(fields: dict[str, Any]) -> Buffer:
    return Buffer(
        field(fields, "name", str),
        field(fields, "dtype", str),
        tuple(items(fields, "shape", int)),
        field(fields, "at", int),
        fields.get("persistent") is not False,
    )
