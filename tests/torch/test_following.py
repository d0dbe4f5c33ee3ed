"""Models that change after they are wrapped, and that trainers build differently."""

import copy
from collections import Counter, OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import aiops
from aiops.client.channel import Channel
from aiops.torch import DataParallel, ServerOptimizer, pull_state_dict
from tests.torch import scripts
from tests.torch.models import BATCH, assert_same, build
from tests.torch.scripts import WRAPPERS, Session, assert_as_one_process, momentum


def layer(inputs=8, outputs=10):
    return nn.Linear(inputs, outputs, dtype=torch.float64)


def inserted_in_front(run):
    """All the other layers get new names, and the new one takes an old name."""
    run.model.insert(0, layer(8, 8))
    run.optimizer.add_param_group({"params": run.model[0].parameters(), "lr": 0.02})


def widened(run):
    run.model[0], run.model[1] = layer(8, 12), layer(12, 10)
    run.optimizer.param_groups[0]["params"][:] = run.model.parameters()


def removed(run):
    del run.model[0]


def replaced_and_left_frozen(run):
    run.model[0] = layer(8, 8).requires_grad_(False)


def taken_out_of_its_group(run):
    del run.optimizer.param_groups[0]["params"][:2]


def moved_to_another_group(run):
    group = run.optimizer.param_groups[0]
    run.optimizer.param_groups.append({**group, "params": [group["params"].pop()], "lr": 0.1})


def pruned(run):
    prune.l1_unstructured(run.model[1], "weight", 0.3)


def parametrized(run):
    parametrize.register_parametrization(run.model[0], "weight", nn.Tanh(), unsafe=True)


def weight_normed(run):
    parametrizations.weight_norm(run.model[1])
    run.optimizer.add_param_group({"params": run.model[1].parametrizations.parameters()})


def grown_with_its_state(run):
    group, head = run.optimizer.param_groups[0], run.model[1]
    for index, name in ((2, "weight"), (3, "bias")):
        state = run.optimizer.state.pop(old := group["params"][index])
        new = nn.Parameter(torch.cat([old.data, torch.rand_like(old[:2])]))
        setattr(head, name, new)
        group["params"][index] = new
        run.optimizer.state[new] = {
            key: value if key == "step" else torch.cat([value, value[:2]])
            for key, value in state.items()
        }


def shrunk_through_data(run):
    first, head = run.model
    for param, data in (
        (first.weight, first.weight[:5]),
        (first.bias, first.bias[:5]),
        (head.weight, head.weight[:, :5]),
    ):
        param.data, param.grad = data.detach().clone(), None
        del run.optimizer.state[param]


def changing(run, change):
    run.start()
    run.train()
    run.seed(1)
    change(run)
    weights = run.train(1)
    stored = pull_state_dict(run.client) if run.wrapper == "ServerOptimizer" else weights
    if run.client:
        run.client.barrier()
    return stored, run.train()


CHANGES = [
    inserted_in_front,
    widened,
    removed,
    replaced_and_left_frozen,
    taken_out_of_its_group,
    moved_to_another_group,
    pruned,
    parametrized,
    weight_normed,
    grown_with_its_state,
    shrunk_through_data,
]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_trains_as_in_one_process(on_two_trainers, wrapper, change):
    assert_as_one_process(on_two_trainers, changing, wrapper, change)


@pytest.mark.parametrize(
    "mode", [aiops.Async(staleness=0), aiops.Geo(2), aiops.DiLoCo(2, aiops.SGD(lr=1))], ids=str
)
@pytest.mark.parametrize("change", [inserted_in_front, widened, pruned, shrunk_through_data])
def test_the_other_modes_follow_too(servers, job, mode, change):
    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        _, weights = changing(run := Session(client, "ServerOptimizer"), change)
        run.optimizer.flush()
        assert_same([weights, pull_state_dict(client)], [changing(Session(), change)[1]] * 2)


def lazy(run):
    run.seed(0)
    run.start(nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(10)).double())
    return run.train(3)


def built_backwards(run):
    class Model(nn.ModuleDict):
        def forward(self, x):
            return self["c"](self["b"](self["a"](x).tanh()))

    run.seed(0)
    layers = {"a": layer(8, 8), "b": layer(8, 8), "c": layer()}
    layers["b"].weight = layers["a"].weight
    run.start(Model(OrderedDict(sorted(layers.items(), reverse=bool(run.rank)))))
    return run.train()


