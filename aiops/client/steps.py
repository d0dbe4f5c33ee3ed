"""A step from its commit to its end, which `step()` waits for and `commit()` does not."""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TypeVar, overload

from aiops import checks
from aiops.client.modes.stepper import StepResult
from aiops.client.modes.sync import SyncRounds
from aiops.client.recovery import Recovery
from aiops.client.state import ClientState
from aiops.client.timeline import now
from aiops.errors import ClientClosed, ConnectionLost, Error, InvalidArgument

T = TypeVar("T")
_ending: ContextVar[PendingStep | None] = ContextVar("ending", default=None)


class OpenStep:
    """Checks a step's arguments, and keeps other calls out until `close()`."""

    def __init__(
        self, state: ClientState, doing: str, skip: bool, grad_scale: float, max_norm: float | None
    ) -> None:
        state.require_idle_trainer(doing)
        if state.writing_arrays:
            raise InvalidArgument(f"{doing} during {state.writing_arrays[0]}; await that first")
        self.skip = checks.flag("skip", skip)
        self.scale = checks.number("grad_scale", grad_scale, positive=True)
        if max_norm is not None:
            norm = checks.number("max_grad_norm", max_norm, positive=True)
            if not state.step_is_void:
                state.stepper.clip_next(norm)
        tables = None if state.step_is_void else state.tables
        if tables is not None and state.stepper.open_round is not None:
            tables.lookups.send_prefetches(state.stepper.open_round)
        self.steps_before = state.stepper.step_count
        self._state, self._tracer = state, state.cluster.tracer
        self._began = 0 if self._tracer is None else now()
        state.stepping = True

    def close(self) -> None:
        state, before = self._state, self.steps_before
        if self._tracer is not None:
            self._tracer.add("step", f"step {before + 1}", self._began)
        if state.tables is not None:
            state.tables.lookups.end_step(state.stepper.step_count > before)
        state.stepping, state.collectives.count = False, 0
        state.assignments.clear()
        state.joined_late &= state.stepper.step_count == before
        state.totals["steps"] += state.stepper.step_count - before


class PendingStep:
    """A step that `commit()` has begun. `wait()` ends it, or else the client's next call does."""

    def __init__(
        self, state: ClientState, recovery: Recovery, void_step: Callable[[], Awaitable[StepResult]]
    ) -> None:
        """`void_step()` ends the step once a server's crash has broken it off."""
        self._state, self._recovery, self._cluster = state, recovery, state.cluster
        self._void_step = void_step
        self._open: tuple[OpenStep, SyncRounds] | None = None
        self._ender = threading.Lock()  # Kept for good by the first caller that waits for the end.
        self._outcome: StepResult | Error | None = None
        self._has_raised = False
        self._callbacks: list[Callable[[], object]] = []

    @property
    def ended(self) -> bool:
        """Whether a call has ended the step. Until then, its gradients stay borrowed."""
        return self._outcome is not None

    def on_end(self, callback: Callable[[], object]) -> None:
        """Has `callback()` called by whichever call ends the step, or at once if one has. If
        it calls `wait()` and catches the step's error, that call goes on without raising it."""
        if self.ended:
            callback()
        else:
            self._callbacks.append(callback)

    @overload
    async def wait(self) -> StepResult: ...
    @overload
    async def wait(self, name: str) -> None: ...
    async def wait(self, name: str | None = None) -> StepResult | None:
        """Ends the step, and returns or raises what `step()` would have. With a `name`, it returns
        as soon as that replica has its new values, and the step stays open if it can.

        If it is cancelled or times out, the client is closed.
        """
        if name is None:
            return await self._result()
        replica = self._state.parameters.replica(name)
        # The callbacks of `on_load()` run within the end of a step that a crash broke off.
        if _ending.get() is not self and not await self._early(lambda it: it.wait_for(replica)):
            await self._result()
        return None

    async def wait_for_verdict(self) -> StepResult:
        """Returns the step's result once all trainers have committed, before it has ended."""
        return await self._early(SyncRounds.wait_for_verdict) or await self._result()

    async def _begin(self, skip: bool, grad_scale: float, max_norm: float | None) -> None:
        state, start = self._state, time.perf_counter()
        step = OpenStep(state, "commit()", skip, grad_scale, max_norm)
        try:
            if state.step_is_void:
                self._outcome = await state.end_void_step()
            elif not isinstance(rounds := state.stepper, SyncRounds):
                self._outcome = await rounds.step(step.skip, step.scale)
            else:
                await rounds.commit(step.skip, step.scale)
                self._open, state.end_pending_step = (step, rounds), self._settle
        finally:
            state.totals["step_seconds"] += time.perf_counter() - start
            if self._open is None:
                step.close()

    async def _early(self, wait: Callable[[SyncRounds], Awaitable[T]]) -> T | None:
        """Waits for a part of the round, unless some caller is ending it."""
        if self._open is None or self._ender.locked() or self._cluster.is_inherited:
            return None
        start = time.perf_counter()
        try:
            async with self._state.gate:
                return await wait(self._open[1])
        finally:
            self._state.totals["step_seconds"] += time.perf_counter() - start

    async def _result(self) -> StepResult:
        if isinstance(outcome := await self._end(), Error):
            self._has_raised = True
            raise outcome
        return outcome

    async def _settle(self) -> None:
        """Ends the step for another call of the client."""
        if isinstance(outcome := await self._end(), Error) and not self._has_raised:
            raise outcome

    async def _end(self) -> StepResult | Error:
        monitor = self._cluster.monitor
        if self._cluster.is_inherited and not self.ended:
            self._cluster.check()
        async with self._state.gate:
            await self._try_to_end()
        while (outcome := self._outcome) is None:  # The other caller's waits have deadlines.
            await monitor.wait(lambda: self.ended, self._cluster.settings.timeout)
        return outcome

    async def _try_to_end(self) -> None:
        monitor = self._cluster.monitor
        if self._open is not None and self._ender.acquire(blocking=False):
            ending = _ending.set(self)
            try:
                self._outcome = await self._finish(*self._open)
            except Error as error:
                self._outcome = error
            except BaseException as error:
                self._outcome = ClientClosed(f"the step was broken off by {error!r}; connect again")
                raise
            finally:
                _ending.reset(ending)
                monitor.notify()
            while self._callbacks:
                self._callbacks.pop(0)()

    async def _finish(self, step: OpenStep, rounds: SyncRounds) -> StepResult:
        start = time.perf_counter()
        try:
            try:
                if self._state.cluster is self._cluster:  # Else another call has met a crash.
                    return await rounds.finish()
            finally:
                self._state.end_pending_step = None
                self._state.totals["step_seconds"] += time.perf_counter() - start
                step.close()
        except (ConnectionLost, ClientClosed):
            if not await self._recovery.rejoin(self._cluster):
                raise
        return await self._void_step()
