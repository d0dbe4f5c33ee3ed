"""A shard gets a new backup whatever its clients are doing, and they notice nothing of it."""

import time

import numpy as np
import pytest

import aiops
from bench.fleet import KILL, Fleet
from tests.support import RawClient

pytestmark = pytest.mark.slow
ROWS, DIM = 10_000, 512  # Each shard's share takes several chunks.


@pytest.fixture
def client(fleet, job):
    with aiops.connect_blocking(fleet.addresses, job=job, replicas=2, timeout=30) as client:
        client.create_table("t", DIM, aiops.SGD(lr=1), init=aiops.Zeros())
        client.assign_rows("t", np.arange(ROWS), np.ones((ROWS, DIM), "f4"))
        yield client


def test_a_save_misses_no_row_when_its_shard_needs_a_backup(fleet, job, client):
    """A new backup wants the table packed, which would move rows behind the save's cursor."""
    client.delete_rows("t", np.arange(500))
    standing = fleet.wait_for_protection(job)
    address = fleet.addresses[fleet.holder(standing, 0)]
    greeting = {"versions": [2], "job": job, "timeout": 60, "features": ["resume"]}
    with RawClient(address) as plain, RawClient(address) as saver:
        map = plain.ask("hello", session="plain", **greeting)["map"]
        saver.ask("hello", session="saver", shard=0, uid=map["uid"], **greeting)
        saver.ask("observe", servers=map["shards"])
        table = saver.ask("lookup", name="t")["table"]
        saver.ask("hold")

        def read(cursor):
            saver.send("save_rows", table=table, cursor=cursor)
            ids = []
            while (message := saver.receive())[0] != "ok":
                if message[0] == "piece":
                    ids += message[2][0].tolist()
            return ids, message[1]["cursor"]

        def read_on(ids, cursor):
            while cursor is not None:
                more, cursor = read(cursor)
                ids += more
            return sorted(ids)

        expected, begun = read_on([], 0), read(0)
        assert begun[1] is not None
        fleet.strike(fleet.holder(standing, 0, "backup"), KILL)
        while "waits for" not in str(standing := fleet.standing(job)) and not standing["survives"]:
            time.sleep(0.1)
        assert read_on(*begun) == expected
        saver.ask("lift")
        fleet.wait_for_protection(job)


def test_an_open_scan_keeps_no_shard_from_its_backup(fleet, job, client):
    chunks = client.scan_rows("t")
    found = [next(chunks)[0]]
    for _ in range(2):
        fleet.strike(index := fleet.holder(fleet.wait_for_protection(job), 0), KILL)
        fleet.wait_for_protection(job, 20)
        fleet.heal(index)
    # The scan still keeps the rows in their places.
    client.delete_rows("t", doomed := np.arange(ROWS * 3 // 4))
    found = np.concatenate([*found, *(ids for ids, _ in chunks)])
    assert sorted(found[found > doomed[-1]]) == [*range(len(doomed), ROWS)]


def test_a_server_without_room_is_asked_before_it_is_sent_a_backup_again(tmp_path, job):
    """Each try would cost a fork, and every mirror a copy of the whole shard."""
    with (
        (tmp_path / "log").open("ab") as log,
        Fleet(3, log, ["--max-memory", "100MiB"]) as fleet,
        aiops.connect_blocking(fleet.addresses, job=job, replicas=2, timeout=30) as client,
        aiops.connect_blocking(fleet.addresses, job=job, readonly=True, timeout=30) as reader,
    ):
        client.register("w", np.zeros(27 << 20, "f4"))
        mirror = reader.mirror()
        fleet.strike(0, KILL)
        while "--max-memory" not in str(fleet.standing(job)):
            time.sleep(0.1)
        time.sleep(1)
        mirror.refresh()
        before = reader.stats()["bytes_received"]
        time.sleep(6)
        mirror.refresh()
        assert reader.stats()["bytes_received"] - before < 1 << 20
        client.drop("w")
        while not all(shard["backup"] for shard in fleet.standing(job)["shards"]):
            time.sleep(0.1)
