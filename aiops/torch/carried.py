"""What one trainer of a `DataParallel` hands to another: the model, and the objects in `state=`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

import aiops
from aiops.protocol.model_layout import Buffer
from aiops.torch import buffers, portable
from aiops.torch.buffers import PackedBuffers
from aiops.torch.portable import Encoder
from aiops.torch.replicas import Replicas, described
from aiops.torch.structure import Structure, dtype_name

_HOST = torch.device("cpu")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def checked(state: Mapping[str, Stateful] | None, model: nn.Module) -> dict[str, Stateful] | None:
    """Refuses now what could not be sent after a crash."""
    if state is None:
        return None
    if not isinstance(state, Mapping) or not all(type(key) is str for key in state):
        raise aiops.InvalidType(
            'state must be a dict of names and objects, such as {"optimizer": optimizer}, got '
            + (f"the keys {[*state]}" if isinstance(state, Mapping) else type(state).__name__)
        )
    for key, each in state.items():
        for method in ("state_dict", "load_state_dict"):
            if not callable(getattr(each, method, None)):
                raise aiops.InvalidType(
                    f"state[{key!r}] is of type {type(each).__name__}, which has no {method}(); "
                    "put it into an object that has state_dict() and load_state_dict()"
                )
    _export_objects(state, model, Encoder())
    return dict(state)


class Carried:
    """One wrapper's part of a handover."""

    def __init__(self, replicas: Replicas, objects: dict[str, Stateful] | None) -> None:
        self.objects = objects
        self.replicas, self.model = replicas, replicas.model

    def export(self, encoder: Encoder) -> dict[str, Any]:
        structure = Structure(self.model)
        layout = buffers.lay_out(structure, self.replicas.caches)
        model = {
            "values": {name: param.data for param, name in structure.names.items()},
            "names": {name: structure.names[param] for name, param in structure.parameters.items()},
            "trained": [name for param, name in structure.names.items() if param.requires_grad],
            "graded": [
                name
                for p, name in structure.names.items()
                if p.is_leaf and p.grad is not None
                if not p.grad.is_sparse
            ],
            "layout": [tuple(entry) for entry in layout],
            "buffers": PackedBuffers(structure, layout).pack(),
            "agreement": self.replicas.agreement(),
        }
        objects = self.objects
        return {
            "model": encoder.encode(model, "the model"),
            **({} if objects is None else _export_objects(objects, self.model, encoder)),
        }

    def take(
        self, sent: dict[str, Any], arrays: Sequence[Tensor], is_new: bool, with_buffers: bool
    ) -> None:
        """Loads what `export()` has given on another trainer. `is_new`: this one has restarted."""
        own, theirs = sorted(self.objects or ()), sorted(sent.get("objects", ()))
        if own != theirs:
            raise aiops.Mismatch(
                f"state= has {own} here, and {theirs} on the others; give the same on all"
            )
        model = portable.decode(sent["model"], arrays, _HOST)
        self._take_parameters(model, is_new)
        if with_buffers:
            packed = PackedBuffers(Structure(self.model), [Buffer(*e) for e in model["layout"]])
            packed.packed.copy_(model["buffers"])
            packed.unpack()
        self.replicas.assume(model["agreement"])
        device = next((param.device for param in self.model.parameters()), _HOST)
        for path, tree in sent.get("extra", {}).items():
            self.model.get_submodule(path).set_extra_state(portable.decode(tree, arrays, device))
        for key, each in (self.objects or {}).items():
            state = portable.decode(sent["objects"][key], arrays, device)
            try:
                each.load_state_dict(state)
            except Exception as error:
                raise aiops.Mismatch(
                    f"state[{key!r}] cannot load the state dict of the other trainers: {error!r}; "
                    "build it as they have it by now"
                ) from error
            if isinstance(each, torch.optim.Optimizer):
                _undo_casts(each, state)

    def _take_parameters(self, model: dict[str, Any], is_new: bool) -> None:
        values = {name: model["values"][first] for name, first in model["names"].items()}
        for name, param in self.model.named_parameters():
            if is_lazy(param) and name in values:
                param.materialize(values[name].shape)
        own = Structure(self.model).parameters
        for name in sorted(own.keys() | values.keys()):
            ours, theirs = (_kind(each.get(name)) for each in (own, values))
            if ours != theirs:
                raise aiops.Mismatch(
                    f"the parameter {name!r} is {described(ours)} here, and {described(theirs)} on "
                    "the trainers that have trained on; build the model as they have it by now"
                )
        trained, graded = set(model["trained"]), set(model["graded"])
        for name, value in model["values"].items():
            target = own[name]
            with torch.no_grad():
                target.copy_(value)
            if target.requires_grad != (name in trained):
                target.requires_grad_(name in trained)
            if is_new:  # Optimizers update a parameter whose gradient is zero, but not None.
                target.grad = torch.zeros_like(target) if name in graded else None


def _export_objects(
    objects: Mapping[str, Stateful], model: nn.Module, encoder: Encoder
) -> dict[str, Any]:
    return {
        "objects": {
            key: encoder.encode(each.state_dict(), f"state[{key!r}].state_dict()")
            for key, each in objects.items()
        },
        "extra": {
            path: encoder.encode(module.get_extra_state(), f"get_extra_state() of {path!r}")
            for path, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        },
    }


def _undo_casts(optimizer: torch.optim.Optimizer, loaded: Any) -> None:
    """torch casts loaded state to its parameter's dtype, which NAdam's and ASGD's does not have."""
    if not isinstance(loaded, dict) or not loaded.keys() >= {"state", "param_groups"}:
        return
    for group, saved in zip(optimizer.param_groups, loaded["param_groups"], strict=False):
        for param, number in zip(group["params"], saved["params"], strict=False):
            for key, value in loaded["state"].get(number, {}).items():
                own = optimizer.state[param].get(key)
                if (
                    isinstance(own, Tensor)
                    and isinstance(value, Tensor)
                    and own.dtype != value.dtype
                ):
                    optimizer.state[param][key] = value


def _kind(tensor: Tensor | None) -> list[Any] | None:
    return None if tensor is None else [dtype_name(tensor), [*tensor.shape]]
