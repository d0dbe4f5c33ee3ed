"""The `.grad` of a table's anchor: an empty tensor that passes some operations on to the table.

Zeroing, norms, scaling and clamping reach the table's gradient. To the rest it is just empty.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

import aiops

_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_READS = _NORMS | {"abs", "pow", "__pow__", "square", "sum", "max", "isfinite", "isinf", "isnan"}
_SCALINGS = {"mul_", "div_", "true_divide_", "__imul__", "__idiv__", "__itruediv__"}
_CLAMPS = {"clamp_", "clamp_min_", "clamp_max_", "clip_", "nan_to_num_"}
_OTHER_WRITES = {"__setitem__", "__iadd__", "__isub__", "data.__set__", "all_reduce"}
_NO_WRITES = {"detach_", "requires_grad_", "share_memory_"}


class ProxyTarget(Protocol):
    """The gradient of one table, as its proxies use it."""

    name: str

    def read(self, proxy: GradProxy) -> Tensor:
        """Returns the gradient's rows, with those of a repeated id summed."""

    def edit(self, proxy: GradProxy, change: Callable[[Tensor], object], linear: bool) -> None:
        """Lets `change` write to the gradient's rows. It is `linear` if it only scales them."""

    def zero(self) -> None:
        """Drops the gradient."""

    def unscale(self, factor: Tensor) -> None:
        """Notes that a GradScaler has multiplied the other gradients by this factor."""


class GradProxy(Tensor):
    """An empty gradient that stands for `target`."""

    target: ProxyTarget

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            first, rest = (args[0], args[1:]) if args else (None, ())
            is_list = isinstance(first, list | tuple)
            operands: list[Any] = list(args[0]) if is_list else [first]
            proxies = {at: each for at, each in enumerate(operands) if isinstance(each, cls)}
            if not proxies:
                return func(*args, **kwargs)
            if name in ("data.__get__", "detach"):
                return first
            if name in _READS:
                for at, proxy in proxies.items():
                    operands[at] = proxy.target.read(proxy)
                return func(operands if is_list else operands[0], *rest, **kwargs)
            for at, proxy in proxies.items():
                if name == "zero_":
                    proxy.target.zero()
                elif name == "_amp_foreach_non_finite_check_and_unscale_":
                    proxy.target.unscale(rest[1])
                elif name in _SCALINGS or name in _CLAMPS:
                    change = _on_rows(func, at if is_list else None, rest, kwargs)
                    proxy.target.edit(proxy, change, name in _SCALINGS)
                elif _writes(name):
                    raise aiops.InvalidArgument(
                        f"{name} cannot be applied to the gradient of table "
                        f"{proxy.target.name!r}, which can only be zeroed, scaled and clipped; "
                        "leave out its anchor, the parameter with numel() == 0"
                    )
            return func(*args, **kwargs)


def _name_of(func: Any) -> str:
    """Returns the name of an operation, which is the same for a list of tensors as for one."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return f"{getattr(func.__self__, '__name__', '')}.{name}"
    return name.removeprefix("_foreach_")


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__")
    return name in _OTHER_WRITES or (in_place and name not in _NO_WRITES)


def _on_rows(
    func: Any, place: int | None, rest: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[Tensor], object]:
    """Returns `func` as a function of the rows that replace its operand, or a list's at `place`."""
    if place is None:
        return lambda rows: func(rows, *rest, **kwargs)
    own = [[each[place]] if isinstance(each, list | tuple) else each for each in rest]
    return lambda rows: func([rows], *own, **kwargs)
