"""How a shard's backup gets a sum of gradients in place of its terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from wire import Array, DType


class Relay(Protocol):
    """Both copies of a replicated shard run the same code, but only the primary has the values of
    the trainers' gradients. So it alone can add them up, and the backup is handed the result."""

    @property
    def is_primary(self) -> bool: ...

    def share(self, *arrays: Array) -> None:
        """On the primary, hands over flat arrays that will never change."""

    def take(self, *kinds: tuple[DType, int | None]) -> Sequence[Array]:
        """On a backup, returns the arrays that were shared at this point, for reading only. Raises
        unless each has that dtype, and that size if one is given."""

    def may_touch(self) -> bool:
        """Lets it own the buffer of a shared array, which no pool must reuse."""
