"""Tells whether this process is about to run out of file descriptors."""

from __future__ import annotations

import errno
import os
import resource


def can_open(count: int) -> bool:
    """Says whether so many more files could be open at once. It finds out by opening them."""
    opened: list[int] = []
    try:
        while len(opened) < count:
            opened.append(os.dup(opened[0]) if opened else os.open("/", os.O_PATH))
    except OSError as error:
        return error.errno not in (errno.EMFILE, errno.ENFILE)
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return True


def shortage(who: str) -> str:
    """Describes running out, with the limit and the way out."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        f"{who} has run out of file descriptors: its limit is {limit} open files; close some "
        "clients, or start it with a higher `ulimit -n`"
    )
