"""The tables' gradients, from backward until a step commits them.

They wait here and not on the servers, since only the step knows their scale. Little overlap is
lost, because an embedding's gradient comes last in backward.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import aiops
from aiops.torch import scaling, table_settings
from aiops.torch.table_clipping import DenseOptimizers, TableClipping
from aiops.torch.table_gradient import BatchRows, Part, TableGradient, joined, summed
from aiops.torch.table_optimizer import TableOptimizer

_COMMIT = (
    "call aiops.torch.step() once in each step, or step a ServerOptimizer (in a framework, use "
    "aiops.torch.huggingface.Trainer, aiops.torch.accelerate.Accelerator or "
    "aiops.torch.lightning.Strategy)"
)


class TableGradients:
    """Keeps the uncommitted gradients of one client's tables. In its methods, `others` names the
    tables to leave alone."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self.dense_optimizers = DenseOptimizers()
        self.awaiting_update: GradScaler | None = None
        self._tables: dict[str, TableGradient] = {}
        self._clipping = TableClipping(client, self._tables, self.dense_optimizers)
        self._settings = table_settings.hyperparameters(client)
        self._step_count = 0
        self._backward_pass: int | None = None
        self._lock = threading.RLock()  # Each GPU's backward runs on a thread of its own.

    def __bool__(self) -> bool:
        return any(map(TableGradient.parts, self._tables.values()))

    @property
    def scaled(self) -> bool:
        """Says whether a GradScaler has stepped an optimizer after the same backward pass."""
        return any(table.scaled and table.parts() for table in self._tables.values())

    def track(self, name: str, dim: int, anchor: Tensor) -> TableGradient:
        """Returns the gradient of this table, which from now on is the anchor's `.grad` too."""
        if name not in self._tables or self._tables[name].dim != dim:
            self._tables[name] = TableGradient(name, dim, self._clipping)
        self._tables[name].track(anchor)
        return self._tables[name]

    def add(
        self, client: aiops.BlockingClient, parts: Sequence[tuple[str, list[Tensor], Part]]
    ) -> None:
        """Adds a lookup's gradient, during backward: for each table its name, anchors and rows."""
        with self._lock:
            if self._backward_pass != (current := torch._C._current_graph_task_id()):
                self._backward_pass = current
                if not self:
                    self._step_count = client.step_count
                # Queued from the queue, it runs after DDP's callback, which may replace `.grad`.
                queue = torch.autograd.Variable._execution_engine.queue_callback
                queue(lambda: queue(self._show_all))
            for name, anchors, rows in parts:
                (table := self._tables[name]).add(rows)
                for anchor in anchors:
                    table.show(anchor)
            self._clipping.forget_means()

    def drop(self, *names: str) -> None:
        with self._lock:
            for name in names:
                self._tables[name].clear()
            self._clipping.forget_means()

    def drop_all(self, others: Collection[str] = ()) -> None:
        with self._lock:
            self.drop(*self._tables.keys() - set(others))

    def overflowed(self, others: Collection[str] = ()) -> bool:
        """Says whether a gradient has an infinity or a NaN."""
        finite = [  # Queued on a GPU before any wait.
            (isinstance(part, BatchRows) and part.batch.is_finite) or part.values.isfinite().all()
            for parts in self._parts(others).values()
            for part in parts
        ]
        return not all(finite)

    def squared_norm(self, others: Collection[str] = ()) -> float:
        """Returns the squared L2 norm of this trainer's gradients, with any loss scale in them."""
        norms = [summed(parts).values.norm() for parts in self._parts(others).values()]
        return sum(float(norm) ** 2 for norm in norms)

    def commit(
        self,
        client: aiops.BlockingClient,
        skip: bool,
        grad_scale: float = 1.0,
        own_scale: float = 1.0,
        others: Collection[str] = (),
        max_grad_norm: float | None = None,
        step: Callable[..., aiops.StepResult] | None = None,
    ) -> aiops.StepResult:
        """Sends the gradients and steps the client, or calls `step` in its place. `own_scale`
        divides the tables' alone."""
        step = step or client.step
        for name in () if skip else self._tables.keys() - set(others):
            self._tables[name].require_not_replaced()
        self._send_settings(others)
        sent, before = dict[str, object](), client.step_count
        try:
            if not skip and (grads := _for_sending(self._parts(others), own_scale)):
                client.send_grads(grads)
                sent = grads
            return step(skip=skip, grad_scale=grad_scale, max_grad_norm=max_grad_norm)
        finally:
            if client.step_count != before:  # Also after NonFinite, which ends the step.
                self.drop_all(others)
                self._step_count = client.step_count
                for optimizer in self._settings.optimizers.values():
                    vars(optimizer)["_opt_called"] = True  # Or its scheduler warns.
            else:  # It was refused, and another try must not send them twice.
                for name in sent:
                    with contextlib.suppress(aiops.Error):
                        client.discard_grads(name)

    def require_room(self, client: aiops.BlockingClient, limits: list[tuple[str, int]]) -> None:
        """Raises, before a lookup adds more, if a table's gradients are never being committed.
        `limits` has the names of the tables, each with its `max_accumulation`."""
        if not limits:
            return
        scaler, self.awaiting_update = self.awaiting_update, None
        if scaler is not None and scaling.owners(scaler) == [id(self)]:
            raise aiops.InvalidArgument(
                "aiops.torch.step(scaler) must come before scaler.update(), which changes the "
                "scale; call them in that order, in every step"
            )
        for name, max_accumulation in limits:
            if (table := self._tables[name]).parts():
                self._require_recent(client, table, max_accumulation)

    def _require_recent(
        self, client: aiops.BlockingClient, table: TableGradient, max_accumulation: int
    ) -> None:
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
            f"the gradients of table {table.name!r} were never committed: {fault}. To train "
            "without this table, freeze it with requires_grad_(False)"
        )

    def before_local_update(self, optimizer: Optimizer, step: object) -> None:
        """Takes the proxies from the optimizer's anchors, so that it finds nothing to update."""
        with self._lock:
            shown = [table for table in self._tables.values() if table.is_shown]
            own = {id(p) for group in optimizer.param_groups if shown for p in group["params"]}
            for table in shown:
                if not own.isdisjoint(table.anchors):
                    table.hand_to(step)

    def after_local_step(self, optimizer: Optimizer) -> None:
        names: Collection[str] = self._tables
        if not isinstance(optimizer, TableOptimizer):
            self.dense_optimizers.local = True
        elif optimizer in self._settings.optimizers.values():
            names = [name for name in optimizer.names if self._tables[name].parts()]
            self._settings.send_changes(names)
        else:
            return
        with self._lock:
            scaled = bool(self) and scaling.calling_scaler() is not None
            for name in names:
                self._tables[name].note_local_step(optimizer, scaled)

    def _send_settings(self, others: Collection[str]) -> None:
        """Sends what schedulers have set. If a table's `torch_optimizer()` has stepped on this
        gradient, what they have set since is meant for the next."""
        if optimizers := {id(each) for each in self._settings.optimizers.values()}:
            self._settings.send_changes(
                name
                for name, table in self._tables.items()
                if name not in others and optimizers.isdisjoint(table.local_steps)
            )

    def _show_all(self) -> None:
        """Gives unused tables a proxy too, as other trainers' shares of them count in a norm."""
        with self._lock:
            for table in self._tables.values():
                table.show_on_all()

    def _parts(self, others: Collection[str]) -> dict[str, list[Part]]:
        own = {name: table.parts() for name, table in self._tables.items() if name not in others}
        return {name: parts for name, parts in own.items() if parts}


