"""The replicated jobs that this process has a part in, and its lines to their other servers."""

from __future__ import annotations

import contextlib
import logging
import secrets
from collections.abc import Iterator
from typing import Any

from aiops import checks, errors
from aiops.protocol.routes import own_name, route_in
from aiops.protocol.shard_map import Server, ShardMap
from aiops.server.job.job import Job
from aiops.server.job.residence import Forward
from aiops.server.links import Links
from aiops.server.persistence.folder import StateFolder
from aiops.server.policy import Policy
from aiops.server.replication.calls import Endpoint
from aiops.server.replication.host import JobHost, Process
from aiops.server.replication.lines import Line, Visitor
from aiops.server.replication.primary import Primary
from aiops.server.replication.socket_pipe import SocketPipe
from aiops.server.replication.stored import StoredJobs
from aiops.server.requests.replicating import became_replicated
from wire import Message, WireError

log = logging.getLogger("aiops.server")

_ENDED_MAX = 4096
_UNUSED_LINE_SECONDS = 3.0


class Registry:
    """A job is founded here, or becomes known by the first message of another of its servers."""

    def __init__(self, policy: Policy, links: Links, folder: StateFolder | None) -> None:
        self.endpoint = Endpoint(policy, links.shard.incarnation)
        self._links = links
        self._process = Process(links.shard, self.endpoint, links.stats, self._line_to)
        self._stored = None if folder is None else StoredJobs(folder)
        self._hosts: dict[str, JobHost] = {}  # By uid, oldest first.
        self._ended: dict[str, None] = {}  # So that a laggard cannot bring a job back.
        self._lines: dict[str, Line] = {}
        self._visitors: set[Visitor] = set()

    def restore(self) -> None:
        if self._stored is not None:
            self._ended = dict.fromkeys(self._stored.read_ended())
            for part, map, index in self._stored.read_parts():
                if map.uid in self._ended:
                    part.remove()
                else:
                    self._start(JobHost(self._process, map, index, part))

    def tick(self, seconds: float) -> None:
        for address, line in list(self._lines.items()):
            line.age(seconds)
            if line.unused_seconds > _UNUSED_LINE_SECONDS and not self._places_of(address):
                self._lines.pop(address).close()
        for visitor in list(self._visitors):
            visitor.age(seconds)
        for pipe in list(self._process.pipes):
            pipe.age(seconds)
        for host in list(self._hosts.values()):
            try:
                host.tick(seconds)
                self._review(host)
            except Exception:  # The other jobs must not miss their heartbeats.
                log.exception("job %r: its timer has failed", host.map.job)
        self._send_readers_on()

    def disconnect(self) -> None:
        """Begins a stop, which to the other servers and to the copies is as a crash."""
        self._process.is_stopping = True
        for line in self._lines.values():
            line.close()
        for connection in list(self.endpoint.connections):
            connection.abort()
        for pipe in list(self._process.pipes):
            pipe.end = None
            pipe.close()

    def write_last_snapshots(self) -> None:
        with contextlib.ExitStack() as stack:  # One that fails does not keep the others from it.
            for host in self._hosts.values():
                stack.callback(host.write_last_snapshots)

    def names(self) -> list[str]:
        return [host.map.job for host in self._hosts.values()]

    def map_of(self, name: str) -> ShardMap | None:
        hosts = self._named(name)
        return hosts[-1].map if hosts else None

    def found(self, name: str, servers: list[Server], incarnations: list[str]) -> ShardMap:
        map = ShardMap.founded(name, secrets.token_hex(8), servers, incarnations)
        return self._create(map, 0).map

    def standing(self, name: str) -> dict[str, Any]:
        return self._named(name)[-1].standing()

    def save_soon(self, name: str) -> bool:
        copies = [copy for host in self._named(name) for *_, copy in host.copies.shards()]
        return all([copy.save_soon(name) for copy in copies])  # noqa: C419 (each must be asked)

    def dissolve(self, name: str) -> None:
        for host in self._named(name):
            self._retire(host)

    def primaries(self) -> Iterator[Job]:
        for host in self._hosts.values():
            for _, is_primary, shard in host.copies.shards():
                if is_primary:
                    yield from shard.jobs.values()

    def primary_for(self, greeting: Message) -> Primary:
        """Returns the copy that a `hello` or a `resume` with `shard` is meant for."""
        host, shard = self._hosts.get(greeting.get("uid", str)), greeting.get("shard", int)
        if host is not None and not 0 <= shard < len(host.map.shards):
            raise WireError(f"job {host.map.job!r} has no shard {shard}")
        if host is None or (primary := host.copies.primary(shard)) is None:
            raise errors.ServerUnavailable(f"this server does not serve shard {shard} of that job")
        return primary

    def directions_for(self, greeting: Message) -> dict[str, Any]:
        """Returns the fields of a refusal that tell its client where to turn."""
        uid, shard = greeting.get("uid", str), greeting.get("shard", int)
        if (host := self._hosts.get(uid)) is None:
            return {"map": None, "lost": False, "ended": uid in self._ended}
        return {"map": host.map.to_fields(), "lost": host.is_lost_for_good(shard), "ended": False}

    def welcome(self, greeting: Message) -> tuple[Visitor, Message]:
        """Returns the link for another server's connection, and the answer to its `peer`."""
        answer = {"incarnation": self.endpoint.incarnation, "durable": self._stored is not None}
        visitor = Visitor(self.endpoint, self, self._visitors, self._process.pipes)
        return visitor, Message("ok", greeting.request, answer)

    def introduction(self, map: ShardMap) -> dict[str, Any]:
        """Only a forward leads to a resized job, and a server without a folder loses that."""
        fields, known = {"map": map.to_fields()}, self._links.shard.forwards.by_name
        forward = known.get(own_name(map.job))
        if forward is not None and forward.attempt is None and forward.route.job == map.job:
            fields["route"] = forward.route.to_fields()
        return fields

    def hear(self, message: Message) -> bool:
        if (host := self._host_for(message)) is None:
            return False
        # Else the sender's address for another server leads here, and that one seems silent.
        if message.get("to", int) == host.index:
            self._learn_route(message, host.map)
            host.council.hear(message.get("from", int), message.get("body", dict))
            self._review(host)
        return True

    def accept_pipe(self, opening: Message, pipe: SocketPipe) -> None:
        host = self._host_for(opening)
        if host is None or opening.get("to", int) != host.index:
            raise errors.ServerUnavailable("this server has no such part in that job")
        end = host.copies.accept_pipe(opening.get("from", int), opening.get("body", dict), pipe)
        if pipe.is_open:
            pipe.end = end
        else:
            host.soon(end.closed)

    def note_gone(self, address: str) -> None:
        for host, index in self._places_of(address):
            host.council.note_gone(index)
            self._review(host)

    def note_ended(self, uid: str) -> None:
        if (host := self._hosts.get(uid)) is not None:
            self._retire(host)

    def _learn_route(self, message: Message, map: ShardMap) -> None:
        if (route := route_in(message.fields, "route")) is None or route.job != map.job:
            return
        shard, name = self._links.shard, own_name(map.job)
        if name not in shard.jobs and not self._named(name):  # Else it would hide that job.
            try:
                shard.forwards.keep(Forward(route))
            except errors.StorageError as error:
                log.error("job %r: %s", name, error)

    def _named(self, name: str) -> list[JobHost]:
        return [host for host in self._hosts.values() if host.map.job == name]

    def _places_of(self, address: str) -> list[tuple[JobHost, int]]:
        return [
            (host, index)
            for host in self._hosts.values()
            for index, server in enumerate(host.map.servers)
            if server.address == address and index != host.index
        ]

    def _line_to(self, address: str) -> Line:
        if address not in self._lines:
            self._lines[address] = Line(self.endpoint, address, self)
        return self._lines[address]

    def _host_for(self, message: Message) -> JobHost | None:
        """Returns the job of another server's message, or None if it has ended."""
        uid, sender, index = (
            message.get("uid", str),
            message.get("from", int),
            message.get("to", int),
        )
        if uid in self._ended:
            return None
        host = self._hosts.get(uid)
        map = host.map if host else ShardMap.from_fields(message.fields.get("map"))
        places = range(len(map.servers))
        if map.uid != uid or sender == index or sender not in places or index not in places:
            raise WireError("a message is not from one server of its job to another")
        message.get("body", dict)
        return host or (None if map.ended else self._create(map, index))

    def _create(self, map: ShardMap, index: int) -> JobHost:
        checks.name("the job's name", map.job)
        part = None if self._stored is None else self._stored.create(map, index)
        self._start(host := JobHost(self._process, map, index, part))
        self._send_readers_on()
        return host

    def _send_readers_on(self) -> None:
        """Tells the readers that have come before their job that it has replicas."""
        names = set(self.names())
        for link in list(self._links.all) if names else ():
            session = link.session
            if session.job_name in names and session.servers and session.job is None:
                link.dismiss(became_replicated(session.job_name))

    def _start(self, host: JobHost) -> None:
        self._hosts[host.map.uid] = host
        places = host.index + 1, len(host.map.servers)
        log.info(
            "job %r has replicas, and this is its server %d of %d", own_name(host.map.job), *places
        )
        host.start()

    def _review(self, host: JobHost) -> None:
        host.note_news()
        if host.map.ended or host.is_abandoned:
            self._retire(host)

    def _retire(self, host: JobHost) -> None:
        """Forgets a job. A server that has not heard of its end is told when it next speaks."""
        uid = host.map.uid
        if self._hosts.pop(uid, None) is None:
            return
        self._ended[uid] = None
        if len(self._ended) > _ENDED_MAX:
            del self._ended[next(iter(self._ended))]
        try:
            if self._stored is not None:
                self._stored.write_ended(self._ended)
        except errors.StorageError as error:
            log.error("job %r: %s", own_name(host.map.job), error)
        for line in self._lines.values():
            line.forget(uid)
        host.close()
        self._links.collector.note_ending()
        name, forwards = host.map.job, self._links.shard.forwards
        if forwards.route_for(name) or own_name(name) in map(own_name, self.names()):
            log.info("job %r: the shards that a resize has left over are freed", own_name(name))
        else:
            log.info("job %r has ended", own_name(name))
