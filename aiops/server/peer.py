"""One connection: a stranger until it has proved the token, and opened or resumed a session."""

from __future__ import annotations

import logging
import secrets
import ssl
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiops import errors
from aiops.protocol import RESUME, UNSOLICITED
from aiops.protocol.access import NONCE_BYTES, TOKEN_VARIABLE, Challenge
from aiops.server.links import ResumableLink
from aiops.server.policy import GREETING_BYTES_MAX, GREETING_SECONDS
from wire import Array, Connection, Message, TlsConnection, WireError
from wire.connection import TlsExpected
from wire.frames import Descriptor

if TYPE_CHECKING:
    from aiops.server.service import Service

log = logging.getLogger("aiops.server")

_FAREWELL_SECONDS = 1.0


class Peer:
    def __init__(self, service: Service) -> None:
        tls = service.policy.tls
        self.connection = Connection(self) if tls is None else TlsConnection(self, tls)
        self.connection.decoder.frame_bytes_max = GREETING_BYTES_MAX
        self._service = service
        self._line: ResumableLink | None = None
        self._challenge: Challenge | None = None
        self._proved = False
        self._refused = False
        self._seconds_left = GREETING_SECONDS

    def connected(self) -> None:
        self._service.meet(self)

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        raise WireError("the first message must be 'hello', which carries no tensors")

    def deliver(self, message: Message) -> None:
        if not self._refused:
            try:
                self._admit(message)
            except errors.Error as error:
                self._refuse(error)

    def after_read(self) -> None:
        if self._line is not None:
            self._line.after_read()

    def failed(self, error: Exception) -> None:
        if isinstance(error, TlsExpected):
            self._refuse(errors.AccessDenied("this server uses TLS; pass tls= to connect()"))
        elif isinstance(error, ssl.SSLError):
            log.warning("TLS with %s failed: %s", self.connection.peer, error)
            self.connection.close(_FAREWELL_SECONDS)
        else:
            if not isinstance(error, WireError | errors.Error):
                log.error("failed to serve %s", self.connection.peer, exc_info=error)
            reason = errors.ProtocolError(f"the server closed the connection: {error}")
            if self._line is None:
                self._refuse(reason)
            else:
                log.warning("closing the connection of %s: %s", self.connection.peer, error)
                self._line.expel(reason, "broke the protocol")

    def disconnected(self) -> None:
        self._service.part(self)
        if self._line is not None:
            self._line.lose(self.connection)

    def age(self, seconds: float) -> None:
        self._seconds_left -= seconds
        if self._seconds_left <= 0:
            self.turn_away(f"no greeting came within {GREETING_SECONDS:g} s")

    def turn_away(self, why: str) -> None:
        """At once, and with an error that makes a real client try again."""
        if not self._refused:
            self._say("error", UNSOLICITED, errors.to_fields(errors.ServerUnavailable(why)))
        self.connection.abort()

    def _admit(self, message: Message) -> None:
        token, challenge = self._service.policy.token, self._challenge
        if message.op == "challenge" and challenge is None:
            if token is None:
                raise errors.AccessDenied(
                    "a token is set, but this server has none, so it cannot prove who it is; "
                    f"start it with the token, or unset {TOKEN_VARIABLE} and token= here"
                )
            nonce = secrets.token_bytes(NONCE_BYTES)
            session = message.get("session", str)
            self._challenge = Challenge(message.get("nonce", bytes), nonce, session)
            self._say("ok", message.request, {"nonce": nonce})
        elif token is not None and not self._proved:
            if message.op != "prove" or challenge is None:
                raise errors.AccessDenied(
                    f"this server asks for a token; set {TOKEN_VARIABLE}, or pass token="
                )
            if not challenge.is_met(message.get("proof", bytes), token, "client"):
                raise errors.AccessDenied(
                    f"the token is not this server's; give both the same {TOKEN_VARIABLE}, or "
                    "pass the server's as token="
                )
            self._proved = True
            self._say("ok", message.request, {"proof": challenge.proof(token, "server")})
        elif challenge is not None and message.fields.get("session") != challenge.session:
            raise errors.AccessDenied("the token was proved for another session")
        elif message.op == "resume":
            self._resume(message)
        else:
            self._open(message)

    def _open(self, hello: Message) -> None:
        service, features = self._service, hello.fields.get("features")
        if len(service.lines) >= (limit := service.policy.connections_max):
            raise errors.LimitExceeded(
                f"this server has {limit} connections already, which is its limit; close some "
                "clients, or raise its --max-connections"
            )
        resumable = type(features) is list and RESUME in features
        line = ResumableLink(service, hello.get("session", str) if resumable else None)
        if line.id in service.resumable:
            raise WireError("another session has this id")
        shared = line.share(hello.fields.get("memory"), self.connection.peer)
        answer = line.greet(hello)
        answer.fields |= shared
        self._enter(line, answer)

    def _resume(self, request: Message) -> None:
        service = self._service
        line, incarnation = (
            service.resumable.get(request.get("session", str)),
            service.shard.incarnation,
        )
        if line is None and request.get("incarnation", str) != incarnation:
            name = request.fields.get("job")
            job = service.shard.jobs.get(name) if type(name) is str else None
            if job is not None and job.last_crash is not None:
                raise errors.steps_lost(job.name, **job.last_crash)
            raise errors.ConnectionLost(
                "the server restarted, and has lost this session; connect again"
            )
        if line is None:
            raise errors.Dropped(
                "the connection was down for longer than the server keeps a session "
                f"({service.policy.grace_seconds:g} s after a break, or `timeout` of silence), "
                "and the job went on; connect again"
            )
        received = line.rewind(request.get("attempt", int), request.get("received", int))
        log.info("%s resumed its session", self.connection.peer)
        shared = line.share(request.fields.get("memory"), self.connection.peer)
        answer = {"received": received, "incarnation": incarnation, **shared}
        self._enter(line, Message("ok", request.request, answer))

    def _enter(self, line: ResumableLink, answer: Message) -> None:
        self._line = self.connection.decoder.receiver = line
        self._service.strangers.pop(self, None)
        self.connection.decoder.frame_bytes_max = None
        self.connection.outbox.put(answer)
        line.attach(self.connection)

    def _refuse(self, error: errors.Error) -> None:
        if not self._refused:
            self._refused = True
            log.warning("refused %s: %s", self.connection.peer, error)
            self._say("error", UNSOLICITED, errors.to_fields(error))
            self.connection.close(_FAREWELL_SECONDS)

    def _say(self, op: str, request: int, fields: dict[str, Any]) -> None:
        self.connection.outbox.put(Message(op, request, fields))
        self.connection.flush()
