"""Functions for trainers to import."""

import os
import signal

import numpy as np

import aiops
from aiops.protocol import READY_LINE

# For trainers that never connect: it starts a hundred times faster than a real one.
FAKE_SERVER = ("-uc", f"print({READY_LINE + '127.0.0.1:1'!r})")


async def train(size):
    async with aiops.connect() as client:
        await client.register("w", weights := np.full(size, 10.0 + client.rank), aiops.SGD(lr=1))
        await client.send_grad("w", np.full(size, float(client.rank)))
        await client.step()
    return weights


def fail(error):
    if os.environ["RANK"] == "1":
        raise error
    signal.pause()


class OddError(Exception):
    """Pickle cannot rebuild it."""

    def __init__(self, one, other):
        super().__init__(f"{one} and {other}")


def fail_oddly():
    raise OddError(1, 2)