def renormed(run):
    run.seed(0)
    words = nn.Embedding(10, 4, max_norm=1.0, norm_type=1.5)
    run.start(nn.Sequential(words, nn.Flatten(), nn.Linear(12, 10)).double(), kind="sparse")
    return {key: value.float() for key, value in run.train(3).items()}


def with_odd_parameters(run):
    model = build("linear", run.rank or 0)
    model.empty = nn.Parameter(torch.empty(0, 3))
    model.codes = nn.Parameter(torch.arange(3) + (run.rank or 0), requires_grad=False)
    run.start(model)
    return run.train()


def written_behind_autograd(run):
    model = run.start()
    view = model[0].weight.detach().numpy()

    def write():
        view[[0, 1]] = view[[1, 0]]
        model[1].weight.data.neg_()

    run.train(2, after_step=write)
    return run.train(1)


def wrapped_twice(run):
    run.start(make=momentum)
    run.train()
    earlier = run.forward, run.optimizer  # They stay alive, as in a script's variables.
    run.start(run.model, optimizer=earlier[1])
    return run.train()


def normalised_together(run):
    run.seed(0)
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, momentum=None), nn.Tanh(), nn.Flatten()
    model = nn.Sequential(*layers, nn.BatchNorm1d(48, affine=False), nn.Linear(48, 10)).double()
    run.start(nn.SyncBatchNorm.convert_sync_batchnorm(model) if run.client else model, kind="cnn")
    return run.train(3)


