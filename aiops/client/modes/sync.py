"""The client's side of a Sync round."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.commit import Commit, Fields
from aiops.client.faults import Faults
from aiops.client.gradients import Gradient
from aiops.client.modes.stepper import Changes, Start, Stepper, StepResult
from aiops.client.parameters import Parameters
from aiops.client.replicas import Replica
from aiops.client.transfers import Transfers
from aiops.client.waiting import Condition
from aiops.device import Destination
from aiops.errors import ClientClosed, Error, InvalidArgument
from aiops.protocol.modes import Sync
from aiops.protocol.placement import Placement
from aiops.protocol.routes import without_crashes
from aiops.protocol.tables import TablePlacement
from wire import Message
from wire.frames import items
from wire.outbox import payload_bytes

_WAITING_BYTES_MAX = 64 << 10  # A smaller pack waits for more gradients, or for the commit.


@dataclass(slots=True)
class Outcome:
    """The arbiter's decision on a round, and the faults that the shards reported."""

    applied: bool
    trainers: int
    deferred: Sequence[int] = ()  # The parameters whose gradients the next round defers.
    faults: Faults = field(default_factory=Faults)


@dataclass(slots=True)
class _OpenRound:
    commit: Commit
    call: Call
    skip: bool
    scale: float
    clock: int  # The steps that this trainer has taken once it ends.
    channels: list[Channel]  # A resize may replace the cluster's once the round is over.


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
        self._tuned: Changes = []  # In this round.
        self._max_norm: float | None = None  # For the next commit alone.
        self._open: _OpenRound | None = None  # From the commit until the round's end.
        self._relaying = threading.Lock()  # Each shard is heard on a thread of its own.

    @property
    def open_round(self) -> int | None:
        return None if self._cluster.settings.dry else self._round

    @property
    def is_mid_update(self) -> bool:
        return self._mode.eager and bool(self._sent)

    async def send(self, gradient: Gradient) -> None:
        await self.send_all([gradient])

    async def send_all(self, gradients: list[Gradient]) -> None:
        sent, eager = self._sent, self._mode.eager
        if eager:
            names = []
            for gradient in gradients:
                names.append(name := gradient.placement.spec.name)
                if gradient.placement in sent:
                    raise _not_when_eager(f"a second send_grad() of {name!r} in one step")
            if staged := self._parameters.staged:
                self._transfers.begin([staged[name] for name in names if name in staged])
        try:
            for gradient in gradients:
                counts = sent.setdefault(gradient.placement, [gradient.placement.id, 0, 0])
                if type(gradient.placement) is TablePlacement:
                    counts[2] = 1  # Its gradients are added up on this side.
                else:
                    counts[1 if gradient.rows is None else 2] += 1
            self._step_bytes += self.uplink.push(gradients)
            self.uplink.flush(0 if eager else _WAITING_BYTES_MAX)
            if eager:
                self._step_bytes += self.uplink.send_tables()
        except BaseException as error:  # Ctrl-C: some shards would wait for the rest.
            self._cluster.abort(f"send_grad() was interrupted by {type(error).__name__}")
            raise

    def discard(self, placements: list[Placement] | None) -> None:
        if self._mode.eager:
            raise _not_when_eager("discard_grads()")
        sent = self._sent.keys() if placements is None else self._sent.keys() & placements
        unwanted = set(sent)
        queued = [each for each in unwanted if type(each) is not TablePlacement]
        if any(placement.small for placement in unwanted):
            self.uplink.recall_packs()
        for shard, channel in enumerate(self._cluster.channels):
            on_shard = [placement for placement in queued if shard in placement.blocks_by_shard]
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
        self._tuned += changes

    def follow(self) -> None:
        self._round = without_crashes(self._round)
        if (round := self._open) is not None and not round.call.pending:
            return
        if self._tuned:
            self._tune_servers(self._tuned)
        for placement, counts in self.uplink.send_again().items():
            self._sent[placement][1:] = counts
        if round is not None:
            round.channels, old = self._cluster.channels, round.commit.by_shard[0]
            kept = {key: old[key] for key in old.keys() - {"sent", "into", "deferred"}}
            early = "early" in old
            round.commit = Commit(self._by_shard({**kept, "step": self._round}, early))
            for channel in round.channels:
                channel.announces_blocks = early
            self._send_commit(round, [], early)

    def clip_next(self, max_norm: float) -> None:
        if self._mode.eager:
            raise _not_when_eager("max_grad_norm=")
        self._max_norm = max_norm

    def was_applied(self, start: Start) -> bool:
        if (round := self._open) is not None and round.skip:
            return False
        if round is not None and round.commit.verdict is not None:
            return not round.commit.verdict.get("skip", bool)
        return (round is not None or self.is_mid_update) and start.reached > self.step_count

    async def step(self, skip: bool, scale: float) -> StepResult:
        await self._begin(skip, scale, self.step_count + 1, early=False)
        return self._result(await self._end())

    async def commit(self, skip: bool, scale: float) -> None:
        """Does the first half of `step()`. The round then goes on without a waiting caller."""
        await self._begin(skip, scale, self.step_count + 1, early=True)
        for channel in self._cluster.channels:
            channel.announces_blocks, channel.answers_quickly = True, False
            channel.connection.resume_receiver()
            channel.reorder(_forward_order)

    async def wait_for(self, replica: Replica) -> bool:
        """Waits until a replica has what the committed round brings it. Returns False if the round
        has failed, which `finish()` then reports."""
        round, param = self._open, replica.placement.id
        assert round is not None

        def whole() -> bool:
            if (channels := round.channels) is not self._cluster.channels:
                return not round.call.pending
            for shard in replica.placement.blocks_by_shard:
                landed = channels[shard].blocks_landed.get(param, 0)
                is_over = channels[shard] in round.call.answers
                if not is_over and round.commit.may_send(shard, param, landed):
                    return False
            return True

        return await self._wait(round, whole, replica.destination)

    async def wait_for_verdict(self) -> StepResult | None:
        """Returns the committed round's result, or None if it failed or ended without a verdict."""
        round = self._open
        assert round is not None
        sound = await self._wait(round, lambda: round.commit.verdict is not None)
        if not sound or (verdict := round.commit.verdict) is None:
            return None
        trainers = len(verdict.get("members", list))
        return StepResult(round.clock, not verdict.get("skip", bool), trainers)

    async def _wait(
        self, round: _OpenRound, until: Condition, filled: Destination | None = None
    ) -> bool:
        cluster = self._cluster
        try:
            if not until():
                await cluster.wait(round.call, f"step {round.clock}", until=until, peers=True)
            if filled is not None and not filled.direct and round.call.error is None:
                await self._transfers.finish([filled])
        except Error as error:
            round.call.error = error
            cluster.abort(f"step() failed: {error!r}")
        except BaseException as error:
            round.call.error = ClientClosed(f"the step was broken off by {error!r}; connect again")
            cluster.abort(f"step() failed: {error!r}")
            raise
        return round.call.error is None

    async def finish(self) -> StepResult:
        """Does the second half of `step()`."""
        return self._result(await self._end())

    async def flush(self) -> None:
        await self._parameters.download([*self._parameters.registered.values()], "flush()")

    async def run(self, skip: bool, scale: float, clock: int) -> Outcome:
        """Commits one round and waits for its end. Afterwards this trainer has taken `clock`
        steps."""
        await self._begin(skip, scale, clock, early=False)
        return await self._end()

    async def _begin(self, skip: bool, scale: float, clock: int, early: bool) -> None:
        """Sends the commit. `early` says that the caller will wait for single replicas."""
        if self._mode.eager and (skip or scale != 1):
            raise _not_when_eager("skip=True" if skip else "grad_scale")
        cluster = self._cluster
        try:
            if skip:
                self.discard(None)
            self._step_bytes += self.uplink.send_tables()
            self.uplink.send_deferred()
            packs = self.uplink.flush(but=cluster.channels[0])
            self.gradient_bytes += self._step_bytes
            unsent = cluster.queued_bytes() + sum(map(payload_bytes, packs))
            if (sent := self._step_bytes - unsent) > 0:
                self.overlapped_bytes += sent
            self._step_bytes = 0
            if staged := self._parameters.staged:
                await self._transfers.wait_for_device(staged.values())
            fields = {"step": self._round, "clock": clock, "skip": skip, "scale": scale}
            commit, call = Commit(self._by_shard(fields, early)), Call()
            self._open = _OpenRound(commit, call, skip, scale, clock, cluster.channels)
            call.listener = self._relay
            if not cluster.settings.dry:
                self._send_commit(self._open, packs, early)
        except BaseException as error:
            cluster.abort(f"step() failed: {error!r}")
            raise

    def _send_commit(self, round: _OpenRound, packs: list[Message], early: bool) -> None:
        channels, commit = round.channels, round.commit
        channels[0].request(round.call, "commit", commit.by_shard[0], behind=packs)
        for shard, op, preview in commit.previews() if early and self._mode.eager else ():
            (channel := channels[shard]).due_listener = self._relay
            channel.send([channel.message(op, preview)], urgent=True)

    def _relay(self, origin: Channel, message: Message) -> None:
        """Passes on what a shard says of the round. It runs on the thread that has heard it."""
        if (round := self._open) is None:
            return
        if origin not in (channels := round.channels):
            return
        with self._relaying:
            outgoing = round.commit.hear(channels.index(origin), message)
        for shard, op, fields in outgoing:
            channel = channels[shard]
            if op == "commit":
                channel.request(round.call, op, fields)
            else:
                channel.send([channel.message(op, fields)], urgent=True)

    async def _end(self) -> Outcome:
        cluster, round = self._cluster, self._open
        assert round is not None
        call, staged = round.call, self._parameters.staged
        try:
            await cluster.wait(call, f"step {round.clock}", peers=True)
            await self._parameters.confirm()
            if staged:
                await self._transfers.finish(staged.values())
        except BaseException as error:
            self._transfers.end(staged.values())
            cluster.abort(f"step() failed: {error!r}")
            raise
        outcome = self._outcome(round) if call.answers else Outcome(not round.skip, 1)
        if outcome.applied:
            self.uplink.applied(round.scale)
        else:
            self.uplink.discarded(self._sent)
        self.uplink.end_round(outcome.deferred)
        for channel in cluster.channels:
            channel.blocks_landed.clear()
            channel.announces_blocks, channel.due_listener = False, None
        self._sent.clear()
        self._tuned.clear()
        self._open, self.step_count = None, round.clock
        self._round += 1
        return outcome

    def _result(self, outcome: Outcome) -> StepResult:
        if outcome.faults:
            raise outcome.faults.error(f"in step {self.step_count}", self._parameters.names_of)
        return StepResult(self.step_count, outcome.applied, outcome.trainers)

    def _outcome(self, round: _OpenRound) -> Outcome:
        call = round.call
        verdict = call.answers[round.channels[0]]
        self.lowest_rank, self.leader = verdict.get("lowest_rank", int), verdict.get("leader", int)
        outcome = Outcome(verdict.get("applied", bool), verdict.get("trainers", int))
        if "deferred" in verdict.fields:
            outcome.deferred = items(verdict.fields, "deferred", int)
        for answer in call.answers.values():
            outcome.faults.read(answer)
        return outcome

    def _by_shard(self, common: Fields, early: bool) -> list[Fields]:
        """Returns the fields of each shard's commit."""
        if early:
            common["early"] = True
        if self.leaving:
            common["leaving"] = True
        if self._max_norm is not None:
            common["max_norm"], self._max_norm = self._max_norm, None
        # A server writes into shared replicas unannounced. An eager block may be on its way
        # already, and nothing must overtake it.
        shared = () if early or self._mode.eager else self._parameters.shared.values()
        commits = []
        for shard, channel in enumerate(self._cluster.channels):
            sent = [counts for each, counts in self._sent.items() if shard in each.blocks_by_shard]
            commits.append({**common, "sent": sent})
            if shared and channel.shares_memory:
                commits[-1]["into"] = list(shared)
        if early and (deferred := self.uplink.propose_deferred()):
            commits[0]["deferred"] = deferred
        return commits


def _forward_order(message: Message) -> int:
    """Once backward is over, what the next forward pass needs first should leave first."""
    return int(message.fields.get("param", -1))


def _not_when_eager(what: str) -> InvalidArgument:
    return InvalidArgument(
        f"{what} is not possible with eager=True, where a gradient may be applied as soon as it "
        "is sent; use Sync(eager=False)"
    )
