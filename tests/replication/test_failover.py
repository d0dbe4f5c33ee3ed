"""A job that loses a server has the same bits as an unbroken one without replicas."""

import contextlib
import logging
import threading
import time

import numpy as np
import pytest

import aiops
from bench.fleet import FREEZE, KILL
from tests.replication import scenarios
from tests.support import RawClient

slow = pytest.mark.slow
EAGER = {"mode": aiops.Sync(eager=True)}
RUNS = {
    "dense": (scenarios.dense, {}),
    "discard": (scenarios.accumulation_and_discard, {}),
    "compression": (scenarios.accumulation_and_discard, {"compression": "int8"}),
    "clipping": (scenarios.clipping_and_hyperparameters, {}),
    "eager": (scenarios.dense, EAGER),
    "overlap": (scenarios.overlap, {}),
    "eager-overlap": (scenarios.overlap, EAGER),
    "sparse": (scenarios.sparse_rows, {}),
    "tables": (scenarios.tables, {}),
    "eager-tables": (scenarios.tables, EAGER),
    "all-reduce": (scenarios.all_reduce, {}),
    "server-optimizer": (scenarios.server_optimizer, EAGER),
    "data-parallel": (scenarios.data_parallel, {}),
    "async": (scenarios.whole_numbers, {"mode": aiops.Async(merge="sum")}),
    "geo": (scenarios.whole_numbers, {"mode": aiops.Geo(every=2)}),
    "diloco": (scenarios.whole_numbers, {"mode": aiops.DiLoCo(every=2)}),
}
IN_CI = {("discard", KILL, 0), ("eager-tables", KILL, 2)}


def compare(fleet, job, scenario, fault, **options):
    expected = scenarios.run(scenario, fleet.addresses, f"{job} unbroken", **options)
    aiops.connect_blocking(fleet.addresses, job=f"{job} unbroken", admin=True).delete_job()
    found = scenarios.run(scenario, fleet.addresses, job, fault, replicas=2, **options)
    assert fleet.struck
    np.testing.assert_equal(found, expected)


def once_sent(fleet, job, fault, shard, role="primary"):
    """The fault comes when the servers have what was sent, so that a refill is needed."""

    def strike(client):
        standing = fleet.wait_for_protection(job)
        while client.stats()["queued_bytes"]:
            pass
        client.stats()
        fleet.strike(fleet.holder(standing, shard, role), fault)

    return strike


@contextlib.contextmanager
def soon(fleet, job, fault, shard, seconds):
    """The fault comes during the next call."""
    timers = []

    def strike(_):
        index = fleet.holder(fleet.wait_for_protection(job), shard)
        fleet.struck[index] = fault
        timers.append(threading.Timer(seconds, fleet.strike, (index, fault)))
        timers[0].start()

    yield strike
    timers[0].join()


@pytest.mark.parametrize(
    ("name", "fault", "shard"),
    [
        pytest.param(*case, marks=() if case in IN_CI else slow)
        for number, name in enumerate(RUNS)
        for case in sorted(
            {(name, KILL, 0), (name, KILL, 1 + number % 3), (name, FREEZE, number % 2)}
            | {case for case in IN_CI if case[0] == name}
        )
    ],
)
def test_a_server_is_lost_in_mid_round(fleet, job, name, fault, shard):
    scenario, options = RUNS[name]
    compare(fleet, job, scenario, once_sent(fleet, job, fault, shard), **options)


@slow
@pytest.mark.parametrize("seconds", [0.002, 0.01, 0.03])
@pytest.mark.parametrize("name", ["dense", "clipping", "tables", "data-parallel", "async"])
def test_a_server_is_killed_during_a_step(fleet, job, name, seconds):
    scenario, options = RUNS[name]
    with soon(fleet, job, KILL, int(seconds == 0.01), seconds) as fault:
        compare(fleet, job, scenario, fault, **options)


@slow
@pytest.mark.parametrize(("fault", "shard"), [(KILL, 0), (KILL, 2), (FREEZE, 0)])
@pytest.mark.parametrize("at", ["save", "load"])
def test_a_server_is_lost_during_a_save_or_a_load(fleet, job, tmp_path, at, fault, shard):
    with soon(fleet, job, fault, shard, 0.015) as strike:
        compare(fleet, job, scenarios.saving_and_loading(tmp_path / "checkpoint", at), strike)


