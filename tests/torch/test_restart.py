"""`DataParallel(state=)`: trainers are killed and started again."""

import collections
import contextlib
import functools
import io
import math
import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn

import aiops
import aiops.torch
from aiops.torch import DataParallel, portable
from tests.torch.models import assert_same
from tests.torch.teams import Progress, WithTable, connector, in_threads, inputs, network

STEPS, KILLED_IN, BACK_BY = 9, 2, 4
FORKS = multiprocessing.get_context("forkserver")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_next_broadcast():
    def broadcast(series, *_, **__):
        aiops.BlockingSeries(series).attendance()
        die()

    aiops.Series.broadcast = broadcast


def parts(model):
    """NAdam has state of another dtype than its parameters, and MultiStepLR has a Counter."""
    optimizer = torch.optim.NAdam(model.parameters(), lr=0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 7], 0.5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    return {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "at": Progress()}


def take_step(model, state, losses, at=lambda moment: None):
    """Accumulates over two backward passes, without no_sync()."""
    for half in range(2):
        at("forward" if half == 0 else "accumulation")
        state["scaler"].scale(losses(2 * state["at"].step + half)).backward()
    at("update")
    state["scaler"].step(state["optimizer"])
    state["scaler"].update()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    state["at"].step += 1


def outcome(model, state):
    numbers = state["scheduler"].get_last_lr(), state["scaler"].get_scale(), state["at"].step
    return model.state_dict(), state["optimizer"].state_dict()["state"], numbers


def trainer(address, rank, death, back, results, options):
    """`back` has an event for each restart that the others wait for, and `death` is a moment."""
    torch.set_num_threads(1)
    client = connector(*address, **options.get("connect", {}))(rank)
    if (own := options.get("restart")) is not None:
        back[own].set()
    if options.get("tables"):
        model = WithTable(client, seed=os.getpid())
    else:
        model = network(options.get("norm", nn.BatchNorm1d), 0 if own is None else 1)
    if death == "taking":
        die_in_next_broadcast()
    state = parts(model)
    wrapper = DataParallel(model, client=client, bucket_cap_mb=0, state=state)
    first = state["at"].step

    def at(moment):
        if state["at"].step == KILLED_IN:
            if moment == death:
                die()
            elif death == "backward":
                model[0].weight.register_hook(die)
            elif death == "buffers":
                die_in_next_broadcast()
        if moment == "update" and options.get("tables"):
            state["scaler"].unscale_(state["optimizer"])
            aiops.torch.step(state["scaler"], client=client)

    if death == "giving":
        sent = iter(range(5))
        as_bytes = portable.as_bytes
        portable.as_bytes = lambda tensor: die() if next(sent, None) is None else as_bytes(tensor)
    with wrapper.join(enable=options.get("join", False)):
        while state["at"].step < options.get("steps", {}).get(rank, STEPS):
            if state["at"].step == BACK_BY:
                assert all(event.wait(60) for event in back)
            take_step(model, state, lambda n: wrapper(inputs(n, rank)).square().mean(), at)
    saved = io.BytesIO()
    torch.save((first, outcome(getattr(model, "dense", model), state)), saved)
    client.close()
    results.put((rank, saved.getvalue()))


@pytest.fixture
def run_job(servers, job):
    """Runs a job in which the ranks in `deaths` die, and those in `restarts` are started again.
    Gives the first step and the outcome of each trainer that reaches the end."""
    FORKS.set_forkserver_preload([__name__, "torch._dynamo"])
    processes = []

    def run(size, deaths, restarts, **options):
        back, results = [FORKS.Event() for _ in restarts], FORKS.Queue()

        def start(rank, death, **more):
            args = (servers, job, size), rank, death, back, results, options | more
            processes.append(FORKS.Process(target=trainer, args=args))
            processes[-1].start()

        for rank in range(size):
            start(rank, deaths.get(rank))
        for rank in restarts:
            processes[rank].join(60)
        for number, (rank, death) in enumerate(restarts.items()):
            start(rank, death, restart=number)
        doomed = len(deaths) + sum(death is not None for death in restarts.values())
        ended = dict(results.get(timeout=60) for _ in range(len(processes) - doomed))
        for process in processes:
            process.join(60)
        assert [each.exitcode for each in processes].count(-signal.SIGKILL) == doomed
        loaded = {rank: torch.load(io.BytesIO(data)) for rank, data in ended.items()}
        for _, each in loaded.values():
            assert_same(each, next(iter(loaded.values()))[1], 0)
        return loaded

    yield run
    for process in processes:
        process.kill()


