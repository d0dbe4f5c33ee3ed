"""Groups a shard's blocks into buckets: what one message carries, and one kernel call updates."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from aiops.kernels import blocks as kernel
from aiops.kernels import rules
from aiops.optim import Optimizer
from aiops.protocol.placement import PACK_BYTES, PACK_PARAMETERS_MAX, RUN_BYTES
from aiops.protocol.spec import INT64, sum_dtype
from aiops.server.store.parameter import Block, Parameter
from wire import Array, DType, Message, WireError
from wire.dtypes import address_of
from wire.frames import field, items

_ROW = struct.Struct(f"={kernel.COLUMNS}q")
_PARAM, _SIZE, _VALUES = attrgetter("param"), attrgetter("size"), attrgetter("values")


class Bucket:
    """Blocks of one dtype, which travel end to end in one tensor.

    A *run* is consecutive blocks of one parameter, so its `view` is a slice of the weights.
    A *pack* is several small parameters, and has no view.
    """

    __slots__ = ("blocks", "dtype", "params", "size", "sizes", "sum_dtype", "view")

    def __init__(self, blocks: list[Block], view: Array | None) -> None:
        self.blocks, self.view = blocks, view
        self.params: list[int] = [*map(_PARAM, blocks)] if view is None else [blocks[0].param]
        self.sizes: list[int] = [*map(_SIZE, blocks)]
        self.size = sum(self.sizes)
        self.dtype: DType = blocks[0].values.dtype
        self.sum_dtype = sum_dtype(self.dtype)

    @property
    def priority(self) -> int:
        return self.blocks[0].priority

    def offsets(self) -> Iterable[int]:
        """Returns where each block begins in the tensor, and then where the last one ends."""
        return itertools.accumulate(self.sizes, initial=0)

    def message(self, request: int, room: Array | None = None) -> Message:
        """Returns the weights: a run's as a view, and a pack's as a copy, in `room` if given."""
        if self.view is not None:
            fields: dict[str, Any] = {"param": self.params[0], "block": self.blocks[0].number}
            if len(self.blocks) > 1:
                fields["count"] = len(self.blocks)
            return Message("values", request, fields, (self.view,))
        values = np.concatenate([*map(_VALUES, self.blocks)], out=room)
        return Message("values", request, {"params": self.params, "sizes": self.sizes}, (values,))


class StepPlan:
    """Makes a shard's buckets, and lists where their blocks lie for the kernel. Nothing here makes
    a call for each block, so that one more small parameter costs next to nothing."""

    def __init__(self, parameters: Mapping[int, Parameter]) -> None:
        self._parameters = parameters
        # For each set of state arrays, the mark of the blocks whose rows list those, up to date.
        self._marks: dict[tuple[str | None, ...], object] = {}

    def named(self, fields: dict[str, Any]) -> Bucket:
        """Returns the bucket that a message names."""
        if "params" in fields:
            return self._pack_of(items(fields, "params", int))
        if (parameter := self._parameters.get(param := field(fields, "param", int))) is None:
            raise WireError(f"parameter {param} is not on this server")
        first = parameter.index_of(number := field(fields, "block", int))
        count = field(fields, "count", int) if "count" in fields else 1
        blocks = parameter.blocks[first : first + max(count, 0)]
        if not 0 < count == len(blocks) or blocks[-1].number != number + count - 1:
            raise WireError(
                f"this server has no {count} blocks of {parameter.name!r} from block {number} on"
            )
        run = self._run(blocks)
        if count > 1 and run.size * run.dtype.itemsize > RUN_BYTES:
            raise WireError(f"a run of {count} blocks exceeds the limit of {RUN_BYTES} bytes")
        return run

    def cut(self, blocks: list[Block]) -> list[Bucket]:
        """Returns as few buckets as these blocks fit. Each parameter's must be in order."""
        small: dict[DType, list[Block]] = {}
        large: dict[int, list[int]] = {}
        for block in blocks:
            if block.small:
                small.setdefault(block.values.dtype, []).append(block)
            else:
                large.setdefault(block.param, []).append(block.number)
        buckets = []
        for dtype, waiting in small.items():
            start, size, most = 0, 0, PACK_BYTES // dtype.itemsize
            for at, block in enumerate(waiting):
                if size + block.size > most or at - start == PACK_PARAMETERS_MAX:
                    buckets.append(self._pack(waiting[start:at]))
                    start, size = at, 0
                size += block.size
            buckets.append(self._pack(waiting[start:]))
        for param, numbers in large.items():
            parameter = self._parameters[param]
            for number, count in parameter.placement.runs(numbers):
                first = parameter.index_of(number)
                buckets.append(self._run(parameter.blocks[first : first + count]))
        return buckets

    def part(self, bucket: Bucket, blocks: list[Block]) -> list[Bucket]:
        """Does `cut()` for some or all of a bucket's blocks."""
        return [bucket] if len(blocks) == len(bucket.blocks) else self.cut(blocks)

    def table(self, bucket: Bucket, optimizer: Optimizer) -> Array:
        """Returns the bucket as `update_blocks()` takes it, which holds until `outdate()`."""
        slots = rules.slots(optimizer)
        mark = self._marks.get(slots) or self._marks.setdefault(slots, object())
        rows = bytearray()
        for block in bucket.blocks:
            if block.mark is not mark:
                self._list(self._parameters[block.param], optimizer, mark)
                assert block.mark is mark  # Else its parameter is gone, and so are its arrays.
            rows += block.row
        return np.ndarray((len(bucket.blocks), kernel.COLUMNS), INT64, rows)

    def next_step(self, block: Block) -> int:
        step: int = self._parameters[block.param].state.steps.item(block.index)
        return step + 1

    def outdate(self) -> None:
        """Notes that a parameter may have other arrays now."""
        self._marks.clear()

    def _list(self, parameter: Parameter, optimizer: Optimizer, mark: object) -> None:
        state = parameter.state
        arrays = parameter.values, parameter.master, *state.arrays(optimizer)
        starts = [(address_of(each), each.itemsize) if each.size else (0, 0) for each in arrays]
        steps = address_of(state.steps)
        for block, at in zip(parameter.blocks, parameter.starts.tolist(), strict=False):
            addresses = [start + at * itemsize for start, itemsize in starts]
            block.row = _ROW.pack(block.size, *addresses, steps + block.index * INT64.itemsize)
            block.mark = mark

    def _run(self, blocks: list[Block]) -> Bucket:
        first = blocks[0]
        if len(blocks) == 1:
            return Bucket(blocks, first.values)
        parameter = self._parameters[first.param]
        return Bucket(blocks, parameter.values[parameter.local_span(first.index, len(blocks))])

    def _pack(self, blocks: list[Block]) -> Bucket:
        return Bucket(blocks, blocks[0].values if len(blocks) == 1 else None)

    def _pack_of(self, params: list[int]) -> Bucket:
        if not 0 < len(set(params)) == len(params) <= PACK_PARAMETERS_MAX:
            raise WireError(f"a pack has 1 to {PACK_PARAMETERS_MAX} parameters, each once")
        blocks: list[Block] = []
        for param in params:
            if (parameter := self._parameters.get(param)) is None:
                raise WireError(f"parameter {param} is not on this server")
            block = parameter.blocks[0]
            if not block.small or (blocks and parameter.dtype != blocks[0].values.dtype):
                raise WireError(f"{parameter.name!r} is too large for a pack, or of another dtype")
            blocks.append(block)
        pack = self._pack(blocks)
        if pack.size * pack.dtype.itemsize > PACK_BYTES:
            raise WireError(f"a pack exceeds the limit of {PACK_BYTES} bytes")
        return pack
