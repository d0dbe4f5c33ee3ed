"""The step of tables that train alone, or beside a local optimizer."""

from __future__ import annotations

import logging

from torch.amp import GradScaler

import aiops
from aiops.torch import pending, scaling, team
from aiops.torch.client import shared_client, trainer
from aiops.torch.training import take_back_early_gradients

log = logging.getLogger("aiops.torch")


def step(
    scaler: GradScaler | None = None,
    *,
    skip: bool = False,
    client: aiops.BlockingClient | None = None,
) -> aiops.StepResult:
    """Commits the gradients of the client's tables. Every trainer calls it once in each step.

    With a `scaler`, call it after `scaler.unscale_(optimizer)` and before `scaler.step(optimizer)`.
    In Sync, an overflow anywhere then skips the tables and the optimizer on all trainers.
    """
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise aiops.InvalidType(
            f"scaler must be a torch.amp.GradScaler or None, got {type(scaler).__name__}; "
            "step a local optimizer yourself, and name a client with client="
        )
    if client is None and not shared_client.cache_info().currsize:
        client = pending.client_of_latest_table()
    client = trainer(client)
    tables = pending.of(client)
    if scaler is None and tables.scaled and not skip:
        raise aiops.InvalidArgument(
            "a GradScaler has scaled the tables' gradients; call aiops.torch.step(scaler)"
        )
    take_back_early_gradients(client)
    # Without rounds, each trainer's gradient is applied on its own, and there is no mean to mend.
    divisor = team.of(client).table_divisor if isinstance(client.mode, aiops.Sync) else 1.0
    if scaler is None or not scaler.is_enabled():
        return tables.commit(client, skip, own_scale=divisor)
    optimizers = [owner for owner in scaling.owners(scaler) if owner != id(tables)]
    elsewhere, here = scaling.found_overflow(scaler), tables.overflowed()
    skip = skip or elsewhere or here
    result = tables.commit(client, skip, own_scale=scaler.get_scale() * divisor)
    overflowed = not result.applied
    if not isinstance(client.mode, aiops.Sync) and (optimizers or tables.dense_optimizers.local):
        # The others cannot be told, and replicas under DDP must skip and scale alike.
        overflowed = False
        if here and not elsewhere:
            log.warning("step %d dropped the tables' gradients, which overflowed", result.step)
    for owner in (id(tables), *optimizers):
        scaling.record(scaler, owner, overflowed)
    tables.awaiting_update = None if optimizers else scaler
    return result
