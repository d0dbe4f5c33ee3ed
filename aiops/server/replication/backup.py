"""A copy that follows its primary's log, and acknowledges what it has run."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterable

from aiops import errors
from aiops.server.replication.bond import Bond
from aiops.server.replication.followers import ACK, REFUSED, WHOLE
from aiops.server.replication.machine import Machine
from aiops.server.replication.ports import Host
from aiops.server.replication.sums import SHARED
from aiops.server.replication.transfer import Loader
from aiops.server.store.slices import Work
from wire import Message

log = logging.getLogger("aiops.server")

_SILENCE_SECONDS = 10.0  # A primary logs the time several times a second.
_TURN_SECONDS = 0.02  # Whatever has piled up, the server's heartbeats must go on.
_ACK_SECONDS = 0.5  # A sign of life, while a long message or a snapshot comes.


class Backup:
    """With `is_new`, a snapshot comes before the log. `share()` gives the bytes of its server's
    free memory that are this copy's, and `on_whole()` is called once it could take over."""

    def __init__(
        self,
        host: Host,
        machine: Machine,
        is_new: bool,
        share: Callable[[], int],
        on_whole: Callable[[], None] = lambda: None,
    ) -> None:
        self.machine, self.is_whole, self.has_failed = machine, not is_new, False
        self.bond: Bond
        self.expected_bytes = 0  # What its primary had at the snapshot.
        self.orphaned_seconds = 0.0  # Since its pipe has closed.
        self._host, self._share, self._on_whole = host, share, on_whole
        self._loader = Loader(machine.shard) if is_new else None
        self._inbox: deque[Message] = deque()
        self._loading: Work[None] | None = None
        self._is_scheduled = False
        self._silent_seconds = self._since_ack = 0.0
        machine.relay.forward = None

    @property
    def coming_bytes(self) -> int:
        """The memory that the rest of its snapshot will take."""
        is_loading = not (self.is_whole or self.has_failed) and self.bond.is_open
        return max(0, self.expected_bytes - self.machine.memory.own_bytes) * is_loading

    def follow(self, bond: Bond, early: Iterable[Message] = ()) -> None:
        self.bond, bond.listener = bond, self
        for message in early:
            self.receive(message)
        self.after_read()

    def receive(self, message: Message) -> None:
        if message.op != ACK and not self.has_failed:  # One may be left from before a swap.
            self._inbox.append(message)

    def after_read(self) -> None:
        self._silent_seconds = 0.0
        if self._inbox and not self._is_scheduled:
            self._catch_up()

    def closed(self) -> None:
        return

    def age(self, seconds: float) -> None:
        self._silent_seconds += seconds
        self._since_ack += seconds
        if self._silent_seconds > _SILENCE_SECONDS:
            self.bond.close()
        if not self.bond.is_open:
            self.orphaned_seconds += seconds
        elif self._since_ack > _ACK_SECONDS and not self.has_failed:
            self._acknowledge()

    def refuse(self, why: str) -> None:
        """Gives up this copy. The primary closes the pipe once it has heard why."""
        self.has_failed, self.is_whole, self._loading = True, False, None
        self._inbox.clear()
        self.bond.send(Message(REFUSED, 0, {"why": why}))
        self.bond.flush()

    def stop(self) -> None:
        """Runs no more of the log. What it has not acknowledged, no client has heard of."""
        self._inbox.clear()
        self._loading = None
        self.machine.relay.clear()

    def _catch_up(self) -> None:
        was_disabled, log.disabled = log.disabled, True  # The primary has said it all.
        try:
            is_done = self._run_inbox()
        except Exception as error:
            log.disabled = was_disabled
            if not isinstance(error, errors.LimitExceeded):
                log.error("a backup is given up, and will be made anew", exc_info=error)
            self.refuse(str(error) or type(error).__name__)
            return
        finally:
            log.disabled = was_disabled
        self.machine.note()
        self._acknowledge()
        if not is_done:
            self._is_scheduled = True
            self._host.soon(self._go_on)

    def _go_on(self) -> None:
        self._is_scheduled = False
        if self._inbox or self._loading is not None:
            self._catch_up()

    def _run_inbox(self) -> bool:
        """Says whether it is through, or else has done enough for one turn."""
        machine, stop = self.machine, self._host.now() + _TURN_SECONDS
        while True:
            for _ in self._loading or ():
                return False
            self._loading = None
            if not self._inbox or self._host.now() > stop:
                return not self._inbox
            message = self._inbox.popleft()
            if self._loader is not None and message.op == WHOLE:
                self._loader.finish()
                self._loader = None
            elif self._loader is not None:
                self._loading = self._loader.loading(message)
            elif message.op == SHARED:
                machine.relay.receive(message)
            else:
                machine.run(message)
                machine.relay.require_spent()
                if not self.is_whole:  # The first entry brings the sessions.
                    self.is_whole = True
                    self._on_whole()

    def _acknowledge(self) -> None:
        self._since_ack = 0.0
        fields = {
            "position": self.machine.position,
            "whole": self.is_whole,
            "limit": self._host.memory.limit_bytes,
            "ceiling": self.machine.memory.own_bytes + self._share(),
        }
        self.bond.send(Message(ACK, 0, fields))
        self.bond.flush()
