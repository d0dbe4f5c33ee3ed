"""When a primary tries again to make a backup on a server where that has failed."""

from __future__ import annotations

from collections.abc import Callable

from aiops.server.replication.bond import Bond
from aiops.server.replication.ports import Pipe, PipeEnd
from wire import Message

ROOM = "room"
_PROBE_SECONDS, _ANSWER_SECONDS = 1.0, 3.0
_PAUSE_SECONDS_MAX = 60.0


class Retry:
    """A try costs a fork, a pause, and every mirror a whole copy. So the server is first asked
    whether it has room, and tries that fail in spite of that become rarer."""

    def __init__(self, open_probe: Callable[[PipeEnd], Pipe]) -> None:
        self.is_due = False
        self._open_probe = open_probe
        self._probe: Bond | None = None
        self._seconds_left, self._pause_seconds = 0.0, _PROBE_SECONDS

    def note_failure(self) -> None:
        self.is_due, self._seconds_left = False, self._pause_seconds
        self._pause_seconds = min(2 * self._pause_seconds, _PAUSE_SECONDS_MAX)

    def age(self, seconds: float, is_wanted: Callable[[], bool]) -> None:
        self._seconds_left -= seconds
        if self.is_due or self._seconds_left > 0:
            return
        self.close()
        if is_wanted():
            self._probe, self._seconds_left = Bond(self), _ANSWER_SECONDS
            self._probe.pipe = self._open_probe(self._probe)
            self._probe.flush()

    def close(self) -> None:
        if self._probe is not None:
            self._probe.close()
        self._probe, self._seconds_left = None, _PROBE_SECONDS

    def receive(self, message: Message) -> None:
        self.is_due = message.get("enough", bool)
        self.close()

    def after_read(self) -> None:
        return

    def closed(self) -> None:
        self.close()


class Probed:
    """The other end of a probe. The primary closes the pipe once it has the answer."""

    def __init__(self, pipe: Pipe, has_room: bool) -> None:
        pipe.send(Message(ROOM, 0, {"enough": has_room}))
        pipe.flush()

    def receive(self, message: Message) -> None:
        return

    def after_read(self) -> None:
        return

    def closed(self) -> None:
        return
