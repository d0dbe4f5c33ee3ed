"""Averages a model's gradients over the trainers while backward runs."""

from __future__ import annotations

import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import torch
from torch import Tensor

import aiops
from aiops.torch import buckets
from aiops.torch.buckets import Handover, ReduceBucket
from aiops.torch.hooks import GradientHooks, cleared_by_a_hook, optimizer_in_backward
from aiops.torch.renorm import share_renormed_rows
from aiops.torch.replicas import Replicas

_WORKERS = 3  # So that the link stays busy while a bucket waits for the other trainers.
_CLEARED = 2  # In the notes: the bucket lacks a gradient because a script's hook took it.


@dataclass
class _Pass:
    """One backward pass."""

    accumulates: bool  # False under autograd.grad(), which may well reach no parameter.
    hook_calls: Counter[Tensor] = field(default_factory=Counter)
    sent: int = 0  # Buckets go in one order on all trainers.
    late: set[Tensor] = field(default_factory=set)  # Changed after their bucket had gone.
    transfers: list[tuple[Future[None], Handover]] = field(default_factory=list)


class Averager:
    """A bucket goes when its hooks have run as often as in earlier passes. That is only a guess,
    so the trainers compare notes at the end, and average again what went too early."""

    def __init__(
        self,
        replicas: Replicas,
        client: aiops.BlockingClient,
        name: str,
        bucket_bytes: float,
        shares_buffers: bool,
        averagers: dict[int, int],
    ) -> None:
        """`averagers` is shared by a client's wrappers. For each parameter, by `id()`, it has the
        one that averages it: the last that ran forward, if a model is wrapped more than once."""
        self.paused = False
        self._replicas, self._client, self._name = replicas, client, name
        self._bucket_bytes, self._shares_buffers = bucket_bytes, shares_buffers
        self._averagers, self._claims = averagers, dict[int, int]()
        self._workers = ThreadPoolExecutor(_WORKERS, "aiops averaging")
        self._lock = threading.RLock()  # Each GPU's hooks run on a thread of their own.
        self._names: dict[Tensor, str] = {}  # Those that need a gradient, or once did.
        self._expected_calls: Counter[Tensor] | None = None
        self._touched: set[Tensor] = set()  # Since the last average, so under no_sync() too.
        self._hooks = GradientHooks(self.gradient_ready)
        self._pass: _Pass | None = None
        self._buckets: list[ReduceBucket] = []
        self._bucket_of: dict[Tensor, int] = {}
        self._make_buckets()
        averagers.update(self._claims)

    def before_forward(self) -> None:
        if self._pass is not None and torch._C._current_graph_task_id() == -1:
            self._finish(failed=True)  # That backward raised, and the others still wait for us.

    def follow(self) -> None:
        """Takes in the parameters that were added, replaced, resized, moved or unfrozen."""
        if self._pass is not None:
            return
        replicas = self._replicas
        if has_changed := replicas.rescan():
            replicas.agree_on_parameters()
        params = replicas.parameters.values()
        if has_changed or any(p.requires_grad and p not in self._names for p in params):
            self._make_buckets()
        self._averagers.update(self._claims)

    def backward_began(self) -> None:
        """Best called from the outputs' hooks. From a parameter's hook under reentrant
        checkpointing, the callback would run at the end of that segment, not of the pass."""
        with self._lock:
            if self._pass is None and not self.paused:
                self._pass = _Pass(torch.autograd._is_checkpoint_valid())
                torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def gradient_ready(self, param: Tensor) -> None:
        with self._lock:
            if param not in self._names or self._averagers.get(id(param)) != id(self):
                return
            self._touched.add(param)
            self.backward_began()
            if (current := self._pass) is None:
                return
            self._send_buffers(current)
            current.hook_calls[param] += 1
            if self._bucket_of.get(param, current.sent) < current.sent:
                current.late.add(param)
            while current.sent < len(self._buckets) and self._next_is_ready(current):
                self._send_next(current)

    def _make_buckets(self) -> None:
        self._names = {
            param: f"{self._name}/{name}"
            for name, param in self._replicas.parameters.items()
            if param.requires_grad or param in self._names
        }
        self._hooks.add(self._names)
        self._claims, self._expected_calls = dict.fromkeys(map(id, self._names), id(self)), None
        sparse = {m.weight for m in self._replicas.structure.embeddings.values() if m.sparse}
        dense = (param for param in reversed(self._names) if param not in sparse)
        self._buckets = buckets.group(self._name, dense, self._bucket_bytes)
        self._bucket_of = {p: i for i, each in enumerate(self._buckets) for p in each.params}

    def _send_buffers(self, current: _Pass) -> None:
        """Starts the broadcast of the leader's buffers, ahead of the first bucket."""
        if self._shares_buffers and (packed := self._replicas.buffers) and not current.transfers:
            self._start(current, f"{self._name}/buffers", packed.pack(), broadcast=True)

    def _next_is_ready(self, current: _Pass) -> bool:
        expected = self._expected_calls
        return all(
            current.hook_calls[param] >= (1 if expected is None else expected[param])
            for param in self._buckets[current.sent].params
        )

    def _send_next(self, current: _Pass) -> None:
        bucket = self._buckets[current.sent]
        current.sent += 1
        bucket.fill()
        self._start(current, bucket.name, bucket.flat)

    def _start(
        self, current: _Pass, name: str, tensor: Tensor, op: str = "mean", broadcast: bool = False
    ) -> None:
        handover, client = Handover(tensor), self._client

        def run() -> None:
            with handover.on_worker():
                if broadcast:
                    client.broadcast(name, tensor, root=None)
                else:
                    client.all_reduce(name, tensor, op)

        current.transfers.append((self._workers.submit(run), handover))

    def _finish(self, failed: bool = False) -> None:
        with self._lock, torch.no_grad():
            current, self._pass = self._pass, None
            if current is None or not (current.hook_calls or self._others_may_have_some(current)):
                return
            touched, self._touched = self._touched, set()
            self._expected_calls = (self._expected_calls or Counter()) | current.hook_calls
            self._send_buffers(current)
            while current.sent < len(self._buckets):
                self._send_next(current)
            notes = self._notes(current, touched, failed)
            self._start(current, f"{self._name}/notes", notes, "max")
            self._wait(current)
            if failed:
                return
            *rows, (any_failed, buffers_changed, _) = notes.tolist()
            if any_failed:
                raise aiops.Error("backward raised on another trainer, so skip this batch here too")
            if emptied := [
                repr(name)
                for name, row in zip(self._names.values(), rows, strict=True)
                if row[2] == _CLEARED
            ]:
                raise aiops.InvalidArgument(optimizer_in_backward(emptied[0]))
            if buffers_changed:
                self._replicas.agree_on_buffers()
            elif self._shares_buffers:
                self._replicas.buffers.unpack()
            share_renormed_rows(self._client, self._name, self._replicas.structure)
            for param, (dense, sparse, late) in zip(self._names, rows, strict=True):
                if dense or sparse:
                    param.grad = self._mean(param, dense, sparse or late)

    def _others_may_have_some(self, current: _Pass) -> bool:
        """Says whether others may have gradients from a pass that reached no parameter here."""
        return current.accumulates and any(param.requires_grad for param in self._names)

    def _notes(self, current: _Pass, touched: set[Tensor], failed: bool) -> Tensor:
        """For each parameter: whether its gradient is dense, whether it is sparse, and whether
        its bucket went without it. A last row is about the pass as a whole."""
        notes = []
        for param in self._names:
            used = param in touched and param.grad is not None
            sparse = param.grad is not None and param.grad.is_sparse
            cleared = param in current.hook_calls and cleared_by_a_hook(param)
            missed = _CLEARED if cleared else int(param in current.late)
            notes.append([used and not sparse, used and sparse, missed])
        buffers_changed = self._shares_buffers and self._replicas.buffers_have_changed()
        return torch.tensor([*notes, [failed, buffers_changed, 0]], dtype=torch.uint8)

    def _wait(self, current: _Pass) -> None:
        """Each transfer has the client's deadline. After a failure, the rest do not begin."""
        futures = [future for future, _ in current.transfers]
        try:
            for future, handover in current.transfers:
                future.result()
                handover.take_back()
        except BaseException as error:
            for future in futures:
                future.cancel()
            if isinstance(error, Exception):
                wait(futures)
            else:  # Ctrl-C must not wait for the other trainers.
                self._client.close()
            raise

    def _mean(self, param: Tensor, dense: bool, bucket_is_wrong: bool) -> Tensor:
        name, grad = self._names[param], param.grad
        if not dense:
            return buckets.mean_of_sparse(self._client, name, param)
        if grad is None or grad.is_sparse:
            grad = torch.zeros_like(param) if grad is None else torch.zeros_like(param).add_(grad)
        if param in self._bucket_of and not bucket_is_wrong:
            return grad.copy_(self._buckets[self._bucket_of[param]].views[param])
        self._client.all_reduce(name, grad)
        return grad
