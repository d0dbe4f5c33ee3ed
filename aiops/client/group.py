"""Collectives and messages among fixed ranks, which travel while the caller goes on."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from aiops import checks, errors
from aiops.client import exiting, routes
from aiops.client.callbacks import Callbacks
from aiops.client.channel import Call, Channel
from aiops.client.chunks import Windows
from aiops.client.cluster import Cluster
from aiops.client.routes import Leg, Route
from aiops.client.transfers import Transfers
from aiops.client.waiting import run_blocking
from aiops.errors import ClientClosed, Error, InvalidArgument, MemberLost, Timeout
from aiops.protocol import TIMEOUT_SECONDS_MAX
from aiops.protocol.collectives import window_bytes
from wire import Message

_LEAVE_SECONDS = 2.0
_GIVE_UP_SECONDS = 0.5
_QUIET_SECONDS = 1.0
_TAG_MAX = (1 << 63) - 1


class Pending:
    """A collective or message that is under way. Until `wait()` returns, its sources may not be
    written, and its targets neither read nor written."""

    def __init__(self, group: Group, call: str, legs: list[Leg]) -> None:
        self.sender: int | None = None  # Of a message, once it has been paired.
        self._group, self._call, self._legs = group, call, legs
        self._chunks_left = 0
        self._awaited: str | None = None  # Who has yet to come for a message's other side.
        self._error: Error | None = None
        self._ended = threading.Event()
        self._callbacks: list[Callable[[], object]] = []
        self._finishing = threading.Lock()

    @property
    def ended(self) -> bool:
        """Whether `wait()` would return or raise at once."""
        return self._ended.is_set()

    def on_end(self, callback: Callable[[], object]) -> None:
        """Has `callback()` called on a thread where it may block, or at once if this has ended."""
        with self._group._lock:
            if not self.ended:
                self._callbacks.append(callback)
                return
        callback()

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the targets are whole, also for the caller's stream on a GPU. If `timeout`
        runs out, it raises `Timeout`, and can be called again."""
        seconds = self._group.timeout if timeout is None else timeout
        while not self._ended.wait(seconds):
            if timeout is not None:
                raise Timeout(f"{self._call} has not ended within {timeout:g} s; wait again")
            # The servers time all else. A message may be posted long before it is needed.
            if (awaited := self._awaited) is not None:
                waited = f"waited {seconds:g} s for {awaited}"
                self._group._fail(Timeout(f"{self._call} {waited}; check its rank and tag"))
        if self._error is not None:
            raise _anew(self._error)
        with self._finishing:
            results, self._legs = [leg.result for leg in self._legs if leg.result], []
            run_blocking(self._group._transfers.finish(results))


class _Requests(Call):
    def __init__(self, on_answer: Callable[[Channel, Message], None]) -> None:
        super().__init__()
        self._on_answer = on_answer

    def answered(self, channel: Channel, answer: Message) -> None:
        self._on_answer(channel, answer)


