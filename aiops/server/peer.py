"""A new connection, until it has proved the token and has opened or resumed a session."""

from __future__ import annotations

import logging
import secrets
import ssl
from collections.abc import Sequence
from typing import Any, Protocol

from aiops import errors
from aiops.dialing import descriptors
from aiops.protocol import RESUME, UNSOLICITED
from aiops.protocol.access import NONCE_BYTES, TOKEN_VARIABLE, Challenge
from aiops.server.links import Links, ResumableLink
from aiops.server.policy import GREETING_BYTES_MAX, GREETING_SECONDS, GREETINGS_MAX, Policy
from aiops.server.replication.links import admit
from aiops.server.replication.registry import Registry
from aiops.server.requests.joining import lost_session, require_version
from wire import Array, Connection, Message, Receiver, TlsConnection, WireError
from wire.connection import TlsExpected
from wire.frames import Descriptor

log = logging.getLogger("aiops.server")

_FAREWELL_SECONDS = 1.0
_SPARE_DESCRIPTORS = 24  # For sessions that resume, for refusals, and for the state folder.


class _Link(Receiver, Protocol):
    """What takes a connection over: a session's link, or that of another server."""

    def attach(self, connection: Connection) -> None: ...

    def after_read(self) -> None: ...

    def expel(self, error: errors.Error, why: str) -> None: ...

    def lose(self, connection: Connection) -> None: ...


class Peers:
    """A shard's connections."""

    def __init__(self, policy: Policy, links: Links, registry: Registry) -> None:
        self.policy, self.links, self.registry = policy, links, registry
        self.all: set[Peer] = set()  # But for other servers, once they have said so.
        self.of_copies: set[Peer] = set()  # Those in a session with a shard of a replicated job.
        self.greeting: dict[Peer, None] = {}  # Those without a session, oldest first.
        self.closed_bytes_sent = self.closed_bytes_received = 0

    def add(self, peer: Peer) -> None:
        """Takes a new connection. If too many have no session yet, the oldest of those is closed:
        a real client is through in a few round trips."""
        if len(self.greeting) >= GREETINGS_MAX:
            self.turn_away_oldest(f"{GREETINGS_MAX} others are connecting")
        self.all.add(peer)
        self.greeting[peer] = None

    def turn_away_oldest(self, why: str) -> None:
        """Closes the connection that has been without a session for longest, if there is one."""
        if self.greeting:
            del self.greeting[oldest := next(iter(self.greeting))]
            oldest.turn_away(why)

    def require_room_for_session(self) -> None:
        if len(self.links.all) + len(self.of_copies) >= (limit := self.policy.connections_max):
            raise errors.LimitExceeded(
                f"this server has {limit} connections already, which is its limit; close some "
                "clients, or raise its --max-connections"
            )
        # Other peers without a session have two each, which they give up when those are needed.
        if not descriptors.can_open(_SPARE_DESCRIPTORS - 2 * (len(self.greeting) - 1)):
            raise errors.LimitExceeded(descriptors.shortage("this server"))

    def remove(self, peer: Peer) -> None:
        self.greeting.pop(peer, None)
        self.of_copies.discard(peer)
        self.links.collector.note_ending()
        if peer in self.all:
            self.all.remove(peer)
            self.closed_bytes_sent += peer.connection.bytes_sent
            self.closed_bytes_received += peer.connection.bytes_received


