"""How a collective's array is cut into chunks, and how many of them may wait on a shard."""

from __future__ import annotations

import itertools

from aiops.protocol import CHUNK_BYTES

BROADCAST = "broadcast"
COLLECTIVES_MAX = 16  # In progress at once, per trainer. As many series may be open besides.
WINDOW_BYTES_MAX = 8 << 20

_WINDOW_BYTES_MIN = 2 << 20
_SHARD_BYTES = 32 << 20  # The windows of all trainers on one shard.
_STRIPE_BYTES_MIN = 64 << 10  # A smaller piece does not pay for a message of its own.
_CHUNKS_PER_SHARD = 32
_COST_BYTES_MIN = 16 << 10


def chunk_spans(size: int, itemsize: int, shards: int, bytes_before: int) -> list[slice]:
    """Cuts `size` elements into equal chunks, as many for each shard as for any other. A small
    array has fewer chunks than there are shards, and an empty one has one.

    Results trail the data by a chunk on each shard. So chunks stay a small part of all that is
    sent, which in a series includes the `bytes_before` this array.
    """
    nbytes = size * itemsize
    chunk_bytes = (bytes_before + nbytes) // (shards * _CHUNKS_PER_SHARD)
    chunk_bytes = max(2 * _STRIPE_BYTES_MIN, min(chunk_bytes, CHUNK_BYTES))
    each = -(-nbytes // (shards * chunk_bytes))
    count = max(1, min(each * shards, nbytes // _STRIPE_BYTES_MIN))
    borders = (size * chunk // count for chunk in range(count + 1))
    return [slice(start, stop) for start, stop in itertools.pairwise(borders)]


def window_bytes(trainers: int) -> int:
    """Returns how many bytes of one trainer's chunks may be unanswered on one shard."""
    return max(_WINDOW_BYTES_MIN, min(_SHARD_BYTES // trainers, WINDOW_BYTES_MAX))


def chunk_cost(nbytes: int) -> int:
    """Returns what a chunk takes of the window. A minimum bounds the number of small ones."""
    return max(nbytes, _COST_BYTES_MIN)
