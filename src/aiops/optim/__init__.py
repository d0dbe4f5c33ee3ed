"""Update rules. The settings are here; `rules` and `kernels` load numba, so only servers do."""

from aiops.optim.optimizers import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop"]
