"""The client's connection to one shard: numbers requests, and matches answers to them."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, cast

from aiops import errors
from aiops.client.membership import Membership
from aiops.client.tracing import ChannelObserver, Tracer
from aiops.client.waiting import Monitor
from aiops.device import DeviceSpan, Flat, Uploader
from aiops.dialing.dialer import Dialer
from aiops.protocol import UNSOLICITED
from wire import Array, Ledger, Message, ThreadedConnection, WireError
from wire.frames import LAST, Descriptor
from wire.tls import Stream

_ABANDON_SECONDS = 5.0


class Sink(Protocol):
    """Provides the arrays that an answer's tensors are received into. It is called on the receiving
    thread. If the connection breaks within a message, `destinations()` is called again for it."""

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        """Returns an array for each tensor of a message whose header has arrived."""

    def landed(self, message: Message) -> None:
        """Is called once those arrays are filled."""


class Call:
    """Requests that are awaited together, on any number of channels."""

    def __init__(self) -> None:
        self.pending: set[tuple[Channel, int]] = set()
        self.answers: dict[Channel, Message] = {}  # Each channel's latest final answer.
        self.interim: list[tuple[Channel, Message]] = []  # Answers before a final one.
        self.error: errors.Error | None = None
        self.abandoned = False
        self.runs_to_its_end = False  # Its answers land in their sinks, even if nobody waits.
        # If set, it is given the interim answers in place of `interim`, on the receiving thread.
        self.listener: Callable[[Channel, Message], None] | None = None

    def settled(self) -> bool:
        return not self.pending or self.error is not None

    def answered(self, channel: Channel, answer: Message) -> None:
        """Is called on the receiving thread with each final answer, before waiters are woken."""


_Request: TypeAlias = tuple[Call, Sink | None, Message]


class Channel:
    """The connection to one shard. Any thread may send, and each message is handled once, however
    often the connection breaks."""

    def __init__(
        self,
        dialer: Dialer,
        stream: Stream,
        monitor: Monitor,
        replicas: Mapping[int, Sink],
        packs: Sink,
        membership: Membership,
        tracer: Tracer | None,
    ) -> None:
        self.dialer = dialer
        self.observer = None if tracer is None else ChannelObserver(tracer, dialer.name)
        self._journal = dialer.journal
        ledger = self._journal or Ledger()
        if self.observer is not None:
            ledger.on_sent = self.observer.framed
        self.connection = ThreadedConnection(
            stream, self, f"aiops {self.address}", ledger, dialer.sharing
        )
        self.slots = None if dialer.sharing is None else dialer.sharing.slots
        self.failure: errors.Error | None = None
        self.answers_quickly = False
        self.blocks_landed: defaultdict[int, int] = defaultdict(int)  # In this round, by parameter.
        self.announces_blocks = False  # Whether a caller may be waiting for some.
        self.due_listener: Callable[[Channel, Message], None] | None = None  # For one round.
        self._answered = False
        self._uploader: Uploader | None = None
        self._uploader_lock = threading.Lock()
        self._monitor = monitor
        self._replicas, self._packs = replicas, packs
        self._membership = membership
        self._numbers = itertools.count(2)  # The handshake has used 1.
        self._requests: dict[int, _Request] = {}  # Those not yet answered.
        self._sink: Sink | None = None  # The sink of the message being received.
        self._landing: Call | None = None  # The call whose arrays are being written.
        self._landing_ended = threading.Condition()

    @property
    def address(self) -> str:
        """Where the shard is served. That changes with a failover."""
        return self.dialer.address

    def message(
        self, op: str, fields: dict[str, Any], tensors: Sequence[Flat] = (), tag: object = None
    ) -> Message:
        """Makes a message with the next request number. Its tensor may still be on a GPU."""
        return Message(op, next(self._numbers), fields, cast("Sequence[Array]", tensors), tag)

    def send(
        self,
        messages: Sequence[Message],
        *,
        urgent: bool = False,
        counted: bool = True,
    ) -> None:
        """Queues messages without blocking. Either each has one tensor on a GPU, which is first
        copied to the host, or none has any."""
        if self.observer is not None:
            self.observer.queued(messages, urgent, counted)
        tensors = messages[0].tensors if messages else ()
        if not tensors or not isinstance(tensors[0], DeviceSpan):
            self.connection.send(messages, urgent=urgent, counted=counted)
            return
        with self._uploader_lock:
            if self.failure is not None:
                return
            self._uploader = self._uploader or Uploader(
                f"aiops {self.address}",
                self._gpu_failed,
                self.dialer.memory.allocate if self.shares_memory else None,
            )
        for message in messages:
            staged = functools.partial(self._send_staged, message, urgent)
            slots = self.slots if message.wants_slot and self.shares_memory else None
            self._uploader.submit(cast(DeviceSpan, message.tensors[0]), message, staged, slots)

    def reorder(self, priority: Callable[[Message], int]) -> None:
        """Gives new priorities to the queued messages that have one. Those that the GPU has yet to
        produce still reach the host in the order in which they were sent."""
        if self._uploader is not None:
            for message in self._uploader.queued():
                if message.priority != LAST:
                    message.priority = priority(message)
            self._uploader.reorder(lambda message: message.priority)
        self.connection.reorder(priority)

    def withdraw(self, unwanted: Callable[[object], bool]) -> None:
        """Takes back the messages with an `unwanted` tag that have not begun to leave."""
        self.withdraw_from_gpu(unwanted)
        self.connection.withdraw(lambda message: unwanted(message.tag))
        if self._journal is not None:
            self._journal.detach(lambda message: unwanted(message.tag))
        if self.observer is not None:
            self.observer.withdrawn(unwanted)

    def withdraw_from_gpu(self, unwanted: Callable[[object], bool]) -> list[Message]:
        """Takes back and returns those of them that have not reached the host, in their order."""
        if self._uploader is None:
            return []
        messages = self._uploader.withdraw(lambda message: unwanted(message.tag))
        if self.observer is not None:
            self.observer.withdrawn(lambda tag: any(tag is each.tag for each in messages))
        return messages

    @property
    def shares_memory(self) -> bool:
        return self.dialer.sharing is not None and self.dialer.sharing.active

    @property
    def queued_bytes(self) -> int:
        staging = 0 if self._uploader is None else self._uploader.queued_bytes
        return staging + self.connection.queued_bytes

    def close(self, error: errors.Error) -> None:
        self.fail(error)
        self.dialer.give_up()
        with self._uploader_lock:
            if self._uploader is not None:
                self._uploader.close()
        if self.dialer.sharing is not None:
            self.dialer.sharing.close()
        self.connection.close(self.message("goodbye", {}))
        if self._journal is not None:
            self._journal.clear()
        if self.dialer.sharing is not None:
            self.dialer.sharing.free_slots(sink for _, sink, _ in self._requests.copy().values())

    def request(
        self,
        call: Call,
        op: str,
        fields: dict[str, Any],
        tensors: Sequence[Flat] = (),
        *,
        sink: Sink | None = None,
        urgent: bool = True,
        counted: bool = True,
        behind: Sequence[Message] = (),
    ) -> int:
        """Sends a request as part of `call`, in one go with the messages that it comes `behind`,
        and returns its number. The tensors of its answers go to `sink`."""
        message = self.message(op, fields, tensors, call)
        call.pending.add((self, message.request))
        self._requests[message.request] = call, sink, message
        if self.failure is not None:
            call.error = call.error or self.failure
        self.send((*behind, message), urgent=urgent, counted=counted)
        return message.request

    def awaits(self, request: int) -> bool:
        return request in self._requests

    def unanswered(self) -> list[tuple[Call, Message]]:
        return [(call, request) for call, _, request in self._requests.copy().values()]

    def disown(self) -> list[tuple[Call, Message]]:
        """Returns the unanswered requests, whose calls then outlast this channel."""
        unanswered, self._requests = self.unanswered(), {}
        return unanswered

    def abandon(self, call: Call) -> None:
        """Forgets an abandoned call's requests. On return, nothing more is written to its
        arrays."""
        self.withdraw(lambda tag: tag is call)
        for number, (owner, _, _) in self._requests.copy().items():
            if owner is call:
                self._requests.pop(number, None)
        with self._landing_ended:
            self._landing_ended.wait_for(lambda: self._landing is not call, _ABANDON_SECONDS)

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        if self.observer is not None:
            self.observer.arriving(message, self._request_of(message))
        if message.request == UNSOLICITED:
            is_pack = message.op == "values" and "params" in message.fields
            self._sink = self._packs if is_pack else self._replicas.get(message.get("param", int))
        else:
            # Marked before it is checked, so `abandon()` either sees the mark or is seen.
            self._landing, self._sink, _ = self._requests.get(message.request, (None, None, None))
            if self.abandons_message():
                return None
            if self._landing is not None and self._sink is None:
                raise WireError(f"unexpected tensors in {message.op!r}")
        return None if self._sink is None else self._sink.destinations(message, wanted)

    def abandons_message(self) -> bool:
        if self._landing is None or not self._landing.abandoned:
            return False
        self._end_landing()
        return True

    def deliver(self, message: Message) -> None:
        if self.observer is not None:
            self.observer.arrived(message, self._request_of(message))
        if message.tensors and self._sink is not None:
            self._sink.landed(message)
            self._end_landing()
            if message.places and self.slots is not None:
                self.slots.give_back(message.places[0][0])
            if message.request == UNSOLICITED and message.op == "values":
                fields = message.fields
                for param in fields.get("params") or (fields["param"],):
                    self.blocks_landed[param] += fields.get("count", 1)
                if self.announces_blocks:
                    self._monitor.notify()
            if message.op != "ok":
                return
        if message.request == UNSOLICITED:
            if message.op == "error":
                raise self._error_in(message)
            if message.op == "member":
                self._membership.note(message)
            elif message.op == "moving":
                self._membership.on_move()
            elif message.op == "due" and (listener := self.due_listener) is not None:
                listener(self, message)
                self._monitor.notify()
            return
        if self._journal is not None and message.op in ("ok", "error"):
            self._journal.answered(message.request)
        call, _, _ = self._requests.get(message.request, (None, None, None))
        if call is None:
            return
        if message.op == "error":
            call.error = call.error or self._error_in(message)
        if message.op == "ok" or message.op == "error":
            self._answered = True
            call.answers[self] = message
            self._requests.pop(message.request, None)
            call.pending.discard((self, message.request))
            call.answered(self, message)
        elif call.listener is not None:
            call.listener(self, message)
        else:
            call.interim.append((self, message))
        self._monitor.notify()

    def will_poll(self) -> bool:
        answered, self._answered = self._answered, False
        return answered and self.answers_quickly and not self._requests

    def frame_sent(self) -> None:
        if self.observer is not None:
            self.observer.frame_sent()
        self._monitor.notify()

    def reconnect(self, error: OSError | None, received: int) -> tuple[Stream, int]:
        self._end_landing()
        return self.dialer.resume(error, received)

    def disconnected(self, error: BaseException | None) -> None:
        self.fail(self._explain(error))
        self._end_landing()

    def fail(self, error: errors.Error) -> None:
        self.failure = self.failure or error
        for call, _, _ in self._requests.copy().values():
            call.error = call.error or self.failure
        self._monitor.notify()

    def _send_staged(
        self, message: Message, urgent: bool, copy: Array, release: Callable[[], None] | None
    ) -> None:
        if self.observer is not None:
            self.observer.copied_from_gpu(message)
        message.tensors, message.release = (copy,), release
        message.lendable = False  # Pinned pages must never be replaced.
        self.connection.send((message,), urgent=urgent)
        self._monitor.notify()

    def _request_of(self, answer: Message) -> Message | None:
        request = self._requests.get(answer.request)
        return None if request is None else request[2]

    def _gpu_failed(self, error: Exception) -> None:
        self.fail(errors.Error(f"a copy from the GPU failed: {error}"))

    def _end_landing(self) -> None:
        call, self._landing, self._sink = self._landing, None, None
        if call is not None and call.abandoned:
            with self._landing_ended:
                self._landing_ended.notify_all()

    def _error_in(self, message: Message) -> errors.Error:
        error = errors.from_code(message.get("code", str), message.get("message", str))
        if type(error) in (errors.ConnectionLost, errors.ProtocolError):
            return type(error)(f"{self.address}: {error}")
        return error

    def _explain(self, error: BaseException | None) -> errors.Error:
        if isinstance(error, errors.Error):
            return error
        if error is not None and not isinstance(error, Exception):
            return errors.ConnectionLost(f"{type(error).__name__} broke off a read")
        cause = "it closed the connection" if error is None else str(error)
        if error is None or isinstance(error, OSError):
            return errors.ConnectionLost(f"lost the server at {self.address}: {cause}")
        failure = errors.ProtocolError(f"bad answer from the server at {self.address}: {cause}")
        failure.__cause__ = error
        return failure
