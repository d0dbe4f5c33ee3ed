"""What other calls make of an `assign(wait=False)` that is still on its way."""

import asyncio

import numpy as np
import pytest

import aiops
from tests.support import MIB, Proxy


@pytest.fixture
async def held_back(connect, servers):
    """Two trainers on two servers. The second has queued an assignment for the shard that is not
    the arbiter, and the valve holds it back."""
    with Proxy(servers[0]) as one, Proxy(servers[1]) as two:
        options = {"world_size": 2, "dispatcher": "round_robin"}
        fast = await connect(rank=0, **options)
        slow = await connect(at=[one.address, two.address], rank=1, **options)
        for name in "near", "far":
            await fast.assign(name, np.zeros(3), create=True)
            await slow.pull(name)
        far = slow._state.cluster.channels[1].address
        (valve,) = (proxy.up for proxy in (one, two) if proxy.address == far)
        valve.allow(0)
        await slow.assign("far", np.ones(3), wait=False)
        await valve.until_stalled()
        yield fast, slow, valve


async def test_a_queued_assignment_does_not_undo_a_load(held_back, tmp_path):
    fast, slow, valve = held_back
    await fast.save(tmp_path / "saved")
    loads = [asyncio.create_task(each.load(tmp_path / "saved")) for each in (fast, slow)]
    await asyncio.wait(loads, timeout=0.5)
    valve.allow()
    await asyncio.gather(*loads)
    assert not (await slow.pull("far")).any()


@pytest.mark.parametrize("call", ["barrier", "flush", "close"])
async def test_a_queued_assignment_has_arrived_after(held_back, monkeypatch, call):
    fast, slow, valve = held_back
    monkeypatch.setattr("aiops.client.state._LEAVE_SECONDS", 0.0)
    callers = (slow, fast) if call == "barrier" else (slow,)
    calls = [asyncio.create_task(getattr(each, call)()) for each in callers]
    assert not (await asyncio.wait(calls, timeout=0.1))[0]
    valve.allow()
    await asyncio.gather(*calls)
    assert (await fast.pull("far")).all()


async def test_a_cancelled_call_takes_back_no_earlier_assignment(held_back):
    fast, slow, valve = held_back
    await fast.assign("large", np.zeros(MIB // 4), create=True)
    valve.allow()
    await slow.pull("large")
    valve.allow(0)
    for value in range(8):  # More than socket buffers hold.
        await slow.assign("large", np.full(MIB // 4, value), wait=False)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(slow.assign("near", np.ones(3)), 0.05)
    valve.allow()
    assert (await slow.pull("large") == 7).all()


@pytest.mark.parametrize("call", ["step", "close"])
async def test_a_later_assignment_does_not_hide_a_refusal(team, call):
    first, second = await team(2)
    for name in "gone", "kept":
        await first.assign(name, np.zeros(3), create=True)
        await first.pull(name)
    await second.drop("gone")
    await second.close()
    await first.assign("gone", np.ones(3), wait=False)
    await first.assign("kept", np.ones(3))
    with pytest.raises(aiops.UnknownName):
        await getattr(first, call)()
