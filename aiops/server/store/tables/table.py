"""The rows of one embedding table that live on this shard."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeAlias, TypeVar

import numpy as np

from aiops.errors import BadCheckpoint, InvalidArgument, NonFinite
from aiops.kernels import arithmetic, routing, rules
from aiops.optim import SGD, Optimizer, optimizers
from aiops.protocol.pieces import Piece
from aiops.protocol.tables import TableSpec, flat_integers, flat_rows, flat_target
from aiops.server.store import slices
from aiops.server.store.memory import Memory
from aiops.server.store.slices import Work
from aiops.server.store.tables.admission import Candidates
from aiops.server.store.tables.ageing import STAMP_BITS, Ageing
from aiops.server.store.tables.storage import Storage
from wire import Array
from wire.frames import field

T = TypeVar("T")
# "ids", and arrays with an entry for each of them: so a chunk can be cut or dealt out by id.
Chunk: TypeAlias = dict[str, Array]

_STEPS_MAX = 1 << 32
_CANDIDATES_CURSOR = 1 << 40
_MOMENTUM = "momentum_buffer"


class Table:
    """One shard's rows of a table. In a job, only `Store.apply()` may change them.

    Ids are int64 and rows float32, flat or not. A call that raises has changed nothing.
    Results do not depend on the number of shards, except for which rows `max_rows` drops.
    """

    def __init__(
        self, spec: TableSpec, memory: Memory, shard: int = 0, shards: int = 1, id: int = 0
    ) -> None:
        self.id, self.name, self.spec = id, spec.name, spec
        self._memory, self._shard, self._shards = memory, shard, shards
        self.optimizer = spec.optimizer
        self._momentum_steps = 0
        self.busy = False  # A change that takes several turns is under way.
        self._releases = 0
        self._candidates = Candidates(spec, shard, shards)
        self._storage = Storage(spec, memory, self._candidates.nbytes)
        self._candidates.allocate()
        share = None if spec.max_rows is None else len(range(shard, spec.max_rows, shards))
        self._ageing = Ageing(self._storage.index, spec.ttl_steps, share)
        self.reserve(0)

    @property
    def rule(self) -> Optimizer | None:
        """The optimizer that pushes are applied with."""
        return self.optimizer

    @property
    def step(self) -> int:
        return self._ageing.step

    @step.setter
    def step(self, step: int) -> None:
        self._ageing.step = step

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes

    def count(self) -> int:
        """The number of rows. While expired ones linger in a large table, it is an estimate."""
        return self._ageing.estimate()

    def counting(self) -> Work[int]:
        """Gives the exact number of rows."""
        while (count := (yield from self._unless_replaced(self._ageing.counting()))) is None:
            pass
        return count

    def owns(self, ids: Array) -> bool:
        return self._shards == 1 or bool(
            (routing.shards_of(ids, self._shards) == self._shard).all()
        )

    def absent(self, ids: Array) -> int:
        """Returns how many of the ids have no row."""
        return self._ageing.find(flat_integers(ids))[1]

    def reserve(self, new_rows: int, optimizer: Optimizer | None = None) -> None:
        """Makes room for that many rows beyond those stored now, and for any state that
        `optimizer` adds, or raises `LimitExceeded`. Calls do not add up."""
        if optimizer := optimizer or self.optimizer:
            assert type(optimizer) is type(self.spec.optimizer)  # Its state has that kind's shape.
            for slot in filter(None, rules.slots(optimizer)):
                self._storage.add_state(slot)
        self._make_room(new_rows)

    def claim(self, owner: object, ids: Array) -> None:
        """Sets aside the room that `owner` needs to assign these ids in one call, beside what it
        has claimed before, or raises `LimitExceeded`. `unclaim()` must follow."""
        storage, rows = self._storage, self.absent(ids)
        expected = len(storage.index) + storage.claims.get(owner, 0)
        if (share := self._ageing.share) is not None and expected + rows > share:  # It will evict.
            rows = min(len(ids), max(share + len(ids) - expected, 0))
        self._claim(owner, rows)

    def unclaim(self, owner: object) -> None:
        self._storage.unclaim(owner)

    def gather(self, ids: Array, out: Array | None = None) -> Array:
        """Returns the rows, end to end. An id without one gives its first value, and gets no
        row."""
        ids = flat_integers(ids)
        target = flat_target(out, len(ids), self.spec.dim)
        rows, _ = self._ageing.find(ids)
        if self._storage.take(rows, target):
            absent = np.flatnonzero(rows < 0)
            self._storage.write_first_values(ids[absent], absent, target)
        return target

    def update(
        self,
        ids: Array,
        grad: Array,
        counts: Array | None = None,
        divisor: float = 1.0,
        optimizer: Optimizer | None = None,
    ) -> bool:
        """Takes a step with `grad / divisor`, for distinct ids that occurred `counts` times. Every
        shard must take every step, ids or no ids. `optimizer` is this step's, if it was tuned.

        Returns False if some elements would not have been finite, and were left alone.
        """
        optimizer = optimizer or self.optimizer
        if optimizer is None:
            raise InvalidArgument(
                f"table {self.spec.name!r} has no optimizer, so it takes no gradient; "
                "create it with one"
            )
        ids = flat_integers(ids)
        grad = flat_rows(grad, len(ids), self.spec.dim)
        counts = None if counts is None else flat_integers(counts, len(ids))
        rows, absent = self._ageing.find(ids)
        self.reserve(absent, optimizer)
        if absent:
            rows, grad = self._admit(ids, rows, grad, counts)
        fine = self._storage.update(optimizer, self._step_for(optimizer), divisor, rows, grad)
        self._count_step(optimizer)
        self._ageing.touch(rows, self.step)
        self._ageing.evict(len(rows))
        return fine

    def is_long_update(self, ids: int, optimizer: Optimizer) -> bool:
        """Says whether a step with so many ids calls for `updating()`."""
        size, storage = slices.rows_per_slice(4 * self.spec.dim), self._storage
        if ids > size:
            return True
        lacks_momentum = getattr(optimizer, "momentum", 0) and _MOMENTUM not in storage.state
        return bool(lacks_momentum) and storage.index.height > size

    def updating(
        self, ids: Array, grad: Array, counts: Array, divisor: float, optimizer: Optimizer
    ) -> Work[bool]:
        """Does what `update()` does, to the same bits, in slices. Between those, rows may be read,
        assigned and deleted, but not updated. The arrays must stay as they are."""
        work = self._updating(ids, grad.reshape(-1, self.spec.dim), counts, divisor, optimizer)
        return (yield from self._unless_replaced(work)) is not False

    def assign(self, ids: Array, values: Array, owner: object = None) -> None:
        """Sets rows, whatever `min_count` says, in any room that `owner` has claimed. Their state
        stays, and the last repeat wins."""
        ids = flat_integers(ids)
        values = self._finite_rows(values, len(ids), self.spec.dim)
        rows = self._rows_for(ids, owner)
        self._storage.values.rows[rows] = values
        self._candidates.forget(ids)
        if not self.busy:  # Else these might push out rows that the update has yet to reach.
            self._ageing.evict(len(rows))

    def delete(self, ids: Array) -> int:
        """Removes rows, and returns how many there were. An id that comes again starts anew."""
        storage, ids = self._storage, flat_integers(ids)
        count = self._ageing.remove(self._ageing.find(ids)[0])
        self._candidates.forget(ids)
        if self in storage.claims:  # The update under way may have counted on these rows.
            storage.claims[self] += count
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
        self._ageing, self._momentum_steps = other._ageing, other._momentum_steps
        self._candidates, self._storage = other._candidates, other._storage

    def release(self) -> None:
        """Gives all memory back. The table must not be used again."""
        self._storage.release()
        self._ageing = Ageing(self._storage.index, None, None)
        self.busy, self._releases = False, self._releases + 1

    def scan(self, cursor: int, limit: int, *, saving: bool = False) -> tuple[Chunk, int | None]:
        """Copies of up to `limit` "ids" and "values", perhaps none, and the next cursor or None.
        The first cursor is 0. A row that exists all the while comes exactly once.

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
        storage, index = self._storage, self._storage.index
        start, stop = min(cursor, index.height), min(cursor + limit, index.height)
        rows = start + np.flatnonzero(index.stamps.flat[start:stop] >= self._ageing.horizon)
        chunk = {"ids": index.keys.flat[rows], "values": storage.values.rows[rows]}
        if saving:
            chunk |= {slot: column.rows[rows] for slot, column in storage.state.items()}
            if index.ordered:
                chunk["stamps"] = index.stamps.flat[rows]
        if stop < index.height:
            return chunk, stop
        return chunk, _CANDIDATES_CURSOR if saving and self._candidates.places else None

    def progress(self) -> dict[str, Any]:
        """Returns what a checkpoint holds beside the spec and the chunks. It is the same on all
        shards."""
        return {
            "step": self.step,
            "momentum_steps": self._momentum_steps,
            "optimizer": self.optimizer and optimizers.to_fields(self.optimizer),
        }

    def restore(self, chunk: Chunk) -> None:
        """Gives a new table its part of a saved chunk, with the entries in their saved order.
        `finishing_restore()` follows the last."""
        storage, dim = self._storage, self.spec.dim
        if chunk.keys() == {"ids", "counts"}:
            ids = flat_integers(chunk["ids"])
            self._candidates.admit(ids, flat_integers(chunk["counts"], len(ids)))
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
        if len(stamps) and not 0 < stamps.min() <= stamps.max() < (_STEPS_MAX + 2) << STAMP_BITS:
            raise BadCheckpoint(f"a row of table {self.spec.name!r} has an impossible stamp")
        if _MOMENTUM in arrays:
            storage.add_state(_MOMENTUM)
        rows = self._rows_for(ids)
        for key, array in arrays.items():
            storage.state.get(key, storage.values).rows[rows] = array
        if len(stamps) and storage.index.ordered:
            storage.index.stamps.flat[rows] = stamps

    def finishing_restore(self, progress: dict[str, Any]) -> Work[None]:
        """Takes a saved `progress()`. Where rows can be evicted, it also sorts them by age."""
        steps = field(progress, "step", int), field(progress, "momentum_steps", int)
        if not 0 <= steps[1] <= steps[0] <= _STEPS_MAX:
            raise BadCheckpoint(f"table {self.spec.name!r} has an impossible step {steps[0]}")
        if self.optimizer is not None:
            optimizer = Piece({}, 0, progress).optimizer(self.optimizer)
            self.reserve(0, optimizer)
            self.optimizer = optimizer
        self.step, self._momentum_steps = steps
        self.busy = True
        try:
            yield from self._unless_replaced(self._ageing.sorting())
        finally:
            self.busy = False

    def _unless_replaced(self, work: Work[T]) -> Work[T | None]:
        """Abandons the work if the table is swapped or released, as if it had come before that."""
        releases = self._releases
        return slices.as_long_as(lambda: self._releases == releases, work)

    def _updating(
        self, ids: Array, grad: Array, counts: Array, divisor: float, optimizer: Optimizer
    ) -> Work[bool]:
        storage, fine = self._storage, True
        parts = slices.cut(len(ids), slices.rows_per_slice(4 * self.spec.dim))
        self.busy = True
        try:
            for slot in filter(None, rules.slots(optimizer)):
                if slot not in storage.state:
                    yield from storage.filling(slot)
            roomy = storage.fits_easily(len(ids))  # Then looking each id up twice can be spared.
            self._claim(self, 0)
            for part in parts:
                self._claim(self, part.stop - part.start if roomy else self.absent(ids[part]))
                yield
            for part in parts:
                (rows, absent), values = self._ageing.find(ids[part]), grad[part].reshape(-1)
                if absent:
                    storage.draw(self, absent)
                    storage.reserve(absent)
                    rows, values = self._admit(ids[part], rows, values, counts[part])
                fine &= storage.update(optimizer, self._step_for(optimizer), divisor, rows, values)
                self._ageing.touch(rows, self.step + 1)
                yield
            self._count_step(optimizer)  # Only now, or rows would expire before their update.
            yield from self._ageing.evicting(len(ids))
        finally:
            self.busy = False
            storage.unclaim(self)
        return fine

    def _step_for(self, optimizer: Optimizer) -> int:
        """Returns the number of the coming step, as the optimizer counts."""
        return 1 + (self._momentum_steps if self._counts_momentum(optimizer) else self._ageing.step)

    def _count_step(self, optimizer: Optimizer) -> None:
        self._ageing.step += 1
        self._momentum_steps += self._counts_momentum(optimizer)

    def _counts_momentum(self, optimizer: Optimizer) -> bool:
        """As in torch, the first gradient after momentum is switched on is not dampened."""
        return isinstance(optimizer, SGD) and bool(optimizer.momentum or self._momentum_steps)

    def _admit(
        self, ids: Array, rows: Array, grad: Array, counts: Array | None
    ) -> tuple[Array, Array]:
        """Gives rows to the absent ids that have occurred often enough. Returns `rows` and `grad`
        without the others."""
        new = absent = self._ageing.without_rows(ids, rows)
        if self.spec.min_count > 1:
            seen = np.ones_like(new) if counts is None else counts[new]
            new = new[self._candidates.admit(ids[new], seen)]
        rows[new] = created = self._storage.create(ids[new])
        self._storage.initialize(ids[new], created)
        if len(new) == len(absent):
            return rows, grad
        kept = np.flatnonzero(rows >= 0)
        return rows[kept], grad.reshape(-1, self.spec.dim).take(kept, 0).reshape(-1)

    def _claim(self, owner: object, rows: int) -> None:
        self._make_room(rows)
        self._storage.claims[owner] += rows

    def _make_room(self, new_rows: int) -> None:
        """Evicts expired rows first: on a full server, no later call would get that far."""
        if new_rows:
            self._ageing.remove_expired(new_rows)
        self._storage.reserve(new_rows)

    def _rows_for(self, ids: Array, owner: object = None) -> Array:
        rows, absent = self._ageing.find(ids)
        if absent:
            self._storage.draw(owner, absent)
            self._make_room(absent)
            new = self._ageing.without_rows(ids, rows)
            rows[new] = self._storage.create(ids[new])
        self._ageing.touch(rows, self.step)
        return rows

    def _finite_rows(self, values: Array, count: int, width: int) -> Array:
        values = flat_rows(values, count, width)
        if not arithmetic.all_finite(values):
            raise NonFinite(f"rows for table {self.spec.name!r} hold NaN or infinity; none was set")
        return values.reshape(-1, width)
