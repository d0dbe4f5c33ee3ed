"""One step's update of a parameter, from sparse rows alone."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from aiops.kernels import arithmetic
from aiops.kernels.sums import RowSums
from aiops.optim import Optimizer
from aiops.protocol.spec import INT64
from aiops.server.job.pending import PendingRows
from aiops.server.job.updates.base import ROWS, Contribution, Unit, Update, UpdateState, squaring
from aiops.server.store import slices
from aiops.server.store.changes import UpdateRows
from aiops.server.store.plan import Bucket
from aiops.server.store.relay import Relay
from aiops.server.store.slices import Work
from wire import Array, WireError

_COLD_BLOCKS = 4  # Those in a slice whose optimizer state is written for the first time.


@dataclass(eq=False)
class RowUpdate(Update, Unit):
    """Only the rows that were sent move, but every block counts the step."""

    optimizer: Optimizer

    def __post_init__(self) -> None:
        self.parameter = self.store.parameters[self.params[0]]
        self._is_awaited = True
        # These are set by adding up.
        self._row_sums: Array | None = None
        self._rows: Array | None = None
        self._blocks_sent: Array | None = None

    @property
    def awaited(self) -> int:
        return self._is_awaited

    @property
    def count(self) -> int:
        return 1

    @property
    def priority(self) -> int:
        return self.params[0]

    @property
    def nbytes(self) -> int:
        return self.parameter.blocks[0].values.nbytes * len(self.contributions)

    @property
    def changed_rows(self) -> Array:
        """Local rows."""
        assert self._rows is not None
        return self._rows

    def newly_complete(self, pushed: Bucket | None = None) -> list[Unit]:
        if not (self._is_awaited and self._has_all_rows()):
            return []
        self._is_awaited = False
        return [self]

    def is_long(self) -> bool:
        rows = 0
        for each in self.contributions:
            if (sums := _pending(each).row_sums) is not None:
                if sums.waiting:
                    return True
                rows += len(sums)
        return max(rows, 0 if self._rows is None else len(self._rows)) > self._size or self._cold

    def squaring(self) -> Work[list[float]]:
        assert self._row_sums is not None
        return squaring(self._row_sums, self.divisor)

    def applying(self, shrink: float) -> Work[None]:
        """Takes whole blocks in each slice, so that none is ever read half-updated."""
        parameter, rows, divisor = self.parameter, self.changed_rows, self.divisor * shrink
        grad, sent, self._row_sums = self._row_sums, self._blocks_sent, None
        assert grad is not None
        assert sent is not None
        grad, first = grad.reshape(-1, parameter.width), 0
        most_blocks = _COLD_BLOCKS if self._cold else len(sent)
        order, ends = yield from slices.grouping(
            len(rows), lambda places: parameter.indices_of_rows(rows[places]), len(sent)
        )
        while first < len(sent):
            start = ends[first - 1] if first else 0
            stop = int(np.searchsorted(ends, start + self._size, side="right"))
            stop = min(max(stop, first + 1), first + most_blocks)
            places, marked = order[start : ends[stop - 1]], np.zeros_like(sent)
            marked[first:stop], first = sent[first:stop], stop
            values = grad.take(places, axis=0).reshape(-1)
            change = UpdateRows(parameter, rows[places], self.optimizer, values, divisor, marked)
            self._note(self.store.apply(change))
            yield

    def squared_norms(self) -> list[float]:
        assert self._row_sums is not None
        return [arithmetic.sum_of_squares(self._row_sums) / self.divisor**2]

    def apply(self, shrink: float) -> None:
        grad, sent, self._row_sums = self._row_sums, self._blocks_sent, None
        assert grad is not None
        assert sent is not None
        rows, divisor = self.changed_rows, self.divisor * shrink
        self._note(
            self.store.apply(UpdateRows(self.parameter, rows, self.optimizer, grad, divisor, sent))
        )

    def abandon(self, *, overflowed: bool) -> None:
        self._note(not overflowed)

    def summed_unit(self, index: int, state: UpdateState) -> Unit:
        return self

    def export_sums(self, updates: dict[int, UpdateState]) -> list[tuple[int, int]]:
        return [(self.params[0], ROWS)]

    def export(self, param: int) -> UpdateState:
        return self._state(param, self.optimizer)._replace(
            awaited=[ROWS] * self._is_awaited,
            sums={} if self._row_sums is None else {ROWS: self._row_sums},
            rows=self._rows,
            blocks_sent=self._blocks_sent,
        )

    def restore(self, state: UpdateState) -> None:
        super().restore(state)
        self._is_awaited = bool(state.awaited)
        self._row_sums = (state.sums or {}).get(ROWS)
        self._rows, self._blocks_sent = state.rows, state.blocks_sent

    @property
    def _size(self) -> int:
        """The rows in a slice."""
        return slices.rows_per_slice(self.parameter.width * self.parameter.sum_dtype.itemsize)

    @property
    def _cold(self) -> bool:
        """Whether even a few rows may have to wait for the pages of much new state."""
        parameter = self.parameter
        return len(parameter.blocks) > _COLD_BLOCKS and parameter.state.is_untouched(self.optimizer)

    def add_up(self) -> bool:
        total = None
        self._blocks_sent = np.zeros(len(self.parameter.blocks), bool)
        for each in self.contributions:
            if not each.member.present or (rows := self._finite_rows(each)) is None:
                continue
            self._mark_sent(each, self._blocks_sent)
            if total is None:
                total = rows
                _divide(total.values, each.scale)
            else:
                total.add(rows.rows, rows.values, each.scale)
        if total is not None:  # Replies read the rows after the gradient is cleared.
            self._rows, self._row_sums = total.rows.copy(), total.values
        return total is not None

    def add_up_once(self, relay: Relay) -> bool:
        """A backup adds up zeros first, which leaves it with the same rows to go through."""
        if not (slices.finish(self.adding_up()) if self.is_long() else self.add_up()):
            return False
        parameter, senders = self.parameter, self.contributions
        assert self._row_sums is not None
        assert self._blocks_sent is not None
        if relay.is_primary:
            rejected = np.array([bool(each.rejected) for each in senders])
            self._row_sums, sums = self._row_sums.copy(), self._row_sums.copy()
            relay.share(rejected, self._blocks_sent, self.changed_rows, sums)
            return True
        flags = np.dtype(bool)
        rejected, self._blocks_sent, rows, sums = relay.take(
            (flags, len(senders)),
            (flags, len(parameter.blocks)),
            (INT64, None),
            (parameter.sum_dtype, None),
        )
        if not np.all((rows >= 0) & (rows < parameter.height)):
            raise WireError(f"a row of the sum of {parameter.name!r} is out of range")
        self._rows, self._row_sums = rows, sums.reshape(len(rows) * parameter.width).copy()
        for each in itertools.compress(senders, rejected):
            each.rejected.add(parameter.id)
        return True

    def adding_up(self) -> Work[bool]:
        total, size = None, self._size
        self._blocks_sent = np.zeros(len(self.parameter.blocks), bool)
        for each in self.contributions:
            if not each.member.present or (rows := (yield from self._screening(each))) is None:
                continue
            self._mark_sent(each, self._blocks_sent)
            for part in slices.cut(len(rows), size) if total is not None or each.scale != 1 else ():
                if total is None:
                    _divide(rows.entries(part)[1], each.scale)
                else:
                    total.add(*rows.entries(part), each.scale)
                yield
            total = rows if total is None else total
        if total is None:
            return False
        self._rows = np.empty_like(total.rows)
        for part in slices.cut_flat(len(total), 8):
            self._rows[part] = total.rows[part]
            yield
        self._row_sums = total.values
        return True

    def _note(self, fine: bool) -> None:
        if not fine:
            self.overflowed.update(self.params)

    def _mark_sent(self, contribution: Contribution, blocks: Array) -> None:
        sent = np.ones(len(blocks), bool)
        sent[list(contribution.spoiled_by_rows)] = False
        blocks |= sent

    def _finite_rows(self, contribution: Contribution) -> RowSums | None:
        rows = _pending(contribution).row_sums if contribution.row_pushes else None
        if rows is None or contribution.rows_screened:
            return rows
        contribution.rows_screened = arithmetic.all_finite(rows.values)
        return rows if contribution.rows_screened else slices.finish(self._screening(contribution))

    def _screening(self, contribution: Contribution) -> Work[RowSums | None]:
        """Gives a trainer's rows, less those that share a block with NaN or infinity."""
        rows = _pending(contribution).row_sums if contribution.row_pushes else None
        if rows is not None and rows.waiting:
            yield from rows.catching_up()
        if rows is None or contribution.rows_screened:
            return rows
        contribution.rows_screened = True
        parts, indices_of = slices.cut(len(rows), self._size), self.parameter.indices_of_rows
        spoiled: set[int] = set()
        for part in parts:
            if len(bad := rows.non_finite_rows(part)):
                spoiled.update(np.unique(indices_of(bad)).tolist())
            yield
        if spoiled:
            contribution.spoiled_by_rows = frozenset(spoiled)
            contribution.rejected.add(self.parameter.id)
            for part in parts:
                rows.keep(part, ~np.isin(indices_of(rows.entries(part)[0]), list(spoiled)))
                yield
        return rows


def _pending(contribution: Contribution) -> PendingRows:
    # cast() would cost a call.
    pending: PendingRows = contribution.pending  # type: ignore[assignment]
    return pending


def _divide(values: Array, scale: float) -> None:
    if scale != 1.0:
        with np.errstate(all="ignore"):  # The update refuses what overflows.
            values /= scale
