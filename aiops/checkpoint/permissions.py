"""Gives a file that replaces another the same permissions, as overwriting it in place would."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Permissions:
    """A file's mode, group and access control list."""

    mode: int
    group: int
    acl: bytes | None

    @classmethod
    def strictest_of(cls, paths: Iterable[Path]) -> Permissions | None:
        """Returns those of the file that allows least, or None if none of the files exists."""
        found = []
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                status, acl = path.stat(), None
                with contextlib.suppress(OSError):  # It has none, as most files.
                    acl = os.getxattr(path, _ACL)
                found.append(cls(status.st_mode & 0o777, status.st_gid, acl))
        return min(found, key=lambda each: each.mode.bit_count(), default=None)

    def give_to(self, descriptor: int) -> None:
        """Applies them to an open file. What cannot be applied errs on the private side."""
        mode = self.mode
        try:
            if os.fstat(descriptor).st_gid != self.group:
                os.fchown(descriptor, -1, self.group)
            if self.acl is not None:
                os.setxattr(descriptor, _ACL, self.acl)
            elif _ACL in _attributes(descriptor):  # Inherited from the folder.
                os.removexattr(descriptor, _ACL)
        except OSError:  # The group's bits would now count for other people than before.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        with contextlib.suppress(OSError):  # Some mounted file systems have no modes.
            os.fchmod(descriptor, mode)


def _attributes(descriptor: int) -> list[str]:
    try:
        return os.listxattr(descriptor)
    except OSError:
        return []
