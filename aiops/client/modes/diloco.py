"""DiLoCo: trains locally, and now and then sends its progress through a Sync round."""

from __future__ import annotations

from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.client.modes.buffering import StepGradients
from aiops.client.modes.local import LocalStepper
from aiops.client.modes.stepper import Start
from aiops.client.modes.sync import SyncRounds
from aiops.client.parameters import Parameters
from aiops.client.transfers import Transfers
from wire import Array


class DiLoCoSteps(LocalStepper):
    """The stepper of DiLoCo. Its gradient for the servers is the change since the last round."""

    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        super().__init__(cluster, parameters, transfers, start)
        self._rounds = SyncRounds(cluster, parameters, transfers, start)
        self.uplink = self._rounds.uplink

    async def local_weights(self) -> dict[str, tuple[Array, Array]]:
        await self._unfreeze_edited(self._frozen)
        found = {}
        for placement, local in self._model.items():
            if (await local.delta_to_base(None))[0].any():
                found[placement.spec.name] = local.weights.ravel(), local.base.ravel()
        return found

    def follow(self) -> None:
        self._rounds.follow()

    async def _finish_step(self, buffered: StepGradients, scale: float) -> bool:
        await self._train(buffered, scale)
        if due := self._exchange_is_due:
            await self._synchronize()
        return due

    async def _flush(self) -> None:
        with self._closing_on_failure("flush()"):
            await self._synchronize()

    async def _synchronize(self) -> None:
        await self._unfreeze_edited(self._frozen)
        for placement, local in self._model.items():
            delta, fine = await local.delta_to_base(None)
            if not fine:
                self._faults.rejected.add(placement.id)
            if delta.any():  # As in Sync, what nobody has trained is left alone.
                await self._rounds.send(Gradient(placement, delta.ravel(), None))
        self._rounds.leaving = self.leaving
        outcome = await self._rounds.run(False, 1.0, self.step_count)
        self._faults.add(outcome.faults)
        self._trainers, self.lowest_rank = outcome.trainers, self._rounds.lowest_rank
        self.leader, self._exchanged_at = self._rounds.leader, self.step_count
        for placement, local in self._model.items():
            await local.reset(self._parameters.replica(placement.spec.name))
        for placement, local in self._frozen.items():  # Another trainer may have changed them.
            await local.watch(self._parameters.replica(placement.spec.name))
