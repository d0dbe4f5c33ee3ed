"""One lookup in any number of tables: its requests, and where their answers land."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.kernels import routing as kernels
from aiops.protocol import CHUNK_BYTES
from aiops.protocol.placement import BLOCK_BYTES_MAX
from aiops.rows.routing import Part, Routing
from wire import Array, Message, WireError
from wire.frames import Descriptor


def parts_for(cluster: Cluster, routing: Routing, shard: int) -> list[Part]:
    """Cuts a shard's share alike for a lookup and for its gradient, so that the shard knows the ids
    again. On a network, small parts let one travel while another is worked on. On this machine,
    each further message costs more than that gains."""
    nbytes = CHUNK_BYTES if is_far(cluster.channels[shard]) else BLOCK_BYTES_MAX
    return routing.parts(shard, nbytes, one_width=cluster.settings.compression is not None)


class Fetch:
    """Fills `values` with the rows of a routing's distinct ids."""

    def __init__(self, routing: Routing, values: Array, is_own: bool = True) -> None:
        """Unless it `is_own`, `values` is the caller's, and is left alone if a wait fails."""
        self.routing, self.values = routing, values
        self.call = Call()
        # A server may write to shared memory until it has answered, so that cannot be called off.
        self.call.runs_to_its_end = is_own

    def ask(self, cluster: Cluster, after: int | None = None, early: bool = False) -> None:
        """Requests the rows as they are once round `after` has ended, or now. With `early`, those
        beyond this machine come at once, and after the round only the ones that have changed."""
        offset = (
            cluster.settings.memory.offset_of(self.values) if self.call.runs_to_its_end else None
        )
        # Each trainer begins with another shard, so that all shards start at once.
        shards, first = len(cluster.channels), cluster.settings.rank or 0
        for shard in (turn % shards for turn in range(first, first + shards)):
            channel = cluster.channels[shard]
            for part in parts_for(cluster, self.routing, shard):
                if part.ids.start == part.ids.stop:
                    continue
                fields, sink = {**part.fields(), "after": after}, _RowsSink(self, part)
                if offset is not None and channel.shares_memory:
                    fields["into"] = offset + 4 * part.values.start
                elif early and is_far(channel):
                    sink.then, fields = (channel, fields), part.fields()
                channel.request(
                    self.call, "pull_ids", fields, (sink.ids,), sink=sink, counted=False
                )


def is_far(channel: Channel) -> bool:
    """Says whether rows take longer to arrive than to be read."""
    return not (channel.shares_memory or channel.connection.is_on_loopback)


class _RowsSink:
    """Receives a part's rows. With `then`, it asks that channel for their later changes."""

    def __init__(self, fetch: Fetch, part: Part) -> None:
        self.ids = fetch.routing.ids[part.ids]
        self.then: tuple[Channel, dict[str, object]] | None = None
        self._call, self._values, self._span = fetch.call, fetch.values, part.values
        self._starts = fetch.routing.starts[part.ids.start : part.ids.stop + 1]

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return (self._values[self._span],)

    def landed(self, message: Message) -> None:
        if self.then is not None:
            (channel, fields), sink = self.then, _ChangesSink(self._values, self._starts)
            tensors = self.ids, kernels.checksums(self._values, self._starts)
            channel.request(self._call, "pull_ids", fields, tensors, sink=sink, urgent=False)


class _ChangesSink:
    """Receives the positions of the rows that have changed, and those rows."""

    def __init__(self, values: Array, starts: Array) -> None:
        self._values, self._starts = values, starts

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return np.empty(wanted[0][1], np.int64), np.empty(wanted[-1][1], np.float32)

    def landed(self, message: Message) -> None:
        (changed, rows), starts = message.tensors, self._starts
        inside = 0 <= changed.min(initial=0) <= changed.max(initial=0) < len(starts) - 1
        if not inside or (starts[changed + 1] - starts[changed]).sum() != rows.size:
            raise WireError("changed rows that do not fit their positions")
        kernels.move_rows(self._values, starts, changed, rows, False)
