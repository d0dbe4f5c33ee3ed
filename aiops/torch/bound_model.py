"""A model's parameters and buffers as the servers know them, in any mode."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import aiops
from aiops.torch import bindings, state
from aiops.torch.anchors import is_anchor
from aiops.torch.buffers import PackedBuffers
from aiops.torch.early import Slot, is_eager, named


class BoundModel:
    """Apart from the optimizer, which frameworks subclass and whose attributes they copy."""

    def __init__(
        self,
        model: nn.Module,
        client: aiops.BlockingClient,
        name: str | None,
        groups: list[tuple[dict[str, Any], aiops.Optimizer | None]],
    ) -> None:
        self._model, self.client = model, client
        for group, _ in groups:
            self._require_in_model(group)
        self._bindings = bindings.of(client)
        if is_eager(client) and self._bindings.owners:
            raise aiops.InvalidArgument(
                "with eager=True a client can have only one ServerOptimizer, because any backward "
                "pass would update them all; delete the other, or use eager=False"
            )
        self._bindings.release_unowned(client)
        self.name = self._bindings.claim_name(name)
        self._names = state.Names(self.name)
        self._trained: dict[Tensor, Slot] = {}
        self._untrained: list[Slot] = []
        self._paused = False
        self._buffers_offered_at = client.step_count
        for group, optimizer in groups:
            self._register_group(group, optimizer)
        self._register_the_rest()
        self._bindings.owners[self.name] = self
        loaded = weakref.WeakMethod(self._loaded)
        client.on_load(lambda: (method := loaded()) and method())

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def flush(self) -> None:
        self._offer_buffers(now=True)
        self.client.flush()
        self._take_buffers()

    def _loaded(self) -> None:
        """The client has written the parameters, over any edit, and has dropped its gradients."""
        self._taken_buffers.copy_(self._agreed_buffers)
        self._buffers_offered_at = self.client.step_count
        self._adopt_buffers()
        for slot in (*self._trained.values(), *self._untrained):
            slot.sent = False
            if not slot.moved:
                slot.remember()

    def _require_in_model(self, group: dict[str, Any]) -> None:
        own = set(self._model.parameters())
        for param in group["params"]:
            if param not in own:
                raise aiops.InvalidArgument(
                    f"the optimizer has a parameter of shape {tuple(param.shape)} that is not in "
                    "the model; pass a module that holds them all, such as an nn.ModuleDict"
                )

    def _require_not_taken_over(self) -> None:
        if lost := [slot for slot in self._trained.values() if slot.taken_over]:
            raise aiops.InvalidArgument(
                f"a later ServerOptimizer has taken over {named(lost)}; step that one instead"
            )

    def _register_group(self, group: dict[str, Any], optimizer: aiops.Optimizer | None) -> None:
        names: dict[Tensor, str] = {param: name for name, param in self._model.named_parameters()}
        for param in [p for p in group["params"] if not is_anchor(p)]:
            slot = Slot(self._names.trained(names[param]), param, optimizer, trained=True)
            self._bind(slot)
            self._trained[param] = slot

    def _bind(self, slot: Slot) -> None:
        self._bindings.bind(self.client, self.name, slot)

    def _register_the_rest(self) -> None:
        client, names = self.client, self._names
        for name, param in self._model.named_parameters():
            if param in self._trained or is_anchor(param):
                continue
            if self._bindings.is_trained(param):  # By another optimizer, which keeps it.
                client.register(names.untrained(name), param.detach().clone())
                client.unregister(names.untrained(name))
            else:
                self._untrained.append(slot := Slot(names.untrained(name), param, None))
                self._bind(slot)
        self._buffers = PackedBuffers(self._model)
        self._agreed_buffers = self._buffers.pack().to("cpu", copy=True)
        self._taken_buffers = self._agreed_buffers.clone()
        client.register(names.buffers, self._agreed_buffers)
        self._adopt_buffers()
        client.register(names.layout, state.describe(self._model, self._buffers))

    def _offer_buffers(self, now: bool = False) -> None:
        """It waits for the servers, which a mode without lock-step must not do at every step."""
        client, mode = self.client, self.client.mode
        if not self._buffers or client.rank != client.lowest_rank:
            return
        period = getattr(mode, "every", getattr(mode, "max_merge", 1))
        if now or client.step_count + 1 - self._buffers_offered_at >= period:
            self._buffers_offered_at = client.step_count + (not now)
            if not torch.equal(packed := self._buffers.pack().cpu(), self._agreed_buffers):
                client.assign(self._names.buffers, packed)

    def _take_buffers(self) -> None:
        """Without lock-step they come late: the lowest rank has newer ones, and the others keep
        their own until fresh ones arrive."""
        client = self.client
        if isinstance(client.mode, aiops.Sync):
            self._adopt_buffers()
        elif not torch.equal(self._taken_buffers, self._agreed_buffers):
            self._taken_buffers.copy_(self._agreed_buffers)
            if client.rank != client.lowest_rank:
                self._adopt_buffers()

    def _adopt_buffers(self) -> None:
        if self._buffers:
            self._buffers.packed.copy_(self._agreed_buffers)
            self._buffers.unpack()
