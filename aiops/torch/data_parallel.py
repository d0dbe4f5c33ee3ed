"""A module that takes the place of DistributedDataParallel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import aiops
from aiops.torch import buffers, carried, parallel_checkpoint, team
from aiops.torch.averaging import Averager
from aiops.torch.carried import Carried, Stateful
from aiops.torch.client import has_shared_client, is_local, shared_client, trainer
from aiops.torch.frameworks import plain_trainer
from aiops.torch.replicas import Replicas
from aiops.torch.state import DATA_PARALLEL
from aiops.torch.team import Joining, Player


class DataParallel(nn.Module):
    """Starts from the leader's parameters and buffers. After `backward()`, each `.grad` holds the
    mean over the trainers, and the buffers are the leader's.

    With `state`, a restarted trainer gets the model and these objects' state dicts from a live
    one, as they are when a step begins. Making the wrapper waits for that.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        client: aiops.BlockingClient | None = None,
        bucket_cap_mb: float = 1,
        broadcast_buffers: bool = True,
        state: Mapping[str, Stateful] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise aiops.InvalidType(f"module must be an nn.Module, got {type(module).__name__}")
        if not isinstance(bucket_cap_mb, int | float) or not bucket_cap_mb >= 0:
            raise aiops.InvalidArgument(f"bucket_cap_mb must be at least 0, got {bucket_cap_mb!r}")
        objects = carried.checked(state, module)
        self.module = module
        self._no_sync = False
        self._bucket_bytes, self._shares_buffers = bucket_cap_mb * 2**20, broadcast_buffers
        self._link = _Link(client := trainer(client))
        _require_plain_averaging(client)
        models, own_team = _models_of(client), team.of(client)
        self._name = name = models.name_of(module)
        key, replicas = models.series_name(name), Replicas(module, client, name)
        buffers.lay_out(replicas.structure)
        own_team.start(has_state=objects is not None)
        own = Carried(replicas, objects)
        if own_team.has_inherited:
            own_team.inherit(key, own)
            replicas.link_layers()
        else:
            parallel_checkpoint.take_loaded(client, module, name)
            replicas.agree_on_parameters()
            replicas.agree_on_buffers()
        self._mode_is_checked = not isinstance(client.mode, aiops.Async)
        self._player: Player | None = Player(self._averager(client, replicas, lambda: key), own)
        own_team.add(key, self._player)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._player is not None:
            self._player.averager.before_forward()
        if not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        if (client := self._link.find()) is None:
            return _hooked(self.module(*args, **kwargs), _refuse_backward)
        if not self._mode_is_checked:
            _require_tables(client)
            self._mode_is_checked = True
        player = self._playing(client)
        averager = player.averager
        averager.paused = self._no_sync
        averager.follow()
        team.of(client).before_forward(player, is_averaged=not self._no_sync)
        unhook = player.carried.replicas.structure.after_materializing(averager.follow)
        try:
            output = self.module(*args, **kwargs)
        finally:
            unhook()
        return _hooked(output, averager.backward_began)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """After a forward pass inside it, backward only accumulates, until one outside."""
        before, self._no_sync = self._no_sync, True
        try:
            yield
        finally:
            self._no_sync = before

    @property
    def accepts_loss_kwargs(self) -> NoReturn:
        """Hugging Face's Trainer looks for this on each model that it is given."""
        plain_trainer.refuse_data_parallel()
        raise AttributeError("accepts_loss_kwargs")

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        """Inside it, trainers may have different numbers of batches. One that runs out waits at
        its end, and all leave it with the final model and the final state dicts of `state`.

        A trainer that has run out counts in the mean as zeros, or without
        `divide_by_initial_world_size` not at all. With `throw_on_early_termination`, all raise.
        """
        joining = Joining(bool(divide_by_initial_world_size), bool(throw_on_early_termination))
        if not enable:
            return contextlib.nullcontext()
        if (client := self._link.find()) is None:
            _refuse_backward()
        self._playing(client).averager.series_name()  # A copy now takes part on all trainers.
        return team.of(client).join(joining)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no part in any collective until its own first backward pass."""
        return {**super().__getstate__(), "_player": None, "_no_sync": False}  # type: ignore[no-untyped-call]

    def _playing(self, client: aiops.BlockingClient) -> Player:
        """Makes a copy ready to train. One trainer alone may do so, and may go on changing it."""
        player, own_team = self._player, team.of(client)
        if player is not None and (not player.is_copy or player in own_team.players.values()):
            return player
        if player is None or player.carried.replicas.rescan():
            name = f"{self._name} copy"
            (replicas := Replicas(self.module, client, name)).assume()

            @functools.cache
            def enrol() -> str:
                key = _models_of(client).series_name(name)
                if (enrolled := reference()) is not None:
                    own_team.add(key, enrolled)
                return key

            player = Player(self._averager(client, replicas, enrol), Carried(replicas, None), True)
            self._player, reference = player, weakref.ref(player)
        if self.module.training:
            player.carried.replicas.link_layers()
        return player

    def _averager(
        self, client: aiops.BlockingClient, replicas: Replicas, series_name: Callable[[], str]
    ) -> Averager:
        return Averager(
            replicas,
            client,
            replicas.name,
            series_name,
            self._bucket_bytes,
            self._shares_buffers,
            _models_of(client).averagers,
            team.of(client),
        )


class _Link:
    """A wrapper's client. A copy shares it. An unpickled wrapper uses the shared client, as one of
    DDP uses the default process group."""

    def __init__(self, client: aiops.BlockingClient | None = None) -> None:
        self._client = client

    def find(self) -> aiops.BlockingClient | None:
        if self._client is None and has_shared_client():
            self._client = shared_client()
        return self._client

    def __deepcopy__(self, memo: object) -> _Link:
        return self

    def __reduce__(self) -> tuple[type[_Link], tuple[()]]:
        return _Link, ()


class _Models:
    """The models that have been wrapped on one client, which its checkpoints hold."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self._client = weakref.proxy(client)
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._count = 0
        self._wrappers: Counter[str] = Counter()
        self.averagers: dict[int, int] = {}
        client.on_save(self._values)
        client.on_load(self._loaded, functools.partial(self._values, with_parameters=False))

    def name_of(self, model: nn.Module) -> str:
        if model not in self._names:
            self._count += 1
            self._names[model] = DATA_PARALLEL + (f" {self._count}" if self._count > 1 else "")
        return self._names[model]

    def series_name(self, name: str) -> str:
        """Each wrapper of a model gets its own, as several may take part in one backward pass."""
        self._wrappers[name] += 1
        return f"{name}/gradients" + (f" {count}" if (count := self._wrappers[name]) > 1 else "")

    def _values(self, with_parameters: bool = True) -> dict[str, Tensor]:
        models = list(self._names.items())
        parts = (parallel_checkpoint.values_of(*each, with_parameters) for each in models)
        return {name: value for part in parts for name, value in part.items()}

    def _loaded(self) -> None:
        for model, name in list(self._names.items()):
            parallel_checkpoint.take_loaded(self._client, model, name)


