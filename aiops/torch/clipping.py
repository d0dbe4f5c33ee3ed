"""Clipping under a `ServerOptimizer`, where `.grad` holds only this trainer's own gradient.

Under DDP a script clips the mean. Here only the servers know it, so torch's `clip_grad_norm_` is
handed over to them, and a step in which the script has clipped in some other way is refused.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import aiops
from aiops.torch.anchors import is_anchor
from aiops.torch.client import is_eager
from aiops.torch.clip_detection import looks_clipped, sample_of
from aiops.torch.lookups import tables_left_out
from aiops.torch.owner import Owner
from aiops.torch.registry import Registry
from aiops.torch.slots import Slot, named

_WAY_OUT = "call optimizer.clip_grad_norm_(max_norm) in its place, which clips the mean"
_clippings: weakref.WeakSet[Clipping] = weakref.WeakSet()
_lock = threading.Lock()


class _Postponed(NamedTuple):
    """A call of torch's `clip_grad_norm_` that is left to the servers."""

    max_norm: float
    grads: list[tuple[Tensor, weakref.ref[Tensor], int]]  # Parameter, gradient and its version.
    clip_here: Callable[[], None]


class Clipping:
    """What one optimizer knows of clipping in the current step."""

    def __init__(self, client: aiops.BlockingClient, registry: Registry, owner: Owner) -> None:
        self._client, self._registry, self._owner = client, registry, owner
        self._max_norm = math.inf
        self._postponed: _Postponed | None = None
        self._samples: dict[Slot, Tensor] = {}  # Of gradients as backward left them.
        self._fault: str | None = None
        self._is_watching = isinstance(client.mode, aiops.Sync) and client.world_size != 1
        if self._is_watching:
            with _lock:
                _clippings.add(self)
                _watch_torch()

    @property
    def max_norm(self) -> float | None:
        limit = min(self._max_norm, self._postponed.max_norm if self._postponed else math.inf)
        return limit if limit < math.inf else None

    def clip(self, max_norm: float) -> None:
        if is_eager(self._client):
            raise _not_when_eager()
        self._max_norm = min(self._max_norm, max_norm)

    def note_gradient(self, slot: Slot) -> None:
        """From the hook. A gradient that was sent needs no sample, since its copy is kept."""
        self._samples.pop(slot, None)
        grad = slot.param.grad
        if self._is_watching and not (slot.sent or grad is None or grad.is_sparse):
            self._samples[slot] = sample_of(grad).clone()

    def postpone(
        self, params: list[Tensor], max_norm: float, norm: Tensor, clip_here: Callable[[], None]
    ) -> bool:
        """Says whether the servers will do what torch's `clip_grad_norm_` is about to."""
        slots, given = self._registry.slots_of(self._owner.params), set(params)
        own = [slot for slot in slots if slot.owner == self._owner.name]
        if math.isinf(max_norm) or not (touched := [slot for slot in own if slot.param in given]):
            return False
        if is_eager(self._client):
            raise _not_when_eager()
        self._check_postponed()
        grads, total = {p: p.grad for p in params if p.grad is not None}, float(norm)
        dense = {param: grad for param, grad in grads.items() if not is_anchor(param)}
        left_out = tables_left_out(self._owner.model, given)
        trained = {slot.param for slot in own if slot.param.grad is not None}
        is_whole = dense.keys() == trained and not left_out
        # torch does not pass on which norm it took, so the value has to tell.
        is_l2 = not math.isfinite(total) or math.isclose(
            total, norm_of(grads.values()), rel_tol=0.01
        )
        if is_whole and is_l2 and max_norm > 0:
            marks = [(param, weakref.ref(grad), grad._version) for param, grad in dense.items()]
            limit = min(max_norm, self._postponed.max_norm if self._postponed else math.inf)
            self._postponed = _Postponed(limit, marks, clip_here)
            return True
        if total > max_norm:
            how = "with other parameters than the optimizer's or another norm than 2"
            if left_out:
                how = f"without table {min(left_out)!r}, and the servers can only clip all at once"
            self._fault = (
                f"clip_grad_norm_ has clipped this trainer's own gradient of {named(touched)}, "
                f"{how}; {_WAY_OUT}"
            )
        return False

    def before_local_step(self, optimizer: torch.optim.Optimizer) -> None:
        """A plain optimizer is about to apply the gradients, so the servers will not clip them."""
        self._check_postponed()
        params = (param for group in optimizer.param_groups for param in group["params"])
        if self._postponed and any(p in self._owner.params and not is_anchor(p) for p in params):
            self._postponed.clip_here()
            self._postponed = None

    def fault(self, changed: list[Slot], unscaled_by: float) -> str | None:
        """Why this step must not be applied. `changed` are those whose sent copy is outdated."""
        self._check_postponed()
        if self._fault or not self._is_watching:
            return self._fault
        sent = {slot: sample_of(slot.snapshot) for slot in changed if slot.snapshot is not None}
        pairs = [
            (before, sample_of(grad))
            for slot, before in (sent | self._samples).items()
            if (grad := slot.param.grad) is not None and not grad.is_sparse and slot.fits
        ]
        if looks_clipped(pairs, unscaled_by, self._client.world_size or 1):
            return (
                "this trainer has clipped its own gradient, or rescaled it by a factor that the "
                f"others may not share (put such a factor on the loss); {_WAY_OUT}"
            )
        return None

    def drop_gradients(self) -> None:
        self._postponed = self._fault = None
        self._samples.clear()

    def end_step(self) -> None:
        self._max_norm = math.inf
        self.drop_gradients()

    def _check_postponed(self) -> None:
        """Forgets it if its gradients have been dropped, and notes a fault if they have changed."""
        if self._postponed is None or not (marks := self._postponed.grads):
            return
        now = [param.grad if param.grad is grad() else None for param, grad, _ in marks]
        if all(grad is None for grad in now):
            self._postponed = None
        elif [None if grad is None else grad._version for grad in now] != [m[2] for m in marks]:
            self._fault = (
                "a gradient changed after clip_grad_norm_, and the servers can only clip what "
                "step() sends; clip last, or call optimizer.clip_grad_norm_(max_norm)"
            )