class Peer:
    """The other end of one connection. It answers the handshake, and then hands the connection
    to the session's link. With an `objection`, it refuses the peer with those words."""

    def __init__(self, peers: Peers, objection: str | None) -> None:
        tls = peers.policy.tls
        self.connection = Connection(self) if tls is None else TlsConnection(self, tls)
        self.connection.decoder.frame_bytes_max = GREETING_BYTES_MAX
        self._peers, self._objection = peers, objection
        self._link: _Link | None = None
        self._challenge: Challenge | None = None
        self._proved = False
        self._refused = self._admitted = self._gone = False
        self._seconds_left = GREETING_SECONDS

    def connected(self) -> None:
        self._peers.add(self)

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        raise WireError("the first message must be 'hello', which carries no tensors")

    def deliver(self, message: Message) -> None:
        if not self._refused:
            try:
                self._admit(message)
            except errors.Error as error:
                self._refuse(error)

    def after_read(self) -> None:
        if self._link is not None:
            self._link.after_read()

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
            if self._link is None:
                self._refuse(reason)
            else:
                log.warning("closing the connection of %s: %s", self.connection.peer, error)
                self._link.expel(reason, "broke the protocol")

    def disconnected(self) -> None:
        self._gone = True
        self._peers.remove(self)
        if self._link is not None:
            self._link.lose(self.connection)

    def age(self, seconds: float) -> None:
        self._seconds_left -= seconds
        if self._seconds_left <= 0:
            self.turn_away(f"no greeting came within {GREETING_SECONDS:g} s")

    def turn_away(self, why: str) -> None:
        """Closes the connection at once, with an error that makes a real client try again."""
        if not self._refused:
            self._say("error", UNSOLICITED, errors.to_fields(errors.ServerUnavailable(why)))
        self.connection.abort()

    def _admit(self, message: Message) -> None:
        token, challenge = self._peers.policy.token, self._challenge
        if self._admitted:
            raise WireError("a message came before the answer to the greeting")
        if self._objection is not None:
            raise errors.AccessDenied(self._objection)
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
        elif message.op == "peer":
            require_version(message)
            self._peers.all.discard(self)
            self._enter(*self._peers.registry.welcome(message))
        elif message.op in ("hello", "resume") and message.fields.get("shard") is not None:
            self._reach_copy(message)
        elif message.op == "resume":
            self._resume(message)
        else:
            self._open(message)

    def _open(self, hello: Message) -> None:
        links, features = self._peers.links, hello.fields.get("features")
        self._peers.require_room_for_session()
        resumable = type(features) is list and RESUME in features
        link = ResumableLink(links, hello.get("session", str) if resumable else None)
        if link.id in links.resumable:
            raise WireError("another session has this id")
        shared = link.share(hello.fields.get("memory"), self.connection.peer)
        answer = link.greet(hello)
        answer.fields |= shared
        self._enter(link, answer)

    def _resume(self, request: Message) -> None:
        require_version(request)
        links = self._peers.links
        if (link := links.resumable.get(request.get("session", str))) is None:
            raise lost_session(links.shard, request, links.grace_seconds)
        received = link.rewind(request.get("attempt", int), request.get("received", int))
        log.info("%s resumed its session", self.connection.peer)
        shared = link.share(request.fields.get("memory"), self.connection.peer)
        answer = {"received": received, "incarnation": links.shard.incarnation, **shared}
        self._enter(link, Message("ok", request.request, answer))

    def _reach_copy(self, greeting: Message) -> None:
        """Hands a greeting to the primary of a replicated shard, which may answer it later."""
        require_version(greeting)
        registry = self._peers.registry
        if greeting.op == "hello":
            self._peers.require_room_for_session()
        self._admitted = True
        try:
            admit(registry.primary_for(greeting), greeting, self._enter_copy)
        except errors.ServerUnavailable as error:
            self._refuse(error, registry.directions_for(greeting))

    def _enter_copy(self, link: _Link, answer: Message) -> None:
        if self._refused:
            self.connection.abort()
        self._enter(link, answer)
        if self._gone:
            link.lose(self.connection)
        else:
            self._peers.of_copies.add(self)

    def _enter(self, link: _Link, answer: Message) -> None:
        self._link = self.connection.decoder.receiver = link
        self._peers.greeting.pop(self, None)
        self.connection.decoder.frame_bytes_max = None
        self.connection.outbox.put(answer)
        link.attach(self.connection)

    def _refuse(self, error: errors.Error, directions: dict[str, Any] | None = None) -> None:
        if not self._refused:
            self._refused = True
            # During a failover, each client asks many times a second.
            level = logging.WARNING if directions is None else logging.DEBUG
            log.log(level, "refused %s: %s", self.connection.peer, error)
            self._say("error", UNSOLICITED, errors.to_fields(error) | (directions or {}))
            self.connection.close(_FAREWELL_SECONDS)

    def _say(self, op: str, request: int, fields: dict[str, Any]) -> None:
        self.connection.outbox.put(Message(op, request, fields))
        self.connection.flush()
