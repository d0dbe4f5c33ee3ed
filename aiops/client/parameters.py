"""Registers, reads and overwrites parameters: everything that is the same in every mode."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from aiops import checks, device
from aiops.client.channel import Call
from aiops.client.cluster import Cluster
from aiops.client.transfers import AnyDestination, Transfers
from aiops.device import Destination, DeviceDestination, Flat, HostDestination, host
from aiops.errors import InvalidArgument, Mismatch, NonFinite, UnknownName
from aiops.optim import Optimizer
from aiops.protocol import rows_per_chunk
from aiops.protocol.modes import Async
from aiops.protocol.placement import Placement
from aiops.protocol.rows import row_ids
from aiops.protocol.spec import INT64, Spec
from aiops.protocol.tables import TablePlacement, TableSpec
from wire import Array, DType, Message, WireError
from wire.frames import Descriptor, items


class Replica:
    """An array that a parameter's blocks and rows are received into."""

    def __init__(self, placement: Placement, destination: AnyDestination) -> None:
        self.placement = placement
        self.destination = destination

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        placement = self.placement
        if message.op == "values":
            return (self.destination.landing(placement.span(message.get("block", int))),)
        rows, values = landing_for_rows(placement, wanted)
        in_place = message.shared if isinstance(self.destination, HostDestination) else None
        return rows, in_place[-1] if in_place and in_place[-1].dtype == values.dtype else values

    def landed(self, message: Message) -> None:
        if message.op != "values":
            self.destination.put_rows(*message.tensors)
        else:
            self.destination.landed(
                self.placement.span(message.fields["block"]), message.tensors[0]
            )


def landing_for_rows(placement: Placement, wanted: list[Descriptor]) -> Sequence[Array]:
    rows = wanted[0][1]
    if wanted[-1][1] != rows * placement.width:
        raise WireError("rows that do not fit their ids")
    return np.empty(rows, INT64), np.empty(rows * placement.width, placement.spec.dtype)


class _RowsSink:
    """One chunk of `pull_rows()`: a run of the result's rows, or rows scattered over it."""

    def __init__(self, out: HostDestination, positions: slice | Array, width: int) -> None:
        self._out, self._positions, self._width = out, positions, width

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        if isinstance(run := self._positions, slice):
            return (self._out.landing(slice(run.start * self._width, run.stop * self._width)),)
        return (np.empty(len(run) * self._width, self._out.dtype),)

    def landed(self, message: Message) -> None:
        if not isinstance(self._positions, slice):
            host.put_rows(self._out.flat, self._positions, message.tensors[0])
        self._out.landed(slice(None), self._out.flat)


