"""One trainer of `bench.race`: it takes its turns at each way, and checks the weights."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import aiops
import aiops.torch
from bench import machine, network, sleeping, steps, turns
from bench.steps import Way

ALONE, DDP, DDP_RENO, AVERAGED = "compute", "ddp", "ddp-reno", "data-parallel"
# Whether each way of using `ServerOptimizer` is eager, and whether it overlaps the forward pass.
ON_SERVER = {
    "server-optimizer": (False, False),
    "eager": (True, False),
    "overlap": (False, True),
    "eager-overlap": (True, True),
}
WAYS = ALONE, DDP, DDP_RENO, AVERAGED, *ON_SERVER
_TOLERANCE = 2e-5
_STOLEN_SHARE_MAX = 0.04  # Of the cores' time, in a turn that counts as undisturbed.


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
    retakes: int  # Of each turn, while the machine's host disturbs it.
    servers: str


class Turn(NamedTuple):
    millis: float  # The slowest trainer's mean for a step.
    stolen_share: float


def train(race: Race, rank: int) -> dict[str, list[list[Turn]]]:
    """Returns each way's turns, each with all its takes."""
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(1)
    with network.entered(rank), contextlib.ExitStack() as stack:
        meeting = "file:///run/meeting"  # The network has mounted a /run of its own.
        dist.init_process_group("gloo", meeting, world_size=race.trainers, rank=rank)
        stack.callback(dist.destroy_process_group)
        field: dict[str, Way] = {}
        for name in race.ways:
            if name in (DDP, DDP_RENO):
                field |= _ddp_ways(race, rank, name)
            else:
                field[name] = _way(race, rank, name, stack)
        taken: dict[str, list[list[Turn]]] = {name: [] for name in field}
        for name in turns.order(list(field), race.plan.turns):
            taken[name].append(takes := [_take_turn(field[name], race.plan)])
            while takes[-1].stolen_share > _STOLEN_SHARE_MAX and len(takes) <= race.retakes:
                takes.append(_take_turn(field[name], race.plan))
        dist.barrier()
        _check(race, [(field[name], sum(map(len, taken[name]))) for name in field if name != ALONE])
    return taken


def _plain(race: Race, offset: float, seconds: float) -> Way:
    model = sleeping.build(race.layers, seconds, offset)
    return Way(model, torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.5))


def _way(race: Race, rank: int, name: str, stack: contextlib.ExitStack) -> Way:
    way = _plain(race, rank, race.compute_seconds)
    if name == ALONE:
        return way
    eager, overlap = ON_SERVER.get(name, (False, False))
    client = stack.enter_context(
        aiops.connect_blocking(
            race.servers,
            job=name,
            rank=rank,
            world_size=race.trainers,
            mode=aiops.Sync(eager=eager),
            transport="tcp",
        )
    )
    if name == AVERAGED:
        way.model = aiops.torch.DataParallel(way.model, client=client)
    else:
        way.optimizer = aiops.torch.ServerOptimizer(
            way.model, way.optimizer, client=client, overlap_forward=overlap
        )
    return way


def _ddp_ways(race: Race, rank: int, name: str) -> dict[str, Way]:
    """Returns DDP in each bucket size, on connections of its own."""
    network.set_congestion_control(rank, "reno" if name == DDP_RENO else race.congestion_control)
    dist.barrier()
    group = dist.new_group()
    dist.barrier(group)
    network.set_congestion_control(rank, race.congestion_control)
    dist.barrier()
    ways = {}
    for mib in race.ddp_buckets_mib:
        ways[f"{name}, {mib:g} MiB"] = way = _plain(race, rank, race.compute_seconds)
        way.model = nn.parallel.DistributedDataParallel(
            way.model,
            process_group=group,
            bucket_cap_mb=mib,
            gradient_as_bucket_view=True,
            init_sync=False,
        )
    return ways


def _loss(model: nn.Module) -> Tensor:
    return torch.sum(model(torch.zeros(1)))


def _take_turn(way: Way, plan: turns.Plan) -> Turn:
    """Times steps that follow the warm-up without a pause, so that what one step leaves unfinished
    counts in the next."""
    dist.barrier()
    for count in (plan.warm_up, plan.timed):
        start, stolen = time.perf_counter(), machine.stolen_seconds()
        for _ in range(count):
            way.step(_loss)
    seconds, stolen = time.perf_counter() - start, machine.stolen_seconds() - stolen
    way.model.state_dict()  # It waits for the weights that are still on their way.
    worst = torch.tensor([seconds * 1e3 / plan.timed, stolen / seconds], dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return Turn(round(worst[0].item(), 1), round(worst[1].item(), 3))


def _check(race: Race, ways: list[tuple[Way, int]]) -> None:
    """Compares each way, DDP included, with one process that has taken as many turns on the mean
    gradient."""
    expected, done = _plain(race, (race.trainers - 1) / 2, 0), 0
    for way, takes in sorted(ways, key=lambda each: each[1]):
        for _ in range((takes - done) * race.plan.rounds_per_turn):
            expected.step(_loss)
        done = takes
        steps.check(sleeping.build(race.layers, 0, 0), expected, [way], _TOLERANCE)
