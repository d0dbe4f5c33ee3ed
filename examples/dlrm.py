"""Trains a DLRM click model, with its 26 embedding tables on two servers.

Name a file in Criteo's format, which may be gzipped: on each line a label of 0 or 1, 13 numbers and
26 categories, any of which but the label may be empty. Without one, it generates such data.
The last tenth of the lines is held out.
"""

import argparse
import array
import csv
import fileinput
import hashlib
import itertools
import math
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import aiops.torch

NUMBERS, CATEGORIES, MISSING = 13, [f"C{index + 1}" for index in range(26)], -1
COLUMNS = ["LABEL", *(f"I{index + 1}" for index in range(NUMBERS)), *CATEGORIES]
NUMBERED = [*map(str, range(len(COLUMNS)))]
DIM, BATCH, TABLE_LR, DENSE_LR = 16, 512, 0.02, 0.001  # The batch is over all trainers.


class Clicks(NamedTuple):
    labels: Tensor
    numbers: Tensor
    ids: Tensor  # A column for each category.

    def select(self, places: slice) -> "Clicks":
        return Clicks(*(column[places] for column in self))


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The lines that hold something, with their numbers."""
    with fileinput.hook_compressed(path, "r", encoding="utf-8-sig") as file:
        start = [*itertools.islice(file, 10)]
        delimiter = max("\t,;", key="".join(start).count)
        rows = csv.reader(itertools.chain(start, file), delimiter=delimiter, skipinitialspace=True)
        for row in rows:
            if delimiter == ";" and any("." in cell for cell in row[: 2 + NUMBERS]):
                sys.exit(
                    f"line {rows.line_num} of {path} has semicolons, so its point may separate "
                    "thousands or decimals; save the numbers as plain integers"
                )
            # pandas numbers the columns that have no names.
            if any(cells := [cell.strip() for cell in row]) and cells != NUMBERED:
                yield rows.line_num, cells


def id_of(category: str) -> int:
    digest = hashlib.blake2b(category.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) if category else MISSING


def read(path: Path, most: int) -> Clicks:
    """The columns are in Criteo's order, unless a header names them: label, I1... and C1..."""
    labels, numbers, ids = array.array("f"), array.array("f"), array.array("q")
    order, width = [*range(len(COLUMNS))], len(COLUMNS)
    try:
        for number, row in read_rows(path):
            if not labels and {*COLUMNS} <= {*(names := [cell.upper() for cell in row])}:
                order, width = [names.index(column) for column in COLUMNS], len(row)
                continue
            where = f"line {number} of {path}"
            if len(row) != width:
                sys.exit(
                    f"{where} has {len(row)} cells, and needs {width}: a label, 13 numbers and 26 "
                    "categories, with a tab or a comma even beside those that are empty. Unpack "
                    "an archive first"
                )
            label, *cells = (row[column] for column in order)
            try:
                values = [float(label), *(float(cell or 0) for cell in cells[:NUMBERS])]
                if values[0] not in (0, 1) or not all(map(math.isfinite, values)):
                    raise ValueError
            except ValueError:
                sys.exit(
                    f"{where} begins with {[label, *cells[:NUMBERS]]}, and needs a label of 0 or 1 "
                    "and 13 numbers or empty cells there; a header must say label, I1... and C1..."
                )
            labels.append(values[0])
            numbers.extend(math.log1p(max(value, 0)) for value in values[1:])
            ids.extend(map(id_of, cells[NUMBERS:]))
            if len(labels) == most:
                break
    except (OSError, EOFError, UnicodeError, csv.Error, zlib.error) as error:
        sys.exit(f"cannot read {path} ({error}); name a text file in UTF-8, or its .gz")
    return Clicks(
        torch.from_numpy(np.array(labels)),
        torch.from_numpy(np.array(numbers)).view(-1, NUMBERS),
        torch.from_numpy(np.array(ids)).view(-1, len(CATEGORIES)),
    )


def generate(count: int) -> Clicks:
    """Categories follow Zipf's law. Each has a hidden effect on the odds, as each number has."""
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.2, (count, len(CATEGORIES))) % 100_000
    numbers = np.log1p(rng.poisson(3, (count, NUMBERS))).astype(np.float32)
    effects = rng.normal(0, 0.35, (100_000, len(CATEGORIES)))[ids, range(len(CATEGORIES))]
    is_missing = rng.random(ids.shape) < 0.1
    odds = np.where(is_missing, 0, effects).sum(1) + numbers @ rng.normal(0, 0.3, NUMBERS)
    labels = (rng.logistic(size=count) < odds - odds.mean() - 1).astype(np.float32)
    return Clicks(*map(torch.from_numpy, (labels, numbers, np.where(is_missing, MISSING, ids))))


