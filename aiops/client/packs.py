"""Small parameters travel many to a message, end to end in one tensor: a *pack*."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from aiops.client.channel import Sink
from aiops.client.replicas import Replica
from aiops.device import DeviceDestination, DeviceSpan, Flat, concatenated
from aiops.protocol.placement import PACK_BYTES, PACK_PARAMETERS_MAX, Placement
from wire import Array, DType, Message, WireError
from wire.frames import Descriptor, items

_F = TypeVar("_F", Array, Flat)


class Kind(NamedTuple):
    """What the gradients of one pack have in common."""

    shard: int
    weights: DType
    values: DType
    merged: int
    gpu: Hashable  # The kind of its spans, or None on the host.


@dataclass(slots=True)
class Pack:
    """Gradients for one message."""

    kind: Kind
    placements: list[Placement] = field(default_factory=list)
    parts: list[Flat] = field(default_factory=list)
    copied: int = 0  # So many parts are the pack's own, and each may hold several gradients.
    nbytes: int = 0

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"params": [each.id for each in self.placements]}
        if self.kind.merged > 1:
            fields["merged"] = self.kind.merged
        return fields

    def values(self) -> Flat:
        if self.kind.gpu is not None:
            return concatenated(cast("list[DeviceSpan]", self.parts))
        return self.parts[0] if len(self.parts) == 1 else _joined(self.parts)

    def unpacked(self) -> Iterator[tuple[Placement, Flat]]:
        if self.kind.gpu is not None:
            return zip(self.placements, self.parts, strict=True)
        parts = _cut(self.values(), [each.size for each in self.placements])
        return zip(self.placements, parts, strict=True)


class Packs:
    """Collects a trainer's small gradients. Those on the host are copied at once, so they are not
    borrowed. Those on a GPU are joined there when their pack leaves."""

    def __init__(self) -> None:
        self._full: list[Pack] = []
        self._open: dict[tuple[int, DType, DType, int, Hashable], Pack] = {}
        self._waiting: set[Placement] = set()  # Those in the open packs.

    def add(self, gradients: Mapping[Placement, Flat], merged: int) -> None:
        if not self._waiting.isdisjoint(gradients):  # Two of one parameter must keep their order.
            self._full = self.take(0)
        self._waiting.update(gradients)
        for placement, values in gradients.items():
            gpu = values.kind if type(values) is DeviceSpan else None
            kind = placement.shards[0], placement.spec.dtype, values.dtype, merged, gpu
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
            if len(pack.parts) > pack.copied and pack.kind.gpu is None:
                pack.parts[pack.copied :] = [_joined(pack.parts[pack.copied :])]
                pack.copied += 1

    def take(self, min_bytes: int) -> list[Pack]:
        """Hands over the packs that are full or have at least so many bytes, in their order."""
        taken, self._full = self._full, []
        for kind, pack in [*self._open.items()]:
            if pack.nbytes >= min_bytes:
                taken.append(self._open.pop(kind))
                self._waiting.difference_update(pack.placements)
        return taken

    def put_back(self, packs: list[Pack]) -> None:
        self._full[:0] = packs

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
        on_gpu: list[tuple[DeviceDestination, int, int]] = []
        for id, size in zip(message.fields["params"], message.fields["sizes"], strict=True):
            part, start = values[start : start + size], start + size
            if not isinstance(replica := self._replicas.get(id), Replica):
                continue
            if (flat := replica.flat) is not None and (flat.size, flat.dtype) == (size, part.dtype):
                flat[:] = part
                continue
            require_whole(replica.placement, part)
            if isinstance(destination := replica.destination, DeviceDestination):
                on_gpu.append((destination, start - size, start))
            else:
                (landing := destination.landing(span := slice(0, size)))[:] = part
                destination.landed(span, landing)
        if on_gpu:
            staging = (first := on_gpu[0][0]).staging
            (pinned := staging.pack_landing(first, values.size))[:] = values
            staging.pack_landed(pinned, on_gpu)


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


def _joined(parts: list[Flat]) -> Array:
    return np.concatenate(cast("list[Array]", parts))


def _cut(values: _F, sizes: list[int]) -> list[_F]:
    edges = itertools.accumulate(sizes, initial=0)
    return [values[start:stop] for start, stop in itertools.pairwise(edges)]
