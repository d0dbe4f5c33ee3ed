"""Founding, finding and deleting a replicated job, and what the commands say of it."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import aiops
from aiops.cli import main
from bench.fleet import FREEZE, KILL, Fleet

slow = pytest.mark.slow


def founded(servers, job, values=1 << 20, **options):
    client = aiops.connect_blocking(servers, job=job, timeout=30, **options)
    client.register("w", np.full(values, 7, "f4"), aiops.SGD(lr=1))
    return client


@pytest.fixture
def run(capsys):
    def run(*args, status=0):
        capsys.readouterr()
        assert main(args) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"replicas": 3}, "replicas"),
        ({"replicas": 0}, "replicas"),
        ({"replicas": "2"}, "replicas"),
        ({"replicas": 2}, "at least 3 servers, but none are named"),
        ({"replicas": 2, "servers": "127.0.0.1:1", "transport": "shm"}, "shares no memory"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, words):
    with pytest.raises((aiops.InvalidArgument, aiops.InvalidType), match=words):
        aiops.connect(**options)


def test_the_environment_gives_the_default(fleet, job, monkeypatch):
    monkeypatch.setenv("AIOPS_REPLICAS", "3")
    with pytest.raises(aiops.InvalidArgument, match="AIOPS_REPLICAS must be 1 or 2, got 3"):
        aiops.connect(fleet.addresses)
    monkeypatch.setenv("AIOPS_REPLICAS", "2")
    with pytest.raises(aiops.InvalidArgument, match="at least 3 servers"):
        aiops.connect_blocking(fleet.addresses[:2], job=job)
    with founded(fleet.addresses, job):
        assert fleet.standing(job)["survives"]
    for name, value in ("TORCHELASTIC_RUN_ID", "x"), ("WORLD_SIZE", "1"), ("GROUP_WORLD_SIZE", "2"):
        monkeypatch.setenv(name, value)
    with pytest.raises(aiops.InvalidArgument, match="each node starts one, which makes 2"):
        aiops.connect()


@pytest.mark.parametrize("replicas", [1, 2])
def test_another_number_than_the_jobs_is_a_mismatch(fleet, job, replicas):
    founded(fleet.addresses, job, replicas=replicas).close()
    with pytest.raises(aiops.Mismatch, match=f"has replicas={replicas}, .* leave out replicas="):
        aiops.connect_blocking(fleet.addresses, job=job, replicas=3 - replicas)
    with aiops.connect_blocking(fleet.addresses, job=job, exists=True) as follower:
        assert (follower.pull("w") == 7).all()
    if replicas == 2:
        with pytest.raises(aiops.InvalidArgument, match="shares no memory"):
            aiops.connect_blocking(fleet.addresses, job=job, transport="shm")


def test_clients_that_came_before_the_job_follow_it(fleet, job):
    options = {"job": job, "timeout": 30}
    with (
        aiops.connect_blocking(fleet.addresses, readonly=True, **options) as reader,
        aiops.connect_blocking(fleet.addresses, readonly=True, **options) as follower,
        aiops.connect_blocking(fleet.addresses, admin=True, **options) as admin,
    ):
        assert reader.names() == []
        founded(fleet.addresses, job, replicas=2).close()
        assert (reader.pull("w") == 7).all()
        assert (follower.mirror().pull("w") == 7).all()
        admin.delete_job()


@pytest.mark.parametrize("replicas", [2, pytest.param(1, marks=slow), None])
def test_a_deleted_job_is_founded_again_at_once(fleet, job, replicas):
    founded(fleet.addresses, job, replicas=2).delete_job()
    with founded(fleet.addresses, job, values=5, replicas=replicas, exists=False) as client:
        assert client.pull("w").tolist() == [7] * 5
        assert (fleet.standing(job) is not None) == (replicas == 2)


def test_the_commands_work_while_a_server_is_dead(fleet, job, run):
    at = ",".join(fleet.addresses), "--timeout", "0.5"
    founded(fleet.addresses, job, replicas=2).close()
    text = run("status", *at, "--interval", "0.01")
    assert all(words in text for words in ("Primary", "Backup", "would survive the loss"))
    fleet.strike(dead := fleet.holder(fleet.wait_for_protection(job), 0), KILL)
    fleet.wait_for_protection(job)
    found = json.loads(run("status", *at, "--interval", "0.01", "--json"))
    assert [each["address"] for each in found["unreachable"]] == [fleet.addresses[dead]]
    (listed,) = (each for each in found["jobs"] if each["name"] == job)
    assert (listed["replicas"], listed["shards_seen"]) == (2, 4)
    for shard in listed["replication"]["shards"]:
        assert len({shard["primary"], shard["backup"], fleet.addresses[dead], None}) == 4
    assert job in run("jobs", "list", "--servers", *at, status=1)
    shown = json.loads(run("jobs", "show", job, "--json", "--servers", *at))
    assert [each["name"] for each in shown["parameters"]] == ["w"]
    assert "deleted" in run("jobs", "delete", job, "--yes", "--servers", *at)


@slow
def test_the_loss_of_both_copies_is_named_and_the_job_can_be_deleted(fleet, job, run):
    at = ",".join(fleet.addresses), "--timeout", "0.5"
    with founded(fleet.addresses, job, replicas=2) as client:
        standing = fleet.wait_for_protection(job)
        holders = [fleet.holder(standing, 1, role) for role in ("primary", "backup")]
        for fault in FREEZE, KILL:  # So that neither outlives the other.
            for index in holders:
                fleet.strike(index, fault)
        with pytest.raises(aiops.ConnectionLost, match=r"shard 1 .* is lost.*checkpoint") as raised:
            client.pull("w")
    assert all(fleet.addresses[index] in str(raised.value) for index in holders)
    assert "cannot go on" in run("status", *at, "--interval", "0.01")
    assert "deleted" in run("jobs", "delete", job, "--yes", "--servers", *at)
    for index in holders:
        fleet.heal(index)
    founded(fleet.addresses, job, replicas=2, exists=False).close()


@slow
def test_too_little_memory_for_the_backups_is_said(tmp_path, job):
    """Each server has room for its third of the job, but not for another."""
    with (tmp_path / "log").open("ab") as log, Fleet(3, log, ["--max-memory", "100MiB"]) as fleet:
        founded(fleet.addresses, "plain", values=20 << 20).delete_job()
        with (
            aiops.connect_blocking(fleet.addresses, job=job, replicas=2, timeout=30) as client,
            pytest.raises(aiops.LimitExceeded, match="memory"),
        ):
            client.register("w", np.zeros(20 << 20, "f4"), aiops.SGD(lr=1))


def test_launchers_refuse_too_few_servers(run, tmp_path):
    (script := tmp_path / "train.py").touch()
    assert "at least 3" in run("run", "--replicas", "2", "--servers", "2", str(script), status=1)
    with pytest.raises(aiops.InvalidArgument, match="at least 3"):
        aiops.ParallelExecutor(["cpu"], servers=2, replicas=2)


@slow
def test_a_run_outlives_one_of_its_servers(tmp_path):
    source = """
        import os, signal, sys, numpy as np, aiops
        from pathlib import Path

        with aiops.connect_blocking() as client:
            client.register("w", weights := np.zeros(1 << 20, "f4"), aiops.SGD(lr=1))
            for step in range(4):
                client.send_grad("w", np.ones_like(weights))
                if step == 2 and client.rank == 0:
                    launcher = sys.argv[1]
                    children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text()
                    mark = os.environ["AIOPS_TOKEN"].encode()
                    servers = [
                        pid for pid in children.split()
                        if b"aiops.server" in Path(f"/proc/{pid}/cmdline").read_bytes()
                        and mark in Path(f"/proc/{pid}/environ").read_bytes()
                    ]
                    assert len(servers) == 3
                    os.kill(int(servers[0]), signal.SIGKILL)
                client.step()
            print("weights:", set(weights.tolist()))
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(source))
    launcher = "import os, sys; from aiops.cli import main; "
    launcher += "sys.exit(main([*sys.argv[1:], str(os.getpid())]))"
    options = ["run", "--replicas", "2", "--trainers", "2", "--devices", "cpu", str(script)]
    done = subprocess.run(
        [sys.executable, "-c", launcher, *options], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("weights: {-4.0}")) == (0, 2), done.stderr
