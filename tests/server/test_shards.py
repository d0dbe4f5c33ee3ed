"""`aiops server --shards`, and the status and metrics of such a server."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import types

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import aiops
from aiops import cli
from aiops.protocol.addresses import parse_address
from aiops.spawn import ServerProcess
from tests.launch.processes import alive, descendants
from tests.support import MIB, Proxy, eventually, free_port, step_all

TOKEN = "sesame"
ODD_JOB = '[bold]a"\\\n\x1b[2J{x="1"}é'
ODD_NAME = "[/red] :smile: \x1b]0;title\x07"


@contextlib.contextmanager
def running(log, *args, token=None):
    with log.open("ab") as stderr, ServerProcess(map(str, args), stderr=stderr, token=token) as one:
        one.address, one.shards = one.wait_until_ready(), descendants(one.process.pid)
        yield one
    assert not alive(one.shards, after_seconds=30)
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Three shards, which take snapshots all the time."""
    folder = tmp_path_factory.mktemp("sharded")
    flags = ["--shards", 3, "--max-memory", "300M", "--metrics-port", 0, "--log-level", "info"]
    flags += ["--state-dir", folder / "state", "--snapshot-every", 0.05]
    with running(folder / "log", *flags, token=TOKEN) as server:
        server.metrics = re.search("metrics at http://(.*)/", (folder / "log").read_text())[1]
        yield server


