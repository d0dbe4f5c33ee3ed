"""Which tensor is registered with a client under which name."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

import aiops
from aiops.protocol.model_layout import Source
from aiops.torch.client import is_local
from aiops.torch.edits import Edits
from aiops.torch.slots import Slot


class Wish(NamedTuple):
    """How a parameter should be registered."""

    name: str
    owner: str | None
    optimizer: aiops.Optimizer | None


class Registry:
    """A tensor can be the replica of one name only, so all of a client's optimizers share this."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self._client = client
        self.slots: dict[Tensor, Slot] = {}
        self.edits = Edits(client, self.slots)
        # Layout format 1 does not say whether another optimizer has newer values of these.
        self._maybe_outdated: set[Tensor] = set()

    def slots_of(self, params: Iterable[Tensor]) -> list[Slot]:
        return [slot for slot in map(self.slots.get, params) if slot is not None]

    def unfreeze(self) -> None:
        """Has the servers make room for the frozen parameters that have begun to train."""
        if slots := [slot for slot in self.slots.values() if slot.frozen and slot.trains]:
            self._client.unfreeze([slot.name for slot in slots])
            for slot in slots:
                slot.frozen = False

    def arrange(
        self, wishes: dict[Tensor, Wish], sources: dict[Tensor, Source], alike: Collection[Tensor]
    ) -> list[Slot]:
        """Registers exactly these parameters. One that has a source takes its value from there,
        one that only changes its name keeps its value, and a new one gets the leader's.
        Returns the new ones that had other values on this trainer. Those that all trainers have
        had `alike` without the servers are not new."""
        client, overwritten = self._client, []
        # In these modes, a quicker trainer may have trained them since.
        renamed = set() if isinstance(client.mode, aiops.Async | aiops.Geo) else set(alike)
        for param, slot in list(self.slots.items()):
            if (wish := wishes.get(param)) and wish.name == slot.name and slot.fits:
                slot.owner = wish.owner
                continue
            client.unregister(self.slots.pop(param).name)
            if wish and slot.fits:
                renamed.add(param)
        for param, wish in wishes.items():
            source = sources.get(param)
            is_elsewhere = source is not None and source.name != wish.name
            if param in self.slots and not is_elsewhere:
                continue
            if source is not None and source.shape is None and is_elsewhere:
                self._maybe_outdated.add(param)
            if source is not None and is_elsewhere:
                client.pull(source.name, out=param)
                if client.joined_late and wish.owner is None and wish.name not in client.names():
                    client.assign(wish.name, param, create=True)  # The leader never will.
            slot = self.slots.get(param) or Slot(wish.name, param, wish.owner, wish.optimizer)
            before = param.detach().clone()
            slot.register(client)
            self.slots[param] = slot
            if source is not None and source.shape is None and wish.owner is None:
                self._maybe_outdated.add(param)
            if not _equal(before, slot.memory):
                if is_elsewhere or (param in renamed and source is None):
                    self._restore(slot, before)
                elif param not in alike:
                    overwritten.append(slot)
        self.edits.remember()
        return overwritten

    def end_step(self, result: aiops.StepResult | None) -> None:
        self._maybe_outdated.clear()
        self.edits.end_step(result)

    def _restore(self, slot: Slot, value: Tensor) -> None:
        """Its name was on the servers already, with a value from an earlier time."""
        client = self._client
        if client.joined_late or (slot.owner is not None and slot.param in self._maybe_outdated):
            return
        if self.edits.count or not is_local(client):
            slot.memory.copy_(value)
        if self.edits.count:
            self.edits.assign(slot)


def _equal(a: Tensor, b: Tensor) -> bool:
    return bool(torch.isclose(a, b, rtol=0, atol=0, equal_nan=True).all())