class Memory(nn.Module):
    """Adds what rank 0's earlier batches left in a buffer, which appears, grows and vanishes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", None)
        self.register_buffer("mean", torch.rand(8, dtype=torch.float64), persistent=False)
        self.calls = 0

    def forward(self, x):
        output = x + self.mean + (0 if self.rows is None else self.rows.sum(0))
        row, self.calls = x.detach()[:BATCH].mean(0, keepdim=True), self.calls + 1
        self.mean = (self.mean + row[0]) / 2
        self.rows = row if self.rows is None else torch.cat([self.rows, row])
        if self.calls >= 7:
            self.rows = None
        return output


def remembering(run):
    run.seed(0)
    run.start(nn.Sequential(layer(8, 8), Memory(), layer()))
    return run.train(6), run.model[1].mean, run.train(2)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "script",
    [
        lazy,
        built_backwards,
        with_odd_parameters,
        written_behind_autograd,
        wrapped_twice,
        normalised_together,
        remembering,
    ],
)
def test_it_gives_what_one_process_does(on_two_trainers, wrapper, script):
    assert_as_one_process(on_two_trainers, script, wrapper)


def test_eager_steps_take_in_writes_through_data(on_two_trainers):
    mode = aiops.Sync(eager=True)
    assert_as_one_process(on_two_trainers, written_behind_autograd, "ServerOptimizer", mode=mode)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_rows_that_max_norm_shortens_are_shortened_everywhere(on_two_trainers, wrapper):
    for weights in on_two_trainers(scripts.on_a_trainer, renormed, wrapper):
        assert_same(weights, renormed(Session()), 1e-6)


def a_new_head_before_the_first_step(run, outputs):
    """Rank 1 starts only when rank 0 has told the servers of the new head."""
    if run.rank == 1:
        run.client.barrier()
    model = run.start()
    run.seed(1)
    model[1] = layer(8, outputs)
    run.optimizer.add_param_group({"params": model[1].parameters()})
    if run.rank == 0:
        run.optimizer.flush()
        run.client.barrier()
    return run.train()


@pytest.mark.parametrize("outputs", [10, 12])
def test_a_slow_trainer_repeats_the_leaders_replacement(on_two_trainers, outputs):
    assert_as_one_process(on_two_trainers, a_new_head_before_the_first_step, WRAPPERS[1], outputs)


def with_a_cache(run):
    model = build("linear")
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    run.start(model)
    run.train(1)
    model.cache = torch.full((2 + run.rank,), float(run.rank))
    run.train(1)
    model.cache = torch.full((2,), float(run.rank))
    run.train(2)
    return model.cache.tolist()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_cache_that_changes_shape_stays_each_trainers_own(on_two_trainers, wrapper):
    assert on_two_trainers(scripts.on_a_trainer, with_a_cache, wrapper) == [[0, 0], [1, 1]]


def applied_in_backward(run):
    def apply(param):
        param.data -= param.grad
        param.grad = None

    run.start()[1].bias.register_post_accumulate_grad_hook(apply)
    run.train(1)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_optimizer_inside_backward_is_refused(on_two_trainers, wrapper):
    for message, _ in on_two_trainers(scripts.refusal_on_a_trainer, applied_in_backward, wrapper):
        assert "1.bias' has cleared its gradient" in message


def changed_too_late(run):
    run.start()
    run.optimizer.zero_grad()
    run.seed(1)
    widened(run)
    run.backward()
    run.optimizer.step()


def test_a_gradient_from_other_weights_than_the_leaders_is_never_applied(on_two_trainers):
    (first, ours), (second, theirs) = on_two_trainers(
        scripts.refusal_on_a_trainer, changed_too_late, "ServerOptimizer"
    )
    assert first is None
    assert "zero_grad()" in second
    torch.manual_seed(1)
    untrained = dict(nn.Sequential(layer(8, 12), layer(12, 10)).state_dict())
    assert_same([ours, theirs], [untrained] * 2, 0)


def in_a_mode_without_lock_step(run):
    run.start(nn.Sequential(nn.SyncBatchNorm(8)))


def test_sync_batch_norm_needs_lock_step(on_two_trainers):
    for message, _ in on_two_trainers(
        scripts.refusal_on_a_trainer, in_a_mode_without_lock_step, WRAPPERS[1], mode=aiops.Async()
    ):
        assert "'0' is a SyncBatchNorm" in message


def test_a_sparse_buffer_is_refused_by_name(client):
    (model := layer()).register_buffer("links", torch.eye(3).to_sparse())
    with pytest.raises(aiops.InvalidType, match=r"'links'.*persistent=False"):
        DataParallel(model, client=client)


def test_a_model_that_two_optimizers_train_is_whole_under_either_name(client):
    model = build("batchnorm")
    optimizers = [
        ServerOptimizer(model, momentum(part.parameters()), client=client) for part in model
    ]
    for optimizer in optimizers * 2:
        model(torch.rand(4, 8).double()).square().sum().backward()
        optimizer.step()
    for name in ("", "2"):
        assert_same(pull_state_dict(client, name), copy.deepcopy(dict(model.state_dict())), 0)


def test_replaced_layers_do_not_pile_up_on_the_servers(client):
    run, counts = Session(client, "ServerOptimizer"), []
    run.start()
    for _ in range(3):
        widened(run)
        run.train(1)
        counts.append(len(client.names()))
    assert counts[0] == counts[2]


@pytest.mark.parametrize(
    ("wrapper", "kind", "expected"),
    [
        ("ServerOptimizer", "linear", {"commit": 1}),
        ("ServerOptimizer", "batchnorm", {"commit": 1, "assign": 1}),
        ("DataParallel", "linear", {"meet": 1, "reduce": 3}),  # The bucket, the notes and the end.
        ("DataParallel", "batchnorm", {"meet": 1, "reduce": 4}),
    ],
)
def test_a_steady_step_asks_the_server_for_nothing_more(
    servers, job, monkeypatch, wrapper, kind, expected
):
    requests, request = Counter(), Channel.request

    def counted(self, call, op, *args, **kwargs):
        requests[op] += 1
        return request(self, call, op, *args, **kwargs)

    (model := build(kind)).register_buffer("table", torch.rand(5), persistent=False)
    with aiops.connect_blocking(servers[:1], job=job) as client:
        (run := Session(client, wrapper)).start(model, kind=kind)
        run.train(1)
        monkeypatch.setattr(Channel, "request", counted)
        run.train(1)
        assert requests == expected


def starting_slowly(run, path):
    """Rank 1 reads the model only when rank 0 is committing its first step."""

    def let_rank_0_go_ahead():
        if run.rank == 1:
            run.client.barrier()
        elif run.client:

            def step(**options):
                del run.client.step
                run.client.barrier()
                return run.client.step(**options)

            run.client.step = step

    if run.client:
        run.client.on_load(let_rank_0_go_ahead)
    let_rank_0_go_ahead()
    run.seed(0)
    run.start(nn.Sequential(layer(8, 8), Memory(), layer()))
    run.train(2)
    if run.rank == 0:
        run.client.save(path)
    if run.client:
        run.client.load(path)
    return run.train(2)


def test_a_slow_trainer_starts_from_the_buffers_that_the_leader_started_from(
    on_two_trainers, tmp_path
):
    assert_as_one_process(on_two_trainers, starting_slowly, "ServerOptimizer", tmp_path / "saved")
