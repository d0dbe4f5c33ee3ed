"""The backend "aiops" of `torch.distributed`. Importing this package registers it."""

import torch.distributed as dist

if dist.is_available():
    from aiops.torch.distributed.process_group import NAME, ProcessGroup

    dist.Backend.register_backend(NAME, ProcessGroup, extended_api=True, devices=["cpu", "cuda"])
