"""State dicts as JSON and arrays of bytes, so that they travel exactly and without pickle."""

from __future__ import annotations

import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import aiops
from aiops.torch.structure import dtype_name

_SEQUENCES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)
}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_DEPTH_MAX = 64


class Encoder:
    """Turns values into trees for JSON, which refer to `tensors` by position."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []  # Not copies.

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        """`path` names the value in errors."""
        kind, name = type(value), type(value).__name__
        if depth > _DEPTH_MAX:
            raise _refusal(path, f"nested more than {_DEPTH_MAX} deep, or contains itself")

        def each(values: Any) -> list[Any]:
            return [self.encode(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(values)]

        def pairs() -> list[Any]:
            items = (
                self.encode(item, f"{path}[{key!r}]", depth + 1) for key, item in value.items()
            )
            keys = (self.encode(key, f"a key of {path}", depth + 1) for key in value)
            return [*zip(keys, items, strict=True)]

        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return ["float", struct.pack("<d", value).hex()]
        if kind is complex:
            return ["complex", each([value.real, value.imag])]
        if kind is range:
            return ["range", [value.start, value.stop, value.step]]
        if kind in (bytes, bytearray):
            return [name, self._add_bytes(value)]
        if kind in _SEQUENCES.values():
            return [name, each(value)]
        if kind is deque:
            return ["deque", each(value), value.maxlen]
        if kind in _MAPPINGS.values():  # A module's state dict keeps its versions in `_metadata`.
            return [name, pairs(), self.encode(getattr(value, "_metadata", None), path, depth + 1)]
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            return ["defaultdict", pairs(), getattr(value.default_factory, "__name__", None)]
        if kind in (torch.dtype, torch.device):
            return [name, str(value).removeprefix("torch.")]
        if kind is np.ndarray or isinstance(value, np.generic):
            if value.dtype.kind in "OVT":
                raise _refusal(path, f"a NumPy value of dtype {value.dtype}")
            array = np.asarray(value)
            data = self._add_bytes(array.tobytes())
            return ["numpy", data, array.dtype.str, array.shape, kind is not np.ndarray]
        if kind in (Tensor, nn.Parameter):
            return self._tensor(value.detach(), path)
        raise _refusal(path, f"of type {name}")

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_sparse:
            parts = [self._tensor(each, path) for each in (tensor._indices(), tensor._values())]
            return ["sparse", parts, [*tensor.shape], tensor.is_coalesced()]
        if tensor.layout != torch.strided or tensor.is_nested:
            raise _refusal(path, "a tensor that is neither dense nor sparse in COO form")
        if tensor.is_quantized or tensor.is_meta:
            raise _refusal(path, "a tensor that is quantized or on the meta device")
        self.tensors.append(tensor)
        # Fused optimizers need their state in the memory format of its parameter.
        strides = torch.empty_like(tensor, device="meta").stride()
        number = len(self.tensors) - 1
        return ["tensor", number, dtype_name(tensor), [*tensor.shape], strides, tensor.is_cpu]

    def _add_bytes(self, data: bytes) -> int:
        self.tensors.append(torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)))
        return len(self.tensors) - 1


def as_bytes(tensor: Tensor) -> Tensor:
    """What travels for one of an encoder's tensors."""
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def decode(tree: Any, arrays: Sequence[Tensor], device: torch.device) -> Any:
    """`arrays` has the bytes of the encoder's tensors. Those of an accelerator go to `device`."""
    if not isinstance(tree, list):
        return tree
    name, content, *rest = tree

    def each(trees: list[Any]) -> list[Any]:
        return [decode(item, arrays, device) for item in trees]

    if name in _SEQUENCES:
        return _SEQUENCES[name](each(content))
    if name in _MAPPINGS:
        mapping = _MAPPINGS[name](dict(map(each, content)))
        if rest[0] is not None:
            mapping._metadata = decode(rest[0], arrays, device)
        return mapping
    match name:
        case "float":
            return struct.unpack("<d", bytes.fromhex(content))[0]
        case "complex":
            return complex(*each(content))
        case "range":
            return range(*content)
        case "bytes" | "bytearray":
            return (bytes if name == "bytes" else bytearray)(arrays[content].numpy())
        case "deque":
            return deque(each(content), rest[0])
        case "defaultdict":
            return defaultdict(_FACTORIES.get(rest[0]), dict(map(each, content)))
        case "dtype":
            return getattr(torch, content)
        case "device":
            return torch.device(content)
        case "numpy":
            dtype, shape, is_scalar = rest
            array = np.frombuffer(bytearray(arrays[content].numpy()), dtype).reshape(shape)
            return array[()] if is_scalar else array
        case "sparse":
            indices, values = each(content)
            return torch.sparse_coo_tensor(
                indices, values, rest[0], is_coalesced=rest[1], check_invariants=False
            )
        case "tensor":
            dtype, shape, strides, is_cpu = rest
            tensor = arrays[content].view(getattr(torch, dtype)).view(shape)
            if [*tensor.stride()] != [*strides]:
                tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
            return tensor if is_cpu else tensor.to(device)
    raise aiops.Mismatch(f"another trainer sent a {name!r}; run the same version of aiops on all")


def _refusal(path: str, what: str) -> aiops.InvalidType:
    return aiops.InvalidType(
        f"{path} is {what}, which cannot be sent to another trainer, as nothing is pickled; use "
        "tensors, NumPy arrays, numbers, strings, bytes, None and plain containers of those"
    )
