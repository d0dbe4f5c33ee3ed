"""Averages a model's gradients over the trainers while backward runs."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

import aiops
from aiops.errors import RootLeft
from aiops.torch import buckets
from aiops.torch.buckets import Buckets
from aiops.torch.hooks import GradientHooks, cleared_by_a_hook, optimizer_in_backward
from aiops.torch.renorm import share_renormed_rows
from aiops.torch.replicas import Replicas, drain

_CLEARED = 2  # In the notes: the bucket lacks a gradient because a script's hook took it.


class Listener(Protocol):
    def after_meeting(self, standing_by: list[str], trainers: int, lacking: int) -> float:
        """Returns the factor for the means of this backward pass."""

    def after_backward(self) -> None: ...


@dataclass
class _Pass:
    """One backward pass."""

    accumulates: bool  # False under autograd.grad(), which may well reach no parameter.
    hook_calls: Counter[Tensor] = field(default_factory=Counter)  # Ordered by each one's last.
    series: aiops.BlockingSeries | None = None
    buffers: int | None = None  # The number of their broadcast in the series.
    sent: list[int] = field(default_factory=list)  # Each bucket's number in the series.
    late: set[Tensor] = field(default_factory=set)  # Changed after their bucket had gone.


class Averager:
    """Sends each backward pass as one series of collectives: the buffers, the buckets, and notes.

    A bucket goes when its hooks have run as often as in earlier passes. That is only a guess, so
    the trainers compare notes at the end, and average again what went too early.
    """

    def __init__(
        self,
        replicas: Replicas,
        client: aiops.BlockingClient,
        name: str,
        series_name: Callable[[], str],
        bucket_bytes: float,
        shares_buffers: bool,
        averagers: dict[int, int],
        listener: Listener,
    ) -> None:
        """`averagers` is shared by a client's wrappers. For each parameter, by `id()`, it has the
        one that averages it: the last that ran forward, if a model is wrapped more than once."""
        self.paused = False
        self.defers_buffers = False  # To the next forward pass, which is not this class's job.
        self._listener = listener
        self._replicas, self._client, self._name = replicas, client, name
        self.series_name = series_name
        self._bucket_bytes, self.shares_buffers = bucket_bytes, shares_buffers
        self._averagers, self._claims = averagers, dict[int, int]()
        self._lock = threading.RLock()  # Each GPU's hooks run on a thread of their own.
        self.names: dict[Tensor, str] = {}  # Those that need a gradient, or once did.
        self._expected_calls: Counter[Tensor] | None = None
        self._touched: set[Tensor] = set()  # Since the last average, so under no_sync() too.
        self._hooks = GradientHooks(self.gradient_ready)
        self._pass: _Pass | None = None
        self._order_is_guessed = True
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
        if has_changed or any(p.requires_grad and p not in self.names for p in params):
            self._make_buckets()
        self._averagers.update(self._claims)

    def start_over(self) -> None:
        """Forgets all passes, so that it sends what the averager of a new trainer would."""
        self.names = {}
        self._make_buckets()
        self._averagers.update(self._claims)

    def has_buffers(self) -> bool:
        return self.shares_buffers and bool(self._replicas.buffers)

    def backward_began(self) -> None:
        """Best called from the outputs' hooks. From a parameter's hook under reentrant
        checkpointing, the callback would run at the end of that segment, not of the pass."""
        with self._lock:
            if self._pass is None and not self.paused:
                self._pass = _Pass(torch.autograd._is_checkpoint_valid())
                torch.autograd.Variable._execution_engine.queue_callback(self._finish)
                # The trainers then meet while the first gradients are computed. Buffers wait for
                # the first of those, as a checkpointed layer may yet change them.
                if self._others_may_have_some(self._pass) and not self._sends_buffers():
                    self._series(self._pass)

    def gradient_ready(self, param: Tensor) -> None:
        with self._lock:
            if param not in self.names or self._averagers.get(id(param)) != id(self):
                return
            self._touched.add(param)
            self.backward_began()
            if (current := self._pass) is None:
                return
            self._series(current)
            current.hook_calls[param] = current.hook_calls.pop(param, 0) + 1
            if self._buckets.index_of.get(param, len(current.sent)) < len(current.sent):
                current.late.add(param)
            while len(current.sent) < len(self._buckets.all) and self._next_is_ready(current):
                self._send_next(current)

    def _make_buckets(self) -> None:
        self.names = {
            param: f"{self._name}/{name}"
            for name, param in self._replicas.parameters.items()
            if param.requires_grad or param in self.names
        }
        self._hooks.add(self.names)
        self._claims, self._expected_calls = dict.fromkeys(map(id, self.names), id(self)), None
        sparse = {m.weight for m in self._replicas.structure.embeddings.values() if m.sparse}
        order = [param for param in reversed(self.names) if param not in sparse]
        self._buckets = Buckets(self.names, order, self._bucket_bytes)
        self._order_is_guessed = True

    def _sends_buffers(self) -> bool:
        return not self.defers_buffers and self.has_buffers()

    def _series(self, current: _Pass) -> aiops.BlockingSeries:
        """Returns the pass's series, which begins with the broadcast of the leader's buffers."""
        if current.series is None:
            packed = self._replicas.buffers.pack() if self._sends_buffers() else None
            about = self._buckets.about
            if packed is not None:
                about += f", and {len(packed)} bytes of buffers"
            current.series = self._client.open_series(self.series_name(), about)
            if packed is not None:
                current.buffers = current.series.broadcast(packed, root=None)
        return current.series

    def _next_is_ready(self, current: _Pass) -> bool:
        expected = self._expected_calls
        return all(
            current.hook_calls[param] >= (1 if expected is None else expected[param])
            for param in reversed(self._buckets.all[len(current.sent)].views)
        )

    def _send_next(self, current: _Pass) -> None:
        bucket = self._buckets.all[len(current.sent)]
        bucket.fill()
        current.sent.append(self._series(current).all_reduce(bucket.flat))

    def _finish(self, failed: bool = False) -> None:
        with self._lock, torch.no_grad():
            current, self._pass = self._pass, None
            if current is None or not (current.series or self._others_may_have_some(current)):
                return
            touched, self._touched = self._touched, set()
            self._expected_calls = (self._expected_calls or Counter()) | current.hook_calls
            series = self._series(current)
            with self._awaiting(series):
                while len(current.sent) < len(self._buckets.all):
                    self._send_next(current)
                number = series.all_reduce(notes := self._notes(current, touched, failed), "max")
                if (turns := self._turns(current)) is not None:
                    series.all_reduce(turns, "max")
                series.end()
                series.wait(number)  # The notes overtake the buckets that are still under way.
                ranks, standing_by, lacking = series.attendance()
                factor = self._listener.after_meeting(standing_by, len(ranks), lacking)
                if failed:
                    return
                *rows, (any_failed, buffers_changed, _) = notes.tolist()
                if any_failed:
                    raise aiops.Error(
                        "backward raised on another trainer, so skip this batch here too"
                    )
                noted = dict(zip(self.names, rows, strict=True))
                left_over = self._take_means(current, noted, factor)
                leader_left = _root_left(series, current.buffers)
            if buffers_changed or leader_left:
                self._replicas.agree_on_buffers()
            elif current.buffers is not None:
                self._replicas.buffers.unpack()
            share_renormed_rows(self._client, self._name, self._replicas.structure)
            for param, dense in left_over.items():
                name = self.names[param]
                if dense:
                    self._client.all_reduce(name, buckets.dense_gradient(param))
                else:
                    param.grad = buckets.mean_of_sparse(self._client, name, param)
                if factor != 1 and param.grad is not None:
                    param.grad.mul_(factor)
            if turns is not None:
                self._reorder(turns)
            self._listener.after_backward()

    @contextlib.contextmanager
    def _awaiting(self, series: aiops.BlockingSeries) -> Iterator[None]:
        """Leaves nothing under way, also after an error: the next pass fills the same buckets."""
        try:
            yield
        except Exception:
            with contextlib.suppress(aiops.Error):
                drain(series)
            raise
        except BaseException:  # Ctrl-C must not wait for the other trainers.
            self._client.close()
            raise
        drain(series)

    def _take_means(
        self, current: _Pass, rows: dict[Tensor, list[int]], factor: float
    ) -> dict[Tensor, bool]:
        """Copies each bucket to the gradients as it comes back. Returns the parameters that must
        be averaged on their own, each with whether its gradient is dense."""
        from_buckets: list[list[Tensor]] = [[] for _ in current.sent]
        left_over = {}
        for param, (dense, sparse, missed) in rows.items():
            if missed == _CLEARED:
                raise aiops.InvalidArgument(optimizer_in_backward(repr(self.names[param])))
            if dense and not (sparse or missed) and param in self._buckets.index_of:
                from_buckets[self._buckets.index_of[param]].append(param)
            elif dense or sparse:
                left_over[param] = bool(dense)
        for bucket, number, params in zip(
            self._buckets.all, current.sent, from_buckets, strict=True
        ):
            self._series(current).wait(number)
            bucket.copy_out(params, factor)
        return left_over

    def _turns(self, current: _Pass) -> Tensor | None:
        """Until the buckets follow a real pass, returns when each of their gradients was complete
        in this one. Those that it did not reach come last, where they hold up no others."""
        if not self._order_is_guessed:
            return None
        turn_of = {param: turn for turn, param in enumerate(current.hook_calls)}
        turns = [turn_of.get(param, len(self.names)) for param in self._buckets.order]
        return torch.tensor(turns, dtype=torch.int32, device="cpu")

    def _reorder(self, turns: Tensor) -> None:
        old = self._buckets
        order = [old.order[index] for index in turns.argsort(stable=True).tolist()]
        self._order_is_guessed = False
        if any(now is not before for now, before in zip(order, old.order, strict=True)):
            self._buckets = Buckets(self.names, order, self._bucket_bytes)

    def _others_may_have_some(self, current: _Pass) -> bool:
        """Says whether others may have gradients from a pass that reached no parameter here."""
        return current.accumulates and any(param.requires_grad for param in self.names)

    def _notes(self, current: _Pass, touched: set[Tensor], failed: bool) -> Tensor:
        """For each parameter: whether its gradient is dense, whether it is sparse, and whether
        its bucket went without it. A last row is about the pass as a whole."""
        notes = []
        for param in self.names:
            used = param in touched and param.grad is not None
            sparse = param.grad is not None and param.grad.is_sparse
            cleared = param in current.hook_calls and cleared_by_a_hook(param)
            missed = _CLEARED if cleared else int(param in current.late)
            notes.append([used and not sparse, used and sparse, missed])
        buffers_changed = self.shares_buffers and self._replicas.buffers_have_changed()
        return torch.tensor([*notes, [failed, buffers_changed, 0]], dtype=torch.uint8)


def _root_left(series: aiops.BlockingSeries, broadcast: int | None) -> bool:
    try:
        if broadcast is not None:
            series.wait(broadcast)
    except RootLeft:
        return True
    return False
