"""Gives every trainer of a `DataParallel` the leader's parameters and buffers, matched by name."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import aiops
from aiops.errors import RootLeft
from aiops.protocol.model_layout import Buffer
from aiops.torch import buffers, state, sync_batch_norm
from aiops.torch.buffers import PackedBuffers
from aiops.torch.structure import Structure, dtype_name

T = TypeVar("T")


class Replicas:
    """Persistent buffers travel in every step. The others, and the description of them all,
    travel only after some trainer has reported a change."""

    def __init__(self, model: nn.Module, client: aiops.BlockingClient, name: str) -> None:
        self.model, self._client, self.name = model, client, name
        self.structure = Structure(model)
        self.parameters: dict[str, Tensor] = {}  # In the leader's order.
        self._kinds: dict[Tensor, tuple[torch.Size, torch.dtype]] = {}
        self._agreed: list[object] | None = None
        self._layout: tuple[Buffer, ...] = ()
        self.caches: set[str] = set()
        self._use(self.structure, ())

    def rescan(self) -> bool:
        """Walks the model again, and says whether `agree_on_parameters()` is due."""
        if (now := Structure(self.model)).parameter_signature != self._agreed:
            self.structure = now
            return True
        self.structure.lazy = now.lazy
        return False

    def agree_on_parameters(self) -> None:
        """Gives each parameter that is new on any trainer the leader's value. All must call it."""
        client, structure = self._client, self.structure
        self.link_layers()
        own = {name: [dtype_name(p), [*p.shape]] for name, p in structure.parameters.items()}
        self._require_same(own, leaders := self._from(None, "parameters", own))
        names: dict[Tensor, str] = {}
        for name in leaders:
            names.setdefault(structure.parameters[name], name)
        kinds = {param: (param.shape, param.dtype) for param in names}
        is_new = torch.tensor([self._kinds.get(p) != kinds[p] for p in names], dtype=torch.uint8)
        client.all_reduce(f"{self.name}/new", is_new, "max")
        for (param, name), wanted in zip(names.items(), is_new.tolist(), strict=True):
            if wanted:
                self._broadcast(name, param)
        self.parameters = {name: param for param, name in names.items()}
        self._kinds, self._agreed = kinds, structure.parameter_signature

    def link_layers(self) -> None:
        sync_batch_norm.link(self._client, self.name, self.structure, lock_step=True)

    def agreement(self) -> dict[str, Any]:
        """What `assume()` needs on a trainer that has missed the agreements so far."""
        layout = [tuple(entry) for entry in self._layout]
        return {"order": [*self.parameters], "layout": layout, "caches": self.caches}

    def assume(self, agreement: dict[str, Any] | None = None) -> None:
        """Takes the model as it is for the one that all trainers have, without any collective."""
        self.structure = structure = Structure(self.model)
        own, names = structure.parameters, dict[Tensor, str]()
        for name in [*(agreement["order"] if agreement else ()), *sorted(own)]:
            if name in own:
                names.setdefault(own[name], name)
        self.parameters = {name: param for param, name in names.items()}
        self._kinds = {param: (param.shape, param.dtype) for param in names}
        self._agreed = structure.parameter_signature
        if agreement is None:
            self._use(structure, buffers.lay_out(structure))
        else:
            self.caches = set(agreement["caches"])
            self._use(structure, tuple(Buffer(*entry) for entry in agreement["layout"]))

    def buffers_have_changed(self) -> bool:
        """Says whether the broadcast of `buffers` is not enough to make this trainer's equal."""
        if Structure(self.model).buffer_signature != self._buffer_signature:
            return True
        return bool(self._others) and not torch.equal(self._others.pack(), self._others_agreed)

    def agree_on_buffers(self) -> None:
        """Gives every buffer the leader's shape and value. All must call it."""
        structure = Structure(self.model)
        self.caches |= buffers.resized_caches(self._layout, buffers.lay_out(structure))
        entries = self._from(None, "layout", buffers.lay_out(structure, self.caches))
        layout = tuple(Buffer(n, dtype, (*shape,), *rest) for n, dtype, shape, *rest in entries)
        packed = PackedBuffers(structure, layout)
        self._broadcast("all buffers", packed.pack())
        packed.unpack()
        self._use(Structure(self.model), layout)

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
        client.all_reduce(f"{self.name}/differences", rank, "max")
        if rank >= 0:
            fault = [f"{name!r} is {described(own.get(name))}" for name in differing[:1]]
            fault += [described(leaders.get(name)) for name in differing[:1]]
            theirs, expected = self._from(int(rank), "difference", fault)
            raise aiops.Mismatch(
                f"the parameter {theirs} on rank {int(rank)}, and {expected} on rank "
                f"{client.leader}; build the same model on all"
            )

    def _from(self, root: int | None, what: str, value: object) -> Any:
        """The value that rank `root`, or for None the leader, has given."""
        name, text = f"{self.name}/{what}:", json.dumps(value)
        attempts = None if root is None else 1  # Only a leader has a successor.
        return json.loads(retried(self._client, name, lambda s: text_from(s, root, text), attempts))

    def _broadcast(self, what: str, tensor: Tensor) -> None:
        """From the leader, or from the next if that one dies half-way."""
        while True:
            with contextlib.suppress(RootLeft):
                return self._client.broadcast(f"{self.name}/{what}", tensor, root=None)


def retried(
    client: aiops.BlockingClient,
    name: str,
    run: Callable[[aiops.BlockingSeries], T],
    attempts: int | None = None,
) -> T:
    """Runs a series to its end, and again among the rest whenever a broadcast's root has died."""
    while True:
        series = client.open_series(name)
        try:
            result = run(series)
            series.end()
            series.wait()
            return result
        except RootLeft:
            drain(series)
            if attempts is not None and not (attempts := attempts - 1):
                raise
        except BaseException as error:
            if not isinstance(error, aiops.Error):  # The others would wait for the rest.
                client.close()
            raise


def drain(series: aiops.BlockingSeries) -> None:
    """Ends a series and waits for it, whatever has become of its broadcasts."""
    series.end()
    while True:
        with contextlib.suppress(RootLeft):
            return series.wait()


def text_from(series: aiops.BlockingSeries, root: int | None, text: str) -> str:
    """The text that rank `root` has given, which is not empty."""
    own = text.encode()
    series.wait(series.broadcast(size := torch.tensor([len(own)], device="cpu"), root))
    data = state.bytes_of(own if len(own) == size else bytes(int(size)))
    series.wait(series.broadcast(data, root))
    return data.numpy().tobytes().decode()


def described(kind: list[Any] | None) -> str:
    return "absent" if kind is None else f"{kind[0]} of shape {tuple(kind[1])}"