def _for_sending(tables: dict[str, list[Part]], divisor: float) -> dict[str, object]:
    """Returns each table's gradient. A collection's stays in its batch, unless others add to it."""
    grads, divided = dict[str, object](), dict[aiops.RowBatch, aiops.RowBatch]()
    for name, parts in tables.items():
        if len(parts) == 1 and isinstance(parts[0], BatchRows):
            if (batch := parts[0].batch) not in divided:
                divided[batch] = batch if divisor == 1 else batch.divided(divisor)
            grads[name] = divided[batch]
        else:
            ids, values = joined(parts, "cpu")
            grads[name] = aiops.SelectedRows(
                ids, (values if divisor == 1 else values / divisor).numpy()
            )
    return grads


_by_client: weakref.WeakKeyDictionary[aiops.BlockingClient, TableGradients] = (
    weakref.WeakKeyDictionary()
)
_with_tables: list[weakref.ref[aiops.BlockingClient]] = []


def of(client: aiops.BlockingClient) -> TableGradients:
    """Returns the uncommitted table gradients of a client."""
    if (gradients := _by_client.get(client)) is None:
        gradients = _by_client[client] = TableGradients(client)
        client.on_load(gradients.drop_all)  # They are gradients of rows that have been replaced.
    return gradients


def note_table(client: aiops.BlockingClient) -> None:
    """Notes that a table module has been made for this client."""
    _with_tables[:] = [weakref.ref(client)]
    _watch_optimizers()


def client_of_latest_table() -> aiops.BlockingClient | None:
    return _with_tables[0]() if _with_tables else None


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Calls `before_local_update()` now, or after the step's closure has run backward."""
    if getattr(optimizer, "_commits_tables", False):
        return None
    step, closure = object(), args[1] if len(args) > 1 else kwargs.get("closure")

    def before_update() -> Any:
        loss = closure() if callable(closure) else None
        for gradients in list(_by_client.values()):
            gradients.before_local_update(optimizer, step)
        return loss

    if not callable(closure):
        before_update()
        return None
    if len(args) > 1:
        return (args[0], before_update, *args[2:]), kwargs
    return args, {**kwargs, "closure": before_update}


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not getattr(optimizer, "_commits_tables", False):
        for gradients in list(_by_client.values()):
            gradients.after_local_step(optimizer)
