"""Sends gradients and deltas to the shards, in every mode."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from aiops.client.channel import Channel
from aiops.client.cluster import Cluster
from aiops.client.deferring import Push, to_defer
from aiops.client.gradients import Gradient
from aiops.client.packs import Pack, Packs
from aiops.client.sent_gradients import SentGradients
from aiops.protocol import modes
from aiops.protocol.placement import Placement, fitting_run_bytes
from aiops.protocol.tables import TablePlacement
from wire import Message

if TYPE_CHECKING:
    from aiops.client.compressor import Compressor
    from aiops.client.table_gradients import TablePushes


def compressor_for(cluster: Cluster) -> Compressor | None:
    if cluster.settings.compression is None:
        return None
    from aiops.client.compressor import Compressor  # It loads the kernels.

    return Compressor(cluster.settings.compression)


class Uplink:
    """Compresses gradients if asked to, decides how their messages travel, and queues them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._compressor = compressor_for(cluster)
        # Keeps alive each parameter's first gradient in shared memory: a server reads it in place.
        self._lent: dict[Placement, object] = {}
        self._pushed: set[Placement] = set()  # Those with a dense gradient in this round.
        mode = cluster.settings.mode
        self._has_rounds = modes.has_rounds(mode)
        self._packs = Packs()
        self._sent = SentGradients() if self._has_rounds else None
        self._tables: TablePushes | None = None
        self._on_gpu: dict[tuple[Channel, int], Pack] = {}  # This round's, by their requests.
        self._timeline: list[Push] = []  # This round's large dense gradients.
        self._to_defer: set[int] = set()
        self._deferred: dict[Placement, Gradient] = {}
        self._pushes = self._merged = self._bytes_before = self._bytes_after = 0

    def push(self, gradients: Iterable[Gradient], merged: int = 1) -> int:
        """Queues gradients of different parameters, each the sum of `merged` steps', and returns
        their size on the wire. Small ones wait in packs until those are flushed. Those of tables
        wait for `send_tables()`, which returns their size."""
        total, small, others = 0, {}, []
        for gradient in gradients:
            if type(gradient.placement) is TablePlacement:
                if self._table_pushes().add(gradient, merged):
                    self._pushes, self._merged = self._pushes + 1, self._merged + merged
                continue
            nbytes = gradient.values.nbytes if gradient.rows is None else gradient.nbytes
            self._bytes_before += nbytes
            if self._compressor is not None:
                gradient = self._compressor.encode(gradient)
                nbytes = gradient.nbytes
            total += nbytes
            is_plain = gradient.rows is None and gradient.layout is None
            if is_plain and gradient.placement.small:
                small[gradient.placement] = gradient.values
            else:
                others.append(gradient)
        self._bytes_after += total
        self._pushes += (count := len(small) + len(others))
        self._merged += merged * count
        if not self._cluster.settings.dry:
            if small:
                self._packs.add(small, merged)
            for gradient in others:
                if not (self._has_rounds and self._defers(gradient)):
                    self._send(gradient, merged)
        return total

    def flush(self, min_bytes: int = 0, *, but: Channel | None = None) -> list[Message]:
        """Sends the packs that have at least so many bytes. Those for `but` are returned instead,
        to share a frame with an urgent request."""
        by_channel: dict[Channel, list[Message]] = {}
        for pack in self._packs.take(min_bytes):
            channel, tag = self._cluster.channels[pack.kind.shard], tuple(pack.placements)
            message = channel.message("push", pack.fields(), (pack.values(),), tag)
            if self._sent is not None:
                self._sent.add_pack(pack)
            if pack.kind.gpu is None:
                by_channel.setdefault(channel, []).append(message)
            else:
                message.priority, self._on_gpu[channel, message.request] = -1, pack
                channel.send([message], urgent=True)
        kept = [] if but is None else by_channel.pop(but, [])
        for channel, messages in by_channel.items():
            channel.send(messages, urgent=True)
        return kept

    def send_tables(self) -> int:
        if self._tables is None:
            return 0
        before, after = self._tables.send()
        self._bytes_before, self._bytes_after = (
            self._bytes_before + before,
            self._bytes_after + after,
        )
        return after

    def recall_packs(self) -> None:
        """Takes back the packs that are still on a GPU, since a discard would overtake them."""
        for channel in self._cluster.channels if self._on_gpu else ():
            messages = channel.withdraw_from_gpu(lambda tag: isinstance(tag, tuple))
            packs = [self._on_gpu.pop((channel, each.request)) for each in messages]
            self._packs.put_back(packs)
            if self._sent is not None:
                self._sent.take_back(packs)

    def send_again(self) -> dict[Placement, list[int]]:
        """Sends this round's gradients to the shards that a resize has brought. Returns how many
        dense and sparse pushes each parameter has now, as some may have been added up."""
        assert self._sent is not None
        for pack in self._packs.take(0):
            self._sent.add_pack(pack)
        self._pushed.clear()
        self._on_gpu.clear()
        counts = {placement: [1, 0] for placement in self._deferred}
        for gradient in self._sent.take():
            counts.setdefault(gradient.placement, [0, 0])[gradient.rows is not None] += 1
            self._send(gradient, 1)  # Not in a pack, which a later one could overtake.
        if self._tables is not None:
            self._tables.send_again()
        return counts

    def send_deferred(self) -> None:
        for placement in sorted(self._deferred, key=lambda placement: placement.id):
            self._send(self._deferred.pop(placement), 1)

    def propose_deferred(self) -> list[int]:
        """At the commit, returns the parameters whose gradients the next round should defer."""
        cluster = self._cluster
        # A GPU's gradients are queued long before they exist, so their times tell nothing.
        if cluster.staging.in_use or (rate := cluster.slowest_bytes_per_second()) is None:
            return []
        return to_defer(self._timeline, time.monotonic(), rate * len(cluster.channels))

    def end_round(self, deferred: Collection[int]) -> None:
        """Frees the slots in shared memory that this round's gradients used."""
        self._pushed.clear()
        self._on_gpu.clear()
        self._timeline.clear()
        if self._sent is not None:
            self._sent.clear()
        if self._tables is not None:
            self._tables.release()
        self._to_defer = set(deferred)
        for channel in self._cluster.channels:
            if channel.slots is not None:
                channel.slots.give_all_back()

    def applied(self, scale: float) -> None:
        """Records that everything pushed since the last call was applied, divided by `scale`."""
        self._lent.clear()
        if self._tables is not None:
            self._tables.release()
        if self._compressor is not None:
            self._compressor.settle(scale)

    def discarded(self, placements: Collection[Placement]) -> None:
        self._packs.discard(placements)
        if self._sent is not None:
            self._sent.discard(placements)
        if self._tables is not None:
            self._tables.discard(placements)
        for placement in placements:
            self._lent.pop(placement, None)
            self._deferred.pop(placement, None)
        if self._compressor is not None:
            self._compressor.discard(placements)

    def drop_residuals(self) -> None:
        """Forgets the rounding errors that compression would add to later gradients."""
        self._compressor = compressor_for(self._cluster)

    def stats(self) -> dict[str, float]:
        return {
            "pushes": self._pushes,
            "merged_per_push": self._merged / max(self._pushes, 1),
            "bytes_before_compression": self._bytes_before,
            "bytes_after_compression": self._bytes_after,
        }

    def _table_pushes(self) -> TablePushes:
        if self._tables is None:
            from aiops.client.table_gradients import TablePushes  # It loads the kernels.

            self._tables = TablePushes(self._cluster)
        return self._tables

    def _defers(self, gradient: Gradient) -> bool:
        """Keeps a gradient until the commit if the trainers have agreed to, and says so."""
        placement = gradient.placement
        if (earlier := self._deferred.pop(placement, None)) is not None:
            self._send(earlier, 1)
        elif gradient.rows is None and not placement.small and placement not in self._pushed:
            self._timeline.append(Push(time.monotonic(), placement.id, gradient.values.nbytes))
            if placement.id in self._to_defer:
                self._deferred[placement] = gradient
        return placement in self._deferred

    def _send(self, gradient: Gradient, merged: int) -> None:
        placement, dense = gradient.placement, gradient.rows is None
        if self._sent is not None:
            self._sent.add(gradient)
        # Small gradients overtake, so that they share frames instead of lying between large ones.
        small = dense and placement.small
        lent = dense and self._cluster.settings.memory.offset_of(gradient.values) is not None
        if lent:
            self._lent.setdefault(placement, gradient.values)
        # Only a round's first gradient gets slots in shared memory, which bounds their size.
        wants_slot = self._has_rounds and dense and placement not in self._pushed
        if wants_slot:
            self._pushed.add(placement)
        rate = self._cluster.slowest_bytes_per_second() if len(placement.owners) > 1 else None
        by_channel = gradient.messages(self._cluster.channels, fitting_run_bytes(rate))
        for channel, messages in by_channel.items():
            for message in messages:
                # In the order of submission, which all trainers share, so a block is soon complete.
                message.priority, message.lendable = 0, self._has_rounds
                message.wants_slot = wants_slot and gradient.layout is None
                if merged > 1:
                    message.fields["merged"] = merged
            counted = small or not (lent and channel.shares_memory)
            channel.send(messages, urgent=small, counted=counted)
