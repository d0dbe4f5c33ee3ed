"""Ray workers fit a line through aiops servers that are Ray actors, one on each node."""

from typing import Any

import numpy as np
import ray

import aiops
from aiops.launch.ray import Servers

WORKERS = 2


def train(servers: list[str], token: str, rank: int) -> list[float]:
    weights = np.zeros(3)
    with aiops.connect_blocking(servers, token=token, rank=rank, world_size=WORKERS) as client:
        client.register("weights", weights, aiops.SGD(lr=0.1))
        rng = np.random.default_rng(rank)
        for _ in range(200):
            x = rng.normal(size=(32, 3))
            y = x @ [1.0, -2.0, 3.0]
            client.send_grad("weights", x.T @ (x @ weights - y) / len(x))
            client.step()
    return [round(float(weight), 3) for weight in weights]


def main() -> Any:
    ray.init("auto")  # The cluster that `ray start` has made.
    with Servers() as servers:
        task = ray.remote(train)
        return ray.get([task.remote(servers.addresses, servers.token, r) for r in range(WORKERS)])


if __name__ == "__main__":
    print(main())
