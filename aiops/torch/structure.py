"""What a model consists of at one moment, by name. Both wrappers follow a model through this."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from aiops.torch.anchors import is_anchor
from aiops.torch.guards import unguarded
from aiops.torch.table_state import without_tables


class Place(NamedTuple):
    """Where a buffer is. Modules replace their buffers, so the tensor is looked up each time."""

    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor | None:
        buffers = self.module._buffers  # In TorchScript it is no dict, and has no get().
        return buffers[self.attribute] if self.attribute in buffers else None  # noqa: SIM401

    @property
    def persistent(self) -> bool:
        return self.attribute not in self.module._non_persistent_buffers_set


class Keys(NamedTuple):
    """The keys of `state_dict()`, which differ from attribute names where a wrapper hides."""

    parameters: dict[str, Tensor]
    buffers: dict[str, Place]
    others: tuple[str, ...]


class Structure:
    """One walk over a model. Parameters that are lazy, or stand for a table, are left out.

    The two signatures change when anything is added, removed, renamed, resized or converted,
    and that of the parameters also when one is replaced.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.parameters: dict[str, Tensor] = {}  # A tied one is here under each of its names.
        self.places: dict[str, Place] = {}  # Of all buffers, those that are None too.
        self.lazy: list[nn.Module] = []
        self.parameter_signature: list[object] = []
        self.buffer_signature: list[object] = []
        for path, module in self.modules.items():
            self._add(f"{path}." if path else "", module)

    def _add(self, prefix: str, module: nn.Module) -> None:
        for attribute, param in unguarded(module).items():
            if param is None or is_anchor(param):
                continue
            if is_lazy(param):
                self.lazy.append(module)
                continue
            self.parameters[name := prefix + attribute] = param
            self.parameter_signature += name, id(param), param.shape, param.dtype, param.device
        for attribute, buffer in module._buffers.items():
            self.places[name := prefix + attribute] = place = Place(module, attribute)
            self.buffer_signature += name, id(module), place.persistent
            if buffer is not None and not is_lazy(buffer):
                self.buffer_signature += buffer.shape, buffer.dtype, buffer.device

    @functools.cached_property
    def names(self) -> dict[Tensor, str]:
        """Each parameter's name in `named_parameters()`."""
        names: dict[Tensor, str] = {}
        for name, param in self.parameters.items():
            names.setdefault(param, name)
        return names

    @functools.cached_property
    def embeddings(self) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
        kinds = nn.Embedding, nn.EmbeddingBag
        return {path: each for path, each in self.modules.items() if isinstance(each, kinds)}

    @functools.cached_property
    def keys(self) -> Keys:
        with without_tables():
            state = self._model.state_dict(keep_vars=True)
        places = {id(place.tensor): place for place in self.places.values()}
        parameters, buffers, others = {}, {}, []
        for key, value in state.items():
            if not isinstance(value, Tensor) or is_lazy(value):
                others.append(key)
            elif key in self.parameters or value in self.names:
                parameters[key] = self.parameters.get(key, value)
            elif place := self.places.get(key) or places.get(id(value)):
                buffers[key] = place
            else:
                others.append(key)
        return Keys(parameters, buffers, tuple(sorted(others)))

    def after_materializing(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Has each lazy layer call `callback()` once, between making its weights and using them.
        Returns a function that takes these hooks off."""

        def hook(module: nn.Module, _: object) -> None:
            handles[module].remove()
            callback()

        def remove() -> None:
            for handle in handles.values():
                handle.remove()

        handles = {each: each.register_forward_pre_hook(hook) for each in dict.fromkeys(self.lazy)}
        return remove


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
