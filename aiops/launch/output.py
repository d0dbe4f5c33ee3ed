"""Merges the trainers' output, with each line marked by its rank. Bytes pass unchanged."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

# Takes a rank, and a piece of its output that is one line, or part of one.
Sink = Callable[[int, bytes], None]


@dataclass
class _Cursor:
    """Remembers which trainer left a stream's last line unfinished."""

    owner: object = None
    returned: bool = False  # It ended in a carriage return, so the next piece draws over it.


def prefixed_streams() -> tuple[Sink, Sink]:
    """Returns sinks that write to standard output and standard error, with the rank in front."""
    cursor = _Cursor()
    other = cursor if _same_file(sys.stdout, sys.stderr) else _Cursor()
    return _prefixed(sys.stdout, cursor), _prefixed(sys.stderr, other)


def _prefixed(stream: TextIO, cursor: _Cursor) -> Sink:
    def write(rank: int, piece: bytes) -> None:
        writer, prefix, returns = (stream, rank), b"[%d] " % rank, piece.endswith(b"\r")
        if cursor.owner == writer:
            lead = prefix if cursor.returned and piece.strip(b"\r\n") else b""
        elif cursor.owner is None or (cursor.returned and returns):  # Progress bars share a line.
            lead = prefix
        else:
            lead = b"\n" + prefix
        cursor.owner, cursor.returned = None if piece.endswith(b"\n") else writer, returns
        _write(stream, lead + piece)

    return write


def _write(stream: TextIO, data: bytes) -> None:
    stream.flush()
    if hasattr(stream, "buffer"):
        stream.buffer.write(data)
    else:  # A notebook's, for example.
        stream.write(data.decode(errors="replace"))
    stream.flush()


def _same_file(one: TextIO, other: TextIO) -> bool:
    try:
        return os.path.sameopenfile(one.fileno(), other.fileno())
    except (OSError, AttributeError):
        return one is other
