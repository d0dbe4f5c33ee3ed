"""Makes a state folder private to its owner."""

from __future__ import annotations

import contextlib
import logging
import re
import stat
from pathlib import Path

log = logging.getLogger("aiops.server")

_OURS = re.compile(
    r"job-[0-9a-f]{32}|shard-[0-9]+|sessions|replicated"
    r"|(server|shards|forwards)\.(json(\.tmp)?|lock)"
)
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(folder: Path) -> None:
    """Takes every right of other users from what a server keeps in `folder`.

    The folder itself is left as it is if it serves other things too, as /tmp or a home does.
    """
    entries = [entry for entry in folder.iterdir() if entry.name != "lost+found"]
    ours = [entry for entry in entries if _OURS.fullmatch(entry.name)]
    # A sticky folder is meant for all users, even while it is empty.
    if len(ours) == len(entries) and not folder.stat().st_mode & stat.S_ISVTX:
        with contextlib.suppress(OSError):  # A volume's top often belongs to root.
            _restrict(folder)
    for entry in ours:
        try:
            _restrict(entry)
            if not entry.is_symlink():
                for inner in entry.rglob("*"):
                    _restrict(inner)
        except OSError as error:
            log.warning("cannot make %r private: %s", str(entry), error.strerror)


def _restrict(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # A server that is stopping has removed it.
        if (mode := path.lstat().st_mode) & _OTHERS and not stat.S_ISLNK(mode):
            path.chmod(stat.S_IMODE(mode) & ~_OTHERS)
