"""A resize as the old shards see it. The arbiter's `commit_move` is its one commit point.

The *mover* is the session that resizes. Its move lasts as long as its pause, so one that dies
holds up nobody for long. The *followers* are the trainers and admins. Each reports once it is
*still*: it starts nothing, and waits at most for requests that only the arbiter has. All of this
lies in the sessions, and both sides poll.
"""

from __future__ import annotations

import logging
from typing import Any

from aiops import checks
from aiops.errors import InvalidArgument, JobNotFound, Timeout
from aiops.protocol import UNSOLICITED
from aiops.protocol.routes import Leftover, Route, epoch_of, own_name
from aiops.server.job import handover
from aiops.server.job.job import Job
from aiops.server.job.residence import Forward
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session, mover_of, sessions_in
from wire import Message, WireError
from wire.frames import field, items

log = logging.getLogger("aiops.server")

requests = Requests()

_AWAITED_NAMED_MAX = 16
_FAILURE_CHARACTERS_MAX = 2000


@requests.serves("begin_move", changes=True)
def begin_move(session: Session, message: Message) -> None:
    job, new = _job(session), Leftover.from_fields(message.get("new", dict))
    route = Route.from_fields(message.get("route", dict))
    if job.group is not None:
        raise InvalidArgument(
            "it is a group, which keeps no state; form a new one on those servers"
        )
    if session.link not in job.pauses.by_link:
        raise _lapsed(job)
    is_later = own_name(route.job) == own_name(job.name) and epoch_of(route.job) > epoch_of(
        job.name
    )
    if not is_later or new.job != route.job or session.member is not None:
        raise WireError(
            "a move leads to a later epoch of its job, and no trainer's session makes it"
        )
    earlier = [each.to_fields() for each in job.residence.leftovers]
    if not (is_busy := mover_of(job) is not None):
        session.move = {"route": route.to_fields(), "invited": False}
        job.residence.note_leftover(new)
        job.replacements += 1
    session.reply(message).send({"busy": is_busy, "leftovers": earlier})


@requests.serves("poll_move")
def poll_move(session: Session, message: Message) -> None:
    """Says who is awaited. With `invite`, followers must also be on the new shards."""
    job, move = _own_move(session)
    move["invited"] |= message.get("invite", bool)
    name, followers = move["route"]["job"], _followers(job)
    reports = [each.following for each in followers if _has_reported(each, name)]
    if message.get("notify", bool):
        for each in followers:
            if not _has_reported(each, name):
                each.link.send(Message("moving", UNSOLICITED, {}), urgent=True)
    ranks = [
        -1 if each.member is None else each.member.rank
        for each in followers
        if not _is_still(each, move)
    ]
    answer: dict[str, Any] = {
        "awaited": sorted(ranks)[:_AWAITED_NAMED_MAX],
        "failure": min(
            (each["failure"] for each in reports if each and each["failure"]), default=None
        ),
        "marks": _marks(job),
    }
    if not ranks and not move["invited"]:
        if job.loading:
            raise InvalidArgument(
                "a load() has not finished, so its weights are a mixture; call load() again first"
            )
        answer["job"] = handover.describe(job, session.arbiter())
    session.reply(message).send(answer)


@requests.serves("commit_move", changes=True)
def commit_move(session: Session, message: Message) -> None:
    """Gives the job up, unless a follower has stirred since the mover took the `marks`."""
    job, move = _own_move(session)
    followers, route = _followers(job), Route.from_fields(move["route"])
    is_unchanged = message.get("marks", list) == _marks(job)
    is_ready = move["invited"] and all(_is_still(each, move) for each in followers)
    if committed := is_unchanged and is_ready and not job.pauses.by_link[session.link].broken:
        session.shard.forwards.keep(Forward(route))
        for each in followers:
            each.unanswered.clear()
        handover.give_up(job, route, {session.link, *[each.link for each in followers]})
        job.links.update(each.link for each in (session, *followers))
        log.info("job %r has moved to %s", job.name, ",".join(route.servers))
    session.reply(message).send({"committed": committed})


@requests.serves("count_followers")
def count_followers(session: Session, message: Message) -> None:
    """After the commit, says how many have yet to leave."""
    sessions = () if session.job is None else sessions_in(session.job)
    session.reply(message).send({"count": sum(each.following is not None for each in sessions)})


@requests.serves("follow_move")
def follow_move(session: Session, message: Message) -> None:
    """Takes a follower's report, and tells it how the move stands."""
    job = session.job or _job(session)
    if job.residence.moved is not None:
        session.reply(message).send({"route": job.residence.moved.to_fields(), "committed": True})
        return
    arbiter, mover, fields = session.arbiter(), mover_of(job), message.fields
    session.following = None
    if mover is None or mover.move is None:
        session.reply(message).send({"route": None, "committed": False})
        return
    if fields.get("job") == mover.move["route"]["job"]:
        failure = None if fields.get("failure") is None else message.get("failure", str)
        session.following = {
            "job": fields["job"],
            "mark": checks.integer("mark", message.get("mark", int), 0, 1 << 62),
            "waits": None if fields.get("waits") is None else items(fields, "waits", int),
            "ready": message.get("ready", bool),
            "failure": failure and failure[:_FAILURE_CHARACTERS_MAX],
        }
    answer = {**mover.move, "committed": False}
    if session.member is not None and mover.move["invited"]:
        answer["seat"] = handover.seat_of(session.member, arbiter)
        answer["leads"] = session.member.rank == job.roster.leader
    session.reply(message).send(answer)


@requests.serves("stale_blocks")
def stale_blocks(session: Session, message: Message) -> None:
    session.reply(message).send({"stale": handover.stale_blocks(*session.trainer())}, urgent=True)


@requests.serves("tidied")
def tidied(session: Session, message: Message) -> None:
    gone = items(message.fields, "jobs", str)
    if (job := session.shard.jobs.get(session.job_name)) is not None:
        job.residence.leftovers = [each for each in job.residence.leftovers if each.job not in gone]
    session.reply(message).send()


def _job(session: Session) -> Job:
    if (job := session.find_job()) is None:
        raise JobNotFound(f"the servers have no job {session.job_name!r} to resize")
    session.arbiter()
    return job


def _own_move(session: Session) -> tuple[Job, dict[str, Any]]:
    if mover_of(job := _job(session)) is not session or session.move is None:
        raise _lapsed(job)
    return job, session.move


def _lapsed(job: Job) -> Timeout:
    return Timeout(f"the resize of job {job.name!r} stalled, and the job went on; try again")


def _followers(job: Job) -> list[Session]:
    """Returns them in an order that a backup of this shard has too, as far as they differ."""
    followers = [
        each
        for each in sessions_in(job)
        if not each.done and (each.member.present if each.member else each.admin)
    ]
    return sorted(followers, key=_mark)


def _mark(follower: Session) -> list[int]:
    member, report = follower.member, follower.following
    return [0 if member is None else member.id, 0 if report is None else field(report, "mark", int)]


def _marks(job: Job) -> list[list[int]]:
    """Returns what differs once a follower has come, gone or stirred."""
    return [*map(_mark, _followers(job))]


def _has_reported(follower: Session, name: str) -> bool:
    return follower.following is not None and follower.following["job"] == name


def _is_still(follower: Session, move: dict[str, Any]) -> bool:
    """An answer wakes a follower, although that may not have said so yet."""
    report = follower.following
    if report is None or report["job"] != move["route"]["job"] or report["waits"] is None:
        return False
    is_waiting = follower.unanswered.keys() >= set(report["waits"])
    return is_waiting and (report["ready"] or not move["invited"])
