"""The interface between the client and its mode."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.client.parameters import Parameters
from aiops.client.replicas import Replica
from aiops.client.transfers import Transfers
from aiops.client.uplink import Uplink
from aiops.errors import InvalidArgument
from aiops.protocol.placement import Placement
from wire import Array

Changes: TypeAlias = list[tuple[list[Placement], dict[str, Any]]]


@dataclass(frozen=True)
class StepResult:
    """What `step()` returns."""

    step: int
    """The number of steps finished, skipped ones included."""
    applied: bool
    """False if the step was skipped."""
    trainers: int
    """In Sync, those of the round, which the summed gradients were divided by. Else the job's
    trainers, as last heard."""


@dataclass(frozen=True)
class Start:
    """The round and the step count at which a client enters its job."""

    round: int
    step: int
    leader: int = 0
    late: bool = False  # The job's other trainers were training already.
    finished: bool = False  # The job's last trainers had finished their work.
    reached: int = 0  # The latest step that any shard has applied, in whole or in part.


class Stepper(ABC):
    """Does a mode's part of the client's calls: what becomes of a gradient, and how a step ends."""

    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        self.step_count = start.step
        self.lowest_rank = 0
        self.leader = start.leader
        self.leaving = False  # Set before the last flush.
        self.uplink = Uplink(cluster)
        self.overlapped_bytes = self.gradient_bytes = 0
        self._cluster = cluster
        self._parameters = parameters
        self._transfers = transfers

    @abstractmethod
    async def send(self, gradient: Gradient) -> None:
        """Takes a checked gradient of the current step."""

    async def send_all(self, gradients: list[Gradient]) -> None:
        """Takes several, each of another parameter."""
        for gradient in gradients:
            await self.send(gradient)

    @abstractmethod
    def discard(self, placements: list[Placement] | None) -> None:
        """Drops this step's gradients of some parameters, or for None of all."""

    @abstractmethod
    def tune(self, changes: Changes) -> None:
        """Changes hyperparameters, from the current step on."""

    @abstractmethod
    async def step(self, skip: bool, scale: float) -> StepResult:
        """Ends the step, and refreshes the replicas as the mode says."""

    @abstractmethod
    async def flush(self) -> None:
        """Sends all finished steps, and refreshes the replicas."""

    @abstractmethod
    def forget(self, placement: Placement) -> None:
        """Drops all that is kept for a parameter, which is about to be unregistered."""

    @property
    def has_unsent_steps(self) -> bool:
        return False

    @property
    def open_round(self) -> int | None:
        """The number of the round that will end this step, or None if no round will."""
        return None

    @property
    def is_mid_update(self) -> bool:
        """Whether some of this step may have been applied already."""
        return False

    def clip_next(self, max_norm: float) -> None:
        """Has the step that follows at once clip its mean gradient."""
        raise InvalidArgument(
            f"step(max_grad_norm=) clips the mean of a round of Sync, and the mode is "
            f"{type(self._cluster.settings.mode).__name__}; clip each gradient before sending it"
        )

    def was_applied(self, start: Start) -> bool:
        """Says whether some of the step that a crash broke off has reached the weights. `start` is
        how the job stood afterwards."""
        return False

    @property
    def unconfirmed_steps(self) -> int:
        """How many finished steps the servers may not have."""
        return 0

    async def unfreeze(self, replicas: list[Replica]) -> None:
        """Makes ready to train those of these replicas that are frozen."""
        await self._parameters.unfreeze(replicas)

    async def local_weights(self) -> dict[str, tuple[Array, Array]]:
        """Returns the parameters whose progress cannot be sent without the other trainers: flat,
        as they are now and as that progress began."""
        return {}

    async def local_state(self, name: str) -> dict[str, Array]:
        """Returns a parameter's values and optimizer state, if it is trained on this side."""
        return {}

    def assign_local_state(self, name: str, state: dict[str, Array]) -> None:
        """Replaces the state of the optimizer that trains a parameter on this side, if any."""
        return

    def check(self) -> None:
        """Raises, once, what has gone wrong since the last call."""
        return

    async def before_overwrite(self, placement: Placement) -> None:
        """Waits for this parameter's background transfers, which would otherwise undo the coming
        write to its replica or to the servers' value."""
        return

    async def after_overwrite(self, replica: Replica) -> None:
        """Drops what the mode knew of a replica that has just been registered or overwritten."""
        return

    async def wait_until_idle(self) -> None:
        """Waits until nothing is on its way in the background."""
        return

    def follow(self) -> None:
        """Sends again what the old shards had of an unfinished round, after a resize."""
        return

    def rewind(self, step: int) -> None:
        """Sets the step count, after a load or a crash has replaced the job's state."""
        self.step_count = step
        self.uplink.drop_residuals()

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
