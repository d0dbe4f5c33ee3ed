"""Finds a PyTorch model's `state_dict()` among a checkpoint's parameters, without torch.

`aiops.torch` writes what this reads.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from aiops.checkpoint import datafile, disk
from aiops.checkpoint.content import (
    PARAMETER,
    Entry,
    Json,
    Layout,
    from_json,
    require_shape,
    to_json,
)
from aiops.checkpoint.reader import Reader
from aiops.errors import InvalidArgument
from aiops.protocol.model_layout import LAYOUT, UNTRAINED, Buffer, ModelLayout, prefixed
from wire import Array
from wire.dtypes import CODES

log = logging.getLogger(__name__)

_CODES = {dtype.name: code for dtype, code in CODES.items()}
_FLOAT8 = {
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


class Weight(NamedTuple):
    """A tensor to export. Its bytes are those of the rows `tensor` of `entry`, from `offset` on."""

    name: str
    layout: Layout
    entry: Entry
    tensor: str = "values"
    offset: int = 0
    stored_as: str | None = None  # A dtype that safetensors has and aiops has not.

    @classmethod
    def of(cls, name: str, entry: Entry) -> Weight:
        return cls(name, Layout(CODES[entry.parameter.dtype], entry.parameter.shape), entry)


class Model(NamedTuple):
    """A model's layout, and the names of the wrappers that share it."""

    owners: list[str]
    layout: ModelLayout


def optimizer_names(reader: Reader) -> list[str]:
    names = (entry.name.rpartition("/") for entry in reader.entries if entry.kind == PARAMETER)
    return [owner for owner, _, name in names if name == LAYOUT]


def read_all(reader: Reader) -> list[Model]:
    names = {entry.name for entry in reader.entries if entry.kind == PARAMETER}
    with disk.reading(reader.folder):
        stored = {name: _read_layout(reader, name) for name in optimizer_names(reader)}
        return shared(stored, names)


def shared(stored: Mapping[str, Json], names: Container[str] = ()) -> list[Model]:
    """Returns the models of these wrappers' layouts, in a job with these parameters."""
    owners: dict[str, list[str]] = {}
    for owner, fields in stored.items():
        owners.setdefault(to_json(fields), []).append(owner)
    return [Model(each, _merged(stored[each[0]], each, names)) for each in owners.values()]


def state_dict(reader: Reader, optimizers: Sequence[str]) -> list[Weight]:
    """The tensors of the model that these optimizers share, under their keys."""
    parameters = {entry.name: entry for entry in reader.entries if entry.kind == PARAMETER}

    def find(name: str) -> Entry:
        if name not in parameters:
            raise ValueError(f"it lacks {name!r}, which is part of the model")
        return parameters[name]

    with disk.reading(reader.folder):
        found = shared({name: _read_layout(reader, name) for name in optimizers}, parameters)
    if len(found) > 1:
        raise InvalidArgument(
            f"the optimizers {list(optimizers)} have different models; export one at a time"
        )
    layout = found[0].layout
    with disk.reading(reader.folder):
        weights = [
            _buffer(each, find(layout.packed))
            if isinstance(each, Buffer)
            else Weight.of(key, find(each.name))
            for key, each in layout.entries().items()
        ]
    if layout.unstored:
        log.warning("%s", layout.note_on_unstored())
    return weights


def read_bytes(reader: Reader, name: str, nbytes_max: float = math.inf) -> Array:
    """Returns one of the parameters of bytes that describe a model."""

    def wanted(entry: Entry) -> bool:
        return (entry.kind, entry.name) == (PARAMETER, name)

    with disk.reading(reader.folder):
        found = next(filter(wanted, reader.entries), None)
        if found is None or found.parameter.dtype != np.uint8:
            raise ValueError(f"{name!r} does not describe a model")
        if found.parameter.nbytes > nbytes_max:
            raise ValueError(f"{name!r} is too large to describe a model")
    parts = sorted(reader.parts(wanted), key=lambda part: part.start)
    return np.concatenate([np.empty(0, np.uint8), *(part.rows["values"] for part in parts)])


def _read_layout(reader: Reader, owner: str) -> Json:
    return from_json(
        read_bytes(reader, prefixed(owner, LAYOUT), datafile.HEADER_BYTES_MAX).tobytes()
    )


def _merged(fields: Json, owners: list[str], names: Container[str]) -> ModelLayout:
    """The owners' layouts differ only in format 1, where each knows just its own names."""
    layouts = [ModelLayout.from_fields(fields, owner, names) for owner in reversed(owners)]
    sources = {
        key: min(
            (each.parameters[key] for each in layouts),
            key=lambda each: each.name.endswith(UNTRAINED + each.key),
        )
        for key in layouts[0].parameters
    }
    return dataclasses.replace(layouts[0], parameters=sources)


def _buffer(buffer: Buffer, packed: Entry) -> Weight:
    name, dtype, shape, offset, _ = buffer
    require_shape(name, shape)
    if dtype not in _CODES and dtype not in _FLOAT8:
        raise ValueError(f"the buffer {name!r} has dtype {dtype!r}, which safetensors lacks")
    layout = Layout(_CODES.get(dtype, "u8"), shape)
    if not 0 <= offset <= packed.parameter.nbytes - layout.nbytes:
        raise ValueError(f"the buffer {name!r} lies outside {packed.name!r}")
    return Weight(name, layout, packed, offset=offset, stored_as=_FLOAT8.get(dtype))