@slow
@pytest.mark.parametrize("returns", [False, True])
def test_a_second_loss_in_the_same_round_once_protection_is_back(fleet, job, returns):
    def twice(client):
        once_sent(fleet, job, KILL, 0)(client)
        client.stats()
        if returns:
            fleet.heal(*fleet.struck)
        once_sent(fleet, job, KILL, 0)(client)

    compare(fleet, job, scenarios.accumulation_and_discard, twice)


@pytest.fixture
def trainer(fleet, job):
    """It has taken one step, and each takes 1 from all of `w` and from the table's rows."""
    with aiops.connect_blocking(fleet.addresses, job=job, replicas=2, timeout=30) as client:
        client.register("w", weights := np.zeros(1 << 20, "f4"), aiops.SGD(lr=1))
        client.create_table("t", 2, aiops.SGD(lr=1), init=aiops.Zeros())

        def advance():
            client.send_grad("w", np.ones_like(weights))
            client.send_grad("t", aiops.SelectedRows(np.arange(99), np.ones((99, 2), "f4")))
            assert (weights == -client.step().step).all()

        client.advance = advance
        advance()
        yield client


def require_step(source, step):
    assert (source.pull("w") == -step).all()
    assert (source.pull_rows("t", np.arange(99)) == -step).all()


def test_readers_mirrors_and_late_clients_follow(fleet, job, trainer, caplog):
    with aiops.connect_blocking(fleet.addresses, job=job, readonly=True, timeout=30) as reader:
        mirror, names = reader.mirror(), trainer.stats()["servers"].keys()
        trainer.advance()
        fleet.strike(dead := fleet.holder(fleet.wait_for_protection(job), 0), KILL)
        trainer.advance()
        require_step(reader, 3)
        assert mirror.refresh().step == 3
        require_step(mirror, 3)
    lines = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert len(lines) == 2
    assert all("shard 0" in line and "nothing is lost" in line for line in lines)
    shards = trainer.stats()["servers"]
    assert shards.keys() == names == set(fleet.addresses)
    assert fleet.addresses[dead] not in {each["primary"] for each in shards.values()}
    assert sum(each["weight_bytes"] for each in shards.values()) == 4 << 20
    trainer.close()
    with aiops.connect_blocking(fleet.addresses, job=job, exists=True, timeout=30) as restarted:
        assert restarted.step_count == 3
        require_step(restarted, 3)


@slow
def test_a_primary_that_thaws_answers_nothing(fleet, job, trainer):
    """A read and a write wait in its socket while the job goes on without it."""
    index = fleet.holder(fleet.wait_for_protection(job), 0)
    greeting = {"versions": [2], "job": job, "timeout": 60, "features": ["resume"]}
    with RawClient(fleet.addresses[index]) as plain, RawClient(fleet.addresses[index]) as stale:
        map = plain.ask("hello", session="plain", **greeting)["map"]
        stale.ask("hello", session="stale", shard=0, uid=map["uid"], **greeting)
        stale.ask("observe", servers=map["shards"], admin=True)
        assert stale.ask("stats")["step"] == 1
        fleet.strike(index, FREEZE)
        trainer.advance()
        stale.send("stats")
        stale.send("delete_job")
        fleet.heal(index)
        with contextlib.suppress(EOFError, ConnectionError):
            assert stale.receive()[0] == "error"
    trainer.advance()
    require_step(trainer, 3)
    deadline = time.monotonic() + 60
    while fleet.holder(fleet.wait_for_protection(job), 0) != index:  # It is used again.
        trainer.advance()
        assert time.monotonic() < deadline
    trainer.advance()


@slow
def test_a_client_is_closed_while_it_looks_for_a_shard(fleet, job, trainer):
    for index in range(3):
        fleet.strike(index, FREEZE)
    trainer.send_grad("w", np.ones(1 << 20, "f4"))
    channels, deadline = trainer._client._state.cluster.channels, time.monotonic() + 30
    while not any(channel.connection.reconnecting for channel in channels):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    trainer.close()
    while any(thread.name.endswith(" receiver") for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
