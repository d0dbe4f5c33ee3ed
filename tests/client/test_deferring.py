"""What leaves first, and what a trainer can use, while a link holds gradients back."""

import asyncio

import numpy as np
import pytest

import aiops
from aiops.client.channel import Channel
from aiops.client.cluster import Cluster
from aiops.client.deferring import Push, to_defer
from tests.support import MIB, Proxy, eventually

SIZE = 2 * MIB  # 8 MiB of float32: more than socket buffers hold.
ONES = np.ones(SIZE, "f4")
LAYERS = "first", "middle", "last"


@pytest.fixture
async def pair(connect, servers):
    """Two trainers on one server, and the valve on the second one's way up."""
    with Proxy(servers[0]) as proxy:

        async def make(**options):
            clients = []
            for rank, address in enumerate((servers[0], proxy.address)):
                clients.append(await connect(at=address, rank=rank, world_size=2, **options))
                clients[-1].w = {name: np.zeros(SIZE, "f4") for name in LAYERS}
                for name, array in clients[-1].w.items():
                    await clients[-1].register(name, array, aiops.SGD(lr=1))
            return *clients, proxy.up

        yield make


async def backward(client):
    for name in reversed(LAYERS):
        await client.send_grad(name, ONES)


@pytest.mark.parametrize("eager", [False, True])
async def test_the_first_layer_is_whole_while_a_later_one_is_held_back(pair, eager):
    fast, slow, valve = await pair(mode=aiops.Sync(eager=eager))
    valve.allow(0)
    await backward(fast)
    await backward(slow)
    pending, other = await fast.commit(), await slow.commit()
    valve.allow(17 * MIB)  # What had begun of "last", "first", and a little more.
    assert await pending.wait_for_verdict() == aiops.StepResult(1, True, 2)
    await pending.wait("first")
    assert (fast.w["first"] == -1).all()
    assert fast.w["last"][-1] == 0
    valve.allow()
    await asyncio.gather(pending.wait(), other.wait())
    assert all((array == -1).all() for array in (*fast.w.values(), *slow.w.values()))


async def taught_to_defer(clients, proposer, monkeypatch):
    """Takes a step in which one trainer finds its link so slow that it begins only "last"."""
    rates = {clients[proposer]._state.cluster: 1e-3}
    monkeypatch.setattr(Cluster, "slowest_bytes_per_second", lambda cluster: rates.get(cluster))
    for client in clients:
        await backward(client)
    await asyncio.gather(*[(await client.commit()).wait() for client in clients])


@pytest.mark.parametrize(("proposer", "sent"), [(0, 1), (1, 3)])
async def test_all_trainers_defer_what_the_lowest_rank_proposes(pair, monkeypatch, proposer, sent):
    *clients, _ = await pair(mode=aiops.Sync(eager=True))
    await taught_to_defer(clients, proposer, monkeypatch)
    for steps, expected in (2, sent), (3, 3):  # A plain step() proposes nothing.
        for client in clients:
            await backward(client)
        for name in LAYERS[-expected:]:
            await eventually(lambda name=name, steps=steps: (clients[0].w[name] == -steps).all())
        for client in clients:
            assert not client._state.cluster.queued_bytes()
            assert all((client.w[name] == 1 - steps).all() for name in LAYERS[:-expected])
        await asyncio.gather(*(client.step() for client in clients))
        assert all((array == -steps).all() for client in clients for array in client.w.values())


@pytest.mark.parametrize("skip", [False, True])
async def test_a_deferred_gradient_adds_up_and_is_taken_back_like_any(team, monkeypatch, skip):
    (client,) = await team(1, dict.fromkeys(LAYERS, ONES * 0))
    await taught_to_defer([client], 0, monkeypatch)
    await backward(client)
    await client.discard_grads("first")
    await client.send_grad("middle", aiops.SelectedRows([5], np.ones(1, "f4")))
    await client.send_grad("middle", ONES)
    await client.step(skip=skip)
    await client.step()
    found = [(client.w[name][0], client.w[name][5]) for name in LAYERS]
    assert found == ([(-1, -1)] * 3 if skip else [(-1, -1), (-3, -4), (-2, -2)])


@pytest.mark.parametrize(
    ("rate", "expected"), [(1000, []), (75, [1, 4]), (1, [0, 1, 2, 3, 4, 5, 6])]
)
def test_a_slower_link_defers_more_and_spreads_them_over_the_layers(rate, expected):
    pushes = [Push(seconds=7 - layer, param=layer, nbytes=100) for layer in reversed(range(8))]
    assert to_defer(pushes, 7.5, rate) == expected


def test_nothing_gives_way_to_a_large_gradient_that_comes_last():
    pushes = [Push(0, 2, 50), Push(1, 1, 50), Push(2, 0, 10_000)]
    assert to_defer(pushes, 2.1, 100) == []


async def test_plain_state_overtakes_the_gradients_both_ways(pair):
    fast, slow, valve = await pair()
    for client in fast, slow:
        client.w["state"] = np.zeros(MIB // 8, "f4")
        await client.register("state", client.w["state"])
    valve.allow(0)
    await backward(fast)
    await backward(slow)
    await slow.assign("state", value := np.full(MIB // 8, 7, "f4"), wait=False)
    value[:] = 8
    pending, other = await fast.commit(), await slow.commit()
    valve.allow(8 * MIB)
    await pending.wait("state")
    assert (fast.w["state"] == 7).all()
    assert fast.w["last"][-1] == 0
    valve.allow()
    await asyncio.gather(pending.wait(), other.wait())
    assert (slow.w["state"] == 7).all()


async def test_the_step_reports_a_queued_assignment_that_was_refused(team, monkeypatch):
    (client,) = await team(1)
    await client.assign("state", np.zeros(3), create=True)
    find = client._state.parameters.find_parameter

    async def dropped_once_found(*args):
        monkeypatch.undo()
        found = await find(*args)
        await client.drop("state")
        return found

    monkeypatch.setattr(client._state.parameters, "find_parameter", dropped_once_found)
    await client.assign("state", np.ones(3), wait=False)
    with pytest.raises(aiops.UnknownName):
        await client.step()


async def test_a_slow_link_gets_shorter_runs_which_meet_another_trainers_long_ones(
    team, monkeypatch
):
    fast, slow = clients = await team(2, {"w": ONES * 0}, transport="tcp")
    rates, sizes, send = {slow._state.cluster: 1e6}, [], Channel.send

    def measured(channel, messages, **options):
        sizes.extend(each.tensors[0].nbytes for each in messages if each.op == "push")
        send(channel, messages, **options)

    monkeypatch.setattr(Cluster, "slowest_bytes_per_second", lambda cluster: rates.get(cluster))
    monkeypatch.setattr(Channel, "send", measured)
    await fast.send_grad("w", grad := np.arange(SIZE, dtype="f4"))
    await slow.send_grad("w", 3 * grad)
    assert sizes == [2 * MIB] * 4 + [MIB // 2] * 16
    await asyncio.gather(*(client.step() for client in clients))
    assert all((client.w["w"] == -2 * grad).all() for client in clients)
