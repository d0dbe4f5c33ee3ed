"""What the client asks of a mode."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.client.parameters import Parameters, Replica
from aiops.client.transfers import Transfers
from aiops.client.uplink import Uplink
from aiops.protocol.placement import Placement

Changes: TypeAlias = list[tuple[list[Placement], dict[str, Any]]]


@dataclass(frozen=True)
class StepResult:
    step: int
    """The number of steps finished, skipped ones included."""
    applied: bool
    """False if the step was skipped."""
    trainers: int
    """In Sync, those of the round, which the summed gradients were divided by. Else the job's
    trainers, as last heard."""


@dataclass(frozen=True)
class Start:
    """Where a client enters its job."""

    round: int
    step: int


class Stepper(ABC):
    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        self.step_count = start.step
        self.lowest_rank = 0
        self.leaving = False  # Set before the last flush.
        self.uplink = Uplink(cluster)
        self.overlapped_bytes = self.gradient_bytes = 0
        self._cluster = cluster
        self._parameters = parameters
        self._transfers = transfers

    @abstractmethod
    async def send(self, gradient: Gradient) -> None: ...

    @abstractmethod
    def discard(self, placements: list[Placement] | None) -> None: ...

    @abstractmethod
    def tune(self, changes: Changes) -> None: ...

    @abstractmethod
    async def step(self, skip: bool, scale: float) -> StepResult: ...

    @abstractmethod
    async def flush(self) -> None: ...

    @abstractmethod
    def forget(self, placement: Placement) -> None:
        """Its replica is about to be unregistered."""

    @property
    def has_unsent_steps(self) -> bool:
        return False

    @property
    def open_round(self) -> int | None:
        """The number of the round that this step ends in, if it does."""
        return None

    @property
    def is_mid_update(self) -> bool:
        """Whether some of this step may have been applied already."""
        return False

    def check(self) -> None:
        """Raises, once, what has gone wrong since the last call."""
        return

    async def drain(self, placement: Placement) -> None:
        """Before its array or the servers' value is overwritten: nothing older may follow."""
        return

    async def restart(self, replica: Replica) -> None:
        """After that, and after its first registration."""
        return

    async def settle(self) -> None:
        """Waits until nothing is on its way in the background."""
        return

    def rewind(self, step: int) -> None:
        """The job has been loaded, and is at this step."""
        self.step_count = step
        self.uplink.forgive()

    def stats(self) -> dict[str, float]:
        return {
            "gradient_bytes": self.gradient_bytes,
            "overlapped_bytes": self.overlapped_bytes,
            "queue_depth": 0,
            "queue_depth_max": 0,
            "staleness_mean": 0.0,
            "staleness_max": 0,
            **self.uplink.stats(),
        }

    def _tune_servers(self, changes: Changes) -> None:
        if self._cluster.settings.dry:
            return
        for channel in self._cluster.channels:
            messages = [
                channel.message("tune", {"params": [each.id for each in group], "values": values})
                for group, values in changes
            ]
            channel.send(messages, urgent=True)
