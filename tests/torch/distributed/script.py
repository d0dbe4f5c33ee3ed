"""Uses the backend beside the shared client. With "crash", rank 1 dies in its first attempt."""

import os
import signal
import sys

import torch
import torch.distributed as dist

import aiops.torch
from tests.launch.processes import report

dist.init_process_group("aiops")
rank = dist.get_rank()
if "crash" in sys.argv and rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.kill(os.getpid(), signal.SIGKILL)
total = torch.tensor([rank + 1.0])
dist.all_reduce(total, group=dist.new_group())
aiops.torch.shared_client().all_reduce("total", total, "sum")
store = dist.group.WORLD.get_group_store()  # Or rank 0 may close it as rank 1 connects again.
dist.destroy_process_group()
dist.init_process_group("aiops")
dist.all_reduce(total, async_op=True).get_future().wait()
report(rank=rank, total=total.item())
