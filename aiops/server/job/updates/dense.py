"""One step's update of parameters that have dense gradients, bucket by bucket."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aiops.kernels import arithmetic
from aiops.kernels import blocks as kernel
from aiops.optim import Optimizer
from aiops.protocol.spec import FLOAT64, INT64
from aiops.server.job.pending import PendingRows
from aiops.server.job.updates.base import Contribution, Unit, Update, UpdateState
from aiops.server.store.changes import KINDS, UpdateBlocks
from aiops.server.store.memory import Buffer
from aiops.server.store.parameter import Block
from aiops.server.store.plan import Bucket
from aiops.server.store.relay import Relay
from aiops.server.store.row_sums import PushedRows
from aiops.server.store.slices import Work, finish
from wire import Array
from wire.dtypes import address_of


@dataclass(eq=False)
class DenseUpdate(Update):
    """Covers any number of parameters that the same trainers have sent equally often. Rows that a
    trainer has sent for such a parameter join its dense gradient."""

    optimizer: Optimizer

    def __post_init__(self) -> None:
        self.with_rows = [each for each in self.contributions if each.row_pushes]
        parameters = self.store.parameters
        self._awaited = {block: None for id in self.params for block in parameters[id].blocks}

    @property
    def awaited(self) -> int:
        return len(self._awaited)

    def newly_complete(self, pushed: Bucket | None = None) -> list[Unit]:
        if self.with_rows and not self._has_all_rows():
            return []
        awaited = self._awaited
        blocks = [*(awaited if pushed is None else filter(awaited.__contains__, pushed.blocks))]
        for each in self.contributions:
            if blocks and each.member.present:
                counts, needed = each.member.dense.counts, each.dense_pushes
                blocks = [block for block in blocks if counts.get(block, 0) >= needed]
        if not blocks:
            return []
        for block in blocks:
            del awaited[block]
        plan = self.store.plan
        buckets = plan.cut(blocks) if pushed is None else plan.part(pushed, blocks)
        return [BucketUpdate(self, bucket) for bucket in buckets]

    def summed_unit(self, index: int, state: UpdateState) -> Unit:
        assert state.sums is not None
        (bucket,) = self.store.plan.cut([self.store.parameters[self.params[0]].blocks[index]])
        return BucketUpdate(self, bucket, self.store.memory.copy_of(state.sums[index]))

    def export(self, param: int) -> UpdateState:
        blocks = self.store.parameters[param].blocks
        awaited = [block.index for block in blocks if block in self._awaited]
        return self._state(param, self.optimizer)._replace(awaited=awaited, sums={})

    def restore(self, state: UpdateState) -> None:
        super().restore(state)
        blocks = self.store.parameters[self.params[0]].blocks
        self._awaited = {blocks[index]: None for index in sorted(state.awaited)}


class BucketUpdate(Unit):
    """A bucket that has all its gradients. One kernel call checks, sums and applies them, unless
    their sum has to wait for a norm, or goes to a backup."""

    __slots__ = ("_summed", "_total", "bucket", "update")

    def __init__(self, update: DenseUpdate, bucket: Bucket, total: Buffer | None = None) -> None:
        self.update, self.bucket = update, bucket
        self._total = total  # The sum, while it waits.
        # The address of each block's sum in it, or 0 where there was no gradient.
        self._summed: list[int] = [] if total is None else [total.values.ctypes.data]

    @property
    def count(self) -> int:
        return len(self.bucket.blocks)

    @property
    def priority(self) -> int:
        return self.bucket.priority

    @property
    def nbytes(self) -> int:
        return self.bucket.size * self.bucket.dtype.itemsize * len(self.update.contributions)

    def is_long(self) -> bool:
        for each in self.update.with_rows:
            if (rows := _rows_of(each)) is not None and rows.waiting:
                return True
        return False

    def adding_up(self) -> Work[bool]:
        for each in self.update.with_rows:
            if (rows := _rows_of(each)) is not None:
                yield from rows.catching_up()
        return self.add_up()

    def add_up(self) -> bool:
        for each in self.update.with_rows:
            if (rows := _rows_of(each)) is not None:
                each.member.dense.add(self.bucket, self._spread(rows, each.spoiled_by_rows))
        return True

    def add_up_once(self, relay: Relay) -> bool:
        bucket = self.bucket
        if self.update.with_rows:
            finish(self.adding_up())
        senders, spent = self._senders(), list[Buffer]()
        sources, scales = self._take(senders, spent)
        if relay.is_primary:
            self._sum(
                Buffer(np.zeros(bucket.size, bucket.sum_dtype), relay), sources, scales, spent
            )
            assert self._total is not None
            marks = np.append(sources == kernel.SPOILED, np.array(self._summed) != 0)
            relay.share(marks, self._total.values)
        else:
            count = len(bucket.blocks)
            marks, total = relay.take(
                (np.dtype(bool), sources.size + count), (bucket.sum_dtype, bucket.size)
            )
            sources[marks[:-count].reshape(sources.shape)] = kernel.SPOILED
            self._total, first = Buffer(total, relay), address_of(total)
            places = zip(bucket.offsets(), marks[-count:].tolist(), strict=False)
            self._summed = [is_sent * (first + at * total.itemsize) for at, is_sent in places]
        self._conclude(senders, sources, spent)
        return True

    def squared_norms(self) -> list[float]:
        if self._total is None:
            bucket, senders, spent = self.bucket, self._senders(), list[Buffer]()
            sources, scales = self._take(senders, spent)
            total = self.update.store.memory.take(bucket.sum_dtype, bucket.size)
            self._sum(total, sources, scales, spent)
            self._conclude(senders, sources, spent)
        squared_divisor = self.update.divisor**2
        return [arithmetic.sum_of_squares(values) / squared_divisor for _, values in self._sums()]

    def squaring(self) -> Work[list[float]]:
        yield from ()
        return self.squared_norms()

    def apply(self, shrink: float, copies: Sequence[list[int]] = ()) -> list[Block]:
        """Updates the weights, and returns the blocks that had a gradient. Their new bytes also go
        to the addresses in each of `copies`."""
        update, bucket, store = self.update, self.bucket, self.update.store
        if self._total is None:
            senders, spent = self._senders(), list[Buffer]()
            sources, scales = self._take(senders, spent)
        else:
            senders, spent, self._total = [], [self._total], None
            sources = np.array([self._summed], INT64)
            if store.relay is not None and not arithmetic.all_finite(spent[0].values):
                sources = self._as_finite_terms(sources, spent)
            scales = np.ones(len(sources))
        size = max(bucket.sizes) * (1 if bucket.dtype == bucket.sum_dtype else 2)
        spent.append(scratch := store.memory.take(bucket.sum_dtype, size))
        outcomes = store.apply(
            UpdateBlocks(
                store.plan,
                bucket,
                update.optimizer,
                update.divisor * shrink,
                sources,
                scales,
                copies,
                scratch.values,
            )
        )
        self._conclude(senders, sources, spent)
        if outcomes.count(kernel.APPLIED) == len(outcomes):
            return bucket.blocks
        pairs = [*zip(bucket.blocks, outcomes, strict=True)]
        update.overflowed |= {block.param for block, each in pairs if each == kernel.OVERFLOWED}
        return [block for block, each in pairs if each != kernel.NOT_SENT]

    def abandon(self, *, overflowed: bool) -> None:
        if overflowed:
            self.update.overflowed |= {block.param for block, _ in self._sums()}
        if self._total is not None:
            self.update.store.memory.give(self._total)
            self._total = None

    def export_sums(self, updates: dict[int, UpdateState]) -> list[tuple[int, int]]:
        found = []
        for block, values in self._sums():
            sums = updates[block.param].sums
            assert sums is not None
            sums[block.index] = values
            found.append((block.param, block.index))
        return found

    def _sum(self, total: Buffer, sources: Array, scales: Array, spent: list[Buffer]) -> None:
        bucket, kind, self._total = self.bucket, KINDS[self.bucket.dtype], total
        spent.append(spare := self.update.store.memory.take(bucket.sum_dtype, max(bucket.sizes)))
        for at, (start, size) in enumerate(zip(bucket.offsets(), bucket.sizes, strict=False)):
            values = total.values[start : start + size]
            address = kernel.sum_block(kind, sources, at, scales, values, spare.values, True)
            self._summed.append(address)

    def _as_finite_terms(self, sources: Array, spent: list[Buffer]) -> Array:
        """Splits a sum that has overflowed, which is in `spent`, in two that overflow where it has.
        The kernel would else take it for one trainer's bad gradient."""
        total, memory = spent[0].values, self.update.store.memory
        most = np.finfo(total.dtype).max
        first = np.nan_to_num(total, nan=most)
        second = np.where(np.isfinite(total), total.dtype.type(-0.0), first)
        spent += Buffer(first, memory), Buffer(second, memory)
        shifts = [[address_of(term) - address_of(total)] for term in (first, second)]
        return np.where(sources == 0, 0, sources + np.array(shifts))

    def _sums(self) -> list[tuple[Block, Array]]:
        assert self._total is not None
        found = zip(self.bucket.blocks, self.bucket.offsets(), self._summed, strict=False)
        values = self._total.values
        return [(block, values[at : at + block.size]) for block, at, address in found if address]

    def _senders(self) -> list[Contribution]:
        return [each for each in self.update.contributions if each.member.present]

    def _take(self, senders: list[Contribution], spent: list[Buffer]) -> tuple[Array, Array]:
        """Returns the kernels' `sources` and `scales`."""
        blocks, addresses, scales = self.bucket.blocks, [], []
        for each in senders:
            addresses += each.member.dense.take(blocks, spent)
            scales.append(each.scale)
        sources = np.array(addresses, INT64).reshape(len(senders), len(blocks))
        return sources, np.array(scales, FLOAT64)

    def _conclude(self, senders: list[Contribution], sources: Array, spent: list[Buffer]) -> None:
        for each, addresses in zip(senders, sources.tolist(), strict=False):
            if kernel.SPOILED in addresses:
                pairs = zip(self.bucket.blocks, addresses, strict=True)
                each.rejected |= {block.param for block, at in pairs if at == kernel.SPOILED}
        for buffer in spent:
            self.update.store.memory.give(buffer)

    def _spread(self, rows: PushedRows, spoiled: frozenset[int]) -> Buffer:
        """Returns the rows that fall inside the bucket as a dense gradient."""
        bucket, store = self.bucket, self.update.store
        parameter, first = store.parameters[bucket.params[0]], bucket.blocks[0].index
        dense = store.memory.take(bucket.sum_dtype, bucket.size)
        dense.values.fill(0)
        first_row, width = parameter.first_rows.item(first), parameter.width
        arithmetic.add_rows_within(dense.values, first_row, rows.rows, rows.values, width, 1.0)
        # A stored round may have had the rows with NaN removed already.
        for block, start in zip(bucket.blocks, bucket.offsets(), strict=False):
            if block.index in spoiled:
                dense.values[start] = np.nan
        return dense


def _rows_of(contribution: Contribution) -> PushedRows | None:
    assert isinstance(contribution.pending, PendingRows)
    return contribution.pending.row_sums
