"""Small models, their data, and training in one process as the reference."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

STEPS, BATCH = 6, 4


class Transformer(nn.Module):
    """Its output layer is tied to its embedding."""

    def __init__(self, sparse=False):
        super().__init__()
        self.embedding = nn.Embedding(10, 16, sparse=sparse)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        self.head = nn.Linear(16, 10, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.block(self.embedding(ids)).mean(1))


class Checkpointed(nn.Module):
    """One layer is in two segments, and the last segment holds the last layer."""

    def __init__(self, reentrant):
        super().__init__()
        self.first, self.shared, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 10)
        self.reentrant = reentrant

    def forward(self, x):
        x = checkpoint(self.shared, self.first(x).tanh(), use_reentrant=self.reentrant)
        return checkpoint(
            lambda h: self.last(self.shared(h.tanh())), x, use_reentrant=self.reentrant
        )


def cnn():
    layers = nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def lookup():
    return nn.Sequential(
        nn.Embedding(10, 4, padding_idx=0, sparse=True), nn.Flatten(), nn.Linear(12, 10)
    )


def normed():
    return nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 10))


# Each with the shape of one input, or None for three ids.
MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(8, 30_000), nn.Tanh(), nn.Linear(30_000, 10)), (8,)),
    "linear": (lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 10)), (8,)),
    "cnn": (cnn, (2, 6, 6)),
    "transformer": (Transformer, None),
    "tied sparse": (lambda: Transformer(sparse=True), None),
    "sparse": (lookup, None),
    "reentrant": (lambda: Checkpointed(True), (8,)),
    "non-reentrant": (lambda: Checkpointed(False), (8,)),
    "batchnorm": (normed, (8,)),
}


def build(kind, seed=0):
    """In float64, so that a match can be demanded to nine digits."""
    torch.manual_seed(seed)
    return MODELS[kind][0]().double()


def batch(kind, step, rank=None):
    """One trainer's half, or the joined batch."""
    generator, shape = torch.Generator().manual_seed(step), MODELS[kind][1]
    if shape is None:
        x = torch.randint(10, (2 * BATCH, 3), generator=generator)
    else:
        x = torch.randn(2 * BATCH, *shape, generator=generator, dtype=torch.float64)
        x[BATCH:] += 1
    y = torch.randint(10, (2 * BATCH,), generator=generator)
    return (x, y) if rank is None else (x.chunk(2)[rank], y.chunk(2)[rank])


def loss(model, kind, step, rank=None):
    x, y = batch(kind, step, rank)
    device = next(model.parameters()).device
    return functional.cross_entropy(model(x.to(device)), y.to(device))


def local_optimizer(model, kind):
    if kind == "sparse":
        return torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3)
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def train(model, optimizer, kind, rank=None, steps=range(STEPS), before_step=None):
    for step in steps:
        optimizer.zero_grad()
        loss(model, kind, step, rank).backward()
        if before_step is not None:
            before_step(model)
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    return getattr(model, "module", model).state_dict()


def reference(kind, **options):
    model = build(kind)
    return train(model, local_optimizer(model, kind), kind, **options)


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)
