"""Sends gradients from autograd's hooks, and takes back those that have changed by `step()`."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

import aiops

log = logging.getLogger("aiops.torch")

_REPLACEMENTS_MAX = 3  # In a row, after which a gradient is no longer sent early.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class Slot:
    """A parameter that the servers hold."""

    name: str
    param: Tensor
    optimizer: aiops.Optimizer | None  # As registered.
    trained: bool = False
    taken_over: bool = False
    hooked: bool = False
    # What was sent is a copy. It cannot be torn by an edit, and comparing with it finds every
    # edit, even one through `.data`, which no version counter sees.
    snapshot: Tensor | None = None
    sent: bool = False
    replaced: bool = False
    replacements: int = 0
    _address: int = 0
    _version: int = 0

    def remember(self) -> None:
        self._address, self._version = self.param.data_ptr(), self.param._version

    @property
    def moved(self) -> bool:
        return self.param.data_ptr() != self._address

    @property
    def edited(self) -> bool:
        """By the user, since the servers last wrote it."""
        return self.param._version != self._version or self.moved


class EarlySender:
    def __init__(self, client: aiops.BlockingClient) -> None:
        self._client = client
        self._said_so = False

    def offer(self, slot: Slot) -> None:
        """From the hook, which may run many times in a step."""
        grad = slot.param.grad
        if slot.sent:
            if is_eager(self._client):
                raise too_late_for_eager(f"the gradient of {named([slot])}")
            self.take_back([slot])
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
                differs = (_bits(snapshot) != _bits(grad.detach())).any()
                on_gpu.setdefault(grad.device, {})[slot] = differs
            elif not _same_on_host(snapshot, grad.detach()):
                changed.append(slot)
        for answers in on_gpu.values():
            differing = torch.stack([*answers.values()]).tolist()
            changed += [slot for slot, differs in zip(answers, differing, strict=True) if differs]
        return changed

    def take_back(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if slot.sent:
                self._client.discard_grads(slot.name)
                slot.sent, slot.replaced = False, True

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
                "clipping is, aiops.Sync(max_grad_norm=...)",
                named(given_up),
            )


def is_eager(client: aiops.BlockingClient) -> bool:
    return isinstance(client.mode, aiops.Sync) and client.mode.eager


def too_late_for_eager(what: str) -> aiops.InvalidArgument:
    return aiops.InvalidArgument(
        f"{what} changed after it was sent, and with eager=True the update is applied at once, "
        "without that change; make changes before backward, accumulate under no_sync(), or use "
        "eager=False"
    )


def named(slots: list[Slot]) -> str:
    return repr(slots[0].name) + (f" (and {len(slots) - 1} more)" if len(slots) > 1 else "")


def _alike(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _bits(tensor: Tensor) -> Tensor:
    """As integers, NaN equals itself."""
    return tensor.view(_BITS[tensor.itemsize])


def _same_on_host(a: Tensor, b: Tensor) -> bool:
    """NumPy's comparison is vectorised, and torch.equal is not."""
    return bool((_bits(a).numpy() == _bits(b).numpy()).all())
