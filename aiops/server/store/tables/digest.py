"""A checksum of a table's rows that adds up over any split of them, and so over shards."""

from __future__ import annotations

import numpy as np

from wire import Array

_ODD = np.uint64(0x9E3779B97F4A7C15)


def digest_of(ids: Array, values: Array) -> int:
    """Returns the sum of a hash of each row with its id, modulo 2**64. State dicts hold these."""
    weights = _mixed(np.arange(1, values.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    sums = np.einsum("ij,j->i", values.view(np.uint32), weights)
    return int(_mixed(sums ^ _mixed(ids.view(np.uint64))).sum())


def _mixed(bits: Array) -> Array:
    for _ in range(2):
        bits = (bits + _ODD) * _ODD
        bits ^= bits >> np.uint64(32)
    return bits
