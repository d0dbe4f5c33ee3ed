"""Turns an optimizer's settings into calls of the update kernel."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from aiops.kernels import arithmetic
from aiops.optim.optimizers import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Optimizer,
    RMSprop,
    RowwiseAdagrad,
)
from aiops.protocol.spec import FLOAT16, FLOAT32, sum_dtype
from wire import Array, DType

TABLE_RULE_SIZE = 16  # Its kind, whether it uses each of three states, and its coefficients.


class Rule(NamedTuple):
    """An optimizer's step as the update kernel takes it."""

    kernel: int
    coefficients: Array


_last: tuple[object, Rule] = None, Rule(0, np.empty(0))


def slots(optimizer: Optimizer) -> tuple[str | None, str | None, str | None]:
    """Returns the state arrays that the kernel takes, in its order, under torch.optim's names."""
    match optimizer:
        case SGD(momentum=momentum):
            return "momentum_buffer" if momentum else None, None, None
        case Adagrad() | RowwiseAdagrad():
            return "sum", None, None
        case FTRL():
            return "linear", "sum", None
        case RMSprop(centered=centered, momentum=momentum):
            mean = "grad_avg" if centered else None
            return "square_avg", mean, "momentum_buffer" if momentum else None
        case Adam(amsgrad=amsgrad) | AdamW(amsgrad=amsgrad):
            return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if amsgrad else None
    raise AssertionError(optimizer)


def initial_state(optimizer: Optimizer) -> float:
    if isinstance(optimizer, Adagrad | RowwiseAdagrad):
        return optimizer.initial_accumulator_value
    return 0.0


def rule(optimizer: Optimizer, dtype: DType, step: int, divisor: float, *, sparse: bool) -> Rule:
    """Returns the update for the `step`-th gradient of weights of `dtype`, counted from 1."""
    global _last
    if step > 2 and isinstance(optimizer, (SGD, RMSprop)):
        step = 2  # All later steps are alike, and share an entry in the cache.
    key, last = (optimizer, dtype, step, divisor, sparse), _last  # Another thread may replace it.
    if key != last[0]:  # It spares the hashing.
        _last = last = key, _rule(*key)
    return last[1]


@functools.lru_cache(maxsize=256)
def _rule(optimizer: Optimizer, dtype: DType, step: int, divisor: float, sparse: bool) -> Rule:
    assert isinstance(optimizer, SGD | Adagrad | RMSprop | Adam | AdamW)
    decay, lr = optimizer.weight_decay, optimizer.lr
    match optimizer:
        case SGD(momentum=0):
            kernel, own = arithmetic.SGD, [lr]
        case SGD(momentum=momentum):
            take = 1.0 if step == 1 else 1 - optimizer.dampening
            mix = [1.0, momentum] if optimizer.nesterov else [0.0, 1.0]
            kernel, own = arithmetic.MOMENTUM, [lr, momentum, take, *mix]
        case Adagrad():
            lr /= 1 + (step - 1) * optimizer.lr_decay
            kernel, own = arithmetic.ADAGRAD, [lr, optimizer.eps]
        case RMSprop(alpha=alpha, momentum=momentum):
            kernel, own = arithmetic.RMSPROP, [lr, optimizer.eps, alpha, 1 - alpha, momentum, 0.0]
        case Adam(betas=(beta1, beta2)) | AdamW(betas=(beta1, beta2)):
            shrink = 1.0
            if isinstance(optimizer, AdamW) or optimizer.decoupled_weight_decay:
                shrink, decay = 1 - lr * decay, 0.0
            lr /= 1 - beta1**step
            root = math.sqrt(1 - beta2**step)
            if sparse:  # torch.optim.SparseAdam adds eps before the correction, not after.
                lr, root = lr * root, 1.0
            kernel = arithmetic.ADAM
            own = [lr, optimizer.eps, 1 - beta1, beta2, 1 - beta2, root, shrink]
    wide = sum_dtype(dtype)
    limits = [float(ml_dtypes.finfo(kind).max) for kind in (dtype, wide)]
    signed_divisor = -divisor if optimizer.maximize else divisor
    with np.errstate(over="ignore"):
        return Rule(kernel, np.array([signed_divisor, *limits, decay, *own], wide))


@functools.lru_cache(maxsize=256)
def table_rule(optimizer: Optimizer, step: int, divisor: float) -> bytes:
    """Returns a table's `step`-th update as a row of the `rules` of `table_updates.update()`."""
    if isinstance(optimizer, RowwiseAdagrad | FTRL):
        lr, own = optimizer.lr, [-divisor if optimizer.maximize else divisor]
        if isinstance(optimizer, FTRL):
            kind = arithmetic.FTRL
            own += [lr, lr * optimizer.l1, lr * optimizer.l2, optimizer.beta]
        else:
            kind, lr = arithmetic.ROWWISE_ADAGRAD, lr / (1 + (step - 1) * optimizer.lr_decay)
            own += [lr, optimizer.weight_decay, optimizer.eps]
    else:
        kind, coefficients = rule(optimizer, FLOAT32, step, divisor, sparse=True)
        own = coefficients.tolist()
    row = [kind, *map(bool, slots(optimizer)), *own]
    with np.errstate(over="ignore"):
        return np.array(row + [0] * (TABLE_RULE_SIZE - len(row)), FLOAT32).tobytes()


def widen(halves: Array, target: Array) -> Array:
    convert = arithmetic.widen_float16 if halves.dtype == FLOAT16 else arithmetic.widen_bfloat16
    convert(halves.view(np.uint16), target)
    return target


def narrow(values: Array, halves: Array) -> Array:
    convert = arithmetic.narrow_float16 if halves.dtype == FLOAT16 else arithmetic.narrow_bfloat16
    convert(values, halves.view(np.uint16))
    return halves
