"""A trainer for torchrun. With `crash`, the last rank dies at step 2 of the first attempt. With
`linger`, it goes on alone once all the others have exited."""

import os
import sys
import time

import numpy as np

import aiops
from tests.launch.processes import alive, descendants, report

with aiops.connect_blocking(timeout=60) as client:
    last, first_step = client.rank == client.world_size - 1, client.step_count
    client.register("w", w := np.zeros(40_000), aiops.SGD(lr=1))
    pids = np.zeros(client.world_size, np.int64)
    pids[client.rank] = os.getpid()
    client.all_reduce("pids", pids, "sum")
    restarts = np.array([int(os.environ["TORCHELASTIC_RESTART_COUNT"])])
    client.all_reduce("restarts", restarts, "max")
    while client.step_count < 4:
        if "crash" in sys.argv and client.step_count == 2 and not restarts[0]:
            os._exit(1) if last else time.sleep(60)
        client.send_grad("w", np.full(w.size, 2.0 * client.rank))
        client.step()
helpers = descendants(os.getpid())
if last and "linger" in sys.argv:
    assert not alive(pids[:-1], after_seconds=60)
with aiops.connect_blocking(readonly=True, timeout=10) as reader:
    values = np.unique([w, reader.pull("w")]).tolist()
    servers = sorted(reader.stats()["servers"])
report(rank=client.rank, first_step=first_step, values=values, servers=servers, helpers=helpers)
