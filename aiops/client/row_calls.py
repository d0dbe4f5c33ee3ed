"""The client's calls on rows and tables."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any

from aiops.client import lazy_imports
from aiops.client.core import ClientCore
from aiops.client.recovery import recovering
from aiops.errors import InvalidArgument, InvalidType
from aiops.optim import Optimizer
from aiops.protocol.modes import Async, Sync
from aiops.protocol.tables import Init, Normal, TablePlacement, TableSpec
from wire import Array

if TYPE_CHECKING:
    from aiops.client.tables import Tables

_NORMAL = Normal(0.01)


class RowCalls(ClientCore):
    @recovering
    async def pull_rows(self, name: str, ids: Any, out: Any = None) -> Any:
        """The servers' current `value[ids]`, in the order of `ids`, repeats included."""
        self._check()
        return (await self._pull_rows([(name, ids, out)]))[0]

    @recovering
    async def pull_many(self, ids: Mapping[str, Any]) -> dict[str, Any]:
        """`pull_rows()` for each name. Tables share one round trip."""
        self._check()
        if not isinstance(ids, Mapping):
            raise InvalidType(
                f"pull_many() takes a dict of names and ids, got {type(ids).__name__}"
            )
        wanted = [(name, each, None) for name, each in ids.items()]
        return dict(zip(ids, await self._pull_rows(wanted), strict=True))

    @recovering
    async def create_table(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer | None = None,
        *,
        init: Init = _NORMAL,
        seed: int = 0,
        min_count: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
        max_candidates: int = TableSpec.max_candidates,
    ) -> None:
        """A table of float32 rows, keyed by any 64-bit id, that lives on the servers alone. Every
        trainer that trains it calls this, with the same arguments."""
        self._require_idle_trainer("create_table()")
        self._require_mode_for_tables()
        limits = min_count, ttl_steps, max_rows, max_candidates
        spec = TableSpec(name, dim, optimizer, init, seed, *limits)
        await self._table_access()
        await self._parameters.create_table(spec)

    @recovering
    async def prefetch_rows(self, name: str, ids: Any) -> None:
        """Announces the `pull_rows()` of a table that follows this step. In Sync, the servers
        send the rows as the round ends, so they are as fresh as any."""
        self._require_idle_trainer("prefetch_rows()")
        at_once = isinstance(self.mode, Async) and self.mode.staleness is None
        tables, table = await self._table(name)
        await tables.prefetch(table, ids, at_once)

    @recovering
    async def assign_rows(self, name: str, ids: Any, values: Any) -> None:
        """Sets rows of a table, and keeps their optimizer state. Of repeats, the last counts."""
        self._require_trainer("assign_rows()")
        tables, table = await self._table(name)
        await self._stepper.drain(table)
        await tables.assign(table, ids, values)

    @recovering
    async def delete_rows(self, name: str, ids: Any) -> int:
        """Returns how many there were. An id that comes again starts anew."""
        self._require_trainer("delete_rows()")
        tables, table = await self._table(name)
        await self._stepper.drain(table)
        return await tables.delete(table, ids)

    @recovering
    async def count_rows(self, name: str) -> int:
        tables, table = await self._table(name)
        return await tables.count(table)

    async def scan_rows(self, name: str) -> AsyncIterator[tuple[Array, Array]]:
        """A table's ids and rows, in chunks. A row that exists all the while comes once."""
        tables, table = await self._table(name)
        async for chunk in tables.scan(table):
            yield chunk

    async def _table_access(self) -> Tables:
        if self._tables is None:
            module = await lazy_imports.load(self._cluster.monitor, "aiops.client.tables")
            self._tables = self._tables or module.Tables(self._cluster, self._transfers)
        return self._tables

    async def _table(self, name: str) -> tuple[Tables, TablePlacement]:
        self._check()
        if not isinstance(table := await self._parameters.find(name), TablePlacement):
            raise InvalidArgument(f"{name!r} is a parameter, and this call is for tables")
        return await self._table_access(), table

    async def _pull_rows(self, wanted: list[tuple[str, Any, Any]]) -> list[Any]:
        found = [(await self._parameters.find(name), ids, out) for name, ids, out in wanted]
        of_tables = [(p, ids, out) for p, ids, out in found if isinstance(p, TablePlacement)]
        rows = iter(await (await self._table_access()).pull(of_tables) if of_tables else ())
        return [
            next(rows)
            if isinstance(placement, TablePlacement)
            else await self._parameters.pull_rows(placement.spec.name, ids, out)
            for placement, ids, out in found
        ]

    def _require_mode_for_tables(self) -> None:
        if not isinstance(self.mode, Sync | Async):
            raise InvalidArgument(
                f"tables train in Sync and Async, and {type(self.mode).__name__} needs a replica "
                "on each trainer; register() an array, or change the mode"
            )
