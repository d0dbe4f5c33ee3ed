"""One trainer's dense gradients, from their arrival until they are applied."""

from __future__ import annotations

from collections.abc import Iterable

from aiops.kernels import arithmetic, rules
from aiops.protocol.spec import sum_dtype
from aiops.server.store.memory import Buffer, Memory
from aiops.server.store.parameter import Block, Parameter
from aiops.server.store.plan import Bucket
from wire import Array
from wire.dtypes import address_of
from wire.frames import Place


class _Push:
    """A received buffer, and where in it lie the blocks that have not been used yet."""

    __slots__ = ("buffer", "offsets")

    def __init__(self, buffer: Buffer, offsets: dict[Block, int]) -> None:
        self.buffer, self.offsets = buffer, offsets

    def values_of(self, block: Block) -> Array:
        start = self.offsets[block]
        return self.buffer.values[start : start + block.size]


class DenseGradients:
    """Keeps each block's gradient in the buffer that it came in, and gives a buffer back once all
    its blocks are used. A buffer that would stay partly unused is split, so the trainer holds no
    more than the room that is reserved for it: one gradient."""

    def __init__(self, memory: Memory) -> None:
        self.counts: dict[Block, int] = {}  # The pushes of this round.
        # By a run's first block and length: where in shared memory its new values may go.
        self.slots: dict[tuple[Block, int], list[Place]] = {}
        self._memory = memory
        self._pushes: dict[Block, _Push] = {}
        self._parameters: dict[int, Parameter] = {}
        self._room_bytes: dict[int, int] = {}
        self._narrow: set[int] = set()  # Parameters whose room is for 16-bit gradients.

    def bind(self, parameter: Parameter) -> None:
        self._parameters[parameter.id] = parameter
        self._reserve(parameter.id, parameter.values.nbytes)
        if parameter.dtype != parameter.sum_dtype:
            self._narrow.add(parameter.id)

    def unbind(self, param: int) -> None:
        self.discard(param)
        self._narrow.discard(param)
        if self._parameters.pop(param, None) is not None:
            self._memory.release(self._room_bytes.pop(param))

    def takes(self, params: Iterable[int]) -> bool:
        return all(map(self._parameters.__contains__, params))

    def has(self, param: int) -> bool:
        """Says whether some of a parameter's gradient has come in this round."""
        return not self.counts.keys().isdisjoint(self._blocks_of(param))

    def count(self, bucket: Bucket) -> None:
        counts = self.counts
        for block in bucket.blocks:
            counts[block] = counts.get(block, 0) + 1

    def add(self, bucket: Bucket, buffer: Buffer) -> None:
        """Adds a bucket's gradient to any earlier one, and takes over its buffer."""
        push = _Push(buffer, dict(zip(bucket.blocks, bucket.offsets(), strict=False)))
        if self._pushes.keys().isdisjoint(push.offsets):
            self._hold(push)
        elif (earlier := self._pushes.get(bucket.blocks[0])) and (
            earlier.offsets == push.offsets and earlier.buffer.values.size == bucket.size
        ):
            self._hold(self._sum(earlier, push))
        else:
            self._separate(bucket.blocks)
            for single in self._split(push):
                earlier = self._pushes.get(next(iter(single.offsets)))
                self._hold(single if earlier is None else self._sum(earlier, single))
        if self._narrow and self._pushes[bucket.blocks[0]].buffer.values.dtype != bucket.dtype:
            for param in self._narrow.intersection(bucket.params):
                self._narrow.remove(param)
                self._reserve(param, self._room_bytes[param])  # float32 takes twice as much.

    def keep(self, bucket: Bucket) -> None:
        """Moves what is left of a bucket in the client's memory into the server's."""
        for push in set(map(self._pushes.get, bucket.blocks)):
            if push is not None and push.buffer.owner.may_touch():
                push.buffer = self._memory.own(push.buffer)

    def take(self, blocks: list[Block], spent: list[Buffer]) -> list[int]:
        """Hands over the blocks' gradients, as a row of the kernels' `sources`. One that a client
        has taken back, as its step was cancelled, counts as not sent. The buffers that are then
        used up are added to `spent`, for `Memory.give()`."""
        addresses, last, start, stride = [], None, 0, 0
        for block in blocks:
            if (push := self._pushes.pop(block, None)) is None:
                addresses.append(0)
                continue
            if push is not last:
                last, values, start, stride = push, push.buffer.values, 0, 0
                if push.buffer.owner.may_touch():
                    start, stride = address_of(values), values.itemsize
                if stride == 2:
                    start, stride = -start, -stride
            addresses.append(start + push.offsets.pop(block) * stride)
            if not push.offsets:
                spent.append(push.buffer)
        return addresses

    def discard(self, param: int) -> None:
        blocks = self._blocks_of(param)
        for push in {*map(self._pushes.get, blocks)}:
            if push is not None and any(block.param != param for block in push.offsets):
                self._separate(blocks)
        spent: list[Buffer] = []
        self.take(blocks, spent)
        for buffer in spent:
            self._memory.give(buffer)
        for block in blocks:
            self.counts.pop(block, None)
        if self.slots:  # The client may send another array in their place.
            self.slots = {
                run: places for run, places in self.slots.items() if run[0].param != param
            }

    def clear(self) -> None:
        for push in set(self._pushes.values()):
            self._memory.give(push.buffer)
        self._pushes.clear()
        self.counts.clear()
        self.slots.clear()

    def held_blocks(self) -> set[Block]:
        return set(self._pushes)

    def replace_values(self, other: DenseGradients) -> None:
        """Takes the gradients of the blocks that it holds from another, which has them all."""
        held, spent = self.held_blocks(), list[Buffer]()
        self.take([*held], spent)
        other.take([*other.held_blocks() - held], spent)
        self._pushes, other._pushes = other._pushes, {}
        for buffer in spent:
            self._memory.give(buffer)

    def blank(self) -> DenseGradients:
        """Returns an empty one for the same parameters, which has no room of its own."""
        other = DenseGradients(self._memory)
        other._parameters = self._parameters
        return other

    def export(self, param: int) -> tuple[list[int], dict[int, Array]]:
        """Returns a parameter's counts and gradients, by index."""
        blocks, gradients = self._blocks_of(param), {}
        for block in blocks:
            if (push := self._pushes.get(block)) is not None and push.buffer.owner.may_touch():
                gradients[block.index] = push.values_of(block)
        return [self.counts.get(block, 0) for block in blocks], gradients

    def restore(self, param: int, counts: list[int], gradients: dict[int, Array]) -> None:
        for block, count in zip(self._blocks_of(param), counts, strict=True):
            if count:
                self.counts[block] = count
            if (values := gradients.get(block.index)) is not None:
                self.add(Bucket([block], block.values), self._memory.copy_of(values))

    def _blocks_of(self, param: int) -> list[Block]:
        return self._parameters[param].blocks if param in self._parameters else []

    def _reserve(self, param: int, nbytes: int) -> None:
        self._room_bytes[param] = self._room_bytes.get(param, 0) + nbytes
        self._memory.reserve(nbytes)

    def _hold(self, push: _Push) -> None:
        self._pushes.update(dict.fromkeys(push.offsets, push))

    def _separate(self, blocks: list[Block]) -> None:
        """Gives these blocks, and those that came with them, each a buffer of its own."""
        for push in set(map(self._pushes.get, blocks)):
            for single in self._split(push) if push is not None else ():
                self._hold(single)

    def _split(self, push: _Push) -> list[_Push]:
        buffer, memory = push.buffer, self._memory
        if next(iter(push.offsets)).size == buffer.values.size:
            return [push]
        singles = []
        for block in push.offsets:
            values = push.values_of(block)
            part = (
                memory.copy_of(values) if buffer.owner.may_touch() else Buffer(values, buffer.owner)
            )
            singles.append(_Push(part, {block: 0}))
        memory.give(buffer)
        return singles

    def _sum(self, earlier: _Push, push: _Push) -> _Push:
        """Adds two gradients of the same blocks."""
        memory = self._memory
        for withdrawn, other in ((push, earlier), (earlier, push)):
            if not withdrawn.buffer.owner.may_touch():
                # Half a sum must not count, so the one that can never be read again stays.
                memory.give(other.buffer)
                return withdrawn
        total, addend = self._widened(memory.own(earlier.buffer)), self._widened(push.buffer)
        arithmetic.add_divided(total.values, addend.values, 1.0)
        memory.give(addend)
        return _Push(total, push.offsets)

    def _widened(self, buffer: Buffer) -> Buffer:
        if (dtype := sum_dtype(buffer.values.dtype)) == buffer.values.dtype:
            return buffer
        wide = self._memory.take(dtype, buffer.values.size)
        rules.widen(buffer.values, wide.values)
        self._memory.give(buffer)
        return wide
