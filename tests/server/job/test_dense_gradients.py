"""Whose memory a held gradient is in, and how much of it a trainer can keep."""

import gc
import random
import weakref

import numpy as np
import pytest

from aiops import SGD
from aiops.protocol.placement import Dispatcher
from aiops.protocol.spec import FLOAT32, Spec
from aiops.server.job.dense_gradients import DenseGradients
from aiops.server.store.memory import Buffer, Memory
from aiops.server.store.parameter import Parameter
from aiops.server.store.plan import StepPlan

SIZE, PARAMS = 4, range(12)


class Client:
    lends = True

    def may_touch(self):
        return self.lends


class Trainer:
    def __init__(self):
        self.memory, self.pushed = Memory(1 << 20), []
        self.dense, place = DenseGradients(self.memory), Dispatcher(1).place
        specs = {id: Spec(f"w{id}", (SIZE,), FLOAT32, SGD()) for id in PARAMS}
        self.parameters = {id: Parameter(place(id, specs[id], "balanced"), 0) for id in PARAMS}
        for parameter in self.parameters.values():
            self.dense.bind(parameter)

    def push(self, params, values, owner=None):
        bucket = StepPlan(self.parameters).named({"params": params})
        self.dense.add(bucket, Buffer(values, owner or self.memory))
        self.dense.count(bucket)

    def held(self, param):
        return self.dense.export(param)[1].get(0)


@pytest.fixture
def trainer():
    return Trainer()


def test_a_slice_of_the_servers_own_array_is_not_taken_for_a_clients(trainer):
    trainer.push([0], np.arange(8, dtype=FLOAT32)[4:])
    assert trainer.held(0).tolist() == [4, 5, 6, 7]


def test_a_clients_gradient_is_never_written_and_counts_only_while_it_is_lent(trainer):
    client, values = Client(), np.ones(2 * SIZE, FLOAT32)
    for params in [0, 1], [0, 1], [1, 2]:
        trainer.push(params, values, client)
    assert [trainer.held(param)[0] for param in (0, 1, 2)] == [2, 3, 1]
    assert values.tolist() == [1] * 2 * SIZE
    trainer.push([0, 3], values, client)
    trainer.push([4, 5], values, client)
    client.lends = False
    trainer.push([1, 4], values, client)
    blocks = [trainer.parameters[param].blocks[0] for param in (1, 4, 5)]
    assert trainer.dense.take(blocks, []) == [0, 0, 0]


@pytest.mark.parametrize("seed", range(20))
def test_any_packs_and_discards_add_up_and_hold_no_more_than_one_gradient(trainer, seed):
    choose, expected = random.Random(seed), {}
    for _ in range(40):
        if choose.random() < 0.3:
            trainer.dense.discard(param := choose.choice(PARAMS))
            expected.pop(param, None)
        else:
            params = choose.sample(PARAMS, choose.randint(1, 6))
            values = np.array([choose.randint(-9, 9) for _ in range(SIZE * len(params))], FLOAT32)
            for param, part in zip(params, values.reshape(-1, SIZE), strict=True):
                expected[param] = expected.get(param, 0) + part
            trainer.push(params, values)
        held = {param: each for param in PARAMS if (each := trainer.held(param)) is not None}
        assert {k: v.tolist() for k, v in held.items()} == {
            k: v.tolist() for k, v in expected.items()
        }
        buffers = {id(each.base): each.base.size for each in held.values()}
        assert sum(buffers.values()) == SIZE * len(expected)


def test_the_pool_reuses_buffers_and_keeps_no_more_than_is_reserved_and_a_little():
    memory, mib = Memory(1 << 30), 1 << 18
    memory.reserve(8 << 20)
    memory.give(first := memory.take(FLOAT32, mib))
    assert memory.take(FLOAT32, mib) is first
    made = []
    for size in range(mib, mib + 100):
        memory.give(buffer := memory.take(FLOAT32, size))
        made.append(weakref.ref(buffer.values))
    gc.collect()
    assert sum(each() is not None for each in made) <= 8 + 16
