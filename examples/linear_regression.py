"""The shortest complete training loop. Alone, it starts a server of its own."""

import asyncio

import numpy as np

import aiops


async def main() -> None:
    weights = np.zeros(3)
    async with aiops.connect() as client:
        await client.register("weights", weights, aiops.SGD(lr=0.1))
        rng = np.random.default_rng(client.rank)
        for _ in range(200):
            x = rng.normal(size=(32, 3))
            y = x @ [1.0, -2.0, 3.0]
            await client.send_grad("weights", x.T @ (x @ weights - y) / len(x))
            await client.step()  # `weights` now holds the new values
    print(weights.round(3))


asyncio.run(main())
