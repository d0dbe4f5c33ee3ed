"""Cuts parameters into blocks, and decides which shard holds each."""

from __future__ import annotations

import bisect
import dataclasses
import hashlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from aiops.errors import InvalidArgument
from aiops.optim import Optimizer
from aiops.protocol.spec import Spec
from wire import Array, Message, WireError
from wire.frames import field

BLOCK_BYTES = 128 << 10  # The least, unless the parameter is smaller.
_BLOCK_BYTES_WANTED = 2 << 20
BLOCK_BYTES_MAX = 4 << 20
_BLOCKS_WANTED = 16  # So that even one layer's gradient keeps the links of all shards busy.
RUN_BYTES = 2 << 20  # The most that a message carries of one parameter, unless it is one block.
_RUN_SECONDS = 0.015
SMALL_PARAMETER_BYTES = 32 << 10  # Those up to this size travel in packs.
PACK_BYTES = 512 << 10
PACK_PARAMETERS_MAX = 1024
DISPATCHERS = ("balanced", "round_robin", "hash")
_OWNER = np.dtype("<u2")


def grid(spec: Spec) -> tuple[int, int]:
    """Returns the height and width of the matrix that is cut into blocks. Where the parameter has
    no rows, or they do not fit a block, each element counts as a row."""
    return (spec.shape[0], math.prod(spec.shape[1:])) if _has_rows(spec) else (_size(spec), 1)


def _size(spec: Spec) -> int:
    return math.prod(spec.shape)


def _has_rows(spec: Spec) -> bool:
    return bool(spec.shape) and math.prod(spec.shape[1:]) * spec.dtype.itemsize <= BLOCK_BYTES_MAX