def norm_of(grads: Iterable[Tensor]) -> float:
    """The L2 norm of all the gradients together, sparse ones included."""
    norms: list[Tensor] = []
    for grad in grads:
        values = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
        wide = torch.promote_types(grad.dtype, torch.float32)
        norm = torch.linalg.vector_norm(values, dtype=wide)
        norms.append(norm.to(norms[0].device) if norms else norm)
    return math.hypot(*torch.stack(norms).tolist()) if norms else 0.0


def shrinkage(norm: float, max_norm: float) -> float:
    """What torch's `clip_grad_norm_` divides a gradient of this norm by."""
    return max(1.0, (norm + 1e-6) / max_norm) if math.isfinite(norm) else 1.0


def _not_when_eager() -> aiops.InvalidArgument:
    return aiops.InvalidArgument(
        "gradients cannot be clipped with eager=True, where each is applied as soon as it is "
        "sent; use eager=False, and optimizer.clip_grad_norm_(max_norm)"
    )


def _all() -> list[Clipping]:
    with _lock:
        return list(_clippings)


@functools.cache
def _watch_torch() -> None:
    """Wraps the half of `clip_grad_norm_` that scales, which it looks up at every call, so it
    does not matter how a script has imported it. torch also offers it as `clip_grads_with_norm_`,
    which Hugging Face's Trainer calls."""
    utils: Any = torch.nn.utils
    scale = utils.clip_grad._clip_grads_with_norm_

    def scale_or_postpone(
        parameters: Any, max_norm: float, total_norm: Tensor, foreach: bool | None = None
    ) -> None:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        here = functools.partial(scale, params, max_norm, total_norm, foreach)
        if not sum(each.postpone(params, float(max_norm), total_norm, here) for each in _all()):
            here()

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for each in () if getattr(optimizer, "_commits_tables", False) else _all():
            each.before_local_step(optimizer)

    utils.clip_grad._clip_grads_with_norm_ = utils.clip_grads_with_norm_ = scale_or_postpone
    register_optimizer_step_pre_hook(before_step)