class Group:
    """One rank's place in a group. Get one from `aiops.connect_group()`.

    Unlike a job, it never goes on without a member. When a collective fails, so does the group,
    and all later calls raise the same error.
    """

    def __init__(self, cluster: Cluster, resources: contextlib.ExitStack) -> None:
        assert cluster.settings.rank is not None
        self.rank, self.world_size = cluster.settings.rank, cluster.settings.world_size
        self.timeout = cluster.settings.timeout  # For the calls that start from now on.
        self._cluster, self._resources = cluster, resources
        self._transfers, self._callbacks = Transfers(cluster), Callbacks()
        self._lock = threading.RLock()
        self._error: Error | None = None  # It closes the group.
        self._is_finished = False  # It is closed because its work is done.
        self._count = 0  # Of the collectives that have started.
        self._collectives: dict[Pending, None] = {}  # Those under way, in order.
        self._messages: dict[Pending, None] = {}
        self._windows = Windows[Pending]("route")
        # By whether they are of messages, which no collective may hold up.
        self._chunks = {kind: _Requests(self._chunk_answered) for kind in (True, False)}
        for requests in self._chunks.values():
            self._windows.open(requests, window_bytes(self.world_size))
        self._alarm = Call()
        for channel in cluster.channels:
            channel.request(self._alarm, "watch_group", {})
        self._keeper = threading.Thread(target=self._keep, name="aiops group", daemon=True)
        self._keeper.start()
        exiting.remember(self, self._leave)

    @property
    def is_busy(self) -> bool:
        """Whether any collective is under way."""
        return bool(self._collectives)

    def start(
        self, call: str, parts: Iterable[Route] = (), timeout: float | None = None
    ) -> Pending:
        """Starts a collective, which is a barrier if it has no routes. All ranks start theirs in
        one order, with the same text as `call`, and each names the routes that it has a part in."""
        checks.name("a collective's description", call)
        legs = [self._checked(call, route) for route in parts]
        if len({(leg.sender, leg.receiver) for leg in legs}) < len(legs):
            raise InvalidArgument(f"{call} names a route twice; start a collective for each array")
        if not any(leg.is_among_all for leg in legs):  # There the calls of all ranks are compared.
            nothing = np.empty(0, np.uint8)
            legs.append(self._checked(call, Route(None, None, nothing, nothing)))
        seconds = self._seconds(timeout)
        with self._lock:
            pending = self._begin(call, legs)
            self._collectives[pending] = None
            self._count += 1
            self._put(pending, call, self._count - 1, seconds, is_message=False)
        return pending

    def send(self, array: Any, receiver: int, tag: int = 0) -> Pending:
        """Starts a message, which ends once the receiver has taken it. Those with the same sender,
        receiver and tag keep their order."""
        receiver = checks.integer("the receiver", receiver, 0, self.world_size - 1)
        leg = self._checked("send()", Route(self.rank, receiver, source=array))
        return self._post("send", leg, self.rank, f"rank {receiver}", tag)

    def receive(self, array: Any, sender: int | None = None, tag: int = 0) -> Pending:
        """Starts to fill `array` with a message from `sender`, or with None, from any rank."""
        some_sender = (self.rank + 1) % self.world_size if sender is None else sender
        leg = self._checked("receive()", Route(some_sender, self.rank, target=array))
        peer = "any rank" if sender is None else f"rank {sender}"
        return self._post("receive", leg, None if sender is None else leg.sender, peer, tag)

    def close(self) -> None:
        """Waits for the collectives and the paired messages that are under way, and leaves."""
        self._leave(failed=False)

    def abort(self) -> None:
        """Leaves at once, which fails the group on all ranks."""
        self._leave(failed=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._leave(failed=kind is not None)

    def _checked(self, call: str, route: Route) -> Leg:
        if self._cluster.is_inherited:
            self._cluster.check()
        return routes.checked(self._transfers, call, route, self.rank, self.world_size)

    def _seconds(self, timeout: float | None) -> float:
        seconds = self.timeout if timeout is None else timeout
        return checks.number("timeout", seconds, positive=True, below=TIMEOUT_SECONDS_MAX)

    def _begin(self, call: str, legs: list[Leg]) -> Pending:
        if self._error is not None:
            raise _anew(self._error)
        self._transfers.begin([leg.result for leg in legs if leg.result])
        return Pending(self, call, legs)

    def _put(
        self, pending: Pending, call: str, number: int, seconds: float, is_message: bool
    ) -> None:
        fields = {"message": is_message, "number": number, "timeout": seconds}
        chunks = routes.cut(pending, call, pending._legs, fields, self._cluster.channels)
        pending._chunks_left = len(chunks)
        self._windows.put(self._chunks[is_message], chunks)

    def _post(self, verb: str, leg: Leg, sender: int | None, peer: str, tag: int) -> Pending:
        tag, seconds = checks.integer("tag", tag, -_TAG_MAX, _TAG_MAX), self._seconds(None)
        with self._lock:
            pending = self._begin(f"{verb}(tag={tag}) of rank {self.rank}", [leg])
            self._messages[pending], pending._awaited = None, peer
            post = _Requests(functools.partial(self._paired, pending, f"a message {tag=}", seconds))
            fields = {"sender": sender, "receiver": leg.receiver, "tag": tag}
            self._cluster.arbiter.request(post, "post", fields)
        return pending

    def _paired(
        self, pending: Pending, call: str, seconds: float, _: Channel, answer: Message
    ) -> None:
        """The arbiter numbers all messages in one order, so none waits behind a later one."""
        with self._lock:
            if self._error is not None:
                return
            pending._awaited = None
            if answer.op == "ok":
                pending.sender = pending._legs[0].sender = answer.get("sender", int)
                self._put(pending, call, answer.get("number", int), seconds, is_message=True)
            else:  # Nothing of it has moved, so the group can go on.
                self._end(pending, _error_in(answer))

    def _chunk_answered(self, channel: Channel, answer: Message) -> None:
        with self._lock:
            pending = self._windows.answered(channel, answer)
            if answer.op == "ok":
                pending._chunks_left -= 1
                if not pending._chunks_left:
                    self._end(pending, None)
            else:
                pending._error = pending._error or _error_in(answer)
                if pending in self._messages:
                    self._fail(pending._error)
            # The collectives before one that has failed may still end well.
            oldest = next(iter(self._collectives), None)
            if oldest is not None and oldest._error is not None:
                self._fail(oldest._error)

    def _end(self, pending: Pending, error: Error | None) -> None:
        self._collectives.pop(pending, None)
        self._messages.pop(pending, None)
        pending._error = error
        pending._ended.set()
        while pending._callbacks:
            self._callbacks.submit(pending._callbacks.pop(0))

    def _fail(self, error: Error) -> None:
        with self._lock:
            self._error = self._error or error
        self._cluster.monitor.notify()

    def _leave(self, failed: bool) -> None:
        if self._cluster.is_inherited:
            return
        exiting.forget(self)
        try:
            while not failed and (under_way := self._under_way()):
                under_way[-1]._ended.wait()
        finally:
            with self._lock:
                if self._error is None:
                    self._is_finished = not (failed or self._under_way())
                    self._fail(ClientClosed("this group is closed; connect again"))
            self._keeper.join()
            self._callbacks.close()

    def _under_way(self) -> list[Pending]:
        with self._lock:
            return [*self._collectives, *(each for each in self._messages if not each._awaited)]

    def _keep(self) -> None:
        """Waits for the group's end. Only once no array is touched any more do its calls raise."""
        cluster = self._cluster
        self._fail(run_blocking(self._wait_for_error()))
        error = self._error
        assert error is not None
        seconds = _LEAVE_SECONDS if self._is_finished else _GIVE_UP_SECONDS
        is_shared = isinstance(error, MemberLost | Timeout | errors.Mismatch)
        why = "left with an error" if isinstance(error, ClientClosed) else f"gave up: {error}"
        reason = error if is_shared else MemberLost(f"rank {self.rank} {why}")
        with self._resources:
            run_blocking(cluster.leave(seconds, not self._is_finished, reason))
        with self._lock:
            for pending in [*self._collectives, *self._messages]:
                self._end(pending, error)

    async def _wait_for_error(self) -> Error:
        channels, monitor = self._cluster.channels, self._cluster.monitor

        def error() -> Error | None:
            return self._error or next((each.failure for each in channels if each.failure), None)

        while not (error() or self._alarm.error):
            await monitor.wait(lambda: error() or self._alarm.error, TIMEOUT_SECONDS_MAX)
        # Results may be on their way, but a server that has died with the member sends none.
        while (found := error()) is None:
            since = time.monotonic()
            await monitor.wait(error, _QUIET_SECONDS)
            if self._alarm.error and all(c.connection.last_progress < since for c in channels):
                return self._alarm.error
        return found


def _error_in(answer: Message) -> Error:
    return errors.from_code(answer.get("code", str), answer.get("message", str))


def _anew(error: Error) -> Error:
    """Returns a copy to raise, so that the stored one gathers no frames."""
    return type(error)(*error.args)
