"""What the samples must hold, by `torch.optim`, in the terms of docs/reference/formats.md."""

from collections import Counter

import numpy as np
import torch

import aiops
from tests.server.persistence import samples
from tests.server.persistence.samples import PARAMETERS, RANKS, STEPS, TABLES


class Parameter:
    def __init__(self, values, kind, settings):
        self.weights = torch.tensor(values, dtype=torch.float32)
        self.optimizer = getattr(torch.optim, kind)([self.weights], **settings)
        self.settings, self.step = self.optimizer.param_groups[0], 0

    def update(self, gradient):
        """Adagrad leaves a row with a gradient of zero alone, so this serves for sparse ones."""
        before = self.weights.clone()
        self.weights.grad = torch.tensor(gradient, dtype=torch.float32)
        self.optimizer.step()
        self.weights.copy_(torch.where(self.weights.isfinite(), self.weights, before))
        self.step += 1

    def arrays(self):
        arrays = {"values": self.weights, **self.optimizer.state[self.weights]}
        return {key: each.numpy().ravel() for key, each in arrays.items() if key != "step"}

    def content(self):
        return {**self.arrays(), "step": self.step, "outer.step": 0, "lr": self.settings["lr"]}


class Table:
    def __init__(self, min_count=1, ttl_steps=np.inf, max_rows=None, max_candidates=None):
        self.min_count, self.ttl_steps, self.max_rows = min_count, ttl_steps, max_rows
        self.rows, self.updated_at, self.counts, self.step = {}, {}, Counter(), 0

    def update(self, gradients, counts):
        self.step += 1
        for id, gradient in gradients.items():
            if id not in self.rows:
                self.counts[id] += counts[id]
                if self.counts[id] < self.min_count:
                    continue
                del self.counts[id]
                first = [samples.FIRST_VALUE] * 2
                self.rows[id] = Parameter(first, "Adagrad", {"lr": samples.TABLE_LR})
            self.rows[id].update(gradient)
            self.updated_at[id] = self.step
        alive = [id for id in self.rows if self.step - self.updated_at[id] < self.ttl_steps]
        newest = sorted(alive, key=self.updated_at.get, reverse=True)[: self.max_rows]
        self.rows = {id: self.rows[id] for id in newest}

    def content(self):
        content = {"step": self.step, "lr": samples.TABLE_LR}
        content |= {(id, "counts"): count for id, count in self.counts.items()}
        for id, row in self.rows.items():
            content |= {(id, key): array for key, array in row.arrays().items()}
        return content


class Job:
    """It begins with the sample's finished steps."""

    def __init__(self, sample):
        self.sample, self.targets = sample, {}
        for name in sample.names:
            if name in TABLES:
                self.targets[name] = Table(**TABLES[name])
            else:
                self.targets[name] = Parameter(samples.first_weights(name), *PARAMETERS[name][2:])
        for step in range(STEPS):
            if step == samples.TUNED_AT and "w" in sample.names:
                self.tune("w", samples.TUNED_LR)
            for ranks in [[0], [1]] if isinstance(sample.mode, aiops.Async) else [RANKS]:
                self.apply(step, dict.fromkeys(sample.names, ranks))

    def tune(self, name, lr):
        self.targets[name].settings["lr"] = lr

    def apply(self, step, senders):
        """`senders` has, for each name, the ranks whose gradients count."""
        sums, counts = {}, {}
        for name, ranks in senders.items():
            sums[name], counts[name] = _add_up(name, step, ranks)
        divisor = 1 if isinstance(self.sample.mode, aiops.Async) else len(RANKS)
        if max_norm := getattr(self.sample.mode, "max_grad_norm", None):
            flat = [each for total in sums.values() for each in total.values()]
            norm = np.sqrt(sum(np.square(each).sum() for each in flat)) / divisor
            assert norm > max_norm
            divisor *= (norm + 1e-6) / max_norm
        for name, total in sums.items():
            mean = {key: each / divisor for key, each in total.items()}
            if name in TABLES:
                self.targets[name].update(mean, counts[name])
            elif mean:
                dense = np.zeros(PARAMETERS[name][0])
                for row, values in mean.items():
                    dense[row] = values
                self.targets[name].update(dense)
        return self

    def content(self):
        content = {name: target.content() for name, target in self.targets.items()}
        if half := content.get("half"):
            half["master"], half["values"] = half["values"], half["values"].astype(np.float16)
        return content


def _add_up(name, step, ranks):
    """By row or id: the sum of the gradients, and how many there were."""
    sums, counts = {}, Counter()
    for rank in ranks:
        rows, values = samples.gradient(name, step, rank)
        for row, each in zip(range(len(values)) if rows is None else rows, values, strict=True):
            sums[int(row)] = sums.get(int(row), 0) + each.astype(np.float64)
            counts[int(row)] += 1
    return sums, counts


def diloco(steps):
    """With plain SGD on the trainers, their progress is the sum of their gradients times `lr`."""
    outer = Parameter(samples.first_weights("local"), "SGD", samples.OUTER)
    lr = PARAMETERS["local"][3]["lr"]
    for first in range(0, steps, 2):
        gradients = [samples.gradient("local", first + i, r)[1] for i in (0, 1) for r in RANKS]
        outer.update(lr * sum(gradients) / len(RANKS))
    arrays = outer.arrays()
    state = {"outer.momentum_buffer": arrays["momentum_buffer"], "outer.step": outer.step}
    return {"local": {"values": arrays["values"], **state, "step": 0, "lr": lr}}
