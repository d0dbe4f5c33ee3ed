"""What aiops does within a framework's run: around its optimizers, and its checkpoints."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import aiops
from aiops.protocol.modes import Mode
from aiops.torch import bindings
from aiops.torch.client import is_local, shared_client_in, trainer
from aiops.torch.frameworks import launch, tables
from aiops.torch.hooks import weakly
from aiops.torch.optimizer import ServerOptimizer


class Run:
    """With a mode, a client or a `ServerOptimizer`, the optimizers exchange the gradients, and the
    framework must leave out its DDP. Otherwise only tables need help."""

    def __init__(self, mode: Mode | None, client: aiops.BlockingClient | None) -> None:
        if mode is not None and not isinstance(mode, Mode):
            raise aiops.InvalidType(f"mode must be an instance such as aiops.Sync(), got {mode!r}")
        self.replaces_ddp = mode is not None or client is not None
        self.client = None if client is None else trainer(client)
        self.optimizers: list[ServerOptimizer] = []
        self._mode = mode
        self._settled_at: int | None = None

    @property
    def waits_in_every_step(self) -> bool:
        return not self.optimizers or self._is_sync

    @property
    def has_state_on_servers(self) -> bool:
        return bool(self.optimizers and self.client and not is_local(self.client))

    @property
    def has_own_state(self) -> bool:
        """Whether this trainer has optimizer state that is not in the checkpoint of rank 0."""
        return bool(self.optimizers and self.client and self.client.rank and is_local(self.client))

    def notice(self, optimizer: object) -> None:
        """Goes by the script's own `ServerOptimizer`, if this is one."""
        if isinstance(optimizer, ServerOptimizer):
            self.replaces_ddp = True
            self._use(optimizer._training.client, "the ServerOptimizer")

    def forget_optimizers(self) -> None:
        self.optimizers = []

    def adopt(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: GradScaler | None,
        place: tuple[int, int],
    ) -> Optimizer:
        """Returns the optimizer that the framework should step. `place` is its rank and size."""
        self.notice(optimizer)
        for name, client in tables.clients_in(model).items():
            self._use(client, f"table {name!r}")
        if self.replaces_ddp and self.client is None:
            # All ranks agree on a name, since only some may have connected the shared client.
            self.client = shared_client_in(self._mode or aiops.Sync(), launch.new_job(place[1]))
        if self.client is None:
            return optimizer
        self._require_fit(self.client, place)
        if self._settled_at is None:
            self._settled_at = self.client.step_count
        if self.replaces_ddp:
            return self._wrap(model, optimizer)
        if tables.is_stepped_by(optimizer, model):
            tables.commit_with(optimizer, scaler, self.client)
        return optimizer

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.no_sync())
            yield

    def settle(self, in_any_case: bool = False) -> None:
        """Gives all trainers one model, which has all their steps. Every trainer calls it."""
        if (client := self.client) is None or self._settled_at is None or self._is_sync:
            return
        if client.step_count == self._settled_at and not in_any_case:
            return
        if isinstance(client.mode, aiops.DiLoCo):
            client.barrier()  # Called alone, the flush would meet a later exchange of the others.
        else:
            self._flush(client)
            client.barrier()
        if isinstance(client.mode, aiops.Geo):
            # The servers now have the mean. Each trainer would keep its own lead over that.
            registry = bindings.of(client).registry
            for slot in registry.slots.values():
                slot.register(client)
            registry.edits.remember()
        self._flush(client)
        client.barrier()
        self._settled_at = client.step_count

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Inside it the job has one state, and no trainer moves it on."""
        self.settle()
        yield
        if self.client is not None and isinstance(self.client.mode, aiops.Async):
            self.client.barrier()

    def own_state(self) -> dict[str, Any]:
        return {"optimizers": [each._training.optimizer.state_dict() for each in self.optimizers]}

    def load_own_state(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    @property
    def _is_sync(self) -> bool:
        return self.client is None or isinstance(self.client.mode, aiops.Sync)

    def _flush(self, client: aiops.BlockingClient) -> None:
        """Once, for all optimizers: in Geo each flush sends another share of the progress."""
        (self.optimizers[0] if self.optimizers else client).flush()

    def _use(self, client: aiops.BlockingClient, whose: str) -> None:
        if self.client not in (None, client):
            raise aiops.Mismatch(
                f"{whose} has another client than the rest of the run, so it would not be trained "
                "in the same steps; give one client= to the tables and the optimizer alike"
            )
        self.client = client

    def _require_fit(self, client: aiops.BlockingClient, place: tuple[int, int]) -> None:
        if self._mode is not None and client.mode != self._mode:
            raise aiops.Mismatch(
                f"mode={self._mode!r} was asked for, and the run's client has {client.mode!r}; "
                "call aiops.connect_blocking(mode=...) first, and give that as client= here and "
                "to the tables"
            )
        if (client.rank, client.world_size) != place:
            raise aiops.Mismatch(
                f"the framework runs as rank {place[0]} of {place[1]}, and the client as rank "
                f"{client.rank} of {client.world_size}, so the data would be split wrongly; start "
                "the script with torchrun or `aiops run`, and without a GPU give "
                "transformers.TrainingArguments use_cpu=True"
            )

    def _wrap(self, model: nn.Module, optimizer: Optimizer) -> ServerOptimizer:
        for each in self.optimizers:
            if optimizer in (each, each._training.optimizer):
                return each
        if not isinstance(optimizer, ServerOptimizer):
            optimizer = ServerOptimizer(model, optimizer, client=self.client)
            optimizer.register_step_post_hook(weakly(self._note_step))
        self.optimizers.append(optimizer)
        if not self._is_sync:  # Or a slow starter would begin from what a quick one has trained.
            optimizer._training.client.barrier()
        return optimizer

    def _note_step(self, optimizer: Any, *_: object) -> None:
        """A scheduler that the script made for the wrapped optimizer warns without this."""
        vars(optimizer._training.optimizer)["_opt_called"] = True