@pytest.fixture
async def stalled(server):
    """A job that has taken two steps, and whose rank 1 keeps the third waiting."""
    options = {"job": ODD_JOB, "world_size": 2, "token": TOKEN, "timeout": 30}
    clients = [await aiops.connect(server.address, rank=rank, **options) for rank in (0, 1)]
    for client in clients:
        for size in range(1, 13):
            await client.register(f"small{size}", np.zeros(size, "f4"))
        await client.register(ODD_NAME, np.zeros((3, MIB // 4), "f4"), aiops.SGD(lr=1))
        await client.create_table("users", 8)
    await clients[0].assign_rows("users", np.arange(100), np.ones((100, 8), "f4"))
    for _ in range(2):
        await step_all(clients)
    step = asyncio.ensure_future(clients[0].step())
    await asyncio.sleep(0)
    yield types.SimpleNamespace(clients=clients)
    await asyncio.gather(step, clients[1].step())
    await clients[0].delete_job()
    await clients[1].close()


@pytest.fixture
def status(capsys, monkeypatch):
    monkeypatch.setenv("AIOPS_TOKEN", TOKEN)
    monkeypatch.setenv("COLUMNS", "200")

    def status(*args, expected=0):
        options = ["--interval", "0.05", "--timeout", "30"]
        assert cli.main(["status", *options, *args]) == expected
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in args else output

    return status


def get(server, path):
    with contextlib.closing(http.client.HTTPConnection(server.metrics, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(server):
    samples = {}
    for family in text_string_to_metric_families(get(server, "/metrics")[1]):
        for sample in family.samples:
            samples.setdefault((sample.name, sample.labels.get("name")), []).append(sample.value)
    return samples


async def test_any_name_of_any_shard_leads_to_all_of_them_once(server, job):
    async with aiops.connect(server.address, job=job, token=TOKEN) as first:
        await first.register("w", w := np.zeros(3 * MIB // 4, "f4"), aiops.SGD(lr=1))
        await first.send_grad("w", np.arange(w.size, dtype="f4"))
        await first.step()
        shards = (await first.stats())["servers"]
        assert [each["blocks"] for each in shards.values()] == [6, 5, 5]
        alias = server.address.replace("127.0.0.1", "localhost")
        for named in ([alias], [alias, server.address], [max(shards)], [alias, *shards]):
            async with aiops.connect(named, job=job, token=TOKEN, readonly=True) as reader:
                assert len((await reader.stats())["servers"]) == 3
                np.testing.assert_array_equal(await reader.pull("w"), -np.arange(w.size))
        with contextlib.ExitStack() as stack:  # As behind a port mapping.
            mapped = [stack.enter_context(Proxy(each)).address for each in shards]
            async with aiops.connect(mapped, job=job, token=TOKEN, readonly=True) as reader:
                assert sorted((await reader.stats())["servers"]) == sorted(mapped)
        await first.delete_job()


async def test_status_shows_a_job_over_all_shards(server, stalled, status):
    alias, absent = server.address.replace("127.0.0.1", "localhost"), f"127.0.0.1:{free_port()}"
    await eventually(lambda: status(server.address, "--json")["jobs"][0]["awaited"])
    found = status(f"{server.address},{alias}", absent, "--json", "--timeout", "1")
    assert [each["limit_bytes"] for each in found["shards"]] == [100 * MIB] * 3
    assert [each["connections"] >= 2 for each in found["shards"]] == [True] * 3
    assert [each["address"] for each in found["unreachable"]] == [absent]
    (job,) = found["jobs"]
    assert (job["name"], job["step"], job["ranks"]) == (ODD_JOB, 2, [0, 1])
    assert (job["waiting_for"], job["waiting_to"]) == ([1], "step")
    largest = [(ODD_NAME, 3 * MIB), *((f"small{n}", 4 * n) for n in range(12, 3, -1))]
    assert [(each["name"], each["bytes"]) for each in job["parameters"]] == largest
    assert [(each["name"], each["rows"]) for each in job["tables"]] == [("users", 100)]

    shown = status(server.address)
    assert all(line.isprintable() for line in shown.split("\n"))
    assert r'Job [bold]a"\\n\x1b[2J{x="1"}é: Sync, step 2' in shown
    assert r"[/red] :smile: \x1b]0;title\x07" in shown
    assert "Waiting for rank 1 to step" in shown


async def test_status_names_absent_ranks_and_measures_throughput(server, status, job):
    options = {"job": job, "token": TOKEN, "timeout": 30}
    async with aiops.connect(server.address, rank=1, world_size=5, **options) as client:
        assert "Waiting for ranks 0, 2-4 to join" in status(server.address)
        await client.delete_job()
    async with aiops.connect(server.address, **options) as client:
        await client.register("w", w := np.zeros(3 * MIB // 4, "f4"), aiops.SGD(lr=1))
        asking = asyncio.to_thread(status, server.address, "--json", "--interval", "0.5")
        asked = asyncio.ensure_future(asking)
        while not asked.done():
            await client.send_grad("w", np.ones_like(w))
            await client.step()
            await asyncio.sleep(0)
        await client.delete_job()
    pace = asked.result()["jobs"][0]["steps_per_second"]
    moved = sum(each["received_bytes_per_second"] for each in asked.result()["shards"])
    assert pace > 0
    assert moved / (3 * MIB) == pytest.approx(pace, rel=0.3, abs=4)


def test_status_shows_a_refusal(server, status, monkeypatch, tmp_path):
    monkeypatch.setenv("AIOPS_TOKEN", "wrong")
    monkeypatch.setenv("AIOPS_SERVERS", server.address)
    assert re.search("unreachable.*the token is not this server's", status(expected=1))
    (tmp_path / "token").write_text(TOKEN)
    assert "No jobs" in status("--token-file", str(tmp_path / "token"))


def test_two_names_for_a_server_add_no_client(server, status):
    port = parse_address(server.address)[1]
    found = status(server.address, f"localhost:{port}", "--json", "--interval", "0.2")
    assert [each["connections"] for each in found["shards"]] == [0] * 3
    assert server.address in [each["address"] for each in found["shards"]]


@pytest.mark.parametrize("kind", ["xterm", "dumb"])
def test_watching_draws_on_any_terminal(monkeypatch, capsys, kind):
    def surveys(*_):
        yield {"shards": [], "jobs": [], "unreachable": [{"address": "a:1", "error": "no"}]}
        assert "a:1 is unreachable" in capsys.readouterr().out
        raise KeyboardInterrupt

    monkeypatch.setattr("aiops.status.command._surveys", surveys)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", kind)
    assert cli.main(["status", "--watch"]) == 130


def test_watching_goes_on_until_ctrl_c(server):
    command = [sys.executable, "-m", "aiops", "status", server.address, "--watch", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = {**os.environ, "AIOPS_TOKEN": TOKEN}
    with subprocess.Popen([*command, "--interval", "0.05"], **pipes, env=environment) as watch:
        try:
            assert [len(json.loads(watch.stdout.readline())["shards"]) for _ in "12"] == [3, 3]
        finally:
            watch.send_signal(signal.SIGINT)
        assert (watch.communicate(timeout=30)[1], watch.returncode) == (b"", 130)


async def test_metrics_carry_names_as_they_are(server, stalled):
    await eventually(lambda: scrape(server)["aiops_job_step", ODD_JOB] == [2] * 3)
    samples = scrape(server)
    assert samples["aiops_shard_up", None] == [1] * 3
    assert samples["aiops_job_trainers", ODD_JOB] == [2] * 3
    assert sum(samples["aiops_received_bytes_total", None]) > 0
    assert server.metrics.startswith("127.0.0.1:")
    assert get(server, "/other")[0] == 404


async def test_the_health_check_fails_while_a_shard_is_stuck(server):
    assert get(server, "/healthz") == (200, "ok\n")
    os.kill(stuck := min(server.shards), signal.SIGSTOP)
    try:
        (code, words), samples = await asyncio.gather(
            asyncio.to_thread(get, server, "/healthz"), asyncio.to_thread(scrape, server)
        )
    finally:
        os.kill(stuck, signal.SIGCONT)
    assert code == 503
    assert re.fullmatch(r"shard \d did not answer within 2 s\n", words)
    assert sorted(samples["aiops_shard_up", None]) == [0, 1, 1]
    assert scrape(server)["aiops_shard_up", None] == [1] * 3  # A late answer confuses nothing.


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def test_a_trainer_goes_on_across_a_restart_and_one_death_ends_all(tmp_path):
    host, log = "::1" if has_ipv6() else "127.0.0.1", tmp_path / "log"
    flags = ["--host", host, "--shards", 2, "--state-dir", tmp_path / "state"]

    def step():
        client.send_grad("w", np.ones_like(w))
        client.step()
        return np.unique(w).tolist()

    with running(log, *flags) as first, aiops.connect_blocking(first.address, timeout=60) as client:
        client.register("w", w := np.zeros(MIB // 2, "f4"), aiops.SGD(lr=1, momentum=0.5))
        assert step() == [-1]
        addresses = sorted(client.stats()["servers"])
        assert [parse_address(each)[0] for each in addresses] == [host] * 2
        first.process.send_signal(signal.SIGINT)
        assert (first.process.wait(30), first.process.stdout.read()) == (0, b"")
        assert not alive(first.shards)
        with running(log, *flags) as second:
            assert step() == [-2.5]
            assert sorted(client.stats()["servers"]) == addresses
            client.close()
            os.kill(second.shards[1], signal.SIGKILL)
            assert second.process.wait(30) == 1
            assert not alive(second.shards)
    assert "was killed by signal 9, so the whole server has stopped" in log.read_text()
