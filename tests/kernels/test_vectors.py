"""Results of commit eb8a769 that stored jobs depend on: where rows and blocks lie, and what a row
holds before its first update. Never make them anew from later code."""

import zlib

import numpy as np
import pytest

import aiops
from aiops.kernels.routing import shards_of
from tests.support import RawClient

IDS = [0, 1, 2, 3, 1000, 123456789, 2**31, 2**32, 2**53 + 1, 2**63 - 1, -1, -2, -(2**32), -(2**63)]
OWNERS = {
    1: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    2: [1, 1, 1, 0, 0, 0, 0, 1, 0, 0, 1, 1, 0, 0],
    3: [2, 1, 1, 0, 0, 0, 0, 2, 0, 0, 2, 2, 0, 0],
    4: [3, 2, 2, 0, 0, 0, 0, 3, 0, 0, 3, 3, 0, 1],
    7: [6, 3, 4, 0, 1, 0, 1, 5, 0, 1, 6, 6, 0, 1],
    16: [14, 9, 9, 1, 3, 2, 2, 12, 0, 2, 14, 15, 2, 4],
    1000: [883, 566, 591, 113, 234, 133, 145, 766, 20, 165, 893, 949, 131, 281],
    1024: [904, 580, 605, 116, 240, 136, 149, 784, 21, 169, 915, 972, 134, 288],
}
OWNERS_CRC = {2: 0xB378D79E, 3: 0xA31D6752, 1024: 0xEC9204B0}
# The bits of two values each of the first and the last of IDS, and the CRC-32 of all their rows.
FIRST_VALUES = [
    (aiops.Normal(), 0, "bb002c0c 3bf4edae 3b9165cd 3c1376f1", 0x945A21CF),
    (aiops.Normal(), 1, "3ab9ca15 bc69ab3e 3cc93682 bc15027e", 0x8F2E6F24),
    (aiops.Normal(), 2**64 - 1, "bbb4e5d7 bbdab6e4 bb50f76b bad4f517", 0x1B032497),
    (aiops.Normal(2.0, -1.0), 12345, "bef1731e c0355a61 c081ce64 befb129c", 0x9B174CBA),
    (aiops.Uniform(-0.5, 0.25), 0, "be72486c 3e429848 3e756928 3dd0d648", 0x720A5F8B),
    (aiops.Uniform(-0.5, 0.25), 1, "bdcef120 be9de18e 3e2c7358 bea163de", 0xF87A270D),
    (aiops.Uniform(-0.5, 0.25), 2**64 - 1, "be8e3a02 bea6aca1 be3cd7d0 be198ba4", 0xD85E253F),
    (aiops.Zeros(), 1, "00000000 00000000 00000000 00000000", 0x48A46E94),
]
# The shard of each block, out of five. A stored job keeps the owners that it has.
HASHED_BLOCKS = [
    ("w", [], "f32", "0"),
    ("empty", [0, 3], "f32", ""),
    ("bias", [1000], "f32", "1"),
    ("a", [524287], "f32", "333444000111222"),
    ("b", [524288], "f32", "3334440001112223"),
    ("layers.0.weight", [1024, 1024], "f32", "0001112223334440"),
    ("layers.1.weight", [1000, 3001], "f32", "2233440011234012"),
    ("half", [4096, 1024], "f16", "3334440001112223"),
    ("größe", [3, 1048576], "f32", "012"),
    ("wide rows", [2, 1048577], "f64", "4012340123401234"),
]


@pytest.mark.parametrize("shards", OWNERS)
def test_the_shard_of_an_id(shards):
    assert shards_of(np.array(IDS), shards).tolist() == OWNERS[shards]


@pytest.mark.parametrize("shards", OWNERS_CRC)
def test_the_shards_of_ids_from_all_over_the_64_bits(shards):
    owners = shards_of(np.arange(-50_000, 50_000) * 92_233_720_368_547, shards)
    assert zlib.crc32(owners.astype("<i8").tobytes()) == OWNERS_CRC[shards]


@pytest.mark.parametrize(("init", "seed", "bits", "crc"), FIRST_VALUES)
async def test_the_first_values_of_rows(connect, init, seed, bits, crc):
    client = await connect()
    await client.create_table("t", 67, init=init, seed=seed)  # Whole vectors, and a rest.
    rows = await client.pull_rows("t", IDS)
    assert " ".join(f"{each:08x}" for each in rows[[0, -1], :2].view(np.uint32).flat) == bits
    assert zlib.crc32(rows.tobytes()) == crc


def test_the_cut_into_blocks_and_the_hash_dispatcher(servers, job):
    with RawClient(servers[0]).hello(job) as arbiter:
        arbiter.join([arbiter.id, *"wxyz"], 0, 1)  # It never talks to the other four.
        for name, shape, dtype, owners in HASHED_BLOCKS:
            spec = {"name": name, "shape": shape, "dtype": dtype, "optimizer": None}
            placement = arbiter.ask("declare", **spec, dispatcher="hash")
            assert "".join(map(str, np.frombuffer(placement["owners"], "<u2"))) == owners, name
        arbiter.ask("delete_job")
