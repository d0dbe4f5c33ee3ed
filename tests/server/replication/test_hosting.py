"""The links between the servers of a replicated job, and what a process tells of such a job."""

import asyncio
import os
import signal
import ssl
import types
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

import aiops
from aiops.client import founding, joining
from tests.launch.processes import descendants
from tests.server.replication.hosts import (
    JOB,
    ask,
    has_taken,
    train,
    trainer,
    until_safe,
)
from tests.support import RawClient, eventually, free_port

TOKEN = "sesame"


def certify(folder, authority, name):
    """Returns the options of a server whose certificate comes from `authority`."""
    authority.cert_pem.write_to_path(folder / f"{name}-ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / name)
    return ["--tls-cert", folder / name]


def trusting(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    authority.issue_cert("trainer").configure_cert(context)
    return context


@pytest.mark.parametrize(
    "trust",
    ["--tls-client-ca", "--tls-ca", pytest.param("one certificate", marks=pytest.mark.slow)],
)
async def test_a_failover_with_a_token_and_tls(trio, tmp_path, trust):
    authority = trustme.CA()
    (tmp_path / "token").write_text(TOKEN)
    each = [certify(tmp_path, authority, f"{name}.pem") for name in "abc"]
    if trust == "one certificate":
        each = 3 * each[:1]
    else:
        each = [[*own, trust, tmp_path / "a.pem-ca.pem"] for own in each]
    servers = await trio("--token-file", tmp_path / "token", each=each)
    async with trainer(servers, token=TOKEN, tls=trusting(authority)) as client:
        await train(client, 2)
        await servers[0].stop(signal.SIGKILL)
        await train(client, 2)
        assert has_taken(client, 4)


@pytest.mark.parametrize("then_alone", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_servers_that_distrust_each_other_say_so(trio, tmp_path, monkeypatch, then_alone):
    monkeypatch.setattr(founding, "_PROBLEM_SECONDS", 0.3)
    authority = trustme.CA()
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    options = certify(tmp_path, authority, "cert.pem")
    servers = await trio(*options, "--tls-ca", tmp_path / "other.pem")
    with pytest.raises(aiops.ServerUnavailable, match=r"cannot reach .*verify failed.*--tls-ca"):
        async with trainer(servers, tls=trusting(authority)):
            pass
    if then_alone:
        async with trainer(servers, tls=trusting(authority), replicas=1) as client:
            await train(client, 1)
            assert has_taken(client, 1)


@pytest.mark.parametrize(
    ("fault", "words"), [("token", "asks for a token"), ("itself", "this server itself")]
)
async def test_a_server_that_cannot_be_reached_is_the_problem(durable, tmp_path, fault, words):
    (tmp_path / "token").write_text(TOKEN)
    own = durable("a", forgetful=True)
    other = durable("b", "--token-file", str(tmp_path / "token"), forgetful=True)
    await asyncio.gather(own.until_ready(), other.until_ready())
    with RawClient(own.address) as raw:
        hello = raw.ask("hello", versions=[2], session="s", job=JOB, timeout=30)
        second = other.address if fault == "token" else own.address
        rows = [
            ["own:1", hello["server"], hello["incarnation"], "h", "a"],
            [second, "x", "i", "h", "b"],
            [f"127.0.0.1:{free_port()}", "y", "i", "h", "c"],
        ]
        rows[0][0] = own.address.replace("127.0.0.1", "localhost")
        raw.ask("replicate", servers=rows)
        await eventually(lambda: words in (raw.ask("standing")["problem"] or ""))
        assert not raw.ask("standing")["survives"]


async def test_a_returned_server_is_used_again_and_links_take_no_clients_place(trio):
    servers = await trio("--max-connections", 6)
    async with trainer(servers) as client:
        await train(client, 1)
        await servers[0].restart(signal.SIGKILL)
        await train(client, 1)
        await until_safe(servers)
        await servers[1].stop(signal.SIGKILL)
        await train(client, 1)
        assert has_taken(client, 3)


async def test_reports_and_metrics_count_each_shard_once(trio):
    port = free_port()
    servers = await trio(each=[["--metrics-port", port], [], []])

    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        samples = {}
        for sample in (each for family in families for each in family.samples):
            samples.setdefault(sample.name.removeprefix("aiops_"), []).append(sample)
        return samples

    async with trainer(servers) as client:
        await train(client, 2)
        map = await until_safe(servers)
        before = scrape()
        assert before["job_survives_loss"][0].value == 1
        assert before["job_failovers_total"][0].value == 0
        assert before["replication_sent_bytes_total"][0].value > client.w.nbytes / 3
        addresses = [server[0] for server in map["servers"]]
        places = [
            (each.labels["primary"], each.labels["backup"]) for each in before["job_part_info"]
        ]
        copies = zip(map["primaries"], map["backups"], strict=True)
        assert places == [(addresses[one[0]], addresses[other[0]]) for one, other in copies]

        backed_here = next(primary for primary, backup in places if backup == servers[0].address)
        servers.remove(victim := next(each for each in servers if each.address == backed_here))
        await victim.stop(signal.SIGKILL)
        await train(client, 1)
        listed = [job for each in servers for job in ask(each, "status")["listed"]]
        assert sorted(job["shard"] for job in listed) == [0, 1, 2]
        assert sum(job["stored_bytes"] for job in listed) == client.w.nbytes
        after = scrape()
        assert [each.value for each in after["job_step"]] == [3]
        assert after["job_stored_bytes"][0].value > before["job_stored_bytes"][0].value
        assert after["job_survives_loss"][0].value == 0
        assert after["job_failovers_total"][0].value == 1


@pytest.mark.slow
async def test_the_shards_of_one_server_never_hold_both_copies(trio):
    servers = await trio("--shards", 2, "--port", 0)
    for server in servers:
        server.address = server.log.split()[-1]
    async with trainer(servers) as client:
        await train(client, 2)
        map = await until_safe(servers)
        for copies in zip(map["primaries"], map["backups"], strict=True):
            assert len({map["servers"][server][3] for server, _ in copies}) == 2
        await servers[0].stop(signal.SIGKILL)
        await train(client, 2)
        assert has_taken(client, 4)


async def test_a_plain_trainer_cannot_make_a_second_job_of_the_name(trio):
    servers = await trio()
    with RawClient(servers[0].address) as early, RawClient(servers[0].address) as reader:
        early.hello(JOB), reader.hello(JOB).ask("observe", servers=[reader.id])
        async with trainer(servers):
            mode = {"kind": "sync", "max_grad_norm": None, "eager": False}
            early.send("join", servers=[early.id], rank=0, world_size=1, mode=mode)
            assert early.receive()[1]["code"] == "job_moved"
            assert "started with replicas" in await asyncio.to_thread(reader.last_words)


async def test_a_trainer_that_greeted_before_the_founder_joins_its_job(trio, monkeypatch):
    servers, enter, founded = await trio(), joining._enter, asyncio.Event()
    greeted = asyncio.Event()

    async def late(cluster, *rest):
        if cluster.settings.rank == 1:
            greeted.set()
            await founded.wait()
        return await enter(cluster, *rest)

    async def step(rank, replicas):
        async with trainer(servers, rank=rank, world_size=2, replicas=replicas) as client:
            founded.set()
            await train(client, 1)
            assert has_taken(client, 1)

    monkeypatch.setattr(joining, "_enter", late)
    second = asyncio.create_task(step(1, None))
    await greeted.wait()
    await asyncio.gather(step(0, 2), second)


async def test_a_dissolved_job_is_not_brought_back_by_a_laggard(trio):
    servers = await trio()
    async with trainer(servers):
        pass
    os.kill(servers[2].pid, signal.SIGSTOP)
    assert ask(servers[0], "dissolve")["existed"]
    await eventually(lambda: not ask(servers[1], "standing"))
    os.kill(servers[2].pid, signal.SIGCONT)
    await eventually(lambda: not ask(servers[2], "standing"))
    for server in servers:
        report = ask(server, "status")
        assert (report["replicated"], report["listed"], report["reserved_bytes"]) == ([], [], 0)


async def test_a_bad_message_from_a_server_ends_only_its_connection(trio):
    servers = await trio()
    async with trainer(servers) as client:
        map = await until_safe(servers)
        place = [server[0] for server in map["servers"]].index(servers[0].address)
        good = {"uid": map["uid"], "from": (place + 1) % 3, "to": place, "body": {}}
        for op, tensors, fields in [
            ("council", (), good),
            ("council", (), good | {"from": place}),
            ("council", (), good | {"from": -1}),
            ("council", (), good | {"uid": "new"}),
            ("council", (), good | {"uid": "new", "map": map}),
            ("council", (), good | {"uid": "new", "map": map | {"uid": "new", "job": ""}}),
            ("council", (np.zeros(1, "f4"),), good),
            ("pipe", (), good),
            ("pipe", (), good | {"body": {"shard": 99}}),
            ("pipe", (), good | {"to": 7}),
            ("status", (), {}),
        ]:
            with RawClient(servers[0].address) as raw:
                raw.ask("peer", versions=[2], session="s")
                raw.send(op, tensors, **fields)
                assert raw.last_words()
        await train(client, 1)
        assert has_taken(client, 1)
        assert [each["uid"] for each in ask(servers[0], "status")["replicated"]] == [map["uid"]]


@pytest.mark.slow
async def test_nothing_is_left_of_jobs_that_have_ended(trio):
    servers = await trio(forgetful=False)

    def holdings():
        return [
            types.SimpleNamespace(
                bytes=ask(server, "status")["reserved_bytes"],
                sockets=sum(each.is_socket() for each in Path(f"/proc/{server.pid}/fd").iterdir()),
                children=descendants(server.pid),
                parts=list(server.folder.glob("replicated/part-*")),
            )
            for server in servers
        ]

    def settled():
        return all(not each.bytes and not each.children and not each.parts for each in holdings())

    before = [each.sockets for each in holdings()]
    for name in "xyz":
        async with trainer(servers, job=name) as client:
            await train(client, 1)
            await client.delete_job()
    await eventually(settled)
    await eventually(lambda: all(a.sockets <= b for a, b in zip(holdings(), before, strict=True)))
