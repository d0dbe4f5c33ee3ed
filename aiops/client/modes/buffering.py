"""What Async, Geo and DiLoCo share: a step's gradients stay on this side until it ends."""

from __future__ import annotations

import contextlib
import dataclasses
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from aiops.client.cluster import Cluster
from aiops.client.faults import Faults
from aiops.client.gradients import Gradient
from aiops.client.modes.merging import merger_for
from aiops.client.modes.stepper import Start, Stepper, StepResult
from aiops.client.parameters import Parameters
from aiops.client.transfers import Transfers
from aiops.protocol.placement import Placement

_HELD_MAX = 8  # More gradients of one parameter in one step are added up as they come.

Held = dict[Placement, list[Gradient]]


class BufferingStepper(Stepper):
    _step_raises_its_faults = True  # Else a later call does.

    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        super().__init__(cluster, parameters, transfers, start)
        self._trainers = cluster.settings.world_size or 1
        self._held: Held = {}
        self._spoiled: set[Placement] = set()  # In this step, which may yet be skipped.
        self._faults = Faults()

    async def send(self, gradient: Gradient) -> None:
        placement = gradient.placement
        if not placement.size:
            return
        held = self._held.setdefault(placement, [])
        held.append(gradient)
        if len(held) > _HELD_MAX:
            merged, parts = merger_for(placement), held[:]
            with self._closing_on_failure("send_grad()"):
                held.clear()
                for part in parts:
                    if not merged.add(await self._on_host(part)):
                        self._spoiled.add(placement)
            held[:0] = [merged.total()] if merged else []

    def discard(self, placements: list[Placement] | None) -> None:
        for placement in list(self._held) if placements is None else placements:
            self._held.pop(placement, None)
            self._spoiled.discard(placement)

    def forget(self, placement: Placement) -> None:
        self.discard([placement])

    async def step(self, skip: bool, scale: float) -> StepResult:
        if skip:
            self.discard(None)
        held, self._held = self._held, {}
        self._faults.rejected.update(placement.id for placement in self._spoiled)
        self._spoiled.clear()
        nbytes = sum(gradient.nbytes for gradients in held.values() for gradient in gradients)
        with self._closing_on_failure("step()"):
            for gradients in held.values():
                gradients[:] = [await self._on_host(gradient) for gradient in gradients]
            self.step_count += 1
            waited = await self._finish_step(held, scale)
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
        # Not within a step: its caller would take it for over, and the next would send it again.
        if not self._held:
            self._raise_faults()

    def _raise_faults(self) -> None:
        if self._faults:
            faults, self._faults = self._faults, Faults()
            raise faults.error(f"in or before step {self.step_count}", self._parameters.names_of)

    @abstractmethod
    async def _finish_step(self, held: Held, scale: float) -> bool:
        """The gradients are on the host. Says whether it had to wait for the servers."""

    @abstractmethod
    async def _flush(self) -> None: ...

    async def _on_host(self, gradient: Gradient) -> Gradient:
        if isinstance(gradient.values, np.ndarray):
            return gradient
        values = await self._transfers.flat_on_host(gradient.values)
        return dataclasses.replace(gradient, values=values)

    @contextlib.contextmanager
    def _closing_on_failure(self, doing: str) -> Iterator[None]:
        """Half a step can be neither finished nor undone."""
        try:
            yield
        except BaseException as error:
            self._cluster.abort(f"{doing} failed: {str(error) or type(error).__name__}")
            raise
