"""What a job keeps on one shard: parameters, drafts of them, tables, and the room they take."""

from __future__ import annotations

from typing import Any

from aiops.errors import Mismatch, StepsLost
from aiops.optim import optimizers
from aiops.protocol import modes
from aiops.protocol.modes import Mode, Sync
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TableSpec
from aiops.server.job.link import Link
from aiops.server.job.members import Member, Roster
from aiops.server.job.pending import PendingBlocks, Target
from aiops.server.job.tuning import Proposals
from aiops.server.job.updates.tables import JobTable
from aiops.server.store.memory import Memory
from aiops.server.store.parameter import Parameter, bytes_needed
from wire import Array, WireError
from wire.frames import field, items


class Store:
    """`Job` adds the rounds, and the coming and going of members."""

    def __init__(self, servers: list[str], shard: int, memory: Memory) -> None:
        self.servers = servers
        self.shard = shard
        self.memory = memory
        self.mode: Mode = Sync()
        self.roster = Roster()
        self.links: set[Link] = set()  # Those of readonly clients too.
        self.parameters: dict[int, Parameter] = {}
        self.tables: dict[int, JobTable] = {}
        self.proposals = Proposals()
        self.last_crash: dict[str, Any] | None = None
        self._drafters: dict[int, Member] = {}
        self._draft_numbers: dict[int, tuple[int, int]] = {}
        self._charged_bytes: dict[int, int] = {}

    def require_latest(self, draft: Placement, series: int, number: int) -> None:
        """A trainer that has lost its draft to another may be the second to arrive here."""
        latest_series, latest = self._draft_numbers.get(draft.id, (series, number))
        if series == latest_series and number < latest:
            raise superseded(draft.spec.name)
        self._draft_numbers[draft.id] = series, number

    def bind(self, member: Member, placement: Placement, draft: bool) -> None:
        """Subscribes the member to a parameter, and sets aside room for its gradient."""
        param, name = placement.id, placement.spec.name
        if self.shard not in placement.blocks_by_shard:
            raise WireError(f"no block of {name!r} is on this server")
        if draft:
            self.delete_draft(param)
        elif param not in self.parameters:
            if self.last_crash is not None:
                raise StepsLost(
                    f"a server crashed before its snapshot held {name!r}; connect with "
                    "allow_lost_steps=True, call delete_job(), and start again or load()"
                )
            raise WireError(f"this server does not hold {name!r}")
        if param in member.gradients:
            return
        placement = placement if draft else self.parameters[param].placement
        outer = modes.outer_optimizer(self.mode, placement.spec)
        stored, gradient = bytes_needed(placement, self.shard, outer or placement.spec.optimizer)
        self.charge(param, stored, name, gradient)
        if draft:
            self.parameters[param] = Parameter(placement, self.shard)
            self._drafters[param] = member
        parameter = self.parameters[param]
        parameter.prepare(outer)
        member.gradients[param] = PendingBlocks(parameter, self.memory) if gradient else None

    def is_drafter(self, member: Member, param: int) -> bool:
        return self._drafters.get(param) is member

    def delete_draft(self, param: int) -> None:
        self.proposals.drop(param)
        if self.parameters.pop(param, None) is None:
            return
        self.memory.used_bytes -= self._charged_bytes.pop(param)
        for member in self.roster:
            member.stale.pop(param, None)
            member.stale_rows.pop(param, None)
            if (held := member.gradients.pop(param, None)) is not None:
                held.release()

    def charge(self, param: int, nbytes: int, name: str, beside: int = 0) -> None:
        """Accounts for a parameter that takes `nbytes` from now on, if `beside` more fit too."""
        growth = max(0, nbytes - self._charged_bytes.get(param, 0))
        if growth + beside:
            self.memory.require(growth + beside, f"registering {name!r}")
        self._charged_bytes[param] = self._charged_bytes.get(param, 0) + growth
        self.memory.used_bytes += growth

    def open_table(self, id: int, spec: TableSpec) -> JobTable:
        if id not in self.tables:
            self.tables[id] = JobTable(id, spec, self.memory, self.shard, len(self.servers))
        self.tables[id].spec.require_same(spec)
        return self.tables[id]

    def target(self, id: int) -> Target:
        return self.tables.get(id) or self.parameters[id]

    def assign(self, parameter: Parameter, index: int, values: Array, draft: bool) -> None:
        if not draft:
            for member in self.roster:
                # Its last step's results may still be queued, and must match the others'.
                member.link.freeze(parameter.block_values[index])
                if parameter.id in member.gradients:
                    member.stale.setdefault(parameter.id, set()).add(index)
        self.detach(parameter.block_values[index])
        parameter.assign(index, values)

    def detach(self, memory: Array) -> None:
        for link in self.links:
            link.detach(memory)

    def _retune(self, tuning: list[dict[str, Any]]) -> None:
        for group in tuning:
            values, tuned = field(group, "values", dict), {}
            for param in items(group, "params", int):
                parameter = self.parameters.get(param) or self.tables.get(param)
                if parameter is not None and (optimizer := parameter.optimizer) is not None:
                    if optimizer not in tuned:
                        tuned[optimizer] = optimizers.tuned(optimizer, values)
                    parameter.optimizer = tuned[optimizer]
        self.proposals.clear()

    def _free(self) -> None:
        self.memory.used_bytes -= sum(self._charged_bytes.values())
        self.parameters.clear()
        while self.tables:
            self.tables.popitem()[1].release()


def superseded(name: str) -> Mismatch:
    return Mismatch(f"{name!r} is no longer a draft of this trainer; register it again")
