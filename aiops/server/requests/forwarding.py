"""What a resize asks of a server process, whichever shards that has. These come in plain sessions,
and each may be repeated."""

from __future__ import annotations

from aiops import checks
from aiops.protocol.routes import Leftover, leftovers_in, own_name, route_in
from aiops.server.job.residence import Forward
from aiops.server.job.shard import Shard
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session, sessions_in
from wire import Message

requests = Requests()


@requests.serves("ask_for_name")
def ask_for_name(session: Session, message: Message) -> None:
    """Says which job a client would find in this process under a name: its stored name and uid."""
    shard, name = session.shard, _name(message)
    stored = name if (route := shard.forwards.route_for(name)) is None else route.job
    job = shard.jobs.get(stored)
    uid = None if job is not None and job.residence.moved else _uid_of(shard, stored)
    session.reply(message).send({"job": stored, "uid": uid})


@requests.serves("forward")
def forward(session: Session, message: Message) -> None:
    """Has this process send clients along `route`, or no longer to a job that has `ended`, and
    then frees the `leftovers`."""
    shard, name, fields = session.shard, own_name(_name(message)), message.fields
    leftovers, route = leftovers_in(fields), route_in(fields, "route")
    held = [each for each in leftovers if _uid_of(shard, each.job) == each.uid]
    is_free = _uid_of(shard, name) is None or any(each.job == name for each in held)
    if route is not None and own_name(route.job) == name and is_free:
        attempt = None if fields.get("attempt") is None else message.get("attempt", str)
        shard.forwards.keep(Forward(route, attempt and checks.name("attempt", attempt)))
    shard.forwards.withdraw(name, [each.job for each in leftovers])
    if fields.get("ended") is not None:
        shard.forwards.end(message.get("ended", str))
    for leftover in held:
        _free(shard, leftover)
    session.reply(message).send()


@requests.serves("is_safe")
def is_safe(session: Session, message: Message) -> None:
    """Says whether this process's share of a job has its snapshot and its backups, where due."""
    shard, name = session.shard, _name(message)
    is_safe = shard.save_soon(name)
    if shard.replicated is not None and shard.replicated.map_of(name) is not None:
        is_safe = shard.replicated.save_soon(name) and shard.replicated.standing(name)["survives"]
    session.reply(message).send({"held": _uid_of(shard, name) is not None, "safe": is_safe})


def _name(message: Message) -> str:
    return checks.name("the job's name", message.get("job", str))


def _uid_of(shard: Shard, name: str) -> str | None:
    if name in shard.jobs:
        return shard.jobs[name].uid
    map = shard.replicated.map_of(name) if shard.replicated else None
    return None if map is None else map.uid


def _free(shard: Shard, leftover: Leftover) -> None:
    if (job := shard.jobs.get(leftover.job)) is None:
        if shard.replicated is not None:
            shard.replicated.dissolve(leftover.job)
        return
    route = shard.forwards.route_for(job.name)
    for session in sessions_in(job) if route else ():
        # A follower that has yet to hear of the commit still needs these connections.
        if session.member is not None or session.admin or session.move is not None:
            job.links.discard(session.link)
            session.done = job.arbiter is None
    shard.delete(job, error=route and route.error())
