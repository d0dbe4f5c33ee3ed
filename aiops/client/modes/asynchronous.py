"""Async: a step queues its gradients, and installs what has arrived."""

from __future__ import annotations

import numpy as np

from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.client.modes.background import BackgroundStepper
from aiops.client.modes.buffering import StepGradients
from aiops.client.modes.exchange import Exchange
from aiops.client.modes.stepper import Changes, Start, StepResult
from aiops.client.parameters import Parameters
from aiops.client.replicas import Replica
from aiops.client.transfers import Transfers
from aiops.client.uplink import compressor_for
from aiops.kernels import codecs
from aiops.protocol.modes import Async
from aiops.protocol.placement import Placement
from aiops.protocol.spec import sum_dtype


class AsyncSteps(BackgroundStepper):
    """The stepper of Async. It waits only for a full queue, or for the `staleness` bound."""

    _step_raises_its_faults = False

    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        super().__init__(cluster, parameters, transfers, start)
        mode = cluster.settings.mode
        assert isinstance(mode, Async)
        self._staleness = mode.staleness
        self._exchange = Exchange(cluster, parameters, self.uplink, mode, start.step)
        # Merging is done on the host, so the copy from a GPU is compressed on its own.
        self._from_gpu = compressor_for(cluster)

    def discard(self, placements: list[Placement] | None) -> None:
        if self._from_gpu is not None:
            self._from_gpu.discard(self._buffered if placements is None else placements)
        super().discard(placements)

    def tune(self, changes: Changes) -> None:
        self._tune_servers(changes)

    async def step(self, skip: bool, scale: float) -> StepResult:
        result = await super().step(skip, scale)
        if self._from_gpu is not None and not skip:
            self._from_gpu.settle(scale)
        return result

    async def before_overwrite(self, placement: Placement) -> None:
        if placement.optimizer is not None:
            await self._exchange.flush()

    async def after_overwrite(self, replica: Replica) -> None:
        if replica.placement.spec.optimizer is not None:
            self._exchange.inbox.drop(replica.placement)

    async def _finish_step(self, buffered: StepGradients, scale: float) -> bool:
        waited = await self._exchange.wait_for_room()
        with self._exchange.entry(self.step_count) as sum_for:
            for placement, gradients in buffered.items():
                merged = sum_for(placement)
                merged.steps += 1
                for gradient in gradients:
                    if not merged.add(gradient, scale):
                        self._faults.rejected.add(placement.id)
        if self._staleness is not None:
            waited |= await self._exchange.wait_until_seen(self.step_count - self._staleness)
        await self._install()
        return waited

    async def _flush(self) -> None:
        await self._exchange.flush()
        with self._closing_on_failure("flush()"):
            await self._install()

    def _before_fetch(self, gradient: Gradient) -> Gradient:
        return gradient if self._from_gpu is None else self._from_gpu.encode(gradient)

    def _after_fetch(self, gradient: Gradient) -> Gradient:
        if gradient.layout is None:
            return gradient
        words = gradient.values
        assert isinstance(words, np.ndarray)
        placement = gradient.placement
        values = np.empty(placement.size, sum_dtype(placement.spec.dtype))
        return Gradient(placement, codecs.decode(gradient.layout, words, values), None)
