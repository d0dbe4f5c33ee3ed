"""What a mirror's refresh has changed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from wire import Array


@dataclass(frozen=True, eq=False)
class Changes:
    """The way from a mirror's last step to `step`. Both mappings have an entry for each name:
    distinct ids of a table, in no order, or places along a parameter's first axis."""

    step: int
    updated: dict[str, Array]
    deleted: dict[str, Array]
    dropped: list[str]  # The names that are gone. All that they had counts as deleted.

    def _then(self, later: Changes) -> Changes:
        """Returns the changes of both, as those of one refresh."""
        updated, deleted = self.updated | later.updated, self.deleted | later.deleted
        for name in self.updated.keys() & later.updated.keys():
            new, gone = later.updated[name], later.deleted[name]
            updated[name] = np.union1d(np.setdiff1d(self.updated[name], gone), new)
            deleted[name] = np.union1d(np.setdiff1d(self.deleted[name], new), gone)
        dropped = [name for name in self.dropped if name not in later.updated] + later.dropped
        return Changes(later.step, updated, deleted, dropped)
