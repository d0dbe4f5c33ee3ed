"""A shard stops and starts again, with nothing but what it would keep in its state folder."""

import copy
import tempfile
from pathlib import Path

from aiops.server.job.pauses import Pause
from aiops.server.job.shard import Shard
from aiops.server.persistence import format1, rounds, snapshots
from aiops.server.requests import dispatch
from aiops.server.store.memory import Memory


def restarted(old_shard, wires, now):
    old = old_shard.jobs["job"]
    state = format1.JOB.decode(copy.deepcopy(format1.JOB.encode(rounds.suspend(old))))
    shard = Shard(Memory(old_shard.memory.limit_bytes))
    shard.id = old_shard.id
    with tempfile.TemporaryDirectory() as folder:
        snapshots.write(old, Path(folder, "job"))
        job = shard.jobs["job"] = snapshots.read(Path(folder, "job"), shard.memory)
    links = {}
    for wire in wires:
        session = wire.session
        wire.outbox.put_first(list(iter(wire.take, None)))
        if session.member is not None and session.member.present:
            links[session.member.id] = wire
        if wire in old.links:
            job.links.add(wire)
        if (pause := old.pauses.by_link.get(wire)) is not None:
            job.pauses.by_link[wire] = Pause(pause.round, now + session.timeout, None)
        session.shard, session.now, session.member = shard, now, None
        session.job = job if wire in old.links else None

    def reply_to(member, request):
        session = links[member.id].session
        return session.reply(session.unanswered[request])

    for id, member in rounds.resume(job, state, links, reply_to, now).items():
        links[id].session.member = member
    for wire in wires:
        wire.heard_at = now
        for message in list(wire.session.unanswered.values()):
            if wire.open and message.op not in ("commit", "join"):
                dispatch.handle(wire.session, message, now)
    return shard
