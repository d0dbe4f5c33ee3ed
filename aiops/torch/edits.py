"""Brings to the servers what a script has written into the weights between two steps."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

import aiops
from aiops.torch.arrivals import Arrivals
from aiops.torch.client import is_local
from aiops.torch.fingerprints import Fingerprints
from aiops.torch.slots import Slot, named

log = logging.getLogger("aiops.torch")


class Edits:
    """In Sync, the leader's edits are assigned. In the other modes each trainer has weights of
    its own, so only a load is: an edit by `load_state_dict()`, one before the first step, or one
    that rewrites a whole tensor and is not made in every step. The rest, such as a clamp, is
    progress in Geo and DiLoCo.

    A trainer that has joined a running job assigns nothing, and takes the job's values again.
    """

    def __init__(self, client: aiops.BlockingClient, slots: Mapping[Tensor, Slot]) -> None:
        self._client, self._slots = client, slots
        self.has_stepped = False
        self.weights_are_arriving = False  # In an eager step, so their values tell nothing.
        self.arrivals = Arrivals(self._remember_values)
        self.trainers = 1  # Of the last step.
        self._watched: list[Slot] = []
        self._positions: dict[Slot, int] = {}  # In `_watched`.
        self._watching: object = None
        self._fingerprints = Fingerprints([], exact=False)
        self._taken_at = client.step_count
        self._loaded: set[Tensor] = set()
        self._rewritten: set[Slot] = set()
        self._rewritten_before: set[Slot] = set()  # In the step before this one.
        self._left_to_leader: dict[Slot, Tensor] = {}

    @property
    def count(self) -> bool:
        """Whether this trainer's changes to the job's state take effect."""
        client = self._client
        if client.rank == client.leader:
            return not client.joined_late
        return self.has_stepped and not isinstance(client.mode, aiops.Sync)

    @property
    def awaits_leader(self) -> bool:
        """Whether this trainer has edits whose fate only the step's end can tell."""
        return bool(self._left_to_leader)

    def watch_loads(self, module: nn.Module) -> None:
        if not isinstance(self._client.mode, aiops.Sync):
            hooks: dict[Any, Any] = module._load_state_dict_pre_hooks
            hooks["note the load"] = _LoadHook(module._parameters, self._loaded)

    def remember(self) -> None:
        """Takes the present weights for unedited."""
        slots = list(self._slots.values())
        exact = not (self.has_stepped and is_local(self._client))
        if (
            watching := (exact, slots, [slot.memory.data_ptr() for slot in slots])
        ) != self._watching:
            self._watching, self._watched = watching, slots
            self._fingerprints = Fingerprints([slot.memory for slot in slots], exact)
            self._positions = {slot: index for index, slot in enumerate(slots)}
        if not self.arrivals.is_open:
            self._fingerprints.take()
        for slot in slots if self.arrivals.is_open else ():
            if slot not in self.arrivals:  # The others' values are taken as they arrive.
                self._remember_values(slot)
        self._taken_at = self._client.step_count
        self._loaded.clear()
        for slot in slots:
            slot.remember()

    def forget(self) -> None:
        """The weights have been replaced by a checkpoint's."""
        self._left_to_leader.clear()
        self.remember()

    def find(self) -> dict[Slot, bool]:
        """The edited parameters, and for each whether nearly all of its elements have changed."""
        self.arrivals.end_step()
        slots = [slot for slot in self._watched if slot.fits]
        if self.weights_are_arriving:
            return {slot: False for slot in slots if slot.edited and not slot.sent}
        is_sync, found = isinstance(self._client.mode, aiops.Sync), {}
        if not is_sync:
            for slot in slots:
                slot.move_back()
        # Outside Sync, a step that the script made on the client itself has changed the values.
        if is_sync or self._taken_at == self._client.step_count:
            changes = self._fingerprints.changes().items()
            found = {self._watched[index]: rewritten for index, rewritten in changes}
        for slot in slots:
            if slot.moved or slot.param in self._loaded or (is_sync and slot.edited):
                found.setdefault(slot, False)
        return {slot: rewritten for slot, rewritten in found.items() if slot.fits}

    def unsent(self) -> set[Slot]:
        """The parameters whose edits the servers may lack."""
        return {*self.find(), *self._left_to_leader}

    def send(self) -> None:
        """Acts on the edits that were made since `remember()`."""
        if not (found := self.find()):
            return
        client, refused = self._client, []
        self._rewritten.update(slot for slot, rewritten in found.items() if rewritten)
        overtaken = self._overtaken(list(found))
        if client.joined_late:
            log.warning("the other trainers are ahead, so this one drops the weights it has loaded")
        for slot, rewritten in found.items():
            if client.joined_late or slot in overtaken:
                slot.register(client)
            elif isinstance(client.mode, aiops.Sync):
                self._send_in_sync(slot)
            elif self._is_load(slot, rewritten):
                self.assign(slot)
            elif isinstance(client.mode, aiops.Async):
                if slot.owner is not None and self.trainers > 1:
                    refused.append(slot)
                    slot.register(client)
                elif client.rank == client.leader:
                    self.assign(slot)
        self.remember()
        if refused:
            raise aiops.InvalidArgument(
                f"{named(refused)} was edited in place, as by a clamp or by max_norm, and has been "
                "set back. In Async this trainer's weights lag behind, so the edit would undo the "
                "others' steps; use another mode, or load_state_dict() to replace the weights"
            )

    def take_for_progress(self) -> None:
        """After a local optimizer's step. Some assign to `.data`, where the client never looks."""
        for slot in self._slots.values():
            slot.move_back()

    def assign(self, slot: Slot) -> None:
        self._client.assign(slot.name, slot.param)
        if slot.moved:
            slot.register(self._client)

    def before_commit(self) -> None:
        """Undoes this trainer's own edits where the step may not. What the leader assigns later
        comes with the step."""
        for slot in self._left_to_leader:
            grad = slot.param.grad
            is_replaced = slot.owner is not None and grad is not None and not grad.is_sparse
            if not is_replaced and self._slots.get(slot.param) is slot:
                self._client.pull(slot.name, out=slot.memory)

    def after_flush(self) -> None:
        """The leader may not have assigned its edits yet, so this trainer keeps its own."""
        for slot, edit in self._left_to_leader.items():
            slot.memory.copy_(edit)
        self.remember()

    def end_step(self, result: aiops.StepResult | None) -> None:
        client, left, self._left_to_leader = self._client, self._left_to_leader, {}
        self.has_stepped, self.weights_are_arriving = True, False
        self._rewritten_before, self._rewritten = self._rewritten, set()
        if result is not None:
            self.trainers = result.trainers
        left = {slot: edit for slot, edit in left.items() if self._slots.get(slot.param) is slot}
        if client.rank == client.leader:  # The leader left in this step, without assigning them.
            for slot, edit in left.items():
                slot.memory.copy_(edit)
                self.assign(slot)
        self.remember()

    def _remember_values(self, slot: Slot) -> None:
        self._fingerprints.take_one(self._positions[slot])

    def _is_load(self, slot: Slot, rewritten: bool) -> bool:
        once = rewritten and slot not in self._rewritten_before
        return once or slot.moved or slot.param in self._loaded or not self.has_stepped

    def _send_in_sync(self, slot: Slot) -> None:
        if self.count:
            self.assign(slot)
            return
        edit = self._left_to_leader[slot] = slot.param.detach().clone()
        if slot.moved:
            slot.register(self._client)
            slot.memory.copy_(edit)

    def _overtaken(self, slots: list[Slot]) -> set[Slot]:
        """Those that others have changed on the servers before this trainer's first step. In
        Async and Geo all start at their own pace, and a slow one must not set back the rest."""
        client = self._client
        if self.count or client.joined_late or not isinstance(client.mode, aiops.Async | aiops.Geo):
            return set()
        edits = {slot: slot.memory.to("cpu", copy=True) for slot in slots}
        for slot in slots:
            client.pull(slot.name, out=slot.memory)
        overtaken = {self._watched[index] for index in self._fingerprints.changes()}
        for slot, edit in edits.items():
            slot.memory.copy_(edit)
        return overtaken


class _LoadHook:
    """Notes which of a module's own parameters a `load_state_dict()` writes."""

    def __init__(self, parameters: Mapping[str, Tensor | None], loaded: set[Tensor]) -> None:
        self._parameters, self._loaded = parameters, loaded

    def __call__(self, state: Mapping[str, Any], prefix: str, *_: object) -> None:
        for name, param in self._parameters.items():
            if param is not None and prefix + name in state:
                self._loaded.add(param)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a hook that does nothing, and needs no aiops."""
        return getattr, ("", "format")
