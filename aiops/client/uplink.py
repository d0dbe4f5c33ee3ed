"""Sends gradients and deltas to the shards, in every mode."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.protocol import PARAMETERS_MAX, modes
from aiops.protocol.placement import Placement
from wire.outbox import SMALL_BYTES

if TYPE_CHECKING:
    from aiops.client.compressor import Compressor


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
        self._awaits_commit = isinstance(mode, modes.Sync) and not mode.eager
        self._pushes = self._merged = self._bytes_before = self._bytes_after = 0

    def push(self, gradient: Gradient, merged: int = 1) -> int:
        """Queues the sum of `merged` steps' gradients, and returns its size on the wire."""
        self._bytes_before += gradient.nbytes
        if self._compressor is not None:
            gradient = self._compressor.encode(gradient)
        self._bytes_after += (nbytes := gradient.nbytes)
        self._pushes += 1
        self._merged += merged
        if self._cluster.settings.dry:
            return nbytes
        placement, dense = gradient.placement, gradient.rows is None
        # Small gradients overtake, so that they share frames instead of lying between large ones.
        small = dense and placement.nbytes <= SMALL_BYTES
        lent = dense and self._cluster.settings.memory.offset_of(gradient.values) is not None
        if lent:
            self._lent.setdefault(placement, gradient.values)
        # Only a round's first gradient gets slots in shared memory, which bounds their size.
        wants_slot = self._has_rounds and dense and placement not in self._pushed
        if wants_slot:
            self._pushed.add(placement)
        # The next forward pass needs the parameters in the order of their registration.
        priority = placement.id if placement.id < PARAMETERS_MAX else -1
        for channel, messages in gradient.messages(self._cluster.channels).items():
            for message in messages:
                message.priority, message.lendable = priority, self._has_rounds
                message.wants_slot = wants_slot and gradient.layout is None
                if merged > 1:
                    message.fields["merged"] = merged
            counted = small or not (lent and channel.shares_memory)
            channel.send(messages, urgent=small, counted=counted, may_linger=self._awaits_commit)
        return nbytes

    def end_round(self) -> None:
        """Frees the slots in shared memory that this round's gradients used."""
        self._pushed.clear()
        for channel in self._cluster.channels:
            if channel.slots is not None:
                channel.slots.give_all_back()

    def applied(self, scale: float) -> None:
        """Records that everything pushed since the last call was applied, divided by `scale`."""
        self._lent.clear()
        if self._compressor is not None:
            self._compressor.settle(scale)

    def discarded(self, placements: Collection[Placement]) -> None:
        for placement in placements:
            self._lent.pop(placement, None)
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
