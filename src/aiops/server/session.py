"""One client's requests: checks each, and hands it to the job. Bad ones end this session alone."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from aiops import checks, modes, protocol
from aiops.errors import Error, InvalidArgument, LimitExceeded, NonFinite, ProtocolError
from aiops.placement import BLOCK_BYTES_MAX, DISPATCHERS, Placement
from aiops.protocol import Verdict
from aiops.server.arbiter import Arbiter
from aiops.server.directory import unknown_name
from aiops.server.held import HeldGradient
from aiops.server.job import Job
from aiops.server.link import Caller, Link
from aiops.server.members import Member
from aiops.server.rounds import Commit
from aiops.server.shard import Application, Shard
from aiops.server.store import Parameter
from aiops.server.update import ROWS
from aiops.spec import INT64, Spec
from aiops.version import __version__
from wire import Array, Message, WireError
from wire.frames import Descriptor, items

_NAMES_PER_MESSAGE = 1024
_CALL_CHARACTERS_MAX = 8192
_WITHOUT_ANSWER = {"push", "push_rows", "discard", "tune", "clip", "retract"}


class Session:
    def __init__(self, shard: Shard, link: Link, stats: Callable[[], dict[str, Any]]) -> None:
        self.greeted = False
        self.job: Job | None = None
        self._shard = shard
        self._link = link
        self._shard_stats = stats
        self._job_name = ""
        self._timeout = 0.0
        self._servers: list[str] | None = None
        self._member: Member | None = None
        self._now = 0.0
        self._lent: Array | None = None

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        """The decoder refuses the message unless these match what it announced."""
        op, (dtype, count) = message.op, wanted[-1]
        if op == "push" or op == "push_rows":
            parameter = self._held(message).parameter
            dtype = dtype if dtype == parameter.sum_dtype else parameter.dtype
            if op == "push":
                return self._lend_block(parameter, message, dtype)
            rows = self._row_count(parameter, wanted)
            return np.empty(rows, INT64), np.empty(rows * parameter.width, dtype)
        if op == "assign":
            self._trainer()
            parameter = self._parameter(message)
            return self._lend_block(parameter, message, parameter.dtype)
        if op == "pull_rows":
            return (np.empty(self._row_count(self._parameter(message), wanted), INT64),)
        if op == "reduce" and dtype.itemsize * count <= protocol.CHUNK_BYTES:
            self._trainer()
            return (np.empty(count, dtype),)
        raise WireError(f"{op[:64]!r} cannot carry these tensors")

    def handle(self, message: Message, now: float) -> None:
        self._now, self._lent = now, None
        if not self.greeted and message.op != "hello":
            raise WireError("the first message must be 'hello'")
        handler = _HANDLERS.get(message.op)
        try:
            if handler is None:
                raise InvalidArgument(f"this server does not know the request {message.op[:64]!r}")
            handler(self, message)
        except MemoryError:
            self._refuse(message, LimitExceeded("the server is out of memory; add servers"))
        except Error as error:
            self._refuse(message, error)

    def end(self, now: float, why: str, level: int = logging.WARNING) -> None:
        if self._lent is not None:
            self._shard.memory.give(self._lent)
        self._lent = None
        if self.job is not None:
            self.job.links.discard(self._link)
            if self._member is not None:
                self.job.remove(self._member, now, why, level)

    def _refuse(self, message: Message, error: Error) -> None:
        if message.op in _WITHOUT_ANSWER or not self.greeted:
            raise WireError(str(error))
        self._caller(message).fail(error)

    def _hello(self, message: Message) -> None:
        if self.greeted:
            raise WireError("a second 'hello'")
        versions = items(message.fields, "versions", int)
        if protocol.VERSION not in versions:
            raise ProtocolError(
                f"the client speaks protocol versions {versions}, and this server (aiops "
                f"{__version__}) version {protocol.VERSION}; upgrade the older one"
            )
        message.get("session", str)
        self._job_name = checks.name("the job's name", message.get("job", str))
        self._timeout = checks.number(
            "timeout",
            message.fields.get("timeout"),
            positive=True,
            below=protocol.TIMEOUT_SECONDS_MAX,
        )
        self.greeted = True
        job = self._shard.jobs.get(self._job_name)
        self._caller(message).reply(
            {
                "version": protocol.VERSION,
                "software": __version__,
                "features": protocol.FEATURES,
                "server": self._shard.id,
                "incarnation": self._shard.incarnation,
                "challenge": None,
                "job": job and {"servers": job.servers, "step": job.round.step},
            }
        )

    def _join(self, message: Message) -> None:
        servers = self._servers_of(message)
        limit = protocol.WORLD_SIZE_MAX
        world_size = checks.integer("world_size", message.get("world_size", int), 1, limit)
        exists = message.fields.get("exists")
        wish = Application(
            self._job_name,
            servers,
            checks.integer("rank", message.get("rank", int), 0, world_size - 1),
            world_size,
            modes.from_fields(message.get("mode", dict)),
            self._timeout,
            None if exists is None else checks.flag("exists", exists),
        )
        caller = self._caller(message)
        if servers[0] == self._shard.id:
            self.job, self._member = self._shard.admit(wish, caller, self._now)
        else:
            ticket = message.get("ticket", dict)
            self.job, self._member = self._shard.attach(wish, ticket, caller, self._now)
        self._servers = servers
        self.job.links.add(self._link)

    def _observe(self, message: Message) -> None:
        self._servers = self._servers_of(message)
        self._caller(message).reply()

    def _leave(self, message: Message) -> None:
        self.end(self._now, "left", logging.INFO)
        self._caller(message).reply()

    def _delete_job(self, message: Message) -> None:
        job, _ = self._trainer()
        self._shard.delete(job, self._link)
        self._caller(message).reply()

    def _declare(self, message: Message) -> None:
        policy = checks.choice("dispatcher", message.fields.get("dispatcher"), DISPATCHERS)
        spec, member = Spec.from_fields(message.fields), self._trainer()[1]
        self._arbiter().directory.declare(member, spec, policy, self._caller(message))

    def _bind(self, message: Message) -> None:
        job, member = self._trainer()
        placement = Placement.from_fields(message.fields, len(job.servers))
        draft = message.get("draft", bool)
        if not 0 <= placement.id < protocol.PARAMETERS_MAX or (draft and member.rank != 0):
            raise WireError("only rank 0 binds a draft, under the id that the arbiter gave it")
        job.bind(member, placement, draft)
        self._caller(message).reply()

    def _retract(self, message: Message) -> None:
        job, member = self._trainer()
        if member.rank != 0:
            raise WireError("only rank 0 has drafts")
        job.delete_draft(message.get("param", int))

    def _publish(self, message: Message) -> None:
        self._trainer()
        self._arbiter().directory.publish(message.get("param", int))
        self._caller(message).reply()

    def _lookup(self, message: Message) -> None:
        name = checks.name("a parameter's name", message.get("name", str))
        if self._find_job() is None:
            raise unknown_name(self._job_name, name)
        self._caller(message).reply(self._arbiter().directory.find(name).to_fields())

    def _names(self, message: Message) -> None:
        names = self._arbiter().directory.names() if self._find_job() else []
        self._link.stream(
            (
                Message("names", message.request, {"names": names[at : at + _NAMES_PER_MESSAGE]})
                for at in range(0, len(names), _NAMES_PER_MESSAGE)
            ),
            8 * len(names),
        )
        self._caller(message).reply()

    def _assign(self, message: Message) -> None:
        (job, _), parameter = self._trainer(), self._parameter(message)
        (values,) = self._tensors(message, 1)
        index, draft = parameter.index_of(message.get("block", int)), message.get("draft", bool)
        try:
            if parameter.optimizer is not None and not np.isfinite(values).all():
                raise NonFinite(f"the value of {parameter.name!r} holds NaN or infinity")
            job.assign(parameter, index, values, draft)
        finally:
            self._shard.memory.give(values)
        self._caller(message).reply()

    def _pull(self, message: Message) -> None:
        parameter, request = self._parameter(message), message.request
        indices = range(len(parameter.blocks))
        self._link.stream(parameter.block_message(request, index) for index in indices)
        self._caller(message).reply()

    def _pull_rows(self, message: Message) -> None:
        parameter, (rows,) = self._parameter(message), self._tensors(message, 1)
        local = parameter.local_rows(rows)

        def answer() -> Iterator[Message]:
            yield Message("ok", message.request, {}, (parameter.gather(local),))

        self._link.stream(answer(), local.nbytes)

    def _push(self, message: Message) -> None:
        (job, member), held = self._trainer(), self._held(message)
        (values,) = self._tensors(message, 1)
        index = held.parameter.index_of(message.get("block", int))
        job.round.admit_push(member, held, index)
        held.add_block(index, values)
        member.last_push = self._now
        job.round.pushed(member, held, index)

    def _push_rows(self, message: Message) -> None:
        (job, member), held = self._trainer(), self._held(message)
        (rows, values), last = self._tensors(message, 2), message.get("last", bool)
        job.round.admit_push(member, held, ROWS)
        held.add_rows(held.parameter.local_rows(rows), values, last)
        member.last_push = self._now
        if last:
            job.round.pushed(member, held, ROWS)

    def _discard(self, message: Message) -> None:
        job, member = self._trainer()
        job.round.discard(member, self._held(message))

    def _tune(self, message: Message) -> None:
        job, member = self._trainer()
        job.propose(member, items(message.fields, "params", int), message.get("values", dict))

    def _commit(self, message: Message) -> None:
        job, member = self._trainer()
        step, skip = message.get("step", int), message.get("skip", bool)
        scale = checks.number("scale", message.fields.get("scale"), positive=True)
        sent = {}
        for entry in message.get("sent", list):
            if type(entry) is not list or [type(item) for item in entry] != [int, int, int]:
                raise WireError("a commit lists [parameter, dense pushes, sparse pushes]")
            sent[entry[0]] = entry[1], entry[2]
        if step != job.round.step:
            raise WireError(f"a commit of step {step}, but this server is at {job.round.step}")
        if job.mode.eager and (skip or scale != 1):
            raise WireError("an eager round cannot be skipped or scaled")
        if job.arbiter is None:
            verdict = Verdict.from_fields(message.get("verdict", dict))
            if verdict.step != step or member.id not in verdict.members:
                raise WireError("a commit with the verdict of another round")
            job.accept(verdict, self._now)
        job.commit(member, Commit(self._caller(message), scale, sent), skip, self._now)

    def _clip(self, message: Message) -> None:
        job, squared = self._trainer()[0], message.get("squared", float)
        if squared < 0:
            raise WireError("a squared norm cannot be negative")
        if message.get("step", int) == job.round.step:  # Else another trainer was quicker.
            job.round.clip(squared)

    def _meet(self, message: Message) -> None:
        member, name, call = self._trainer()[1], message.get("name", str), message.get("call", str)
        root = None if message.fields.get("root") is None else message.get("root", int)
        if len(name) + len(call) > _CALL_CHARACTERS_MAX:
            raise WireError("the description of a collective is too long")
        self._arbiter().meetings.arrive(member, name, call, root, self._caller(message))

    def _reduce(self, message: Message) -> None:
        job, member = self._trainer()
        job.reductions.add(
            member,
            (message.get("ticket", int), message.get("chunk", int)),
            message.get("op", str),
            items(message.fields, "members", int),
            message.tensors[0] if message.tensors else None,
            self._caller(message),
        )

    def _stats(self, message: Message) -> None:
        job = self._find_job()
        parameters = job.parameters.values() if job else ()
        job_stats = {
            "step": job.round.step if job else 0,
            "ranks": [member.rank for member in job.roster] if job else [],
            "blocks": sum(len(parameter.blocks) for parameter in parameters),
            "weight_bytes": sum(parameter.values.nbytes for parameter in parameters),
            "stored_bytes": sum(parameter.nbytes for parameter in parameters),
        }
        self._caller(message).reply({**job_stats, "server": self._shard_stats()})

    def _caller(self, message: Message) -> Caller:
        return Caller(self._link, message.request, self._now + self._timeout)

    def _servers_of(self, message: Message) -> list[str]:
        servers = items(message.fields, "servers", str)
        if self._servers is not None:
            raise WireError("a session joins only once")
        if self._shard.id not in servers or servers != sorted(set(servers)):
            raise WireError("'servers' must be distinct ids in rising order, with this server's")
        if len(servers) > protocol.SERVERS_MAX or max(map(len, servers)) > 64:
            raise WireError(f"a job has at most {protocol.SERVERS_MAX} servers")
        return servers

    def _find_job(self) -> Job | None:
        """A readonly client may come before its job does."""
        if self._servers is None:
            raise WireError("'join' or 'observe' must come first")
        if self.job is None:
            self.job = self._shard.find(self._job_name, self._servers)
            if self.job is not None:
                self.job.links.add(self._link)
        return self.job

    def _trainer(self) -> tuple[Job, Member]:
        job, member = self.job, self._member
        if job is None or member is None or not member.present or job.is_joining(member):
            raise WireError("only a trainer that has joined may ask this")
        return job, member

    def _arbiter(self) -> Arbiter:
        if self.job is None or self.job.arbiter is None:
            raise WireError("only the server with the lowest id answers this")
        return self.job.arbiter

    def _parameter(self, message: Message) -> Parameter:
        job, param = self._find_job(), message.get("param", int)
        if job is None or param not in job.parameters:
            raise WireError(f"parameter {param} is not on this server")
        return job.parameters[param]

    def _held(self, message: Message) -> HeldGradient:
        param = message.get("param", int)
        held = self._member.gradients.get(param) if self._member else None
        if held is None:
            raise WireError(f"this session has not bound parameter {param} with an optimizer")
        return held

    def _lend_block(self, parameter: Parameter, message: Message, dtype: Any) -> tuple[Array]:
        size = parameter.block_values[parameter.index_of(message.get("block", int))].size
        self._lent = self._shard.memory.take(dtype, size)
        return (self._lent,)

    @staticmethod
    def _row_count(parameter: Parameter, wanted: list[Descriptor]) -> int:
        rows = wanted[0][1]
        if rows * parameter.width * parameter.dtype.itemsize > BLOCK_BYTES_MAX:
            raise WireError(f"{rows} rows in one message: the limit is {BLOCK_BYTES_MAX} bytes")
        return rows

    @staticmethod
    def _tensors(message: Message, count: int) -> Sequence[Array]:
        if len(message.tensors) != count:
            raise WireError(f"{message.op!r} takes {count} tensors, got {len(message.tensors)}")
        return message.tensors


_HANDLERS: dict[str, Callable[[Session, Message], None]] = {
    handler.__name__.removeprefix("_"): handler
    for handler in (
        *(Session._hello, Session._join, Session._observe, Session._leave, Session._delete_job),
        *(Session._declare, Session._bind, Session._publish, Session._lookup, Session._names),
        *(Session._assign, Session._pull, Session._pull_rows, Session._stats, Session._retract),
        *(Session._push, Session._push_rows, Session._discard, Session._tune),
        *(Session._commit, Session._clip, Session._meet, Session._reduce),
    )
}
