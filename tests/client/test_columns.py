"""Ids as pandas, Arrow and torch hold them, and `hash_ids()`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import aiops
from aiops.protocol.ids import table_column, table_ids
from tests.support import python

A, B, C = FLAT = [2**53, 2**53 + 1, 2**62 + 3]
PAIR = pa.list_(pa.int64(), 2)


def in_pandas(array):
    return array.to_pandas(types_mapper=pd.ArrowDtype)


def jagged(values, offsets, **options):
    return torch.nested.nested_tensor_from_jagged(
        torch.tensor(values), torch.tensor(offsets), **options
    )


def flat_kinds(ids):
    kinds = "int64", "Int64", "UInt64", "int64[pyarrow]", "category", object, "Sparse[int64]"
    return {str(kind): pd.Series(ids, [7, 3, 5], dtype=kind) for kind in kinds} | {
        "index": pd.Index(ids),
        "extension array": pd.array(ids),
        "nullable categories": pd.Series(ids, dtype="UInt64").astype("category"),
        "arrow": pa.array(ids),
        "sliced": pa.array([None, *ids, None])[1:-1],
        "chunked": pa.chunked_array([ids[:1], [], ids[1:]], pa.uint64()),
        "dictionaries": pa.chunked_array([pa.array([id]).dictionary_encode() for id in ids]),
        "tensor": torch.tensor(ids),
    }


def ragged_kinds(a, b, c):
    lists = [[a], [], [b, c]]
    return {
        "list": pa.array(lists),
        "large list": pa.array(lists, pa.large_list(pa.uint64())),
        "list view": pa.array(lists, pa.list_view(pa.int64())),
        "sliced lists": pa.array([[None], *lists, None])[1:-1],
        "chunked lists": pa.chunked_array([lists[:1], lists[1:]]),
        "series of lists": pd.Series(lists, [7, 3, 5]),
        "series of arrays": pd.Series([np.array(each) for each in lists]),
        "series of mixed arrays": pd.Series([np.array([a], "u8"), (), np.array([b, c])]),
        "series on arrow": in_pandas(pa.array(lists)),
        "jagged": jagged([a, b, c], [0, 1, 1, 3]),
        "jagged inside": jagged([0, a, b, c, 0], [1, 2, 2, 4]),
        "jagged with gaps": jagged([a, 0, b, c], [0, 2, 2, 4], lengths=torch.tensor([1, 0, 2])),
    }


def all_kinds(ids):
    return flat_kinds(ids) | ragged_kinds(*ids)


@pytest.mark.parametrize("kind", all_kinds(FLAT))
def test_ids_are_exact_and_private(kind):
    values, offsets = table_column("t", all_kinds(FLAT)[kind])
    assert (values.dtype, values.tolist(), values.flags.owndata) == (np.int64, FLAT, True)
    assert offsets is None if kind in flat_kinds(FLAT) else offsets.tolist() == [0, 1, 1, 3]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pd.Series([2**64 - 1, 2**63 + 1], dtype="UInt64"), [-1, 1 - 2**63]),
        (pa.array([[2**64 - 1]], pa.list_(pa.uint64())), [-1]),
        (pd.Series([[-1], [2**63 + 1]]), [-1, 1 - 2**63]),
        (2**64 - 1, -1),
        (pa.array([[1, 2], [A, B], [C, 3]], PAIR)[1:], [[A, B], [C, 3]]),
        (in_pandas(pa.array([[A, B]], PAIR)), [[A, B]]),
        (pa.array([[[A, B]], []], pa.list_(PAIR)), [[A, B]]),
        (pd.DataFrame({"a": [B, -1], "b": np.array([2**64 - 2, C], "u8")}), [[B, -2], [-1, C]]),
        (pd.DataFrame({"a": pd.array([B]), "b": np.array([1], "i1")}), [[B, 1]]),
        (pa.table({"a": [B], "b": [C]}), [[B, C]]),
        (pa.array([[], []]), []),
        (pa.chunked_array([], pa.int64()), []),
        (pd.Series([[], []]), []),
        (pd.Series([]), []),
    ],
)
def test_shapes_and_unsigned_bits(ids, expected):
    result = table_ids("t", ids)
    assert (result.dtype, result.tolist()) == (np.int64, expected)


@pytest.mark.parametrize(
    ("ids", "where"),
    [
        ([A, None], "position 1"),
        ([[1], None], "position 1"),
        ([[1, 2], [pd.NA, 3]], r"position \[1, 0\]"),
        (pd.Series([A, None]), "position 1.*Int64"),
        *((pd.Series([A, None], dtype=kind), "position 1") for kind in ("Int64", "category", "O")),
        (pd.Series([A, None], dtype="int64[pyarrow]"), "position 1"),
        (pd.DataFrame({"a": [1, 2], "b": pd.array([1, None])}), "position 1"),
        (pa.chunked_array([[1, 2], [None, 3]]), "position 2"),
        (pa.array([1, None]).dictionary_encode(null_encoding="encode"), "position 1"),
        (pa.nulls(2), "position 0"),
        (pa.array([[1], None]), "position 1"),
        (pa.array([[0], [1], [], [2, None]])[1:], r"position \[2, 1\]"),
        (pa.array([[1, 2], [None, 3]], PAIR), r"position \[1, 0\]"),
        (pa.array([[1], [2, None]]).to_pandas(), r"position \[1, 1\]"),
        (pd.Series([[1], [2, None]]), r"position \[1, 1\]"),
        (pd.Series([np.nan, [1]]), "position 0"),
    ],
)
def test_a_null_is_named_with_its_place(ids, where):
    with pytest.raises(aiops.InvalidArgument, match=f"table 't'.* null.*{where}") as caught:
        table_ids("t", ids)
    assert "fillna()" in str(caught.value)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        (pd.Series([1.0]), "floats round"),
        (pa.array([[1.0]]), "floats round"),
        (pd.DataFrame({"a": [1], "b": [2.0]}), r"2.0 at position \[0, 1\]"),
        (pd.DataFrame({"a": [1], "b": [True]}), "bool"),
        (pd.DataFrame({"a": [[1]]}), "column 'a'.*by itself"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), "datetime64"),
        *((text, "hash_ids") for text in ("7", [1, "7"], np.array([b"7"]), pd.Series(["7"]))),
        (pa.array([["7"]]), "hash_ids"),
        (pd.Series([[1], 2]), "mix lists with 2 at position 1"),
        (pa.array([[[1]]]), "one level"),
        (pd.Series([[[1]]]), "the list"),
        ({1}, "the set"),
        (jagged([[1], [2]], [0, 2]).transpose(1, 2), "dimension 1"),
    ],
)
def test_what_is_no_id_is_refused(ids, words):
    with pytest.raises(aiops.Error, match=words):
        table_ids("t", ids)


async def test_every_call_on_a_table_takes_every_kind(connect):
    client, ones = await connect(), np.ones((3, 2), np.float32)
    await client.create_table("t", 2, aiops.SGD(lr=1), init=aiops.Zeros())
    rows = np.arange(6, dtype=np.float32).reshape(3, 2)
    for ids in all_kinds(FLAT).values():
        await client.assign_state("t", {"ids": ids, "values": ones})
        assert (await client.pull_state(["t"]))["t"]["ids"].tolist() == FLAT
        await client.assign_rows("t", ids, rows + 1)
        await client.send_grad("t", aiops.SelectedRows(ids, ones))
        await client.prefetch_rows("t", ids)
        await client.prefetch_batch({"t": ids})
        await client.step()
        for pulled in (
            await client.pull_rows("t", FLAT),
            await client.pull_rows("t", ids),
            (await client.pull_many({"t": ids}))["t"],
            (await client.pull_batch({"t": ids})).rows(0),
        ):
            np.testing.assert_array_equal(pulled, rows)
        with pytest.raises(aiops.InvalidArgument, match="null"):
            await client.delete_rows("t", pa.array([*FLAT, None]))
        assert await client.delete_rows("t", ids) == 3


async def test_a_registered_array_takes_every_kind(connect):
    client, array = await connect(), np.zeros((5, 1))
    await client.register("w", array, aiops.SGD(lr=1))
    for step, ids in enumerate(all_kinds([4, 0, 2]).values(), 1):
        await client.send_grad("w", aiops.SelectedRows(ids, [[-1.0], [-2.0], [-3.0]]))
        await client.step()
        assert (await client.pull_rows("w", ids)).tolist() == [[step], [2 * step], [3 * step]]
    for ids, words in [
        (pd.array([1, None]), "'w' have a null at position 1"),
        (pa.array([2**64 - 1], pa.uint64()), f"{2**64 - 1} is too large"),
    ]:
        with pytest.raises(aiops.InvalidArgument, match=words):
            await client.pull_rows("w", ids)


def test_reading_ids_imports_none_of_the_libraries():
    code = (
        "import sys, aiops; aiops.protocol.ids.table_ids('t', aiops.hash_ids([['a'], []]));"
        "print(sys.modules.keys() & {'pandas', 'pyarrow', 'torch'})"
    )
    with python(code) as process:
        assert process.stdout.read() == "set()\n"


@pytest.mark.parametrize(
    ("text", "digest"),
    [
        ("", 0xEF46DB3751D8E999),
        ("a", 0xD24EC4F1A98C6E5B),
        ("abc", 0x44BC2CF5AD770999),
        ("Nobody inspects the spammish repetition", 0xFBCEA83C8A378BF1),
    ],
)
def test_the_hash_is_xxh64(text, digest):
    for given in text, text.encode():
        id = aiops.hash_ids(given)
        assert (id.dtype, id.shape, int(id) % 2**64) == (np.int64, (), digest)


def test_hashes_keep_the_inputs_shape():
    words = ["é", "", "007"]
    ids = [int(aiops.hash_ids(word.encode("utf-8"))) for word in words]
    for given in (
        words,
        *(np.array(words, kind) for kind in ("U", "O", "T")),
        np.array([word.encode() for word in words]),
        *(pd.Series(words, dtype=kind) for kind in ("string", "category", "O", None)),
        *(pa.array(words, kind) for kind in (pa.string(), pa.large_binary(), pa.string_view())),
        pa.chunked_array([words[:1], words[1:]]).dictionary_encode(),
    ):
        assert aiops.hash_ids(given).tolist() == ids
    for given in [words], pa.array([words], pa.list_(pa.string(), 3)), pd.DataFrame([words]):
        assert aiops.hash_ids(given).tolist() == [ids]
    lists = [words[:1], [], words[1:]]
    for given in lists, pa.array(lists), pd.Series(lists), pa.array(lists).to_pandas():
        values, offsets = table_column("t", aiops.hash_ids(given))
        assert (values.tolist(), offsets.tolist()) == (ids, [0, 1, 1, 3])
    assert (aiops.hash_ids([]).dtype, aiops.hash_ids([[]]).shape) == (np.int64, (1, 0))
    assert len({*aiops.hash_ids([b"a", b"a\0"])}) == 2


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["a", 7], "int 7 at position 1"),
        (np.arange(2), "integers are ids as they are"),
        (1.5, "float"),
        (None, "null"),
        (["a", None], "null at position 1"),
        (pd.Series(["a", None]), "null at position 1"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), "null at position 1"),
        (pa.array([["a", None]]), r"null at position \[0, 1\]"),
        (["\ud800"], "valid Unicode"),
    ],
)
def test_only_text_is_hashed(values, words):
    with pytest.raises(aiops.Error, match=words):
        aiops.hash_ids(values)
