"""Reads and writes the rows of tables. It loads the kernels, so it is imported on first use."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from aiops.client.channel import Call
from aiops.client.cluster import Cluster
from aiops.client.replicas import landing_for_rows, require_shape, result_for
from aiops.client.table_gradients import TableGradient, runs
from aiops.client.transfers import Transfers
from aiops.device import DeviceDestination, HostDestination, host
from aiops.errors import InvalidArgument, InvalidType, NonFinite
from aiops.kernels import arithmetic
from aiops.kernels.routing import IdRouting, shards_of
from aiops.protocol.placement import Placement
from aiops.protocol.rows import SelectedRows
from aiops.protocol.spec import FLOAT32
from aiops.protocol.tables import TablePlacement, table_ids
from wire import Array, Message
from wire.frames import Descriptor

PREFETCHES_MAX = 8  # For each table. An older one is forgotten.


class _ArraySink:
    """Receives one message's rows into a given array."""

    def __init__(self, target: Array) -> None:
        self._target = (target,)

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return self._target

    def landed(self, message: Message) -> None:
        return


class _ScanSink:
    def __init__(self, table: TablePlacement) -> None:
        self._table = table

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return landing_for_rows(self._table, wanted)

    def landed(self, message: Message) -> None:
        return


@dataclass(eq=False)
class _Fetch:
    """One lookup in one table. `call` is None until its requests are sent."""

    table: TablePlacement
    ids: Array
    routing: IdRouting
    rows: Array  # One for each distinct id.
    call: Call | None = None
    steps: int = 0  # How many steps have ended since `prefetch_rows()`.


