"""Gives every trainer of a `DataParallel` the leader's parameters and buffers, matched by name."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor, nn

import aiops
from aiops.protocol.model_layout import Buffer
from aiops.torch import buffers, state, sync_batch_norm
from aiops.torch.buffers import PackedBuffers
from aiops.torch.structure import Structure, dtype_name


class Replicas:
    """Persistent buffers travel in every step. The others, and the description of them all,
    travel only after some trainer has reported a change."""

    def __init__(self, model: nn.Module, client: aiops.BlockingClient, name: str) -> None:
        self._model, self._client, self._name = model, client, name
        self.structure = Structure(model)
        self.parameters: dict[str, Tensor] = {}  # In the leader's order.
        self._kinds: dict[Tensor, tuple[torch.Size, torch.dtype]] = {}
        self._agreed: list[object] | None = None
        self._layout: tuple[Buffer, ...] = ()
        self._caches: set[str] = set()
        self._use(self.structure, ())

    def rescan(self) -> bool:
        """Walks the model again, and says whether `agree_on_parameters()` is due."""
        if (now := Structure(self._model)).parameter_signature != self._agreed:
            self.structure = now
            return True
        self.structure.lazy = now.lazy
        return False

    def agree_on_parameters(self) -> None:
        """Gives each parameter that is new on any trainer the leader's value. All must call it."""
        client, structure = self._client, self.structure
        sync_batch_norm.link(client, self._name, structure, lock_step=True)
        own = {name: [dtype_name(p), [*p.shape]] for name, p in structure.parameters.items()}
        self._require_same(own, leaders := self._from(None, "parameters", own))
        names: dict[Tensor, str] = {}
        for name in leaders:
            names.setdefault(structure.parameters[name], name)
        kinds = {param: (param.shape, param.dtype) for param in names}
        is_new = torch.tensor([self._kinds.get(p) != kinds[p] for p in names], dtype=torch.uint8)
        client.all_reduce(f"{self._name}/new", is_new, "max")
        for (param, name), wanted in zip(names.items(), is_new.tolist(), strict=True):
            if wanted:
                client.broadcast(f"{self._name}/{name}", param, root=None)
        self.parameters = {name: param for param, name in names.items()}
        self._kinds, self._agreed = kinds, structure.parameter_signature

    def buffers_have_changed(self) -> bool:
        """Says whether the broadcast of `buffers` is not enough to make this trainer's equal."""
        if Structure(self._model).buffer_signature != self._buffer_signature:
            return True
        return bool(self._others) and not torch.equal(self._others.pack(), self._others_agreed)

    def agree_on_buffers(self) -> None:
        """Gives every buffer the leader's shape and value. All must call it."""
        structure = Structure(self._model)
        self._caches |= buffers.resized_caches(self._layout, buffers.lay_out(structure))
        entries = self._from(None, "layout", buffers.lay_out(structure, self._caches))
        layout = tuple(Buffer(n, dtype, (*shape,), *rest) for n, dtype, shape, *rest in entries)
        packed = PackedBuffers(structure, layout)
        self._client.broadcast(f"{self._name}/all buffers", packed.pack(), root=None)
        packed.unpack()
        self._use(Structure(self._model), layout)

    def _use(self, structure: Structure, layout: tuple[Buffer, ...]) -> None:
        self._layout, self._buffer_signature = layout, structure.buffer_signature
        self.buffers = PackedBuffers(structure, buffers.repacked(layout, persistent=True))
        self._others = PackedBuffers(structure, buffers.repacked(layout, persistent=False))
        self._others_agreed = self._others.pack().clone()

    def _require_same(self, own: dict[str, Any], leaders: dict[str, Any]) -> None:
        """Raises on every trainer, since the others would wait for one that raised alone."""
        client = self._client
        differing = sorted(name for name in own | leaders if own.get(name) != leaders.get(name))
        assert client.rank is not None
        rank = torch.tensor([client.rank if differing else -1])
        client.all_reduce(f"{self._name}/differences", rank, "max")
        if rank >= 0:
            fault = [f"{name!r} is {_described(own.get(name))}" for name in differing[:1]]
            fault += [_described(leaders.get(name)) for name in differing[:1]]
            theirs, expected = self._from(int(rank), "difference", fault)
            raise aiops.Mismatch(
                f"the parameter {theirs} on rank {int(rank)}, and {expected} on rank "
                f"{client.leader}; build the same model on all"
            )

    def _from(self, root: int | None, what: str, value: object) -> Any:
        """The value that rank `root`, or for None the leader, has given."""
        data = state.bytes_of(json.dumps(value).encode())
        size = torch.tensor([len(data)])
        self._client.broadcast(f"{self._name}/size of {what}", size, root=root)
        data = data if len(data) == size else torch.empty(int(size), dtype=torch.uint8)
        self._client.broadcast(f"{self._name}/{what}:", data, root=root)
        return json.loads(data.numpy().tobytes())


def _described(kind: list[Any] | None) -> str:
    return "absent" if kind is None else f"{kind[0]} of shape {tuple(kind[1])}"
