"""A trainer that takes a step for each kind of signal, and saves once it has had them all."""

import queue
import signal
import sys

import numpy as np

import aiops
from aiops.spawn import NOTICE_SIGNALS, STOP_SIGNALS


def train(folder):
    received, numbers = queue.SimpleQueue(), STOP_SIGNALS + NOTICE_SIGNALS
    with aiops.connect_blocking(timeout=10) as client:
        client.register("w", np.zeros(2), aiops.SGD(lr=1))
        for number in numbers:
            signal.signal(number, lambda number, _: received.put(number))
        print("ready", flush=True)
        for _ in numbers:
            while received.empty():
                client.stats()
            client.send_grad("w", np.ones(2))
            client.step()
            print("got", received.get(), flush=True)
        if folder:
            client.save(folder)


if __name__ == "__main__":
    if "executor" in sys.argv:
        aiops.ParallelExecutor(["cpu"]).run(train, None, save=sys.argv[1])
    else:
        train(sys.argv[1])
