"""A `ServerOptimizer` in Sync and Async, where the servers apply the gradients."""

from __future__ import annotations

import threading
from typing import Any

from torch import Tensor, nn

import aiops
from aiops.torch import bindings, pending, translate
from aiops.torch.bound_model import BoundModel
from aiops.torch.early import EarlySender, Slot, is_eager, log, named, too_late_for_eager
from aiops.torch.hooks import after_accumulation
from aiops.torch.lookups import tables_in


class Training(BoundModel):
    def __init__(
        self,
        model: nn.Module,
        kind: type[aiops.Optimizer],
        groups: list[dict[str, Any]],
        defaults: dict[str, Any],
        client: aiops.BlockingClient,
        name: str | None,
    ) -> None:
        self._kind, self._groups, self._defaults = kind, groups, defaults
        self._sender = EarlySender(client)
        self._tables = pending.of(client)
        self._tables.dense_optimizers.on_servers.add(self)
        self._has_stepped = self._warned_of_edits = False
        self._lock = threading.RLock()  # Each GPU's hooks run on a thread of their own.
        self._settings_sent: list[dict[str, Any]] | None = None
        super().__init__(model, client, name, [(group, self._checked(group)) for group in groups])
        self._hook_all()

    def add(self, group: dict[str, Any]) -> None:
        self._require_in_model(group)
        self._register_group(group, self._checked(group))
        self._hook_all()

    def step(
        self, groups: list[dict[str, Any]], skip: bool, scale: float, table_scale: float
    ) -> aiops.StepResult:
        client, slots, self._groups = self.client, self._trained.values(), groups
        self._require_not_taken_over()
        take_back_early_gradients(client, but=self)
        too_late = self._catch_up_with_changes()
        for slot in (*slots, *self._untrained):
            if slot.edited and not slot.taken_over:
                self._adopt_edit(slot)
        for slot in slots:
            if not (slot.sent or skip) and slot.param.grad is not None:
                client.send_grad(slot.name, slot.param.grad)
        self._hook_all()
        self._offer_buffers()
        before, result = client.step_count, None
        try:
            result = self._tables.commit(client, skip, scale, table_scale, self._others_tables())
        finally:
            if result or client.step_count != before:  # NonFinite ends the step too.
                self._end_step()
        if too_late:
            raise too_late_for_eager(too_late)
        return result

    def drop_table_gradients(self) -> None:
        self._tables.drop_all(self._others_tables())

    def tables_overflowed(self) -> bool:
        return self._tables.overflowed(self._others_tables())

    def gradient_ready(self, param: Tensor) -> None:
        with self._lock:
            slot = self._trained[param]
            if slot.taken_over or (self._paused and not slot.sent):
                return
            if is_eager(self.client) and self._settings_sent is None:
                self._tune()
            self._sender.offer(slot)

    def _others_tables(self) -> set[str]:
        """A table that only another optimizer's model holds is left to that one."""
        others = (each for each in self._bindings.owners.values() if each is not self)
        models = [each._model for each in others if isinstance(each, BoundModel)]
        if not (models and self._tables):
            return set()
        return set().union(*map(tables_in, models)) - tables_in(self._model)

    def _catch_up_with_changes(self) -> str | None:
        """Those since the hooks ran. If eager mode cannot follow one, says which."""
        slots = self._trained.values()
        changed = self._sender.changed(slots)
        if not is_eager(self.client) or self._settings_sent is None:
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
        settings = translate.settings(self._kind, group, self._defaults)
        self._kind(**settings)
        del settings["lr"]
        return self._kind(**settings)

    def _hook_all(self) -> None:
        """A frozen parameter cannot have one until it is unfrozen. Async sends at `step()`."""
        if isinstance(self.client.mode, aiops.Sync):
            for slot in self._trained.values():
                if not slot.hooked and slot.param.requires_grad:
                    slot.hooked = True
                    after_accumulation(slot.param, self.gradient_ready)

    def _settings(self) -> list[dict[str, Any]]:
        return [translate.settings(self._kind, group, self._defaults) for group in self._groups]

    def _tune(self) -> None:
        """Every step, so that a trainer that has just joined cannot reset the schedule."""
        self._settings_sent = self._settings()
        for group, settings in zip(self._groups, self._settings_sent, strict=True):
            if names := [
                self._trained[param].name for param in group["params"] if param in self._trained
            ]:
                self.client.set_hyperparameters(names, **settings)

    def _adopt_edit(self, slot: Slot) -> None:
        """After `model.load_state_dict()`, a clamp, or a move to another device."""
        client = self.client
        # An Async replica is behind the servers, so assigning it would undo others' steps.
        is_behind = isinstance(client.mode, aiops.Async) and slot.trained and self._has_stepped
        if is_behind and not self._warned_of_edits:
            self._warned_of_edits = True
            log.warning(
                "%r was edited, and in Async that lasts only until fresh values arrive; to change "
                "it for all trainers, use client.assign()",
                slot.name,
            )
        if client.rank == client.lowest_rank and not is_behind:
            client.assign(slot.name, slot.param)
        if slot.moved or not is_behind:
            client.register(slot.name, slot.param, slot.optimizer)
        slot.remember()

    def _end_step(self) -> None:
        self._has_stepped = True
        self._take_buffers()
        self._sender.end_step(self._trained.values())
        self._settings_sent = None


def take_back_early_gradients(client: aiops.BlockingClient, but: Training | None = None) -> None:
    """A step commits all that the client has sent."""
    for training in bindings.of(client).owners.values():
        if training is not but and isinstance(training, Training):
            training._sender.take_back(training._trained.values())
