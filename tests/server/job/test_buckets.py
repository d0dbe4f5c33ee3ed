"""What a shard makes of runs and packs, and what they cost it."""

import gc
import sys

import numpy as np
import pytest

from aiops import SGD, Adam, Async, Sync
from aiops.protocol import UNTIL_THE_END, modes
from aiops.protocol.spec import FLOAT32, FLOAT64, Spec
from aiops.server.job.shard import Shard
from aiops.server.store.memory import Memory
from tests.fuzz.handlers import Asker

SMALL, LARGE = 16, 1 << 20


class Team:
    """Trainers of one shard. Its parameters are zeros, and are numbered as they are given."""

    def __init__(self, specs, mode=Sync(), trainers=2):  # noqa: B008
        shard, self.steps = Shard(Memory(1 << 30)), 0
        self.trainers = [Asker(shard) for _ in range(trainers)]
        wish = {"servers": [shard.id], "mode": modes.to_fields(mode), "world_size": trainers}
        for rank, trainer in enumerate(self.trainers):
            trainer.ask("hello", versions=[2], session="s", job="job", timeout=10.0)
            trainer.ask("join", **wish, rank=rank)
            self.job = shard.jobs["job"]
            for id, (size, dtype, optimizer) in enumerate(specs):
                spec = Spec(f"w{id}", (size,), dtype, optimizer).to_fields()
                trainer.ask("bind", **trainer.ask("declare", **spec, dispatcher="balanced"))
                for block in self.job.store.parameters[id].blocks if rank == 0 else ():
                    trainer.ask("assign", block.values, param=id, block=block.number, draft=True)
                if rank == 0:
                    trainer.ask("publish", param=id)

    def commit(self, sent, **fields):
        for trainer in self.trainers:
            trainer.tell("commit", step=self.steps, skip=False, scale=1.0, sent=sent, **fields)
        self.steps += 1
        self.work()

    def work(self):
        while self.job.work():
            pass


def python_calls(action):
    calls = []
    gc.disable()  # A collection would add the finalizers of other tests' objects.
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        action()
    finally:
        sys.setprofile(None)
        gc.enable()
    return len(calls)


@pytest.mark.parametrize("mode", [Sync(), Sync(eager=True), Async()], ids=str)
def test_one_more_small_tensor_adds_no_python_call(mode):
    def calls_of_a_step(count):
        optimizers = Adam(lr=0.1), Adam(lr=0.1, weight_decay=0.1)
        team = Team([(SMALL, FLOAT32, optimizers[id % 2]) for id in range(count)], mode)
        params, gradients = [*range(count)], np.ones(count * SMALL, FLOAT32)

        def step(lr):
            for trainer in team.trainers:
                trainer.tell("tune", params=params, values={"lr": lr})
                trainer.tell("push", gradients, params=params[::-1])
            if isinstance(mode, Sync):
                team.commit([[id, 1, 0] for id in params], early=True)
            else:
                team.trainers[0].tell("refresh", params=params)
            values = [each for each in team.trainers[0].heard() if each.op == "values"]
            assert sum(each.tensors[0].size for each in values) == gradients.size

        step(0.1)
        return python_calls(lambda: step(0.01 * count))

    few, many = calls_of_a_step(10), calls_of_a_step(410)
    assert many - few < 20  # A cache may be filled, but one call for each would be 400.


def test_weights_return_small_ones_first_and_then_in_forward_order():
    team = Team(
        [(size, FLOAT32, SGD(lr=1)) for size in (LARGE, SMALL, LARGE, SMALL)], Sync(eager=True)
    )
    for trainer in team.trainers:
        for param in 2, 0:
            for block in 0, 8:
                trainer.tell(
                    "push", np.ones(LARGE // 2, FLOAT32), param=param, block=block, count=8
                )
        trainer.tell("push", np.ones(2 * SMALL, FLOAT32), params=[3, 1])
    team.commit([[id, 1, 0] for id in range(4)])
    *values, answer = team.trainers[1].heard()
    assert [each.fields for each in values] == [
        {"params": [1, 3], "sizes": [SMALL, SMALL]},
        *({"param": param, "block": block, "count": 8} for param in (0, 2) for block in (0, 8)),
    ]
    assert all((each.tensors[0] == -1).all() for each in values)
    assert answer.fields["applied"]


def test_an_early_commit_hears_what_is_due_and_gets_nothing_else():
    team = Team([(SMALL, FLOAT32, SGD(lr=1))] * 4 + [(LARGE, FLOAT32, SGD(lr=1))])
    first, ones = team.trainers[0], np.ones(SMALL, FLOAT32)
    for param in 1, 2:
        first.ask("assign", ones, param=param, block=0, draft=False)
    for trainer in team.trainers:
        trainer.tell("push", np.ones(2 * SMALL, FLOAT32), params=[0, 2])
    team.commit([[0, 1, 0], [2, 1, 0], [4, 1, 0]], early=True)
    verdict, due, *values = first.heard()
    assert verdict.op == "verdict"
    assert dict(zip(*due.fields.values(), strict=True)) == {0: 1, 1: 1, 2: UNTIL_THE_END, 4: 16}
    team.trainers[1].tell("assign", ones, param=3, block=0, draft=False)  # It may be in use.
    for trainer in team.trainers:
        for block in 0, 8:
            trainer.tell("push", np.ones(LARGE // 2, FLOAT32), param=4, block=block, count=8)
    team.work()
    *more, answer = first.heard()
    assert answer.fields["applied"]
    named = [each.fields.get("params") or [each.fields["param"]] for each in values + more]
    assert named == [[1], [0, 2], [4], [4]]
    team.commit([])
    assert first.heard()[0].fields == {"param": 3, "block": 0}


@pytest.mark.parametrize(
    ("fields", "size", "complaint"),
    [
        ({"params": []}, 0, "1 to 1024 parameters"),
        ({"params": [0, 0]}, 2 * SMALL, "each once"),
        ({"params": [0, 99]}, 2 * SMALL, "parameter 99"),
        ({"params": [0, 1]}, 2 * SMALL, "'w1' is too large for a pack, or of another dtype"),
        ({"params": [0, 2]}, SMALL + LARGE, "'w2' is too large"),
        ({"params": [0, 3]}, 2 * SMALL, "not bound"),
        ({"params": [*range(4, 21)]}, 17 << 13, "limit of 524288"),
        ({"params": [0], "param": 2}, SMALL, "not both"),
        ({"param": 2, "block": 0, "count": 0}, 0, "no 0 blocks"),
        ({"param": 2, "block": 15, "count": 2}, LARGE // 8, "no 2 blocks"),
        ({"param": 2, "block": 0, "count": 9}, 9 * LARGE // 16, "limit of 2097152"),
    ],
)
def test_a_bucket_that_breaks_a_rule_is_refused(fields, size, complaint):
    specs = [(SMALL, FLOAT32, SGD()), (SMALL, FLOAT64, SGD()), (LARGE, FLOAT32, SGD())]
    team = Team([*specs, (SMALL, FLOAT32, None), *[(1 << 13, FLOAT32, SGD())] * 17], trainers=1)
    team.trainers[0].tell("push", np.ones(size, FLOAT32), **fields)
    (error,) = team.trainers[0].heard()
    assert complaint in error.fields["message"]
