"""What Async, Geo and DiLoCo share: a step's gradients stay on this side until it ends."""

from __future__ import annotations

import contextlib
import dataclasses
from abc import abstractmethod
from collections.abc import Iterator

from aiops.client.cluster import Cluster
from aiops.client.faults import Faults
from aiops.client.gradients import Gradient
from aiops.client.modes.merging import merger_for
from aiops.client.modes.stepper import Start, Stepper, StepResult
from aiops.client.parameters import Parameters
from aiops.client.transfers import Transfers
from aiops.device import DeviceSpan
from aiops.device.fetching import Fetch
from aiops.protocol.placement import Placement

_BUFFERED_MAX = 8  # More gradients of one parameter in one step are added up as they come.

StepGradients = dict[Placement, list[Gradient]]


class BufferingStepper(Stepper):
    """A stepper that collects a step's gradients, and hands them to `_finish_step()`."""

    _step_raises_its_faults = True  # If False, a later call raises them.

    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        super().__init__(cluster, parameters, transfers, start)
        self._trainers = cluster.settings.world_size or 1
        self._buffered: StepGradients = {}
        self._fetches: dict[Placement, Fetch] = {}  # The latest of each. They end in order.
        self._non_finite: set[Placement] = set()  # No fault yet: this step may be skipped.
        self._faults = Faults()

    async def send(self, gradient: Gradient) -> None:
        placement = gradient.placement
        if not placement.size:
            return
        if isinstance(gradient.values, DeviceSpan):  # Its copy overlaps the rest of backward.
            gradient = self._before_fetch(gradient)
            assert isinstance(gradient.values, DeviceSpan)
            fetch = self._fetches[placement] = self._transfers.start_fetch(gradient.values)
            gradient = dataclasses.replace(gradient, values=fetch.values)
        buffered = self._buffered.setdefault(placement, [])
        buffered.append(gradient)
        # A table's sum may stay in many parts, which are gone through again once they have doubled.
        if len(buffered) > _BUFFERED_MAX and (len(buffered) - 1).bit_count() == 1:
            merged, parts = merger_for(placement), buffered[:]
            with self._closing_on_failure("send_grad()"):
                buffered.clear()
                if placement in self._fetches:
                    await self._transfers.wait_for_fetches([self._fetches.pop(placement)])
                for part in parts:
                    if not merged.add(self._after_fetch(part)):
                        self._non_finite.add(placement)
            buffered[:0] = merged.gradients() if merged else []

    def discard(self, placements: list[Placement] | None) -> None:
        for placement in list(self._buffered) if placements is None else placements:
            self._buffered.pop(placement, None)
            self._fetches.pop(placement, None)
            self._non_finite.discard(placement)

    def forget(self, placement: Placement) -> None:
        self.discard([placement])

    async def step(self, skip: bool, scale: float) -> StepResult:
        if skip:
            self.discard(None)
        buffered, self._buffered = self._buffered, {}
        self._faults.rejected.update(placement.id for placement in self._non_finite)
        self._non_finite.clear()
        with self._closing_on_failure("step()"):
            if self._fetches:
                fetches, self._fetches = self._fetches, {}
                await self._transfers.wait_for_fetches(fetches.values())
                for placement in fetches:
                    buffered[placement] = list(map(self._after_fetch, buffered[placement]))
            nbytes = sum(each.nbytes for gradients in buffered.values() for each in gradients)
            self.step_count += 1
            waited = await self._finish_step(buffered, scale)
        self.gradient_bytes += nbytes
        self.overlapped_bytes += 0 if waited else nbytes
        if self._step_raises_its_faults:
            self._raise_faults()
        return StepResult(self.step_count, not skip, self._trainers)

    async def flush(self) -> None:
        await self._flush()
        self.check()
        self._raise_faults()

    def check(self) -> None:
        # Faults wait for the step's end. After an error in mid-step the user would start the step
        # again, and its gradients would be sent twice.
        if not self._buffered:
            self._raise_faults()

    def _raise_faults(self) -> None:
        if self._faults:
            faults, self._faults = self._faults, Faults()
            raise faults.error(f"in or before step {self.step_count}", self._parameters.names_of)

    @abstractmethod
    async def _finish_step(self, buffered: StepGradients, scale: float) -> bool:
        """Uses a step's gradients, now on the host. Says whether it had to wait for the servers."""

    @abstractmethod
    async def _flush(self) -> None: ...

    def _before_fetch(self, gradient: Gradient) -> Gradient:
        """Returns a gradient that is on a GPU in the form in which it is copied to the host."""
        return gradient

    def _after_fetch(self, gradient: Gradient) -> Gradient:
        """Undoes `_before_fetch()`, and passes any other gradient by."""
        return gradient

    @contextlib.contextmanager
    def _closing_on_failure(self, doing: str) -> Iterator[None]:
        """Closes the client on any error, since half a step can be neither finished nor undone."""
        try:
            yield
        except BaseException as error:
            self._cluster.abort(f"{doing} failed: {error!r}")
            raise
