"""Which `ServerOptimizer` has which parameter, among those that share a client."""

from __future__ import annotations

import weakref

from torch import Tensor

import aiops
from aiops.torch.early import Slot


class Bindings:
    """A tensor can be the replica of one name only, so the latest optimizer takes it over."""

    def __init__(self) -> None:
        self.owners: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
        self._names_used: set[str] = set()
        self._bound: dict[Tensor, tuple[str, Slot]] = {}

    def claim_name(self, name: str | None) -> str:
        """A name is never used twice, since its state stays on the servers."""
        if name is None:
            numbers = (str(number) for number in range(2, len(self._names_used) + 2))
            name = next(each for each in ("", *numbers) if each not in self._names_used)
        if name in self._names_used:
            raise aiops.InvalidArgument(
                f"this client has had a ServerOptimizer with name={name!r} already; choose "
                "another, or leave it out"
            )
        self._names_used.add(name)
        return name

    def is_trained(self, param: Tensor) -> bool:
        return param in self._bound and self._bound[param][1].trained

    def bind(self, client: aiops.BlockingClient, owner: str, slot: Slot) -> None:
        if slot.param in self._bound:
            self._release(client, slot.param)
        client.register(slot.name, slot.param, slot.optimizer)
        slot.remember()
        self._bound[slot.param] = owner, slot

    def release_unowned(self, client: aiops.BlockingClient) -> None:
        """Lets go of the models of optimizers that no longer exist."""
        for param, (owner, _) in list(self._bound.items()):
            if owner not in self.owners:
                self._release(client, param)

    def _release(self, client: aiops.BlockingClient, param: Tensor) -> None:
        _, slot = self._bound.pop(param)
        client.unregister(slot.name)
        slot.taken_over, slot.sent, slot.snapshot = True, False, None


_by_client: weakref.WeakKeyDictionary[aiops.BlockingClient, Bindings] = weakref.WeakKeyDictionary()


def of(client: aiops.BlockingClient) -> Bindings:
    return _by_client.setdefault(client, Bindings())
