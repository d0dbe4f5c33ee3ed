"""Faults, cancellations and other calls that fall between a trainer's steps."""

import asyncio

import numpy as np
import pytest

import aiops
from tests.support import Proxy

in_the_background = pytest.mark.parametrize(
    "mode", [aiops.Async(), aiops.Geo(every=1)], ids=["Async", "Geo"]
)


async def overflow_beside_the_next_step(connect, proxy):
    """The server's complaint about step 1 arrives once step 2 has a gradient."""
    client = await connect(at=proxy.address, mode=aiops.Async())
    await client.register("big", np.full(1, 3e38, np.float32), aiops.SGD(lr=1))
    await client.register("w", w := np.zeros(3), aiops.SGD(lr=1))
    proxy.up.allow(0)
    await client.send_grad("big", np.full(1, -3e38, np.float32))
    await client.step()
    await client.send_grad("w", np.ones(3))
    proxy.up.allow()
    while not client._state.stepper._exchange.sent:  # Any public call would be a "later" one.
        await asyncio.sleep(0.001)
    return client, w


async def test_a_late_fault_does_not_cut_a_step_in_two(connect, servers):
    with Proxy(servers[0]) as proxy:
        client, w = await overflow_beside_the_next_step(connect, proxy)
        assert (await client.step()).step == 2
        with pytest.raises(aiops.NonFinite, match="update of 'big'"):
            await client.send_grad("w", np.ones(3))
        await client.flush()
        assert list(w) == [-1] * 3
        await client.delete_job()


async def test_close_raises_a_late_fault_even_in_the_middle_of_a_step(connect, servers):
    with Proxy(servers[0]) as proxy:
        client, _ = await overflow_beside_the_next_step(connect, proxy)
        with pytest.raises(aiops.NonFinite, match="update of 'big'"):
            await client.close()
    await (await connect(at=servers[0])).delete_job()


@in_the_background
async def test_a_cancelled_flush_loses_no_step(connect, servers, mode):
    with Proxy(servers[0]) as proxy:
        client = await connect(at=proxy.address, mode=mode)
        await client.register("w", w := np.zeros(3), aiops.SGD(lr=1))
        proxy.up.allow(0)
        await client.send_grad("w", np.ones(3))
        await client.step()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.flush(), 0.05)
        proxy.up.allow()
        await client.flush()
        assert list(w) == list(await client.pull("w")) == [-1] * 3
        await client.delete_job()


@in_the_background
async def test_a_value_assigned_beside_a_step_reaches_the_array(connect, mode):
    client = await connect(mode=mode)
    await client.register("w", w := np.zeros(3), aiops.SGD(lr=1))
    upload = client._state.parameters.assign

    async def upload_and_step(*args):
        await upload(*args)
        await client.step()  # As another task may, before assign() has its turn again.
        await client._state.stepper._exchange.wait_until_fetched()

    client._state.parameters.assign = upload_and_step
    await client.assign("w", np.full(3, 7))
    await client.flush()
    assert list(w) == list(await client.pull("w")) == [7] * 3


@in_the_background
async def test_a_closed_client_needs_no_lock_that_a_fork_may_have_left_taken(connect, mode):
    client = await connect(mode=mode)
    await client.close()
    lock, loop = client._state.stepper._exchange._lock, asyncio.get_running_loop()
    with lock:
        closing = loop.run_in_executor(None, asyncio.run, client.close())
        done, _ = await asyncio.wait([closing], timeout=5)
    assert done
