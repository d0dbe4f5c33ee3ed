"""The client's side of a Sync round."""

from __future__ import annotations

from dataclasses import dataclass, field

from aiops.client.channel import Call
from aiops.client.cluster import Cluster
from aiops.client.faults import Faults
from aiops.client.gradients import Gradient
from aiops.client.modes.stepper import Changes, Start, Stepper, StepResult
from aiops.client.parameters import Parameters
from aiops.client.transfers import Transfers
from aiops.errors import InvalidArgument
from aiops.protocol.modes import Sync
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TablePlacement


@dataclass(slots=True)
class Outcome:
    """The arbiter's decision on a round, and the faults that the shards reported."""

    applied: bool
    trainers: int
    faults: Faults = field(default_factory=Faults)


class SyncRounds(Stepper):
    """The stepper of Sync. Gradients leave at once, and a step commits them and waits for the new
    weights."""

    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        super().__init__(cluster, parameters, transfers, start)
        mode = cluster.settings.mode
        self._mode = mode if isinstance(mode, Sync) else Sync()
        self._round = start.round
        self._sent: dict[Placement, list[int]] = {}  # [id, dense pushes, sparse pushes]
        self._step_bytes = 0
        self._max_norm: float | None = None  # For the next commit alone.
        self._commit_call: Call | None = None  # Of a step that is not skipped, until its end.

    @property
    def open_round(self) -> int | None:
        return None if self._cluster.settings.dry else self._round

    @property
    def is_mid_update(self) -> bool:
        return self._mode.eager and bool(self._sent)

    async def send(self, gradient: Gradient) -> None:
        placement = gradient.placement
        if self._mode.eager and placement in self._sent:
            raise _not_when_eager(f"a second send_grad() of {placement.spec.name!r} in one step")
        if self._mode.eager and not isinstance(placement, TablePlacement):
            self._transfers.begin([self._parameters.replica(placement.spec.name).destination])
        try:
            counts = self._sent.setdefault(placement, [placement.id, 0, 0])
            counts[1 if gradient.rows is None else 2] += 1
            self._step_bytes += self.uplink.push(gradient)
        except BaseException as error:  # Ctrl-C: some shards would wait for the rest.
            self._cluster.abort(f"send_grad() was interrupted by {type(error).__name__}")
            raise

    def discard(self, placements: list[Placement] | None) -> None:
        if self._mode.eager:
            raise _not_when_eager("discard_grads()")
        sent = self._sent.keys() if placements is None else self._sent.keys() & placements
        unwanted = set(sent)
        for shard, channel in enumerate(self._cluster.channels):
            on_shard = [placement for placement in unwanted if shard in placement.blocks_by_shard]
            if on_shard and not self._cluster.settings.dry:
                # What has begun to leave arrives before the discard, and the rest never does.
                channel.withdraw(unwanted.__contains__)
                discards = [channel.message("discard", {"param": each.id}) for each in on_shard]
                channel.send(discards, urgent=True)
        self.uplink.discarded(unwanted)
        for placement in unwanted:
            del self._sent[placement]

    def forget(self, placement: Placement) -> None:
        if placement in self._sent:
            self.discard([placement])

    def tune(self, changes: Changes) -> None:
        if self._mode.eager:
            for placements, _ in changes:
                for late in self._sent.keys() & placements:
                    name = late.spec.name
                    raise _not_when_eager(f"set_hyperparameters() after send_grad() of {name!r}")
        self._tune_servers(changes)

    def clip_next(self, max_norm: float) -> None:
        if self._mode.eager:
            raise _not_when_eager("step(max_grad_norm=)")
        self._max_norm = max_norm

    def was_applied(self, start: Start) -> bool:
        if (call := self._commit_call) is not None and call.interim:
            return not call.interim[0][1].get("skip", bool)
        return (call is not None or self.is_mid_update) and start.reached > self.step_count

    async def step(self, skip: bool, scale: float) -> StepResult:
        if self._mode.eager and (skip or scale != 1):
            raise _not_when_eager("skip=True" if skip else "grad_scale")
        outcome = await self.run(skip, scale, self.step_count + 1)
        if outcome.faults:
            raise outcome.faults.error(f"in step {self.step_count}", self._parameters.names_of)
        return StepResult(self.step_count, outcome.applied, outcome.trainers)

    async def flush(self) -> None:
        await self._parameters.download([*self._parameters.registered.values()], "flush()")

    async def run(self, skip: bool, scale: float, clock: int) -> Outcome:
        """Commits one round and waits for its end. Afterwards this trainer has taken `clock`
        steps."""
        call = Call()
        try:
            if skip:
                self.discard(None)
            else:
                self._commit_call = call
            self._count_overlap()
            if staged := self._parameters.staged:
                async with self._transfers.filling(staged.values()):
                    await self._commit(call, skip, scale, clock)
            else:
                await self._commit(call, skip, scale, clock)
        except BaseException as error:
            self._cluster.abort(f"step() failed: {error!r}")
            raise
        self._commit_call = None
        outcome = self._outcome(call) if call.answers else Outcome(not skip, 1)
        if outcome.applied:
            self.uplink.applied(scale)
        else:
            self.uplink.discarded(self._sent)
        self.uplink.end_round()
        self._sent.clear()
        self._round += 1
        self.step_count = clock
        return outcome

    def _outcome(self, call: Call) -> Outcome:
        verdict = call.answers[self._cluster.arbiter]
        self.lowest_rank, self.leader = verdict.get("lowest_rank", int), verdict.get("leader", int)
        outcome = Outcome(verdict.get("applied", bool), verdict.get("trainers", int))
        for answer in call.answers.values():
            outcome.faults.read(answer)
        return outcome

    async def _commit(self, call: Call, skip: bool, scale: float, clock: int) -> None:
        """Commits at the arbiter first, and carries its verdict to the other shards."""
        cluster, doing = self._cluster, f"step {clock}"
        if cluster.settings.dry:
            return
        commit = {"step": self._round, "clock": clock, "skip": skip, "scale": scale}
        if self.leaving:
            commit["leaving"] = True
        if self._max_norm is not None:
            commit["max_norm"], self._max_norm = self._max_norm, None
        cluster.arbiter.request(call, "commit", {**commit, **self._for_shard(0)})
        if len(cluster.channels) > 1:
            await cluster.wait(call, doing, until=lambda: call.interim, peers=True)
            verdict = call.interim[0][1]
            for shard, channel in enumerate(cluster.channels[1:], 1):
                fields = {**commit, **self._for_shard(shard), "verdict": verdict.fields}
                channel.request(call, "commit", fields)
            clips = self._mode.max_grad_norm is not None or "max_norm" in verdict.fields
            if clips and not verdict.get("skip", bool):
                await self._share_norm(call, doing)
        await cluster.wait(call, doing, peers=True)

    async def _share_norm(self, call: Call, doing: str) -> None:
        """Adds up the shards' parts of the squared gradient norm, and tells each the total."""
        channels = self._cluster.channels
        await self._cluster.wait(
            call, doing, until=lambda: len(call.interim) > len(channels), peers=True
        )
        squared = sum(sorted(share.get("squared", float) for _, share in call.interim[1:]))
        for channel in channels:
            clip = channel.message("clip", {"step": self._round, "squared": squared})
            channel.send([clip], urgent=True)

    def _for_shard(self, shard: int) -> dict[str, list[list[int]]]:
        sent = [counts for each, counts in self._sent.items() if shard in each.blocks_by_shard]
        shared = self._parameters.shared.values()
        # An eager block may be on its way already, and nothing must overtake it.
        if not shared or self._mode.eager or not self._cluster.channels[shard].shares_memory:
            return {"sent": sent}
        return {"sent": sent, "into": list(shared)}

    def _count_overlap(self) -> None:
        self.gradient_bytes += self._step_bytes
        if (sent := self._step_bytes - self._cluster.queued_bytes()) > 0:
            self.overlapped_bytes += sent
        self._step_bytes = 0


def _not_when_eager(what: str) -> InvalidArgument:
    return InvalidArgument(
        f"{what} is not possible with eager=True, where a gradient may be applied as soon as it "
        "is sent; use Sync(eager=False)"
    )
