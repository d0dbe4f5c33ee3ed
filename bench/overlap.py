"""Step time of two CPU trainers, on links where communication takes as long as backward.

Each trainer has its own network namespace, joined to the servers' by a veth link. Needs iproute2.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
import os
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aiops.spawn import ServerProcess
from bench import isolation, machine, models, network, steps
from bench.turns import Plan

PLAN = Plan(turns=11, warm_up=1, timed=2)
BATCH = 1024
RANKS = 0, 1
SECONDS_MAX = 900


def on_both_trainers(*args: str) -> str:
    """Rank 0's output."""
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.2", "MASTER_PORT": "29500"}
    place |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    trainers = [
        subprocess.Popen(
            [*network.inside(rank), sys.executable, "-m", "bench.overlap", *args],
            env={**os.environ, **place, "RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in RANKS
    ]
    outputs = [trainer.communicate(timeout=SECONDS_MAX)[0] for trainer in trainers]
    if any(trainer.returncode for trainer in trainers):
        raise SystemExit("a trainer failed")
    return outputs[0]


def train(servers: str | None) -> object:
    """Without servers, it only measures backward."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = models.mlp()
    torch.manual_seed(dist.get_rank())
    x, y = torch.randn(BATCH, 512), torch.randint(10, (BATCH,))

    def loss(model: nn.Module) -> Tensor:
        return nn.functional.cross_entropy(model(x), y)

    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        if servers is None:
            seconds = []
            for _ in range(15):
                value, start = loss(model), time.perf_counter()
                value.backward()
                seconds.append(time.perf_counter() - start)
            return statistics.median(seconds)
        field = steps.ways(model, servers, stack)
        for mib in (1, 25):  # 25 is its default.
            field[f"DDP, buckets of {mib} MiB"] = ddp = steps.local(
                nn.parallel.DistributedDataParallel(
                    copy.deepcopy(model), bucket_cap_mb=mib, gradient_as_bucket_view=True
                )
            )
        times = steps.race(field, loss, PLAN, dist.barrier)
        steps.check(model, ddp, [field[name] for name in field if name != steps.ALONE], 1e-3)
        return times


def drive(half_duplex: bool) -> None:
    network.build(RANKS)
    backward_seconds = json.loads(on_both_trainers("--role", "trainer"))
    rate = 8 * sum(param.nbytes for param in models.mlp().parameters()) / backward_seconds
    rate *= 1 + half_duplex  # Up and down then take turns.
    network.slow_down(RANKS, rate, half_duplex)
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(ServerProcess(["--host", network.HUB, "--insecure"])) for _ in RANKS
        ]
        addresses = ",".join(server.wait_until_ready() for server in servers)
        times = json.loads(on_both_trainers("--role", "trainer", "--servers", addresses))
    medians = {name: statistics.median(turns) for name, turns in times.items()}
    ddp = min((name for name in times if name.startswith("DDP")), key=medians.__getitem__)
    result = {
        "machine": machine.describe(),
        "backward_ms": round(backward_seconds * 1e3),
        "link_mbit_per_s": round(rate / 1e6),
        "median_ms": medians,
        "times_faster": {
            name: {base: steps.ratio(times, base, name) for base in (steps.AFTER, ddp)}
            for name in (steps.EARLY, steps.EAGER, steps.AVERAGED)
        },
    }
    print(json.dumps(result, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overlap", description=__doc__)
    parser.add_argument("--half-duplex", action="store_true", help="both directions share the rate")
    parser.add_argument("--role", choices=["hub", "trainer"], help=argparse.SUPPRESS)
    parser.add_argument("--servers", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role == "trainer":
        print(json.dumps(train(args.servers)))
    elif args.role == "hub":
        isolation.require_inside()
        drive(args.half_duplex)
    else:
        command = isolation.command("bench.overlap", "--role", "hub", *sys.argv[1:])
        sys.exit(subprocess.run(command).returncode)


if __name__ == "__main__":
    main()
