"""Keeps a process's forwards to resized jobs in its state folder."""

from __future__ import annotations

import functools
import json

from aiops.errors import BadCheckpoint
from aiops.protocol.routes import own_name
from aiops.server.job.residence import Forward, Forwards
from aiops.server.persistence.folder import StateFolder
from aiops.server.persistence.format1 import FORWARDS, FORWARDS_FILE
from wire import WireError


def restore(forwards: Forwards, folder: StateFolder) -> None:
    """Reads them, and has each later change written."""
    file = folder.path / FORWARDS_FILE
    try:
        stored = FORWARDS.decode(json.loads(file.read_bytes())) if file.exists() else []
    except (OSError, ValueError, TypeError, LookupError, WireError) as error:
        raise BadCheckpoint(
            f"cannot read {str(file)!r} ({error}); restore it, or remove it, and name the new "
            "servers of the jobs that were resized"
        ) from None
    forwards.by_name = {own_name(each.route.job): each for each in stored}
    forwards.store = functools.partial(_write, folder)


def _write(folder: StateFolder, by_name: dict[str, Forward]) -> None:
    folder.write_json(folder.path / FORWARDS_FILE, FORWARDS.encode([*by_name.values()]))
