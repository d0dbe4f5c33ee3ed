"""Registers, reads and overwrites parameters: everything that is the same in every mode."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from aiops import checks, device
from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.replicas import Replica, RowsSink, require_shape, result_for, row_chunks
from aiops.client.transfers import Transfers
from aiops.client.window import Window
from aiops.device import Destination, DeviceDestination, Flat, HostDestination, host, wire_dtype
from aiops.errors import InvalidArgument, NonFinite, UnknownName
from aiops.optim import Optimizer
from aiops.protocol.placement import RUN_BYTES, Placement
from aiops.protocol.rows import row_ids
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TablePlacement, TableSpec
from wire import Array, Message
from wire.frames import items

_UNCONFIRMED_MAX = 256  # Blocks.


class Parameters:
    """Knows where each parameter and table lies on the servers, and which local arrays are
    registered as replicas."""

    def __init__(self, cluster: Cluster, transfers: Transfers) -> None:
        self._transfers = transfers
        self.registered: dict[str, Replica] = {}
        self.registered_bytes = 0
        self.staged: dict[str, Destination] = {}  # Replicas that are filled through a copy.
        self.shared: dict[str, list[int]] = {}  # Replicas in shared memory, as [id, offset].
        self.seeds: dict[str, int] = {}  # Those that the script has named for its tables.
        self._cluster = cluster
        self._known: dict[str, Placement] = {}
        self._unconfirmed = Call()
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

    async def find(self, name: str, *, fresh: bool = False) -> Placement:
        """Returns a parameter's or table's placement. It asks the arbiter the first time, and with
        `fresh` whenever another client could have replaced it."""
        known = checks.name("a parameter's name", name) in self._known
        if known and not (fresh and name not in self.registered):
            return self._known[name]
        cluster = self._cluster
        answer = await cluster.ask(cluster.arbiter, "lookup", {"name": name}, "a look-up")
        return await self._found(answer)

    async def find_all(self, names: list[str]) -> list[Placement]:
        """Asks the arbiter for all of these at once."""
        calls = [Call() for _ in names]
        for call, name in zip(calls, names, strict=True):
            self._cluster.arbiter.request(call, "lookup", {"name": name})
        for call in calls:
            await self._cluster.wait(call, "a look-up")
        return [await self._found(call.answers[self._cluster.arbiter]) for call in calls]

    def forget_unbound(self) -> bool:
        """Forgets the placements that another client may have dropped. Says whether there were
        any."""
        trains = self._cluster.settings.rank is not None
        unbound = [
            name
            for name, each in self._known.items()
            if name not in self.registered
            and not (trains and isinstance(each, TablePlacement) and each.optimizer)
        ]
        for name in unbound:
            del self._known[name]
        return bool(unbound)

    async def create_table(self, spec: TableSpec, *, alone: bool = False) -> TablePlacement:
        """Creates a table or opens it. `alone` says that the other trainers make no such call."""
        cluster, doing = self._cluster, f"create_table({spec.name!r})"
        request = {**spec.to_fields(), "alone": alone}
        answer = await cluster.ask(cluster.arbiter, "declare_table", request, doing)
        if not alone:
            self.seeds[spec.name] = spec.seed
        return await self._open_table(answer)

    async def drop(self, placement: Placement, *, check_only: bool = False) -> None:
        """Removes a parameter or table from the servers, unless any of them would refuse."""
        cluster, name = self._cluster, placement.spec.name
        fields, doing = {"param": placement.id, "name": name}, f"drop({name!r})"
        await cluster.ask_each(cluster.channels, "drop", {**fields, "check": True}, doing)
        if check_only:
            return
        for channels in cluster.channels[:1], cluster.channels[1:]:  # The name goes first.
            await cluster.ask_each(channels, "drop", {**fields, "check": False}, doing)
        self._known.pop(name, None)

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

    def known(self) -> list[Placement]:
        return [*self._known.values()]

    def follow(self, dealt: Mapping[Placement, Placement | None]) -> None:
        """Gives the placements their owners after a resize, and forgets those that have none."""
        for placement, moved in dealt.items():
            if moved is None:
                self._known.pop(placement.spec.name, None)
            else:
                placement.follow(moved)

    async def names(self) -> list[str]:
        call = Call()
        self._cluster.arbiter.request(call, "names", {})
        await self._cluster.wait(call, "names()")
        return [name for _, part in call.interim for name in items(part.fields, "names", str)]

    async def register(
        self,
        name: str,
        array: object,
        optimizer: Optimizer | None,
        replaceable: bool = False,
        frozen: bool = False,
    ) -> None:
        doing = f"register({name!r})"
        destination = self._transfers.destination(f"the array of {name!r}", array)
        spec = Spec(name, destination.shape, destination.dtype, optimizer)
        self._require_own_memory(name, destination)
        if name in self.registered:  # Room that the servers have made stays.
            frozen &= self.registered[name].frozen
        placement, is_draft = await self.declare(spec, doing, frozen=frozen)
        replica = Replica(placement, destination, replaceable)
        replica.frozen = frozen
        if is_draft:
            await self._fill(placement, self._transfers.contents(destination), doing)
        else:
            await self.download([replica], doing)
        self._remember(name, replica)

    async def rebind(self, old: Replica) -> None:
        """Registers a replica again, without changing its array."""
        spec, array = old.placement.spec, old.destination.array
        native = array if isinstance(array, np.ndarray) else array.native
        destination = self._transfers.destination(f"the array of {spec.name!r}", native)
        placement, _ = await self.declare(spec, f"register({spec.name!r})", frozen=old.frozen)
        replica = Replica(placement, destination, old.replaceable)
        replica.frozen = old.frozen
        self._remember(spec.name, replica)

    async def unfreeze(self, replicas: list[Replica]) -> None:
        """Has the servers make room for the gradients and the optimizer state of these."""
        frozen = [replica for replica in replicas if replica.frozen]
        await self._bind_again(frozen, "unfreeze()", frozen=False)
        for replica in frozen:
            replica.frozen = False

    async def without_stateless(self, names: list[str]) -> list[str]:
        """Leaves out the frozen replicas of which the servers keep only the values."""
        frozen = [each for each in map(self.registered.get, names) if each and each.frozen]
        calls = await self._bind_again(frozen, "pull_state()", frozen=True)
        stateless = {
            replica.placement.spec.name
            for replica, call in zip(frozen, calls, strict=True)
            if all(answer.fields.get("stateless") for answer in call.answers.values())
        }
        return [name for name in names if name not in stateless]

    async def _bind_again(self, replicas: list[Replica], doing: str, frozen: bool) -> list[Call]:
        calls = [Call() for _ in replicas]
        for call, replica in zip(calls, replicas, strict=True):
            fields = {**replica.placement.to_fields(), "draft": False, "frozen": frozen}
            for channel in self._owners(replica.placement):
                channel.request(call, "bind", fields)
        for call in calls:
            await self._cluster.wait(call, doing)
        return calls

    async def declare(
        self, spec: Spec, doing: str, *, alone: bool = False, frozen: bool = False
    ) -> tuple[Placement, bool]:
        """Declares and binds a parameter, and returns its placement and whether it is a draft: a
        new one, which this client has to fill and publish. `alone` says that the other trainers
        make no such call, and `frozen` that this one will send no gradient."""
        cluster = self._cluster
        request = {**spec.to_fields(), "dispatcher": cluster.settings.dispatcher, "alone": alone}
        answer = await cluster.ask(cluster.arbiter, "declare", request, doing, peers=True)
        placement, is_draft = self._placement_in(answer), answer.get("draft", bool)
        fields = answer.fields | ({"frozen": True} if frozen else {})
        try:
            await cluster.ask_each(self._owners(placement), "bind", fields, doing)
        except BaseException:
            if is_draft:
                self.retract(placement)
            raise
        return placement, is_draft

    async def unbind(self, placement: Placement, doing: str) -> None:
        """Has the servers stop sending a parameter, and free the room for its gradient."""
        fields = {"param": placement.id}
        await self._cluster.ask_each(self._owners(placement), "unbind", fields, doing)

    async def publish(self, draft: Placement, doing: str) -> None:
        await self._cluster.ask(self._cluster.arbiter, "publish", {"param": draft.id}, doing)

    def retract(self, draft: Placement) -> None:
        for shard in {0, *draft.blocks_by_shard}:
            channel = self._cluster.channels[shard]
            channel.send([channel.message("retract", {"param": draft.id})], urgent=True)

    async def unregister(self, placement: Placement) -> None:
        """Forgets a replica or a table. Values that the servers still send for it are skipped."""
        name = placement.spec.name
        if self.registered.pop(name, None) is None:
            del self._known[name]
        else:
            del self._cluster.replicas[placement.id]
            self.staged.pop(name, None)
            self.shared.pop(name, None)
            self.registered_bytes -= placement.nbytes
        await self.unbind(placement, f"unregister({name!r})")

    async def assign(self, name: str, value: object, wait: bool = True) -> None:
        """Without `wait`, a little plain state is only queued, and `confirm()` must follow."""
        placement = await self.find_parameter(name, "assign_rows()")
        array = await self._transfers.on_host(what := f"the value of {name!r}", value)
        require_shape(what, placement.spec.shape, array.shape)
        flat = host.flattened(what, array, placement.spec.dtype)
        is_little = placement.optimizer is None and placement.nbytes <= RUN_BYTES
        if wait or not is_little or len(self._unconfirmed.pending) >= _UNCONFIRMED_MAX:
            await self.wait_for_queued()  # Or this could overtake an earlier value.
            await self._upload(placement, flat, f"assign({name!r})", draft=False)
            return
        for channel, fields, values in self._blocks(placement, flat, draft=False):
            channel.request(self._unconfirmed, "assign", fields, (values,))

    async def wait_for_queued(self) -> None:
        """Waits for the assignments that were only queued. Cancelling it takes none of them back,
        and a refusal is left for `confirm()`."""
        if self._unconfirmed.pending:
            cluster, onlooker = self._cluster, Call()
            onlooker.pending = self._unconfirmed.pending
            await cluster.wait(
                onlooker, "assign()", until=lambda: any(each.failure for each in cluster.channels)
            )
            cluster.check()

    async def confirm(self) -> None:
        """Waits for the assignments that were only queued, and raises if one has failed."""
        if (call := self._unconfirmed).pending or call.error is not None:
            self._unconfirmed = Call()
            await self._cluster.wait(call, "assign()")

    async def create(self, name: str, value: object) -> None:
        """Assigns a value, to a new parameter unless the job has one of that shape and dtype."""
        array = await self._transfers.on_host(what := f"the value of {name!r}", value)
        spec, doing = (
            Spec(name, array.shape, wire_dtype(what, array.dtype), None),
            f"assign({name!r})",
        )
        with contextlib.suppress(UnknownName):
            old = await self.find_parameter(name, "assign_rows()", fresh=True)
            fits = (old.spec.shape, old.spec.dtype) == (spec.shape, spec.dtype)
            if fits or old.optimizer is not None or name in self.registered:
                await self.assign(name, array)
                return
            await self.drop(old)
        placement, is_draft = await self.declare(spec, doing, alone=True, frozen=True)
        flat = host.flattened(what, array, spec.dtype)
        if is_draft:
            await self._fill(placement, flat, doing)
        else:  # Another trainer was quicker.
            await self._upload(placement, flat, doing, draft=False)
        await self.unbind(placement, doing)

    async def pull(self, name: str, out: object) -> Any:
        placement = await self.find_parameter(name, "pull_rows() or scan_rows()")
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
                sink, fields = RowsSink(destination, positions, width), {"param": placement.id}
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
        on_host = await self._transfers.ids_on_host(f"row ids of {name!r}", ids)
        return row_ids(name, on_host, placement.height)

    async def download(self, replicas: list[Replica], doing: str) -> None:
        call = Call()
        async with self._transfers.filling([replica.destination for replica in replicas]):
            for replica in replicas:
                for shard in replica.placement.blocks_by_shard:
                    fields = {"param": replica.placement.id}
                    self._cluster.channels[shard].request(call, "pull", fields, sink=replica)
            await self._cluster.wait(call, doing)

    async def find_parameter(self, name: str, instead: str, *, fresh: bool = False) -> Placement:
        if isinstance(placement := await self.find(name, fresh=fresh), TablePlacement):
            raise InvalidArgument(f"{name!r} is a table, which has no whole value; use {instead}")
        return placement

    async def _found(self, answer: Message) -> Placement:
        if "table" in answer.fields:
            return await self._open_table(answer)
        placement = self._placement_in(answer)
        self._known[placement.spec.name] = placement
        return placement

    def _placement_in(self, answer: Message) -> Placement:
        """Returns the same object each time, because this step's gradients are filed under it."""
        placement = Placement.from_fields(answer.fields, len(self._cluster.channels))
        if (known := self._known.get(placement.spec.name)) is None or known.id != placement.id:
            return placement
        known.redeclare(placement.optimizer)
        return known

    def _owners(self, placement: Placement) -> list[Channel]:
        return [self._cluster.channels[shard] for shard in placement.blocks_by_shard]

    async def _open_table(self, answer: Message) -> TablePlacement:
        """Opens a table on every shard. Each client does, in case its creator died half-way."""
        cluster, spec = self._cluster, TableSpec.from_fields(answer.fields)
        await cluster.ask_each(
            cluster.channels, "open_table", answer.fields, f"opening {spec.name!r}"
        )
        table, id = self.known_table(spec.name), answer.get("table", int)
        if table is None or table.id != id:
            table = self._known[spec.name] = TablePlacement(id, spec, len(cluster.channels))
        table.table, table.optimizer = spec, spec.optimizer  # Others may have changed these.
        return table

    async def _fill(self, draft: Placement, contents: Flat, doing: str) -> None:
        """Gives a draft its first values, and publishes it."""
        try:
            flat = await self._transfers.flat_on_host(contents)
            await self._upload(draft, flat, doing, draft=True)
        except BaseException:
            self.retract(draft)
            raise
        await self.publish(draft, doing)

    async def _upload(self, placement: Placement, flat: Array, doing: str, draft: bool) -> None:
        require_storable(placement.spec, flat)
        async with Window(self._cluster, doing) as window:
            for channel, fields, values in self._blocks(placement, flat, draft):
                await window.request(channel, "assign", fields, values.nbytes, (values,))

    def _blocks(
        self, placement: Placement, flat: Array, draft: bool
    ) -> Iterator[tuple[Channel, dict[str, Any], Array]]:
        for block, shard in enumerate(placement.shards):
            fields = {"param": placement.id, "block": block, "draft": draft}
            # A copy, since a block that has begun to leave does so even if the call is cancelled.
            yield self._cluster.channels[shard], fields, flat[placement.span(block)].copy()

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


def require_storable(spec: Spec, flat: Array) -> None:
    piece = 1 << 18
    if spec.optimizer is not None and not all(
        np.isfinite(flat[start : start + piece]).all() for start in range(0, flat.size, piece)
    ):
        raise NonFinite(
            f"the value of {spec.name!r} holds NaN or infinity, which only a parameter without an "
            "optimizer may"
        )
