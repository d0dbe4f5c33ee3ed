"""Looks up the rows of one or several table modules, in one round trip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import aiops
from aiops.torch import pending
from aiops.torch.client import Readable
from aiops.torch.table_gradient import Ids
from aiops.torch.table_module import TableModule, uncompiled


def lookup(*calls: tuple[Any, ...]) -> list[Tensor]:
    """Returns the outputs of several tables, fetched in one round trip. Each call is a module and
    the arguments of its `forward()`: `lookup((users, user_ids), (tags, tag_ids, offsets))`."""
    return uncompiled(_lookup)(calls)


def _lookup(calls: Sequence[tuple[Any, ...]]) -> list[Tensor]:
    if not (tables := [_table_of(call) for call in calls]):
        return []
    all_ids = [table._on_host(call[1]) for table, call in zip(tables, calls, strict=True)]
    batch, outputs = pull(tables, [ids.values for ids in all_ids]), []
    for at, (table, ids, (_, *arguments)) in enumerate(zip(tables, all_ids, calls, strict=True)):
        rows = table._in_graph(ids.values, batch.rows(at), table._device_for(arguments[0]))
        outputs.append(table._combine(ids, rows, *arguments))
    return outputs


def pull(modules: Sequence[TableModule], all_ids: Sequence[Ids]) -> aiops.RowBatch:
    """Looks up each module's ids, as one feature each."""
    source = source_of(modules)
    # A checkpoint looks rows up again during backward.
    is_new = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
    client = modules[0].client if is_new and modules[0]._is_trainer else None
    if client and ((gradients := pending.of(client)) or gradients.awaiting_update):
        trained = [each for each in modules if each.anchor.requires_grad]
        gradients.require_room(client, [(each.name, each.max_accumulation) for each in trained])
    batch = source.pull_batch([(m.name, ids) for m, ids in zip(modules, all_ids, strict=True)])
    for module, dim in zip(modules, batch.dims, strict=True):
        if dim != module.dim:  # A readonly client has not compared the settings.
            raise aiops.Mismatch(
                f"{module.name!r} has rows of shape {(dim,)}, and this module has "
                f"dim={module.dim}; give it the dim that the table was created with"
            )
    return batch


def source_of(modules: Sequence[TableModule]) -> Readable:
    if len({each.source for each in modules}) > 1:
        raise aiops.InvalidArgument("these tables have different clients; look them up apart")
    return modules[0].source


def tables_in(model: nn.Module) -> set[str]:
    """Returns the names of the tables that the model has modules for."""
    return {module.name for module in model.modules() if isinstance(module, TableModule)}


def tables_left_out(model: nn.Module, params: set[Tensor]) -> set[str]:
    """Returns the names of the model's tables that train, and have no anchor among `params`."""
    modules = [module for module in model.modules() if isinstance(module, TableModule)]
    trained = {each.name for each in modules if each._has_optimizer and each.anchor.requires_grad}
    return trained - {each.name for each in modules if each.anchor in params}


def _table_of(call: object) -> TableModule:
    if isinstance(call, tuple) and len(call) > 1 and isinstance(call[0], TableModule):
        return call[0]
    raise aiops.InvalidType(
        "lookup() takes tuples of an Embedding or EmbeddingBag of aiops and its arguments, such "
        f"as lookup((users, user_ids), (items, item_ids)); got {type(call).__name__}"
    )
