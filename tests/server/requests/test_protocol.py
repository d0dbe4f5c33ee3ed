"""The server as another client sees it, well-behaved or not."""

import contextlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aiops
from tests.support import PREFIX, RawClient, frame, raw_trainer

ONES = np.ones(6, "f4")
COMMIT = {"step": 0, "skip": False, "scale": 1.0}


def test_a_whole_session_from_the_documented_messages(servers, job):
    with RawClient(servers[0]) as raw:
        hello = raw.ask("hello", versions=[1, 2], session="s", job=job, timeout=30, novelty=1)
        assert (hello["version"], hello["features"], hello["job"]) == (2, [], None)
        assert hello["incarnation"]
        raw.join([hello["server"]], 0, 1)
        spec = {"name": "w", "shape": [3, 2], "dtype": "f32"}
        optimizer = {"kind": "SGD", "settings": {"lr": 2.0}}
        placement = raw.ask("declare", **spec, optimizer=optimizer, dispatcher="balanced")
        raw.ask("bind", **placement)
        raw.ask("assign", [ONES], param=0, block=0, draft=True)
        raw.ask("publish", param=0)
        raw.send("push_rows", [np.array([2]), ONES[:2]], param=0, last=True)
        raw.send("commit", **COMMIT, sent=[[0, 0, 1]])
        op, _, (rows, values) = raw.receive()
        assert (op, rows.tolist(), values.tolist()) == ("rows", [2], [-1, -1])
        assert raw.receive()[1] == {
            "applied": True,
            "trainers": 1,
            "lowest_rank": 0,
            "leader": 0,
            "rejected": [],
            "overflowed": [],
            "refusal": None,
        }
        raw.send("a request of a later version")
        assert raw.receive()[1]["code"] == "invalid_argument"
        raw.ask("delete_job")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "starts with"),
        (PREFIX.pack(b"TWF\n", 1, 0, 2**32 - 1, 0), "the limit is"),
        (PREFIX.pack(b"TWF\n", 1, 0, 5000, 0), "the limit is 4096"),
        (frame([["names", 1, {}, []]]), "first message"),
        (frame([["hello", 1, {"versions": [9]}, []]]), "versions [9]"),
    ],
)
def test_a_stranger_is_told_why_and_closed(servers, data, words):
    with RawClient(servers[0]) as raw:
        raw.sock.sendall(data)
        assert words in raw.last_words()


@pytest.mark.parametrize(
    ("op", "tensors", "fields", "words"),
    [
        ("push", [ONES[:5]], {"param": 0, "block": 0}, "takes tensors"),
        ("push", [ONES.astype("f8")], {"param": 0, "block": 0}, "takes tensors"),
        ("push", [], {"param": 0, "block": 0}, "takes 1 tensors"),
        ("push", [ONES], {"param": 0, "block": -1}, "block -1"),
        ("push", [ONES], {"param": 9, "block": 0}, "parameter 9"),
        ("push_rows", [np.array([3]), ONES[:2]], {"param": 0, "last": True}, "out of range"),
        ("push_rows", [np.array([-1]), ONES[:2]], {"param": 0, "last": True}, "out of range"),
        ("push_rows", [np.array([0]), ONES], {"param": 0, "last": True}, "takes tensors"),
        ("pull_rows", [np.zeros(600_000, "i8")], {"param": 0}, "the limit is"),
        ("commit", [], {**COMMIT, "step": 5, "sent": []}, "step 5"),
        ("commit", [], {**COMMIT, "sent": [[0, -1, 0]]}, "a commit lists"),
        ("commit", [], {**COMMIT, "sent": [[0, 0, -1]]}, "does not match"),
        ("tune", [], {"params": [0], "values": {"lr": -1.0}}, "lr of SGD"),
        ("names", [ONES], {}, "cannot carry"),
    ],
)
async def test_a_bad_message_closes_that_connection_alone(
    connect, servers, job, op, tensors, fields, words
):
    client, weights = await connect(1, rank=0, world_size=2), np.zeros((3, 2), "f4")
    await client.register("w", weights, aiops.SGD(lr=1))
    with raw_trainer(servers[:1], job, 1, 2, "w") as ((raw,), _):
        raw.send(op, tensors, **fields)
        assert words in raw.last_words()
        await client.send_grad("w", ONES.reshape(3, 2))
        assert (await client.step()).trainers == 1
    assert (weights == -1).all()


def test_a_parameter_beyond_the_servers_memory_is_refused_before_allocation(servers, job):
    with RawClient(servers[0]).hello(job) as raw:
        raw.join([raw.id], 0, 1)
        huge = {"name": "w", "shape": [1 << 37], "dtype": "f16", "dispatcher": "balanced"}
        optimizer = {"kind": "Adam", "settings": {"amsgrad": True}}
        raw.send("bind", **raw.ask("declare", **huge, optimizer=optimizer))
        assert raw.receive()[1]["code"] == "limit_exceeded"
        raw.ask("delete_job")


OPS = "hello join observe leave declare bind publish lookup names assign pull pull_rows stats "
OPS += "push push_rows discard tune commit clip meet reduce retract"
SANE = {
    **COMMIT,
    "param": 0,
    "block": 0,
    "draft": False,
    "last": True,
    "sent": [[0, 1, 0]],
    "name": "v",
    "shape": [3, 2],
    "dtype": "f32",
    "optimizer": None,
    "owners": b"\0\0",
    "params": [0],
    "dispatcher": "hash",
    "values": {"lr": 1.0},
    "squared": 1.0,
    "call": "c",
    "root": None,
    "ticket": 1,
    "chunk": 0,
    "op": "sum",
    "members": list(range(2000)),
}
odd = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2**63, 1e300, float("nan"), "", "f32", b"", b"\0\0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("kind"), inner),
    max_leaves=4,
)
requests = st.tuples(
    st.sampled_from(OPS.split()),
    st.sampled_from([[], [], [], [ONES], [np.array([0, 1, 1]), ONES], [np.array([2])]]),
    st.dictionaries(st.sampled_from(list(SANE)), odd, max_size=2),
)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(requests=st.lists(requests, min_size=1, max_size=5))
def test_odd_requests_never_break_the_server(servers, server_log, job, requests):
    with aiops.connect_blocking(servers[0], job=job) as client:
        client.register("w", np.zeros((3, 2), "f4"), aiops.SGD())
    with raw_trainer(servers[:1], job, 0, 1, "w") as ((raw,), _):
        for op, tensors, changes in requests:
            raw.send(op, tensors, **{**SANE, **changes})
        raw.sock.sendall(b"the end")
        with contextlib.suppress(EOFError):
            while True:
                raw.receive()
    with aiops.connect_blocking(servers[0], job=job) as client:
        assert client.step().applied
        client.delete_job()
    assert "Traceback" not in server_log.read_text()


@pytest.mark.parametrize("op", ["pull_ids", "delete_ids"])
async def test_ids_that_are_sent_to_the_wrong_shard_are_refused(connect, servers, job, op):
    client, ids = await connect(), np.arange(50)
    await client.create_table("t", 2, aiops.SGD(lr=1))
    await client.assign_rows("t", ids, np.ones((50, 2), np.float32))
    with RawClient(servers[0]) as a, RawClient(servers[1]) as b:
        a, b = sorted([a.hello(job), b.hello(job)], key=lambda link: link.id)
        a.join([a.id, b.id], 0, 1)
        table = a.ask("lookup", name="t")["table"]
        a.send(op, [ids], table=table, tables=[table], sizes=[len(ids)])
        assert "belongs to another server" in a.last_words()
    assert await (await connect(readonly=True)).count_rows("t") == 50
