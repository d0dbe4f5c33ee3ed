"""One job on one shard: its members, its current round and what waits for that."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from aiops.errors import Dropped, Error, InvalidArgument, StepsLost, Timeout
from aiops.optim import Optimizer, optimizers
from aiops.protocol import UNSOLICITED, Verdict, modes
from aiops.protocol.collectives import GROUP_PREFIX
from aiops.protocol.crash import Crash
from aiops.protocol.modes import Async, Mode, Sync
from aiops.protocol.placement import Placement
from aiops.protocol.routes import RESTART_SHIFT, StoredName
from aiops.protocol.tables import TableSpec
from aiops.server.job.arbiter import Arbiter
from aiops.server.job.backlog import Backlog
from aiops.server.job.bindings import Bindings
from aiops.server.job.boundaries import Boundaries
from aiops.server.job.collectives import Reductions
from aiops.server.job.commits import Commit
from aiops.server.job.groups import Group
from aiops.server.job.immediate import ImmediateUpdates
from aiops.server.job.link import Link, Reply, name_ranks
from aiops.server.job.members import Member, Roster
from aiops.server.job.pauses import Pauses
from aiops.server.job.prefetches import Prefetches
from aiops.server.job.residence import Residence
from aiops.server.job.rounds import Round
from aiops.server.job.tuning import Proposals
from aiops.server.store.changes import (
    AssignBlock,
    Redeclare,
    RedeclareTable,
    Retune,
    SwapTable,
    TidyTable,
)
from aiops.server.store.memory import Memory
from aiops.server.store.parameter import Parameter
from aiops.server.store.slices import Work, as_long_as
from aiops.server.store.store import Store
from aiops.server.store.tables import Table
from wire import Array, Message, WireError
from wire.frames import field, items

log = logging.getLogger("aiops.server")

TURN_BYTES = 2 << 20  # Work between two looks at the sockets.


class Job:
    """Owns a job's parts, and tells each what has happened in the others."""

    def __init__(self, name: str, uid: str, servers: list[str], shard: int, memory: Memory) -> None:
        self.name = name = StoredName(name)
        self.uid = uid  # Tells it from a deleted job of the same name.
        self.servers = servers
        self.links: set[Link] = set()  # Those of readonly clients too.
        self.store = Store(shard, len(servers), memory, self.links)
        self._begin()

    def clear(self) -> None:
        """Forgets all but what is in its store, and tells nobody."""
        for member in self.roster:
            self._release(member)
        self.links.clear()
        self._begin()

    def _begin(self) -> None:
        name, shard, memory = self.name, self.store.shard, self.store.memory
        self.mode: Mode = Sync()
        self.has_rounds = True
        self.clock = 0  # The steps that its foremost trainer has had applied here.
        self.roster = Roster()
        self.proposals = Proposals()
        self.bindings = Bindings(self.store, self.roster, self.proposals)
        self.pauses = Pauses(self.roster)
        self.arbiter = Arbiter(name, self.store, self.roster) if shard == 0 else None
        self.reductions = Reductions(self.roster, self.store)
        self.group = Group(self.roster) if name.startswith(GROUP_PREFIX) else None
        self.backlog = Backlog()
        self.immediate = ImmediateUpdates(self.store, self.roster, self.mode, self.backlog)
        self.open_round(0)
        self.joining: dict[Member, tuple[Reply, dict[str, Any]]] = {}  # Each with its answer.
        self.loading = False
        self.finished = False  # On the arbiter: its last trainer left of its own accord.
        self.replacements = 0  # It rises with loads and drops, which need a snapshot soon.
        self.changes = 0  # It rises with everything that a snapshot should hold.
        self.crash: Crash | None = None  # Until a trainer accepts the loss.
        self.last_crash: Crash | None = None
        self.boundaries = Boundaries()
        self.residence = Residence()
        self._prefetches = Prefetches(memory)
        self._was_paused = False
        self.last_swaps: dict[int, tuple[int, ...]] = {}  # By table; see `swap_tables()`.

    @property
    def midway(self) -> bool:
        """Whether work that takes several turns has begun, and may have made half a change."""
        return self.backlog.midway or self.round.long_work is not None

    @property
    def may_read_later(self) -> bool:
        """Whether it is a backup, and has no long work that would change rows between turns."""
        is_backup = self.store.relay is not None and not self.store.relay.is_primary
        return is_backup and not self.backlog.tasks and self.round.long_work is None

    @property
    def is_between_steps(self) -> bool:
        """Whether the weights are all of one step, or as near to one as they will get."""
        in_round = self.round.begun and (bool(self.roster) or self.round.has_work)
        return not (in_round or self.midway)

    @property
    def is_being_replaced(self) -> bool:
        """Whether some shards may have the weights of a load that others lack."""
        return self.loading or any(member.staged for member in self.roster)

    def open_round(self, number: int) -> None:
        self.round = Round(number, self.mode, self.store, self.roster, self.proposals, self.pauses)

    def begin_generation(
        self, generation: int, world_size: int, fewest: int, mode: Mode, crashed: bool = False
    ) -> None:
        """Starts over for a new group of trainers, which may use another mode. Whatever the last
        generation has left is finished or dismissed first. `crashed` says that another shard's
        crash has ended it."""
        crash = StepsLost(
            f"another server of job {self.name!r} crashed, and a trainer has gone on from its "
            "snapshot; connect again"
        )
        crashed |= generation >> RESTART_SHIFT > self.roster.generation >> RESTART_SHIFT
        for member in self.roster:
            member.watches = False  # They all go, and none must take the others for absent.
        for member in self.roster:
            if crashed:
                self._dismiss(member, crash)
            else:
                self._leave_behind(member)
        while self.work():
            pass
        self.mode, self.has_rounds = mode, modes.has_rounds(mode)
        self.immediate = ImmediateUpdates(self.store, self.roster, mode, self.backlog)
        self.open_round(self.round.number)
        self.roster.begin_generation(generation, world_size)
        self.roster.min_trainers = fewest
        if (arbiter := self.arbiter) is not None:
            arbiter.generation_began_at = arbiter.step
            arbiter.anyone_drafts = isinstance(mode, Async)
            arbiter.meetings.standby.has_rounds = self.has_rounds
            arbiter.clocks.begin_generation()

    def add(self, member: Member, reply: Reply, answer: dict[str, Any], now: float) -> None:
        """Adds a member. It gets `answer` once the rounds before its first are over, so that what
        it pulls then is whole."""
        if (old := self.roster.of_rank(member.rank)) is None:
            self.roster.add(member)
        else:
            self._replace(old, member)
        member.newcomer &= self.has_rounds
        self.pauses.note_joiner(self.round.number)
        log.info("job %r: rank %d joined at step %d", self.name, member.rank, member.clock)
        if self.crash is not None:
            self.crash, self.changes = None, self.changes + 1
        self._announce(member, None)
        self.joining[member] = reply, answer
        self._answer_joiners()
        self.reconsider(now)

    def remove(self, member: Member, now: float, why: str, level: int = logging.WARNING) -> None:
        if member.present:
            self.roster.remove(member)
            self._forget(member, why, level)
            self.reconsider(now)

    def make_way(self, member: Member, now: float) -> None:
        """Drops a member whose rank another trainer is about to take."""
        self._dismiss(member, Dropped(f"another trainer asked for rank {member.rank}"))
        self.reconsider(now)

    def finish(self, member: Member) -> None:
        """Notes that a member is about to leave because its work is done."""
        self.roster.finished.add(member.rank)
        if self.arbiter is not None and len(self.roster) == 1 and self.roster.formed:
            self.finished = bool(self.arbiter.directory.names())
            self.changes += 1

    def bind(self, member: Member, placement: Placement, draft: bool, frozen: bool = False) -> None:
        """Subscribes the member to a parameter, and sets aside room for its gradient unless it is
        `frozen`. Binding it again without that makes the room."""
        param, name = placement.id, placement.spec.name
        if self.store.shard not in placement.blocks_by_shard:
            raise WireError(f"no block of {name!r} is on this server")
        if draft:
            self.delete_draft(param)
        elif param in self.store.parameters:
            self.redeclare(self.store.parameters[param], placement.optimizer)
            placement = self.store.parameters[param].placement
        elif self.last_crash is not None:
            raise StepsLost(
                f"a server crashed before its snapshot held {name!r}; connect with "
                "allow_lost_steps=True, call delete_job(), and start again or load()"
            )
        else:
            raise WireError(f"this server does not hold {name!r}")
        if param not in member.gradients or not (frozen or member.gradients[param]):
            outer = modes.outer_optimizer(self.mode, placement.spec)
            self.bindings.bind(member, placement, outer, draft, frozen)

    def redeclare(self, parameter: Parameter, optimizer: Optimizer | None) -> None:
        """Follows the arbiter, if a later run has declared other hyperparameters there."""
        declared = parameter.spec.optimizer
        if optimizer != declared and optimizer and optimizers.can_tune(declared, optimizer):
            self.store.apply(Redeclare(parameter, optimizer))
            self.changes += 1
            self.replacements += 1

    def redeclare_table(self, table: Table, spec: TableSpec) -> None:
        """Does the same for a table's limits and hyperparameters."""
        if self.arbiter is None and table.spec.with_settings_of(spec) != table.spec:
            self.store.apply(RedeclareTable(table, spec))
            self.changes += 1
            self.replacements += 1

    def tidy(self, table: Table, then: Callable[[], None] = lambda: None) -> None:
        """Brings a table within its limits and frees its spare room, in as many turns as needed."""

        def tidying() -> Work[None]:
            # Evicting during an update could take rows that it has yet to reach.
            yield from as_long_as(lambda: not table.busy, self.store.apply(TidyTable(table)))
            then()

        self.backlog.start(tidying())

    def tidy_shrunken_tables(self) -> None:
        """It waits for a pause to end, as it would move rows behind the cursor of a save."""
        for table in () if self.pauses else self.store.tables.values():
            if not self.backlog.tasks and table.has_shrunk:
                self.tidy(table)

    def delete_draft(self, param: int) -> None:
        if self.round.involves(param):
            raise WireError(f"parameter {param} is being trained, so it is no draft")
        self.bindings.delete(param)

    def require_droppable(self, member: Member | None, id: int, name: str) -> None:
        """Raises if another trainer uses a parameter or table, or if the open round does."""
        if users := [
            each.rank for each in self.roster if id in each.gradients and each is not member
        ]:
            raise InvalidArgument(
                f"{name!r} cannot be dropped or replaced while {name_ranks(users)} has it; "
                "unregister() it there first"
            )
        if self.round.involves(id):
            raise InvalidArgument(f"{name!r} has a gradient in this step; call step() first")

    def drop(self, id: int) -> None:
        if self.arbiter is not None:
            self.arbiter.directory.drop(id)
        self.bindings.delete(id)
        self.store.dropped[id] = None
        self.replacements += 1

    def swap_tables(self, member: Member, order: list[int] | None = None) -> None:
        """Puts the tables that the member has loaded in the place of the live ones. An `order` is
        the place of this load among those that all trainers make in this round. One that another
        trainer has passed is left out, and of equal ones the leader's counts."""
        place = (self.roster.generation, self.round.number, *(order or ()))
        place += tuple(-each for each in member.precedence)
        while member.staged:
            id, staged = member.staged.popitem()
            is_passed = order is not None and place < self.last_swaps.get(id, ())
            if id in self.store.tables and not is_passed:
                if order is not None:
                    self.last_swaps[id] = place
                self.pauses.break_others(member.link)
                self.store.apply(SwapTable(self.store.tables[id], staged))
            else:
                staged.release()
            if self.arbiter is not None:
                self.arbiter.directory.unloaded.discard(id)
        self.replacements += 1

    def assign(self, parameter: Parameter, index: int, values: Array, draft: bool) -> None:
        """Overwrites a block. Members get it with their next refresh."""
        self.store.apply(AssignBlock(parameter, index, values))
        if not draft:
            self.mark_stale(parameter, index)

    def mark_stale(self, parameter: Parameter, index: int) -> None:
        for member in self.roster:
            member.mark_stale([parameter.blocks[index]])

    def lift(self, link: Link, now: float) -> bool:
        """Ends the link's pause, and says whether it had one that was never broken."""
        if (pause := self.pauses.lift(link)) is not None:
            self.reconsider(now)
        return pause is not None and not pause.broken

    def reach_boundary(self) -> None:
        """Runs what waits for a step's end, if the job is at one."""
        if self.boundaries.waiting and self.is_between_steps:
            self.boundaries.reach(self.round.number if self.roster and self.has_rounds else None)

    def recover(self, reached: int, changed: bool, restarts: int) -> None:
        """Goes on from a snapshot after a crash, before which the job had `reached` that step."""
        for parameter in [each for each in self.store.parameters.values() if each.unfilled]:
            self.delete_draft(parameter.id)
        earlier = self.crash or Crash(self.clock, 0, False)
        self.clock = reached = max(reached, self.clock, earlier.reached)
        self.crash = self.last_crash = Crash(earlier.restored, reached, changed or earlier.changed)
        if self.arbiter is not None:
            self.arbiter.start_anew(reached, restarts)
            self.open_round(self.arbiter.step)

    def skip_to(self, round: int, clock: int) -> None:
        """Leaves out rounds that never took place here, as this shard or the arbiter crashed."""
        self.open_round(round)
        self.clock = max(self.clock, clock)

    def begin_load(self) -> None:
        self.loading = True

    def end_load(self, clock: int) -> None:
        """Sets the job's step. Each trainer now pulls all that it has, but a late joiner may have
        had no part in the load, so all is stale for it."""
        self.loading, self.finished, self.clock = False, False, clock
        for member in self.roster:
            member.clock = clock
            member.stale.clear()
            member.stale_rows.clear()
            for id in member.gradients.keys() & self.store.parameters if member.seniority else ():
                member.stale[id] = set(range(len(self.store.parameters[id].blocks)))
        if self.arbiter is not None:
            self.arbiter.clocks.latest = clock
            self.arbiter.clocks.begin_generation()

    def after_round(
        self, round: int, member: Member, work: Callable[[], None], nbytes: int
    ) -> None:
        """Calls `work` once that round has ended here. It takes `nbytes` until then."""
        if round == self.round.number and self.has_rounds:
            self._prefetches.add(member, work, nbytes)
        else:
            work()

    def propose(self, member: Member, params: list[int], values: dict[str, Any]) -> None:
        """Takes a trainer's new hyperparameters. They apply with this round, or at once."""
        if self.round.verdict is not None:  # Another trainer has brought the outcome already.
            return
        if member.seniority and self._defers_to_seniors(member):
            return
        member.tunes = True
        for optimizer, group in self._by_first_optimizer(params):
            settings = optimizers.settings(optimizers.tuned(optimizer, values))
            self.proposals.add(member, group, {key: settings[key] for key in values})
        if not self.has_rounds:
            self._retune(self.proposals.grouped())

    def commit(self, member: Member, commit: Commit, skip: bool, now: float) -> None:
        self.round.commit(member, commit)
        member.clock = commit.clock
        if self.arbiter is not None:
            self.arbiter.vote(member, commit, skip)
            self._decide(self.arbiter, now)

    def accept(self, verdict: Verdict, now: float) -> None:
        """Takes the arbiter's verdict. Every trainer brings it, and the first to arrive counts."""
        if verdict.step != self.round.number or self.round.verdict is not None:
            return
        self._retune(verdict.tuning)
        self.roster.formed = True
        named = set(verdict.members)
        for member in self.roster:
            if member.first_step <= verdict.step and member.id not in named:
                self._leave_behind(member)
        self.round.decide(verdict, now)

    def work(self) -> bool:
        """Applies some of what is ready, and says whether there is more."""
        done_bytes, was_midway = 0, self.round.long_work is not None
        while self.round.has_work and done_bytes < TURN_BYTES:
            done_bytes += self.round.work()
        if self.round.try_to_finish():
            self.clock = max(self.clock + isinstance(self.mode, Sync), self.round.clock)
            self.open_round(self.round.number + 1)
            self.changes += 1
            if self.boundaries.waiting:
                self.reach_boundary()
            if self.joining:
                self._answer_joiners()
            if self.pauses.by_link:
                self._answer_pauses()
            if self._prefetches.by_member:
                self._prefetches.answer_all()
        elif was_midway:
            self._answer_pauses()
        if self.backlog.tasks and (task := self.backlog.work()) is not None:
            self.changes += task.member is not None
            self._answer_pauses()
        if self.boundaries.waiting:
            self.reach_boundary()
        return self.round.has_work or bool(self.backlog.tasks)

    def expire(self, now: float) -> None:
        """Ends the waits that are past their deadline, and drops whoever is to blame."""
        self.boundaries.expire(now)
        if self.group is not None:
            self.group.expire(now)
        if self.pauses.expire(now, self.clock):
            self.reconsider(now)
        released, self._was_paused = self._was_paused and not self.pauses, bool(self.pauses)
        if self.pauses and self.arbiter is not None:
            self.arbiter.postpone(now)
        leavers = self.arbiter.expire(now) if self.arbiter is not None else []
        leavers += [(late, None) for late in self.round.overdue(now)]
        leavers += [(late, None) for late in self.reductions.overdue(now)]
        for member, (reply, _) in self.joining.items():
            if now > reply.deadline:
                waited = f"waited {member.timeout:g} s for step {self.clock + 1} to end"
                leavers.append((member, Timeout(f"joining job {self.name!r} {waited}")))
        for member, error in leavers:
            if member.present:
                self._dismiss(member, error or self._too_slow(member))
        if leavers:
            self.reconsider(now)
        # Trainers that wait for a good reason must not take this server for dead.
        anew = released or bool(leavers)  # Their time has begun again.
        for member in self.roster if self.pauses or anew else self.round.waiters:
            if anew or now > member.reassured_at + member.timeout / 4:
                member.reassured_at = now
                member.link.send(Message("waiting", UNSOLICITED, {}), urgent=True)

    def delete(self, error: Error, but: Link | None = None) -> None:
        for member in self.roster:
            self.roster.remove(member)
            self._release(member)
        for link in self.links - {but}:
            link.dismiss(error)
        self.backlog.cancel()
        self.boundaries.waiting.clear()
        if self.round.long_work is not None:
            self.round.long_work.close()
        self.store.release()
        self.open_round(self.round.number)  # The old one refers to the weights.

    def reconsider(self, now: float) -> None:
        """Answers or decides whatever a change of members or pauses has made possible."""
        if self.arbiter is not None:
            self.arbiter.meetings.reconsider()
            self.arbiter.clocks.reconsider()
            self._decide(self.arbiter, now)
        self.round.reconsider()
        self._answer_pauses()

    def _replace(self, old: Member, new: Member) -> None:
        # The new one is in before anything is reconsidered, so no round slips past the rank.
        self.roster.remove(old)
        self.roster.add(new)
        error = Dropped(f"another trainer joined job {self.name!r} as rank {old.rank}")
        old.link.dismiss(error)
        self._forget(old, "was replaced by a new session", logging.WARNING)

    def _dismiss(self, member: Member, error: Error) -> None:
        self.roster.remove(member)
        member.link.dismiss(error)
        self._forget(member, f"was dropped: {error}", logging.WARNING)

    def _leave_behind(self, member: Member) -> None:
        """Drops a member that the arbiter has seen go. Its `leave` may be on the way here."""
        self.roster.remove(member)
        member.link.dismiss(self._too_slow(member))
        self._forget(member, "is gone, as the first server has found", logging.INFO)

    def _too_slow(self, member: Member) -> Dropped:
        return Dropped(
            f"rank {member.rank} kept the other trainers of job {self.name!r} waiting beyond "
            f"their timeout at step {self.clock}; connect again, and raise their timeout"
        )

    def _forget(self, member: Member, why: str, level: int) -> None:
        log.log(level, "job %r: rank %d %s", self.name, member.rank, why)
        self._announce(member, why)
        self.joining.pop(member, None)
        self._release(member)
        self.proposals.forget(member)
        if self.arbiter is not None:
            self.arbiter.forget(member)
        self.reductions.forget(member)
        if self.group is not None:
            self.group.forget(member, why)
        self.round.forget(member)

    def _release(self, member: Member) -> None:
        self._prefetches.take(member)
        member.replicas = None
        member.unstage()
        for table in self.store.tables.values():
            table.unclaim(member.link)
        member.dense.clear()
        member.lookups.clear()
        for param in list(member.gradients):
            member.unbind(param)

    def _defers_to_seniors(self, member: Member) -> bool:
        """Says whether a late joiner's hyperparameters are ignored. Its schedule has begun again,
        and must not set the others back."""
        seniors = [each for each in self.roster if each.seniority < member.seniority]
        is_fresh = self.has_rounds and member.first_step == self.round.number
        return bool(seniors) and (is_fresh or any(each.tunes for each in seniors))

    def _announce(self, member: Member, why_gone: str | None) -> None:
        """Tells the other trainers that a member has come, or why it has gone."""
        roster = self.roster
        if self.arbiter is None or not (why_gone or roster.formed):
            return
        fields = {
            "rank": member.rank,
            "present": roster.of_rank(member.rank) is not None,
            "failure": None if member.rank in roster.finished else why_gone,
            "trainers": len(roster),
        }
        for other in roster:
            if other.watches and other.rank != member.rank:
                other.link.send(Message("member", UNSOLICITED, fields), urgent=True)

    def _retune(self, tuning: list[dict[str, Any]]) -> None:
        store = self.store
        for group in tuning:
            ids = items(group, "params", int)
            found = [store.parameters.get(id) or store.tables.get(id) for id in ids]
            store.apply(Retune([each for each in found if each], field(group, "values", dict)))
        self.proposals.clear()

    def _answer_pauses(self) -> None:
        if not self.midway:
            round = self.round
            self.pauses.reconsider(
                round.number, round.verdict is not None, round.begun, self.clock, self.loading
            )

    def _decide(self, arbiter: Arbiter, now: float) -> None:
        if self.pauses.by_link and self.pauses.block(arbiter.step):
            return
        if (verdict := arbiter.try_to_decide(self.proposals)) is not None:
            self.accept(verdict, now)

    def _answer_joiners(self) -> None:
        for member in [member for member in self.joining if member.first_step <= self.round.number]:
            reply, answer = self.joining.pop(member)
            reply.send(answer)

    def _by_first_optimizer(self, params: list[int]) -> list[tuple[Optimizer, list[int]]]:
        """Groups those that have an optimizer by the one that they were registered with."""
        tables, parameters = self.store.tables, self.store.parameters
        placements = self.arbiter.directory.placements if self.arbiter else {}
        groups: dict[int, tuple[Optimizer, list[int]]] = {}
        for param in params:
            if param in tables:
                optimizer = tables[param].spec.optimizer
            elif self.arbiter is not None:
                optimizer = placements[param].optimizer if param in placements else None
            else:
                optimizer = parameters[param].placement.optimizer if param in parameters else None
            if optimizer is not None:
                groups.setdefault(id(optimizer), (optimizer, []))[1].append(param)
        return [*groups.values()]
