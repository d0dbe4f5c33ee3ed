"""The table modules, on ids and weights from pandas and Arrow."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import aiops
import aiops.torch
from aiops.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, lookup
from tests.client.test_columns import FLAT, PAIR, A, B, C, flat_kinds, jagged, ragged_kinds

WEIGHTS = [[2], [], [0.5, 3]]


def table(kind, client, **options):
    module = kind("t", 1, aiops.SGD(lr=1), client=client, **options)
    client.assign_rows("t", FLAT, [[1.0], [10.0], [100.0]])
    return module


def numbers(output):
    return output.flatten().tolist()


def test_an_embedding_gives_a_jagged_tensor_for_lists(client):
    module = table(Embedding, client)
    for ids in flat_kinds(FLAT).values():
        assert module(ids).tolist() == [[1], [10], [100]]
    for ids in ragged_kinds(*FLAT).values():
        assert [numbers(each) for each in module(ids).unbind()] == [[1], [], [10, 100]]
    module(ids := pa.array([[A, A], [C]])).values().sum().backward()
    module.prefetch(ids)
    aiops.torch.step(client=client)
    assert numbers(module(ids).values()) == [-1, -1, 99]


@pytest.mark.parametrize("include_last_offset", [False, True])
def test_lists_are_bags(client, include_last_offset):
    bag = table(EmbeddingBag, client, mode="sum", include_last_offset=include_last_offset)
    features = EmbeddingBagCollection({"f": bag})
    for ids in ragged_kinds(*FLAT).values():
        features.prefetch({"f": ids})
        for output in bag(ids), lookup((bag, ids))[0], features({"f": ids})["f"]:
            assert numbers(output) == [1, 0, 110]
        for weights in pa.array(WEIGHTS), pd.Series(WEIGHTS), jagged([2, 0.5, 3], [0, 1, 1, 3]):
            for output in bag(ids, None, weights), features({"f": (ids, None, weights)})["f"]:
                assert numbers(output) == [2, 0, 305]
    offsets = pa.array([0, 1, 1, 3][: 3 + include_last_offset])
    assert numbers(bag(pd.array(FLAT), offsets, pd.Series([2, 0.5, 3]))) == [2, 0, 305]
    assert numbers(bag(pa.array([[A, C]], PAIR), None, pa.array([[2, 3]]))) == [302]
    assert bag(pd.Series([[A]])[:0]).shape == (0, 1)


@pytest.mark.parametrize("kind", [pd.DataFrame, pa.table, pa.record_batch])
def test_a_collection_trains_on_a_frame(client, kind):
    bag = table(EmbeddingBag, client, mode="sum")
    features = EmbeddingBagCollection({"user": bag, "tags": bag})
    pooled = features(kind({"label": [0.5, None], "tags": [[B, C], []], "user": [A, B]}))
    assert pooled.values().tolist() == [[1, 110], [10, 0]]
    pooled.values().sum().backward()
    aiops.torch.step(client=client)
    assert numbers(client.pull_rows("t", FLAT)) == [0, 8, 99]


def test_hashed_lists_are_bags(client):
    bag = EmbeddingBag("t", 1, mode="sum", client=client)
    client.assign_rows("t", aiops.hash_ids(["red", "blue"]), [[1.0], [10.0]])
    ids = aiops.hash_ids(pd.Series([["red"], [], ["blue", "red"]]))
    assert (numbers(bag(ids)), numbers(bag(ids[2:]))) == ([1, 0, 11], [11])


def test_mistakes_are_named(client):
    bag, ids = table(EmbeddingBag, client, mode="sum"), pa.array([[A], [], [B, C]])
    for arguments, words in [
        ((pd.array([A, None]), [0]), "null at position 1"),
        ((ids, [0]), "no offsets"),
        ((ids, None, pa.array([[1], [2], [3]])), "bag 1 has 0 ids and 1 weights"),
        ((ids, None, jagged([1.0, 2, 3], [0, 1, 3])), "each of the 3 bags, got 2"),
        ((ids, None, pa.array([[1], [], [None, 3]])), r"weights.*null at position \[2, 0\]"),
        ((ids, None, pd.Series([["1"], [], [2, 3]])), "numbers, got str"),
        ((pa.array([[[A, B]]], pa.list_(PAIR)),), "flat list"),
        ((np.array([["red"]]),), "hash_ids"),
        ((torch.ones(2, 2, dtype=torch.int64).to_sparse(),), "plain or jagged"),
    ]:
        with pytest.raises(aiops.Error, match=words):
            bag(*arguments)
