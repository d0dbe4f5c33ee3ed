"""Update rules. The settings are here; the other modules load numba."""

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

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "RowwiseAdagrad"]