class Parameters:
    """Knows where each parameter and table lies on the servers, and which local arrays are
    registered as replicas."""

    def __init__(self, cluster: Cluster, transfers: Transfers) -> None:
        self._transfers = transfers
        self.registered: dict[str, Replica] = {}
        self.registered_bytes = 0
        self.staged: dict[str, Destination] = {}  # Replicas that are filled through a copy.
        self.shared: dict[str, list[int]] = {}  # Replicas in shared memory, as [id, offset].
        self._cluster = cluster
        self._known: dict[str, Placement] = {}
        # The addresses that registered arrays cover: sorted starts and stops, alternating.
        self._edges: list[int] = []

    def replica(self, name: str) -> Replica:
        try:
            return self.registered[name]
        except (KeyError, TypeError):
            checks.name("a parameter's name", name)
            raise UnknownName(
                f"{name!r} is not registered with this client; register() or create_table() it"
            ) from None

    def names_of(self, ids: Collection[int]) -> list[str]:
        return [name for name, placement in self._known.items() if placement.id in ids]

    def overlaps_a_replica(self, flat: Flat) -> bool:
        start = device.address(flat)
        return self._covers(start, start + flat.nbytes)

    async def find(self, name: str) -> Placement:
        """Returns a parameter's or table's placement, and asks the arbiter the first time."""
        if checks.name("a parameter's name", name) not in self._known:
            cluster = self._cluster
            answer = await cluster.ask(cluster.arbiter, "lookup", {"name": name}, "a look-up")
            if "table" in answer.fields:
                return await self._open_table(answer)
            self._known.setdefault(
                name, Placement.from_fields(answer.fields, len(cluster.channels))
            )
        return self._known[name]

    async def create_table(self, spec: TableSpec) -> None:
        cluster, doing = self._cluster, f"create_table({spec.name!r})"
        await self._open_table(
            await cluster.ask(cluster.arbiter, "declare_table", spec.to_fields(), doing)
        )

    def known_table(self, name: object) -> TablePlacement | None:
        known = self._known.get(name) if isinstance(name, str) else None
        return known if isinstance(known, TablePlacement) else None

    def in_use(self) -> list[Placement]:
        """Returns the registered parameters, and the tables that this client has used."""
        return [
            placement
            for name, placement in self._known.items()
            if name in self.registered or isinstance(placement, TablePlacement)
        ]

    async def names(self) -> list[str]:
        call = Call()
        self._cluster.arbiter.request(call, "names", {})
        await self._cluster.wait(call, "names()")
        return [name for _, part in call.interim for name in items(part.fields, "names", str)]

    async def register(self, name: str, array: object, optimizer: Optimizer | None) -> None:
        cluster, doing = self._cluster, f"register({name!r})"
        destination = self._transfers.destination(f"the array of {name!r}", array)
        spec = Spec(name, destination.shape, destination.dtype, optimizer)
        self._require_own_memory(name, destination)
        flat = None
        if cluster.settings.rank == 0 or isinstance(cluster.settings.mode, Async):
            flat = await self._transfers.flat_on_host(self._transfers.contents(destination))
        if flat is not None and not _may_be_stored(spec, flat):
            # Its value does not matter if the servers have one already.
            try:
                await self.find(name)
            except UnknownName:
                raise _non_finite(name) from None
        placement, is_draft = await self.declare(spec, doing)
        replica = Replica(placement, destination)
        if flat is not None and is_draft:
            try:
                await self._upload(placement, flat, doing, draft=True)
            except BaseException:
                self.retract(placement)
                raise
            await self.publish(placement, doing)
        else:
            await self.download([replica], doing)
        self._remember(name, replica)

    async def rebind(self, old: Replica) -> None:
        """Registers a replica of an earlier connection again, without changing its array."""
        spec, array = old.placement.spec, old.destination.array
        native = array if isinstance(array, np.ndarray) else array.native
        destination = self._transfers.destination(f"the array of {spec.name!r}", native)
        placement, _ = await self.declare(spec, f"register({spec.name!r})")
        self._remember(spec.name, Replica(placement, destination))

    async def declare(self, spec: Spec, doing: str, *, bind: bool = True) -> tuple[Placement, bool]:
        """Declares a parameter, and returns its placement and whether it is a draft: a new one,
        which this client has to fill and publish. With `bind`, and for any draft, its shards are
        told."""
        cluster = self._cluster
        request = {**spec.to_fields(), "dispatcher": cluster.settings.dispatcher}
        answer = await cluster.ask(cluster.arbiter, "declare", request, doing, peers=True)
        is_draft = answer.get("draft", bool)
        # One object for each name, because this step's gradients are filed under it.
        placement = self._known.get(spec.name) or Placement.from_fields(
            answer.fields, len(cluster.channels)
        )
        owners = [cluster.channels[shard] for shard in placement.blocks_by_shard]
        try:
            await cluster.ask_each(owners if bind or is_draft else [], "bind", answer.fields, doing)
        except BaseException:
            if is_draft:
                self.retract(placement)
            raise
        return placement, is_draft

    async def publish(self, draft: Placement, doing: str) -> None:
        await self._cluster.ask(self._cluster.arbiter, "publish", {"param": draft.id}, doing)

    def retract(self, draft: Placement) -> None:
        for shard in {0, *draft.blocks_by_shard}:
            channel = self._cluster.channels[shard]
            channel.send([channel.message("retract", {"param": draft.id})], urgent=True)

    def unregister(self, name: str) -> None:
        """Forgets a replica. Values that the servers still send for it are skipped."""
        placement = self.registered.pop(name).placement
        del self._cluster.replicas[placement.id]
        self.staged.pop(name, None)
        self.shared.pop(name, None)
        self.registered_bytes -= placement.nbytes

    async def assign(self, name: str, value: object) -> None:
        placement, what = (
            await self._find_parameter(name, "assign_rows()"),
            f"the value of {name!r}",
        )
        array = await self._transfers.on_host(what, value)
        require_shape(what, placement.spec.shape, array.shape)
        flat = host.flattened(what, array, placement.spec.dtype)
        if not _may_be_stored(placement.spec, flat):
            raise _non_finite(name)
        await self._upload(placement, flat, f"assign({name!r})", draft=False)

    async def pull(self, name: str, out: object) -> Any:
        placement = await self._find_parameter(name, "pull_rows() or scan_rows()")
        result, destination = result_for(
            self._transfers, f"out for {name!r}", out, placement.spec.shape, placement.spec.dtype
        )
        await self.download([Replica(placement, destination)], f"pull({name!r})")
        return result

    async def pull_rows(self, name: str, ids: object, out: object) -> Any:
        placement = await self.find(name)
        spec, width = placement.spec, placement.width
        rows = await self.row_ids(placement, ids)
        result, final = result_for(
            self._transfers, f"out for {name!r}", out, rows.shape + spec.shape[1:], spec.dtype
        )
        if isinstance(final, HostDestination):
            destination = final
        else:  # Rows from several shards are put in order on the host.
            destination = HostDestination("rows", np.empty(final.shape, spec.dtype))
        rows, call = rows.ravel(), Call()
        for shard, positions in row_chunks(placement, rows, spec.dtype):
            if len(chunk := rows[positions]):
                sink, fields = _RowsSink(destination, positions, width), {"param": placement.id}
                self._cluster.channels[shard].request(
                    call, "pull_rows", fields, (chunk,), sink=sink
                )
        await self._cluster.wait(call, f"pull_rows({name!r})")
        destination.finish()
        if isinstance(final, DeviceDestination):
            await self._transfers.fill(final, destination.flat)
        return result

    async def row_ids(self, placement: Placement, ids: object) -> Array:
        placement.require_rows()
        name = placement.spec.name
        on_host = await self._transfers.on_host(f"row ids of {name!r}, which are integers,", ids)
        return row_ids(name, on_host, placement.height)

    async def download(self, replicas: list[Replica], doing: str) -> None:
        call = Call()
        async with self._transfers.filling([replica.destination for replica in replicas]):
            for replica in replicas:
                for shard in replica.placement.blocks_by_shard:
                    fields = {"param": replica.placement.id}
                    self._cluster.channels[shard].request(call, "pull", fields, sink=replica)
            await self._cluster.wait(call, doing)

    async def _open_table(self, answer: Message) -> Placement:
        """Opens a table on every shard. Each client does, in case its creator died half-way."""
        cluster, spec = self._cluster, TableSpec.from_fields(answer.fields)
        await cluster.ask_each(
            cluster.channels, "open_table", answer.fields, f"opening {spec.name!r}"
        )
        table = TablePlacement(answer.get("table", int), spec, len(cluster.channels))
        return self._known.setdefault(spec.name, table)

    async def _find_parameter(self, name: str, instead: str) -> Placement:
        if isinstance(placement := await self.find(name), TablePlacement):
            raise InvalidArgument(f"{name!r} is a table, which has no whole value; use {instead}")
        return placement

    async def _upload(self, placement: Placement, flat: Array, doing: str, draft: bool) -> None:
        call = Call()
        for block, shard in enumerate(placement.shards):
            fields = {"param": placement.id, "block": block, "draft": draft}
            values = (flat[placement.span(block)],)
            self._cluster.channels[shard].request(call, "assign", fields, values, urgent=False)
        await self._cluster.wait(call, doing)

    def _covers(self, start: int, stop: int) -> bool:
        after = bisect.bisect_right(self._edges, start)
        return bool(after % 2) or (after < len(self._edges) and self._edges[after] < stop)

    def _require_own_memory(self, name: str, destination: Destination) -> None:
        start, stop = destination.bounds()
        if start == stop or not self._covers(start, stop):
            return
        for other, replica in self.registered.items():
            if other != name and destination.shares_memory(replica.destination):
                raise InvalidArgument(
                    f"the array of {name!r} shares memory with that of {other!r}; register tied "
                    "weights once, and send all their gradients under that name"
                )

    def _remember(self, name: str, replica: Replica) -> None:
        placement, destination = replica.placement, replica.destination
        if name not in self.registered:
            self.registered_bytes += placement.spec.nbytes
        self._known[name] = placement
        self.registered[name] = self._cluster.replicas[placement.id] = replica
        self.staged.pop(name, None)
        self.shared.pop(name, None)
        if not destination.direct:
            self.staged[name] = destination
        elif (offset := self._cluster.settings.memory.offset_of(destination.array)) is not None:
            self.shared[name] = [placement.id, offset]
        if placement.spec.nbytes:
            start, stop = destination.bounds()
            low, high = bisect.bisect_left(self._edges, start), bisect.bisect(self._edges, stop)
            self._edges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)


