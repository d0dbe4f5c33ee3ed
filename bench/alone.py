"""The sections that have no peer: a slow link, scaling, costs, and a small job beside a large one.

Run as a module, inside the namespaces of `bench.isolation`, it prints one of them as JSON.
"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from aiops.spawn import ServerProcess
from bench import isolation, network, turns
from bench.load import Load
from bench.turns import Plan, Player, planned

TRANSPORTS = "tcp", "shm"
FC4096, TINY, MEDIUM = 4096 * 4096, 1024, 2048 * 2048  # Elements.
LINK_BITS_PER_SECOND = 1e9


class Rig(contextlib.ExitStack):
    """Servers and the jobs on them, which all end with it."""

    def servers(self, count: int = 1, args: Sequence[str] = ()) -> list[ServerProcess]:
        return [self.enter_context(ServerProcess(args)) for _ in range(count)]

    def job(
        self, servers: Sequence[ServerProcess], name: str, load: Load, prefix: Sequence[str] = ()
    ) -> list[Player]:
        team = load.start(",".join(server.wait_until_ready() for server in servers), name, prefix)
        for player in team:
            self.callback(player.stop)
        for player in team:
            player.wait_until_ready()
        return team


def cpu_seconds(server: ServerProcess) -> float:
    return time.clock_gettime(~server.process.pid << 3 | 2)  # Linux's clock_getcpuclockid().


def race(loads: Mapping[str, Load], shards: Mapping[str, int] | None = None) -> dict[str, Any]:
    """The jobs take turns. They share one server, except those that `shards` gives more."""
    shards = dict.fromkeys(loads, 1) | dict(shards or {})
    results: dict[str, Any] = {
        name: {"trainers": load.trainers, "tensors": load.tensors, "bytes": load.nbytes}
        | {"round_ms": [], "server_cpu_ms": []}
        for name, load in loads.items()
    }
    plans = {name: load.plan for name, load in loads.items() if load.plan}
    with Rig() as rig:
        servers = rig.servers(max(shards.values()))
        teams = {name: rig.job(servers[: shards[name]], name, loads[name]) for name in loads}
        for name in turns.order(list(loads), next(iter(plans.values())).turns):
            before = sum(map(cpu_seconds, servers))
            results[name]["round_ms"].append(round(max(turns.together(teams[name])), 4))
            millis = (sum(map(cpu_seconds, servers)) - before) * 1e3
            results[name]["server_cpu_ms"].append(round(millis / plans[name].rounds_per_turn, 4))
        turns.finish([player for team in teams.values() for player in team])
    return results


def link() -> dict[str, Any]:
    network.build([0])
    network.slow_down([0], LINK_BITS_PER_SECOND)
    load = Load(1, 1, FC4096, "tcp", plan := planned(Plan(turns=5, warm_up=1, timed=3)))
    with Rig() as rig:
        servers = rig.servers(args=["--host", network.HUB, "--insecure"])
        (millis,) = turns.play(rig.job(servers, "link", load, network.inside(0)), plan)
    return {"bits_per_second": LINK_BITS_PER_SECOND, "bytes": load.nbytes, "round_ms": millis}


def scaling() -> dict[str, Any]:
    """Both sizes of "bytes" are beyond the caches, and small tensors show what each one costs."""
    few, some, many = (planned(Plan(7, 0, rounds)) for rounds in (2, 4, 20))
    return {
        transport: race(
            {
                "bytes": Load(1, 1, FC4096, transport, some),
                "10x bytes": Load(1, 1, 10 * FC4096, transport, few),
                "tensors": Load(1, 161, TINY, transport, many),
                "10x tensors": Load(1, 1610, TINY, transport, some),
                "trainers": Load(2, 1, MEDIUM, transport, some),
                "10x trainers": Load(20, 1, MEDIUM, transport, few),
            }
        )
        for transport in TRANSPORTS
    }


def packs() -> dict[str, Any]:
    """Many small tensors against one with the same bytes."""
    plan = planned(Plan(turns=15, warm_up=3, timed=10))
    return {
        transport: race(
            {
                "one": Load(1, 1, 1610 * TINY, transport, plan),
                "many": Load(1, 1610, TINY, transport, plan),
            }
        )
        for transport in TRANSPORTS
    }


def costs() -> dict[str, Any]:
    """What `bench.projection` fits its model to."""
    return race(
        {
            f"{trainers} x {tensors} x {elements}": Load(
                trainers, tensors, elements, "tcp", planned(Plan(7, 0, rounds))
            )
            for trainers in (1, 3, 8)
            for tensors, elements, rounds in ((1, TINY, 100), (161, TINY, 10), (1, FC4096, 2))
        }
    )


def tail() -> dict[str, Any]:
    plan, results = planned(Plan(turns=2, warm_up=100, timed=2000))._replace(turns=2), {}
    with Rig() as rig:
        servers = rig.servers()
        for transport in TRANSPORTS:
            small = rig.job(servers, f"small {transport}", Load(1, 1, TINY, transport, plan, True))
            (large,) = rig.job(servers, f"large {transport}", Load(1, 1, FC4096, transport, None))
            (undisturbed,) = turns.together(small)
            large.go()
            large.hear()  # Its first round is over.
            (beside,) = turns.together(small)
            (large_rounds,) = turns.together([large])
            turns.finish([*small, large])
            results[transport] = {"alone": undisturbed, "beside": beside, "fc4096": large_rounds}
    return results


def shards() -> dict[str, Any]:
    """It needs a core for each process and I/O thread to mean anything."""
    plan = planned(Plan(turns=7, warm_up=2, timed=5))
    return {
        transport: race(
            {str(count): Load(count, 1, FC4096, transport, plan) for count in (1, 4)}, {"4": 4}
        )
        for transport in TRANSPORTS
    }


SECTIONS = {section.__name__: section for section in (link, packs, scaling, costs, tail)}

if __name__ == "__main__":
    isolation.require_inside()
    print(json.dumps(SECTIONS[sys.argv[1]]()))
