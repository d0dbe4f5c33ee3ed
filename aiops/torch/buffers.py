"""A model's buffers in one array of bytes: a network with many BatchNorms has hundreds of small
ones, and a message for each would cost more than its gradients do."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

import aiops
from aiops.protocol.model_layout import Buffer
from aiops.torch.structure import Place, Structure, dtype_name

_ALIGNMENT = 16


def lay_out(structure: Structure, left_out: Collection[str] = ()) -> tuple[Buffer, ...]:
    """Gives each buffer an offset. Those in `left_out` get none, unless they are persistent."""
    layout, at = [], 0
    for name, place in sorted(_places(structure).items()):
        if (buffer := place.tensor) is None or is_lazy(buffer):
            continue
        if not _is_plain(buffer) and place.persistent:
            raise aiops.InvalidType(
                f"the buffer {name!r} is sparse, quantized or on the meta device, so it cannot be "
                "sent; make it a dense tensor, or register it with persistent=False"
            )
        if _is_plain(buffer) and (place.persistent or name not in left_out):
            layout.append(Buffer(name, dtype_name(buffer), (*buffer.shape,), at, place.persistent))
            at += _padded(layout[-1])
    return tuple(layout)


def resized_caches(before: Iterable[Buffer], after: Iterable[Buffer]) -> set[str]:
    """Buffers that are not persistent and change shape are caches: each trainer keeps its own."""
    shapes = {each.name: each.shape for each in before if not each.persistent}
    return {each.name for each in after if shapes.get(each.name, each.shape) != each.shape}


def repacked(layout: Iterable[Buffer], persistent: bool) -> tuple[Buffer, ...]:
    """The buffers that are persistent, or those that are not, with no gaps between them."""
    chosen, at = [], 0
    for entry in layout:
        if entry.persistent == persistent:
            chosen.append(entry._replace(at=at))
            at += _padded(entry)
    return tuple(chosen)


def nbytes(layout: Iterable[Buffer]) -> int:
    return max((entry.at + _padded(entry) for entry in layout), default=0)


def views(packed: Tensor, layout: Iterable[Buffer]) -> dict[str, Tensor]:
    """Each buffer's part of `packed`, in its own dtype and shape."""
    return {
        entry.name: packed[entry.at : entry.at + _size(entry)].view(_dtype(entry)).view(entry.shape)
        for entry in layout
    }


class PackedBuffers:
    """Copies between a model's buffers and one array, by name. The layout may be another
    trainer's, or a checkpoint's."""

    def __init__(self, structure: Structure, layout: Sequence[Buffer]) -> None:
        places = _places(structure)
        own = [(entry, places[entry.name]) for entry in layout if entry.name in places]
        devices = (buffer.device for _, place in own if (buffer := place.tensor) is not None)
        self.packed = torch.zeros(nbytes(layout), dtype=torch.uint8, device=next(devices, "cpu"))
        parts = views(self.packed, layout)
        self._parts = [(place, parts[entry.name]) for entry, place in own]

    def __bool__(self) -> bool:
        return bool(len(self.packed))

    def pack(self) -> Tensor:
        """Copies the buffers that fit the layout into `packed`, and returns that."""
        _copy(
            [(view, own) for place, view in self._parts if (own := _like(place, view)) is not None]
        )
        return self.packed

    def unpack(self, persistent_only: bool = False, keep_shapes: bool = False) -> None:
        """A persistent buffer that is None, or of another shape, is replaced, or with `keep_shapes`
        left alone."""
        pairs = []
        for place, view in self._parts:
            if persistent_only and not place.persistent:
                continue
            own, before = _like(place, view), place.tensor
            if own is not None and 0 not in own.stride() and not own.is_inference():
                pairs.append((own, view))
            elif own is not None or (place.persistent and not keep_shapes):
                device = view.device if before is None else before.device
                place.module._buffers[place.attribute] = view.to(device, copy=True)
        _copy(pairs)


def _places(structure: Structure) -> dict[str, Place]:
    """By their keys in `state_dict()`, or else by their names."""
    saved = set(structure.keys.buffers.values())
    rest = {name: place for name, place in structure.places.items() if place not in saved}
    return rest | structure.keys.buffers


def _like(place: Place, view: Tensor) -> Tensor | None:
    """The buffer, if it has the view's shape and dtype. `.data` keeps autograd unaware."""
    buffer = place.tensor
    if buffer is None or is_lazy(buffer) or not _is_plain(buffer):
        return None
    return buffer.data if (buffer.shape, buffer.dtype) == (view.shape, view.dtype) else None


def _is_plain(buffer: Tensor) -> bool:
    return buffer.layout == torch.strided and not (buffer.is_quantized or buffer.is_meta)


def _dtype(entry: Buffer) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, entry.dtype)
    return dtype


def _size(entry: Buffer) -> int:
    return math.prod(entry.shape) * _dtype(entry).itemsize


def _padded(entry: Buffer) -> int:
    return -(-_size(entry) // _ALIGNMENT) * _ALIGNMENT


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copies each second tensor into the first. A GPU does each dtype's group in one kernel."""
    groups: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for pair in pairs:
        groups.setdefault(pair[0].dtype, []).append(pair)
    for group in groups.values():
        torch._foreach_copy_([target for target, _ in group], [source for _, source in group])
