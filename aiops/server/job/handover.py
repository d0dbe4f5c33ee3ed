"""What a resize takes from the old arbiter to the new shards, apart from weights and tables."""

from __future__ import annotations

from typing import Any

from aiops import checks, protocol
from aiops.protocol import modes
from aiops.protocol.routes import Route, without_crashes
from aiops.protocol.tables import TABLE_IDS
from aiops.server.job.arbiter import Arbiter
from aiops.server.job.clocks import ClocksState
from aiops.server.job.dense_gradients import DenseGradients
from aiops.server.job.job import Job
from aiops.server.job.link import Link, Reply
from aiops.server.job.lookups import Lookups
from aiops.server.job.members import Member
from wire import WireError
from wire.frames import field, items

Fields = dict[str, Any]


def describe(job: Job, arbiter: Arbiter) -> Fields:
    """Returns how a job stands between two rounds."""
    roster, state, directory = job.roster, arbiter.export(), arbiter.directory
    return {
        "mode": modes.to_fields(job.mode),
        "round": without_crashes(state.step),
        "clock": max(job.clock, state.clocks.latest),
        "start": state.clocks.start,
        "generation": without_crashes(roster.generation),
        "began_at": without_crashes(state.generation_began_at),
        "admitted": without_crashes(state.members_admitted),
        "world_size": roster.world_size,
        "min_trainers": roster.min_trainers,
        "formed": roster.formed,
        "ranks_seen": sorted(roster.ranks_seen),
        "ranks_finished": sorted(roster.finished),
        "finished": job.finished,
        # What nobody has finished making stays behind, and its id counts as dropped.
        "dropped": [*job.store.dropped, *sorted({*directory.drafts, *directory.unloaded})],
    }


def take_over(job: Job, described: Fields) -> None:
    """Makes a new job stand as `describe()` has said."""
    round, clock, start, generation, began_at, admitted = (
        _count(described, key)
        for key in ("round", "clock", "start", "generation", "began_at", "admitted")
    )
    world_size, fewest = (
        checks.integer(key, field(described, key, int), 0, protocol.WORLD_SIZE_MAX)
        for key in ("world_size", "min_trainers")
    )
    mode, roster = modes.from_fields(field(described, "mode", dict)), job.roster
    job.begin_generation(generation, world_size, fewest, mode)
    job.skip_to(round, clock)
    job.finished, roster.formed = (
        field(described, "finished", bool),
        field(described, "formed", bool),
    )
    roster.ranks_seen = set(items(described, "ranks_seen", int))
    roster.finished = set(items(described, "ranks_finished", int))
    dropped = items(described, "dropped", int)
    job.store.dropped = dict.fromkeys(id for id in dropped if 0 <= id < TABLE_IDS.stop)
    if (arbiter := job.arbiter) is not None:
        state = arbiter.export()._replace(
            step=round,
            generation_began_at=began_at,
            members_admitted=admitted,
            clocks=ClocksState(clock, start),
        )
        arbiter.restore(state, {}, {})


def seat_of(member: Member, arbiter: Arbiter) -> Fields:
    """Returns what a member takes along to the new shards."""
    return {
        "member": without_crashes(member.id),
        "rank": member.rank,
        "seniority": without_crashes(member.seniority),
        "clock": member.clock,
        "process": member.process,
        "newcomer": member.newcomer,
        "guest": member.guest,
        "watches": member.watches,
        "tunes": member.tunes,
        **arbiter.meetings.standby.describe(member),
    }


def take_seat(job: Job, seat: Fields, timeout: float, reply: Reply) -> Member:
    """Adds a member as `seat_of()` has described it. To the others, nobody has come."""
    id, memory = _count(seat, "member"), job.store.memory
    rank = checks.integer("rank", field(seat, "rank", int), 0, protocol.WORLD_SIZE_MAX - 1)
    if any(each.id == id or each.rank == rank for each in job.roster):
        raise WireError("that seat is taken")
    parts = DenseGradients(memory), Lookups(memory)
    member = Member(id, rank, job.round.number, timeout, reply.link, *parts)
    member.seniority, member.clock = _count(seat, "seniority"), _count(seat, "clock")
    if seat.get("process") is not None:
        member.process = checks.name("process", seat["process"])
    job.roster.add(member)
    member.newcomer, member.guest, member.watches, member.tunes = (
        seat.get(key) is True for key in ("newcomer", "guest", "watches", "tunes")
    )
    if job.arbiter is not None:
        job.arbiter.meetings.standby.take_over(member, seat)
    return member


def stale_blocks(job: Job, member: Member) -> list[list[int]]:
    """Returns what has changed without being sent to a member: each a parameter's id, followed by
    the numbers of its blocks."""
    found = []
    for id in sorted(member.stale.keys() | member.stale_rows.keys()):
        parameter, indices = job.store.parameters[id], set(member.stale.get(id, ()))
        if id in member.stale_rows:
            indices.update(parameter.indices_of_rows(member.stale_rows[id].rows).tolist())
        found.append([id, *[parameter.numbers[index] for index in sorted(indices)]])
    return found


def mark_stale(job: Job, member: Member, stale: list[list[int]]) -> None:
    """Takes this shard's share of what `stale_blocks()` has returned on the old ones."""
    for entry in stale:
        if not entry or {*map(type, entry)} != {int}:
            raise WireError("stale blocks come as [parameter, block, ...]")
        if (parameter := job.store.parameters.get(entry[0])) is not None:
            numbers = set(entry[1:])
            member.mark_stale(each for each in parameter.blocks if each.number in numbers)


def give_up(job: Job, route: Route, followers: set[Link]) -> None:
    """Empties the old arbiter's job, which then only says where it has gone. What its followers
    wait for is never answered, as they ask the new arbiter for it."""
    job.links -= followers
    job.delete(route.error())
    job.links.clear()
    job.pauses.by_link.clear()
    job.proposals.clear()
    job.arbiter = Arbiter(job.name, job.store, job.roster)
    job.residence.moved = route
    job.replacements += 1


def _count(fields: Fields, key: str) -> int:
    return checks.integer(key, field(fields, key, int), 0, 1 << 62)
