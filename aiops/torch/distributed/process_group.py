"""A process group whose collectives and messages go through the servers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import aiops
from aiops.torch import sync_batch_norm
from aiops.torch.distributed import errors
from aiops.torch.distributed.arguments import Options, listed, nested, options
from aiops.torch.distributed.plans import Plan, apart, op_name, sendable
from aiops.torch.distributed.work import Work

NAME = "aiops"
TORCH_MIN = "2.13"  # The oldest that is tested. On 2.6, functional collectives hang.

_OPTIONS = "servers", "token", "transport", "tls"
# Its stubs differ between versions of torch, and lack the constructor that subclasses call.
_Base: Any = dist.ProcessGroup


class ProcessGroup(_Base):  # type: ignore[misc]
    """Torch calls these methods by name, from Python and from C++. Each starts its call, and
    returns without waiting. A group of one rank needs no server."""

    supports_splitting = supports_coalescing = False

    def __init__(self, setup: Any, pg_options: Mapping[str, Any] | None) -> None:
        if torch.__version__ < TORCH_MIN:
            raise errors.InvalidArgument(
                f"the backend {NAME!r} needs torch {TORCH_MIN} or newer, and found "
                f"{torch.__version__}; upgrade torch, or use aiops.torch.DataParallel"
            )
        rank, size = setup.group_rank, setup.group_size
        super().__init__(rank, size)
        self._name, self._description, self._store = setup.group_id, "", setup.store
        self._ranks: list[int] = list(setup.global_ranks_in_group or range(size))
        self._options: Mapping[str, Any] = _checked(pg_options)
        self._unfinished: dict[Work, None] = {}  # The collectives that a barrier waits for.
        self._batch: list[Work] | None = None
        self._group: aiops.Group | None = None
        if size > 1:
            with errors.translated(self._ranks):
                seconds = setup.timeout.total_seconds()
                self._group = aiops.connect_group(
                    setup.store, rank, size, timeout=seconds, **self._options
                )
        sync_batch_norm.allow_on_cpu(NAME)

    # Torch keeps these in the backends of its own process groups, and this one has none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        if self not in dist.distributed_c10d._world.pg_map:
            return []  # While it is set up, devices would make torch attach its flight recorder.
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def set_timeout(self, timeout: timedelta) -> None:
        if self._group is not None:
            self._group.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        if self._group is None:
            return
        if sys.exception() is not None and self._group.is_busy:
            self._group.abort()  # The others may never make the calls that it waits for.
        else:
            self._group.close()

    def abort(self) -> None:
        if self._group is not None:
            self._group.abort()

    def allreduce(self, tensors: Tensor | list[Tensor], *args: Any, **kwargs: Any) -> Work:
        opts = options(*args, **kwargs)
        op, plans = opts.op, []
        for tensor in listed(tensors):
            plans.append(plan := self._plan(f"all_reduce({op_name(op)})", [tensor]))
            if tensor.is_sparse:
                self._sum_sparse(plan, tensor, op_name(op))
            else:
                plan.reduce(None, tensor, tensor, op)
        return self._start(plans, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensor | list[Tensor], *args: Any, **kwargs: Any) -> Work:
        opts = options(*args, **kwargs)
        (tensor,), root, op = listed(tensors), self._root(opts), opts.op
        plan = self._plan(f"reduce({op_name(op)}, to rank {root})", [tensor])
        plan.reduce(root, tensor, tensor, op)
        return self._start([plan], opts)

    def broadcast(self, tensors: Tensor | list[Tensor], *args: Any, **kwargs: Any) -> Work:
        opts = options(*args, **kwargs)
        root, plans = self._root(opts), []
        for tensor in listed(tensors):
            plans.append(plan := self._plan(f"broadcast(from rank {root})", [tensor]))
            plan.move(root, None, tensor, tensor)
        return self._start(plans, opts)

    def allgather(
        self, outputs: list[Any], inputs: Tensor | list[Tensor], *args: Any, **kwargs: Any
    ) -> Work:
        opts = options(*args, **kwargs)
        plans = []
        for targets, source in zip(nested(outputs), listed(inputs), strict=True):
            plans.append(plan := self._plan("all_gather()", targets))
            _gather_on_all(plan, plan.per_rank(targets), source)
        return self._start(plans, opts)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> Work:
        return self.allgather(
            [list(each) for each in zip(*outputs, strict=True)], inputs, *args, **kwargs
        )

    def all_gather_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], *args, **kwargs)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> Work:
        opts = options(*args, **kwargs)
        plans = []
        for output, source in zip(outputs, inputs, strict=True):
            plans.append(plan := self._plan("all_gather()", [output]))
            _gather_on_all(plan, plan.shares(plan.target(output), source), source)
        return self._start(plans, opts)

    def gather(
        self, outputs: list[Any], inputs: Tensor | list[Tensor], *args: Any, **kwargs: Any
    ) -> Work:
        opts = options(*args, **kwargs)
        (source,), root = listed(inputs), self._root(opts)
        targets = nested(outputs)[0] if root == self.rank() else []
        plan = self._plan(f"gather(to rank {root})", targets)
        if root == self.rank():
            for rank, target in enumerate(plan.per_rank(targets)):
                plan.move(rank, root, source, target)
        else:
            plan.move(self.rank(), root, source, None)
        return self._start([plan], opts)

    def scatter(
        self, outputs: Tensor | list[Tensor], inputs: list[Any], *args: Any, **kwargs: Any
    ) -> Work:
        opts = options(*args, **kwargs)
        (target,), root = listed(outputs), self._root(opts)
        plan = self._plan(f"scatter(from rank {root})", [target])
        if root == self.rank():
            for rank, source in enumerate(apart(plan.per_rank(nested(inputs)[0]), [target])):
                plan.move(root, rank, source, target if rank == root else None)
        else:
            plan.move(root, self.rank(), None, target)
        return self._start([plan], opts)

    def reduce_scatter(
        self, outputs: Tensor | list[Tensor], inputs: list[Any], *args: Any, **kwargs: Any
    ) -> Work:
        opts = options(*args, **kwargs)
        op, plans = opts.op, []
        for target, sources in zip(listed(outputs), nested(inputs), strict=True):
            plans.append(plan := self._plan(f"reduce_scatter({op_name(op)})", [target]))
            for rank, source in enumerate(apart(plan.per_rank(sources), [target])):
                plan.reduce(rank, source, target, op)
        return self._start(plans, opts)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], *args, **kwargs)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> Work:
        plan = self._plan("reduce_scatter()", [])
        pairs = zip(outputs, inputs, strict=True)
        shares = [plan.shares(plan.source(whole), share) for share, whole in pairs]
        return self.reduce_scatter(outputs, shares, *args, **kwargs)

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> Work:
        opts = options(*args, **kwargs)
        plan = self._plan("all_to_all()", outputs)
        _exchange(plan, plan.per_rank(outputs), plan.per_rank(inputs))
        return self._start([plan], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        *args: Any,
        **kwargs: Any,
    ) -> Work:
        opts = options(*args, **kwargs)
        plan = self._plan("all_to_all()", [output])
        targets = plan.rows(plan.target(output), output.shape, output_splits)
        _exchange(plan, targets, plan.rows(plan.source(input), input.shape, input_splits))
        return self._start([plan], opts)

    # Their names in older versions of torch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, *args: Any, **kwargs: Any) -> Work:
        """As Gloo's, it ends only after the collectives that were started before it."""
        opts = options(*args, **kwargs)
        return self._start([self._plan("barrier()", [])], opts, after=[*self._unfinished])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any call that times out names all ranks that it has waited for."""
        self.barrier(timeout).wait()

    def send(self, tensors: list[Tensor], receiver: int, tag: int = 0) -> Work:
        (tensor,), plan = tensors, self._plan("send()", [])
        values = sendable(plan.source(tensor))
        return self._message(plan, lambda group: group.send(values, receiver, tag))

    def recv(self, tensors: list[Tensor], sender: int | None, tag: int = 0) -> Work:
        (tensor,), plan = tensors, self._plan("recv()", tensors)
        values = sendable(plan.target(tensor))
        return self._message(plan, lambda group: group.receive(values, sender, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._batch = self._batch or [], None
        outputs = [tensor for work in works for tensor in work.outputs]
        return Work(works, outputs, lambda: None, self._ranks)

    def _sum_sparse(self, plan: Plan, tensor: Tensor, op: str) -> None:
        """Gathers all ranks' entries. It first waits to hear how many each has."""
        if op != "SUM":
            raise errors.InvalidArgument(
                f"sparse tensors take SUM, got {op}; call to_dense() first"
            )
        own = tensor.detach().coalesce()
        form = f"{own.sparse_dim()} sparse dimensions in {tuple(own.shape)}, {own.dtype}"
        counts = torch.empty(self.size(), dtype=torch.int64)
        first = self._plan(f"all_reduce(SUM) with {form}", [counts])
        _gather_on_all(first, counts.split(1), torch.tensor([len(own.values())]))
        self._start([first], Options(is_async=False)).wait()
        indices = own.indices().new_empty(int(counts.sum()), own.sparse_dim())
        values = own.values().new_empty(len(indices), *own.values().shape[1:])
        second = self._plan("all_reduce(SUM) of sparse indices", [indices])
        _gather_on_all(second, indices.split_with_sizes(counts.tolist()), own.indices().T)
        _gather_on_all(plan, values.split_with_sizes(counts.tolist()), own.values())
        plan.before.append(second)

        def add_up() -> None:
            entries = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=False)
            tensor.copy_(entries.coalesce())

        plan.afterwards.append(add_up)

    def _plan(self, call: str, outputs: Sequence[Tensor]) -> Plan:
        return Plan(call, self.rank(), self.size(), outputs)

    def _root(self, opts: Options) -> int:
        if not 0 <= opts.root < self.size():
            raise errors.InvalidArgument(f"the root must be below {self.size()}, got {opts.root}")
        return opts.root

    def _start(self, plans: list[Plan], opts: Options, after: Sequence[Work] = ()) -> Work:
        parts: list[aiops.Pending | Work] = []
        if self._group is not None:
            with errors.translated(self._ranks):
                for plan in [each for last in plans for each in (*last.before, last)]:
                    parts.append(self._group.start(plan.call, plan.routes, opts.seconds))
        work = self._work([*parts, *after], plans)
        if opts.is_async:
            # Barriers that held each other would take exponential time to go through.
            own = Work(parts, [], lambda: None, self._ranks) if after else work
            self._unfinished[own] = None
            own.on_end(lambda: (own.exception(), self._unfinished.pop(own)))
        return work

    def _message(self, plan: Plan, post: Callable[[aiops.Group], aiops.Pending]) -> Work:
        if self._group is None:
            raise errors.InvalidArgument(f"{plan.call} needs another rank, and this group has one")
        with errors.translated(self._ranks):
            return self._work([post(self._group)], [plan])

    def _work(self, parts: list[aiops.Pending | Work], plans: list[Plan]) -> Work:
        def finish() -> None:
            for plan in plans:
                plan.finish()

        work = Work(parts, [each for plan in plans for each in plan.outputs], finish, self._ranks)
        if self._batch is not None:
            self._batch.append(work)
        return work


def _gather_on_all(plan: Plan, targets: Sequence[Tensor], source: Tensor) -> None:
    # The own copy is the one that is sent, as `source` may be the place of another rank.
    plan.move(plan.rank, plan.rank, source, targets[plan.rank])
    for rank, target in enumerate(targets):
        plan.move(rank, None, target, target)


def _exchange(plan: Plan, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for rank, (source, target) in enumerate(zip(apart(sources, targets), targets, strict=True)):
        plan.move(plan.rank, rank, source, target if rank == plan.rank else None)
        if rank != plan.rank:
            plan.move(rank, plan.rank, None, target)


def _checked(given: object) -> Mapping[str, Any]:
    """Returns the `pg_options`. A subgroup that is given none has those of the default group."""
    if given is None:
        world = dist.group.WORLD
        return world._options if isinstance(world, ProcessGroup) else {}
    if not isinstance(given, Mapping) or not given.keys() <= set(_OPTIONS):
        got = list(given) if isinstance(given, Mapping) else type(given).__name__
        raise errors.InvalidArgument(
            f"pg_options must be a dict with any of {', '.join(_OPTIONS)}; got {got}"
        )
    return given
