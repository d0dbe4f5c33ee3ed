"""A model's `state_dict()` as parameters of a job: writes it for a checkpoint, and reads it."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import aiops
from aiops.protocol.model_layout import LAYOUT, Buffer, ModelLayout, Source, prefixed
from aiops.torch import buffers
from aiops.torch.client import Readable, has_shared_client, readable
from aiops.torch.structure import Structure, dtype_name

log = logging.getLogger("aiops.torch")

DATA_PARALLEL = "DataParallel"  # The name of a client's first DataParallel.
_ATTEMPTS = 5


def pull_state_dict(client: Readable | None = None, name: str = "") -> dict[str, Tensor]:
    """The model that the wrapper of this `name` has on the servers, on the CPU and ready for
    `model.load_state_dict()`. In Sync and DiLoCo its weights are all of one step.

    `client` may be a mirror or an opened checkpoint. Without one it uses the shared client if this
    process has connected that, and otherwise connects as a reader.
    """
    if client is None and not has_shared_client():
        with aiops.connect_blocking(readonly=True) as reader:
            return pull_state_dict(reader, name)
    client = readable(client)
    for _ in range(_ATTEMPTS):
        if (layout := pull_layout(client, name)) is None:
            if name == "" and pull_layout(client, DATA_PARALLEL) is not None:
                return pull_state_dict(client, DATA_PARALLEL)
            raise aiops.UnknownName(
                f"there is no {prefixed(name, LAYOUT)!r} to read: no ServerOptimizer with "
                f"name={name!r} has registered, or a mirror or open() was given other names"
            )
        try:
            values = client.pull_all(stored_names(layout))
        except aiops.UnknownName:
            continue  # A layer was replaced meanwhile, and the new layout says where it is now.
        if layout.unstored:
            log.warning("%s", layout.note_on_unstored())
        state = {key: tensor_of(values[each.name]) for key, each in layout.parameters.items()}
        saved = [each for each in layout.buffers if each.persistent]
        packed = buffers.views(tensor_of(values[layout.packed]), saved)
        return state | {key: view.clone() for key, view in packed.items()}
    raise aiops.UnknownName(
        f"the job lacks a part of the model with name={name!r}; load a checkpoint, or step the "
        "optimizer if the model has just changed"
    )


def pull_layout(client: Readable, owner: str) -> ModelLayout | None:
    try:
        fields = json.loads(client.pull(prefixed(owner, LAYOUT)).tobytes())
    except aiops.UnknownName:
        return None
    try:
        return ModelLayout.from_fields(fields, owner, set(client.names()))
    except ValueError as error:
        raise aiops.Mismatch(str(error)) from None


def stored_names(layout: ModelLayout) -> list[str]:
    """The parameters of the job that hold the model's values."""
    return [*dict.fromkeys(source.name for source in layout.parameters.values()), layout.packed]


def describe(
    structure: Structure,
    sources: Mapping[Tensor, Source],
    entries: tuple[Buffer, ...],
    packed: str,
    frozen: dict[str, str] | None = None,
) -> ModelLayout:
    """`frozen` has the checksums of the weights that are left off the servers."""
    keys = structure.keys.parameters
    parameters = {key: sources[param] for key, param in keys.items() if param in sources}
    unstored = sorted([*structure.keys.others, *(keys.keys() - parameters.keys())])
    return ModelLayout(parameters, entries, packed, tuple(unstored), frozen=frozen or {})


def source_of(name: str, key: str, param: Tensor) -> Source:
    return Source(name, key, dtype_name(param), (*param.shape,))


def fits(source: Source, param: Tensor) -> bool:
    return source.shape is None or source == source_of(source.name, source.key, param)


def bytes_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def tensor_of(array: np.ndarray[Any, Any]) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
