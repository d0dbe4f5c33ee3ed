"""Combines the trainers' gradients of a parameter or a table, and applies them to the store."""

from __future__ import annotations

from aiops.optim import Optimizer
from aiops.server.job.members import Member
from aiops.server.job.updates.base import ROWS, Contribution, Update, UpdateState
from aiops.server.job.updates.blocks import BlockUpdate
from aiops.server.job.updates.tables import TableUpdate
from aiops.server.store.parameter import Parameter
from aiops.server.store.store import Store, Target

__all__ = ["ROWS", "BlockUpdate", "Contribution", "Update", "UpdateState", "new_update"]


def new_update(
    store: Store,
    target: Target,
    optimizer: Optimizer,
    contributions: list[Contribution],
    trainers: list[Member],
    divisor: float,
) -> Update:
    if isinstance(target, Parameter):
        return BlockUpdate(store, target, optimizer, contributions, trainers, divisor)
    return TableUpdate(store, target, optimizer, contributions, trainers, divisor)
