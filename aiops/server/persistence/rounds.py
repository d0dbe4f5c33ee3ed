"""A job's trainers and its unfinished round, as plain values and arrays, and back again.

Only a stop needs this. It reaches into the objects concerned, so that they need not know of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from aiops.optim import optimizers
from aiops.protocol import Verdict, modes
from aiops.protocol.rows import RowSet
from aiops.server.job.arbiter import Arbiter
from aiops.server.job.job import Job
from aiops.server.job.link import Link, Reply
from aiops.server.job.members import Member
from aiops.server.job.pending import Pending, PendingBlocks
from aiops.server.job.rounds import Commit, Round
from aiops.server.job.updates.base import BlockUpdate, Contribution, Update
from aiops.server.job.updates.tables import PendingIds, TableUpdate

State: TypeAlias = dict[str, Any]
Members: TypeAlias = dict[int, Member]
CallerOf: TypeAlias = Callable[[Member, int], Reply]

_MEMBER = "id", "rank", "first_step", "timeout", "newcomer", "voted", "guest", "clock", "leaving"
_HELD = "dense_pushes", "row_pushes", "arrived"
_SENDER = "dense_pushes", "row_pushes", "scale", "rows_screened", "rejected", "refusal"
_UPDATE = "overflowed", "_sums", "_rows", "_blocks_sent", "_total"
_ROUND = "_planned", "_units_left", "_squares", "_norm_asked", "_shrink"
_CLOCKS = "latest", "_start"
_ARBITER = "step", "generation_began_at", "_members_admitted"


def take(source: object, names: tuple[str, ...]) -> State:
    return {name: getattr(source, name) for name in names if hasattr(source, name)}


def put(target: object, names: tuple[str, ...], state: State) -> None:
    for name in state.keys() & names:
        setattr(target, name, state[name])


def suspend(job: Job) -> State:
    while job.work():
        pass
    roster, proposed = job.roster, job.proposals._by_param.items()
    return {
        "generation": [roster.generation, roster.world_size, roster.min_trainers],
        "mode": modes.to_fields(job.mode),
        "members": [_suspend_member(job, member) for member in roster],
        "formed": roster.formed,
        "ranks_seen": list(roster._ranks_seen),
        "finished": list(roster.finished),
        "proposals": [[m.id, id, values] for id, by in proposed for m, values in by.items()],
        "drafters": {id: member.id for id, member in job._drafters.items() if member.present},
        "joining": [[m.id, caller.request, answer] for m, (caller, answer) in job._joining.items()],
        "round": _suspend_round(job.round),
        "arbiter": job.arbiter and _suspend_arbiter(job.arbiter),
    }


def resume(job: Job, state: State, links: dict[int, Link], caller: CallerOf, now: float) -> Members:
    """`links` has one for each member's id."""
    generation, world_size, min_trainers = state["generation"]
    job.begin_generation(generation, world_size, min_trainers, modes.from_fields(state["mode"]))
    members = {
        each["id"]: _resume_member(job, each, links[each["id"]]) for each in state["members"]
    }
    job.roster.formed, job.roster._ranks_seen = state["formed"], set(state["ranks_seen"])
    job.roster.finished = set(state["finished"])
    for member, id, values in state["proposals"]:
        job.proposals.add(members[member], id, values)
    job._drafters = {id: members[member] for id, member in state["drafters"].items()}
    for member, request, answer in state["joining"]:
        job._joining[members[member]] = caller(members[member], request), answer
    job.round = _resume_round(job, state["round"], members, caller, now)
    if job.arbiter is not None:
        _resume_arbiter(job.arbiter, state["arbiter"], members, job.round)
    return members


def _suspend_member(job: Job, member: Member) -> State:
    return {
        **take(member, _MEMBER),
        "gradients": {id: held and _suspend_held(held) for id, held in member.gradients.items()},
        "stale": {id: list(blocks) for id, blocks in member.stale.items()},
        "stale_rows": {id: rows.take() for id, rows in member.stale_rows.items()},
        "faults": job.arrivals.take_faults(member),
    }


def _resume_member(job: Job, state: State, link: Link) -> Member:
    member = Member(state["id"], state["rank"], state["first_step"], state["timeout"], link)
    job.roster.add(member)
    put(member, _MEMBER, state)
    for id, saved in state["gradients"].items():
        if id in job.tables:
            member.gradients[id] = PendingIds(job.tables[id], job.memory)
        else:
            job.bind(member, job.parameters[id].placement, draft=False)
        if (held := member.gradients[id]) is not None:
            _resume_held(job, held, saved)
    member.stale = {id: set(blocks) for id, blocks in state["stale"].items()}
    for id, rows in state["stale_rows"].items():
        member.stale_rows[id] = RowSet(job.parameters[id].height)
        member.stale_rows[id].add(rows)
    if (refusal := state["faults"].pop("refusal")) is not None:
        job.arrivals._refusals[member] = refusal
    job.arrivals._faults[member] = {fault: set(ids) for fault, ids in state["faults"].items()}
    return member


