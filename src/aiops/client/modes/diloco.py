"""DiLoCo: trains locally, and now and then sends its progress through a Sync round."""

from __future__ import annotations

from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.client.modes.holding import Held, HoldingStepper
from aiops.client.modes.local import LocalModel
from aiops.client.modes.stepper import Changes, Start
from aiops.client.modes.sync import SyncRounds
from aiops.client.parameters import Parameters, Replica
from aiops.client.transfers import Transfers
from aiops.modes import DiLoCo
from aiops.placement import Placement


class DiLoCoSteps(HoldingStepper):
    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        super().__init__(cluster, parameters, transfers, start)
        mode = cluster.settings.mode
        assert isinstance(mode, DiLoCo)
        self._every = mode.every
        self._exchanged_at = start.step
        self._model = LocalModel()
        self._rounds = SyncRounds(cluster, parameters, transfers, start)
        self.uplink = self._rounds.uplink

    @property
    def has_unsent_steps(self) -> bool:
        return self.step_count > self._exchanged_at

    def tune(self, changes: Changes) -> None:
        self._model.tune(changes)

    def rewind(self, step: int) -> None:
        super().rewind(step)
        self._exchanged_at = step
        self._model.forget_state()

    def forget(self, placement: Placement) -> None:
        super().forget(placement)
        self._model.pop(placement, None)

    async def restart(self, replica: Replica) -> None:
        await self._model.restart(replica, self._transfers)

    async def _finish_step(self, held: Held, scale: float) -> bool:
        await self._model.train(held, scale, self._faults)
        if due := self.step_count - self._exchanged_at >= self._every:
            await self._meet()
        return due

    async def _flush(self) -> None:
        with self._closing_on_failure("flush()"):
            await self._meet()

    async def _meet(self) -> None:
        for placement, local in self._model.items():
            delta, fine = await local.regress(None)
            if not fine:
                self._faults.rejected.add(placement.id)
            if delta.any():  # As in Sync, what nobody has trained is left alone.
                await self._rounds.send(Gradient(placement, delta.ravel(), None))
        self._rounds.leaving = self.leaving
        outcome = await self._rounds.run(False, 1.0, self.step_count)
        self._faults.add(outcome.faults)
        self._trainers, self.lowest_rank = outcome.trainers, self._rounds.lowest_rank
        self._exchanged_at = self.step_count
        for placement, local in self._model.items():
            await local.restart(self._parameters.replica(placement.spec.name))
