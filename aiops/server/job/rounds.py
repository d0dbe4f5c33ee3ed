"""One round of Sync or DiLoCo on one shard: takes commits and pushes, applies, and answers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from aiops.optim import Optimizer, optimizers
from aiops.protocol import Verdict
from aiops.protocol.modes import Mode, Sync
from aiops.server.job.clipping import Clipping
from aiops.server.job.commits import NOTHING, Commit, CommitState, Sent
from aiops.server.job.delivery import Delivery
from aiops.server.job.link import Reply
from aiops.server.job.members import Member, Roster
from aiops.server.job.pauses import Pauses
from aiops.server.job.pending import Pending, clear_all
from aiops.server.job.previews import Previews
from aiops.server.job.tuning import Proposals
from aiops.server.job.updates import (
    BucketUpdate,
    Contribution,
    DenseUpdate,
    RowUpdate,
    TableSums,
    TableUpdate,
    Unit,
    Update,
    UpdateState,
)
from aiops.server.store.plan import Bucket
from aiops.server.store.slices import SLICE_BYTES, Work
from aiops.server.store.store import Store
from wire import WireError

_PLAIN = Sync()
_CLOCK, _RANK, _PRIORITY = attrgetter("clock"), attrgetter("rank"), attrgetter("priority")
_ONE_DENSE, _ONE_SPARSE = (1, 0), (0, 1)
# The other shards may spend one timeout on a silent trainer before their part of a norm exists.
_NORM_TIMEOUTS = 3


class RoundState(NamedTuple):
    """A `Round` that has no work ready, as plain values."""

    number: int
    verdict: dict[str, Any] | None
    commits: list[CommitState]
    planned: bool
    updates: dict[int, UpdateState]
    blocks_left: int
    unclipped: list[tuple[int, int]]  # A parameter's or table's id, and an index or `ROWS`.
    squares: list[float]
    norm_asked: bool
    shrink: float | None


class Round:
    """Applies each unit as soon as its gradients are there and the verdict allows it, and sends
    the new values to the members."""

    def __init__(
        self,
        number: int,
        mode: Mode,
        store: Store,
        roster: Roster,
        proposals: Proposals,
        pauses: Pauses,
    ) -> None:
        self.number = number
        self.verdict: Verdict | None = None
        sync = mode if isinstance(mode, Sync) else _PLAIN
        self.eager = sync.eager
        self.commits: dict[Member, Commit] = {}
        self._clipping = None if sync.max_grad_norm is None else Clipping(sync.max_grad_norm)
        self._store, self._roster, self._proposals, self._pauses = store, roster, proposals, pauses
        self._decided_at = 0.0
        self._delivery = Delivery(store, roster, self.eager)
        self._previews = Previews(self._delivery)
        self._sparse: set[Pending] = set()  # Those that have had rows.
        self._pushed: dict[Member, Sent] = {}  # An eager push is its own commit.
        self._planned = False  # It has a verdict, and every commit.
        self._updates: dict[int, Update] = {}  # By parameter or table. Many may share one.
        self._blocks_left = 0  # A sparse update counts as one.
        self._ready: deque[Unit] = deque()
        self.long_work: Work[None] | None = None  # That of a unit which takes several turns.

    def admit_bucket(self, member: Member, bucket: Bucket) -> None:
        """Refuses a push that contradicts what the trainer has said."""
        counts = member.dense.counts
        if (commit := self.commits.get(member)) is not None:
            for block in bucket.blocks:
                if counts.get(block, 0) >= commit.sent.get(block.param, NOTHING)[0]:
                    raise self._unnamed(block.param)
        if member in self._pushed:
            pushed = self._pushed[member]
            for block in bucket.blocks:
                if block in counts or pushed.get(block.param) == _ONE_SPARSE:
                    raise self._repeated(block.param)

    def admit_rows(self, member: Member, pendings: Sequence[Pending]) -> None:
        """Does the same for a part of a sparse push to each of these."""
        commit, pushed = self.commits.get(member), self._pushed.get(member, ())
        for pending in pendings:
            param = pending.target.id
            if commit is not None and pending.row_pushes >= commit.sent.get(param, NOTHING)[1]:
                raise self._unnamed(param)
            if param in pushed:
                raise self._repeated(param)
        self._sparse.update(pendings)

    def pushed(self, member: Member, params: list[int], bucket: Bucket | None) -> None:
        """Notes that a bucket has come, or else a whole sparse push to each of `params`."""
        if bucket is not None:
            member.dense.count(bucket)
        if (commit := self.commits.get(member)) is not None:
            commit.outstanding -= len(params if bucket is None else bucket.blocks)
        if self.eager:
            counts = _ONE_SPARSE if bucket is None else _ONE_DENSE
            self._pushed.setdefault(member, {}).update(dict.fromkeys(params, counts))
        for update in dict.fromkeys(map(self._updates.get, params)):
            if update is not None:
                self._ready += update.newly_complete(bucket)
            elif self.eager:
                self._plan(params, self._trainers())

    def discard(self, member: Member, pending: Pending) -> None:
        if member in self.commits or self.eager:
            raise WireError("a committed gradient cannot be discarded")
        pending.clear()
        member.dense.discard(pending.target.id)

    def commit(self, member: Member, commit: Commit) -> None:
        if member in self.commits:
            raise WireError(f"a second commit of step {self.number}")
        commit.count_outstanding(member)
        if self.eager and not commit.sent.keys() >= self._begun_by(member):
            raise WireError("an eager push cannot be taken back")
        self.commits[member] = commit
        self.reconsider()

    def decide(self, verdict: Verdict, now: float) -> None:
        self._take_verdict(verdict, now)
        self.reconsider()

    def forget(self, member: Member) -> None:
        self.commits.pop(member, None)
        self._pushed.pop(member, None)
        for update in dict.fromkeys(self._updates.values()):
            self._ready += update.newly_complete()
        self.reconsider()

    def reconsider(self) -> None:
        """Plans the updates whose contributors are now known."""
        if self._planned or (self.verdict is None and not self.eager):
            return
        trainers = self._trainers()
        if self.verdict is None or not all(map(self.commits.__contains__, trainers)):
            if self._pushed:
                self._plan(set[int]().union(*self._pushed.values()), trainers)
            return
        self._planned = True
        if not self.verdict.skip:
            self._plan(set[int]().union(*[self.commits[each].sent for each in trainers]), trainers)
        if not self._previews.hold_for(self.verdict):
            self._delivery.void_announcements()
        for member, commit in self.commits.items():
            if commit.early:
                self._delivery.announce(member, partial(commit.reply.tell, "due"), self._updates)

    def preview(self, member: Member, sent: Sent) -> None:
        """Takes what a trainer of an eager round has committed at the arbiter."""
        # A round that has begun cannot be paused, so no load replaces what was announced.
        if self.eager and self.begun and not self._planned:
            self._previews.add(member, sent, self._trainers(), self._updates)

    def clip(self, squared_norm: float) -> None:
        """Takes the squared norm over all shards. The first trainer to bring it counts."""
        if (clipping := self._clipping) is not None and clipping.asked and clipping.shrink is None:
            self._ready.extend(ready := clipping.settle(squared_norm))
            self._blocks_left = sum(unit.count for unit in ready)

    def counts_on(self, member: Member, param: int) -> bool:
        """Says whether it is too late for a member to take back its gradient of a parameter."""
        return member in self.commits or (self.eager and param in self._begun_by(member))

    def involves(self, param: int) -> bool:
        for member in self._roster:
            pending = member.gradients.get(param)
            if pending is not None and (pending.row_pushes or member.dense.has(param)):
                return True
        return param in self._updates or any(param in c.sent for c in self.commits.values())

    @property
    def begun(self) -> bool:
        """Whether it may have changed weights, which are then of no one step until it ends."""
        return self.verdict is not None or bool(self._updates)

    @property
    def clock(self) -> int:
        return max(map(_CLOCK, self.commits.values())) if self.commits else 0

    @property
    def has_work(self) -> bool:
        return bool(self._ready) or self.long_work is not None

    @property
    def next_bytes(self) -> int:
        """About how much memory the next unit of ready work touches."""
        return self._ready[0].nbytes if self._ready else 0

    def work(self) -> int:
        """Does one unit of the ready work, or a slice of a long one, and returns about how many
        bytes it touched."""
        if self.long_work is not None:
            for _ in self.long_work:
                return SLICE_BYTES
            self.long_work = None
            return SLICE_BYTES
        unit = self._ready.popleft()
        if unit.is_long():
            self.long_work = self._working_on(unit)
            return 0
        self._blocks_left -= unit.count
        clipping, relay = self._clipping, self._store.relay
        if clipping is not None and clipping.shrink is not None:
            self._apply(unit, clipping.shrink)
        elif unit.add_up() if relay is None else unit.add_up_once(relay):
            if clipping is None:
                self._apply(unit, 1.0)
            else:
                clipping.add(unit, unit.squared_norms())
        return unit.nbytes

    def try_to_finish(self) -> bool:
        """Answers the commits if all is applied, and says whether it did."""
        if not self._planned or self._blocks_left or self.verdict is None:
            return False
        for commit in self.commits.values():
            if commit.outstanding:
                return False
        clipping = self._clipping
        if clipping and clipping.shrink is None and not self.verdict.skip and self.commits:
            self._ask_for_norm(clipping)
            if clipping.shrink is None or self._blocks_left:
                return False
        self._finish(self.verdict)
        return True

    def overdue(self, now: float) -> list[Member]:
        """Returns the trainers that have kept this decided round waiting for too long."""
        trainers = self._trainers() if self.verdict is not None else []
        if not trainers:
            return []
        timeout = min(member.timeout for member in trainers)
        if self._clipping is not None and self._clipping.asked:
            late = now > self._decided_at + _NORM_TIMEOUTS * timeout
            return trainers if late and self._clipping.shrink is None else []
        return [
            member
            for member in trainers
            if (member not in self.commits or self.commits[member].outstanding)
            and now > max(self._decided_at, member.last_push) + timeout
        ]

    @property
    def waiters(self) -> list[Member]:
        """The trainers that have done their part, and wait for another's gradients."""
        return [] if self.verdict is None else list(self.commits)

    def export(self) -> RoundState:
        updates = {id: update.export(id) for id, update in self._updates.items()}
        clipping = self._clipping or Clipping(0.0)
        return RoundState(
            self.number,
            self.verdict.to_fields() if self.verdict else None,
            [commit.export(member) for member, commit in self.commits.items()],
            self._planned,
            updates,
            self._blocks_left,
            [place for unit in clipping.waiting for place in unit.export_sums(updates)],
            clipping.squares,
            clipping.asked,
            clipping.shrink,
        )

    def restore(
        self,
        state: RoundState,
        members: Mapping[int, Member],
        reply_to: Callable[[Member, int], Reply],
        now: float,
    ) -> None:
        """Continues a round whose members have their gradients again. `reply_to` takes a request's
        number."""
        self._planned, self._blocks_left = state.planned, state.blocks_left
        if state.verdict is not None:
            self._take_verdict(Verdict.from_fields(state.verdict), now)
        for id, request, scale, sent, clock, outstanding in state.commits:
            reply = reply_to(members[id], request)
            self.commits[members[id]] = Commit(reply, scale, sent, clock, outstanding)
        for member in members.values():
            self._restore_pushes(member)
        for id, saved in state.updates.items():
            self._updates[id] = update = self._new_update(
                [id],
                {id: optimizers.from_fields(saved.optimizer)},
                [Contribution.restored(c, members[c.member], id) for c in saved.contributions],
                [members[each] for each in saved.trainers],
                saved.divisor,
                _is_dense(saved),
            )
            update.restore(saved)
        if (clipping := self._clipping) is not None:
            clipping.waiting = [
                self._updates[id].summed_unit(index, state.updates[id])
                for id, index in state.unclipped
            ]
            clipping.squares, clipping.asked = state.squares, state.norm_asked
            clipping.shrink = state.shrink

    def _take_verdict(self, verdict: Verdict, now: float) -> None:
        self.verdict, self._decided_at = verdict, now
        if verdict.max_norm is not None and not self.eager:
            standing = self._clipping.max_norm if self._clipping else verdict.max_norm
            self._clipping = Clipping(min(verdict.max_norm, standing))

    def _trainers(self) -> list[Member]:
        return [member for member in self._roster if member.first_step <= self.number]

    def _restore_pushes(self, member: Member) -> None:
        for param, pending in member.gradients.items():
            if pending is None:
                continue
            if pending.row_pushes or not self.eager:
                self._sparse.add(pending)
            if self.eager and (pending.row_pushes or member.dense.has(param)):
                counts = _ONE_SPARSE if pending.row_pushes else _ONE_DENSE
                self._pushed.setdefault(member, {})[param] = counts

    def _may_run_ahead(self) -> bool:
        """Says whether an eager update may come before the verdict."""
        return self._roster.complete and (self.begun or not self._pauses.block(self.number))

    def _begun_by(self, member: Member) -> set[int]:
        """Returns the parameters and tables of which an eager trainer has pushed anything."""
        rows = [each for each in self._sparse if member.gradients.get(each.target.id) is each]
        return {*self._pushed.get(member, ()), *[each.target.id for each in rows]}

    def _unnamed(self, param: int) -> WireError:
        name = self._store.target(param).name
        return WireError(f"a push to {name!r} that the commit did not name")

    def _repeated(self, param: int) -> WireError:
        return WireError(f"a second push to {self._store.target(param).name!r} in an eager round")

    def _plan(self, wanted: Iterable[int], trainers: list[Member]) -> None:
        """Plans those of the parameters and tables for which every trainer has said what it sends.
        With the same senders, all tables share an update, and so do parameters of one optimizer."""
        params = [param for param in sorted(wanted) if param not in self._updates]
        sents = []
        for member in trainers:
            if (commit := self.commits.get(member)) is not None:
                sents.append(commit.sent)
            else:
                sents.append(self._pushed.get(member, {}))
                params = [*filter(sents[-1].__contains__, params)]
        if not params or not (self.verdict or self._may_run_ahead()):
            return
        units, groups = list[Unit](), list[dict[int, Optimizer]]()
        tables: dict[int, Optimizer] = {}
        for optimizer, group in self._by_optimizer(params):
            groups.append(rules := dict.fromkeys(group, optimizer))
            for table in rules.keys() & self._store.tables if self._store.tables else ():
                tables[table] = rules.pop(table)
        for rules in filter(None, [*groups, dict(sorted(tables.items()))]):
            alike: dict[tuple[Any, ...], list[int]] = {}
            for entry in zip(rules, *[map(sent.get, rules) for sent in sents], strict=True):
                alike.setdefault(entry[1:], []).append(entry[0])
            for counts, same in alike.items():
                units += self._add_updates(same, rules, trainers, counts)
        if len(units) > 1:
            units.sort(key=_PRIORITY)
        self._ready += units

    def _by_optimizer(self, params: list[int]) -> list[tuple[Optimizer, list[int]]]:
        """An eager update that comes before the verdict uses the changes that are proposed."""
        if self.verdict is not None or not self._proposals:
            return self._store.by_rule(params)
        return [
            (optimizers.tuned(optimizer, values) if values else optimizer, same)
            for group, values in self._proposals.winners(params)
            for optimizer, same in self._store.by_rule(group)
        ]

    def _add_updates(
        self,
        params: list[int],
        rules: Mapping[int, Optimizer],
        trainers: list[Member],
        counts: tuple[tuple[int, int] | None, ...],
    ) -> list[Unit]:
        """Takes each trainer's number of pushes, and returns the units that are ready."""
        senders, any_dense, any_rows = [], 0, 0
        for member, count in zip(trainers, counts, strict=True):
            if count is not None and count != NOTHING:
                commit = self.commits.get(member)
                senders.append((member, *count, 1.0 if commit is None else commit.scale))
                any_dense, any_rows = any_dense | count[0], any_rows | count[1]
        divisor, units = len(self.verdict.members if self.verdict else trainers), []
        singly = any_rows and params[0] not in self._store.tables
        for group in ([[param] for param in params] if singly else [params]) if senders else ():
            contributions = []
            for member, dense, sparse, scale in senders:
                pending = member.gradients[group[0]]
                assert pending is not None
                contributions.append(Contribution(member, pending, dense, sparse, scale))
            update = self._new_update(group, rules, contributions, trainers, divisor, any_dense > 0)
            self._updates.update(dict.fromkeys(group, update))
            self._blocks_left += update.awaited
            units += update.newly_complete()
        return units

    def _new_update(
        self,
        params: list[int],
        rules: Mapping[int, Optimizer],
        contributions: list[Contribution],
        trainers: list[Member],
        divisor: float,
        has_dense_gradient: bool,
    ) -> Update:
        shared = self._store, params, contributions, trainers, divisor
        if params[0] in self._store.tables:
            return TableUpdate(*shared, rules)
        return (DenseUpdate if has_dense_gradient else RowUpdate)(*shared, rules[params[0]])

    def _working_on(self, unit: Unit) -> Work[None]:
        shrink = 1.0 if self._clipping is None else self._clipping.shrink
        summed = self._clipping is not None and shrink is not None
        relay = self._store.relay
        if summed or (unit.add_up_once(relay) if relay else (yield from unit.adding_up())):
            if shrink is None:
                assert self._clipping is not None
                self._clipping.add(unit, (yield from unit.squaring()))
            elif isinstance(unit, RowUpdate | TableSums):
                yield from unit.applying(shrink)
                if isinstance(unit, RowUpdate):
                    self._delivery.send_rows(unit)
            else:
                self._apply(unit, shrink)
        self._blocks_left -= unit.count

    def _apply(self, unit: Unit, shrink: float) -> None:
        if isinstance(unit, BucketUpdate):
            self._delivery.apply(unit, shrink)
            return
        unit.apply(shrink)
        if isinstance(unit, RowUpdate):  # Nobody has a replica of a table.
            self._delivery.send_rows(unit)

    def _ask_for_norm(self, clipping: Clipping) -> None:
        if clipping.asked:
            return
        clipping.asked, squared = True, clipping.own_part()
        if self._store.shards == 1:
            self.clip(squared)
            return
        for commit in self.commits.values():
            commit.reply.tell("norm", {"squared": squared})

    def _finish(self, verdict: Verdict) -> None:
        if self._clipping is not None:  # Nobody may have stayed to bring the norm.
            self._clipping.abandon(overflowed=False)
        clear_all(self._sparse)
        for member in self._roster:
            member.dense.clear()
        rejected: dict[Member, list[int]] = {}
        overflowed: list[int] = []
        refusals = {}
        for update in dict.fromkeys(self._updates.values()):
            overflowed += update.overflowed
            for contribution in update.contributions:
                if contribution.rejected:
                    rejected.setdefault(contribution.member, []).extend(contribution.rejected)
                if contribution.refusal is not None:
                    refusals[contribution.member] = contribution.refusal
        lowest = min(self.commits, key=_RANK, default=None)
        lowest_rank, deferred = (lowest.rank, self.commits[lowest].deferred) if lowest else (0, ())
        for member, commit in self.commits.items():
            self._delivery.finish(member)
            commit.reply.send(
                {
                    "applied": not verdict.skip,
                    "trainers": len(verdict.members),
                    "lowest_rank": lowest_rank,
                    "leader": self._roster.leader,
                    "rejected": rejected.get(member, ()),
                    "overflowed": overflowed,
                    "refusal": refusals.get(member),
                    **({"deferred": deferred} if deferred else {}),
                }
            )


def _is_dense(state: UpdateState) -> bool:
    """Its dense senders may have left, and then only its blocks show what it was."""
    indices = [*state.awaited, *(state.sums or ())]
    return any(each.dense_pushes for each in state.contributions) or max(indices, default=-1) >= 0