def _suspend_held(held: Pending) -> State:
    state = take(held, _HELD)
    if isinstance(held, PendingIds):
        sums = held.sums
        return state | {"ids": [sums.ids, sums.values, sums.counts], "refusal": held.refusal}
    assert isinstance(held, PendingBlocks)
    rows = held.row_sums
    return state | {"blocks": held.good_blocks(), "rows": rows and [rows.rows, rows.values]}


def _resume_held(job: Job, held: Pending, state: State) -> None:
    if isinstance(held, PendingIds):
        held.sums.add(*state["ids"])
        held.refusal = state["refusal"]
    elif isinstance(held, PendingBlocks):
        for index, values in state["blocks"].items():
            buffer = job.memory.take(values.dtype, values.size)
            buffer[:] = values
            held.add_block(index, buffer)
        if state["rows"] is not None:
            rows, values = state["rows"]
            held.add_rows(rows, values, False)
    put(held, _HELD, state)


def _suspend_round(round: Round) -> State:
    ids = {update: id for id, update in round._updates.items()}
    return {
        **take(round, _ROUND),
        "step": round.step,
        "verdict": round.verdict and round.verdict.to_fields(),
        "commits": [
            [member.id, each.caller.request, each.scale, each.sent, each.clock, each.outstanding]
            for member, each in round._commits.items()
        ],
        "updates": {id: _suspend_update(update) for id, update in round._updates.items()},
        "unclipped": [[ids[update], unit] for update, unit in round._unclipped],
    }


def _resume_round(job: Job, state: State, members: Members, caller: CallerOf, now: float) -> Round:
    round = Round(job, state["step"])
    put(round, _ROUND, state)
    if state["verdict"] is not None:
        round.verdict, round._decided_at = Verdict.from_fields(state["verdict"]), now
    for id, request, scale, sent, clock, outstanding in state["commits"]:
        counts = {param: (dense, sparse) for param, (dense, sparse) in sent.items()}
        member = members[id]
        round._commits[member] = Commit(caller(member, request), scale, counts, clock, outstanding)
    for member in members.values():
        for held in member.gradients.values():
            if held is not None and job.has_rounds and (held.arrived or not round.eager):
                round._touched.add(held)
    for id, saved in state["updates"].items():
        round._updates[id] = _resume_update(job, id, saved, members)
    round._unclipped = [(round._updates[id], unit) for id, unit in state["unclipped"]]
    return round


def _suspend_update(update: Update) -> State:
    return {
        **take(update, _UPDATE),
        "optimizer": optimizers.to_fields(update._optimizer),
        "divisor": update._divisor,
        "awaited": list(update._awaited),
        "trainers": [member.id for member in update.trainers if member.present],
        "senders": [
            {"member": each.member.id, "spoiled": list(each.spoiled_by_rows), **take(each, _SENDER)}
            for each in update.senders
            if each.member.present
        ],
    }


def _resume_update(job: Job, id: int, state: State, members: Members) -> Update:
    senders = []
    for saved in state["senders"]:
        member = members[saved["member"]]
        held = member.gradients[id]
        assert held is not None
        senders.append(
            Contribution(member, held, 0, 0, 1.0, spoiled_by_rows=frozenset(saved["spoiled"]))
        )
        put(senders[-1], _SENDER, saved)
    trainers = [members[each] for each in state["trainers"]]
    plan = optimizers.from_fields(state["optimizer"]), senders, trainers, state["divisor"]
    update: Update
    if id in job.tables:
        update = TableUpdate(job.tables[id], *plan)
    else:
        update = BlockUpdate(job.parameters[id], *plan, job.memory)
    put(update, _UPDATE, state)
    update._awaited = set(state["awaited"])
    return update


def _suspend_arbiter(arbiter: Arbiter) -> State:
    authors = arbiter.directory._drafts.items()
    return {
        **take(arbiter, _ARBITER),
        "last_verdict": arbiter.last_verdict and arbiter.last_verdict.to_fields(),
        "votes": {member.id: skip for member, (_, skip) in arbiter._votes.items()},
        "tickets": arbiter.meetings._tickets,
        "clocks": take(arbiter.clocks, _CLOCKS),
        "authors": {id: member.id for id, member in authors if member is not None},
    }


def _resume_arbiter(arbiter: Arbiter, state: State, members: Members, round: Round) -> None:
    put(arbiter, _ARBITER, state)
    arbiter.last_verdict = state["last_verdict"] and Verdict.from_fields(state["last_verdict"])
    for id, skip in state["votes"].items():
        arbiter._votes[members[id]] = round._commits[members[id]].caller, skip
    arbiter.meetings._tickets = state["tickets"]
    put(arbiter.clocks, _CLOCKS, state["clocks"])
    arbiter.directory._drafts |= {id: members[member] for id, member in state["authors"].items()}
