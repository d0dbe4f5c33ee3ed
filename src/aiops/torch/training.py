"""Keeps a model and its copy on the servers in step, for a `ServerOptimizer`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import aiops
from aiops.torch import bindings, state, translate
from aiops.torch.buffers import PackedBuffers
from aiops.torch.client import trainer
from aiops.torch.early import EarlySender, Slot, named, too_late_for_eager
from aiops.torch.hooks import after_accumulation


class Training:
    """Apart from the optimizer, which frameworks subclass and whose attributes they copy."""

    def __init__(
        self,
        model: nn.Module,
        kind: type[aiops.Optimizer],
        groups: list[dict[str, Any]],
        defaults: dict[str, Any],
        client: aiops.BlockingClient | None,
        name: str | None,
    ) -> None:
        self._model, self._kind, self._groups, self._defaults = model, kind, groups, defaults
        optimizers = [self._checked(group) for group in groups]
        self.client = trainer(client)
        self._bindings = bindings.of(self.client)
        if self.client.mode.eager and self._bindings.trainings:
            raise aiops.InvalidArgument(
                "with eager=True a client can have only one ServerOptimizer, because any backward "
                "pass would update them all; delete the other, or use eager=False"
            )
        self._bindings.release_unowned(self.client)
        self.name = self._bindings.claim_name(name)
        self._names = state.Names(self.name)
        self._trained: dict[Tensor, Slot] = {}
        self._untrained: list[Slot] = []
        self._sender = EarlySender(self.client)
        self._lock = threading.RLock()  # Each GPU's hooks run on a thread of their own.
        self._paused = False
        self._settings_sent: list[dict[str, Any]] | None = None
        for group, optimizer in zip(groups, optimizers, strict=True):
            self._register_group(group, optimizer)
        self._register_the_rest()
        self._bindings.trainings[self.name] = self

    def add(self, group: dict[str, Any]) -> None:
        self._register_group(group, self._checked(group))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def step(self, groups: list[dict[str, Any]], skip: bool, scale: float) -> aiops.StepResult:
        client, slots, self._groups = self.client, self._trained.values(), groups
        if lost := [slot for slot in slots if slot.taken_over]:
            raise aiops.InvalidArgument(
                f"a later ServerOptimizer has taken over {named(lost)}; step that one instead"
            )
        for other in self._bindings.trainings.values():
            if other is not self:  # A step commits all that the client has sent.
                other._sender.take_back(other._trained.values())
        too_late = self._catch_up_with_changes()
        for slot in (*slots, *self._untrained):
            if slot.edited and not slot.taken_over:
                self._adopt_edit(slot)
        for slot in slots:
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
        if too_late:
            raise too_late_for_eager(too_late)
        return result

    def gradient_ready(self, param: Tensor) -> None:
        with self._lock:
            slot = self._trained[param]
            if slot.taken_over or (self._paused and not slot.sent):
                return
            if self.client.mode.eager and self._settings_sent is None:
                self._tune()
            self._sender.offer(slot)

    def _catch_up_with_changes(self) -> str | None:
        """Those since the hooks ran. If eager mode cannot follow one, says which."""
        slots = self._trained.values()
        changed = self._sender.changed(slots)
        if not self.client.mode.eager or self._settings_sent is None:
            self._sender.take_back(changed)
            self._tune()
        elif changed:
            return f"the gradient of {named(changed)}"
        elif edited := [slot for slot in slots if slot.sent and slot.edited]:
            return f"the value of {named(edited)}"
        elif self._settings() != self._settings_sent:
            return "a hyperparameter, such as lr,"
        return None

    def _checked(self, group: dict[str, Any]) -> aiops.Optimizer:
        """The group's optimizer as it is registered: without its learning rate, which is sent
        with each step, so that a run that continues a job may start from another."""
        own = set(self._model.parameters())
        for param in group["params"]:
            if param not in own:
                raise aiops.InvalidArgument(
                    f"the optimizer has a parameter of shape {tuple(param.shape)} that is not in "
                    "the model; pass a module that holds them all, such as an nn.ModuleDict"
                )
        settings = translate.settings(self._kind, group, self._defaults)
        self._kind(**settings)
        del settings["lr"]
        return self._kind(**settings)

    def _register_group(self, group: dict[str, Any], optimizer: aiops.Optimizer) -> None:
        names: dict[Tensor, str] = {param: name for name, param in self._model.named_parameters()}
        for param in group["params"]:
            slot = Slot(self._names.trained(names[param]), param, optimizer)
            self._bindings.bind(self.client, self.name, slot)
            self._trained[param] = slot
            self._hook(slot)

    def _register_the_rest(self) -> None:
        client, names = self.client, self._names
        for name, param in self._model.named_parameters():
            if param in self._trained:
                continue
            if self._bindings.is_trained(param):  # By another optimizer, which keeps it.
                client.register(names.untrained(name), param.detach().clone())
                client.unregister(names.untrained(name))
            else:
                self._untrained.append(slot := Slot(names.untrained(name), param, None))
                self._bindings.bind(client, self.name, slot)
        self._buffers = PackedBuffers(self._model)
        self._agreed_buffers = self._buffers.pack().to("cpu", copy=True)
        client.register(names.buffers, self._agreed_buffers)
        self._take_buffers()
        client.register(names.layout, state.describe(self._model, self._buffers))

    def _hook(self, slot: Slot) -> None:
        """A frozen parameter cannot have one until it is unfrozen."""
        if not slot.hooked and slot.param.requires_grad:
            slot.hooked = True
            after_accumulation(slot.param, self.gradient_ready)

    def _settings(self) -> list[dict[str, Any]]:
        return [translate.settings(self._kind, group, self._defaults) for group in self._groups]

    def _tune(self) -> None:
        """Every step, so that a trainer that has just joined cannot reset the schedule."""
        self._settings_sent = self._settings()
        for group, settings in zip(self._groups, self._settings_sent, strict=True):
            if names := [self._trained[param].name for param in group["params"]]:
                self.client.set_hyperparameters(names, **settings)

    def _adopt_edit(self, slot: Slot) -> None:
        """After `model.load_state_dict()`, a clamp, or a move to another device."""
        if self.client.rank == self.client.lowest_rank:
            self.client.assign(slot.name, slot.param)
        self.client.register(slot.name, slot.param, slot.optimizer)
        slot.remember()

    def _offer_buffers(self) -> None:
        if self._buffers and self.client.rank == self.client.lowest_rank:
            packed = self._buffers.pack().cpu()
            if not torch.equal(packed, self._agreed_buffers):
                self.client.assign(self._names.buffers, packed)

    def _take_buffers(self) -> None:
        if self._buffers:
            self._buffers.packed.copy_(self._agreed_buffers)
            self._buffers.unpack()

    def _end_step(self) -> None:
        self._take_buffers()
        self._sender.end_step(self._trained.values())
        self._settings_sent = None
