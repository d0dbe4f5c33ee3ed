"""`overlap_forward`: the weights of a step that has returned, from then until each is whole."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

import aiops
from aiops.torch.guards import ArrivingParameter, GuardedParameters, unguarded
from aiops.torch.slots import Slot

log = logging.getLogger("aiops.torch")

_open: weakref.WeakSet[Arrivals] = weakref.WeakSet()


class Arrivals:
    """Guards a client's weights while its step is pending."""

    def __init__(self, on_arrival: Callable[[Slot], None]) -> None:
        """`on_arrival(slot)` is called when a weight is whole, before the script can touch it."""
        self._on_arrival = on_arrival
        self._pending: aiops.BlockingPendingStep | None = None
        self._awaited: dict[int, Slot] = {}  # By the parameter's id().
        self._guards: list[GuardedParameters] = []
        self._late_error: aiops.Error | None = None
        self._last_kept: aiops.Error | None = None  # Also once it has been taken.
        self._lock = threading.RLock()  # Backward, and some forward passes, have several threads.
        self._one_waiter = threading.RLock()  # A wait may finish a weight's copy to its GPU.

    @property
    def is_open(self) -> bool:
        return self._pending is not None

    def __contains__(self, slot: Slot) -> bool:
        return id(slot.param) in self._awaited

    def begin(
        self, pending: aiops.BlockingPendingStep, slots: Collection[Slot], modules: set[nn.Module]
    ) -> None:
        """Guards the weights, unless the step ends while it waits for those that cannot be: the
        parameters of TorchScript modules, and those that have a class of their own."""
        scripted = {module for module in modules if not isinstance(unguarded(module), dict)}
        exposed = {id(param) for each in scripted for _, param in unguarded(each).items()}
        awaited = {}
        for slot in list(slots):
            if type(slot.param) is nn.Parameter and id(slot.param) not in exposed:
                awaited[id(slot.param)] = slot
            else:
                pending.wait(slot.name)
        if pending.ended:
            return
        self._pending, self._awaited = pending, awaited
        _open.add(self)
        for slot in awaited.values():
            slot.param.__class__ = ArrivingParameter
        holders = (module for module in modules - scripted if unguarded(module))
        self._guards = [GuardedParameters(module, self.wait_for) for module in holders]
        pending.on_end(self._ended)

    def wait_for(self, param: Tensor) -> None:
        """Waits without `_lock`. Another thread may be ending the step, and after a server's
        crash that one lifts the guards before the step has ended."""
        with self._one_waiter:
            with self._lock:
                pending, slot = self._pending, self._awaited.get(id(param))
            if pending is None or slot is None:
                return
            try:
                with self._keeping_late_error():
                    pending.wait(slot.name)
            except BaseException:  # The client is closed, and writes nothing more.
                self.lift()
                raise
            with self._lock:
                if self._pending is pending:
                    self._release(slot)

    def wait_for_all(self) -> None:
        for slot in list(self._awaited.values()):
            self.wait_for(slot.param)

    def end_step(self) -> None:
        """Ends the pending step, if there is one. Its gradients are then free again."""
        if (pending := self._pending) is not None:
            try:
                with self._keeping_late_error():
                    pending.wait()
            finally:
                self.lift()

    def take_late_error(self) -> aiops.Error | None:
        """Ends the pending step, and returns what `step()` would have raised had it waited."""
        self.end_step()
        error, self._late_error = self._late_error, None
        return error

    def lift(self) -> None:
        """Takes off all guards, without waiting."""
        with self._lock:
            for slot in list(self._awaited.values()):
                self._release(slot)
            while self._guards:
                self._guards.pop().remove()
            self._pending = None
            _open.discard(self)

    def _release(self, slot: Slot) -> None:
        if self._awaited.pop(id(slot.param), None) is not None:
            slot.param.__class__ = nn.Parameter
            with torch._C._DisableFuncTorch():  # The forward pass may be under `torch.func.grad`.
                self._on_arrival(slot)

    def _ended(self) -> None:
        """Any call of the client may have ended the step."""
        pending = self._pending
        self.lift()
        if pending is not None:
            with self._keeping_late_error():
                pending.wait()

    @contextlib.contextmanager
    def _keeping_late_error(self) -> Iterator[None]:
        """An error that leaves the client usable is kept for the optimizer, since it would break
        off a forward pass, a backward pass or a collective. Several threads may come upon it."""
        try:
            yield
        except (aiops.NonFinite, aiops.LimitExceeded) as error:
            with self._lock:
                if error is not self._last_kept:
                    log.warning("%s. The optimizer's next step() or flush() raises this", error)
                    self._late_error = self._last_kept = error


def has_compiled() -> bool:
    """Says whether `torch.compile` has made code in this process. Such code passes by the guards,
    so if it has not, this sees to it that no step is pending when it first does."""
    dynamo = importlib.import_module("torch._dynamo")  # Any torch optimizer has loaded it.
    if _before_compiling not in dynamo.callback_handler.start_callbacks:  # reset() drops them.
        dynamo.on_compile_start(_before_compiling)
    return bool(dynamo.convert_frame.FRAME_COUNTER)


def _before_compiling(*_: object) -> None:
    for arrivals in list(_open):
        arrivals.end_step()


def _wait_for_all() -> None:
    for arrivals in list(_open):
        arrivals.wait_for_all()


ArrivingParameter.wait_for_all = _wait_for_all
os.register_at_fork(before=_wait_for_all)  # A child could not wait.
