"""A process group whose collectives go through the servers."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

import aiops

NAME = "aiops"


def create(options: Any, _: object) -> ProcessGroup:
    return ProcessGroup(options)


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._name, self._store = options.group_id, options.store
        job = options.store.compare_set("job", "", f"group {secrets.token_hex(8)}").decode()
        self._client = aiops.connect_blocking(
            job=job, rank=rank, world_size=size, timeout=options.timeout.total_seconds()
        )
        self._client.barrier()
        options.store.delete_key("job")
        self._worker = ThreadPoolExecutor(1)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return str(self._name)

    def shutdown(self) -> None:
        self._worker.shutdown()
        self._client.close()

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        ops = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max"}
        op = ops[opts.reduceOp.op.name] if opts else "sum"
        return self._later(tensors, lambda: [self._client.all_reduce("x", t, op) for t in tensors])

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        root = opts.rootRank
        return self._later(tensors, lambda: [self._client.broadcast("x", t, root) for t in tensors])

    def barrier(self, opts: Any = None) -> Any:
        return self._later([], self._client.barrier)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        parts = outputs[0]
        parts[self.rank()].data.copy_(inputs[0].detach().reshape(parts[self.rank()].shape))
        return self._later(
            parts, lambda: [self._client.broadcast("x", t, r) for r, t in enumerate(parts)]
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.allgather([list(output.data.view(self.size(), -1))], [input])

    _allgather_base = all_gather_single

    def _later(self, result: list[Tensor], call: Callable[[], object]) -> Any:
        source: Any = torch.futures.Future()
        future = source.then(lambda done: (done.value().result(), result)[1])
        self._worker.submit(call).add_done_callback(source.set_result)
        return _create_work_from_future(future)
