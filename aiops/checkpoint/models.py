"""Finds a PyTorch model's `state_dict()` among a checkpoint's parameters, without torch.

`aiops.torch` writes what this reads.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aiops.checkpoint import datafile, disk
from aiops.checkpoint.content import PARAMETER, Entry, Json, Layout, from_json, require_shape
from aiops.checkpoint.reader import Reader
from aiops.errors import InvalidArgument
from aiops.protocol.model_layout import LAYOUT, UNTRAINED, Buffer, ModelLayout, prefixed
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


def optimizer_names(reader: Reader) -> list[str]:
    names = (entry.name.rpartition("/") for entry in reader.entries if entry.kind == PARAMETER)
    return [owner for owner, _, name in names if name == LAYOUT]


def state_dict(reader: Reader, optimizers: Sequence[str]) -> list[Weight]:
    """The tensors of the model that these optimizers share, under their keys."""
    parameters = {entry.name: entry for entry in reader.entries if entry.kind == PARAMETER}

    def find(name: str) -> Entry:
        if name not in parameters:
            raise ValueError(f"it lacks {name!r}, which is part of the model")
        return parameters[name]

    with disk.reading(reader.folder):
        stored = [_read_layout(reader, prefixed(name, LAYOUT)) for name in optimizers]
    if any(other != stored[0] for other in stored):
        raise InvalidArgument(
            f"the optimizers {list(optimizers)} have different models; export one at a time"
        )
    with disk.reading(reader.folder):
        # They differ only in format 1, where each optimizer knows just its own names.
        layouts = [ModelLayout.from_fields(stored[0], name, parameters) for name in optimizers]
        layout, weights = layouts[-1], []
        for key in layout.parameters:
            sources = [each.parameters[key] for each in reversed(layouts)]
            source = min(sources, key=lambda each: each.name.endswith(UNTRAINED + each.key))
            weights.append(Weight.of(key, find(source.name)))
        weights += [
            _buffer(each, find(layout.packed)) for each in layout.buffers if each.persistent
        ]
    if layout.unstored:
        unstored = list(layout.unstored)
        log.warning("the servers do not hold %r of this model; load with strict=False", unstored)
    return weights


def _read_layout(reader: Reader, name: str) -> Json:
    def wanted(entry: Entry) -> bool:
        return (entry.kind, entry.name) == (PARAMETER, name)

    found = next(filter(wanted, reader.entries), None)
    if found is None or found.parameter.dtype != np.uint8:
        raise ValueError(f"{name!r} does not describe a model")
    if found.parameter.nbytes > datafile.HEADER_BYTES_MAX:
        raise ValueError(f"{name!r} is too large to describe a model")
    parts = sorted(reader.parts(wanted), key=lambda part: part.start)
    return from_json(b"".join(part.rows["values"].tobytes() for part in parts))


def _buffer(buffer: Buffer, packed: Entry) -> Weight:
    name, dtype, shape, offset, _ = buffer
    require_shape(name, shape)
    if dtype not in _CODES and dtype not in _FLOAT8:
        raise ValueError(f"the buffer {name!r} has dtype {dtype!r}, which safetensors lacks")
    layout = Layout(_CODES.get(dtype, "u8"), shape)
    if not 0 <= offset <= packed.parameter.nbytes - layout.nbytes:
        raise ValueError(f"the buffer {name!r} lies outside {packed.name!r}")
    return Weight(name, layout, packed, offset=offset, stored_as=_FLOAT8.get(dtype))
