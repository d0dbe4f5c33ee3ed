"""A Gloo group of two trainers, for DDP as a reference."""

import torch.distributed as dist

# torch 2.6 can deadlock when DDP is a group's last owner: it holds the GIL while it waits for
# Gloo's thread to end.
_kept = []


def init_gloo(store, rank):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    _kept.append(dist.group.WORLD)
