"""The tables' gradients, from backward until a step commits them.

They wait here and not on the servers, since only the step knows their scale. Little overlap is
lost, because an embedding's gradient comes last in backward.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import register_optimizer_step_post_hook

import aiops
from aiops.torch import scaling

Ids: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]

_COMMIT = "call aiops.torch.step() once in each step, or step a ServerOptimizer"


@dataclass
class _Accumulated:
    """One table's gradients since the last step, with a part for each lookup."""

    ids: list[Ids] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    backward_passes: set[int] = field(default_factory=set)
    local_steps: Counter[int] = field(default_factory=Counter)  # By each optimizer's id().
    scaled: bool = False


class TableGradients:
    """Keeps the uncommitted gradients of one client's tables. In its methods, `others` names the
    tables to leave alone."""

    def __init__(self) -> None:
        self.beside_local_optimizer = False
        self.awaiting_update: GradScaler | None = None
        self._tables: dict[str, _Accumulated] = {}
        self._step_count = 0
        self._lock = threading.RLock()  # Each GPU's backward runs on a thread of its own.

    def __bool__(self) -> bool:
        return bool(self._tables)

    @property
    def scaled(self) -> bool:
        """Says whether a GradScaler has stepped an optimizer after the same backward pass."""
        return any(table.scaled for table in self._tables.values())

    def add(self, client: aiops.BlockingClient, name: str, ids: Ids, values: Tensor) -> None:
        with self._lock:
            if not self._tables:
                self._step_count = client.step_count
            table = self._tables.setdefault(name, _Accumulated())
            table.ids.append(ids)
            table.values.append(values)
            table.backward_passes.add(torch._C._current_graph_task_id())

    def drop(self, name: str) -> None:
        with self._lock:
            self._tables.pop(name, None)

    def drop_all(self, others: Collection[str] = ()) -> None:
        with self._lock:
            self._tables = {name: table for name, table in self._tables.items() if name in others}

    def overflowed(self, others: Collection[str] = ()) -> bool:
        parts = [part for table in self._own(others).values() for part in table.values]
        finite = [part.isfinite().all() for part in parts]  # Queued on a GPU before any wait.
        return not all(finite)

    def squared_norm(self, others: Collection[str] = ()) -> float:
        """Returns the squared L2 norm of this trainer's gradients, with any loss scale in them."""
        total = 0.0
        for table in self._own(others).values():
            values = torch.cat([part.cpu() for part in table.values])
            places = torch.from_numpy(np.concatenate(table.ids)).unique(return_inverse=True)[1]
            total += float(torch.zeros_like(values).index_add_(0, places, values).norm()) ** 2
        return total

    def commit(
        self,
        client: aiops.BlockingClient,
        skip: bool,
        grad_scale: float = 1.0,
        own_scale: float = 1.0,
        others: Collection[str] = (),
        max_grad_norm: float | None = None,
    ) -> aiops.StepResult:
        """Sends the gradients and steps the client. `own_scale` divides the tables' alone."""
        sent, before = [], client.step_count
        try:
            for name, table in {} if skip else self._own(others).items():
                parts = [part.cpu() for part in table.values]
                values = parts[0] if len(parts) == 1 else torch.cat(parts)
                values = values if own_scale == 1 else values / own_scale
                client.send_grad(
                    name, aiops.SelectedRows(np.concatenate(table.ids), values.numpy())
                )
                sent.append(name)
            limit: Any = {} if max_grad_norm is None else {"max_grad_norm": max_grad_norm}
            return client.step(skip=skip, grad_scale=grad_scale, **limit)
        finally:
            if client.step_count != before:  # Also after NonFinite, which ends the step.
                self.drop_all(others)
                self._step_count = client.step_count
            else:  # It was refused, and another try must not send them twice.
                for name in sent:
                    with contextlib.suppress(aiops.Error):
                        client.discard_grads(name)

    def require_room(self, client: aiops.BlockingClient, name: str, max_accumulation: int) -> None:
        """Raises, before a lookup adds more, if the table's gradients are never being committed."""
        scaler, self.awaiting_update = self.awaiting_update, None
        if scaler is not None and scaling.owners(scaler) == [id(self)]:
            raise aiops.InvalidArgument(
                "aiops.torch.step(scaler) must come before scaler.update(), which changes the "
                "scale; call them in that order, in every step"
            )
        if (table := self._tables.get(name)) is None:
            return
        if client.step_count != self._step_count:
            fault = f"client.step() does not see them; in its place, {_COMMIT}"
        elif max(table.local_steps.values(), default=0) > 1:
            fault = f"a local optimizer has stepped twice without them; {_COMMIT}"
        elif len(table.backward_passes) >= max_accumulation:
            fault = (
                f"they are those of {len(table.backward_passes)} backward passes; {_COMMIT}, or "
                f"raise the table's max_accumulation={max_accumulation}"
            )
        else:
            return
        raise aiops.InvalidArgument(
            f"the gradients of table {name!r} were never committed: {fault}. To train without "
            "this table, put it in eval mode"
        )

    def note_local_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.beside_local_optimizer = True
        with self._lock:
            scaled = bool(self._tables) and scaling.calling_scaler() is not None
            for table in self._tables.values():
                table.local_steps[id(optimizer)] += 1
                table.scaled |= scaled

    def _own(self, others: Collection[str]) -> dict[str, _Accumulated]:
        return {name: table for name, table in self._tables.items() if name not in others}


_by_client: weakref.WeakKeyDictionary[aiops.BlockingClient, TableGradients] = (
    weakref.WeakKeyDictionary()
)
_with_tables: list[weakref.ref[aiops.BlockingClient]] = []


def of(client: aiops.BlockingClient) -> TableGradients:
    """Returns the uncommitted table gradients of a client."""
    if (gradients := _by_client.get(client)) is None:
        gradients = _by_client[client] = TableGradients()
        client.on_load(gradients.drop_all)  # They are gradients of rows that have been replaced.
    return gradients


def note_table(client: aiops.BlockingClient) -> None:
    _with_tables[:] = [weakref.ref(client)]
    _watch_optimizers()


def client_of_latest_table() -> aiops.BlockingClient | None:
    return _with_tables[0]() if _with_tables else None


@functools.cache
def _watch_optimizers() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not getattr(optimizer, "_commits_tables", False):
            for gradients in list(_by_client.values()):
                gradients.note_local_step(optimizer)

    register_optimizer_step_post_hook(after_step)
