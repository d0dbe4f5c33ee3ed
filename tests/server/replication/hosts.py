"""Real servers for a replicated job, and a trainer whose weights count its steps."""

import contextlib

import numpy as np

import aiops
from tests.support import MIB, RawClient, eventually

JOB = "replicated"
RAMP = (np.arange(3 * MIB // 4) % 7).astype("f4")  # Large enough to lie on every shard.


@contextlib.asynccontextmanager
async def trainer(servers, job=JOB, **options):
    addresses = [server.address for server in servers]
    options = {"replicas": 2, "timeout": 30, **options}
    async with aiops.connect(addresses, job=job, **options) as client:
        client.w = np.zeros_like(RAMP)
        await client.register("w", client.w, aiops.SGD(lr=1))
        yield client


async def train(client, steps):
    for _ in range(steps):
        await client.send_grad("w", RAMP)
        assert (await client.step()).applied


def has_taken(client, steps):
    return np.array_equal(client.w, -steps * RAMP)


def ask(server, op, name=JOB, **fields):
    with RawClient(server.address) as raw:
        return raw.hello(name).ask(op, **fields)


async def until_safe(servers):
    """Returns the map, once all these servers agree that the job would survive a loss."""
    await eventually(lambda: all(ask(each, "standing").get("survives") for each in servers))
    return ask(servers[0], "standing")["map"]


def found(servers):
    """Founds the job as a client does, and returns its map."""
    rows = []
    for server in servers:
        with RawClient(server.address) as raw:
            hello = raw.ask("hello", versions=[2], session="s", job=JOB, timeout=30)
        rows.append([server.address, hello["server"], hello["incarnation"], "h", server.address])
    lowest = min(zip(rows, servers, strict=True), key=lambda pair: pair[0][1])[1]
    return ask(lowest, "replicate", servers=rows)["map"]
