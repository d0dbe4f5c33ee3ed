"""The client's side of a Sync round."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from aiops import checks
from aiops.client.channel import Call
from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.client.parameters import Parameters
from aiops.client.transfers import Transfers
from aiops.errors import InvalidArgument, NonFinite
from aiops.placement import Placement
from wire.frames import items
from wire.outbox import SMALL_BYTES


@dataclass(frozen=True)
class StepResult:
    step: int
    """The number of steps that the job has finished, skipped ones included."""
    applied: bool
    """False if a trainer skipped the step."""
    trainers: int
    """The number of trainers in the round, which the summed gradients were divided by."""


class SyncRounds:
    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, step: int
    ) -> None:
        self.lowest_rank = 0
        self._transfers = transfers
        self.step_count = step
        self.totals: dict[str, float] = dict.fromkeys(
            ("steps", "gradients", "gradient_bytes", "overlapped_bytes", "step_seconds"), 0
        )
        self._cluster = cluster
        self._parameters = parameters
        self._mode = cluster.settings.mode
        self._sent: dict[Placement, list[int]] = {}  # [id, dense pushes, sparse pushes]
        self._step_bytes = 0

    def send(self, gradient: Gradient) -> None:
        placement = gradient.placement
        if self._mode.eager and placement in self._sent:
            raise _not_when_eager(f"a second send_grad() of {placement.spec.name!r} in one step")
        if self._mode.eager:
            self._transfers.begin([self._parameters.replica(placement.spec.name).destination])
        batches = gradient.messages(self._cluster.channels)
        # Small gradients overtake, so that they share frames instead of lying between large ones.
        small = gradient.rows is None and placement.nbytes <= SMALL_BYTES
        try:
            counts = self._sent.setdefault(placement, [placement.id, 0, 0])
            counts[1 if gradient.rows is None else 2] += 1
            for channel, messages in batches.items():
                channel.send(messages, urgent=small)
        except BaseException as error:  # Ctrl-C: some shards would wait for the rest.
            self._cluster.abort(f"send_grad() was interrupted by {type(error).__name__}")
            raise
        self._step_bytes += gradient.values.nbytes
        self.totals["gradients"] += 1

    def discard(self, placements: list[Placement] | None) -> None:
        if self._mode.eager:
            raise _not_when_eager("discard_grads()")
        sent = self._sent.keys() if placements is None else self._sent.keys() & placements
        unwanted = set(sent)
        for shard, channel in enumerate(self._cluster.channels):
            held = [placement for placement in unwanted if shard in placement.blocks_by_shard]
            if held:
                # What has begun to leave arrives before the discard, and the rest never does.
                channel.withdraw(unwanted.__contains__)
                discards = [channel.message("discard", {"param": each.id}) for each in held]
                channel.send(discards, urgent=True)
        for placement in unwanted:
            del self._sent[placement]

    def forget(self, placement: Placement) -> None:
        if placement in self._sent:
            self.discard([placement])

    def tune(self, changes: list[tuple[list[Placement], dict[str, Any]]]) -> None:
        if self._mode.eager:
            for placements, _ in changes:
                for late in self._sent.keys() & placements:
                    name = late.spec.name
                    raise _not_when_eager(f"set_hyperparameters() after send_grad() of {name!r}")
        for channel in self._cluster.channels:
            messages = [
                channel.message("tune", {"params": [each.id for each in group], "values": values})
                for group, values in changes
            ]
            channel.send(messages, urgent=True)

    async def step(self, skip: bool, grad_scale: float) -> StepResult:
        skip = checks.flag("skip", skip)
        scale = checks.number("grad_scale", grad_scale, positive=True)
        if self._mode.eager and (skip or scale != 1):
            raise _not_when_eager("skip=True" if skip else "grad_scale")
        start, call = time.perf_counter(), Call()
        try:
            if skip:
                self.discard(None)
            self._count_overlap()
            if staged := self._parameters.staged:
                async with self._transfers.filling(staged.values()):
                    await self._commit(call, skip, scale)
            else:
                await self._commit(call, skip, scale)
        except BaseException as error:
            self._cluster.abort(f"step() failed: {str(error) or type(error).__name__}")
            raise
        outcome = call.answers[self._cluster.arbiter]
        self.lowest_rank = outcome.get("lowest_rank", int)
        self._sent.clear()
        self.step_count += 1
        self.totals["steps"] += 1
        self.totals["step_seconds"] += time.perf_counter() - start
        for answer in call.answers.values():
            if answer.fields.get("rejected") or answer.fields.get("overflowed"):
                raise self._non_finite(call)
        return StepResult(
            self.step_count, outcome.get("applied", bool), outcome.get("trainers", int)
        )

    async def _commit(self, call: Call, skip: bool, scale: float) -> None:
        cluster, doing = self._cluster, f"step {self.step_count + 1}"
        commit = {"step": self.step_count, "skip": skip, "scale": scale}
        cluster.arbiter.request(call, "commit", {**commit, "sent": self._sent_to(0)})
        if len(cluster.channels) > 1:
            await cluster.wait(call, doing, until=lambda: call.news, peers=True)
            verdict = call.news[0][1]
            for shard, channel in enumerate(cluster.channels[1:], 1):
                fields = {**commit, "sent": self._sent_to(shard), "verdict": verdict.fields}
                channel.request(call, "commit", fields)
            if self._mode.max_grad_norm is not None and not verdict.get("skip", bool):
                await self._share_norm(call, doing)
        await cluster.wait(call, doing, peers=True)

    async def _share_norm(self, call: Call, doing: str) -> None:
        """Each shard knows its share of the squared norm, and needs the total."""
        channels = self._cluster.channels
        await self._cluster.wait(
            call, doing, until=lambda: len(call.news) > len(channels), peers=True
        )
        squared = sum(sorted(share.get("squared", float) for _, share in call.news[1:]))
        for channel in channels:
            clip = channel.message("clip", {"step": self.step_count, "squared": squared})
            channel.send([clip], urgent=True)

    def _sent_to(self, shard: int) -> list[list[int]]:
        return [counts for each, counts in self._sent.items() if shard in each.blocks_by_shard]

    def _count_overlap(self) -> None:
        self.totals["gradient_bytes"] += self._step_bytes
        self.totals["overlapped_bytes"] += max(0, self._step_bytes - self._cluster.queued_bytes())
        self._step_bytes = 0

    def _non_finite(self, call: Call) -> NonFinite:
        faults = []
        for key, fault in (
            (
                "rejected",
                "the gradient of {} holds NaN or infinity; those blocks count as not sent",
            ),
            ("overflowed", "the update of {} overflowed; those elements are unchanged"),
        ):
            ids = {id for answer in call.answers.values() for id in items(answer.fields, key, int)}
            registered = self._parameters.registered.items()
            if names := [repr(name) for name, each in registered if each.placement.id in ids]:
                faults.append(fault.format(", ".join(names)))
        return NonFinite(
            f"in step {self.step_count}, {' and '.join(faults)}. The rest of the step is applied. "
            "Lower the learning rate, or pass skip=True for such steps"
        )


def _not_when_eager(what: str) -> InvalidArgument:
    return InvalidArgument(
        f"{what} is not possible with eager=True, where a gradient may be applied as soon as it "
        "is sent; use Sync(eager=False)"
    )
