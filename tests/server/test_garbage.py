import numpy as np
import pytest

import aiops
from tests.support import eventually, free_port, python

COUNTING_SERVER = """
    import gc, runpy, sys, threading

    def count():
        for line in sys.stdin:
            found = sum(type(each).__name__ in line.split() for each in gc.get_objects())
            print("alive", found, flush=True)

    threading.Thread(target=count, daemon=True).start()
    runpy.run_module("aiops.server", run_name="__main__")
"""


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_ended_sessions_and_deleted_jobs_are_freed_on_an_idle_server(transport):
    def alive():
        print(
            "Connection FrameDecoder ResumableLink Member Job DenseGradients",
            file=server.stdin,
            flush=True,
        )
        return next(int(line.split()[1]) for line in server.stdout if line.startswith("alive"))

    with python(COUNTING_SERVER, "--port", port := free_port()) as server:
        async with aiops.connect(f"127.0.0.1:{port}", transport=transport) as client:
            await client.register("w", w := np.zeros(1 << 18, np.float32), aiops.SGD())
            await client.send_grad("w", np.ones_like(w))
            await client.step()
            assert alive() >= 6
            await client.delete_job()
        await eventually(lambda: not alive(), seconds=15)
