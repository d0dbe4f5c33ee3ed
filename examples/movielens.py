"""Trains a recommender on MovieLens ratings, with its embeddings on two servers.

Name u.data, ratings.dat or ratings.csv from one of GroupLens's MovieLens data sets, which are at
https://grouplens.org/datasets/movielens/. A tenth of the ratings is held out. It needs pandas.
"""

import argparse
import contextlib
import itertools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

import aiops.torch

DIM, BATCH, LR, PENALTY = 32, 1024, 0.05, 0.1  # The batch is over all trainers.
COLUMNS = {"userid": 0, "movieid": 1, "itemid": 1, "rating": 2}
SEPARATORS = "::", "\t", ";", ","  # The comma is last, as it may be a decimal one.


class Ratings(NamedTuple):
    users: Tensor
    movies: Tensor
    stars: Tensor

    def select(self, places: Tensor) -> "Ratings":
        return Ratings(*(column[places] for column in self))


def parse_id(text: str) -> int:
    """Exactly, as a float would round a large id."""
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]000", text):
        raise ValueError("which may have decimals or thousands; write it with digits alone")
    if re.fullmatch(r"[+-]?[\d.,]+e[+-]?\d+", text, re.IGNORECASE):
        raise ValueError("which may have lost digits to its exponent; export the ids as text")
    if not (whole := re.fullmatch(r"([+-]?\d{1,20})([.,]0*)?", text)):
        raise ValueError("and should be a whole number in digits alone, such as 196")
    if not -(2**63) <= (number := int(whole[1])) < 2**64:
        raise ValueError("which does not fit in 64 bits; number the ids anew")
    return number - 2**64 * (number >= 2**63)  # The tables go by the bits.


def parse_rating(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (rating := float(text.replace(",", "."))) <= 5:
            return rating
    raise ValueError("and should be a number from 0 to 5, such as 3.5")


def header_order(line: str, separator: str) -> list[int] | None:
    """If this is a header, the places of the user, the movie and the rating."""
    names = (re.sub(r'[\s_"-]|:.*', "", cell).lower() for cell in line.split(separator))
    found = [COLUMNS.get(name) for name in names]
    return [found.index(column) for column in range(3)] if {0, 1, 2} <= {*found} else None


def read_cells(path: Path) -> pd.DataFrame:
    """The user, the movie and the rating as text, by line number. They are the first three
    columns, unless a header names them."""
    with path.open(encoding="utf-8-sig") as file:
        start = list(itertools.islice(file, 20))
    separator = max(SEPARATORS, key=lambda each: sum(line.count(each) > 1 for line in start))
    headers = (
        (at, order) for at, line in enumerate(start) if (order := header_order(line, separator))
    )
    first_filled = next((at for at, line in enumerate(start) if line.strip()), 0)
    top, order = next(headers, (first_filled, None))
    cells = pd.read_csv(
        path,
        encoding="utf-8-sig",
        sep=separator[0],  # The fast parser takes one character, so "::" leaves empty columns.
        header=None,
        skiprows=top,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    ).iloc[:, :: len(separator)]
    cells.index += top + 1
    cells = cells[(cells != "").any(axis=1)]
    if order is not None:
        return cells.iloc[1:, order]
    if cells.shape[1] < 3:
        sys.exit(
            f"line {top + 1} of {path} should have a user, a movie and a rating, with one of "
            f"{SEPARATORS} between them"
        )
    if separator == "," and cells.shape[1] > 3:
        split = cells[cells[2].str.fullmatch("[0-4]") & cells[3].str.fullmatch("[1-9]")]
        for line, whole, tenths in split[[2, 3]].itertuples():
            sys.exit(
                f"line {line} of {path} has {whole},{tenths}, which may be one rating or two "
                "columns; write ratings with a decimal point, or add a header"
            )
    return cells.iloc[:, :3]


def read(path: Path) -> Ratings:
    try:
        cells = read_cells(path)
    except pd.errors.EmptyDataError:
        cells = pd.DataFrame()
    except pd.errors.ParserError as error:
        sys.exit(
            f"cannot read {path} ({str(error).strip()}); give each line as many columns as the "
            "first, and between commas, put a rating with a decimal comma in quotes"
        )
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path} ({error}); name u.data, ratings.dat or ratings.csv, in UTF-8")
    if cells.empty:
        sys.exit(f"{path} has no ratings; name u.data, ratings.dat or ratings.csv")

    def column(at: int, what: str, parse: Callable[[str], float], dtype: torch.dtype) -> Tensor:
        codes, texts = cells.iloc[:, at].factorize()  # Each distinct text is parsed once.
        numbers = []
        for code, text in enumerate(texts):
            try:
                numbers.append(parse(text.strip()))
            except ValueError as error:
                line = cells.index[codes == code][0]
                sys.exit(f"in line {line} of {path}, the {what} is {text[:40]!r}, {error}")
        return torch.tensor(numbers, dtype=dtype)[torch.tensor(codes)]

    return Ratings(
        column(0, "user", parse_id, torch.int64),
        column(1, "movie", parse_id, torch.int64),
        column(2, "rating", parse_rating, torch.float32),
    )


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
