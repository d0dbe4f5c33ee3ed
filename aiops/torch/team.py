"""Keeps a client's `DataParallel`s in step with trainers that finish early or are restarted.

Such a trainer stands by, and the others' collectives go on without it. They learn of it from the
meeting of each backward pass, so nothing is added to a step until there is state to pass on.
"""

from __future__ import annotations

import contextlib
import json
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import aiops
from aiops.protocol.collectives import GATHERED, STEP_IS_DUE
from aiops.torch import pending, sync_batch_norm
from aiops.torch.averaging import Averager
from aiops.torch.carried import Carried
from aiops.torch.handover import Export, Handover, Role, hand_over
from aiops.torch.portable import Encoder
from aiops.torch.replicas import retried, text_from
from aiops.torch.step_ends import StepEnds

_STARTING, _TRAINING, _FINISHED = "starting", "training", "finished"  # Labels for standing by.
_NO_STATE = (
    "the other trainers are training already, and DataParallel cannot join them without their "
    "optimizer's state; on all trainers, give every DataParallel state=, such as "
    'state={"optimizer": optimizer}, or restart them all'
)


class _RanOut(aiops.Error, RuntimeError):
    """Scripts for DDP catch a RuntimeError under `throw_on_early_termination`."""


class Joining(NamedTuple):
    """The options of `join()`."""

    counts_finished: bool
    throws: bool


@dataclass(eq=False)
class Player:
    """A wrapper, as its team knows it."""

    averager: Averager
    carried: Carried
    is_copy: bool = False
    was_training: bool = True  # The module's mode in the last backward pass.
    buffers_are_due: bool = True  # Under `join()`: the last forward pass was not in `no_sync()`.