class Tables:
    """Sends each id of a table to the shard that owns it, and keeps the prefetched rows."""

    def __init__(self, cluster: Cluster, transfers: Transfers) -> None:
        self._cluster = cluster
        self._transfers = transfers
        self._prefetches: dict[TablePlacement, deque[_Fetch]] = {}
        self._last_pulled: dict[TablePlacement, tuple[Array, IdRouting]] = {}
        self._assigning: Counter[TablePlacement] = Counter()  # Calls that share a claim.

    async def gradient(self, table: TablePlacement, grad: object, copy: bool) -> TableGradient:
        name, what = table.spec.name, f"the gradient of table {table.spec.name!r}"
        if table.optimizer is None:
            raise InvalidArgument(
                f"table {name!r} has no optimizer, so it takes no gradient; use assign_rows(), or "
                "create it with one"
            )
        if not isinstance(grad, SelectedRows):
            raise InvalidType(
                f"{what} must be SelectedRows(ids, values), got {type(grad).__name__}"
            )
        ids = await self._ids(table, grad.rows)
        # A gradient usually has the ids of the last pull, whose routing can then be reused.
        pulled, routing = self._last_pulled.pop(table, (None, None))
        if pulled is None or routing is None or not np.array_equal(pulled.ravel(), ids.ravel()):
            routing = IdRouting(ids, len(table.shards))
        values = await self._values(table, what, ids, grad.values, copy and routing.unchanged)
        return TableGradient.summed(table, routing, values)

    async def pull(self, wanted: list[tuple[TablePlacement, object, object]]) -> list[object]:
        """Returns the rows for each (table, ids, out). All requests leave before any is awaited."""
        batches = [await self._ids(table, ids) for table, ids, _ in wanted]
        outs = [self._out(each[0], ids, each[2]) for each, ids in zip(wanted, batches, strict=True)]
        fetches: list[_Fetch] = []
        try:
            for (table, *_), ids, (_, out) in zip(wanted, batches, outs, strict=True):
                fetches.append(self._prefetched(table, ids) or self._plan(table, ids, out))
                if fetches[-1].call is None:
                    self._ask(fetches[-1], None)
            for fetch, (_, out) in zip(fetches, outs, strict=True):
                assert fetch.call is not None
                await self._cluster.wait(fetch.call, f"pull_rows({fetch.table.spec.name!r})")
                await self._deliver(fetch, out)
                self._last_pulled[fetch.table] = fetch.ids, fetch.routing
        except BaseException:
            for fetch in fetches:
                self._drop(fetch)
            raise
        return [result for result, _ in outs]

    async def prefetch(self, table: TablePlacement, ids: object, at_once: bool) -> None:
        fetch = self._plan(table, await self._ids(table, ids), None)
        prefetches = self._prefetches.setdefault(table, deque())
        if len(prefetches) >= PREFETCHES_MAX:
            self._drop(prefetches.popleft())
        prefetches.append(fetch)
        if at_once:
            self._ask(fetch, None)

    def send_prefetches(self, after: int | None) -> None:
        """Requests the announced rows. The shards answer when round `after` has ended, or for None
        at once."""
        for prefetches in self._prefetches.values():
            for fetch in prefetches:
                if fetch.call is None:
                    self._ask(fetch, after)

    def end_step(self, taken: bool) -> None:
        """Drops the prefetches that have gone unused for a whole step, and requests the others."""
        if not taken:  # It was refused, and rows that wait for its round would never come.
            self.drop_fetched()
            return
        for prefetches in self._prefetches.values():
            while prefetches and prefetches[0].steps:
                self._drop(prefetches.popleft())
            for fetch in prefetches:
                fetch.steps += 1
        self.send_prefetches(None)

    def drop_fetched(self) -> None:
        """Drops the prefetches that were already requested, since their rows may have changed."""
        for prefetches in self._prefetches.values():
            for fetch in [fetch for fetch in prefetches if fetch.call is not None]:
                prefetches.remove(fetch)
                self._drop(fetch)

    def forget(self, table: Placement) -> None:
        """Drops what is kept for a table that is about to be removed."""
        if isinstance(table, TablePlacement):
            self._last_pulled.pop(table, None)
            for fetch in self._prefetches.pop(table, ()):
                self._drop(fetch)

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
        return await self._write(table, "delete_ids", rows.ravel(), None, doing)

    async def count(self, table: TablePlacement) -> int:
        cluster, doing = self._cluster, f"count_rows({table.spec.name!r})"
        answers = await cluster.ask_each(cluster.channels, "count_ids", {"table": table.id}, doing)
        return sum(answer.get("count", int) for answer in answers.values())

    async def digest(self, table: TablePlacement) -> str:
        cluster, total = self._cluster, 0
        cursors = dict.fromkeys(cluster.channels, 0)
        while cursors:
            call = Call()
            for channel, cursor in cursors.items():
                channel.request(call, "digest_ids", {"table": table.id, "cursor": cursor})
            await cluster.wait(call, f"digest({table.spec.name!r})")
            total += sum(answer.get("digest", int) for answer in call.answers.values())
            following = {each: answer.fields["cursor"] for each, answer in call.answers.items()}
            cursors = {each: cursor for each, cursor in following.items() if cursor is not None}
        return f"{total % 2**64:016x}"

    async def scan(self, table: TablePlacement) -> AsyncIterator[tuple[Array, Array]]:
        for channel in self._cluster.channels:
            cursor: int | None = 0
            while cursor is not None:
                call, fields = Call(), {"table": table.id, "cursor": cursor}
                self._cluster.check()
                channel.request(call, "scan_ids", fields, sink=_ScanSink(table))
                await self._cluster.wait(call, f"scan_rows({table.spec.name!r})")
                cursor, (ids, values) = (
                    (answer := call.answers[channel]).fields["cursor"],
                    answer.tensors,
                )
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
    ) -> int:
        """Sends ids to their shards a few messages at a time, so that `values` is never copied
        whole."""
        count = 0
        self.drop_fetched()
        for run in _runs_to_write(table, ids):
            owners, calls = shards_of(ids[run], len(table.shards)), []
            for shard, channel in enumerate(self._cluster.channels):
                if len(at := run.start + np.flatnonzero(owners == shard)):
                    tensors = [ids[at]] if values is None else [ids[at], values[at].ravel()]
                    calls.append(call := Call())
                    channel.request(call, op, {"table": table.id}, tensors)
            for call in calls:
                await self._cluster.wait(call, doing)
                count += sum(answer.fields.get("count", 0) for answer in call.answers.values())
        return count

    async def _ids(self, table: TablePlacement, ids: object) -> Array:
        name = table.spec.name
        if not isinstance(ids, list | tuple | int):  # NumPy would make floats of [-1, 2**63].
            ids = await self._transfers.on_host(f"ids of table {name!r}, which are integers,", ids)
        return table_ids(name, ids)

    async def _values(
        self, table: TablePlacement, what: str, ids: Array, values: object, copy: bool
    ) -> Array:
        array = await self._transfers.on_host(what, values)
        if ids.size or array.size:
            require_shape(what, (*ids.shape, table.width), array.shape)
        return np.require(host.flattened(what, array, FLOAT32, copy=copy), None, ("A", "W"))

    def _out(
        self, table: TablePlacement, ids: Array, out: object
    ) -> tuple[object, HostDestination | DeviceDestination]:
        shape, what = (*ids.shape, table.width), f"out for table {table.spec.name!r}"
        return result_for(self._transfers, what, out, shape, FLOAT32)

    def _prefetched(self, table: TablePlacement, ids: Array) -> _Fetch | None:
        for fetch in self._prefetches.get(table, ()):
            if fetch.call is not None and np.array_equal(fetch.ids, ids):
                self._prefetches[table].remove(fetch)
                return fetch
        return None

    def _plan(self, table: TablePlacement, ids: Array, out: object) -> _Fetch:
        routing = IdRouting(ids, len(table.shards))
        if routing.unchanged and isinstance(out, HostDestination):
            return _Fetch(table, ids, routing, out.flat)
        return _Fetch(table, ids, routing, np.empty(len(routing.ids) * table.width, FLOAT32))

    def _ask(self, fetch: _Fetch, after: int | None) -> None:
        fetch.call, width = Call(), fetch.table.width
        fields = {"table": fetch.table.id, "after": after}
        for shard, channel in enumerate(self._cluster.channels):
            for run in runs(fetch.routing.part(shard), width):
                sink = _ArraySink(fetch.rows[run.start * width : run.stop * width])
                channel.request(
                    fetch.call, "pull_ids", fields, (fetch.routing.ids[run],), sink=sink
                )

    async def _deliver(self, fetch: _Fetch, out: HostDestination | DeviceDestination) -> None:
        routing, width = fetch.routing, fetch.table.width
        if isinstance(out, DeviceDestination):
            await self._transfers.fill(out, routing.expand(fetch.rows, width).ravel())
            return
        if fetch.rows is not out.flat:
            routing.expand(fetch.rows, width, out.flat)
        out.landed(slice(None), out.flat)
        out.finish()

    def _drop(self, fetch: _Fetch) -> None:
        if fetch.call is not None and fetch.call.pending:
            self._cluster.abandon(fetch.call)


def _runs_to_write(table: TablePlacement, ids: Array) -> list[slice]:
    return runs(slice(0, len(ids)), max(1, table.width // 4))
