"""The batches and models of `bench.table_race`, with tables in aiops, TorchRec or one process."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import aiops
import aiops.torch
from bench.workloads import wide_ids

HEIGHT, DIM, LR, NUMBERS = 100_000, 32, 0.05, 13
EPS = 1e-6  # With less, Adagrad magnifies rounding in DLRM, and the losses cannot be compared.
BAGS = {f"c{index}": 1 if index < 20 else 10 for index in range(26)}  # Ids in a sample.


class Jagged(NamedTuple):
    """What `EmbeddingBagCollection` reads of a KeyedJaggedTensor, for runs without TorchRec."""

    ids: Tensor
    sizes: Tensor

    def keys(self) -> list[str]:
        return [*BAGS]

    def values(self) -> Tensor:
        return self.ids

    def lengths(self) -> Tensor:
        return self.sizes

    def weights_or_none(self) -> None:
        return None


class Batch(NamedTuple):
    features: Any
    numbers: Tensor
    targets: Tensor  # One for each pooled value. The first column decides the click.


def batches(rank: int, samples: int, count: int) -> list[Batch]:
    """Row numbers follow Zipf's law, and the frequent ones lie far apart."""
    rng, scatter = np.random.default_rng(rank), np.random.default_rng(9).permutation(HEIGHT)
    sizes = torch.tensor([*BAGS.values()], dtype=torch.int32).repeat_interleave(samples)
    rows = [scatter[rng.zipf(1.1, int(sizes.sum())) % HEIGHT] for _ in range(count)]
    targets = torch.from_numpy(rng.random((samples, len(BAGS) * DIM), np.float32))
    numbers = torch.from_numpy(rng.random((samples, NUMBERS), np.float32))
    return [Batch(Jagged(torch.from_numpy(each), sizes), numbers, targets) for each in rows]


class Regression(nn.Module):
    """The tables alone, with the cheapest loss that reaches every pooled value."""

    def __init__(self, tables: nn.Module) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, batch: Batch) -> Tensor:
        pooled = self.tables(batch.features).values()
        return functional.mse_loss(pooled, batch.targets, reduction="sum") / len(pooled)


class Dlrm(nn.Module):
    """Naumov et al.'s model, with the layers that they use for Criteo's Kaggle data."""

    def __init__(self, tables: nn.Module) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.bottom = tables, _layers(NUMBERS, 512, 256, 64, DIM)
        count = len(BAGS) + 1
        rows, columns = torch.tril_indices(count, count, -1)
        self._pairs = rows * count + columns
        self.top = _layers(DIM + len(self._pairs), 512, 256, 1)[:-1]

    def forward(self, batch: Batch) -> Tensor:
        pooled = self.tables(batch.features)  # TorchRec's exchange goes on beside the next line.
        dense = self.bottom(batch.numbers)
        vectors = torch.cat([dense, pooled.values()], 1).view(len(dense), -1, DIM)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self._pairs)
        logits = self.top(torch.cat([dense, products], 1))[:, 0]
        return functional.binary_cross_entropy_with_logits(logits, batch.targets[:, 0].round())


def _layers(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for each in pairs for layer in (nn.Linear(*each), nn.ReLU())))


Model = Callable[[nn.Module], nn.Module]
Step = Callable[[int], float]  # It takes a batch's number, and returns its loss.


