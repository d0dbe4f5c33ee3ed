"""What one mirror lacks of a shard's weights, and the copies that bring it up to date."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from aiops.protocol import rows_per_chunk
from aiops.protocol.rows import RowSet
from aiops.server.store.changes import AssignBlock, Change, LoadBlock, UpdateBlocks, UpdateRows
from aiops.server.store.memory import Memory
from aiops.server.store.parameter import Parameter
from aiops.server.store.tables import Table
from aiops.server.store.tables.tracking import REMOVED_MIN
from wire import Array

_BYTES_PER_NAME = 1024  # What following one takes, however small it is.
_ID_BYTES = 8
_CHUNKS_PER_PART = 4
_SPENT_BYTES_MIN = 4096  # What a part counts as, even if its rows have all gone.


class Part(NamedTuple):
    """The fields and tensors of one `changed` message."""

    fields: dict[str, Any]
    tensors: tuple[Array, ...]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors)


class _FollowedTable:
    def __init__(self, table: Table) -> None:
        self._table, self._tracker = table, table.storage.tracker
        self._lacking = self._tracker.follow()
        self.hot_bytes = 0

    @property
    def is_lost(self) -> bool:
        return self._lacking.is_lost

    @property
    def nbytes(self) -> int:
        lacking = self._lacking
        return self._tracker.nbytes + lacking.marks.nbytes + _ID_BYTES * lacking.removed_count

    def collect(self) -> int:
        """Catches up with the table, and returns about how many bytes the mirror lacks."""
        table, lacking = self._table, self._lacking
        self._tracker.collect()
        lacking.begin_sweep()
        expired = max(0, len(table.storage.index) - table.count())
        # Freeing an expired row takes about as long as copying one.
        row_bytes = _ID_BYTES + 4 * table.dim
        return (lacking.marked + expired) * row_bytes + _ID_BYTES * lacking.removed_count

    def parts(self, with_hot: bool) -> Iterator[Part]:
        """Each part tells how some ids stand when it is made, so later ones only correct it."""
        table, lacking = self._table, self._lacking
        limit = _CHUNKS_PER_PART * rows_per_chunk(4 * table.dim)
        while not lacking.is_lost:
            self._tracker.collect_removed()  # So that the log has room for the expired ones.
            more_expired = table.remove_expired(REMOVED_MIN)
            self._tracker.collect_removed()
            rows, removed = lacking.take_rows(limit), lacking.take_removed(limit)
            if lacking.is_lost or not (more_expired or len(rows) or len(removed)):
                return
            ids, values = table.read(rows)
            yield Part({"table": table.id}, (ids, values.ravel(), removed[~table.has(removed)]))

    def close(self) -> None:
        self._tracker.unfollow(self._lacking)


class _FollowedParameter:
    is_lost = False

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter
        # By index: whether the block is *hot*, which means that a dense step has written it.
        self.blocks = dict.fromkeys(range(len(parameter.blocks)), False)
        self._rows: RowSet | None = None
        self._taken = np.empty(0, np.int64)  # Rows that have left the set, and are yet to be sent.
        self.hot_bytes = 0

    @property
    def nbytes(self) -> int:
        in_set = 0 if self._rows is None else self._parameter.height + _ID_BYTES * len(self._rows)
        return in_set + self._taken.nbytes

    def note_rows(self, rows: Array) -> None:
        if self._rows is None:
            self._rows = RowSet(self._parameter.height)
        self._rows.add(rows)

    def collect(self) -> int:
        parameter, sizes = self._parameter, [0, 0]
        for index, is_hot in self.blocks.items():
            sizes[is_hot] += parameter.blocks[index].values.nbytes
        if self._rows:
            self._rows.add(self._taken)
            rows = np.sort(self._rows.take())
            self._taken = rows[~np.isin(parameter.indices_of_rows(rows), [*self.blocks])]
        self.hot_bytes = sizes[True]
        return sizes[False] + len(self._taken) * (_ID_BYTES + self._row_bytes)

    def parts(self, with_hot: bool) -> Iterator[Part]:
        parameter = self._parameter
        while len(self._taken):
            rows, self._taken = np.split(self._taken, [rows_per_chunk(self._row_bytes)])
            for message in parameter.row_messages(0, rows):
                yield Part(message.fields, tuple(message.tensors))
        for index in [index for index, is_hot in self.blocks.items() if with_hot or not is_hot]:
            del self.blocks[index]
            block = parameter.blocks[index]
            yield Part({"param": parameter.id, "block": block.number}, (block.values.copy(),))

    def close(self) -> None:
        return

    @property
    def _row_bytes(self) -> int:
        return self._parameter.width * self._parameter.dtype.itemsize


class Feed:
    """Follows some parameters and tables for one mirror. However long that stays away, this holds
    no more than a few bytes for each row. All of its memory is lent: if a job needs that, the feed
    is closed, and the mirror copies anew."""

    def __init__(self, memory: Memory, feeds: set[Feed]) -> None:
        self._memory, self._feeds = memory, feeds
        self._followed: dict[int, _FollowedTable | _FollowedParameter] = {}
        self._lost: set[int] = set()
        self._sweep: Iterator[Part] | None = None
        self._copies: deque[Part] = deque()
        self._own_bytes = self._copied_bytes = 0
        feeds.add(self)

    @property
    def is_open(self) -> bool:
        return self in self._feeds

    @property
    def lost(self) -> list[int]:
        """The ids that must be followed anew, as their changes are no longer known."""
        return sorted(self._lost | {id for id, each in self._followed.items() if each.is_lost})

    def follow(self, id: int, target: Parameter | Table | None) -> None:
        """Begins with all of a target lacking. With None, it forgets that id."""
        self.lose(id)
        self._lost.discard(id)
        if isinstance(target, Table):
            self._followed[id] = _FollowedTable(target)
        elif target is not None:
            self._followed[id] = _FollowedParameter(target)

    def lose(self, id: int) -> None:
        self._sweep = None
        if (followed := self._followed.pop(id, None)) is not None:
            followed.close()
            self._lost.add(id)

    def note(self, change: Change[Any]) -> None:
        """Takes a change of a parameter. Tables track their own rows."""
        if isinstance(change, UpdateBlocks):
            for block in change.bucket.blocks:
                if isinstance(each := self._followed.get(block.param), _FollowedParameter):
                    each.blocks[block.index] = True
        elif isinstance(change, UpdateRows | AssignBlock | LoadBlock):
            if not isinstance(each := self._followed.get(change.parameter.id), _FollowedParameter):
                return
            if isinstance(change, UpdateRows):
                each.note_rows(change.rows)
            else:
                each.blocks.setdefault(change.index, False)

    def collect(self) -> tuple[int, int]:
        """Takes in all changes so far. Returns the bytes that the mirror lacks: apart from hot
        blocks, which the next step would write again, and of those."""
        followed, self._sweep = self._followed.values(), None
        behind = sum(each.collect() for each in followed if not each.is_lost)
        hot = sum(each.hot_bytes for each in followed)
        self._own_bytes = sum(_BYTES_PER_NAME + each.nbytes for each in followed) + _BYTES_PER_NAME
        if not self._borrow(0):
            self.close()
        return behind, hot

    def copy_some(self, nbytes: int, with_hot: bool) -> tuple[list[Part], bool]:
        """Returns about so much of what `collect()` has found, and whether there may be more. What
        changes again behind this sweep is left for the next."""
        parts, self._sweep = [], self._sweep or self._parts(with_hot)
        for part in self._sweep:
            parts.append(part)
            if (nbytes := nbytes - max(part.nbytes, _SPENT_BYTES_MIN)) <= 0:
                return parts, True
        return parts, False

    def copy_all(self) -> int | None:
        """Copies all that the mirror lacks, for `copies()`, and counts the parts. Returns None if
        there is no room for them."""
        if not self._borrow(sum(self.collect())):
            return None
        parts = [*self._parts(with_hot=True)]
        self._copies += parts
        self._copied_bytes += sum(part.nbytes for part in parts)
        self._borrow(0)
        return len(parts)

    def copies(self, count: int) -> Iterator[Part]:
        """Hands out so many parts, or fewer if the feed is closed meanwhile."""
        while count and self._copies:
            part, count = self._copies.popleft(), count - 1
            self._copied_bytes -= part.nbytes
            self._borrow(0)
            yield part

    def close(self) -> None:
        self._feeds.discard(self)
        for id in list(self._followed):
            self.lose(id)
        self._copies.clear()
        self._memory.lend(self.close, 0)

    def _parts(self, with_hot: bool) -> Iterator[Part]:
        for followed in self._followed.values():
            yield from followed.parts(with_hot)

    def _borrow(self, more_bytes: int) -> bool:
        nbytes = self._own_bytes + self._copied_bytes + more_bytes
        return self.is_open and self._memory.lend(self.close, nbytes)
