"""Who runs a workload, in which tunings, and the race between them."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

from bench import isolation, turns
from bench.workloads import LARGE, PLANS, TABLES

OURS, BLOCKING, EMPTY = "aiops", "aiops, blocking", "aiops with empty()"
PREFETCHING = "aiops, prefetching"  # The peers pull on the spot, so it is shown apart.
FLOOR = "Bare socket"
TCP, HOST = "TCP", "same host"
# Peers in this interpreter, by the module that each needs.
INSTALLED = {"Gloo": "torch", "torch RPC": "torch", "grpcio": "grpc", "Ray": "ray"}
# Peers that need a Python or a NumPy of their own, and their modules in bench.peers.
FOREIGN = {"TensorFlow": "tensorflow_ps", "MXNet": "mxnet_kvstore", "Paddle": "paddle_fleet"}
PEERS = (*INSTALLED, *FOREIGN)
# The peers keep freed memory, so that each large message does not fault its pages in again.
PEER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_ARENA_MAX": "1",
}


@dataclass(frozen=True)
class Contender:
    system: str
    module: str
    options: str = ""
    path: str = TCP
    reno: bool = False  # What aiops chooses for itself on loopback.

    def start(self, workload: str, python: str) -> turns.Player:
        args = [f"bench.peers.{self.module}", "--workload", workload, *self.options.split()]
        environment = {**os.environ, **(PEER_ENVIRONMENT if self.system in PEERS else {})}
        if self.reno:
            environment[isolation.CONGESTION_CONTROL] = "reno"
        return turns.Player(isolation.command(*args, python=python), environment)


def interpreters(foreign: Mapping[str, str]) -> dict[str, str]:
    """The Python of each peer that can run."""
    if importlib.util.find_spec("torch") is None:  # Their servers all update with torch.
        return dict(foreign)
    found = [name for name, module in INSTALLED.items() if importlib.util.find_spec(module)]
    return {**dict.fromkeys(found, sys.executable), **foreign}


def _ours(workload: str) -> list[Contender]:
    field = [Contender(OURS, "aiops_client"), Contender(FLOOR, "raw_socket")]
    if workload in TABLES:
        return [*field, Contender(PREFETCHING, "aiops_client", "--prefetch")]
    field.append(Contender(OURS, "aiops_client", "--transport shm", HOST))
    if workload in LARGE:
        field.append(Contender(EMPTY, "aiops_client", "--transport shm --empty", HOST))
    if workload == "tiny":  # Where the cost of a call shows most.
        field.append(Contender(BLOCKING, "aiops_client", "--blocking"))
    return field


def _peers(workload: str) -> list[Contender]:
    """Starting one takes seconds, so most tunings run only with Reno, which is faster."""
    bucket = " --bucket-mib 16" * (workload == "resnet50")
    stock = [
        Contender("Gloo", "torch_gloo"),
        Contender("torch RPC", "torch_rpc", f"--channels basic{bucket}"),
    ]
    if workload not in TABLES:
        stock.append(Contender("grpcio", "grpc_bytes"))
    tuned = stock.copy()
    if workload in LARGE:
        stock.append(Contender("torch RPC", "torch_rpc", f"--channels mpt_uv{bucket}"))
        tuned.append(stock[-1])
        tuned += [Contender("Gloo", "torch_gloo", f"--chunk-mib {mib}") for mib in (2, 8)]
    if workload == "resnet50":
        tuned += [
            Contender("torch RPC", "torch_rpc", f"--channels {channels} --bucket-mib 4")
            for channels in ("basic", "mpt_uv")
        ]
    if workload not in TABLES:
        tuned += [
            Contender(name, module)
            for name, module in FOREIGN.items()
            if name != "Paddle" or workload in ("fc4096", "sparse")
        ]
        stock += [
            Contender("torch RPC", "torch_rpc", f"--channels default{bucket}", HOST),
            Contender("Ray", "ray_actor", path=HOST),
        ]
    return [*stock, *(replace(peer, reno=True) for peer in tuned)]


def measure(workload: str, pythons: Mapping[str, str]) -> dict[str, Any]:
    wanted = _peers(workload)
    peers = [peer for peer in wanted if peer.system in pythons]
    middle = len(peers) // 2  # So that no peer's turn is far from ours.
    field = [*peers[:middle], *_ours(workload), *peers[middle:]]
    with contextlib.ExitStack() as stack:

        def start(contender: Contender) -> turns.Player:
            print(workload, contender.system, contender.options, file=sys.stderr)
            player = contender.start(workload, pythons.get(contender.system, sys.executable))
            stack.callback(player.stop)
            player.wait_until_ready()
            player.pause()
            return player

        with ThreadPoolExecutor(2) as starters:
            players = list(starters.map(start, field))
        times = turns.play(players, turns.planned(PLANS[workload]))
    return {
        "left_out": sorted({peer.system for peer in wanted} - set(pythons)),
        "contenders": [
            asdict(contender) | {"version": player.version, "turns_ms": millis}
            for contender, player, millis in zip(field, players, times, strict=True)
        ],
    }