def count_blocks(spec: Spec) -> int:
    """Returns the number of a parameter's blocks. It is independent of the number of servers, so
    that no result depends on that."""
    if not spec.nbytes:
        return 0
    height, width = grid(spec)
    row_bytes = width * spec.dtype.itemsize
    most = max(1, height // -(-BLOCK_BYTES // row_bytes))
    fewest = -(-height // max(1, _BLOCK_BYTES_WANTED // row_bytes))
    # Fours spread evenly over 2 or 4 shards.
    return min(most, max(_BLOCKS_WANTED, fewest + -fewest % 4))


def fitting_run_bytes(bytes_per_second: float | None) -> int:
    """Returns the size of run for a connection of this rate, if that has been measured. New weights
    trail the gradients by one run, and a commit waits behind one."""
    if bytes_per_second is None:
        return RUN_BYTES
    return max(2 * BLOCK_BYTES, min(int(bytes_per_second * _RUN_SECONDS), RUN_BYTES))


def _row_bounds(height: int, blocks: int) -> list[int]:
    return [height * block // max(blocks, 1) for block in range(blocks + 1)]


class Placement:
    """A parameter's number in its job, its blocks and their owners."""

    def __init__(self, id: int, spec: Spec, owners: Array) -> None:
        self.id = id
        self.spec = spec
        self.optimizer = spec.optimizer
        self.nbytes = spec.nbytes
        self.size = _size(spec)
        self.small = len(owners) == 1 and self.nbytes <= SMALL_PARAMETER_BYTES
        self.height, self.width = grid(spec)
        self.row_bounds = _row_bounds(self.height, len(owners))
        self.bounds = [row * self.width for row in self.row_bounds]
        self._own(owners)

    def follow(self, moved: Placement) -> None:
        """Takes the owners that a resize has given the same blocks."""
        self._own(moved.owners)

    def _own(self, owners: Array) -> None:
        self.owners = owners
        self.shards: list[int] = owners.tolist()
        self.blocks_by_shard: dict[int, list[int]] = {}
        for block, shard in enumerate(self.shards):
            self.blocks_by_shard.setdefault(shard, []).append(block)

    def redeclare(self, optimizer: Optimizer | None) -> None:
        """Takes the hyperparameters that a later run has registered."""
        self.spec, self.optimizer = dataclasses.replace(self.spec, optimizer=optimizer), optimizer

    def span(self, block: int, count: int = 1) -> slice:
        """Returns where `count` blocks from this one on lie in the flattened parameter."""
        if not 0 <= block < block + count <= len(self.owners):
            raise WireError(f"{self.spec.name!r} has no block {block}, or no {count} from there")
        return slice(self.bounds[block], self.bounds[block + count])

    def span_in(self, message: Message) -> slice:
        """Returns where the run that a message names lies in the flattened parameter."""
        count = message.get("count", int) if "count" in message.fields else 1
        return self.span(message.get("block", int), count)

    def runs(self, blocks: Iterable[int], run_bytes: int = RUN_BYTES) -> list[tuple[int, int]]:
        """Joins neighbours on one shard, as far as `run_bytes` hold them. `blocks` must rise, and
        each run is given by its first block and their number."""
        bounds, shards, most = self.bounds, self.shards, run_bytes // self.spec.dtype.itemsize
        runs: list[tuple[int, int]] = []
        first = stop = -1
        for block in blocks:
            fits = block == stop and bounds[block + 1] - bounds[first] <= most
            if fits and shards[block] == shards[first]:
                runs.pop()
            else:
                first = block
            stop = block + 1
            runs.append((first, stop - first))
        return runs

    def block_at(self, element: int) -> int:
        return bisect.bisect(self.bounds, element) - 1

    def blocks_of_rows(self, rows: Array) -> Array:
        blocks: Array = ((rows + 1) * len(self.owners) - 1) // self.height
        return blocks

    def split_rows(self, rows: Array) -> dict[int, Array | None]:
        """Returns for each shard with a block the positions in `rows` that it owns, or None for
        all."""
        if len(self.blocks_by_shard) <= 1:
            return dict.fromkeys(self.blocks_by_shard)
        owners = self.owners[self.blocks_of_rows(rows)]
        return {shard: np.flatnonzero(owners == shard) for shard in self.blocks_by_shard}

    @property
    def has_rows(self) -> bool:
        return _has_rows(self.spec)

    def require_rows(self) -> None:
        if not self.has_rows:
            raise InvalidArgument(
                f"{self.spec.name!r} has shape {self.spec.shape}, and only a parameter with rows "
                f"of at most {BLOCK_BYTES_MAX} bytes can be used by row; use the whole array"
            )

    def to_fields(self) -> dict[str, Any]:
        return {"param": self.id, "owners": self.owners.tobytes(), **self.spec.to_fields()}

    @classmethod
    def from_fields(cls, fields: dict[str, Any], shards: int) -> Placement:
        spec, packed = Spec.from_fields(fields), field(fields, "owners", bytes)
        owners = np.frombuffer(packed, _OWNER, len(packed) // _OWNER.itemsize)
        height, width = grid(spec)
        largest = -(-height // max(len(owners), 1)) * width * spec.dtype.itemsize
        blocks_fit = (0 < len(owners) <= height) if spec.nbytes else not len(owners)
        if not blocks_fit or largest > BLOCK_BYTES_MAX or owners.max(initial=0) >= shards:
            raise WireError(f"the owners of {spec.name!r} do not fit its shape and the servers")
        return cls(field(fields, "param", int), spec, owners)


class Dispatcher:
    """Deals the blocks of one job's parameters out to its shards, in *stripes* of neighbouring
    blocks. A parameter that has enough blocks gets a stripe on every shard."""

    def __init__(self, shards: int) -> None:
        self._bytes = [0] * shards
        self._blocks_placed = 0

    def place(self, id: int, spec: Spec, policy: str) -> Placement:
        blocks, shards = count_blocks(spec), len(self._bytes)
        if policy == "balanced":
            order = sorted(range(shards), key=self._bytes.__getitem__)
        else:
            first = self._blocks_placed if policy == "round_robin" else stable_hash(spec.name)
            order = [(first + turn) % shards for turn in range(shards)]
        owners: list[int] = []
        widest = max(1, RUN_BYTES * blocks // max(spec.nbytes, 1))
        while left := blocks - len(owners):
            width = max(1, min(widest, left // shards))
            owners += [shard for shard in order for _ in range(width)][:left]
        placement = Placement(id, spec, np.array(owners, _OWNER))
        self._count(placement, +1)
        return placement

    def reinstate(self, placement: Placement) -> None:
        self._count(placement, +1)

    def forget(self, placement: Placement) -> None:
        self._count(placement, -1)

    def _count(self, placement: Placement, sign: int) -> None:
        self._blocks_placed += sign * len(placement.owners)
        for block, shard in enumerate(placement.shards):
            elements = placement.bounds[block + 1] - placement.bounds[block]
            self._bytes[shard] += sign * elements * placement.spec.dtype.itemsize


def stable_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")