@pytest.mark.parametrize("victim", [0, 1])
def test_the_run_equals_one_process_that_lacks_the_missed_batches(run_job, victim):
    ended = run_job(2, {victim: "forward"}, {victim: None}, norm=nn.SyncBatchNorm)
    first, result = ended[victim]
    assert KILLED_IN < first <= BACK_BY + 1
    state = parts(model := network(nn.BatchNorm1d))

    def losses(number):
        ranks = [1 - victim] if KILLED_IN <= number // 2 < first else [0, 1]
        return model(torch.cat([inputs(number, rank) for rank in ranks])).square().mean()

    for _ in range(STEPS):
        take_step(model, state, losses)
    assert_same(result, outcome(model, state))


@pytest.mark.parametrize("moment", ["buffers", "backward", "accumulation", "update"])
def test_rank_0_may_die_at_any_moment(run_job, moment):
    assert run_job(3, {0: moment}, {0: None})[0][0] > KILLED_IN


def test_two_trainers_come_back_at_once(run_job):
    assert len(run_job(3, {0: "update", 2: "backward"}, {0: None, 2: None})) == 3


def test_another_donor_takes_over_from_one_that_dies(run_job):
    assert run_job(3, {0: "giving", 1: "update"}, {1: None}).keys() == {1, 2}


def test_the_others_go_on_if_the_restarted_trainer_dies_again(run_job):
    assert run_job(3, {1: "update"}, {1: "taking"}).keys() == {0, 2}


@pytest.mark.parametrize("tables", [False, True])
def test_min_trainers_waits_for_the_restart(run_job, tables):
    ended = run_job(2, {0: "forward"}, {0: None}, tables=tables, connect={"min_trainers": 2})
    assert ended[0][0] == KILLED_IN + 1


def test_a_restart_beside_tables_and_a_trainer_that_has_run_out(run_job):
    ended = run_job(3, {0: "update"}, {0: None}, tables=True, join=True, steps={0: 7, 1: 1})
    assert [numbers[2] for _, (*_, numbers) in ended.values()] == [STEPS] * 3


def restart_in_thread(connect, live, restarted):
    """Rank 0 runs `live(client, wait)` alone. Rank 1 comes back when that calls `wait()`."""
    asked, connected = threading.Event(), threading.Event()

    def wait():
        asked.set()
        assert connected.wait(30)

    def first():
        with connect(0) as client:
            connect(1).close()
            return live(client, wait)

    def second():
        assert asked.wait(30)
        with connect(1) as client:
            connected.set()
            return restarted(client, lambda: None)

    return in_threads(first, second)


class Box:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def by_hand(client, wait, state, steps=2):
    """It has no optimizer, so only the weights show where a step ends."""
    progress = Progress()
    model = DataParallel(network(), client=client, state={"progress": progress, **state})
    wait()
    while progress.step < steps:
        for half in range(2):
            model(inputs(2 * progress.step + half, client.rank)).sum().backward()
        for param in model.parameters():
            param.data -= 0.01 * param.grad
        model.zero_grad()
        progress.step += 1
    return model.state_dict()


def test_values_of_all_kinds_arrive_as_they_were(servers, job):
    image = torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    values = [
        *(None, True, 2**80, -0.0, math.inf, math.nan, 0.1 + 0.2, 1j, "é\ud800", b"\0", b""),
        *((1, [2, ()]), {1: "a", (2, 3): None, "1": {}}, {4}, frozenset(), range(1, 9, 2)),
        *(collections.Counter({3: 2}), collections.OrderedDict(b=1, a=2), torch.Size([2])),
        *(collections.defaultdict(list, a=[1]), collections.deque([1.5], 3), torch.bfloat16),
        *(np.float64(0.1), np.float32("inf"), np.int8(-3), np.bool_(True), np.str_("ab")),
        *(np.arange(6, dtype=">u2").reshape(2, 3).T, np.empty((0, 2)), np.array(1.5)),
        *(torch.tensor(0.1, dtype=torch.bfloat16), torch.empty(0, 3), torch.tensor([True, False])),
        *(torch.tensor([1j]).conj(), torch.arange(9)[::4], torch.eye(2).to_sparse(), image),
        *(torch.device("cpu"), nn.BatchNorm1d(1).state_dict()),
    ]
    box = Box(None)
    live = functools.partial(by_hand, state={"box": Box(values)})
    restarted = functools.partial(by_hand, state={"box": box})
    assert_same(*restart_in_thread(connector(servers, job, 2), live, restarted), 0)
    assert [(type(each), repr(each)) for each in box.value] == [
        (type(each), repr(each)) for each in values
    ]
    assert box.value[-3].stride() == image.stride()
    assert box.value[-1]._metadata == values[-1]._metadata


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"box": Box({"f": [print]})}, r"state\['box'\].state_dict\(\)\['value'\]\['f'\]\[0\] is"),
        ({"box": Box({Box: 1})}, "a key of state"),
        ({"box": Box(np.array([None]))}, "dtype object"),
        ({"step": 3}, r"state\['step'\] is of type int, which has no state_dict"),
        ([Progress()], "must be a dict"),
    ],
)
def test_what_cannot_travel_is_refused_at_wrapping(client, state, words):
    with pytest.raises(aiops.InvalidType, match=words):
        DataParallel(network(), client=client, state=state)