def row_chunks(placement: Placement, rows: Array, dtype: DType) -> list[tuple[int, slice | Array]]:
    """Returns pairs of a shard and the positions in `rows` that fill one message to it. Every shard
    with a block has at least one."""
    size, chunks = rows_per_chunk(placement.width * dtype.itemsize), []
    for shard, positions in placement.split_rows(rows).items():
        count = len(rows if positions is None else positions)
        for start in range(0, max(count, 1), size):
            run = slice(start, min(start + size, count))
            chunks.append((shard, run if positions is None else positions[run]))
    return chunks


def result_for(
    transfers: Transfers, what: str, out: object, shape: tuple[int, ...], dtype: DType
) -> tuple[object, AnyDestination]:
    """Returns a pull's result, which is `out` if given, and the destination that fills it."""
    result = np.empty(shape, dtype) if out is None else out
    destination = transfers.destination(what, result)
    require_shape(what, shape, destination.shape)
    if destination.dtype != dtype:
        raise Mismatch(f"{what} must have dtype {dtype}, got {destination.dtype}")
    return result, destination


def require_shape(
    what: str, expected: tuple[int, ...], got: tuple[int, ...], hint: str = ""
) -> None:
    if got != expected:
        raise Mismatch(f"{what} must have shape {expected}, got {got}{hint}")


def _may_be_stored(spec: Spec, flat: Array) -> bool:
    piece = 1 << 18
    return spec.optimizer is None or all(
        np.isfinite(flat[start : start + piece]).all() for start in range(0, flat.size, piece)
    )


def _non_finite(name: str) -> NonFinite:
    return NonFinite(
        f"the value of {name!r} holds NaN or infinity, which only a parameter without an "
        "optimizer may"
    )
