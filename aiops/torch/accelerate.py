"""Hugging Face's Accelerate on aiops. Importing this module imports `accelerate`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import aiops
from aiops.protocol.modes import Mode
from aiops.torch.frameworks import launch, own_state, tables
from aiops.torch.frameworks.run import Run

__all__ = ["Accelerator"]

_SHARDING = {"DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA"}


class Accelerator(accelerate.Accelerator):
    """Takes the place of `accelerate.Accelerator`, whose DDP then runs on the backend "aiops".

    With `mode` or `client`, `prepare()` adds no DDP, and makes each optimizer a `ServerOptimizer`.
    Either way, the optimizer's step trains the model's tables too.
    """

    def __init__(
        self,
        *args: Any,
        mode: Mode | None = None,
        client: aiops.BlockingClient | None = None,
        **kwargs: Any,
    ) -> None:
        run, options = Run(mode, client), {}
        for handler in kwargs.get("kwargs_handlers") or ():
            if isinstance(handler, accelerate.InitProcessGroupKwargs):
                options = handler.to_kwargs()
        if "backend" not in options:
            launch.start_process_group(options.get("timeout"))
        if launch.needs_cpu_flag():
            kwargs.setdefault("cpu", True)
        super().__init__(*args, **kwargs)
        self._begin(run)

    def _begin(self, run: Run) -> None:
        self._run = run
        self._trained: list[nn.Module] = []
        self._has_ddp = self._is_checked = False

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        """Models go first, since a `ServerOptimizer` needs its model, on its device."""
        for each in args:
            self._run.notice(each)
        order = sorted(range(len(args)), key=lambda at: not isinstance(args[at], nn.Module))
        if device_placement is not None and len(device_placement) == len(args):
            device_placement = [device_placement[at] for at in order]
        done = super().prepare(*(args[at] for at in order), device_placement=device_placement)
        return done if len(args) == 1 else tuple(done[order.index(at)] for at in range(len(args)))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if not evaluation_mode and model not in self._trained:
            self._trained.append(model)
            self._is_checked = False
        without_ddp = evaluation_mode or self._run.replaces_ddp
        prepared = super().prepare_model(model, device_placement, without_ddp)
        self._has_ddp |= isinstance(
            getattr(prepared, "_orig_mod", prepared), DistributedDataParallel
        )
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
            self._adopt(optimizer.optimizer)
        else:
            optimizer = self._adopt(optimizer)
        return super().prepare_optimizer(optimizer, device_placement)

    def backward(self, loss: Any, **kwargs: Any) -> None:
        if self._run.replaces_ddp and not self._is_checked:
            self._require_all_exchanged()
            self._is_checked = True
        super().backward(loss, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with super().no_sync(model), self._run.no_sync():
            yield

    def wait_for_everyone(self) -> None:
        """Afterwards all trainers have one model, in every mode."""
        self._run.settle()
        super().wait_for_everyone()

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        with self._run.saving():
            super().save_model(model, save_directory, *args, **kwargs)
            tables.save_if_large(model, Path(save_directory, tables.FOLDER))

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._run.saving():
            folder = super().save_state(*args, **kwargs)
            own_state.save(self._run, folder)
            tables.save_if_large(nn.ModuleList(self._trained), Path(folder, tables.FOLDER))
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        self._run.settle()  # Or steps that are on their way would land on what is loaded.
        folders = []

        def before(_: object, folder: str) -> None:
            folders.append(folder)
            tables.load_if_saved(nn.ModuleList(self._trained), Path(folder, tables.FOLDER))

        with self.register_load_state_pre_hook(before):
            super().load_state(*args, **kwargs)
        own_state.load(self._run, folders[0])
        self._run.settle(in_any_case=True)

    def end_training(self) -> None:
        self._run.settle()
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        self._run.forget_optimizers()
        self._begin(self._run)
        return super().free_memory(*objects)

    def _adopt(self, optimizer: Optimizer) -> Optimizer:
        run = self._run
        run.notice(optimizer)
        params = {param for group in optimizer.param_groups for param in group["params"]}
        models = [each for each in self._trained if not params.isdisjoint(each.parameters())]
        if run.replaces_ddp:
            self._require_replaceable(bool(models))
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        return run.adopt(model, optimizer, self.scaler, (self.process_index, self.num_processes))

    def _require_replaceable(self, has_model: bool) -> None:
        if (kind := self.distributed_type.value) in _SHARDING:
            raise aiops.InvalidArgument(
                f"a ServerOptimizer needs the whole model on each trainer, and {kind} is in use; "
                "leave out one of the two"
            )
        if self._has_ddp or not has_model:
            fault = "has DDP already" if self._has_ddp else "has not been prepared"
            raise aiops.InvalidArgument(
                f"the model of this optimizer {fault}, and a ServerOptimizer needs it prepared "
                "without DDP; pass both to one call, as in accelerator.prepare(model, optimizer)"
            )

    def _require_all_exchanged(self) -> None:
        """Without DDP, a model that some other optimizer trains would drift apart unnoticed."""
        groups = [group for each in self._run.optimizers for group in each.param_groups]
        known = {param for group in groups for param in group["params"]}
        for model in self._trained:
            trainable = {param for param in model.parameters() if param.requires_grad}
            if trainable and known.isdisjoint(trainable):
                raise aiops.InvalidArgument(
                    f"no prepared optimizer has the parameters of {type(model).__name__}, so "
                    "their gradients would stay on this trainer; pass its optimizer to "
                    "accelerator.prepare(), or freeze it with requires_grad_(False)"
                )


def extend(accelerator: Any, run: Run) -> None:
    """Turns an accelerator that a framework has made itself into one of these."""
    accelerator.__class__ = Accelerator
    accelerator._begin(run)
