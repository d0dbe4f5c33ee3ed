import numpy as np

import aiops


async def counting(client, size=200_000):
    """Gives a trainer `count()`, a step that lowers `w` and 40 rows of a table by one."""
    client.w = np.zeros(size, np.float32)
    await client.register("w", client.w, aiops.SGD(lr=1))
    await client.create_table("t", 2, aiops.SGD(lr=1), init=aiops.Zeros())

    async def count():
        await client.send_grad("w", np.ones_like(client.w))
        await client.send_grad("t", aiops.SelectedRows(range(40), np.ones((40, 2), np.float32)))
        return await client.step()

    client.count = count
    return client


async def assert_counted(client, steps):
    assert (await client.pull("w") == -steps).all()
    assert (await client.pull_rows("t", range(40)) == -steps).all()
