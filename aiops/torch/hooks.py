"""Callbacks that do not keep their owner alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import ParamSpec

from torch import Tensor

_P = ParamSpec("_P")


def weakly(method: Callable[_P, object]) -> Callable[_P, None]:
    """A function that calls a bound method for as long as the method's object lives."""
    weak = weakref.WeakMethod(method)

    def call(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if (alive := weak()) is not None:
            alive(*args, **kwargs)

    return call


class GradientHooks:
    """Calls a bound method whenever backward has added to a parameter's `.grad`, for as long as
    the method's object lives."""

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        self._hook = weakly(method)
        self._hook.is_of_aiops = True  # type: ignore[attr-defined]
        self._params: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def add(self, params: Iterable[Tensor]) -> None:
        """Hooks those that are not hooked yet. A frozen one cannot be until it is unfrozen."""
        for param in params:
            if id(param) not in self._params and param.requires_grad:
                self._params[id(param)] = param
                weakref.finalize(self, param.register_post_accumulate_grad_hook(self._hook).remove)


def cleared_by_a_hook(param: Tensor) -> bool:
    """Says whether a script's hook seems to have used up the gradient that backward just made."""
    hooks = (param._post_accumulate_grad_hooks or {}).values()
    return param.grad is None and not all(hasattr(hook, "is_of_aiops") for hook in hooks)


def optimizer_in_backward(name: str) -> str:
    return (
        f"a hook on {name} has cleared its gradient during backward, so only this trainer's own "
        "gradient was applied; step the optimizer after backward"
    )
