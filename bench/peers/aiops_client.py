"""aiops as a user gets it: default settings, with every check on."""

from __future__ import annotations

import argparse
import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, cast

import numpy as np

import aiops
from aiops.spawn import ServerProcess
from bench import workloads
from bench.turns import rounds
from wire import Array


async def run_table(client: aiops.Client, workload: str, prefetch: bool) -> None:
    (first,), (grad,) = workloads.initial(workload), workloads.gradients(workload)
    every_id, rows = workloads.wide_ids(np.arange(workloads.ROWS)), np.empty_like(grad)
    optimizer = aiops.Adagrad(workloads.LR, eps=workloads.EPS)
    await client.create_table("t", workloads.DIM, optimizer=optimizer)
    await client.assign_rows("t", every_id, first)
    batches = [every_id[numbers] for numbers in workloads.sparse_ids(workload)]
    for step in rounds(workloads.PLANS[workload]):
        await client.pull_rows("t", batches[step], rows)
        await client.send_grad("t", aiops.SelectedRows(batches[step], grad))
        if prefetch:
            await client.prefetch_rows("t", batches[(step + 1) % len(batches)])
        await client.step()
    last = await client.pull_rows("t", every_id, first)
    workloads.check_sparse(workload, lambda numbers: last[numbers])


def shared(client: aiops.Client, array: Array) -> Array:
    result = client.empty(array.shape, array.dtype)
    result[...] = array
    return result


async def run(client: aiops.Client, args: argparse.Namespace) -> None:
    workload = args.workload
    if workload in workloads.TABLES:
        await run_table(client, workload, args.prefetch)
        return
    params, grads = workloads.initial(workload), workloads.gradients(workload)
    if args.empty:
        params, grads = ([shared(client, array) for array in each] for each in (params, grads))
    sparse = workload == "sparse"
    optimizer = (
        aiops.Adagrad(workloads.LR, eps=workloads.EPS) if sparse else aiops.SGD(workloads.LR)
    )
    names = [f"p{index}" for index in range(len(params))]
    for name, param in zip(names, params, strict=True):
        await client.register(name, param, optimizer)
    ids = workloads.sparse_ids(workload) if sparse else []
    named = dict(zip(names, grads, strict=True))
    for step in rounds(workloads.PLANS[workload]):
        if sparse:
            await client.send_grad(names[0], aiops.SelectedRows(ids[step], grads[0]))
        else:
            await client.send_grads(named)
        await client.step()
    if sparse:
        workloads.check_sparse(workload, lambda rows: params[0][rows])
    else:
        workloads.check_dense(workload, params)


async def run_on_loop(address: str, args: argparse.Namespace) -> None:
    async with aiops.connect(address, transport=args.transport) as client:
        await run(client, args)


class Awaitable:
    """A blocking client behind `await`, so that both clients run the same loop."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        method = getattr(self._client, name)

        async def call(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        setattr(self, name, call)
        return call


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--transport", choices=["tcp", "shm"], default="tcp")
    calls = parser.add_mutually_exclusive_group()
    calls.add_argument("--blocking", action="store_true", help="use connect_blocking()")
    calls.add_argument("--empty", action="store_true", help="use arrays from client.empty()")
    parser.add_argument("--prefetch", action="store_true", help="announce a table's next ids")
    args = parser.parse_args()
    with ServerProcess() as server:
        address = server.wait_until_ready()
        if args.blocking:
            with aiops.connect_blocking(address, transport=args.transport) as client:
                asyncio.run(run(cast(aiops.Client, Awaitable(client)), args))
        else:
            asyncio.run(run_on_loop(address, args))


if __name__ == "__main__":
    main()
