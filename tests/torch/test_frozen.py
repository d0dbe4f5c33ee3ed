"""A frozen base with small adapters: what it costs, and that it trains as in plain torch."""

import copy
import functools

import pytest
import safetensors.torch
import torch
from torch import nn

import aiops
from aiops.torch import ServerOptimizer, pull_state_dict
from tests.torch import models
from tests.torch.models import assert_same
from tests.torch.scripts import adam, momentum

WIDTH = 256
BASE_BYTES = WIDTH * WIDTH * 8
LITTLE = BASE_BYTES // 4
MODES = {  # With one trainer, each gives what plain torch does.
    "Sync": aiops.Sync(),
    "Async": aiops.Async(staleness=0),
    "Geo": aiops.Geo(every=2),
    "DiLoCo": aiops.DiLoCo(every=2, outer=aiops.SGD(lr=1)),
}
in_every_mode = pytest.mark.parametrize("mode", MODES)
stored_or_not = pytest.mark.parametrize("store", [True, False], ids=["stored", "left off"])


class Lora(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.down, self.up = nn.Linear(8, 2), nn.Linear(2, 10)
        self.double()

    def forward(self, x):
        return self.base(x.repeat(1, WIDTH // 8))[:, :10] + self.up(self.down(x))


def adagrad(params):
    return torch.optim.Adagrad(params, lr=0.1, initial_accumulator_value=0.5)


def sgd(params):
    return torch.optim.SGD(params, lr=0.05)


class Run:
    """A trainer or, without a client, plain torch."""

    def __init__(self, client=None, store=True, whole=True, make=adam, model=None):
        self.client, self.model, self.step = client, model or Lora(), 0
        self.rank = client.rank if client and client.world_size == 2 else None
        self.base = self.model.base.weight
        self.optimizer = make([p for p in self.model.parameters() if whole or p.requires_grad])
        if client is not None:
            options = {"client": client, "store_frozen": store}
            self.optimizer = ServerOptimizer(self.model, self.optimizer, **options)

    def train(self, steps=2):
        for _ in range(steps):
            models.loss(self.model, "linear", self.step, self.rank).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
        return self

    def unfreeze(self):
        self.base.requires_grad_(True)
        if all(self.base is not p for p in self.optimizer.param_groups[0]["params"]):
            self.optimizer.add_param_group({"params": [self.base]})
        return self

    def freeze(self):
        self.base.requires_grad_(False)
        return self

    def result(self):
        return copy.deepcopy([dict(self.model.state_dict()), self.optimizer.state_dict()["state"]])


@pytest.fixture
def join(servers, job):
    clients = []

    def join(mode="Sync", suffix="", **options):
        options = {"job": job + suffix, "mode": MODES.get(mode, mode), "timeout": 30, **options}
        clients.append(aiops.connect_blocking(servers[:2], transport="tcp", **options))
        return clients[-1]

    yield join
    for client in clients:
        client.close()


def on_servers(client, key):
    shards = client.stats()["servers"].values()
    return sum(each[key] if key in each else each["server"][key] for each in shards)


@in_every_mode
@stored_or_not
@pytest.mark.parametrize("make", [None, adam, adagrad])
def test_a_frozen_base_costs_one_copy_or_none(join, mode, store, make):
    """Without `make`, the optimizer has only the adapters."""
    client = join(aiops.DiLoCo(every=2) if mode == "DiLoCo" else mode)
    before, options = on_servers(client, "reserved_bytes"), (make is not None, make or adam)
    run = Run(client, store, *options)
    uploaded = client.stats()["bytes_sent"]
    result = run.train().result()
    assert_same(result[1], Run(None, store, *options).train().result()[1])
    run.train()
    stats, copy_bytes = client.stats(), store * BASE_BYTES
    assert copy_bytes < uploaded < stats["bytes_sent"] < copy_bytes + LITTLE
    assert stats["bytes_received"] < LITTLE
    assert copy_bytes < on_servers(client, "stored_bytes") < copy_bytes + LITTLE
    assert on_servers(client, "reserved_bytes") - before < copy_bytes + LITTLE


def thawing(client, store, whole, make):
    run = Run(client, store, whole, make).train()
    results = [run.result(), run.unfreeze().train().result(), run.freeze().train().result()]
    return [*results, run.unfreeze().train().result()] if whole else results


@in_every_mode
@stored_or_not
@pytest.mark.parametrize(("whole", "make"), [(False, adam), (True, momentum), (True, adagrad)])
def test_unfreezing_and_freezing_again(join, mode, store, whole, make):
    assert_same(thawing(join(mode), store, whole, make), thawing(None, store, whole, make))


@stored_or_not
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    ("mode", "make"),
    [
        (aiops.Sync(), adam),
        (aiops.Sync(eager=True), adam),
        (aiops.DiLoCo(every=1, outer=aiops.SGD(lr=1)), sgd),
    ],
    ids=["Sync", "eager", "DiLoCo"],
)
def test_two_trainers_unfreeze(on_two_trainers, mode, make, store, whole):
    for result in on_two_trainers(thawing, store, whole, make, mode=mode):
        assert_same(result, thawing(None, store, whole, make))


@in_every_mode
@stored_or_not
def test_a_gradient_that_the_script_sets_is_applied(join, mode, store):
    def script(client):
        run = Run(client, store).train()
        run.base.grad = torch.ones_like(run.base)
        return run.train().result()

    assert_same(script(join(mode)), script(None))


def editing(client, store):
    run = Run(client, store)
    run.base.data[0] += 1
    run.train().base.data[3, 5] = 2
    run.train().model.base.load_state_dict(Lora(1).base.state_dict())
    run.train().base.data.clamp_(max=0.05)
    return run.train().result()


@in_every_mode
@stored_or_not
def test_edits_and_loads_of_a_frozen_weight(join, mode, store):
    client, expected = join(mode, rank=0, world_size=1), editing(None, store)
    assert_same(editing(client, store), expected)
    client.flush()
    if not store:
        del expected[0]["base.weight"]
    assert_same(pull_state_dict(client), expected[0])


@stored_or_not
def test_two_trainers_edit_alike(on_two_trainers, store):
    for result in on_two_trainers(editing, store):
        assert_same(result, editing(None, store))


@pytest.mark.parametrize("mode", ["Sync", "Async"])
@stored_or_not
def test_the_loaded_state_of_a_frozen_weight_waits_for_it(join, mode, store):
    def script(client):
        run = Run(client, store)
        run.optimizer.load_state_dict(Run().unfreeze().train().optimizer.state_dict())
        return run.train().result(), run.unfreeze().train().result()

    assert_same(script(join(mode)), script(None))


@pytest.mark.parametrize("mode", ["Sync", "Async"])
@stored_or_not
@pytest.mark.parametrize("how", ["job", "load, wrap", "wrap, load"])
@pytest.mark.parametrize("has_trained", [False, True])
def test_resuming(join, tmp_path, mode, store, how, has_trained):
    def begin(client):
        run = Run(client, store).train()
        return (run.unfreeze() if has_trained else run).train().freeze()

    begin(client := join(mode))
    client.save(tmp_path / "saved")
    client.close()
    client = join(mode, "" if how == "job" else " again")
    if how == "load, wrap":
        client.load(tmp_path / "saved")
    run = Run(client, store)
    if how == "wrap, load":
        client.load(tmp_path / "saved")
    if not has_trained:
        assert on_servers(client, "stored_bytes") < store * BASE_BYTES + LITTLE
    run.step, plain = 4, begin(None)
    assert_same(run.train().result(), plain.train().result())
    assert_same(run.unfreeze().train().result(), plain.unfreeze().train().result())


@in_every_mode
@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_that_has_the_base_loads_it(join, tmp_path, mode, strict):
    saved = Run(client := join(mode), make=sgd, model=Lora(1)).train()
    client.save(tmp_path / "saved")
    run = Run(client := join(mode, " again"), store=False, make=sgd)
    client.load(tmp_path / "saved", strict=strict)
    run.step = saved.step
    assert_same(run.train().result(), saved.train().result())


@in_every_mode
def test_what_is_read_lacks_the_base_and_says_so(join, tmp_path, caplog, mode):
    expected = Run().train().result()[0]
    del expected["base.weight"]
    run = Run(client := join(mode), store=False).train()
    client.save(path := tmp_path / "saved")
    aiops.checkpoint.export(path, file := tmp_path / "model.safetensors")
    assert_same(safetensors.torch.load_file(file), expected)
    for source in client, aiops.checkpoint.open(path), join(readonly=True).mirror():
        assert_same(pull_state_dict(source), expected)
    assert caplog.text.count("do not hold ['base.weight'] of this model") == 4

    other = Run(client := join(mode, " again"), store=False, model=Lora(1))
    before = other.result()
    with pytest.raises(aiops.Mismatch, match=r"'base.weight' is float64\[256, 256\] with CRC"):
        client.load(path)
    assert_same(other.result(), before)
    client.load(path, strict=False)
    assert_same(other.result()[0], before[0] | expected)
    other.train(), run.train()


@stored_or_not
@pytest.mark.parametrize("wraps_first", [True, False])
def test_a_checkpoint_refuses_another_base(join, tmp_path, store, wraps_first):
    Run(client := join(), store=False).train()
    client.save(tmp_path / "saved")
    client = join(suffix=" again")
    wrap = functools.partial(Run, client, store, model=Lora(1))
    load = functools.partial(client.load, tmp_path / "saved")
    _kept = wrap() if wraps_first else load()
    with pytest.raises(aiops.Mismatch, match=r"frozen weight 'base\.weight'"):
        load() if wraps_first else wrap()


def test_a_warm_start_moves_adapters_to_another_base(join, tmp_path):
    trained = Run(client := join(), store=False).train()
    client.save(tmp_path / "saved")
    run = Run(client := join(suffix=" again"), store=False, model=Lora(1))
    assert client.load(tmp_path / "saved", strict=False).missing == []
    assert_same(run.model.state_dict(), trained.model.state_dict() | {"base.weight": run.base})
    assert run.base.equal(Lora(1).base.weight)
    assert "base.weight" not in " ".join(client.names())
    run.train()


def differing(client, when):
    try:
        run = Run(client, store=False, model=Lora(client.rank if when == "at first" else 0))
        run.train()
        if client.rank == when:
            run.base.data[3, 5] = 2
        run.train()
    except aiops.Mismatch as error:
        return str(error)
    return ""


@in_every_mode
@pytest.mark.parametrize("when", ["at first", 0, 1])
def test_trainers_with_different_bases_are_told(on_two_trainers, mode, when):
    errors = on_two_trainers(differing, when, mode=MODES[mode])
    (error,) = filter(None, errors)
    assert "frozen weight" in error
    assert "store_frozen=False" in error


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_late_joiner(join, has_trained):
    first = Run(join("Async", rank=0), store=False, whole=False).train()
    if has_trained:
        first.unfreeze().train()
    else:
        with pytest.raises(aiops.Mismatch, match=r"frozen weight 'base\.weight'"):
            Run(join("Async", rank=2), store=False, whole=False, model=Lora(1))
    late = Run(join("Async", rank=1), store=False, whole=False)
    assert late.client.joined_late
    assert_same(late.model.state_dict(), first.model.state_dict())
    assert ("untrained:base.weight" in late.client.names()) == has_trained


def test_a_16_bit_base_gets_no_master_weights_until_it_trains(join):
    run = Run(client := join(), model=Lora().bfloat16())
    assert BASE_BYTES // 4 < on_servers(client, "stored_bytes") < BASE_BYTES // 3
    expected = nn.Parameter(run.base.detach().float())
    expected.grad, run.base.grad = torch.ones_like(expected), torch.ones_like(run.base)
    run.optimizer.step(), adam([expected]).step()
    assert_same(run.optimizer.state[run.base]["master"], expected.detach(), 1e-6)
