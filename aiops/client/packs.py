"""Small parameters travel many to a message, end to end in one tensor: a *pack*."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from aiops.client.channel import Sink
from aiops.client.replicas import Replica
from aiops.protocol.placement import PACK_BYTES, PACK_PARAMETERS_MAX, Placement
from wire import Array, DType, Message, WireError
from wire.frames import Descriptor, items


class Kind(NamedTuple):
    """What the gradients of one pack have in common."""

    shard: int
    weights: DType
    values: DType
    merged: int


@dataclass(slots=True)
class Pack:
    """Gradients for one message."""

    kind: Kind
    placements: list[Placement] = field(default_factory=list)
    parts: list[Array] = field(default_factory=list)
    copied: int = 0  # So many parts are the pack's own, and each may hold several gradients.
    nbytes: int = 0

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"params": [each.id for each in self.placements]}
        if self.kind.merged > 1:
            fields["merged"] = self.kind.merged
        return fields

    def values(self) -> Array:
        return self.parts[0] if len(self.parts) == 1 else np.concatenate(self.parts)


class Packs:
    """Collects a trainer's small gradients. They are copied at once, so they are not borrowed."""

    def __init__(self) -> None:
        self._full: list[Pack] = []
        self._open: dict[tuple[int, DType, DType, int], Pack] = {}
        self._waiting: set[Placement] = set()  # Those in the open packs.

    def add(self, gradients: Mapping[Placement, Array], merged: int) -> None:
        if not self._waiting.isdisjoint(gradients):  # Two of one parameter must keep their order.
            self._full = self.take(0)
        self._waiting.update(gradients)
        for placement, values in gradients.items():
            kind = placement.shards[0], placement.spec.dtype, values.dtype, merged
            pack = self._open.get(kind)
            if pack and (
                pack.nbytes + values.nbytes > PACK_BYTES
                or len(pack.placements) == PACK_PARAMETERS_MAX
            ):
                self._full.append(pack)
                self._waiting.difference_update(pack.placements)
                pack = None
            if pack is None:
                pack = self._open[kind] = Pack(Kind(*kind))
            pack.placements.append(placement)
            pack.parts.append(values)
            pack.nbytes += values.nbytes
        for pack in (*self._full, *self._open.values()):
            if len(pack.parts) > pack.copied:
                pack.parts[pack.copied :] = [np.concatenate(pack.parts[pack.copied :])]
                pack.copied += 1

    def take(self, min_bytes: int) -> list[Pack]:
        """Hands over the packs that are full or have at least so many bytes, in their order."""
        taken, self._full = self._full, []
        for kind, pack in [*self._open.items()]:
            if pack.nbytes >= min_bytes:
                taken.append(self._open.pop(kind))
                self._waiting.difference_update(pack.placements)
        return taken

    def discard(self, unwanted: Collection[Placement]) -> None:
        if not self._full and self._waiting.isdisjoint(unwanted):
            return
        for pack in self.take(0):
            parts = _cut(pack.values(), [each.size for each in pack.placements])
            pairs = zip(pack.placements, parts, strict=True)
            self.add({each: part for each, part in pairs if each not in unwanted}, pack.kind.merged)


class PackSink:
    """Copies a pack of fresh weights into the replicas. It skips those that are gone."""

    def __init__(self, replicas: Mapping[int, Sink]) -> None:
        self._replicas = replicas

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return landing_for_pack(message, wanted, in_place=True)

    def landed(self, message: Message) -> None:
        (values,), start = message.tensors, 0
        for id, size in zip(message.fields["params"], message.fields["sizes"], strict=True):
            part, start = values[start : start + size], start + size
            if not isinstance(replica := self._replicas.get(id), Replica):
                continue
            if (flat := replica.flat) is not None and (flat.size, flat.dtype) == (size, part.dtype):
                flat[:] = part
            else:
                require_whole(replica.placement, part)
                landing = replica.destination.landing(span := slice(0, size))
                landing[:] = part
                replica.destination.landed(span, landing)


def landing_for_pack(
    message: Message, wanted: list[Descriptor], in_place: bool = False
) -> Sequence[Array]:
    """With `in_place`, a pack in shared memory is not copied, so it lasts only until delivery."""
    params, sizes = items(message.fields, "params", int), items(message.fields, "sizes", int)
    dtype, count = wanted[0]
    if len(params) != len(sizes) or min(sizes, default=0) < 1 or sum(sizes) != count:
        raise WireError("a pack whose sizes do not fit its parameters and its tensor")
    return message.shared[:1] if in_place and message.shared else (np.empty(count, dtype),)


def parts_of(message: Message) -> Iterator[tuple[int, Array]]:
    """Yields the id and the values of each parameter in a pack that has landed."""
    parts = _cut(message.tensors[0], message.fields["sizes"])
    return zip(message.fields["params"], parts, strict=True)


def require_whole(placement: Placement, values: Array) -> None:
    if (values.size, values.dtype) != (placement.size, placement.spec.dtype):
        raise WireError(f"a pack whose values do not fit {placement.spec.name!r}")


def _cut(values: Array, sizes: list[int]) -> list[Array]:
    edges = itertools.accumulate(sizes, initial=0)
    return [values[start:stop] for start, stop in itertools.pairwise(edges)]
