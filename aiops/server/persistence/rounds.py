"""Suspends a job's trainers and its unfinished round for a stop, and resumes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from aiops.protocol import modes
from aiops.server.job.dense_gradients import DenseGradients
from aiops.server.job.job import Job
from aiops.server.job.link import Link, Reply
from aiops.server.job.lookups import Lookups
from aiops.server.job.members import Member, MemberState
from aiops.server.job.pending import PendingIds
from aiops.server.persistence.states import Generation, JobState, Joiner


def suspend(job: Job) -> JobState:
    """Finishes the work that is ready, and returns the rest. The job is of no use afterwards."""
    while job.work():
        pass
    roster = job.roster
    return JobState(
        Generation(roster.generation, roster.world_size, roster.min_trainers),
        modes.to_fields(job.mode),
        [member.export() for member in roster],
        roster.formed,
        list(roster.ranks_seen),
        list(roster.finished),
        job.proposals.export(),
        {id: member.id for id, member in job.bindings.authors.items() if member.present},
        [Joiner(each.id, reply.request, answer) for each, (reply, answer) in job.joining.items()],
        job.round.export(),
        job.arbiter.export() if job.arbiter else None,
        job.last_swaps or None,
    )


def resume(
    job: Job,
    state: JobState,
    links: Mapping[int, Link],
    reply_to: Callable[[Member, int], Reply],
    now: float,
) -> dict[int, Member]:
    """Gives a job from a snapshot its members again, and returns them. They and their `links` are
    keyed by id, and `reply_to` takes a request's number."""
    job.begin_generation(*state.generation, modes.from_fields(state.mode))
    heights = {id: parameter.height for id, parameter in job.store.parameters.items()}
    members = {}
    for saved in state.members:
        members[saved.id] = _rejoin(job, saved, links[saved.id])
        members[saved.id].restore(saved, heights)
    job.roster.formed, job.last_swaps = state.formed, state.last_swaps or {}
    job.roster.ranks_seen, job.roster.finished = set(state.ranks_seen), set(state.finished)
    for member, param, values in state.proposals:
        job.proposals.add(members[member], [param], values)
    job.bindings.authors = {param: members[id] for param, id in state.authors.items()}
    for id, request, answer in state.joining:
        job.joining[members[id]] = reply_to(members[id], request), answer
    job.open_round(state.round.number)
    job.round.restore(state.round, members, reply_to, now)
    if job.arbiter is not None and state.arbiter is not None:
        commits = {member: commit.reply for member, commit in job.round.commits.items()}
        job.arbiter.restore(state.arbiter, members, commits)
    return members


def _rejoin(job: Job, state: MemberState, link: Link) -> Member:
    """Adds a member, with the parameters and tables that it had bound."""
    store = job.store
    dense, lookups = DenseGradients(store.memory), Lookups(store.memory)
    member = Member(state.id, state.rank, state.first_step, state.timeout, link, dense, lookups)
    member.seniority = state.seniority
    job.roster.add(member)
    for id, pending in state.gradients.items():
        if id in store.tables:
            member.gradients[id] = PendingIds(store.tables[id], store.memory)
        else:
            job.bind(member, store.parameters[id].placement, draft=False, frozen=pending is None)
    return member