_by_client: weakref.WeakKeyDictionary[aiops.BlockingClient, _Models] = weakref.WeakKeyDictionary()


def _models_of(client: aiops.BlockingClient) -> _Models:
    if (models := _by_client.get(client)) is None:
        models = _by_client[client] = _Models(client)
    return models


def _require_plain_averaging(client: aiops.BlockingClient) -> None:
    """These settings act on what the servers apply, and here they apply nothing."""
    way_out = "or use ServerOptimizer"
    if is_local(client):
        setting = f"mode={type(client.mode).__name__}()"
    elif client.compression is not None:
        setting = f"compression={client.compression!r}"
    elif isinstance(client.mode, aiops.Sync) and client.mode.max_grad_norm is not None:
        setting, way_out = "Sync(max_grad_norm=)", "and call torch's clip_grad_norm_"
    else:
        return
    raise aiops.InvalidArgument(
        f"the client's {setting} would do nothing to the gradients of a DataParallel, which "
        f"averages them as they are in every step; connect without it, {way_out}"
    )


def _require_tables(client: aiops.BlockingClient) -> None:
    """Beside a DataParallel, Async is for tables, which may be made after the wrapper."""
    if not client.names():
        raise aiops.InvalidArgument(
            "the client's mode=Async() would do nothing: a DataParallel waits for all trainers "
            "in every step, and the job has no tables; connect without it, or use ServerOptimizer"
        )


def _refuse_backward() -> NoReturn:
    raise aiops.InvalidArgument(
        "this DataParallel was unpickled, and the process has no shared client to average with; "
        "train its .module, or wrap that again: DataParallel(loaded.module, client=client)"
    )


def _hooked(output: Any, on_backward: Callable[[], None]) -> Any:
    for tensor in _tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda _: on_backward())
    return output


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])
