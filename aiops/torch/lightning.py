"""Lightning on aiops. Importing this module imports `lightning`."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

import aiops
from aiops.protocol.modes import Mode
from aiops.torch.frameworks import launch, own_state, tables
from aiops.torch.frameworks.run import Run
from aiops.torch.optimizer import ServerOptimizer

__all__ = ["Strategy"]


class Strategy(DDPStrategy):
    """Lightning's DDP on the backend "aiops", with as many trainers as the launcher has started.

    With `mode` or `client`, or if `configure_optimizers()` returns a `ServerOptimizer`, there is no
    DDP, and each optimizer is a `ServerOptimizer`. Either way, its step trains the tables too.
    Other arguments are those of `DDPStrategy`.
    """

    model: Any
    optimizers: list[Any]

    def __init__(
        self,
        *,
        mode: Mode | None = None,
        client: aiops.BlockingClient | None = None,
        **kwargs: Any,
    ) -> None:
        self._run = Run(mode, client)
        self._loaded: tuple[Mapping[str, Any], bool] | None = None
        self._loaded_from = ""
        if launch.is_launched():
            kwargs.setdefault("cluster_environment", _Launched())
        super().__init__(**{"process_group_backend": launch.BACKEND, **kwargs})

    @property
    def root_device(self) -> torch.device:
        """A process may see one device only: a CPU, or under `aiops run` its own GPU."""
        devices: list[torch.device] = self.parallel_devices
        return devices[0 if len(devices) == 1 else self.local_rank]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def configure_ddp(self) -> None:
        if not self._run.replaces_ddp:
            super().configure_ddp()

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        run, module = self._run, self.lightning_module
        run.forget_optimizers()
        for optimizer in self.optimizers:
            run.notice(optimizer)
        scaler = getattr(self.precision_plugin, "scaler", None)
        place = self.global_rank, self.world_size
        self.optimizers = [run.adopt(module, each, scaler, place) for each in self.optimizers]
        if not any(isinstance(each, _OneModelAtTheEnd) for each in trainer.callbacks):
            trainer.callbacks.insert(0, _OneModelAtTheEnd())
        if run.replaces_ddp:
            self.model = module
            self.precision_plugin.clip_gradients = self._clip_gradients
            if self._loaded is not None:  # Wrapping has replaced it, if the servers had the job.
                super().load_model_state_dict(*self._loaded)
        self._loaded = None

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with super().block_backward_sync(), self._run.no_sync():
            yield

    def on_validation_start(self) -> None:
        self._run.settle()

    def lightning_module_state_dict(self) -> Any:
        """A checkpoint begins with it. `Trainer.save_checkpoint()` ends in a barrier."""
        self._run.settle()
        return super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(checkpoint, filepath, storage_options)
        tables.save_if_large(self.lightning_module, _beside(filepath, "tables"))
        if self._run.has_own_state and "optimizer_states" in checkpoint:
            path = self._own_file(filepath)
            self.checkpoint_io.save_checkpoint(self._run.own_state(), path, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        if self.is_global_zero and os.path.isdir(folder := _beside(filepath, "tables")):
            shutil.rmtree(folder)
        if self._run.has_own_state:
            self.checkpoint_io.remove_checkpoint(self._own_file(filepath))

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        is_link = os.path.islink(checkpoint_path)  # As with `save_last="link"`.
        self._loaded_from = os.path.realpath(checkpoint_path) if is_link else checkpoint_path
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        tables.load_if_saved(self.lightning_module, _beside(self._loaded_from, "tables"))
        super().load_model_state_dict(checkpoint, strict)
        self._loaded = checkpoint, strict

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if self._run.has_own_state:
            if get_filesystem(path := self._own_file(self._loaded_from)).exists(path):
                self._run.load_own_state(self.checkpoint_io.load_checkpoint(path))
            else:
                own_state.note_absence(path)
        self._run.settle(in_any_case=True)

    def teardown(self) -> None:
        """Lightning moves the optimizers' state to the CPU, which would fetch all of it."""
        optimizers, self._loaded = self.optimizers, None
        if self._run.has_state_on_servers:
            self.optimizers = []
        try:
            super().teardown()
        finally:
            self.optimizers = optimizers

    def _own_file(self, checkpoint: Any) -> str:
        return _beside(checkpoint, f"local_optimizer_{self.global_rank}")

    def _clip_gradients(
        self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        """Lightning's mixed precision refuses to clip for an optimizer that unscales by itself."""
        plugin = self.precision_plugin
        if isinstance(optimizer, ServerOptimizer) and gradient_clip_algorithm == "norm":
            if clip_val > 0:
                optimizer.clip_grad_norm_(clip_val)
        else:
            type(plugin).clip_gradients(plugin, optimizer, clip_val, gradient_clip_algorithm)


class _Launched(TorchElasticEnvironment):
    """The launcher says how many trainers there are, whatever `devices` and `num_nodes` are."""

    def local_rank(self) -> int:
        """`aiops run` gives every trainer with a GPU the LOCAL_RANK 0."""
        is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
        return int(os.environ["RANK" if is_one_node else "LOCAL_RANK"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if 1 < num_devices < (here := int(os.environ.get("LOCAL_WORLD_SIZE", 0))):
            raise aiops.Mismatch(
                f"the launcher has started {here} trainers on this node, and Lightning has "
                f"devices={num_devices}; leave out devices, or make the two equal"
            )


class _OneModelAtTheEnd(pl.Callback):
    """It is the first callback, since the others and the module may save the model."""

    def on_train_end(self, trainer: Any, _: Any) -> None:
        trainer.strategy._run.settle()


def _beside(checkpoint: Any, suffix: str) -> str:
    """In a folder of its own, since Lightning reads the digits in its checkpoints' neighbours."""
    folder, name = os.path.split(os.fspath(checkpoint))
    return os.path.join(folder, "aiops_state", f"{name}.{suffix}")
