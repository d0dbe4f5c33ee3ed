"""Looks up the rows of one or several table modules, in one round trip."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import aiops
from aiops.torch import pending
from aiops.torch.table_gradient import Ids
from aiops.torch.table_module import TableModule


def lookup(*calls: tuple[Any, ...]) -> list[Tensor]:
    """Returns the outputs of several tables, fetched in one round trip. Each call is a module and
    the arguments of its `forward()`: `lookup((users, user_ids), (tags, tag_ids, offsets))`."""
    if torch.compiler.is_compiling():  # Asked late, because `disable` loads the whole compiler.
        return list(torch.compiler.disable(lookup)(*calls))
    tables = [_table_of(call) for call in calls]
    if any(table.client is not tables[0].client for table in tables):
        raise aiops.InvalidArgument("these tables have different clients; look them up apart")
    all_ids = [table._on_host(call[1]) for table, call in zip(tables, calls, strict=True)]
    # A checkpoint looks rows up again during backward.
    adds_gradients = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
    wanted: dict[str, list[Ids]] = {}
    for table, ids in zip(tables, all_ids, strict=True):
        if adds_gradients and table.anchor.requires_grad:
            pending.of(table.client).require_room(table.client, table.name, table.max_accumulation)
        wanted.setdefault(table.name, []).append(ids.reshape(-1))
    joined = {name: np.concatenate(parts) for name, parts in wanted.items()}
    left, outputs = dict(tables[0].client.pull_many(joined)) if calls else {}, []
    for table, ids, call in zip(tables, all_ids, calls, strict=True):
        rows, left[table.name] = left[table.name][: ids.size], left[table.name][ids.size :]
        outputs.append(table._output(ids, rows, call[1:]))
    return outputs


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
