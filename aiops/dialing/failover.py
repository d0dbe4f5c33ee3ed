"""Reaches a shard of a replicated job, on whichever server is its primary."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from aiops import errors
from aiops.dialing import descriptors
from aiops.dialing.dialer import WARN_AFTER_SECONDS, Dialer, DialOptions, ShardFate, connect
from aiops.dialing.handshake import Handshake
from aiops.dialing.journal import Journal
from aiops.dialing.search import Search, Whereabouts
from aiops.protocol.shard_map import ShardMap
from wire import Message
from wire.ledger import SILENCE_SECONDS
from wire.sockets import limit_unsent
from wire.tls import Stream, socket_of

log = logging.getLogger("aiops.client")

T = TypeVar("T")

_PAUSE_SECONDS = 0.02  # Between two rounds of asking.
_LONG_PAUSE_SECONDS = 0.25  # Once it has taken longer than any failover does.
_STOP_SECONDS = 2.0
_UNSENT_BYTES_MAX = 64 << 10
# Something else may have taken a dead server's port, which must not end the job.
_PASSING = errors.ServerUnavailable, errors.AccessDenied, errors.ProtocolError


class JobEnded(errors.JobDeleted, ShardFate):
    """The servers no longer know the job that the map is of."""


class ShardLost(ShardFate):
    """Both copies of a shard are gone."""


class ShardDialer(Dialer):
    """Opens a session with a shard's primary, and resumes it with that one or its successor."""

    journal: Journal

    def __init__(
        self, whereabouts: Whereabouts, shard: int, options: DialOptions, has_rounds: bool
    ) -> None:
        super().__init__(
            whereabouts.addresses[shard], dataclasses.replace(options, transport="tcp")
        )
        self.shard = shard
        self.journal = Journal(has_rounds)
        self._whereabouts = whereabouts
        self._what = f"shard {shard} of job {options.job!r}"
        self._refilling = threading.Lock()  # Held while the journal's tensors are being read.
        self._deadline = 0.0

    def give_up(self) -> None:
        """On return, a refill reads no more of the caller's arrays."""
        super().give_up()
        if self._refilling.acquire(timeout=_STOP_SECONDS):
            self._refilling.release()

    def open(self) -> Stream:
        search = Search(self._whereabouts, self.shard)
        return self._find(search, self._say_hello, errors.ServerUnavailable)

    def resume(self, cause: OSError | None, received: int) -> tuple[Stream, int]:
        before, start = self.address, time.monotonic()
        search = Search(self._whereabouts, self.shard)
        if isinstance(cause, TimeoutError):
            search.note_silent(before, start)
            start -= SILENCE_SECONDS
        attempt = functools.partial(self._try_to_resume, received)
        stream, handled = self._find(search, attempt, errors.ConnectionLost)
        if self._seconds_without_progress((received, handled)) > self._options.timeout:
            socket_of(stream).close()
            raise errors.ConnectionLost(
                f"each connection to {self._what} at {self.address} broke before it was of use; "
                "check the network, and connect again"
            )
        seconds = time.monotonic() - start
        if self.address == before:
            log.warning("%s is back at %s after %.1f s", self._what, before, seconds)
        else:
            # Only a planned exchange leaves the old primary with a copy.
            planned = cause is None and before in self._whereabouts.holders(self.shard)[1:]
            log.log(
                logging.INFO if planned else logging.WARNING,
                "%s has moved from %s to %s in %.1f s, and nothing is lost",
                *(self._what, before, self.address, seconds),
            )
        return stream, handled

    def _find(
        self, search: Search, attempt: Callable[[float], T | None], failure: type[errors.Error]
    ) -> T:
        """Asks one server after the other, until an `attempt` with it gives something."""
        timeout, start, warned = self._options.timeout, time.monotonic(), False
        self._deadline = start + timeout
        reasons: dict[str, Exception] = {}
        while True:
            for self.address in search.next_round(time.monotonic()):
                try:
                    if (found := self._try(attempt, search)) is not None:
                        return found
                except OSError as error:
                    if isinstance(error, errors.Error) and not isinstance(error, _PASSING):
                        raise
                    # A traceback would keep a refill's tensors until the next garbage collection.
                    reasons[self.address] = copy.copy(error)
                    self._require_hope(reasons)
            self.address = self._whereabouts.holders(self.shard)[0]
            if (now := time.monotonic()) > self._deadline:
                raise failure(
                    f"no server has served {self._what} for {timeout:g} s ({self._tell(reasons)}); "
                    "a majority of the job's servers must run, and reach each other"
                )
            if now - start > SILENCE_SECONDS + WARN_AFTER_SECONDS and not warned:
                warned, why = True, self._tell(reasons)
                log.warning("waiting up to %g s for %s (%s)", timeout, self._what, why)
            if self._given_up.wait(_LONG_PAUSE_SECONDS if warned else _PAUSE_SECONDS):
                raise errors.ClientClosed(f"gave up connecting to {self._what}")

    def _try(self, attempt: Callable[[float], T | None], search: Search) -> T | None:
        if self._given_up.is_set():
            raise errors.ClientClosed(f"gave up connecting to {self._what}")
        left = max(self._deadline - time.monotonic(), _LONG_PAUSE_SECONDS)
        try:
            return attempt(min(search.patience(self.address), left))
        except OSError as error:
            if isinstance(error, TimeoutError) and not isinstance(error, errors.Error):
                search.note_silent(self.address, time.monotonic())
            elif not descriptors.can_open(1):
                raise errors.LimitExceeded(descriptors.shortage("this process")) from None
            raise

    def _require_hope(self, reasons: dict[str, Exception]) -> None:
        """Raises if the servers' latest refusals show that waiting is of no use."""
        latest = [reasons.get(address) for address in self._whereabouts.addresses]
        if 2 * sum(isinstance(reason, _Unknown) for reason in latest) > len(latest):
            raise JobEnded(
                f"most of its servers no longer know job {self._options.job!r}: it was deleted, or "
                "they restarted without --state-dir; connect again"
            )
        closed = all(isinstance(reason, ConnectionRefusedError) for reason in latest)
        if closed and not self.awaits_server:
            raise errors.ConnectionLost(f"lost {self._what}: all its servers have ended")

    def _tell(self, reasons: dict[str, Exception]) -> str:
        holders = [each for each in self._whereabouts.holders(self.shard) if each in reasons]
        told = (f"{each}: {str(reasons[each]).removeprefix(f'{each}: ')}" for each in holders)
        return "; ".join(told) or "none answers"

    def _say_hello(self, seconds: float) -> Stream:
        hello = self._new_hello()
        with self._authenticated(sock := connect(self.address, seconds), seconds) as handshake:
            self.greeting = self._ask(handshake, "hello", hello)
            self.greeting.get("incarnation", str)
            self._server_uid = self._user_of(sock)
            return handshake.stream

    def _try_to_resume(self, received: int, seconds: float) -> tuple[Stream, int] | None:
        """Returns None after a refill, when the server has to be asked again."""
        with self._authenticated(sock := connect(self.address, seconds), seconds) as handshake:
            self._require_known_user(sock)
            answer = self._ask(handshake, "resume", self._new_resume(received))
            if answer.fields.get("refill") is not True:
                return handshake.stream, answer.get("received", int)
            self._refill(handshake, answer.get("received", int), seconds + SILENCE_SECONDS)
        sock.close()
        return None

    def _refill(self, handshake: Handshake, received: int, patience: float) -> None:
        """It may be gigabytes, so its time does not count while it makes progress."""
        start = time.monotonic()
        # The wait for the answer must not begin while a slow link has megabytes left to send.
        limit_unsent(socket_of(handshake.stream), _UNSENT_BYTES_MAX)
        handshake.allow(patience)
        with self._refilling:
            handshake.send(messages := self.journal.refill(received), patience)
        handshake.ask("refilled", {})
        if messages:
            self._deadline += time.monotonic() - start

    def _require_known_user(self, sock: socket.socket) -> None:
        if (uid := self._user_of(sock)) not in (None, self._server_uid, os.geteuid()):
            raise errors.AccessDenied(f"uid {uid} has taken this port")

    def _ask(self, handshake: Handshake, op: str, fields: dict[str, Any]) -> Message:
        addressed = {**fields, **self._whereabouts.name_copy(self.shard)}
        try:
            answer = handshake.ask(op, addressed)
        except errors.ServerUnavailable:
            if "map" in (refusal := handshake.refusal):  # Or it has merely turned this one away.
                if refusal.get("ended") is True:
                    raise JobEnded(f"job {self._options.job!r} was deleted") from None
                if not self._learn(refusal["map"]):
                    raise _Unknown("it does not know the job") from None
                if refusal.get("lost") is True:
                    raise self._lost() from None
            raise
        self._learn(answer.fields.get("map"))
        return answer

    def _learn(self, fields: object) -> bool:
        """Takes in a map that a server has sent, and says whether it was one of this job."""
        if fields is None or (map := ShardMap.from_fields(fields)).uid != self._whereabouts.map.uid:
            return False
        if map.ended:
            raise JobEnded(f"job {map.job!r} was deleted")
        self._whereabouts.learn(map)
        return True

    def _lost(self) -> ShardLost:
        primary, *backup = self._whereabouts.holders(self.shard)
        gone = (
            f"its primary at {primary} and its backup at {backup[0]} are both gone"
            if backup
            else f"its primary at {primary} has gone before it had a backup"
        )
        return ShardLost(
            f"{self._what} is lost: {gone}. Start those servers again if they have a --state-dir; "
            "or remove the job with `aiops jobs delete`, connect again, and load() a checkpoint"
        )


class _Unknown(errors.ServerUnavailable):
    """The server has no map of the job."""
