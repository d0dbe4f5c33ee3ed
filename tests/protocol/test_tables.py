import dataclasses

import msgpack
import numpy as np
import pytest

from aiops import errors
from aiops.optim import FTRL, RowwiseAdagrad
from aiops.protocol.ids import table_ids
from aiops.protocol.tables import Normal, TableSpec, Uniform, Zeros

CHANGES = [
    {"dim": 5},
    {"optimizer": FTRL(l1=1)},
    {"optimizer": RowwiseAdagrad()},
    {"init": Normal(1, mean=-2)},
    {"init": Uniform(-1, 1)},
    {"init": Zeros()},
    {"seed": 2**64 - 1},
    {"min_count": np.int32(2)},
    {"ttl_steps": 3},
    {"max_rows": 4},
    {"max_candidates": 5},
]


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_each_setting_travels_and_must_match(change):
    first = TableSpec("t", 4)
    spec = dataclasses.replace(first, **change)
    sent = TableSpec.from_fields(msgpack.unpackb(msgpack.packb(spec.to_fields())))
    assert sent == spec
    spec.require_same(sent)
    with pytest.raises(errors.Mismatch, match=f"created with {next(iter(change))}"):
        first.require_same(sent)


@pytest.mark.parametrize("bad", [-1, 1.5, "1", True])
@pytest.mark.parametrize("key", sorted({key for change in CHANGES for key in change}))
def test_a_bad_setting_is_named(key, bad):
    with pytest.raises(errors.Error, match=f"{key} of table 't'"):
        TableSpec(**{"name": "t", "dim": 4, key: bad})


@pytest.mark.parametrize(
    ("kind", "args"),
    [(Normal, [-1]), (Normal, [1e38]), (Normal, [1, np.nan]), (Uniform, [1, 0]), (Uniform, "01")],
)
def test_bad_first_values_are_refused(kind, args):
    with pytest.raises(errors.Error, match=kind.__name__):
        kind(*args)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (7, 7),
        ([], []),
        (np.array([[1, -2]], "i1").T, [[1], [-2]]),
        (np.array([2**64 - 1, 2**63], ">u8"), [-1, -(2**63)]),
        ([[-1, 2**63 + 1], [np.uint8(3), 2**63 - 1]], [[-1, 1 - 2**63], [3, 2**63 - 1]]),
    ],
)
def test_ids_of_any_integer_type_keep_their_bits_and_shape(ids, expected):
    result = table_ids("t", ids)
    assert (result.dtype, result.tolist()) == (np.int64, expected)


@pytest.mark.parametrize(
    "ids", [[1.0], np.ones(2), [True], ["a"], None, [2**64], [-(2**63) - 1], [[1], [2, 3]]], ids=str
)
def test_other_ids_are_refused(ids):
    with pytest.raises(errors.Error, match="of table 't'"):
        table_ids("t", ids)
