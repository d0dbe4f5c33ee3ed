"""Combines the trainers' gradients of parameters and tables, and applies them to the store."""

from aiops.server.job.updates.base import ROWS, Contribution, Unit, Update, UpdateState
from aiops.server.job.updates.dense import BucketUpdate, DenseUpdate
from aiops.server.job.updates.rows import RowUpdate
from aiops.server.job.updates.tables import TableSums, TableUpdate

__all__ = [
    "ROWS",
    "BucketUpdate",
    "Contribution",
    "DenseUpdate",
    "RowUpdate",
    "TableSums",
    "TableUpdate",
    "Unit",
    "Update",
    "UpdateState",
]