def on_servers(
    kind: Model, data: list[Batch], client: aiops.BlockingClient, prefetch: bool, one_table: bool
) -> Step:
    """Every row exists beforehand, as in TorchRec, but has an id from all over the 64 bits."""
    optimizer, bags = aiops.Adagrad(lr=LR, eps=EPS), {}
    for index, key in enumerate(BAGS):
        name = "all" if one_table else key
        bags[key] = aiops.torch.EmbeddingBag(
            name, DIM, optimizer, mode="sum", init=aiops.Zeros(), client=client
        )
        if index % 2 == client.rank:
            ids = wide_ids(index * HEIGHT + np.arange(HEIGHT))
            client.assign_rows(name, ids, np.zeros((HEIGHT, DIM), np.float32))
    client.barrier()
    samples = len(data[0].numbers)
    firsts = np.repeat(np.arange(len(BAGS)) * HEIGHT, [samples * size for size in BAGS.values()])
    data = [
        batch._replace(features=Jagged(torch.from_numpy(wide_ids(firsts + ids.numpy())), sizes))
        for batch in data
        for ids, sizes in [batch.features]
    ]
    model = kind(tables := aiops.torch.EmbeddingBagCollection(bags))
    if (dense := _dense_optimizer(model)) is not None:
        model = aiops.torch.DataParallel(model, client=client)

    def step(number: int) -> float:
        loss = model(data[number])
        if prefetch:
            tables.prefetch(data[(number + 1) % len(data)].features)
        loss.backward()
        aiops.torch.step(client=client)
        return _finish(dense, loss)

    return step


def in_torchrec(kind: Model, data: list[Batch]) -> Step:
    """Each table is on one trainer, with a fused optimizer, and its planner deals them out."""
    torchrec, sharding, planner, optim = map(
        importlib.import_module,
        (
            "torchrec",
            "torchrec.distributed.embeddingbag",
            "torchrec.distributed.planner",
            "torch.distributed.optim",
        ),
    )
    configs = [
        torchrec.EmbeddingBagConfig(HEIGHT, DIM, key, feature_names=[key], init_fn=nn.init.zeros_)
        for key in BAGS
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    optim._apply_optimizer_in_backward(
        torch.optim.Adagrad, tables.parameters(), {"lr": LR, "eps": EPS}
    )
    model, sharders = kind(tables), [sharding.EmbeddingBagCollectionSharder()]
    dense = _dense_optimizer(model)
    fused = planner.ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    plan = planner.EmbeddingShardingPlanner(
        planner.Topology(dist.get_world_size(), "cpu"),
        batch_size=len(data[0].numbers),
        constraints=dict.fromkeys(BAGS, fused),
    ).collective_plan(model, sharders, dist.group.WORLD)
    model = torchrec.distributed.DistributedModelParallel(
        model, device=torch.device("cpu"), plan=plan, sharders=sharders
    )
    data = [
        batch._replace(features=torchrec.KeyedJaggedTensor([*BAGS], ids, lengths=sizes))
        for batch in data
        for ids, sizes in [batch.features]
    ]

    def step(number: int) -> float:
        (loss := model(data[number])).backward()
        return _finish(dense, loss)

    return step


class _PlainTables(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(HEIGHT, DIM, mode="sum", sparse=True, _weight=torch.zeros(HEIGHT, DIM))
            for _ in BAGS
        )

    def forward(self, features: Jagged) -> aiops.torch.PooledFeatures:
        samples = len(features.sizes) // len(BAGS)
        ids = features.ids.split([samples * size for size in BAGS.values()])
        pooled = [bag(own.view(samples, -1)) for bag, own in zip(self.bags, ids, strict=True)]
        return aiops.torch.PooledFeatures(torch.cat(pooled, 1), {})


def in_one_process(kind: Model, everyones: list[list[Batch]]) -> Step:
    """Trains on the mean loss of all trainers' batches, and returns the first trainer's."""
    model = kind(tables := _PlainTables())
    sparse, dense = torch.optim.Adagrad(tables.parameters(), LR, eps=EPS), _dense_optimizer(model)

    def step(number: int) -> float:
        losses = torch.stack([model(data[number]) for data in everyones])
        losses.mean().backward()
        with torch.sparse.check_sparse_tensor_invariants(False):
            _finish(sparse, losses[0])
        return _finish(dense, losses[0])

    return step


def _dense_optimizer(model: nn.Module) -> torch.optim.Optimizer | None:
    dense = [each for name, each in model.named_parameters() if not name.startswith("tables.")]
    return torch.optim.SGD(dense, lr=LR) if dense else None


def _finish(optimizer: torch.optim.Optimizer | None, loss: Tensor) -> float:
    if optimizer is not None:
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()
