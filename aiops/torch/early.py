"""Sends gradients from autograd's hooks, and takes back those that have changed by `step()`."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

import aiops
from aiops.torch.client import is_eager
from aiops.torch.fingerprints import bits
from aiops.torch.slots import Slot, named

log = logging.getLogger("aiops.torch")

_REPLACEMENTS_MAX = 3  # In a row, after which a gradient is no longer sent early.


class EarlySender:
    """Lets the upload of one optimizer's gradients overlap the rest of backward."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self._client = client
        self._said_so = False

    def offer(self, slot: Slot) -> None:
        """From the hook, which may run many times in a step."""
        grad = slot.param.grad
        if slot.sent:
            if is_eager(self._client):
                raise too_late_for_eager(f"the gradient of {named([slot])}")
            take_back(self._client, [slot])
        if slot.replaced or slot.replacements >= _REPLACEMENTS_MAX or slot.edited:
            return
        if grad is None or grad.is_sparse:  # An embedding's comes last in backward anyway.
            return
        if not _alike(slot.snapshot, grad):
            slot.snapshot = torch.empty_like(grad, memory_format=torch.contiguous_format)
        assert slot.snapshot is not None
        self._client.send_grad(slot.name, slot.snapshot.copy_(grad.detach()))
        slot.sent = True

    def changed(self, slots: Iterable[Slot]) -> list[Slot]:
        """Those whose `.grad` no longer has the bits that were sent."""
        changed, on_gpu = [], dict[torch.device, dict[Slot, Tensor]]()
        for slot in slots:
            if not slot.sent or (snapshot := slot.snapshot) is None:
                continue
            grad = slot.param.grad
            if grad is None or grad.is_sparse or not _alike(snapshot, grad):
                changed.append(slot)
            elif grad.is_cuda:  # The answers are fetched together, since each fetch is a wait.
                differs = (bits(snapshot) != bits(grad.detach())).any()
                on_gpu.setdefault(grad.device, {})[slot] = differs
            elif not _same_on_host(snapshot, grad.detach()):
                changed.append(slot)
        for answers in on_gpu.values():
            differing = torch.stack([*answers.values()]).tolist()
            changed += [slot for slot, differs in zip(answers, differing, strict=True) if differs]
        return changed

    def end_step(self, slots: Iterable[Slot]) -> None:
        given_up = []
        for slot in slots:
            if slot.sent:
                slot.replacements = 0
            elif slot.replaced:
                slot.replacements += 1
                if slot.replacements == _REPLACEMENTS_MAX:
                    given_up.append(slot)
                    slot.snapshot = None
            slot.sent = slot.replaced = False
        if given_up and not self._said_so:
            self._said_so = True
            log.warning(
                "the gradient of %s keeps changing after its hook has sent it, so it is now sent "
                "at step(), without overlap. If accumulation is the cause, use no_sync(); if "
                "clipping is, optimizer.clip_grad_norm_()",
                named(given_up),
            )


def take_back(client: aiops.BlockingClient, slots: Iterable[Slot]) -> None:
    for slot in slots:
        if slot.sent:
            client.discard_grads(slot.name)
            slot.sent, slot.replaced = False, True


def too_late_for_eager(what: str) -> aiops.InvalidArgument:
    return aiops.InvalidArgument(
        f"{what} changed after it was sent, and with eager=True the update is applied at once, "
        "without that change; make changes before backward, accumulate under no_sync(), or use "
        "eager=False"
    )


def _alike(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _same_on_host(a: Tensor, b: Tensor) -> bool:
    """NumPy's comparison is vectorised, and torch.equal is not."""
    return bool((bits(a).numpy() == bits(b).numpy()).all())
