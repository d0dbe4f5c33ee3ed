"""The collectives with which trainers that have all stood by pass on one trainer's state."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

import aiops
from aiops.torch import portable
from aiops.torch.portable import Encoder
from aiops.torch.replicas import retried, text_from

_UNAWAITED_BYTES_MAX = 64 << 20  # Bounds the copies that a donor and the bystanders hold.


class Role(IntEnum):
    GONE = 0  # It died before it could say.
    STARTING = 1  # It is making its first wrapper, in a job that it has been in from the start.
    RESTARTED = 2  # The same, in a job that was running.
    REFUSED = 3  # That, without `state=`.
    TRAINING = 4
    FINISHED = 5  # At the end of `join()`, with the final model.
    BEHIND = 6  # At the end of `join()`, after the others have trained on.
    STOPPING = 7  # Under `throw_on_early_termination`, it has seen that another has finished.


@dataclass
class Handover:
    roles: dict[int, Role]  # By rank.
    donor: int | None = None
    takers: list[int] = field(default_factory=list)
    tree: dict[str, Any] = field(default_factory=dict)
    arrays: list[Tensor] = field(default_factory=list)  # On a taker.

    def ranks(self, *roles: Role) -> list[int]:
        return [rank for rank, role in self.roles.items() if role in roles]


Export = Callable[[Encoder], dict[str, Any]]


def hand_over(client: aiops.BlockingClient, role: Role, export: Export) -> Handover:
    """All trainers call it. If the donor dies half-way, they choose another."""

    def attempt(series: aiops.BlockingSeries) -> Handover:
        ranks = series.attendance().ranks
        roles = torch.tensor([role * (rank == client.rank) for rank in ranks], device="cpu")
        series.wait(series.all_reduce(roles, "max"))
        handover = Handover(dict(zip(ranks, map(Role, roles.tolist()), strict=True)))
        _choose(handover)
        if handover.donor is not None:
            _transfer(series, handover, client.rank, export)
        return handover

    return retried(client, "DataParallel/handover", attempt)


def _choose(handover: Handover) -> None:
    """A restarted trainer gets nothing at the end of `join()`: that is no start of a step."""
    if handover.ranks(Role.STOPPING):
        return
    if training := handover.ranks(Role.TRAINING):
        handover.takers = handover.ranks(Role.STARTING, Role.RESTARTED)
        handover.donor = training[0] if handover.takers else None
    elif finished := handover.ranks(Role.FINISHED):
        others = [r for r in handover.ranks(Role.FINISHED, Role.BEHIND) if r != finished[-1]]
        handover.donor, handover.takers = finished[-1] if others else None, others  # As in DDP.


def _transfer(
    series: aiops.BlockingSeries, handover: Handover, rank: int | None, export: Export
) -> None:
    encoder, text = Encoder(), ""
    if rank == handover.donor:
        try:
            tree = export(encoder)
            text = json.dumps([tree, [tensor.nbytes for tensor in encoder.tensors]])
        except Exception as error:  # It is the takers who cannot go on.
            text = json.dumps([{"fault": f"rank {rank} cannot send its state: {error}"}, []])
    handover.tree, sizes = json.loads(text_from(series, handover.donor, text))
    unawaited = 0
    for index, size in enumerate(sizes):
        if rank == handover.donor and size:
            array = portable.as_bytes(encoder.tensors[index])
        else:
            array = torch.empty(size, dtype=torch.uint8, device="cpu")
        if rank in handover.takers:
            handover.arrays.append(array)
        series.broadcast(array, handover.donor)
        if (unawaited := unawaited + size) > _UNAWAITED_BYTES_MAX:
            series.wait()
            unawaited = 0