class Team:
    """The wrappers of one client."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self.players: weakref.WeakValueDictionary[str, Player] = weakref.WeakValueDictionary()
        self.joining: Joining | None = None
        # Trainers that stand by count in the mean of a table's step. This makes up for it.
        self.table_divisor = 1.0
        self._reference = weakref.ref(client)
        self._has_started = False
        self._is_asked = False  # A restarted trainer waits, or must be waited for.
        self._step_ends: StepEnds | None = None
        self._inherited = Handover({})  # What a restarted trainer has yet to make wrappers for.

    @property
    def _client(self) -> aiops.BlockingClient:
        client = self._reference()
        assert client is not None  # Each wrapper keeps it alive.
        return client

    def start(self, has_state: bool) -> None:
        """Meets the other trainers for the first wrapper. If they are training, it takes over their
        state, which `inherit()` gives to each wrapper."""
        if has_state and self._step_ends is None:
            self._step_ends = StepEnds(self._names)
        if not self._has_started:
            self._start(has_state)
            self._has_started = True

    @property
    def has_inherited(self) -> bool:
        """Whether this trainer was restarted, and has yet to make some of the others' wrappers."""
        return bool(self._inherited.tree)

    def inherit(self, key: str, carried: Carried) -> None:
        wrappers = self._inherited.tree["wrappers"]
        try:
            if carried.objects is None:
                raise aiops.InvalidArgument(_NO_STATE)
            if key not in wrappers:
                raise aiops.Mismatch(
                    f"this wrapper is {key!r}, and the other trainers have only {[*wrappers]} by "
                    "now; keep every wrapper until training ends, or restart all trainers"
                )
            carried.take(wrappers.pop(key), self._inherited.arrays, is_new=True, with_buffers=True)
        except BaseException:
            self._client.close()  # They would wait for this trainer's gradients.
            raise
        if not wrappers:
            self._inherited = Handover({})

    def before_forward(self, player: Player, is_averaged: bool) -> None:
        """Is called for each forward pass that records gradients."""
        training = player.carried.model.training
        # One trainer alone may run a copy, or evaluate without no_grad().
        if training == player.was_training and not player.is_copy:
            begins_step = self._step_ends is not None and self._step_ends.begins_step()
            if self._is_asked and (begins_step or not self._can_hand_over()):
                self._serve()
        if self.joining is not None and player in self.players.values():
            self._before_joined_forward(player, self.joining)
            player.buffers_are_due = is_averaged

    def after_meeting(self, standing_by: list[str], trainers: int, lacking: int) -> float:
        """Takes the attendance of a backward pass, and returns the factor for its means."""
        self._is_asked = _STARTING in standing_by or bool(lacking and self._can_hand_over())
        counts_finished = self.joining is not None and self.joining.counts_finished
        counted = trainers + counts_finished * standing_by.count(_FINISHED)
        self._weigh_tables(trainers / counted, counted / (trainers + len(standing_by)))
        return trainers / counted

    def after_backward(self) -> None:
        for player in self.players.values():
            player.was_training = player.carried.model.training
        if self._step_ends is not None:
            self._step_ends.note_backward(self._is_asked)

    @contextlib.contextmanager
    def join(self, joining: Joining) -> Iterator[None]:
        """The outermost one covers all wrappers, since a trainer that stands by misses them all."""
        if self.joining is not None:
            if joining != self.joining:
                raise aiops.InvalidArgument(
                    "this join() is inside one with other options; give both the same, or use one, "
                    "which covers every DataParallel of the client"
                )
            yield
            return
        self._set_joining(joining)
        try:
            yield
            self._finish()
        finally:
            self._set_joining(None)

    def add(self, key: str, player: Player) -> None:
        self.players[key] = player
        player.averager.defers_buffers = self.joining is not None

    def _set_joining(self, joining: Joining | None) -> None:
        self.joining = joining
        self._weigh_tables()
        for player in self._all():
            player.averager.defers_buffers, player.buffers_are_due = joining is not None, True

    def _weigh_tables(self, mean_factor: float = 1.0, divisor: float = 1.0) -> None:
        pending.of(self._client).dense_optimizers.mean_factor = mean_factor
        self.table_divisor = divisor

    def _start(self, has_state: bool) -> None:
        client = self._client
        is_late = client.joined_late
        try:
            while True:
                recall = client.stand_by(_STARTING, joining=True)
                is_late |= recall.newcomer or recall.missed
                if recall.reason != GATHERED:
                    if is_late and not has_state:
                        raise aiops.InvalidArgument(_NO_STATE)
                    if recall.reason == STEP_IS_DUE:
                        self._empty_step()
                    continue
                role = Role.RESTARTED if has_state else Role.REFUSED
                handover = hand_over(client, role if is_late else Role.STARTING, self._export)
                if self._has_arrived(handover, has_state):
                    return
                is_late = True
        except aiops.Timeout as error:
            client.close()
            raise aiops.Timeout(
                f"DataParallel() could not meet the other trainers: {error}. If they have finished "
                "or died, nobody has their state; start them all again, from a checkpoint"
            ) from None
        except aiops.InvalidArgument:
            client.close()  # They would wait for this trainer's gradients.
            raise

    def _has_arrived(self, handover: Handover, has_state: bool) -> bool:
        others = handover.ranks(Role.TRAINING, Role.FINISHED, Role.BEHIND, Role.STOPPING)
        if not others and handover.ranks(Role.STARTING):
            return True
        if not has_state:
            raise aiops.InvalidArgument(_NO_STATE)
        if not others:
            raise aiops.InvalidArgument(
                f"rank {self._client.rank} was restarted, but the other trainers finished or died "
                "before they could hand it their state; start them all again, from a checkpoint"
            )
        if self._client.rank not in handover.takers:
            return False
        if "fault" in handover.tree:
            raise aiops.InvalidArgument(handover.tree["fault"])
        self._inherited = handover
        self._follow_step_ends(handover)
        sync_batch_norm.note_in_step(self._client)
        return True

    def _serve(self) -> None:
        """Hands this trainer's state to those that were restarted."""
        for player in self._all():
            player.averager.before_forward()
            if not player.is_copy:
                player.averager.follow()
        self._gather(_TRAINING, min_trainers=self._can_hand_over())
        self._hand_over(Role.TRAINING, self._export_for_restart)

    def _hand_over(self, role: Role, export: Export) -> Handover:
        """Leaves all trainers alike, whether they take part from a step or from `join()`'s end."""
        handover = hand_over(self._client, role, export)
        self._is_asked = False
        if handover.takers:
            self._start_over()
        return handover

    def _before_joined_forward(self, player: Player, joining: Joining) -> None:
        """As under DDP's `join()`, the buffers are those of the highest rank that has data left."""
        replicas = player.carried.replicas
        shares = player.buffers_are_due and player.averager.has_buffers()
        if not (shares or joining.throws):
            return

        def meet(series: aiops.BlockingSeries) -> bool:
            attendance = series.attendance()
            if joining.throws and _FINISHED in attendance.standing_by:
                return True
            if shares:
                series.broadcast(replicas.buffers.pack(), max(attendance.ranks))
            return False

        if retried(self._client, "DataParallel/forward", meet):
            self._gather(_TRAINING)
            raise _ran_out(self._hand_over(Role.STOPPING, self._export))
        if shares:
            replicas.buffers.unpack()

    def _finish(self) -> None:
        """Stands by until all have run out of data, and takes the final state."""
        client, role = self._client, Role.FINISHED
        for player in self._all():
            player.averager.before_forward()
        while True:
            role = Role.BEHIND if self._gather(_FINISHED) else role
            handover = self._hand_over(role, self._export)
            if handover.ranks(Role.STOPPING):
                raise _ran_out(handover)
            if not handover.ranks(Role.TRAINING):
                break
        if not handover.ranks(Role.FINISHED):
            raise aiops.Error(
                f"the trainers that went on after rank {client.rank} ran out of data left before "
                "the end of join(), so the final model is lost; this trainer has an earlier one"
            )
        try:
            if handover.takers:
                self._take_final(handover)
        finally:
            self._start_over()

    def _take_final(self, handover: Handover) -> None:
        """Raises on every trainer if one cannot, since the others would wait for it."""
        client, cause = self._client, None
        if "fault" in handover.tree:
            raise aiops.InvalidArgument(handover.tree["fault"])
        sent = handover.tree["wrappers"]
        try:
            for key, player in sorted(self.players.items()):
                if client.rank == handover.donor:
                    player.carried.replicas.assume(player.carried.replicas.agreement())
                elif key in sent:
                    with_buffers = player.averager.shares_buffers
                    player.carried.take(sent[key], handover.arrays, False, with_buffers)
        except Exception as error:
            cause = error
        self._follow_step_ends(handover)

        def compare(series: aiops.BlockingSeries) -> str | None:
            failed = torch.tensor([-1 if cause is None else client.rank], device="cpu")
            series.wait(series.all_reduce(failed, "max"))
            if failed < 0:
                return None
            fault = json.loads(text_from(series, int(failed), json.dumps(str(cause))))
            return f"rank {int(failed)} cannot take the final state at the end of join(): {fault}"

        if (fault := retried(client, "DataParallel/final", compare)) is not None:
            raise aiops.Mismatch(fault) from cause

    def _gather(self, label: str, min_trainers: bool = False) -> bool:
        """Stands by until all do, and says whether the others have trained on meanwhile."""
        missed = False
        while True:
            recall = self._client.stand_by(label, min_trainers=min_trainers)
            missed |= recall.missed
            if recall.reason == GATHERED:
                return missed
            if recall.reason == STEP_IS_DUE:
                self._empty_step()

    def _empty_step(self) -> None:
        client = self._client
        pending.of(client).drop_all()
        with contextlib.suppress(aiops.NonFinite):  # That is for those who sent gradients.
            client.step()
        if isinstance(client.mode, aiops.Async):
            client.flush()  # The servers must count this step before they ask for another.

    def _export(self, encoder: Encoder) -> dict[str, Any]:
        players = sorted(self.players.items())
        return {
            "wrappers": {key: player.carried.export(encoder) for key, player in players},
            "optimizers": [] if self._step_ends is None else self._step_ends.optimizers,
        }

    def _export_for_restart(self, encoder: Encoder) -> dict[str, Any]:
        if not self._can_hand_over():
            return {"fault": _NO_STATE}
        tree = self._export(encoder)
        for key, player in list(self.players.items()):
            if player.is_copy:  # A restarted script makes its copies anew.
                tree["wrappers"].pop(key, None)
        return tree

    def _follow_step_ends(self, handover: Handover) -> None:
        if self._step_ends is not None:
            self._step_ends.optimizers = list(handover.tree["optimizers"])

    def _start_over(self) -> None:
        """Forgets what the passes have taught, since some trainers have missed them."""
        for player in self._all():
            player.averager.start_over()
            player.buffers_are_due = True

    def _can_hand_over(self) -> bool:
        return all(each.is_copy or each.carried.objects is not None for each in self._all())

    def _names(self) -> list[Any]:
        return [player.averager.names for player in self._all()]

    def _all(self) -> list[Player]:
        return [player for _, player in sorted(self.players.items())]


def _ran_out(handover: Handover) -> _RanOut:
    ranks = ", ".join(f"rank {each}" for each in handover.ranks(Role.FINISHED, Role.BEHIND))
    return _RanOut(
        f"{ranks or 'another trainer'} exhausted all inputs, and join() was given "
        "throw_on_early_termination=True"
    )


_by_client: weakref.WeakKeyDictionary[aiops.BlockingClient, Team] = weakref.WeakKeyDictionary()


def of(client: aiops.BlockingClient) -> Team:
    if (team := _by_client.get(client)) is None:
        team = _by_client[client] = Team(client)
    return team
