"""An optimizer's step on any number of tables. One costs Python calls only when it has to grow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels import rules, table_updates
from aiops.kernels.table_rows import ABSENT, FINE, RULE, SIZE, START, STEP, STORED, VACANT, VALUES
from aiops.optim import Optimizer
from aiops.server.store import slices
from aiops.server.store.slices import Work
from aiops.server.store.tables import ageing
from aiops.server.store.tables.sums import Sums
from aiops.server.store.tables.table import Table
from wire import Array

_SCRATCH_MIN = 1024


@dataclass(slots=True)
class Outcome:
    """What a step has left out."""

    overflowed: set[int] = field(default_factory=set)  # Tables with elements that were left alone.
    refusal: str | None = None  # Why there was no room for new rows, or for new state.


def costs(
    tables: Sequence[Table], ids: Mapping[int, int], optimizers: Mapping[int, Optimizer]
) -> list[int]:
    """Returns about how many bytes a step with so many ids touches in each table. Where that is
    too much for one turn, use `stepping()`. The mappings go by the tables' ids."""
    found, needs = [], _states_by_identity(optimizers.values())
    for table in tables:
        rows, storage = ids[table.id], table.storage
        if not storage.state.keys() >= needs[id(optimizers[table.id])]:
            rows = max(rows, storage.index.height)  # The pages of the new state are touched first.
        found.append(rows * (4 * table.dim + slices.LOOKUP_BYTES))
    return found


def step(sums: Sums, optimizers: Sequence[Optimizer], divisor: float) -> Outcome:
    """Applies `sums / divisor`, which are then spent. Each table counts the step, even without
    ids or without room for them, since all shards must count alike. A full table leaves out the
    new ids."""
    batch, outcome = sums.batch, Outcome()
    pieces, needs = batch.current_pieces(), _states_by_identity(optimizers)
    table_updates.find(pieces, batch.ids, batch.found)
    refusals = {}
    for at, absent in enumerate(pieces[:, ABSENT].tolist()):
        table = batch.tables[at]
        storage = table.storage
        if not storage.state.keys() >= needs[id(optimizers[at])]:
            try:
                table.reserve(0, optimizers[at])
            except LimitExceeded as error:
                outcome.refusal, pieces[at, (SIZE, ABSENT)] = str(error), 0
                continue
        if absent and (pieces.item(at, STORED) + absent > storage.room or storage.claims):
            pieces[at, VACANT], refusals[at] = table.reserve_some(absent)
    used = _apply(sums, pieces, optimizers, divisor, outcome)
    for at, refusal in refusals.items():
        if pieces.item(at, VACANT) < 0:
            outcome.refusal = refusal
    scratch = np.empty(_SCRATCH_MIN, np.int64)
    table_updates.end_step(pieces, used, ageing.EXPIRED_PER_CALL, scratch)
    return outcome


def stepping(sums: Sums, optimizer: Optimizer, divisor: float) -> Work[Outcome]:
    """Does `step()` for one table, to the same bits, in slices. Between those, rows may be read,
    assigned and deleted, but not updated."""
    (table,), outcome = sums.batch.tables, Outcome()
    yield from table.unless_replaced(_stepping(table, sums, optimizer, divisor, outcome))
    return outcome


def _stepping(
    table: Table, sums: Sums, optimizer: Optimizer, divisor: float, outcome: Outcome
) -> Work[None]:
    batch, storage, whole = sums.batch, table.storage, sums.batch.current_pieces()
    parts = slices.cut(whole.item(0, SIZE), table.rows_per_slice)
    table.busy = True
    try:
        try:
            for slot in filter(None, rules.slots(optimizer)):
                if slot not in storage.state:
                    yield from storage.filling(slot)
        except LimitExceeded as error:
            outcome.refusal, parts = str(error), []
        for part in parts:
            piece = whole.copy()
            piece[0, (START, VALUES)] = part.start, part.start * table.dim
            piece[0, SIZE] = part.stop - part.start
            table_updates.find(piece, batch.ids, batch.found)
            piece[0, VACANT], refusal = table.reserve_some(piece.item(0, ABSENT))
            _apply(sums, piece, [optimizer], divisor, outcome)
            if piece.item(0, VACANT) < 0:
                outcome.refusal = refusal
            yield
        # Only now, or rows would expire before their update.
        whole[0, STEP] = 1  # Only the rule's kind counts here.
        table_updates.end_step(whole, _rules(whole, [optimizer], divisor), -1, batch.ids[:0])
        yield from table.evicting(parts[-1].stop if parts else 0)
    finally:
        table.busy = False


def _apply(
    sums: Sums, pieces: Array, optimizers: Sequence[Optimizer], divisor: float, outcome: Outcome
) -> Array:
    """Makes and updates the rows of pieces that have been found, and that have room. Returns the
    rules that it used."""
    tables, used = sums.batch.tables, _rules(pieces, optimizers, divisor)
    scratch, progress = sums.scratch, np.zeros(2, np.int64)
    while (full := table_updates.admit(pieces, *sums.arrays, scratch, progress))[0] >= 0:
        tables[full[0]].storage.index.split(full[1])
    table_updates.update(pieces, sums.batch.found, sums.values, used, scratch[0])
    if not all(fine := pieces[:, FINE].tolist()):
        outcome.overflowed.update(table.id for at, table in enumerate(tables) if not fine[at])
    return used


def _rules(pieces: Array, optimizers: Sequence[Optimizer], divisor: float) -> Array:
    """Returns a rule for each optimizer and step that occurs, and notes in `pieces` whose it is."""
    numbers: dict[tuple[int, int], int] = {}
    rows, chosen = bytearray(), []
    for optimizer, next_step in zip(optimizers, pieces[:, STEP].tolist(), strict=True):
        if (key := (id(optimizer), next_step)) not in numbers:  # Hashing one would cost a call.
            numbers[key] = len(numbers)
            rows += rules.table_rule(optimizer, next_step, divisor)
        chosen.append(numbers[key])
    pieces[:, RULE] = chosen
    return np.ndarray((len(numbers), rules.TABLE_RULE_SIZE), np.float32, rows)


def _states_by_identity(optimizers: Iterable[Optimizer]) -> dict[int, set[str]]:
    distinct = {id(each): each for each in optimizers}
    return {key: set(filter(None, rules.slots(each))) for key, each in distinct.items()}
