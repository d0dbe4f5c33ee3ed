"""The optimizers' settings. Their arithmetic is in `aiops.kernels`."""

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
