"""Tables in `state_dict()`, against torch's own embedding saved and loaded in the same way."""

import contextlib
import copy
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import aiops
import aiops.torch
from aiops.torch import Embedding, EmbeddingBag, ServerOptimizer
from tests.torch.models import assert_same

HEIGHT, DIM, LR = 40, 3, 0.3
ALL = torch.arange(HEIGHT)
FIRST = aiops.Uniform(0.5, 0.5)


class Model(nn.Module):
    """Two modules share a table. Later steps reach ids that earlier ones did not."""

    def __init__(self, client=None, name="items", **options):
        super().__init__()
        torch.manual_seed(0)
        self.client, self.head = client, nn.Linear(DIM, 1).requires_grad_(False)
        if client is None:
            self.item = nn.Embedding.from_pretrained(torch.full((HEIGHT, DIM), 0.5), freeze=False)
            self.history = nn.EmbeddingBag(HEIGHT, DIM)
            self.history.weight = self.item.weight
            self.optimizer = torch.optim.Adagrad([self.item.weight], lr=LR, lr_decay=0.1)
        else:
            options = {"optimizer": aiops.Adagrad(LR, 0.1), "init": FIRST, **options}
            self.item = Embedding(name, DIM, client=client, **options)
            self.history = EmbeddingBag(name, DIM, client=client, **options)

    def fit(self, *steps):
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            ids = torch.randint(8 * step + 8, (5, 3), generator=generator)
            self.zero_grad()
            self.head(self.item(ids[:, 0]) * self.history(ids[:, 1:])).sin().sum().backward()
            aiops.torch.step(client=self.client) if self.client else self.optimizer.step()
        return self

    def rows(self):
        return self.item(ALL).detach()


@pytest.fixture
def connect(servers):
    with contextlib.ExitStack() as stack:

        def connect(job=None, count=2, **options):
            options |= {"job": job or uuid.uuid4().hex, "timeout": 30}
            return stack.enter_context(aiops.connect_blocking(servers[:count], **options))

        yield connect


def through_torch(model, path):
    torch.save(model.state_dict(), path)
    return torch.load(path, weights_only=True)


def through_safetensors(model, path):
    safetensors.torch.save_file(model.state_dict(), path)
    return safetensors.torch.load_file(path)


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_new_job_resumes_from_a_file(connect, tmp_path, store, steps):
    state = store(Model(connect()).fit(*range(steps)), tmp_path / "model")
    (resumed := Model(connect(count=1), "renamed")).load_state_dict(state)
    assert_same(resumed.fit(*range(steps, 4)).rows(), Model().fit(0, 1, 2, 3).rows(), 1e-5)


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async(staleness=0)], ids=["Sync", "Async"])
def test_loading_rolls_back_rows_and_their_state(connect, mode):
    model = Model(connect(mode=mode)).fit(0, 1)
    best = copy.deepcopy(model.state_dict())
    for _ in range(2):  # Training must leave the dict as it was.
        model.fit(4, 3).item.prefetch(ALL)
        aiops.torch.step(client=model.client)
        model.load_state_dict(best)
        assert_same(model.rows(), Model().fit(0, 1).rows(), 1e-5)
    assert_same(model.fit(2, 3).rows(), Model().fit(0, 1, 2, 3).rows(), 1e-5)


def test_in_async_it_has_the_steps_that_were_still_queued(connect):
    model = Model(client := connect(mode=aiops.Async())).fit(0, 1, 2, 3)
    state = model.state_dict()
    client.flush()
    assert_same(state["item.values"], model.item(state["item.ids"]).detach(), 0)
    assert len(state["item.ids"]) == client.count_rows("items")


def roll_back(client):
    model = Model(client).fit(0)
    best = copy.deepcopy(model.state_dict())
    model.fit(3, 4).load_state_dict(best)
    return model.fit(1, 2).rows()


def test_two_trainers_roll_back_without_a_barrier(on_two_trainers):
    assert_same(on_two_trainers(roll_back), [Model().fit(0, 1, 2).rows()] * 2, 1e-5)


@pytest.mark.parametrize("max_state_bytes", [0, 1000])
@pytest.mark.parametrize("rank", [0, 1], ids=["restarted", "slow to start"])
def test_a_trainer_that_starts_late_sets_nobody_back(connect, job, rank, max_state_bytes):
    options = {"mode": aiops.Async(), "world_size": 2}
    late, other = connect(job, rank=rank, **options), connect(job, rank=1 - rank, **options)
    running = Model(other, max_state_bytes=max_state_bytes)
    old = running.fit(0).state_dict()
    running.fit(1, 2).client.flush()
    before = running.rows()
    if rank == 0:
        Model(late)
        late.step()
        late.close()
        late = connect(job, rank=0, **options)
    Model(late).load_state_dict(old)
    assert_same(running.rows(), before, 0)


def test_ids_without_a_row_read_the_same_after_a_load_under_another_name(client):
    first, second = (Model(client, name, init=aiops.Normal(1)) for name in ("first", "second"))
    second.load_state_dict(first.fit(0).state_dict())
    assert_same(second.rows(), first.rows(), 0)


@pytest.mark.parametrize("optimizer", [aiops.Adam(lr=0.1), aiops.RowwiseAdagrad(), aiops.FTRL()])
def test_a_resumed_table_admits_and_evicts_as_an_unbroken_one(connect, tmp_path, optimizer):
    options = {"optimizer": optimizer, "min_count": 2, "ttl_steps": 2}
    unbroken, resumed = Model(connect(), **options).fit(0, 1, 2), Model(connect(count=1), **options)
    resumed.load_state_dict(through_safetensors(unbroken, tmp_path / "model"))
    for step in 3, 4:
        assert_same(resumed.fit(step).rows(), unbroken.fit(step).rows(), 0)


