"""A job's parameters and tables on one shard, and the one way to change them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Protocol, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from aiops.optim import Optimizer
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TableSpec
from aiops.server.store import contents
from aiops.server.store.changes import Change, LoadBlock
from aiops.server.store.feed import Feed
from aiops.server.store.memory import Memory
from aiops.server.store.parameter import Parameter
from aiops.server.store.plan import StepPlan
from aiops.server.store.relay import Relay
from aiops.server.store.tables import RowBatch, Table
from wire import Array

T = TypeVar("T")
Target: TypeAlias = Parameter | Table  # What a gradient is for.


class Reader(Protocol):
    """A client whose queued replies may point into the weights."""

    def detach(self, memory: Array) -> None:
        """Lets a half-sent message end as it began, although `memory` is about to change."""

    def freeze(self, memory: Array) -> None:
        """Does the same for queued messages, and for streams that read `memory`."""


class Store:
    """The weights and optimizer state of one job on shard `shard` of `shards`."""

    def __init__(
        self, shard: int, shards: int, memory: Memory, readers: Collection[Reader]
    ) -> None:
        self.shard, self.shards = shard, shards
        self.memory = memory
        self.parameters: dict[int, Parameter] = {}
        self.tables: dict[int, Table] = {}
        self.plan = StepPlan(self.parameters)
        self.dropped: dict[int, None] = {}  # Ids that clients may still know, oldest first.
        self.feeds: set[Feed] = set()  # One for each mirror.
        self.relay: Relay | None = None  # In a copy of a replicated shard.
        self._readers = readers  # A live view, as clients come and go.
        self._charged_bytes: dict[int, int] = {}  # By parameter. A table charges for itself.
        self._unread: WeakValueDictionary[tuple[RowBatch, int], Array] = WeakValueDictionary()

    def apply(self, change: Change[T]) -> T:
        """Makes a change, once no reply can be torn by it, and tells the mirrors' feeds."""
        self.finish_reading()
        for feed in self.feeds:
            feed.note(change)
        if (memory := change.overwrites()) is not None:
            for reader in self._readers:
                if change.preserves_replies:
                    reader.freeze(memory)
                reader.detach(memory)
        return change.write()

    def read_later(self, batch: RowBatch, target: Array) -> Array:
        """Gathers the rows only before the next change, and only if `target` is still in use then.
        A backup's replies are mostly confirmed and dropped before that."""
        self._unread[batch, id(target)] = target
        return target

    def finish_reading(self) -> None:
        if self._unread:
            for (batch, _), target in [*self._unread.items()]:
                batch.gather(target)
            self._unread.clear()

    def holds(self, target: Target) -> bool:
        return target is self.tables.get(target.id) or target is self.parameters.get(target.id)

    def load_block(self, parameter: Parameter, index: int, piece: Piece) -> None:
        """Applies a saved piece, if there is room for the state that it brings."""
        nbytes = contents.bytes_with(parameter, len(piece.rows.keys() - {"values"}))
        self.charge(parameter.id, nbytes, parameter.name)
        self.plan.outdate()
        self.apply(LoadBlock(parameter, index, piece))

    def prepare(self, parameter: Parameter, outer: Optimizer | None, frozen: bool = False) -> None:
        """Gives a parameter the state that a mode needs, which may have its `outer` optimizer."""
        self.plan.outdate()
        parameter.prepare(outer, frozen)

    def target(self, id: int) -> Target:
        return self.tables.get(id) or self.parameters[id]

    def by_rule(self, ids: list[int]) -> list[tuple[Optimizer, list[int]]]:
        """Groups parameters and tables by the optimizer that pushes are applied with."""
        groups: dict[int, tuple[Optimizer, list[int]]] = {}
        for each in ids:
            parameter = self.parameters.get(each)
            rule = (parameter and parameter.outer) or (parameter or self.tables[each]).optimizer
            if rule is not None:  # By identity, since hashing an optimizer costs a call.
                groups.setdefault(id(rule), (rule, []))[1].append(each)
        return [*groups.values()]

    def add_parameter(self, placement: Placement) -> Parameter:
        """Makes this shard's blocks of a parameter, which are zeros until they are assigned."""
        self.dropped.pop(placement.id, None)
        parameter = self.parameters[placement.id] = Parameter(placement, self.shard)
        return parameter

    def remove(self, id: int) -> None:
        """Removes a parameter or table, if this shard has it, and gives its memory back."""
        self.finish_reading()
        for feed in self.feeds:
            feed.lose(id)
        if self.parameters.pop(id, None) is not None:
            self.memory.refund(self._charged_bytes.pop(id))
        elif id in self.tables:
            self.tables.pop(id).release()

    def require_room(self, arrays: dict[Parameter, int], more_bytes: int) -> None:
        """Raises unless each parameter could have so many arrays beside its values, with
        `more_bytes` to spare."""
        for parameter, count in arrays.items():
            growth = contents.bytes_with(parameter, count) - self._charged_bytes[parameter.id]
            more_bytes += max(0, growth)
        self.memory.require(more_bytes, "the state to be loaded")

    def charge(self, param: int, nbytes: int, name: str, beside: int = 0) -> None:
        """Accounts for a parameter that takes `nbytes` from now on, if `beside` more fit too."""
        growth = max(0, nbytes - self._charged_bytes.get(param, 0))
        if growth + beside:
            self.memory.require(growth + beside, f"registering {name!r}")
        self._charged_bytes[param] = self._charged_bytes.get(param, 0) + growth
        self.memory.charge(growth)

    def open_table(self, id: int, spec: TableSpec) -> Table:
        """Returns the table of that id, which is made if it is new."""
        if (table := self.tables.get(id)) is None:
            table = self.tables[id] = Table(spec, self.memory, self.shard, self.shards, id)
            self.dropped.pop(id, None)
        # A load may have changed its seed, and a later run its limits and hyperparameters.
        table.spec.require_same(replace(spec, seed=table.spec.seed), later_run=True)
        return table

    def release(self) -> None:
        """Removes everything, and gives its memory back."""
        self.finish_reading()
        for feed in list(self.feeds):
            feed.close()
        self.parameters.clear()
        while self._charged_bytes:
            self.memory.refund(self._charged_bytes.popitem()[1])
        while self.tables:
            self.tables.popitem()[1].release()
