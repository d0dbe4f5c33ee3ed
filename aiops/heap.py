"""Keeps the buffers of one step's rows from being faulted in again at the next."""

from __future__ import annotations

import numpy as np

_KEPT_BYTES = 16 << 20


def keep_freed_buffers() -> None:
    """glibc keeps up to twice as much free memory as the largest block that it has unmapped, and
    by itself settles at less than a step frees at once. This block is never touched."""
    np.empty(_KEPT_BYTES, np.uint8)
