"""Tunes glibc's allocator, so that a step reuses the last one's memory without page faults."""

from __future__ import annotations

import numpy as np

_KEPT_BYTES = 16 << 20


def keep_freed_buffers() -> None:
    """Makes glibc keep freed memory for reuse, in place of giving it back to the system.

    glibc keeps up to twice the size of the largest block that it has unmapped, which by default is
    less than a step frees. So this allocates and frees one large block, without touching it.
    """
    np.empty(_KEPT_BYTES, np.uint8)
