"""One trainer of `bench.race`: it takes its turns at each way, and checks the weights."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import aiops
import aiops.torch
from bench import network, sleeping, steps, turns
from bench.neighbours import Gauge
from bench.steps import Way

ALONE, DDP, DDP_RENO, AVERAGED = "compute", "ddp", "ddp-reno", "data-parallel"
BACKEND = "backend"  # Torch's DDP on the backend "aiops". A name with DDP first would be a rival.
# Whether each way of using `ServerOptimizer` is eager, and whether it overlaps the forward pass.
ON_SERVER = {
    "server-optimizer": (False, False),
    "eager": (True, False),
    "overlap": (False, True),
    "eager-overlap": (True, True),
}
WAYS = ALONE, DDP, DDP_RENO, BACKEND, AVERAGED, *ON_SERVER
REPLICATED = {f"{way}-replicated": way for way in (AVERAGED, *ON_SERVER)}  # With replicas=2.
_TOLERANCE = 2e-5
_SLOWDOWN_MAX = 1.4  # Of the cores, in steps that count as undisturbed.
_jobs = itertools.count()

Opener = Callable[[], contextlib.AbstractContextManager[Way]]


@dataclass
class Race:
    """What all trainers of a race are told."""

    ways: list[str]
    ddp_buckets_mib: list[float]
    trainers: int
    layers: list[sleeping.Outline]
    compute_seconds: float
    congestion_control: str
    plan: turns.Plan
    patience_seconds: float  # For which a turn goes on while the machine is disturbed.
    servers: str


class Turn(NamedTuple):
    millis: float  # The mean of the steps in a row that were disturbed least.
    slowdown: float  # Of the cores, in those steps.
    all_steps_millis: float


class Shared:
    """What the trainers inherit when they are forked."""

    gauge: ClassVar[Gauge]
    last_step = multiprocessing.RawValue("q")  # Of the turn, once rank 0 has chosen it.


def train(race: Race, rank: int) -> dict[str, list[Turn]]:
    """Returns each way's turns, by this trainer's clock."""
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(1)
    with network.entered(rank):
        meeting = "file:///run/meeting"  # The network has mounted a /run of its own.
        dist.init_process_group("gloo", meeting, world_size=race.trainers, rank=rank)
        field: dict[str, Opener] = {}
        for name in race.ways:
            if name in (DDP, DDP_RENO):
                group = _group(race, rank, "reno" if name == DDP_RENO else race.congestion_control)
                for mib in race.ddp_buckets_mib:
                    field[f"{name}, {mib:g} MiB"] = partial(_ddp, race, rank, group, mib)
            elif name == BACKEND:
                field[name] = partial(_backend, race, rank)
            else:
                field[name] = partial(_alone if name == ALONE else _ours, race, rank, name)
        taken: dict[str, list[Turn]] = {name: [] for name in field}
        for name in turns.order(list(field), race.plan.turns):
            # Anew for each turn, since the heartbeats of idle ways would burden the others.
            with field[name]() as way:
                taken[name].append(_take_turn(race, rank, way))
                if name != ALONE:
                    _check(race, way, Shared.last_step.value)
                dist.barrier()
        dist.destroy_process_group()
    return taken


def _plain(race: Race, offset: float, seconds: float) -> Way:
    model = sleeping.build(race.layers, seconds, offset)
    return Way(model, torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.5))


@contextlib.contextmanager
def _alone(race: Race, rank: int, _: str) -> Iterator[Way]:
    yield _plain(race, rank, race.compute_seconds)


@contextlib.contextmanager
def _ours(race: Race, rank: int, name: str) -> Iterator[Way]:
    way = _plain(race, rank, race.compute_seconds)
    replicas, name = 1 + (name in REPLICATED), REPLICATED.get(name, name)
    eager, overlap = ON_SERVER.get(name, (False, False))
    with aiops.connect_blocking(
        race.servers,
        job=f"race {next(_jobs)}",
        rank=rank,
        world_size=race.trainers,
        mode=aiops.Sync(eager=eager),
        transport="tcp",
        replicas=replicas,
    ) as client:
        if name == AVERAGED:
            way.model = aiops.torch.DataParallel(way.model, client=client)
        else:
            way.optimizer = aiops.torch.ServerOptimizer(
                way.model, way.optimizer, client=client, overlap_forward=overlap
            )
        yield way
        if rank:
            client.close()
        dist.barrier()
        if not rank:
            client.delete_job()


def _group(race: Race, rank: int, congestion_control: str) -> dist.ProcessGroup:
    """Returns a group on connections of its own."""
    network.set_congestion_control(rank, congestion_control)
    dist.barrier()
    group: dist.ProcessGroup = dist.new_group()
    dist.barrier(group)
    network.set_congestion_control(rank, race.congestion_control)
    dist.barrier()
    return group


@contextlib.contextmanager
def _ddp(race: Race, rank: int, group: dist.ProcessGroup, bucket_mib: float) -> Iterator[Way]:
    way = _plain(race, rank, race.compute_seconds)
    way.model = nn.parallel.DistributedDataParallel(
        way.model,
        process_group=group,
        bucket_cap_mb=bucket_mib,
        gradient_as_bucket_view=True,
        init_sync=False,
    )
    yield way


@contextlib.contextmanager
def _backend(race: Race, rank: int) -> Iterator[Way]:
    options = {"servers": race.servers, "transport": "tcp"}
    group = dist.new_group(backend="aiops", pg_options=options)
    with _ddp(race, rank, group, race.ddp_buckets_mib[0]) as way:
        yield way
    dist.destroy_process_group(group)


def _loss(model: nn.Module) -> Tensor:
    return torch.sum(model(torch.zeros(1)))


def _take_turn(race: Race, rank: int, way: Way) -> Turn:
    """Times steps that follow the warm-up without a pause, so that what one step leaves unfinished
    counts in the next. Which steps count depends on the machine alone, not on their time."""
    plan, gauge, last_step = race.plan, Shared.gauge, Shared.last_step
    if rank == 0:
        last_step.value = sys.maxsize
    dist.barrier()
    for _ in range(plan.warm_up):
        way.step(_loss)
    readings, windows = [gauge.read()], list[tuple[float, float]]()
    while (done := plan.warm_up + len(readings) - 1) < last_step.value or not windows:
        way.step(_loss)
        readings.append(end := gauge.read())
        if len(readings) > plan.timed:
            start = readings[-1 - plan.timed]
            windows.append((gauge.slowdown(start, end), end.seconds - start.seconds))
            is_late = end.seconds - readings[0].seconds > race.patience_seconds
            if rank == 0 and (is_late or windows[-1][0] <= _SLOWDOWN_MAX):
                # The others may have begun the next step already.
                last_step.value = min(last_step.value, done + 2)
    way.model.state_dict()  # It waits for the weights that are still on their way.
    dist.barrier()
    slowdown, seconds = min(windows)
    mean = (readings[-1].seconds - readings[0].seconds) / (len(readings) - 1)
    return Turn(round(seconds * 1e3 / plan.timed, 1), round(slowdown, 2), round(mean * 1e3, 1))


def _check(race: Race, way: Way, count: int) -> None:
    """Compares a way, DDP included, with one process that trains on the mean gradient."""
    expected = _plain(race, (race.trainers - 1) / 2, 0)
    for _ in range(count):
        expected.step(_loss)
    steps.check(sleeping.build(race.layers, 0, 0), expected, [way], _TOLERANCE)
