"""aiops as a user gets it: default settings, with every check on."""

from __future__ import annotations

import asyncio

import aiops
from aiops.spawn import ServerProcess
from bench import workloads
from bench.turns import rounds
from wire import Array


async def run(client: aiops.Client | Awaitable, workload: str) -> None:
    params, grads = workloads.initial(workload), workloads.gradients(workload)
    sparse = workload == "sparse"
    optimizer = (
        aiops.Adagrad(workloads.LR, eps=workloads.EPS) if sparse else aiops.SGD(workloads.LR)
    )
    names = [f"p{index}" for index in range(len(params))]
    for name, param in zip(names, params, strict=True):
        await client.register(name, param, optimizer)
    ids = workloads.sparse_ids() if sparse else []
    for step in rounds(workloads.PLANS[workload]):
        for name, grad in zip(names, grads, strict=True):
            await client.send_grad(name, aiops.SelectedRows(ids[step], grad) if sparse else grad)
        await client.step()
    if sparse:
        workloads.check_sparse(lambda rows: params[0][rows])
    else:
        workloads.check_dense(workload, params)


async def run_on_loop(address: str, workload: str) -> None:
    async with aiops.connect(address, transport="tcp") as client:
        await run(client, workload)


class Awaitable:
    """A blocking client behind `await`, so that both clients run the same loop."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self._client = client

    async def register(self, name: str, array: Array, optimizer: aiops.Optimizer) -> None:
        self._client.register(name, array, optimizer)

    async def send_grad(self, name: str, grad: object) -> None:
        self._client.send_grad(name, grad)

    async def step(self) -> None:
        self._client.step()


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--blocking", action="store_true", help="use connect_blocking()")
    args = parser.parse_args()
    with ServerProcess() as server:
        address = server.wait_until_ready()
        if args.blocking:
            with aiops.connect_blocking(address, transport="tcp") as client:
                asyncio.run(run(Awaitable(client), args.workload))
        else:
            asyncio.run(run_on_loop(address, args.workload))


if __name__ == "__main__":
    main()
