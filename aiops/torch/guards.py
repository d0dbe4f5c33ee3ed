"""Stand-ins that make a script wait for a weight which is still on its way.

They are in place only while a step is pending. A hook on `forward()` would not do, since a parent
may read a child's weight without calling the child.
"""

from __future__ import annotations

import inspect
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

_ATTRIBUTES = "grad requires_grad shape ndim dtype itemsize device is_cuda is_sparse _version"
_METHODS = "size dim numel is_floating_point is_complex"
_READS_NO_VALUES = {
    Tensor.grad.__set__,  # type: ignore[union-attr]
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}
_ZERO_GRAD_DEPTH = 7  # It is this many frames above a lookup, at most.


class ArrivingParameter(nn.Parameter):
    """The class of a parameter until it is whole, for those who hold it without its module."""

    wait_for_all: ClassVar[Callable[[], None]]  # Gives each such parameter its own class back.

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _READS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        cls.wait_for_all()
        return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        ArrivingParameter.wait_for_all()
        return self.__deepcopy__(memo)


class GuardedParameters(UserDict[str, Any]):
    """Takes the place of a module's `_parameters`, and hands out each only when it is whole."""

    def __init__(self, module: nn.Module, wait_for: Callable[[Tensor], None]) -> None:
        self.data, self._module, self._wait_for = module._parameters, module, wait_for
        vars(module)["_parameters"] = self

    def remove(self) -> None:
        if vars(self._module)["_parameters"] is self:
            vars(self._module)["_parameters"] = self.data

    def __getitem__(self, name: str) -> Any:
        param = self.data[name]
        if type(param) is ArrivingParameter and not _is_zeroing_gradients():
            self._wait_for(param)
        return param

    def copy(self) -> Any:
        return type(self.data)(self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a plain dict."""
        return type(self.data), (list(self.items()),)


def unguarded(module: nn.Module) -> Mapping[str, Any]:
    """A module's own parameters, for a caller that does not read their values."""
    parameters: Any = module._parameters
    return parameters.data if type(parameters) is GuardedParameters else parameters


def _is_zeroing_gradients() -> bool:
    """`model.zero_grad()` goes through all parameters, and often comes right after a step."""
    frame = inspect.currentframe()
    for _ in range(_ZERO_GRAD_DEPTH):
        if frame is None or (frame := frame.f_back) is None:
            return False
        if frame.f_code is nn.Module.zero_grad.__code__:
            return True
    return False
