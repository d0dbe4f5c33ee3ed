"""Keeps a model and its copy on the servers in step, for a `ServerOptimizer`."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import aiops
from aiops.torch import state, translate
from aiops.torch.buffers import PackedBuffers
from aiops.torch.client import trainer
from aiops.torch.early import EarlySender, Slot, changed_when_eager
from aiops.torch.hooks import after_accumulation

_by_client: weakref.WeakKeyDictionary[
    aiops.BlockingClient, weakref.WeakValueDictionary[str, Training]
] = weakref.WeakKeyDictionary()


class Training:
    """Apart from the optimizer, which frameworks subclass and whose attributes they copy."""

    def __init__(
        self,
        model: nn.Module,
        kind: type[aiops.Optimizer],
        groups: list[dict[str, Any]],
        defaults: dict[str, Any],
        client: aiops.BlockingClient | None,
        name: str,
    ) -> None:
        self._model, self._kind, self._groups, self._defaults = model, kind, groups, defaults
        self._names = state.Names(name)
        self._slots: dict[Tensor, Slot] = {}
        planned = [slot for group in groups for slot in self._slots_of(group)]
        self._client = trainer(client)
        self._peers = _by_client.setdefault(self._client, weakref.WeakValueDictionary())
        if name in self._peers and self._peers[name]._model is not model:
            raise aiops.InvalidArgument(
                f"this client has a ServerOptimizer with name={name!r} for another model; "
                "give each its own name="
            )
        self._sender = EarlySender(self._client)
        self._lock = threading.RLock()  # Each GPU's hooks run on a thread of their own.
        self._paused = self._tuned = False
        self._register_model(planned)
        if (old := self._peers.get(name)) is not None:
            old._sender.take_back(old._slots.values())
        self._peers[name] = self

    def add(self, group: dict[str, Any]) -> None:
        for slot in self._slots_of(group):
            self._register(slot)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def step(self, groups: list[dict[str, Any]], skip: bool, scale: float) -> aiops.StepResult:
        if not self._is_current():
            raise aiops.InvalidArgument(
                "a later ServerOptimizer of the same name has taken this one's place; to use both, "
                "give each its own name="
            )
        client, slots, self._groups = self._client, self._slots.values(), groups
        for other in self._peers.values():
            if other is not self:  # A step commits all that the client has sent.
                other._sender.take_back(other._slots.values())
        changed = self._sender.changed(slots)
        if not client.mode.eager:
            self._sender.take_back(changed)
        if not (client.mode.eager and self._tuned):
            self._tune()
        for slot in slots:
            if slot.edited:
                self._adopt_edit(slot)
            if not (slot.sent or skip) and slot.param.grad is not None:
                client.send_grad(slot.name, slot.param.grad)
            self._hook(slot)
        self._offer_buffers()
        before = client.step_count
        try:
            result = client.step(skip=skip, grad_scale=scale)
        finally:
            if client.step_count != before:  # Also after NonFinite, which ends the step.
                self._end_step()
        if changed and client.mode.eager:
            raise changed_when_eager(changed)
        return result

    def _slots_of(self, group: dict[str, Any]) -> list[Slot]:
        # Checked with its learning rate, but registered without: that is sent with each step,
        # and a run that continues a job may start from another.
        settings = translate.settings(self._kind, group, self._defaults)
        self._kind(**settings)
        del settings["lr"]
        optimizer = self._kind(**settings)
        names: dict[Tensor, str] = {param: name for name, param in self._model.named_parameters()}
        for param in group["params"]:
            if param not in names:
                raise aiops.InvalidArgument(
                    f"the optimizer has a parameter of shape {tuple(param.shape)} that is not in "
                    "the model; pass a module that holds them all, such as an nn.ModuleDict"
                )
        return [Slot(self._names.trained(names[p]), p, optimizer) for p in group["params"]]

    def _register_model(self, planned: list[Slot]) -> None:
        client, names = self._client, self._names
        self._buffers = PackedBuffers(self._model)
        layout = state.describe(self._model, self._buffers)
        for slot in planned:
            self._register(slot)
        elsewhere = {param for peer in self._peers.values() for param in peer._slots}
        for name, param in self._model.named_parameters():
            if param not in self._slots:
                client.register(
                    names.untrained(name), param.clone() if param in elsewhere else param
                )
                client.unregister(names.untrained(name))  # It may be trained later, or elsewhere.
        self._agreed_buffers = self._buffers.pack().to("cpu", copy=True)
        client.register(names.buffers, self._agreed_buffers)
        self._take_buffers()
        client.register(names.layout, layout)

    def _register(self, slot: Slot) -> None:
        self._client.register(slot.name, slot.param, slot.optimizer)
        slot.remember()
        self._slots[slot.param] = slot
        self._hook(slot)

    def _hook(self, slot: Slot) -> None:
        """A frozen parameter cannot have one until it is unfrozen."""
        if not slot.hooked and slot.param.requires_grad:
            slot.hooked = True
            after_accumulation(slot.param, self.gradient_ready)

    def gradient_ready(self, param: Tensor) -> None:
        with self._lock:
            slot = self._slots[param]
            if (self._paused and not slot.sent) or not self._is_current():
                return
            if self._client.mode.eager and not self._tuned:
                self._tune()
            self._sender.offer(slot)

    def _is_current(self) -> bool:
        return self._peers.get(self._names.model) is self

    def _tune(self) -> None:
        """Every step, so that a trainer that has just joined cannot reset the schedule."""
        for group in self._groups:
            if names := [self._slots[param].name for param in group["params"]]:
                settings = translate.settings(self._kind, group, self._defaults)
                self._client.set_hyperparameters(names, **settings)
        self._tuned = True

    def _adopt_edit(self, slot: Slot) -> None:
        """After `model.load_state_dict()`, a clamp, or a move to another device."""
        if self._client.rank == self._client.lowest_rank:
            self._client.assign(slot.name, slot.param)
        self._client.register(slot.name, slot.param, slot.optimizer)
        slot.remember()

    def _offer_buffers(self) -> None:
        if self._buffers and self._client.rank == self._client.lowest_rank:
            packed = self._buffers.pack().cpu()
            if not torch.equal(packed, self._agreed_buffers):
                self._client.assign(self._names.buffers, packed)

    def _take_buffers(self) -> None:
        if self._buffers:
            self._buffers.packed.copy_(self._agreed_buffers)
            self._buffers.unpack()

    def _end_step(self) -> None:
        self._take_buffers()
        self._sender.end_step(self._slots.values())
        self._tuned = False
