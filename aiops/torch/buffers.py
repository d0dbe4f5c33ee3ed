"""A model's buffers in one array of bytes: a network with many BatchNorms has hundreds of small
ones, and a message for each would cost more than its gradients do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import aiops

_ALIGNMENT = 16


class PackedBuffers:
    """Those in `state_dict()`. The others are caches, which may differ between trainers."""

    def __init__(self, model: nn.Module) -> None:
        self._owners: list[tuple[nn.Module, str]] = []
        self.layout: list[dict[str, Any]] = []
        self._nbytes = 0
        own = dict(model.named_buffers(remove_duplicate=False))
        for key, name in saved(model.state_dict(keep_vars=True), own).items():
            buffer, (path, _, attribute) = own[name], name.rpartition(".")
            self._owners.append((model.get_submodule(path), attribute))
            dtype, shape = str(buffer.dtype).removeprefix("torch."), list(buffer.shape)
            self.layout.append({"name": key, "dtype": dtype, "shape": shape, "at": self._nbytes})
            self._nbytes += -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._allocate(self._buffers())

    def __bool__(self) -> bool:
        return bool(self._nbytes)

    def pack(self) -> Tensor:
        """Copies the buffers into `packed`, and returns that."""
        buffers = self._buffers()
        if buffers and buffers[0].device != self.packed.device:
            self._allocate(buffers)
        for entry, view, buffer in zip(self.layout, self._views, buffers, strict=True):
            if buffer.shape != view.shape or buffer.dtype != view.dtype:
                raise aiops.Mismatch(
                    f"the buffer {entry['name']!r} was {view.dtype} of shape {tuple(view.shape)}, "
                    f"and is now {buffer.dtype} of shape {tuple(buffer.shape)}; convert the model "
                    "before wrapping it, or register that buffer with persistent=False"
                )
        _copy(self._views, buffers)
        return self.packed

    def unpack(self) -> None:
        _copy(self._buffers(), self._views)

    def _buffers(self) -> list[Tensor]:
        """Looked up each time, because modules replace them. `.data` keeps autograd unaware."""
        return [getattr(module, attribute).data for module, attribute in self._owners]

    def _allocate(self, buffers: list[Tensor]) -> None:
        device = buffers[0].device if buffers else "cpu"
        self.packed = torch.zeros(self._nbytes, dtype=torch.uint8, device=device)
        self._views = list(views(self.packed, self.layout).values())


def saved(state: Mapping[str, Any], own: Mapping[str, Tensor]) -> dict[str, str]:
    """For each key of `state` that is one of `own`, its name there. Wrappers rename keys."""
    by_identity = {id(tensor): name for name, tensor in own.items()}
    names = {key: key if key in own else by_identity.get(id(state[key])) for key in state}
    return {key: name for key, name in names.items() if name is not None}


def views(packed: Tensor, layout: Iterable[dict[str, Any]]) -> dict[str, Tensor]:
    result = {}
    for entry in layout:
        shape, dtype = torch.Size(entry["shape"]), getattr(torch, entry["dtype"])
        part = packed[entry["at"] : entry["at"] + shape.numel() * dtype.itemsize]
        result[entry["name"]] = part.view(dtype).view(shape)
    return result


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Grouped by dtype, a GPU does each group in one kernel."""
    groups: dict[torch.dtype, list[int]] = {}
    for index, target in enumerate(targets):
        groups.setdefault(target.dtype, []).append(index)
    for group in groups.values():
        torch._foreach_copy_([targets[i] for i in group], [sources[i] for i in group])
