"""The rows of one embedding table that live on this shard."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, TypeAlias, TypeVar

import numpy as np

from aiops.errors import BadCheckpoint, InvalidArgument, LimitExceeded, NonFinite
from aiops.kernels import arithmetic, routing, rules, table_rows
from aiops.optim import Optimizer, optimizers
from aiops.protocol.pieces import Piece
from aiops.protocol.tables import TableSpec, flat_integers, flat_rows
from aiops.server.store import slices
from aiops.server.store.memory import Memory
from aiops.server.store.slices import Work
from aiops.server.store.tables.admission import Candidates
from aiops.server.store.tables.ageing import Ageing
from aiops.server.store.tables.storage import Storage
from wire import Array
from wire.frames import field

T = TypeVar("T")
# "ids", and arrays with an entry for each of them: so a chunk can be cut or dealt out by id.
Chunk: TypeAlias = dict[str, Array]

_STEPS_MAX = 1 << 32
_CANDIDATES_CURSOR = 1 << 40
_SHRINKING_BYTES_MIN, _SHRUNK_SHARE = 1 << 20, 0.75
_MOMENTUM = "momentum_buffer"


class Table:
    """One shard's rows of a table. In a job, only `Store.apply()` may change them.

    Ids are int64 and rows float32, flat or not. A call that raises has changed nothing. Rows are
    read through a `RowBatch`, and updated by `stepping`.
    Results do not depend on the number of shards, except for which rows `max_rows` drops.
    """

    def __init__(
        self, spec: TableSpec, memory: Memory, shard: int = 0, shards: int = 1, id: int = 0
    ) -> None:
        self.id, self.name, self.dim, self.spec = id, spec.name, spec.dim, spec
        self._memory, self._shard, self._shards = memory, shard, shards
        self.optimizer = spec.optimizer
        self.busy = False  # A change that takes several turns is under way.
        self.scans = 0  # While any is under way, rows keep their numbers.
        self._releases = 0
        self._lacks_stamps = False  # It was given saved rows of no known age.
        self._candidates = Candidates(spec, shard, shards)
        self.storage = Storage(spec, memory, self._candidates.nbytes)
        self.header = self.storage.header
        self._candidates.allocate(self.header)
        self._ageing = self._new_ageing()
        self.reserve(0)

    @property
    def step(self) -> int:
        return self.header.get("step")

    @property
    def rows_per_slice(self) -> int:
        return slices.rows_per_slice(4 * self.dim)

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    @property
    def exceeds_its_share(self) -> bool:
        return (share := self._ageing.share) is not None and len(self.storage.index) > share

    @property
    def has_shrunk(self) -> bool:
        """Whether so many rows have expired that new ones are unlikely to fill their room."""
        if self.spec.ttl_steps is None or self.storage.nbytes < _SHRINKING_BYTES_MIN:
            return False
        return self.count() < self.storage.index.height * _SHRUNK_SHARE

    @property
    def is_packed(self) -> bool:
        """Whether `pack()` would leave every row in its place."""
        index = self.storage.index
        return index.height == len(index) and not self._ageing.has_expired_rows()

    def count(self) -> int:
        """The number of rows. While expired ones linger in a large table, it is an estimate."""
        return self._ageing.estimate()

    def counting(self) -> Work[int]:
        """Gives the exact number of rows."""
        self.scans += 1
        try:
            while (count := (yield from self.unless_replaced(self._ageing.counting()))) is None:
                pass
        finally:
            self.scans -= 1
        return count

    def owns(self, ids: Array) -> bool:
        return self._shards == 1 or routing.all_belong(ids, self._shard, self._shards)

    def absent(self, ids: Array) -> int:
        """Returns how many of the ids have no row."""
        return self._ageing.find(flat_integers(ids))[1]

    def reserve(self, new_rows: int, optimizer: Optimizer | None = None) -> None:
        """Makes room for that many rows beyond those stored now, and for any state that
        `optimizer` adds, or raises `LimitExceeded`. Calls do not add up."""
        if optimizer := optimizer or self.optimizer:
            assert type(optimizer) is type(self.spec.optimizer)  # Its state has that kind's shape.
            for slot in filter(None, rules.slots(optimizer)):
                self.storage.add_state(slot)
        self._make_room(new_rows)

    def reserve_some(self, new_rows: int) -> tuple[int, str | None]:
        """Makes room for as many of these as it can. Returns how many, and why not for all."""
        try:
            self._make_room(new_rows)
        except LimitExceeded as error:
            with contextlib.suppress(LimitExceeded):
                self.storage.reserve(min(new_rows, self.storage.affordable))
            return self.storage.vacant, str(error)
        return new_rows, None

    def claim(self, owner: object, ids: Array) -> None:
        """Sets aside the room that `owner` needs to assign these ids in one call, beside what it
        has claimed before, or raises `LimitExceeded`. `unclaim()` must follow."""
        storage, rows = self.storage, self.absent(ids)
        expected = len(storage.index) + storage.claims.get(owner, 0)
        if (share := self._ageing.share) is not None and expected + rows > share:  # It will evict.
            rows = min(len(ids), max(share + len(ids) - expected, 0))
        self._make_room(rows)
        storage.claims[owner] += rows

    def unclaim(self, owner: object) -> None:
        self.storage.unclaim(owner)

    def evicting(self, written: int) -> Work[None]:
        return self._ageing.evicting(written)

    def tidying(self) -> Work[None]:
        """Evicts the rows beyond its limits, and gives back the room of free ones. It leaves that
        to a later call if a scan is under way."""
        yield from self.unless_replaced(self._tidying())

    def pack(self) -> None:
        """Leaves no free or expired row, so that a copy from `scan()` numbers its rows alike."""
        self._ageing.remove_all_expired()
        slices.finish(self.storage.packing())

    def redeclare(self, spec: TableSpec) -> None:
        """Takes other limits and hyperparameters, or a first optimizer. `tidying()` follows."""
        old, counted = self.spec, self._candidates
        if (spec.min_count, spec.max_candidates) != (old.min_count, old.max_candidates):
            counted = Candidates(spec, self._shard, self._shards)
        self._ageing.remove_all_expired()  # Or a longer `ttl_steps` would bring them back.
        was_ordered = self.storage.index.ordered
        self.storage.redeclare(spec, counted.nbytes - self._candidates.nbytes)
        if counted is not self._candidates:
            counted.allocate(self.header)
            counted.restore(*self._candidates.scan(0, self._candidates.places)[:2])
        self.spec, self._candidates = spec, counted
        self._ageing = self._new_ageing()
        if spec.optimizer != old.optimizer:
            self.optimizer = spec.optimizer
        if starts := old.optimizer is None and spec.optimizer is not None:
            self.header.set(step=0, momentum_steps=0)
        if starts or was_ordered != self.storage.index.ordered:
            slices.finish(self._ageing.sorting(renew=True))

    def assign(self, ids: Array, values: Array, owner: object = None) -> None:
        """Sets rows, whatever `min_count` says, in any room that `owner` has claimed. Their state
        stays, and the last repeat wins."""
        ids = flat_integers(ids)
        values = self._finite_rows(values, len(ids), self.spec.dim)
        rows = self._rows_for(ids, owner)
        table_rows.write(self.header.address, rows, values.reshape(-1))
        self._candidates.forget(ids)
        if not self.busy:  # Else these might push out rows that the update has yet to reach.
            self._ageing.evict(len(rows))

    def delete(self, ids: Array) -> int:
        """Removes rows, and returns how many there were. An id that comes again starts anew."""
        ids = flat_integers(ids)
        count = self._ageing.remove(self._ageing.find(ids)[0])
        self._candidates.forget(ids)
        return count

    def blank(self, seed: int) -> Table:
        """Returns an empty table with these settings and hyperparameters, but for its seed."""
        spec = dataclasses.replace(self.spec, seed=seed)
        table = Table(spec, self._memory, self._shard, self._shards, self.id)
        table.optimizer = self.optimizer
        return table

    def take_over(self, other: Table) -> None:
        """Replaces the whole content by that of a table from `blank()`, which is then spent."""
        self.release()
        self.spec, self.optimizer = other.spec, other.optimizer
        self._ageing, self.header = other._ageing, other.header
        self._candidates, self.storage = other._candidates, other.storage

    def release(self) -> None:
        """Gives all memory back. The table must not be used again."""
        self.storage.release()
        self._ageing, self.header = Ageing(self.storage.index, None, None), self.storage.header
        self.busy, self._releases = False, self._releases + 1

    def scan(self, cursor: int, limit: int, *, saving: bool = False) -> tuple[Chunk, int | None]:
        """Copies of up to `limit` "ids" and "values", perhaps none, and the next cursor or None.
        The first cursor is 0. While `scans` counts it, a row that stays comes exactly once.

        With `saving`, chunks hold all that `restore()` needs, if nothing changes meanwhile: rows
        also have their state and "stamps", and last come chunks of "ids" and "counts".
        """
        if cursor < 0 or limit < 1:
            raise InvalidArgument(f"a scan cannot take {limit} rows from cursor {cursor}")
        if saving and cursor >= _CANDIDATES_CURSOR:
            start = min(cursor - _CANDIDATES_CURSOR, self._candidates.places)
            ids, counts, stop = self._candidates.scan(start, limit)
            more = stop < self._candidates.places
            return {"ids": ids, "counts": counts}, _CANDIDATES_CURSOR + stop if more else None
        storage, index = self.storage, self.storage.index
        start, stop = min(cursor, index.height), min(cursor + limit, index.height)
        rows = start + np.flatnonzero(index.stamps.flat[start:stop] >= self._ageing.horizon)
        chunk = dict(zip(("ids", "values"), self.read(rows), strict=True))
        if saving:
            chunk |= {slot: column.rows[rows] for slot, column in storage.state.items()}
            if index.ordered:
                chunk["stamps"] = index.stamps.flat[rows]
        if stop < index.height:
            return chunk, stop
        return chunk, _CANDIDATES_CURSOR if saving and self._candidates.places else None

    def read(self, rows: Array) -> tuple[Array, Array]:
        """Returns copies of the ids and values of those among these rows that are alive."""
        ids, values = np.empty_like(rows), np.empty((len(rows), self.dim), np.float32)
        count = table_rows.read(self.header.address, rows, ids, values.reshape(-1))
        return ids[:count], values[:count]

    def ids(self) -> Array:
        index = self.storage.index
        ids: Array = index.keys.flat[: index.height]
        return ids[index.stamps.flat[: index.height] >= self._ageing.horizon]

    def has(self, ids: Array) -> Array:
        """Marks the ids that have a row."""
        return self._ageing.find(flat_integers(ids))[0] >= 0

    def remove_expired(self, at_most: int) -> bool:
        """Frees rows that have expired, and says whether some are left. No result changes."""
        self._ageing.remove_expired(at_most)
        return self._ageing.has_expired_rows()

    def progress(self) -> dict[str, Any]:
        """Returns what a checkpoint holds beside the spec and the chunks. It is the same on all
        shards."""
        return {
            "step": self.step,
            "momentum_steps": self.header.get("momentum_steps"),
            "optimizer": self.optimizer and optimizers.to_fields(self.optimizer),
        }

    def restore(self, chunk: Chunk) -> None:
        """Gives a new table its part of a saved chunk, with the entries in their saved order.
        `finishing_restore()` follows the last."""
        storage, dim = self.storage, self.spec.dim
        if chunk.keys() == {"ids", "counts"}:
            ids = flat_integers(chunk["ids"])
            self._candidates.restore(ids, flat_integers(chunk["counts"], len(ids)))
            return
        widths = {"values": dim} | {slot: column.width for slot, column in storage.state.items()}
        if hasattr(self.optimizer, "momentum"):  # It may have been switched on, and off again.
            widths.pop(_MOMENTUM, None)
            widths |= {_MOMENTUM: dim} if _MOMENTUM in chunk else {}
        if chunk.keys() - {"stamps"} == {"ids", "values"}:  # Their state starts anew.
            widths = {"values": dim}
        expected = {"ids", *widths}
        if chunk.keys() - {"stamps"} != expected:
            raise BadCheckpoint(
                f"table {self.spec.name!r} needs {sorted(expected)}, and got {sorted(chunk)}; if "
                "it was saved with another optimizer, keep only its ids and values"
            )
        ids = flat_integers(chunk["ids"])
        arrays = {key: self._finite_rows(chunk[key], len(ids), widths[key]) for key in widths}
        stamps = flat_integers(chunk["stamps"], len(ids)) if "stamps" in chunk else ids[:0]
        if (
            len(stamps)
            and not 0 < stamps.min() <= stamps.max() < (_STEPS_MAX + 2) << table_rows.STAMP_BITS
        ):
            raise BadCheckpoint(f"a row of table {self.spec.name!r} has an impossible stamp")
        if _MOMENTUM in arrays:
            storage.add_state(_MOMENTUM)
        storage.reserve(self.absent(ids), are_stored=True)
        rows = self._rows_for(ids)
        self._lacks_stamps |= len(stamps) < len(ids)
        for key, array in arrays.items():
            storage.state.get(key, storage.values).rows[rows] = array
        if len(stamps) and storage.index.ordered:
            storage.index.stamps.flat[rows] = stamps

    def finishing_restore(self, progress: dict[str, Any]) -> Work[None]:
        """Takes a saved `progress()`. Where rows can be evicted, it also sorts them by age. Their
        ages start over if they have none, or if `progress` says that it is "fresh"."""
        steps = field(progress, "step", int), field(progress, "momentum_steps", int)
        if not 0 <= steps[1] <= steps[0] <= _STEPS_MAX:
            raise BadCheckpoint(f"table {self.spec.name!r} has an impossible step {steps[0]}")
        if self.optimizer is not None:
            optimizer = Piece({}, 0, progress).optimizer(self.optimizer)
            self.reserve(0, optimizer)
            self.optimizer = optimizer
        self.header.set(step=steps[0], momentum_steps=steps[1])
        self.busy = True
        try:
            renew = self._lacks_stamps or progress.get("fresh") is True
            yield from self.unless_replaced(self._ageing.sorting(renew))
            yield from self.tidying()
        finally:
            self.busy = False

    def unless_replaced(self, work: Work[T]) -> Work[T | None]:
        """Abandons the work if the table is swapped or released, as if it had come before that."""
        releases = self._releases
        return slices.as_long_as(lambda: self._releases == releases, work)

    def _new_ageing(self) -> Ageing:
        most = self.spec.max_rows
        share = None if most is None else len(range(self._shard, most, self._shards))
        return Ageing(self.storage.index, self.spec.ttl_steps, share)

    def _tidying(self) -> Work[None]:
        yield from self.evicting(len(self.storage.index))
        if self.storage.is_worth_packing:
            yield from slices.as_long_as(lambda: not self.scans, self.storage.packing())

    def _make_room(self, new_rows: int) -> None:
        """Evicts expired rows first: on a full server, no later call would get that far."""
        if new_rows:
            self._ageing.remove_expired(new_rows)
        self.storage.reserve(new_rows)

    def _rows_for(self, ids: Array, owner: object = None) -> Array:
        rows, absent = self._ageing.find(ids)
        if absent:
            self.storage.draw(owner, absent)
            self._make_room(absent)
            new = np.flatnonzero(rows < 0)
            self._ageing.free_expired(ids[new])
            rows[new] = self.storage.create(ids[new])
        self._ageing.touch(rows)
        return rows

    def _finite_rows(self, values: Array, count: int, width: int) -> Array:
        values = flat_rows(values, count, width)
        if not arithmetic.all_finite(values):
            raise NonFinite(f"rows for table {self.spec.name!r} hold NaN or infinity; none was set")
        return values.reshape(-1, width)
