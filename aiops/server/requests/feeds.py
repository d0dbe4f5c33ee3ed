"""Keeping a mirror up to date. No request here holds up a round."""

from __future__ import annotations

from typing import Any

from aiops import checks
from aiops.errors import JobNotFound, LimitExceeded
from aiops.server.job.job import Job
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session
from aiops.server.store.feed import Feed, Part
from wire import Message, WireError
from wire.frames import items

requests = Requests()

_CATCH_UP_BYTES = 4 << 20
_FEEDS_MAX = 1024  # Of one session.


@requests.serves("follow")
def follow(session: Session, message: Message) -> None:
    job, number = _job(session), message.get("feed", int)
    if message.get("anew", bool):
        session.close_feed(number)
        if len(session.feeds) >= _FEEDS_MAX:
            raise LimitExceeded(f"a client has at most {_FEEDS_MAX} mirrors; close() some")
        session.feeds[number] = Feed(job.store.memory, job.store.feeds)
    if (feed := _feed(session, message)) is not None:
        for id in items(message.fields, "forget", int):
            feed.follow(id, None)
        for id in items(message.fields, "ids", int):
            feed.follow(id, job.store.tables.get(id) or job.store.parameters.get(id))
        feed.collect()
        if not feed.is_open:
            raise _no_room(job)
    session.reply(message).send()


@requests.serves("unfollow", answered=False)
def unfollow(session: Session, message: Message) -> None:
    session.close_feed(message.get("feed", int))


@requests.serves("feed_status")
def feed_status(session: Session, message: Message) -> None:
    job, feed = _job(session), _feed(session, message)
    behind, hot = feed.collect() if feed else (0, 0)
    session.reply(message).send({**_standing(job, feed), "behind": behind, "hot": hot})


@requests.serves("catch_up")
def catch_up(session: Session, message: Message) -> None:
    feed, with_hot = _feed(session, message), message.get("hot", bool)
    parts, more = feed.copy_some(_CATCH_UP_BYTES, with_hot) if feed else ([], False)
    for part in parts:
        session.link.send(_changed(message, part))
    session.reply(message).send({"parts": len(parts), "more": more})


@requests.serves("cut")
def cut(session: Session, message: Message) -> None:
    job, feed, reply = _job(session), _feed(session, message), session.reply(message)
    wanted = None if message.fields.get("round") is None else message.get("round", int)
    names = items(message.fields, "names", int)
    seconds = checks.number("seconds", message.fields.get("seconds"))

    def answer() -> None:
        found = _standing(job, feed)
        is_due = wanted in (None, found["round"]) or found["idle"]
        is_same = found["names"] == names and found["lost"] == [] and not found["loading"]
        if feed is not None and job.is_between_steps and is_due and is_same:
            count = feed.copy_all()
            if count is not None:
                session.link.stream(_changed(message, part) for part in feed.copies(count))
            found = {**_standing(job, feed), "parts": count, "full": count is None}
        reply.send(found)

    if feed is None:
        answer()
    elif feed in job.boundaries.waiting:
        raise WireError("a feed is cut once at a time")
    else:
        job.boundaries.wait(feed, answer, wanted or 0, session.now + min(seconds, session.timeout))
        job.reach_boundary()


def _standing(job: Job, feed: Feed | None) -> dict[str, Any]:
    return {
        "round": job.round.number + (job.has_rounds and not job.is_between_steps),
        "idle": not (job.roster and job.has_rounds),
        "step": job.clock,
        "loading": job.is_being_replaced,
        "names": [job.replacements, job.arbiter.directory.count_names() if job.arbiter else 0],
        "lost": feed.lost if feed is not None and feed.is_open else None,
    }


def _job(session: Session) -> Job:
    if (job := session.find_job()) is None:
        raise JobNotFound(f"the servers have no job {session.job_name!r} to mirror")
    return job


def _feed(session: Session, message: Message) -> Feed | None:
    feed = session.feeds.get(message.get("feed", int))
    return feed if feed is not None and feed.is_open else None


def _changed(request: Message, part: Part) -> Message:
    return Message("changed", request.request, part.fields, part.tensors)


def _no_room(job: Job) -> LimitExceeded:
    memory = job.store.memory
    return LimitExceeded(
        f"a server with {memory.free_bytes} of {memory.limit_bytes} bytes left has no room to note "
        "the changes for another mirror; close one, add servers, or raise its --max-memory"
    )
