"""Reads and writes the rows of tables. It loads the kernels, so it is imported on first use."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence

import numpy as np

from aiops.client.channel import Call
from aiops.client.cluster import Cluster
from aiops.client.lookups import Lookups
from aiops.client.replicas import landing_for_rows, require_shape, result_for
from aiops.client.scanning import scanning
from aiops.client.table_gradients import TableGradient
from aiops.client.transfers import Transfers
from aiops.device import HostDestination, host
from aiops.errors import InvalidArgument, InvalidType, Mismatch, NonFinite
from aiops.kernels import arithmetic
from aiops.kernels.routing import shards_of
from aiops.protocol import rows_per_chunk
from aiops.protocol.ids import table_ids
from aiops.protocol.rows import SelectedRows
from aiops.protocol.spec import FLOAT32, INT64
from aiops.protocol.tables import TablePlacement
from aiops.rows.batch import RowBatch
from aiops.rows.routing import Feature
from wire import Array, Message
from wire.frames import Descriptor


class _ScanSink:
    def __init__(self, table: TablePlacement) -> None:
        self._table = table

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return landing_for_rows(self._table, wanted)

    def landed(self, message: Message) -> None:
        return


class Tables:
    """Checks the arguments of the calls on tables, and sends each id to the shard that owns it."""

    def __init__(self, cluster: Cluster, transfers: Transfers) -> None:
        self._cluster = cluster
        self._transfers = transfers
        self.lookups = Lookups(cluster)
        self._assigning: Counter[TablePlacement] = Counter()  # Calls that share a claim.

    async def gradient(self, table: TablePlacement, grad: object, copy: bool) -> TableGradient:
        name, what = table.spec.name, f"the gradient of table {table.spec.name!r}"
        if table.optimizer is None:
            raise InvalidArgument(
                f"table {name!r} has no optimizer, so it takes no gradient; use assign_rows(), or "
                "create it with one"
            )
        if isinstance(grad, RowBatch):
            if (width := grad._table(name).width) != table.width:
                raise Mismatch(f"{what} must have rows of {table.width} values, got {width}")
            return TableGradient.of_batch(table, grad, self.lookups)
        if not isinstance(grad, SelectedRows):
            raise InvalidType(
                f"{what} must be SelectedRows(ids, values) or a RowBatch, got {type(grad).__name__}"
            )
        ids = await self._ids(table, grad.rows)
        values = await self._values(table, what, ids, grad.values, copy)
        return TableGradient(table, values, ids.reshape(-1), lookups=self.lookups)

    async def features(self, wanted: Sequence[tuple[TablePlacement, object]]) -> list[Feature]:
        """Checks each table's ids, and flattens them. They may be the caller's own arrays."""
        found = []
        for table, ids in wanted:
            if type(ids) is not np.ndarray or ids.dtype != INT64:
                ids = await self._ids(table, ids)
            found.append((table, ids.reshape(-1)))
        return found

    async def pull(
        self, wanted: list[tuple[TablePlacement, object, object]], doing: str
    ) -> list[object]:
        """Returns the rows for each (table, ids, out), from one lookup."""
        features, results, outs = [], [], []
        for table, given, out in wanted:
            ids, what = await self._ids(table, given), f"out for table {table.spec.name!r}"
            result, destination = result_for(
                self._transfers, what, out, (*ids.shape, table.width), FLOAT32
            )
            features.append((table, ids.reshape(-1)))
            results.append(result)
            outs.append(destination)
        lone = outs[0].flat if len(outs) == 1 and isinstance(outs[0], HostDestination) else None
        sources = await self.lookups.pull(features, doing, lone)
        for out, (batch, index) in zip(outs, sources, strict=True):
            if isinstance(out, HostDestination):
                if batch._values is not out.flat:
                    batch._expand(index, out.flat)
                out.landed(slice(None), out.flat)
                out.finish()
            else:
                await self._transfers.fill(out, batch.rows(index).ravel())
        return results

    async def assign(self, table: TablePlacement, ids: object, values: object) -> None:
        name, rows = table.spec.name, await self._ids(table, ids)
        flat = await self._values(table, f"the rows for table {name!r}", rows, values, False)
        if not arithmetic.all_finite(flat):
            raise NonFinite(f"the rows for table {name!r} hold NaN or infinity; none was set")
        rows, flat, doing = rows.ravel(), flat.reshape(-1, table.width), f"assign_rows({name!r})"
        if rows.size <= 1 or len(table.shards) == len(_runs_to_write(table, rows)) == 1:
            await self._write(table, "assign_ids", rows, flat, doing)
            return
        with self._claiming(table):  # So that no server refuses a part once others are set.
            await self._write(table, "claim_ids", rows, None, doing)
            await self._write(table, "assign_ids", rows, flat, doing)

    async def delete(self, table: TablePlacement, ids: object) -> int:
        rows, doing = await self._ids(table, ids), f"delete_rows({table.spec.name!r})"
        answers = await self._write(table, "delete_ids", rows.ravel(), None, doing)
        if any(answer.get("untidy", bool) for answer in answers):
            cluster = self._cluster
            await cluster.ask_each(cluster.channels, "tidy_table", {"table": table.id}, doing)
        return sum(answer.get("count", int) for answer in answers)

    async def count(self, table: TablePlacement) -> int:
        cluster, doing = self._cluster, f"count_rows({table.spec.name!r})"
        answers = await cluster.ask_each(cluster.channels, "count_ids", {"table": table.id}, doing)
        return sum(answer.get("count", int) for answer in answers.values())

    async def digest(self, table: TablePlacement) -> str:
        cluster, total, doing = self._cluster, 0, f"digest({table.spec.name!r})"
        cursors = dict.fromkeys(cluster.channels, 0)
        async with scanning(cluster, table, doing):
            while cursors:
                call = Call()
                for channel, cursor in cursors.items():
                    channel.request(call, "digest_ids", {"table": table.id, "cursor": cursor})
                await cluster.wait(call, doing)
                total += sum(answer.get("digest", int) for answer in call.answers.values())
                ahead = {each: answer.fields["cursor"] for each, answer in call.answers.items()}
                cursors = {each: cursor for each, cursor in ahead.items() if cursor is not None}
        return f"{total % 2**64:016x}"

    async def scan(self, table: TablePlacement) -> AsyncGenerator[tuple[Array, Array], None]:
        cluster, doing = self._cluster, f"scan_rows({table.spec.name!r})"
        async with scanning(cluster, table, doing):
            for channel in cluster.channels:
                cursor: int | None = 0
                while cursor is not None:
                    call, fields = Call(), {"table": table.id, "cursor": cursor}
                    cluster.check()
                    channel.request(call, "scan_ids", fields, sink=_ScanSink(table))
                    await cluster.wait(call, doing)
                    cursor = call.answers[channel].fields["cursor"]
                    ids, values = call.answers[channel].tensors
                    if len(ids):
                        yield ids, values.reshape(-1, table.width)

    @contextlib.contextmanager
    def _claiming(self, table: TablePlacement) -> Iterator[None]:
        """Has the servers take back the room that was claimed in it, and that is left."""
        self._assigning[table] += 1
        try:
            yield
        finally:
            self._assigning -= Counter([table])
            for channel in () if table in self._assigning else self._cluster.channels:
                channel.send([channel.message("unclaim_ids", {"table": table.id})], urgent=True)

    async def _write(
        self, table: TablePlacement, op: str, ids: Array, values: Array | None, doing: str
    ) -> list[Message]:
        """Sends ids to their shards a few messages at a time, so that `values` is never copied
        whole. Returns the answers."""
        answers: list[Message] = []
        self.lookups.drop_fetched()
        for run in _runs_to_write(table, ids):
            owners, calls = shards_of(ids[run], len(table.shards)), []
            for shard, channel in enumerate(self._cluster.channels):
                if len(at := run.start + np.flatnonzero(owners == shard)):
                    tensors = [ids[at]] if values is None else [ids[at], values[at].ravel()]
                    calls.append(call := Call())
                    channel.request(call, op, {"table": table.id}, tensors)
            for call in calls:
                await self._cluster.wait(call, doing)
                answers += call.answers.values()
        return answers

    async def _ids(self, table: TablePlacement, ids: object) -> Array:
        name = table.spec.name
        return table_ids(name, await self._transfers.ids_on_host(f"ids of table {name!r}", ids))

    async def _values(
        self, table: TablePlacement, what: str, ids: Array, values: object, copy: bool
    ) -> Array:
        array = await self._transfers.on_host(what, values)
        if ids.size or array.size:
            require_shape(what, (*ids.shape, table.width), array.shape)
        return np.require(host.flattened(what, array, FLOAT32, copy=copy), None, ("A", "W"))


def _runs_to_write(table: TablePlacement, ids: Array) -> list[slice]:
    size = rows_per_chunk(4 * max(1, table.width // 4))
    return [slice(at, at + size) for at in range(0, len(ids), size)]