class Dlrm(nn.Module):
    """Turns the numbers into one more vector, and scores the dot products of all pairs."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.pairs = torch.tril_indices(len(CATEGORIES) + 1, len(CATEGORIES) + 1, -1)
        self.top = nn.Sequential(
            nn.Linear(DIM + self.pairs.shape[1], 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def forward(self, numbers: Tensor, pooled: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        vectors = torch.cat([dense, pooled], 1).unflatten(1, (-1, DIM))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([dense, products], 1))[:, 0]
        return logits


def auc(labels: Tensor, scores: Tensor) -> float:
    """How often a click scores higher than a line without one. A tie counts half."""
    others, clicks = scores[labels == 0].sort().values, scores[labels == 1]
    below, up_to = (torch.searchsorted(others, clicks, right=right) for right in (False, True))
    return float((below + up_to).double().mean()) / 2 / len(others)


def fit(
    model: nn.Module,
    look_up: Callable[[Tensor, Tensor | None], Tensor],
    step: Callable[[], object],
    train: Clicks,
    test: Clicks,
    share: slice,
) -> float:
    """Goes through the data once, and returns the held-out AUC. `look_up` takes a batch's ids, and
    those of the next."""
    optimizer = torch.optim.Adam(model.parameters(), DENSE_LR)
    starts = range(0, len(train.labels), BATCH)
    batches = [train.select(slice(at, at + BATCH)).select(share) for at in starts]
    for batch, following in itertools.zip_longest(batches, batches[1:]):
        logits = model(batch.numbers, look_up(batch.ids, following and following.ids))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")
        (loss * (share.step or 1) / BATCH).backward()
        step()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        parts = zip(test.numbers.split(16 * BATCH), test.ids.split(16 * BATCH), strict=True)
        scores = [model(numbers, look_up(ids, None)) for numbers, ids in parts]
    return auc(test.labels, torch.cat(scores))


def on_servers(train: Clicks, test: Clicks) -> float:
    """Each trainer runs this. The ids are used as they come."""
    optimizer, client = aiops.Adagrad(lr=TABLE_LR), aiops.torch.shared_client()
    features = aiops.torch.EmbeddingBagCollection(
        {
            name: aiops.torch.EmbeddingBag(name, DIM, optimizer, mode="sum", padding_idx=MISSING)
            for name in CATEGORIES
        }
    )

    def look_up(ids: Tensor, following: Tensor | None) -> Tensor:
        pooled: Tensor = features(dict(zip(CATEGORIES, ids.T, strict=True))).values()
        if following is not None:
            features.prefetch(dict(zip(CATEGORIES, following.T, strict=True)))
        return pooled

    share = slice(client.rank, None, client.world_size)
    return fit(aiops.torch.DataParallel(Dlrm()), look_up, aiops.torch.step, train, test, share)


def in_one_process(train: Clicks, test: Clicks) -> float:
    """Plain PyTorch, where the ids must first be numbered."""
    model, missing = Dlrm(), torch.full((1, len(CATEGORIES)), MISSING)
    known = [column.unique() for column in torch.cat([train.ids, test.ids, missing]).T]
    tables = [
        nn.EmbeddingBag.from_pretrained(
            0.01 * torch.randn(len(ids), DIM),
            freeze=False,
            mode="sum",
            sparse=True,
            padding_idx=int(torch.searchsorted(ids, MISSING)),
        )
        for ids in known
    ]
    optimizer = torch.optim.Adagrad([table.weight for table in tables], lr=TABLE_LR)

    def look_up(ids: Tensor, _: Tensor | None) -> Tensor:
        rows = map(torch.searchsorted, known, ids.T.contiguous())
        return torch.cat([bag(own[:, None]) for bag, own in zip(tables, rows, strict=True)], 1)

    def step() -> None:
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()
        optimizer.zero_grad()

    return fit(model, look_up, step, train, test, slice(None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clicks", type=Path, nargs="?")
    parser.add_argument("--lines", type=int, default=200_000, help="at most; default: %(default)s")
    args = parser.parse_args()
    if args.lines < 1:
        parser.error(f"--lines must be at least 1, got {args.lines}")
    clicks = generate(args.lines) if args.clicks is None else read(args.clicks, args.lines)
    split = len(clicks.labels) - len(clicks.labels) // 10
    train, test = clicks.select(slice(split)), clicks.select(slice(split, None))
    if not 0 < (count := int(test.labels.sum())) < len(test.labels):
        sys.exit(
            f"the last tenth of the {len(clicks.labels)} lines has {count} clicks, and an AUC "
            "needs lines with and without one there; use more lines, or shuffle them"
        )
    print(f"AUC on {len(test.labels)} held-out lines, after training on {split}")
    print(f"one process:               {in_one_process(train, test):.4f}")
    executor = aiops.ParallelExecutor(["cpu", "cpu"], servers=2)
    print(f"two trainers, two servers: {executor.run(on_servers, train, test)[0]:.4f}")


if __name__ == "__main__":
    main()
