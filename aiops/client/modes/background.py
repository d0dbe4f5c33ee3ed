"""What Async and Geo share: steps that leave the network to an `Exchange`."""

from __future__ import annotations

from aiops.client.modes.buffering import BufferingStepper
from aiops.client.modes.exchange import Exchange
from aiops.client.transfers import Piece
from aiops.protocol.placement import Placement


class BackgroundStepper(BufferingStepper):
    """A stepper whose `Exchange` sends and fetches while training goes on."""

    _exchange: Exchange
    _steps_seen = _staleness_sum = _staleness_max = 0

    @property
    def has_unsent_steps(self) -> bool:
        """Is also true if a fault is waiting for an unfinished step, so that a flush raises it."""
        exchange = self._exchange
        in_flight = exchange.sent < exchange.entered
        self._faults.add(exchange.take_faults())
        return in_flight or bool(self._buffered and self._faults)

    @property
    def unconfirmed_steps(self) -> int:
        return self.step_count - self._exchange.sent_clock

    def check(self) -> None:
        self._exchange.check()
        self._faults.add(self._exchange.take_faults())
        super().check()

    def forget(self, placement: Placement) -> None:
        super().forget(placement)
        self._exchange.forget(placement)

    async def wait_until_idle(self) -> None:
        await self._exchange.flush()

    def rewind(self, step: int) -> None:
        super().rewind(step)
        self._exchange.rewind(step)

    def stats(self) -> dict[str, float]:
        return {
            **super().stats(),
            "queue_depth": self._exchange.depth,
            "queue_depth_max": self._exchange.depth_max,
            "staleness_mean": self._staleness_sum / max(self._steps_seen, 1),
            "staleness_max": self._staleness_max,
        }

    async def _install(self) -> None:
        """Writes the values that have arrived into the registered arrays."""
        exchange, registered = self._exchange, self._parameters.registered
        staleness = max(0, self.step_count - exchange.seen)  # Read first: more may arrive.
        arrived = exchange.inbox.take()
        await self._write({p: pieces for p, pieces in arrived.items() if p.spec.name in registered})
        self._trainers, self.lowest_rank = exchange.trainers, exchange.lowest_rank
        self.leader = self.leader if exchange.leader is None else exchange.leader
        self._steps_seen += 1
        self._staleness_sum += staleness
        self._staleness_max = max(self._staleness_max, staleness)

    async def _write(self, arrived: dict[Placement, list[Piece]]) -> None:
        replica = self._parameters.replica
        changes = {replica(p.spec.name).destination: pieces for p, pieces in arrived.items()}
        await self._transfers.write(changes)