def test_a_large_table_leaves_a_checksum(connect, tmp_path, caplog):
    model = Model(connect(), max_state_bytes=4 * DIM).fit(0, 1)
    state = through_safetensors(model, tmp_path / "model")
    assert [key for key in state if key.startswith("item.")] == ["item.digest"]
    assert "client.save()" in caplog.text
    model.client.save(tmp_path / "job")
    for other in model.fit(2), Model(connect(count=1)):
        with pytest.raises(aiops.Mismatch, match=r"checksum of table 'items'.*client\.load\(\)"):
            other.load_state_dict(state)
        other.client.load(tmp_path / "job")
        other.load_state_dict(state)
        assert_same(other.rows(), Model().fit(0, 1).rows(), 1e-5)


def test_a_reader_saves_rows_and_loads_only_those_that_are_there(connect, job):
    model = Model(connect(job)).fit(0)
    served = Model(connect(job, readonly=True), optimizer=None)
    assert_same(state := served.state_dict(), model.state_dict(), 0)
    served.load_state_dict(state)
    model.fit(0)
    with pytest.raises(aiops.Mismatch, match="readonly"):
        served.load_state_dict(state)
    assert_same(served.rows(), Model().fit(0, 0).rows(), 1e-5)


def test_a_teacher_under_another_name_stays_as_it_was(client):
    student, teacher = Model(client).fit(0, 1), Model(client, "teacher", optimizer=None)
    teacher.load_state_dict(student.state_dict())
    student.fit(2)
    assert_same(teacher.rows(), Model().fit(0, 1).rows(), 1e-5)


def test_a_state_dict_without_the_tables_loads_strictly(client, caplog):
    model = Model(client).fit(0)
    ServerOptimizer(model, torch.optim.SGD(model.parameters()), client=client)
    dense = aiops.torch.pull_state_dict(client)
    assert dense.keys() == {"head.weight", "head.bias"}
    model.load_state_dict(dense, assign=True)
    assert_same(model.rows(), Model().fit(0).rows(), 1e-5)
    assert "no rows" not in caplog.text
    Model(client, "empty").load_state_dict(dense)
    assert "nothing for table 'empty', which has no rows" in caplog.text


def test_the_state_dict_of_torchs_embedding_loads(client):
    theirs = Model().fit(0, 1)
    (ours := Model(client).fit(4)).load_state_dict(theirs.state_dict())
    assert_same(ours.rows(), theirs.rows(), 0)


def test_a_subclass_keeps_its_own_parameters_and_layers(client):
    class Projected(Embedding):
        def __init__(self, name):
            super().__init__(name, DIM, aiops.SGD(lr=1), client=client)
            self.gain, self.out = nn.Parameter(torch.randn(DIM)), nn.Linear(DIM, 1)

        def forward(self, ids):
            return self.out(self.gain * super().forward(ids))

    first, second = Projected("first"), Projected("second")
    first(ALL).sum().backward()
    aiops.torch.step()
    second.load_state_dict(first.state_dict())
    assert_same(second(ALL), first(ALL), 0)


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("ids", torch.Tensor.float, "int64"),
        ("ids", torch.Tensor.tolist, "tensor"),
        ("ids", None, "all of a table's keys"),
        ("values", lambda values: values[1:], "each id needs a row"),
        ("values", lambda values: values[:, 1:], f"dim={DIM}"),
        ("values", lambda values: values / 0, "NaN|finite"),
    ],
)
def test_a_damaged_state_is_refused_and_the_table_stays(client, key, change, words):
    table = (model := Model(client).fit(0)).item
    value = (state := table.state_dict()).pop(key)
    model.fit(1)
    with pytest.raises(aiops.Error, match=words):
        table.load_state_dict(state | ({key: change(value)} if change else {}))
    assert_same(model.rows(), Model().fit(0, 1).rows(), 1e-5)


def test_a_slow_trainers_load_undoes_no_later_one(servers, job):
    def load(module, value):
        module.load_state_dict({"weight": torch.full((1, 1), float(value))})
        return module(torch.tensor(0)).item()

    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(aiops.connect_blocking(servers[:2], job=job, rank=r, world_size=2))
            for r in range(2)
        ]
        leader, other = (Embedding("t", 1, aiops.SGD(lr=1), client=each) for each in clients)
        threads = stack.enter_context(ThreadPoolExecutor(2))
        for meet in aiops.BlockingClient.barrier, aiops.BlockingClient.step:
            assert [load(leader, 1), load(leader, 2), load(other, 1)] == [1, 2, 2]
            assert [load(other, 9), load(other, 3), load(leader, 4)] == [2, 3, 4]
            assert [load(other, 5), load(other, 6), load(leader, 5)] == [5, 6, 6]
            list(threads.map(meet, clients))
        assert load(other, 7) == 7


def test_a_last_rollback_leaves_the_whole_model_on_the_servers(servers, job):
    with aiops.connect_blocking(servers[:2], job=job) as client:
        model = Model(client).requires_grad_(True)
        optimizer = ServerOptimizer(model, torch.optim.SGD(model.parameters(), LR), client=client)
        for step in range(2):
            best, rows = copy.deepcopy(model.state_dict()), model.rows()
            model.head(model.item(ALL[step:])).sum().backward()
            optimizer.step()
        model.load_state_dict(best)
    with aiops.connect_blocking(servers[:2], job=job, readonly=True) as reader:
        assert_same(aiops.torch.pull_state_dict(reader)["head.weight"], best["head.weight"], 0)
        assert_same(Model(reader).rows(), rows, 0)
