"""Hooks on parameters that do not keep their owner alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor


def after_accumulation(param: Tensor, method: Callable[[Tensor], None]) -> None:
    """Calls a bound method whenever backward has added to `param.grad`, while its object lives."""
    weak = weakref.WeakMethod(method)

    def hook(param: Tensor) -> None:
        if (alive := weak()) is not None:
            alive(param)

    handle = param.register_post_accumulate_grad_hook(hook)
    weakref.finalize(method.__self__, handle.remove)  # type: ignore[attr-defined]
