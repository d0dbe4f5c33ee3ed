"""`optimizer.state` for an optimizer that runs on the servers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

import aiops
from aiops.torch.owner import Owner
from aiops.torch.registry import Registry
from aiops.torch.slots import Slot, is_frozen
from aiops.torch.state import tensor_of

Entry: TypeAlias = dict[str, Any]

_MASTER = "master"  # The float32 weights behind a 16-bit parameter.
_SLOTS = {  # The first is always there.
    torch.optim.SGD: ("momentum_buffer",),
    torch.optim.Adagrad: ("sum",),
    torch.optim.RMSprop: ("square_avg", "grad_avg", "momentum_buffer"),
}
_ADAMS_SLOTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class ServerState(MutableMapping[Tensor, Entry]):
    """An entry is fetched when it is first read after a step, in torch's format. What the script
    then changes, sets or deletes goes back with `send()`."""

    def __init__(self, client: aiops.BlockingClient, registry: Registry, owner: Owner) -> None:
        self._client, self._slots, self._edits = client, registry.slots, registry.edits
        self._name, self._kind = owner.name, type(owner.optimizer)
        self._initial_sum = owner.optimizer.defaults.get("initial_accumulator_value", 0)
        self._entries: dict[Tensor, Entry] = {}
        self._on_servers: dict[Tensor, Entry] = {}  # Copies of entries, to find the changes.
        self._with_master: set[Slot] = set()

    def __getitem__(self, param: Tensor) -> Entry:
        """As in torch, a parameter without state gets an empty entry."""
        self._fetch([param])
        return self._entries.setdefault(param, {})

    def __setitem__(self, param: Tensor, entry: Entry) -> None:
        self._entries[param] = entry

    def __delitem__(self, param: Tensor) -> None:
        self._entries[param] = {}

    def __contains__(self, param: Any) -> bool:
        return bool(self[param])

    def __iter__(self) -> Iterator[Tensor]:
        self._fetch(list(self._own()))
        return iter([param for param, entry in self._entries.items() if entry])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.on_host(),)

    def get(self, param: Tensor, default: Any = None) -> Any:
        return self[param] or default

    def pop(self, param: Tensor, default: Any = None) -> Any:
        entry, self._entries[param] = self.get(param, default), {}
        return entry

    def clear(self) -> None:
        self.replace({})

    def replace(self, entries: Mapping[Tensor, Entry]) -> None:
        self._entries = {param: {} for param in self._own()} | dict(entries)
        self._on_servers = {}

    def fill_in(self, entries: Mapping[Tensor, Entry]) -> None:
        """Takes those entries that the servers have no trained state for."""
        stored = self._pull([param for param in entries if param in self._own()])
        self._entries = {p: each for p, each in entries.items() if not _steps(stored.get(p, {}))}

    def on_host(self) -> dict[Tensor, Entry]:
        """All entries. Those that the script has not touched take no memory on a GPU."""
        entries = self._pull([param for param in self._own() if param not in self._entries])
        return {param: entry for param, entry in (entries | self._entries).items() if entry}

    def changes(self) -> dict[Slot, Entry]:
        """What `send()` would send."""
        if not self._entries or not self._edits.count:
            return {}
        return {
            slot: entry
            for param, slot in self._own().items()
            if (entry := self._entries.get(param)) is not None
            and not (param in self._on_servers and _same(entry, self._on_servers[param]))
        }

    def send(self) -> None:
        """Replaces the servers' state with what has changed, if this trainer's changes count."""
        own = set(self._slots.values()) if self._with_master else set()
        # Assigning weights overwrites their master weights, so those are sent with every call.
        again = {slot: self._entries.get(slot.param, {}) for slot in self._with_master & own}
        for slot, entry in (again | self.changes()).items():
            self.require_fit(repr(slot.name), slot.param, entry)
            is_blank = slot.frozen and self._is_initial(entry)
            state = {} if is_blank else self._for_servers(slot.param, entry)
            self._client.assign_state(slot.name, state)
            self._on_servers[slot.param] = copied(entry, "cpu")
            if _MASTER in entry:
                self._with_master.add(slot)

    def forget(self) -> None:
        """The servers' state has moved on. An entry waits for a parameter that they lack: a lazy
        one, or a frozen one that is left off them."""
        self._entries = {
            param: entry
            for param, entry in self._entries.items()
            if torch.nn.parameter.is_lazy(param) or (param not in self._slots and is_frozen(param))
        }
        self._on_servers, self._with_master = {}, set()

    def require_fit(self, name: str, param: Tensor, entry: Entry) -> None:
        slots = _SLOTS.get(self._kind, _ADAMS_SLOTS)
        if unknown := sorted(entry.keys() - {"step", _MASTER, *slots}):
            raise aiops.Mismatch(
                f"the state of {name} has {unknown[0]!r}, and {self._kind.__name__} keeps "
                f"{', '.join(slots)}; load the state of the same kind of optimizer"
            )
        for key in entry.keys() - {"step"}:
            value = entry[key]
            if not (
                value is None or torch.nn.parameter.is_lazy(param) or value.shape == param.shape
            ):
                raise aiops.Mismatch(
                    f"{key!r} of {name} has shape {tuple(value.shape)}, and the parameter has "
                    f"{tuple(param.shape)}; load the state of the same model, with the same groups"
                )

    def _own(self) -> dict[Tensor, Slot]:
        return {param: slot for param, slot in self._slots.items() if slot.owner == self._name}

    def _fetch(self, params: list[Tensor]) -> None:
        slots = (self._slots.get(param) for param in params if param not in self._entries)
        wanted = [slot.param for slot in slots if slot and slot.owner == self._name]
        for param, entry in self._pull(wanted).items():
            self._on_servers[param], self._entries[param] = entry, copied(entry, param.device)

    def _pull(self, params: list[Tensor]) -> dict[Tensor, Entry]:
        if not params:
            return {}
        if self._edits.weights_are_arriving:
            raise aiops.InvalidArgument(
                "with eager=True the optimizer's state changes during backward, so it cannot be "
                "read between backward and the ServerOptimizer's step(); read or save it after "
                "that step(), or use eager=False"
            )
        if isinstance(self._client.mode, aiops.Async) and self._edits.has_stepped:
            self._client.flush()  # The state must hold this trainer's own steps.
        names = {param: self._slots[param].name for param in params}
        stored = self._client.pull_state(list(names.values()), skip_frozen=True)
        return {p: self._from_servers(p, stored.get(name, {})) for p, name in names.items()}

    def _is_initial(self, entry: Entry) -> bool:
        """Says whether this is the state that Adagrad gives every parameter from the start."""
        is_unused = entry.keys() == {"step", "sum"} and not _steps(entry)
        return is_unused and bool((entry["sum"] == self._initial_sum).all())

    def _from_servers(self, param: Tensor, stored: Mapping[str, Any]) -> Entry:
        step = int(stored.get("step", 0))
        if not step and self._kind is not torch.optim.Adagrad:  # It alone has state from the start.
            return {}
        keys = (*_SLOTS.get(self._kind, _ADAMS_SLOTS), _MASTER)
        entry: Entry = {key: tensor_of(stored[key]) for key in keys if key in stored}
        if self._kind is torch.optim.Adagrad and "sum" not in entry:  # It has been frozen so far.
            dtype = torch.promote_types(param.dtype, torch.float32)
            entry["sum"] = torch.full(param.shape, self._initial_sum, dtype=dtype)
        if self._kind is torch.optim.SGD:
            return entry
        return {"step": step if self._kind is torch.optim.SparseAdam else _counter(step), **entry}

    def _for_servers(self, param: Tensor, entry: Entry) -> dict[str, Any]:
        dtype = torch.promote_types(param.dtype, torch.float32)
        state = {
            key: value.detach().to_dense().to("cpu", dtype)
            for key, value in entry.items()
            if key != "step" and value is not None
        }
        weights = param.detach().cpu()
        master = state.pop(_MASTER, None)
        steps = {"step": np.array(_steps({**state, **entry}), np.int64)}
        if master is not None and dtype != param.dtype and master.to(param.dtype).equal(weights):
            return {**state, **steps, _MASTER: master, "values": weights}
        return {**state, **steps} if state else {}


def _steps(entry: Entry) -> int:
    """SGD counts none: all that matters to it is whether it has a momentum yet."""
    return int(entry.get("step", entry.get("momentum_buffer") is not None))


def _counter(step: int) -> Tensor:
    return torch.tensor(step, dtype=torch.float32 if step < 1 << 24 else torch.float64)


def copied(entry: Entry, device: torch.device | str) -> Entry:
    """The step count stays on the host, as in torch."""
    return {
        key: value.detach().to("cpu" if key == "step" else device, copy=True)
        if isinstance(value, Tensor)
        else value
        for key, value in entry.items()
    }


def _same(entry: Entry, other: Entry) -> bool:
    return entry.keys() == other.keys() and all(
        value is other[key] or torch.as_tensor(value).cpu().equal(torch.as_tensor(other[key]))
        for key, value in entry.items()
    )
