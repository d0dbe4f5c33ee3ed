"""How a collective's array is cut into chunks, and how many of them may wait on a shard."""

from __future__ import annotations

import itertools
import secrets

from aiops.protocol import CHUNK_BYTES

# Why a trainer's `stand_by` is answered.
GATHERED, STEP_IS_DUE, STILL_BUSY = "gathered", "step", "busy"
LABEL_CHARACTERS_MAX = 32

BROADCAST = "broadcast"
COLLECTIVES_MAX = 16  # In progress at once, per trainer. As many series may be open besides.
WINDOW_BYTES_MAX = 8 << 20
CHUNK_BYTES_MIN = 128 << 10  # The least that a meeting may set as the limit.
GROUP_PREFIX = "aiops.group."  # A job whose name begins so is a group.
POSTS_MAX = 16384  # Messages of one member of a group that wait for their other side.
# NumPy's kinds of dtype that each reduction takes. That of bfloat16 is "V".
KINDS_BY_OP = {
    "mean": "fVc",
    "sum": "biufVc",
    "product": "biufVc",
    "min": "biufV",
    "max": "biufV",
    "and": "biu",
    "or": "biu",
    "xor": "biu",
}

_WINDOW_BYTES_MIN = 2 << 20
_SHARD_BYTES = 32 << 20  # The windows of all trainers on one shard.
_STRIPE_BYTES_MIN = CHUNK_BYTES_MIN // 2  # A smaller piece does not pay for a message of its own.
_CHUNK_SECONDS = 0.004
_COST_BYTES_MIN = 16 << 10


def fitting_chunk_bytes(bytes_per_second: float | None) -> int:
    """Returns the size of chunk for a connection of this rate, if that has been measured. Each
    chunk costs a message, and results trail the data by one chunk."""
    if bytes_per_second is None:
        return CHUNK_BYTES
    return max(CHUNK_BYTES_MIN, min(int(bytes_per_second * _CHUNK_SECONDS), CHUNK_BYTES))


def chunk_spans(size: int, itemsize: int, shards: int, chunk_bytes: int) -> list[slice]:
    """Cuts `size` elements into equal chunks, as many for each shard as for any other. A small
    array has fewer chunks than there are shards, and an empty one has one."""
    nbytes = size * itemsize
    each = -(-nbytes // (shards * chunk_bytes))
    count = max(1, min(each * shards, nbytes // _STRIPE_BYTES_MIN))
    borders = (size * chunk // count for chunk in range(count + 1))
    return [slice(start, stop) for start, stop in itertools.pairwise(borders)]


def route_spans(size: int, itemsize: int, shards: int) -> list[slice]:
    """Cuts an array of a group, whose ranks do not meet to agree on a size of chunk. Each shard
    gets two or more where that pays, so that results come back while the rest goes out."""
    half_a_share = -(-size * itemsize // (2 * shards))
    chunk_bytes = max(CHUNK_BYTES_MIN, min(half_a_share, CHUNK_BYTES))
    return chunk_spans(size, itemsize, shards, chunk_bytes)


def window_bytes(trainers: int) -> int:
    """Returns how many bytes of one trainer's chunks may be unanswered on one shard."""
    return max(_WINDOW_BYTES_MIN, min(_SHARD_BYTES // trainers, WINDOW_BYTES_MAX))


def chunk_cost(nbytes: int) -> int:
    """Returns what a chunk takes of the window. A minimum bounds the number of small ones."""
    return max(nbytes, _COST_BYTES_MIN)


def new_group_name() -> str:
    return GROUP_PREFIX + secrets.token_hex(12)
