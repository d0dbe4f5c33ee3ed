"""Combines the trainers' gradients of parameters or of a table, and applies them to the store."""

from __future__ import annotations

from aiops.optim import Optimizer
from aiops.server.job.members import Member
from aiops.server.job.updates.base import (
    ROWS,
    Contribution,
    SparseUpdate,
    Unit,
    Update,
    UpdateState,
)
from aiops.server.job.updates.dense import BucketUpdate, DenseUpdate
from aiops.server.job.updates.rows import RowUpdate
from aiops.server.job.updates.tables import TableUpdate
from aiops.server.store.store import Store

__all__ = [
    "ROWS",
    "BucketUpdate",
    "Contribution",
    "DenseUpdate",
    "RowUpdate",
    "SparseUpdate",
    "TableUpdate",
    "Unit",
    "Update",
    "UpdateState",
    "new_update",
]


def new_update(
    store: Store,
    params: list[int],
    optimizer: Optimizer,
    contributions: list[Contribution],
    trainers: list[Member],
    divisor: float,
    *,
    dense: bool,
) -> Update:
    """`dense` says that some trainer has sent a dense gradient. Where any has sent rows, `params`
    has one entry."""
    kind = DenseUpdate if dense else TableUpdate if params[0] in store.tables else RowUpdate
    return kind(store, params, optimizer, contributions, trainers, divisor)
