"""The step of a `ServerOptimizer` in Sync and Async, where the servers apply the gradients."""

from __future__ import annotations

import functools
import logging
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import aiops
from aiops.torch import bindings, clipping, early, pending, translate
from aiops.torch.anchors import with_anchors
from aiops.torch.arrivals import has_compiled
from aiops.torch.client import is_eager
from aiops.torch.clipping import Clipping
from aiops.torch.early import EarlySender, too_late_for_eager
from aiops.torch.frameworks import plain_trainer
from aiops.torch.hooks import GradientHooks, cleared_by_a_hook, optimizer_in_backward, weakly
from aiops.torch.lookups import tables_in
from aiops.torch.optimizer_state import ServerState, copied
from aiops.torch.renorm import share_renormed_rows
from aiops.torch.slots import Slot, named
from aiops.torch.wrapped import WrappedOptimizer

log = logging.getLogger("aiops.torch")


class Scales(NamedTuple):
    """What a GradScaler has multiplied the gradients by."""

    parameters: float = 1.0  # Still in their `.grad`.
    unscaled: float = 1.0  # Taken out of their `.grad` by `unscale_()`, but not of the tables'.


class Training(WrappedOptimizer):
    """Sends one optimizer's gradients, hyperparameters and changed state, and ends the round."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        client: aiops.BlockingClient,
        name: str | None,
        store_frozen: bool,
        overlap_forward: bool,
    ) -> None:
        self._overlaps = overlap_forward and isinstance(client.mode, aiops.Sync)
        self._said_it_waits = False
        self._kind = translate.kind_of(optimizer)
        state = _initial_state(optimizer)
        registered = functools.partial(translate.registered, self._kind, optimizer.defaults)
        super().__init__(model, optimizer, client, name, registered, store_frozen)
        self._sender, self._tables = EarlySender(client), pending.of(client)
        self._tables.dense_optimizers.on_servers.add(self)
        self.clipping = Clipping(client, self._registry, self._owner)
        self._lock = threading.RLock()  # Each GPU's hooks run on a thread of their own.
        self._hooks = GradientHooks(self.gradient_ready)
        self._reached: set[Slot] = set()  # By backward, in this step.
        self._has_stepped = False
        self._settings_sent: list[dict[str, Any]] | None = None
        self._state = ServerState(client, self._registry, self._owner)
        self._state.fill_in(state)
        self._state.send()
        optimizer.state = self._state  # type: ignore[assignment]
        client.on_load(weakly(self._loaded))
        client.on_save(weakly(self._require_state_sent))
        self._hook_all()

    def follow(self) -> list[Slot]:
        overwritten = super().follow()
        self._hook_all()
        return overwritten

    def flush(self) -> None:
        late_error = self._edits.arrivals.take_late_error()
        super().flush()
        self._send_state()
        if late_error is not None:
            raise late_error

    def state_dict(self) -> dict[str, Any]:
        self._edits.arrivals.end_step()
        self._notice_new_state()
        self.optimizer.state = self._state.on_host()  # type: ignore[assignment]
        try:
            return self.optimizer.state_dict()
        finally:
            self.optimizer.state = self._state  # type: ignore[assignment]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        plain_trainer.adapt(self.client)
        optimizer, state_dict = self.optimizer, with_anchors(self.optimizer, state_dict)
        groups = optimizer.param_groups
        self._notice_new_state()
        try:
            optimizer.load_state_dict(state_dict)
            entries = self._checked_entries(state_dict)
        except BaseException:
            optimizer.param_groups = groups
            raise
        finally:
            optimizer.state = self._state  # type: ignore[assignment]
        super().zero_grad()
        # Before its first step an optimizer has no state to lose, whatever the job has.
        if entries or self._has_stepped:
            self._state.replace(entries)
            self._state.send()

    def _checked_entries(self, state_dict: dict[str, Any]) -> dict[Tensor, Any]:
        """The state that torch has just loaded, without its rounding to 16-bit dtypes."""
        self._settings()
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        params = (param for group in self.optimizer.param_groups for param in group["params"])
        entries = {}
        for index, param in zip(indices, params, strict=False):
            if entry := self.optimizer.state.get(param):
                if param.itemsize < 4:
                    entry = state_dict["state"].get(index, entry)
                self._state.require_fit(f"parameter {index}", param, entry)
                entries[param] = copied(entry, "cpu")
        return entries

    def clip_grad_norm_(self, max_norm: float) -> None:
        self.clipping.clip(max_norm)

    def step(self, skip: bool, scales: Scales) -> aiops.StepResult:
        client, late_error = self.client, self._edits.arrivals.take_late_error()
        if not self._edits.weights_are_arriving:
            self._share_renormed_rows()
        fault = self.begin_step()
        slots = self.slots()
        early.take_back(client, {*self._registry.slots.values()}.difference(slots))
        changed = self._sender.changed(slots)
        too_late = self._too_late(changed) if self._edits.weights_are_arriving else None
        if not (skip or is_eager(client)):
            fault = fault or self.clipping.fault(changed, scales.unscaled)
        cleared = [slot for slot in self._reached if cleared_by_a_hook(slot.param)]
        if cleared and not self._edits.find().keys().isdisjoint(cleared):
            fault = optimizer_in_backward(named(cleared))
        if not is_eager(client):
            early.take_back(client, changed)
        self._edits.send()
        self._send_state()
        self._tune()
        unsent = [] if skip or fault else [slot for slot in slots if not slot.sent]
        if grads := {slot.name: grad for slot in unsent if (grad := slot.param.grad) is not None}:
            client.send_grads(grads, copy=self._overlaps)
        # A step that one trainer refuses is skipped, so that the others do not apply half of it.
        skip = skip or bool(fault and not is_eager(client))
        result = self.commit(lambda: self._commit(skip, scales))
        if too_late:
            raise too_late_for_eager(too_late)
        if fault:
            raise aiops.InvalidArgument(fault)
        if late_error is not None:
            raise late_error
        return result

    def zero_grad(self) -> None:
        self._tables.drop_all(self._others_tables())
        self.clipping.drop_gradients()
        super().zero_grad()

    def tables_overflowed(self) -> bool:
        return self._tables.overflowed(self._others_tables())

    def gradient_ready(self, param: Tensor) -> None:
        with self._lock:
            slot = self._registry.slots.get(param)
            if not (slot and slot.fits and slot.owner == self.name and param in self._owner.params):
                return
            self._reached.add(slot)
            if slot.sent or self._sends_early():
                self._edits.arrivals.end_step()  # It has borrowed the snapshots.
                if is_eager(self.client) and not self._edits.weights_are_arriving:
                    self._begin_eager_step()
                self._sender.offer(slot)
            self.clipping.note_gradient(slot)

    def end_step(self, result: aiops.StepResult | None) -> None:
        self._has_stepped, self._settings_sent = True, None
        self._reached.clear()
        self._state.forget()
        self.clipping.end_step()
        try:
            super().end_step(result)
        finally:
            self._sender.end_step(self.slots())

    def _sends_early(self) -> bool:
        """A first eager step waits for `step()`, which shows whether a GradScaler is at work."""
        return not self.paused and (self._has_stepped or not is_eager(self.client))

    def _begin_eager_step(self) -> None:
        """The first gradient may be applied at once, so all else must be sent before it."""
        self._share_renormed_rows()
        self._edits.send()
        self._send_state()
        self._tune()
        self._settings_sent = self._settings()
        self._edits.weights_are_arriving = True

    def _too_late(self, changed: list[Slot]) -> str | None:
        """What has changed since the hooks ran, and so was applied without the change."""
        if changed:
            return f"the gradient of {named(changed)}"
        if edited := [slot for slot in self.slots() if slot.sent and slot.edited]:
            return f"the value of {named(edited)}"
        if self._settings()[: len(self._settings_sent or ())] != self._settings_sent:
            return "a hyperparameter, such as lr,"
        return None

    def _commit(self, skip: bool, scales: Scales) -> aiops.StepResult:
        client, others, max_norm = self.client, self._others_tables(), self.clipping.max_norm
        scale = scales.parameters
        if max_norm is not None and isinstance(client.mode, aiops.Async):  # There is no mean.
            squared = self.gradient_norm() ** 2
            squared += self._tables.squared_norm(others) / scales.unscaled**2
            scale, max_norm = scale * clipping.shrinkage(squared**0.5 / scale, max_norm), None
        step = self._bindings.step_ahead if self._may_overlap() else None
        return self._tables.commit(client, skip, scale, scales.unscaled, others, max_norm, step)

    def _may_overlap(self) -> bool:
        if not (self._overlaps and has_compiled()):
            return self._overlaps
        if not self._said_it_waits:
            self._said_it_waits = True
            log.warning(
                "code from torch.compile cannot wait for single weights, so step() waits for all "
                "in spite of overlap_forward=True"
            )
        return False

    def _share_renormed_rows(self) -> None:
        if isinstance(self.client.mode, aiops.Sync) and not self.client.joined_late:
            structure = self._bindings.models[self._owner.model].structure
            share_renormed_rows(self.client, self.name, structure)

    def _others_tables(self) -> set[str]:
        """A table that only another optimizer's model holds is left to that one."""
        models = [each.model for each in self._bindings.owners.values() if each is not self._owner]
        if not (models and self._tables):
            return set()
        return set().union(*map(tables_in, models)) - tables_in(self._owner.model)

    def _hook_all(self) -> None:
        if isinstance(self.client.mode, aiops.Sync):  # Async sends at `step()`.
            self._hooks.add(slot.param for slot in self.slots())

    def _settings(self) -> list[dict[str, Any]]:
        groups, defaults = self.optimizer.param_groups, self.optimizer.defaults
        return [translate.settings(self._kind, group, defaults) for group in groups]

    def _tune(self) -> None:
        """In every step, so that the script's hyperparameters win over stored ones."""
        applied = self._edits.weights_are_arriving
        for group, settings in zip(self.optimizer.param_groups, self._settings(), strict=True):
            slots = [s for s in self._registry.slots_of(group["params"]) if s.owner == self.name]
            if names := [slot.name for slot in slots if not (applied and slot.sent)]:
                self.client.set_hyperparameters(names, **settings)

    def _notice_new_state(self) -> None:
        """A script may put a dict of its own in `optimizer.state`, to reset it."""
        if self.optimizer.state is not self._state:
            self._state.replace(self.optimizer.state)
            self.optimizer.state = self._state  # type: ignore[assignment]

    def _send_state(self) -> None:
        self._notice_new_state()
        self._state.send()

    def _loaded(self) -> None:
        self.optimizer.state = self._state  # type: ignore[assignment]
        self._state.forget()
        self.clipping.end_step()

    def _require_state_sent(self) -> None:
        self._notice_new_state()
        if unsent := list(self._state.changes()):
            raise aiops.InvalidArgument(
                f"the optimizer's state of {named(unsent)} was changed after the last step, so "
                "the checkpoint would lack that; call optimizer.flush() before save()"
            )


def take_back_early_gradients(client: aiops.BlockingClient) -> None:
    """A step commits all that the client has sent, so one of tables alone first calls this."""
    early.take_back(client, bindings.of(client).registry.slots.values())


def _initial_state(optimizer: torch.optim.Optimizer) -> dict[Tensor, Any]:
    """An optimizer that was wrapped before brings its state along, while that can be read."""
    state: Any = optimizer.state
    if not isinstance(state, ServerState):
        return {param: entry for param, entry in state.items() if entry}
    try:
        return state.on_host()
    except aiops.Error:
        return {}
