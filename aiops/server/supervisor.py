"""Runs shards as child processes, which stand or fall together.

It serves the metrics too. So a shard has no thread beside its loop when it forks for a snapshot,
and one that is stuck can still be reported.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import functools
import json
import logging
import os
import re
import signal
import socket
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from aiops.errors import Error, ServerUnavailable
from aiops.spawn import STOP_SIGNALS, not_ignored

log = logging.getLogger("aiops.server")

ANSWER_SECONDS = 2.0
PING, REPORT = b"p", b"r"
_ANSWER_BYTES_MAX = 16 << 20
_LAST_WORDS_BYTES_MAX = 4096
_PR_SET_PDEATHSIG = 1


class Child:
    """A shard, and the socket on which its loop answers each byte with a line."""

    def __init__(self, index: int, pid: int, link: socket.socket, last_words: int) -> None:
        self.index, self.pid, self.link = index, pid, link
        self._last_words = last_words  # A nameless file, so that N alike errors make one line.
        self.status: int | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._question: asyncio.Task[bytes] | None = None
        self._turn = asyncio.Lock()

    async def ask(self, question: bytes, seconds: float | None = ANSWER_SECONDS) -> Any:
        """Returns the shard's answer, or None if it is late. One question is sent at a time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._turn:
                if self._question is not None:
                    await asyncio.shield(self._question)
                self._question = asyncio.create_task(self._exchange(question))
                line = await asyncio.shield(self._question)
                return json.loads(line) if line.endswith(b"\n") else None
        return None

    def terminate(self) -> None:
        if self.status is None:
            os.kill(self.pid, signal.SIGTERM)
            os.kill(self.pid, signal.SIGCONT)

    def has_ended(self) -> bool:
        if self.status is None:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if ended else None
        return self.status is not None

    def fate(self) -> str:
        status = self.status or 0
        if words := os.pread(self._last_words, _LAST_WORDS_BYTES_MAX, 0):
            return f"shard {self.index}: {words.decode(errors='replace')}"
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"shard {self.index} {how}, so the whole server has stopped"

    async def _exchange(self, question: bytes) -> bytes:
        with contextlib.suppress(OSError):
            self._streams = self._streams or await asyncio.open_connection(
                sock=self.link, limit=_ANSWER_BYTES_MAX
            )
            reader, writer = self._streams
            if not writer.is_closing():
                writer.write(question)
                return await reader.readline()
        return b""


def start(
    listeners: Sequence[socket.socket],
    private: Sequence[socket.socket],
    serve: Callable[[int, socket.socket], None],
) -> list[Child]:
    """Forks for each listener, and calls `serve(index, link)` there."""
    children: list[Child] = []
    for index, listener in enumerate(listeners):
        try:
            link, theirs = socket.socketpair()
            parent, last_words = os.getpid(), os.memfd_create("aiops last words")
            with warnings.catch_warnings(action="ignore"):  # No other thread holds a lock.
                pid = os.fork()
        except OSError as error:
            raise ServerUnavailable(f"cannot start shard {index}: {error}") from None
        if not pid:
            for other in (link, *private, *listeners[index + 1 :], *(c.link for c in children)):
                other.close()
            _be_shard(index, parent, last_words, functools.partial(serve, index, theirs))
        children.append(Child(index, pid, link, last_words))
        theirs.close()
        listener.close()
    return children


def _be_shard(index: int, parent: int, last_words: int, serve: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setsid()  # Ctrl-C is for the parent to pass on.
        if os.getppid() == parent:
            serve()
            status = 0
    except Error as error:
        os.write(last_words, str(error).encode(errors="backslashreplace"))
    except Exception:
        log.exception("shard %d failed", index)
    finally:
        os._exit(status)


async def answer(link: socket.socket, report: Callable[[], dict[str, Any]]) -> None:
    """Answers the supervisor from a shard's loop, so that a report sees no request half done."""
    reader, writer = await asyncio.open_connection(sock=link)
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while question := await reader.read(1):
            writer.write(json.dumps(question == PING or report()).encode() + b"\n")


async def supervise(children: list[Child], on_ready: Callable[[], None]) -> None:
    """Runs until a signal. If a shard ends by itself, it stops the others and raises."""
    loop, changed, signalled = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def on_signal() -> None:
        signalled.set()
        changed.set()

    async def announce() -> None:
        answers = await asyncio.gather(*(child.ask(PING, None) for child in children))
        if all(answers):
            on_ready()

    async def until(condition: Callable[[], object]) -> None:
        while not condition():
            await changed.wait()
            changed.clear()

    for stop in not_ignored(STOP_SIGNALS):
        loop.add_signal_handler(stop, on_signal)
    loop.add_signal_handler(signal.SIGCHLD, changed.set)
    announcing = asyncio.create_task(announce())
    announcing.add_done_callback(lambda _: changed.set())
    await until(
        lambda: (
            signalled.is_set()
            or any(child.has_ended() for child in children)
            or (announcing.done() and announcing.exception())
        )
    )
    announcing.cancel()
    failed = [] if signalled.is_set() else [each for each in children if each.has_ended()]
    for child in children:
        child.terminate()
    await until(lambda: all(child.has_ended() for child in children))
    if announcing.done() and not announcing.cancelled():
        announcing.result()
    # A second SIGTERM, as from systemd, can end a shard that has written its state already.
    unclean = [each for each in children if each.status not in (0, -signal.SIGTERM)]
    fates: dict[str, str] = {}  # One of each kind: another shard may have failed to save.
    for child in (*failed, *unclean):
        fates.setdefault(re.sub(r"\d+", "", child.fate()), child.fate())
    if fates:
        raise ServerUnavailable(". Also, ".join(fates.values()))
