"""Groups, where their servers or their store are not as they should be."""

import asyncio
import signal

import numpy as np
import pytest

import aiops
from aiops import Route
from aiops.launch import lending
from tests.groups import DictStore, members
from tests.support import eventually


def add_up(group, array):
    return group.start("sum", [Route(None, None, array, array)])


def test_the_keys_of_a_run_that_broke_off_mislead_nobody(servers):
    stale = {"aiops/ask/1": b"old", "aiops/answer/old": b'word {"job": "aiops.group.old"}'}
    store = DictStore(stale)
    with members(servers[:2], 2, store) as first, members(servers[:2], 2, store) as second:
        arrays = [np.array([10**n]) for n in range(4)]
        for pending in list(map(add_up, first + second, arrays)):
            pending.wait()
    assert np.concatenate(arrays).tolist() == [11, 11, 1100, 1100]
    # The old answer goes only if rank 0 looks before rank 1 has asked anew.
    assert store.keys() - {"aiops/answer/old"} == {"aiops/ask/1"}


def test_closing_lets_the_collectives_end_and_refuses_later_ones(servers):
    with members(servers[:2], 2) as (first, second):
        arrays = np.ones((2, 5_000_000), np.float32)
        unpaired, _, pending = first.receive(np.ones(1)), *map(add_up, (first, second), arrays)
        first.close()
        pending.wait()
        assert (arrays == 2).all()
        for call in (unpaired.wait, lambda: first.start("barrier")):
            with pytest.raises(aiops.ClientClosed):
                call()


async def test_a_server_that_restarts_is_a_pause_and_one_that_crashes_an_error(durable):
    await (server := durable("state")).until_ready()
    with members(server.address, 2) as (first, second):
        arrays, got = np.ones((2, 500_000)), np.zeros(3)
        waiting = [add_up(first, arrays[0]), first.receive(got, tag=5)]
        await server.restart()
        for pending in [*waiting, add_up(second, arrays[1]), second.send(np.ones(3), 0, 5)]:
            await asyncio.to_thread(pending.wait)
        assert (arrays == 2).all()
        assert (got == 1).all()
        pending = add_up(first, arrays[0])
        await server.restart(signal.SIGKILL)
        with pytest.raises(aiops.ConnectionLost):
            await asyncio.to_thread(pending.wait)
    await eventually(lambda: not list(server.folder.glob("job-*")))


def test_a_member_that_goes_with_its_server_is_named(servers, own_server):
    """The others do not wait for that server to come back."""
    with members([servers[0], own_server.address], 2) as (first, second):
        own_server.stop()
        pendings = [first.start("barrier") for _ in range(2)]
        second.abort()
        for pending in pendings:
            with pytest.raises(aiops.MemberLost, match="rank 1"):
                pending.wait(15)


def test_ranks_on_several_hosts_need_servers():
    terms = {"host": "another", "leases": "127.0.0.1:1", "token": ""}
    with pytest.raises(aiops.InvalidArgument, match=r"'another'.*AIOPS_SERVERS"):
        lending.accept(terms, 1).__enter__()
