import collections
import itertools
import json
import os
import signal

import numpy as np
import pytest

import aiops
from aiops.client import timeline
from tests.device.conftest import simulated_cupy  # noqa: F401
from tests.support import MIB, python, step_all
from wire import ThreadedConnection

ARRAYS = {'large "one"': np.zeros(MIB // 2, "f4"), "small": np.zeros(3, "f4")}


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOPS_TRACE", str(tmp_path / "trace.json"))
    return tmp_path / "trace.json"


def spans_in(path):
    """By phase and name. Perfetto drops those that overlap on one row."""
    rows, spans = collections.defaultdict(list), collections.defaultdict(list)
    for event in json.loads(path.read_text()):
        if event["ph"] == "X":
            event["end"] = event["ts"] + event["dur"]
            rows[event["tid"]].append(event)
            spans[event["cat"], event["name"]].append(event)
    assert all(a["end"] <= b["ts"] for row in rows.values() for a, b in itertools.pairwise(row))
    return spans


def total_bytes(spans):
    return sum(span["args"]["bytes"] for span in spans)


@pytest.mark.parametrize(
    "mode", [aiops.Sync(), aiops.Sync(eager=True), aiops.Async(), aiops.Geo(1), aiops.DiLoCo(1)]
)
async def test_each_rank_records_each_parameters_way(team, trace, mode):
    clients = await team(2, ARRAYS, mode=mode)
    for client in clients:
        for name, array in ARRAYS.items():
            await client.send_grad(name, np.ones_like(array))
    await step_all(clients)
    if not isinstance(mode, aiops.DiLoCo):
        for client in clients:
            await client.flush()
    assert sorted(os.listdir(trace.parent)) == ["trace.json", "trace.rank1.json"]
    for path in trace.parent.iterdir():
        spans = spans_in(path)
        assert len(spans["step", "step 1"]) == 1
        for name, array in ARRAYS.items():
            (staging,), sending = spans["staging", name], spans["sending", name]
            returns = [each for each in spans["return", name] if each["ts"] >= staging["ts"]]
            pushes = 1 + isinstance(mode, aiops.Geo)  # Its flush is another exchange.
            assert total_bytes([staging]) == total_bytes(sending) / pushes == array.nbytes
            assert total_bytes(returns) >= array.nbytes
            assert staging["ts"] <= min(each["ts"] for each in sending)
            assert 0 < len(spans["waiting", name]) <= len(sending)


async def test_copies_from_a_gpu_count_as_staging(connect, trace, simulated_cupy):  # noqa: F811
    client, ones = await connect(), np.ones(8 * MIB, "f4")
    await client.register("w", w := simulated_cupy.asarray(0 * ones), aiops.SGD(lr=1))
    for _ in range(3):
        await client.send_grad("w", simulated_cupy.asarray(ones))
        await client.step()
    np.testing.assert_array_equal(w.get(), -3 * ones)
    spans = spans_in(trace)
    assert sum("device" in span["args"] for span in spans["staging", "w"]) == 3 * 2
    assert total_bytes(spans["sending", "w"]) == 3 * ones.nbytes


async def test_tables_are_recorded(connect, trace):
    client = await connect()
    await client.create_table("users", 4, aiops.SGD(lr=1))
    await client.send_grad("users", aiops.SelectedRows(np.arange(9), np.ones((9, 4), "f4")))
    await client.step()
    await client.pull_rows("users", np.arange(9))
    spans = spans_in(trace)
    assert spans["sending", "users"]
    assert total_bytes(spans["return", "users"]) == 9 * 4 * 4


async def test_tracing_does_not_change_how_messages_are_sent(connect, job, tmp_path, monkeypatch):
    sends, send = [], ThreadedConnection.send

    def recording(self, messages, *, urgent=False, counted=True):
        for each in messages:
            if each.op == "push":  # A `release` makes the outbox ask for receipts, and copy.
                marks = each.release is None, each.priority, each.lendable, each.wants_slot
                sends.append((each.fields, urgent, counted, *marks))
        send(self, messages, urgent=urgent, counted=counted)

    async def one_step(job):
        client = await connect(1, job=job)
        for name, array in ARRAYS.items():
            await client.register(name, array.copy(), aiops.SGD(lr=1))
            (shared := client.empty(array.shape))[:] = 1
            await client.send_grad(name, shared)
            await client.send_grad(name, np.ones_like(array))
        await client.step()
        return [sends.pop() for _ in range(len(sends))]

    monkeypatch.setattr(ThreadedConnection, "send", recording)
    untraced = await one_step(job)
    monkeypatch.setenv("AIOPS_TRACE", str(tmp_path / "trace.json"))
    assert await one_step(f"{job} traced") == untraced
    assert {each[2:4] for each in untraced} == {(True, True), (False, True)}
    assert spans_in(tmp_path / "trace.json")["sending", "small"]


async def test_it_is_whole_after_a_kill_and_a_live_one_is_left_alone(connect, servers, job, trace):
    script = """
    import sys, aiops
    client = aiops.connect_blocking(sys.argv[1].split(), job=sys.argv[2])
    client.step()
    print(flush=True)
    while True:
        client.step()
    """
    trace.write_text("an earlier run" * 100_000)
    with python(script, servers[0], f"{job} killed") as trainer:
        trainer.stdout.readline()
        await (await connect()).step()
        trainer.send_signal(signal.SIGKILL)
        trainer.wait()
    await (await connect(1, job=f"{job} killed")).delete_job()
    assert spans_in(trace)["step", "step 1"]
    assert spans_in(trace.with_name("trace.2.json"))["step", "step 1"]


async def test_a_full_trace_ends_and_training_goes_on(connect, trace, monkeypatch, caplog):
    monkeypatch.setattr(timeline, "FILE_BYTES_MAX", 1000)
    client = await connect()
    for _ in range(30):
        await client.step()
    assert 0 < len(spans_in(trace)) < 30
    assert caplog.text.count("the trace ends here") == 1


@pytest.mark.parametrize("name", ["absent/trace.json", "."])
async def test_a_bad_path_is_refused_before_joining(connect, tmp_path, monkeypatch, name):
    monkeypatch.setenv("AIOPS_TRACE", str(tmp_path / name))
    with pytest.raises(aiops.StorageError, match="AIOPS_TRACE must name a file"):
        await connect()