def spoil(box, wait):
    box.value = print
    wait()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("finished", "finished or died before they could hand it their state"),
        ("other keys", r"state= has \['progress'\] here, and \['box', 'progress'\] on the others"),
        ("barrier", r"barrier\(\) failed: the other trainers are past it"),
        ("spoilt", r"rank 0 cannot send its state: state\['box'\]"),
    ],
)
def test_a_restart_that_cannot_work_raises_and_the_others_go_on(servers, job, fault, words):
    def live(client, wait):
        box = Box(0)
        wait = functools.partial(spoil, box, wait) if fault == "spoilt" else wait
        return by_hand(client, wait, {"box": box}, steps=1 if fault == "finished" else 3)

    def restarted(client, wait):
        wait = client.barrier if fault == "barrier" else wait
        with pytest.raises(aiops.InvalidArgument, match=words):
            by_hand(client, wait, {} if fault == "other keys" else {"box": Box(0)})

    trained, _ = restart_in_thread(connector(servers, job, 2), live, restarted)
    with connector(servers, f"{job} alone", 1)(0) as client:
        assert_same(trained, by_hand(client, lambda: None, {}, 1 if fault == "finished" else 3), 0)


def test_a_restart_long_after_the_end_times_out_and_says_why(servers, job):
    words = "waited 0.2 s for rank 0.* finished or died"
    with pytest.raises(aiops.Timeout, match=words):
        by_hand(connector(servers, job, 2, timeout=0.2)(1), None, {})


def test_two_wrappers_are_handed_over_when_both_have_been_updated(servers, job):
    def adversaries(client, wait):
        nets, progress = [network(), nn.Linear(1, 1).double()], Progress()
        first, second = (torch.optim.Adam(each.parameters(), lr=0.1) for each in nets)
        maker = DataParallel(nets[0], client=client, state={"adam": first, "at": progress})
        critic = DataParallel(nets[1], client=client, state={"adam": second})
        began = progress.step
        while progress.step < 4:
            if progress.step == 1:
                wait()
            for optimizer, sign in (second, 1), (first, -1):
                optimizer.zero_grad()
                with contextlib.nullcontext() if sign < 0 else torch.no_grad():
                    made = maker(inputs(progress.step, client.rank))
                (sign * critic(made).tanh().mean()).backward()
                optimizer.step()
            progress.step += 1
        return began, [each.state_dict() for each in nets]

    live, restarted = restart_in_thread(connector(servers, job, 2), adversaries, adversaries)
    assert restarted[0] == 2
    assert_same(live[1], restarted[1], 0)


def restart_beside_join(connect, counts, dies_in=None, **options):
    """Each rank has a `join()` for each of its `counts`. Rank 2 comes back in step 1, and rank 1
    fails after the forward pass of step `dies_in`."""
    asked, connected = threading.Event(), threading.Event()

    def script(client):
        model, progress = network(), Progress()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        wrapper = DataParallel(model, client=client, state={"sgd": optimizer, "at": progress})
        for count in counts[client.rank]:
            with contextlib.suppress(RuntimeError), wrapper.join(**options):
                while progress.step < count:
                    if progress.step == 1:
                        asked.set()
                        assert connected.wait(30)
                    loss = wrapper(inputs(progress.step, client.rank)).sum()
                    if (client.rank, progress.step) == (1, dies_in):
                        raise KeyError
                    loss.backward()
                    optimizer.step()
                    progress.step += 1
        return progress.step, model.state_dict()

    def live(client):
        with contextlib.suppress(KeyError), client:
            return script(client)

    def restarted():
        assert asked.wait(30)
        with connect(2) as client:
            connected.set()
            return script(client)

    *clients, doomed = map(connect, range(3))
    doomed.close()
    return in_threads(*(functools.partial(live, each) for each in clients), restarted)


def test_a_restart_in_the_step_before_join_throws(servers, job):
    connect, counts = connector(servers, job, 3), [(2, 4), (3, 4), (3, 4)]
    ends = restart_beside_join(connect, counts, throw_on_early_termination=True)
    for ended in ends:
        assert_same(ended, (4, ends[0][1]), 0)


def test_a_restarted_trainer_may_be_the_last_with_data_at_once(servers, job):
    first, _, last = restart_beside_join(connector(servers, job, 3), [[1], [5], [5]], dies_in=2)
    assert_same(first, (5, last[1]), 0)
