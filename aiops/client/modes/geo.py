"""Geo: trains locally, and trades shares of its progress with the servers in the background."""

from __future__ import annotations

import functools

import numpy as np

from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.client.modes.background import BackgroundStepper
from aiops.client.modes.buffering import StepGradients
from aiops.client.modes.exchange import Exchange
from aiops.client.modes.local import LocalParameter, LocalStepper, difference
from aiops.client.modes.stepper import Start
from aiops.client.parameters import Parameters
from aiops.client.replicas import Replica
from aiops.client.transfers import Piece, Transfers
from aiops.protocol.modes import Async
from aiops.protocol.placement import Placement

_ONE_AT_A_TIME = Async(max_merge=1, queue_size=1)
_ROW_WIDTH_MIN = 4  # Narrower rows would cost more with their ids than they save.


class GeoSteps(LocalStepper, BackgroundStepper):
    """The stepper of Geo. An exchange begins only when the last one has come back: fetched values
    replace the base, so they must include every share already taken from it."""

    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        super().__init__(cluster, parameters, transfers, start)
        self._exchange = Exchange(cluster, parameters, self.uplink, _ONE_AT_A_TIME, start.step)

    async def before_overwrite(self, placement: Placement) -> None:
        if self._local(placement) is not None:
            await self._exchange.wait_until_fetched()

    async def after_overwrite(self, replica: Replica) -> None:
        if self._local(replica.placement) is not None:
            self._exchange.inbox.drop(replica.placement)
        await super().after_overwrite(replica)

    async def _finish_step(self, buffered: StepGradients, scale: float) -> bool:
        await self._train(buffered, scale)
        if self._exchange_is_due:
            return await self._begin_exchange()
        await self._install()
        return False

    async def _flush(self) -> None:
        for work in (functools.partial(self._begin_exchange, all_rows=True), self._install):
            await self._exchange.wait_until_fetched()  # Cancelled here, it leaves all in order.
            with self._closing_on_failure("flush()"):
                await work()

    async def _begin_exchange(self, all_rows: bool = False) -> bool:
        """Sends a share of the progress. Of a parameter that has had only sparse gradients it looks
        at those rows alone, unless `all_rows` has it look for edits of the others too."""
        waited = await self._exchange.wait_until_fetched()
        await self._install()
        await self._unfreeze_edited(self._frozen)
        shares = [await self._take_share(local, all_rows) for local in list(self._model.values())]
        with self._exchange.entry(self.step_count) as sum_for:
            for share in filter(None, shares):
                merged = sum_for(share.placement)
                merged.steps += 1
                merged.add(share)
        self._exchanged_at = self.step_count
        return waited

    async def _take_share(self, local: LocalParameter, all_rows: bool) -> Gradient | None:
        """Moves the base 1/N of the way to the weights, and gives the opposite of that move."""
        placement, rows = local.placement, None if local.touched is None else local.touched.take()
        if rows is not None and all_rows:
            await local.load(None)
            rows = np.flatnonzero(difference(local.base, local.weights).any(axis=1))
        share, fine = await local.delta_to_base(rows)
        if not fine:
            self._faults.rejected.add(placement.id)
        at = slice(None) if rows is None else rows
        share /= self._trainers
        moved = local.base[at] - share
        share, local.base[at] = difference(local.base[at], moved), moved  # Exactly what it took.
        changed = np.flatnonzero(share.any(axis=1))
        if not len(changed):
            return None
        if local.touched is not None and rows is not None:
            local.touched.add(rows[changed])  # The rest of their progress is still to go.
            return Gradient(placement, share[changed].ravel(), rows[changed])
        if placement.width >= _ROW_WIDTH_MIN and 2 * len(changed) < placement.height:
            return Gradient(placement, share[changed].ravel(), changed)
        return Gradient(placement, share.ravel(), None)

    async def _write(self, arrived: dict[Placement, list[Piece]]) -> None:
        await self._unfreeze_edited(arrived)
        await super()._write({p: pieces for p, pieces in arrived.items() if p not in self._model})
        for placement in arrived.keys() & self._model.keys():
            await _rebase(self._model[placement], arrived[placement])
        for placement in arrived.keys() & self._frozen.keys():
            await self._frozen[placement].watch(self._parameters.replica(placement.spec.name))


async def _rebase(local: LocalParameter, pieces: list[Piece]) -> None:
    """Makes the servers' values the base, and moves the weights by as much."""
    width, sparse = local.placement.width, [at for at, _ in pieces if not isinstance(at, slice)]
    rows = np.concatenate(sparse) if len(sparse) == len(pieces) else None
    await local.load(rows)
    for where, values in pieces:
        at = slice(where.start // width, where.stop // width) if isinstance(where, slice) else where
        fresh = values.astype(local.base.dtype, copy=False).reshape(-1, width)
        local.weights[at] = fresh + difference(local.weights[at], local.base[at])
        local.base[at] = fresh
    await local.store(rows)
