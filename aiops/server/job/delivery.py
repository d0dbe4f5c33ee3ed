"""Gets a round's new values to the members, in the order that a forward pass needs them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from aiops.protocol import UNSOLICITED, UNTIL_THE_END
from aiops.server.job.members import Member, Roster
from aiops.server.job.updates import BucketUpdate, DenseUpdate, RowUpdate, Update
from aiops.server.store.parameter import Block
from aiops.server.store.plan import Bucket
from aiops.server.store.store import Store
from wire.outbox import SMALL_BYTES


class Delivery:
    """Sends each member the values of the parameters that it has bound. A member that joined an
    eager round after an update was planned may be reading its arrays, so it gets those at the
    round's end, with the blocks that were assigned."""

    def __init__(self, store: Store, roster: Roster, eager: bool) -> None:
        self._store, self._roster, self._eager = store, roster, eager
        self._announced: set[Member] = set()
        # For members that were told what is due: the parameters that may still be written.
        self._open: dict[Member, list[int]] = {}

    def apply(self, unit: BucketUpdate, shrink: float) -> None:
        """Applies a bucket, writing the replicas in shared memory with it, and sends the rest."""
        bucket, trainers = unit.bucket, unit.update.trainers
        in_place: dict[Member, list[int]] = {}
        for member in self._roster:
            if member.replicas is None or (self._eager and member not in trainers):
                continue
            if (addresses := member.replicas.addresses(bucket.blocks)) is not None:
                in_place[member] = addresses
        changed = unit.apply(shrink, [*in_place.values()])
        for member in self._roster:
            bound, blocks = member.gradients, changed
            if not all(map(bound.__contains__, bucket.params)):
                blocks = [block for block in blocks if block.param in bound]
            if self._eager and member not in trainers:
                member.mark_stale(blocks)
                continue
            for block in blocks if member.stale else ():
                if block.param in member.stale:
                    member.stale[block.param].discard(block.index)
            if member in in_place:
                written = dict(zip(bucket.blocks, in_place[member], strict=True))
                blocks = [block for block in blocks if not written[block]]
            for part in self._store.plan.part(bucket, blocks) if blocks else ():
                self._send(member, part, updated=True)

    def send_rows(self, update: RowUpdate) -> None:
        parameter = update.parameter
        for member in self._roster:
            if parameter.id not in member.gradients:
                continue
            if self._eager and member not in update.trainers:
                member.mark_stale(parameter.blocks)
            else:
                rows = parameter.row_messages(UNSOLICITED, update.changed_rows)
                member.link.stream(rows, source=parameter.values)

    def announce(
        self,
        member: Member,
        tell: Callable[[dict[str, Any]], None],
        updates: Mapping[int, Update],
        expected: Mapping[int, bool] | None = None,
    ) -> None:
        """Tells a member, once, how many blocks of each parameter this round brings it, so that it
        knows when one is whole. Assigned blocks that no update will follow leave now. `expected`
        has the updates that are not planned yet, and whether each will be dense."""
        if member in self._announced:
            return
        self._announced.add(member)
        is_countable = dict(expected or {})
        for param, update in updates.items():
            is_late = self._eager and member not in update.trainers
            is_countable[param] = isinstance(update, DenseUpdate) and not is_late
        parameters, stale = self._store.parameters, member.stale
        assigned = member.take_stale([p for p in stale if p not in is_countable], parameters)
        due = dict(Counter([block.param for block in assigned]))
        self._open[member] = []
        for param, countable in is_countable.items():
            if param not in member.gradients or param not in parameters:
                continue
            if countable and not stale.get(param):
                due[param] = len(parameters[param].blocks)
            else:
                due[param] = UNTIL_THE_END
                self._open[member].append(param)
        tell({"params": [*due], "blocks": [*due.values()]})
        self._send_assigned(member, assigned)

    def void_announcements(self) -> None:
        """Notes that the members will disregard what they were told, and wait for the end."""
        self._open.clear()

    def finish(self, member: Member) -> None:
        """Sends the blocks that are still stale. Those of a parameter that the member may be using
        already wait for the next round."""
        if member.stale:
            params = self._open.get(member, [*member.stale])
            self._send_assigned(member, member.take_stale(params, self._store.parameters), True)

    def _send_assigned(self, member: Member, blocks: list[Block], last: bool = False) -> None:
        for bucket in self._store.plan.cut(blocks):
            self._send(member, bucket, in_order=not last)

    def _send(
        self, member: Member, bucket: Bucket, *, updated: bool = False, in_order: bool = True
    ) -> None:
        if bucket.view is None and bucket.size * bucket.dtype.itemsize > SMALL_BYTES:
            # The copy takes the room that the member's gradient has left.
            room = self._store.memory.take(bucket.dtype, bucket.size)
            message = bucket.message(UNSOLICITED, room.values)
            message.release = functools.partial(self._store.memory.give, room)
        else:
            message = bucket.message(UNSOLICITED)
        if updated and bucket.view is not None:
            message.lendable = True  # Its next update awaits this trainer, and so its receipt.
            message.places = member.dense.slots.pop((bucket.blocks[0], len(bucket.blocks)), None)
        if in_order:
            message.priority = bucket.priority
        member.link.send(message, counted=False)
