"""Trains a recommender on MovieLens ratings, with its embeddings on two servers.

Name u.data, ratings.dat or ratings.csv from one of GroupLens's MovieLens data sets, which are at
https://grouplens.org/datasets/movielens/. A tenth of the ratings is held out.
"""

import argparse
import array
import csv
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import aiops.torch

DIM, BATCH, LR, PENALTY = 32, 1024, 0.05, 0.1  # The batch is over all trainers.
COLUMNS = {"userid": 0, "movieid": 1, "itemid": 1, "rating": 2}


class Ratings(NamedTuple):
    users: Tensor
    movies: Tensor
    stars: Tensor

    def select(self, places: Tensor) -> "Ratings":
        return Ratings(*(column[places] for column in self))


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The lines that hold something, with their numbers."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        start = file.read(4096).replace("::", "\t")
        file.seek(0)
        lines = (line.replace("::", "\t") for line in file)
        rows = csv.reader(lines, delimiter=max("\t,;", key=start.count), skipinitialspace=True)
        yield from ((rows.line_num, row) for row in rows if "".join(row).strip())


def read(path: Path) -> Ratings:
    """The columns are user, movie and rating, unless a header names them in another order."""
    users, movies, stars = array.array("q"), array.array("q"), array.array("f")
    order, width = [0, 1, 2], 0
    try:
        for number, row in read_rows(path):
            if not width:
                width = len(row)
                names = [COLUMNS.get(re.sub(r"[\s_]|:.*", "", cell).lower()) for cell in row]
                if set(names) >= {0, 1, 2}:
                    order = [names.index(column) for column in order]
                    continue
            try:
                user, movie, rating = (row[column] for column in order)
                users.append(int(user))
                movies.append(int(movie))
                stars.append(float(rating))
                if len(row) != width or not 0 <= stars[-1] <= 5:
                    raise ValueError
            except (ValueError, IndexError, OverflowError):
                sys.exit(
                    f"line {number} of {path} is {row[:6]}, and should have a user, a movie and a "
                    "rating from 0 to 5, such as 196, 242 and 3.5, in as many columns as the first"
                )
    except (OSError, UnicodeError, csv.Error) as error:
        sys.exit(f"cannot read {path} ({error}); name u.data, ratings.dat or ratings.csv, in UTF-8")
    if not stars:
        sys.exit(f"{path} has no ratings; name u.data, ratings.dat or ratings.csv")
    ids = (torch.frombuffer(column, dtype=torch.int64) for column in (users, movies))
    return Ratings(*ids, stars=torch.frombuffer(stars, dtype=torch.float32))  # type: ignore[misc]


def fit(
    look_up: Callable[[Tensor, Tensor], list[Tensor]],
    step: Callable[[], object],
    train: Ratings,
    test: Ratings,
    epochs: int,
    share: slice,
) -> float:
    """Matrix factorization, with a bias at the start of each row. Returns the held-out RMSE."""
    mean, generator = train.stars.mean(), torch.Generator().manual_seed(0)

    def errors_and_norms(ratings: Ratings) -> tuple[Tensor, Tensor]:
        user, movie = look_up(ratings.users, ratings.movies)
        guess = mean + user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1)
        return (guess - ratings.stars).square(), (user.square() + movie.square()).sum(1)

    for _ in range(epochs):
        for batch in torch.randperm(len(train.stars), generator=generator).split(BATCH):
            errors, norms = errors_and_norms(train.select(batch[share]))
            (errors + PENALTY * norms).sum().backward()  # Adagrad does not mind the scale.
            step()
    with torch.no_grad():
        parts = torch.arange(len(test.stars)).split(64 * BATCH)
        return float(torch.cat([errors_and_norms(test.select(p))[0] for p in parts]).mean().sqrt())


def on_servers(train: Ratings, test: Ratings, epochs: int) -> float:
    """Each trainer runs this. The ids are used as they come."""
    users = aiops.torch.Embedding("users", 1 + DIM, aiops.Adagrad(lr=LR), seed=1)
    movies = aiops.torch.Embedding("movies", 1 + DIM, aiops.Adagrad(lr=LR), seed=2)
    client = aiops.torch.shared_client()

    def look_up(user_ids: Tensor, movie_ids: Tensor) -> list[Tensor]:
        return aiops.torch.lookup((users, user_ids), (movies, movie_ids))

    share = slice(client.rank, None, client.world_size)
    return fit(look_up, aiops.torch.step, train, test, epochs, share)


def in_one_process(train: Ratings, test: Ratings, epochs: int) -> float:
    """Plain PyTorch, where the ids must first be numbered."""
    torch.manual_seed(0)
    known = [torch.cat(both).unique() for both in zip(train[:2], test[:2], strict=True)]
    tables = [nn.Embedding(len(ids), 1 + DIM, sparse=True) for ids in known]
    optimizer = torch.optim.Adagrad([nn.init.normal_(t.weight, std=0.01) for t in tables], lr=LR)

    def look_up(*ids: Tensor) -> list[Tensor]:
        return [tables[i](torch.searchsorted(known[i], ids[i])) for i in range(2)]

    def step() -> None:
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()
        optimizer.zero_grad()

    return fit(look_up, step, train, test, epochs, slice(None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()
    ratings = read(args.ratings)
    if (count := len(ratings.stars)) < 10:
        sys.exit(f"{args.ratings} has {count} ratings, and holding out a tenth takes at least 10")
    places = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    train, test = ratings.select(places[count // 10 :]), ratings.select(places[: count // 10])

    print(f"RMSE on {len(test.stars)} held-out ratings, after training on {len(train.stars)}")
    print(
        f"predicting the mean:       {(test.stars - train.stars.mean()).square().mean().sqrt():.4f}"
    )
    print(f"one process:               {in_one_process(train, test, args.epochs):.4f}")
    executor = aiops.ParallelExecutor(["cpu", "cpu"], servers=2)
    print(f"two trainers, two servers: {executor.run(on_servers, train, test, args.epochs)[0]:.4f}")


if __name__ == "__main__":
    main()
