"""The update rules in plain NumPy, for a dense gradient or for some rows."""

import numpy as np

import aiops

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    ("Adagrad", {"weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "alpha": 0.9}),
    ("RMSprop", {"momentum": 0.5, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 1e-3}),
    ("Adam", {}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.1}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.5), "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.2, "amsgrad": True, "maximize": True}),
]


class Reference:
    def __init__(self, optimizer, weights):
        self.optimizer, self.weights, self.t = optimizer, weights.astype(np.float64), 0
        self.state = np.zeros((3, *weights.shape))
        self.state[0] = getattr(optimizer, "initial_accumulator_value", 0)

    def step(self, grad, rows=None):
        """`grad` is dense either way. With `rows`, only those move."""
        o, at = self.optimizer, slice(None) if rows is None else rows
        w, (a, b, c), g = self.weights[at], self.state[:, at], grad[at] * (-1 if o.maximize else 1)
        self.t += 1
        if isinstance(o, aiops.AdamW) or getattr(o, "decoupled_weight_decay", False):
            w = w * (1 - o.lr * o.weight_decay)
        else:
            g = g + o.weight_decay * w
        if isinstance(o, aiops.SGD):
            a = g if self.t == 1 or not o.momentum else o.momentum * a + (1 - o.dampening) * g
            move = g + o.momentum * a if o.nesterov else a
        elif isinstance(o, aiops.Adagrad):
            a = a + g * g
            move = g / (np.sqrt(a) + o.eps) / (1 + (self.t - 1) * o.lr_decay)
        elif isinstance(o, aiops.RMSprop):
            a = o.alpha * a + (1 - o.alpha) * g * g
            b = (o.alpha * b + (1 - o.alpha) * g) * o.centered
            move = c = o.momentum * c + g / (np.sqrt(a - b * b) + o.eps)
        else:
            a = o.betas[0] * a + (1 - o.betas[0]) * g
            b = o.betas[1] * b + (1 - o.betas[1]) * g * g
            c = np.maximum(b, c) if o.amsgrad else b
            root = np.sqrt(1 - o.betas[1] ** self.t)
            eps = o.eps if rows is None else o.eps / root
            move = a / (1 - o.betas[0] ** self.t) / (np.sqrt(c) / root + eps)
        self.weights[at], self.state[:, at] = w - o.lr * move, (a, b, c)
