"""Sends gradients from autograd's hooks, and takes back those that have changed by `step()`."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

import aiops
from aiops.torch.client import is_eager
from aiops.torch.fingerprints import bits
from aiops.torch.slots import Slot, named

log = logging.getLogger("aiops.torch")

_REPLACEMENTS_MAX = 3  # In a row, after which a gradient is no longer sent early.
_COMPARED_BYTES_MAX = 32 << 20  # Of the gradients that are put end to end for one comparison.
_JOINED_BYTES_MAX = 4 << 20  # Copying a larger one takes longer than its own launches would.

K = TypeVar("K")
_Pair: TypeAlias = tuple[Tensor, Tensor]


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
        changed, on_gpu = [], dict[Slot, _Pair]()
        for slot in slots:
            if not slot.sent or (snapshot := slot.snapshot) is None:
                continue
            grad = slot.param.grad
            if grad is None or grad.is_sparse or not _alike(snapshot, grad):
                changed.append(slot)
            elif grad.is_cuda:
                on_gpu[slot] = snapshot, grad
            elif not _same_on_host(snapshot, grad.detach()):
                changed.append(slot)
        return changed + differing(on_gpu)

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


def differing(pairs: Mapping[K, _Pair]) -> list[K]:
    """Returns the keys of the pairs whose two tensors differ in any bit. On a GPU, launches and
    waits cost more than reading does, so small tensors are compared together. If all are equal,
    it waits once."""
    groups: list[list[K]] = []
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[K], int]] = {}
    for key, (tensor, _) in pairs.items():
        if (nbytes := tensor.nbytes) > _JOINED_BYTES_MAX:
            groups.append([key])
            continue
        group, filled = filling.get(kind := (tensor.device, tensor.dtype), (None, 0))
        if group is None or filled + nbytes > _COMPARED_BYTES_MAX:
            group, filled = [], 0
            groups.append(group)
        group.append(key)
        filling[kind] = group, filled + nbytes
    suspects = [[key] for group in _differing_groups(pairs, groups) for key in group]
    return [key for (key,) in _differing_groups(pairs, suspects)]


@torch.no_grad()
def _differing_groups(pairs: Mapping[K, _Pair], groups: list[list[K]]) -> list[list[K]]:
    if not groups:
        return []
    answers = []
    for group in groups:
        sent, now = map(_joined, zip(*(pairs[key] for key in group), strict=True))
        answers.append((sent != now).any())
    fetched = torch.stack([answer.to(answers[0].device) for answer in answers]).tolist()
    return [group for group, differs in zip(groups, fetched, strict=True) if differs]


def _joined(tensors: tuple[Tensor, ...]) -> Tensor:
    return bits(
        tensors[0] if len(tensors) == 1 else torch.cat([each.flatten() for each in tensors])
    )


def _alike(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _same_on_host(a: Tensor, b: Tensor) -> bool:
    """NumPy's comparison is vectorised, and torch.equal is not."""
    return bool((bits(a).numpy() == bits(b).numpy()).all())
