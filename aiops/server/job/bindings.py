"""Which members have which parameters on this shard, and who is still uploading one."""

from __future__ import annotations

from aiops.errors import Mismatch
from aiops.optim import Optimizer
from aiops.protocol.placement import Placement
from aiops.server.job.members import Member, Roster
from aiops.server.job.pending import PendingRows
from aiops.server.job.tuning import Proposals
from aiops.server.store.parameter import bytes_needed
from aiops.server.store.store import Store


class Bindings:
    """A member that has *bound* a parameter gets its new values, and has room for a gradient
    unless it has bound it as *frozen*.
    A *draft* is a parameter whose first values its author has not published yet."""

    def __init__(self, store: Store, roster: Roster, proposals: Proposals) -> None:
        self.authors: dict[int, Member] = {}  # By parameter id: who drafted it last.
        self._store, self._roster, self._proposals = store, roster, proposals
        self._draft_numbers: dict[int, tuple[int, int]] = {}

    def require_latest(self, draft: Placement, series: int, number: int) -> None:
        """Refuses a draft that the arbiter has since given to a trainer that came here first."""
        latest_series, latest = self._draft_numbers.get(draft.id, (series, number))
        if series == latest_series and number < latest:
            raise superseded(draft.spec.name)
        self._draft_numbers[draft.id] = series, number

    def bind(
        self,
        member: Member,
        placement: Placement,
        outer: Optimizer | None,
        draft: bool,
        frozen: bool,
    ) -> None:
        """Binds a stored parameter, or makes a draft. `outer` is the mode's own optimizer."""
        store, param = self._store, placement.id
        rule = None if frozen else outer or placement.spec.optimizer
        stored, gradient = bytes_needed(placement, store.shard, rule)
        store.charge(param, stored, placement.spec.name, gradient)
        if draft:
            store.add_parameter(placement)
            self.authors[param] = member
        parameter = store.parameters[param]
        store.prepare(parameter, outer, frozen)
        member.gradients[param] = PendingRows(parameter) if gradient else None
        member.replicas = None
        if gradient:
            member.dense.bind(parameter)

    def is_author(self, member: Member, param: int) -> bool:
        return self.authors.get(param) is member

    def delete(self, param: int) -> None:
        """Removes a parameter or table, if this shard has it, with all that members have of it."""
        self._proposals.drop(param)
        self._store.remove(param)
        for member in self._roster:
            member.unbind(param)


def superseded(name: str) -> Mismatch:
    return Mismatch(f"{name!r} is no longer a draft of this trainer; register it again")
