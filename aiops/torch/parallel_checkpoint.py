"""Puts the model of a `DataParallel`, which the servers do not hold, into `client.save()`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

import aiops
from aiops.protocol.model_layout import BUFFERS, LAYOUT, prefixed
from aiops.torch import buffers, state
from aiops.torch.buffers import PackedBuffers
from aiops.torch.structure import Structure, dtype_name


def values_of(model: nn.Module, name: str, with_parameters: bool) -> dict[str, Tensor]:
    """The model's layout and buffers, and perhaps parameters, by their names in a checkpoint."""
    structure, packed = Structure(model), prefixed(name, BUFFERS)
    sources = {
        p: state.source_of(prefixed(name, key), key, p) for p, key in structure.names.items()
    }
    entries = buffers.repacked(buffers.lay_out(structure), persistent=True)
    layout = state.describe(structure, sources, entries, packed)
    return {
        **{source.name: param.detach() for param, source in sources.items() if with_parameters},
        packed: PackedBuffers(structure, entries).pack(),
        prefixed(name, LAYOUT): state.bytes_of(layout.to_json()),
    }


def take_loaded(client: aiops.BlockingClient, model: nn.Module, name: str) -> None:
    """Moves the model that `load()` has put on the servers, if any, into every trainer's."""
    if (layout := state.pull_layout(client, name)) is None:
        return
    structure = Structure(model)
    own = structure.keys.parameters
    misfits = [
        key
        for key in sorted(own.keys() | layout.parameters.keys())
        if key not in own
        or key not in layout.parameters
        or not state.fits(layout.parameters[key], own[key])
    ]
    if layout.is_partial or not misfits:
        for key in layout.parameters.keys() - misfits:
            client.pull(layout.parameters[key].name, out=own[key])
        packed = PackedBuffers(structure, layout.buffers)
        client.pull(layout.packed, out=packed.packed)
        packed.unpack(keep_shapes=layout.is_partial)
    # Left on the servers, it would pass for the current model long after training has gone on.
    client.all_reduce(prefixed(name, LAYOUT), torch.zeros(1))
    if client.rank == client.leader:
        for each in (prefixed(name, LAYOUT), *state.stored_names(layout)):
            client.drop(each)
    client.all_reduce(prefixed(name, LAYOUT), torch.zeros(1))
    if misfits and not layout.is_partial:
        stored, param = layout.parameters.get(misfits[0]), own.get(misfits[0])
        theirs = "absent" if stored is None else f"{stored.dtype} of shape {stored.shape}"
        ours = "absent" if param is None else f"{dtype_name(param)} of shape {(*param.shape,)}"
        raise aiops.Mismatch(
            f"the parameter {misfits[0]!r} is {theirs} in the checkpoint, and {ours} in the "
            "model, which is unchanged; build the model as it was saved, or pass strict=False to "
            "load()"
        )
