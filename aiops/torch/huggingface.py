"""Hugging Face's Trainer on aiops. Importing this module imports `transformers`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import transformers

import aiops
from aiops.protocol.modes import Mode
from aiops.torch.accelerate import extend
from aiops.torch.frameworks import launch, own_state, tables
from aiops.torch.frameworks.run import Run

__all__ = ["Trainer", "TrainingArguments"]


class TrainingArguments(transformers.TrainingArguments):
    """Takes the place of `transformers.TrainingArguments`. Under a launcher it starts the backend
    "aiops", unless `ddp_backend` names another, and sets `use_cpu` where there is no GPU."""

    ddp_backend: str | None
    use_cpu: bool

    def __post_init__(self) -> None:
        if self.ddp_backend in (None, launch.BACKEND):
            self.ddp_backend = None  # On a CPU, Accelerate refuses a name that it does not know.
            launch.start_process_group(timedelta(seconds=self.ddp_timeout))
        self.use_cpu = self.use_cpu or launch.needs_cpu_flag()
        super().__post_init__()


class Trainer(transformers.Trainer):
    """Takes the place of `transformers.Trainer`, and trains the model's tables too.

    With `mode` or `client`, or with a `ServerOptimizer` in `optimizers`, it adds no DDP, and its
    optimizer becomes a `ServerOptimizer`. Give every trainer the whole dataset.
    """

    def __init__(
        self,
        *args: Any,
        mode: Mode | None = None,
        client: aiops.BlockingClient | None = None,
        **kwargs: Any,
    ) -> None:
        self._run = Run(mode, client)
        super().__init__(*args, **kwargs)
        self.callback_handler.callbacks.insert(0, _OneModelAtTheEnd(self._run))

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        extend(self.accelerator, self._run)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        with self._counting_own_labels():
            return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._counting_own_labels():
            return super().training_step(*args, **kwargs)

    @contextlib.contextmanager
    def _counting_own_labels(self) -> Iterator[None]:
        """Counting all labels would make the trainers wait. The setting is put back, since
        evaluations and other Trainers read these arguments too."""
        wanted = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = wanted and self._run.waits_in_every_step
        try:
            yield
        finally:
            self.args.average_tokens_across_devices = wanted

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._run.settle()
        return super().evaluate(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        tables.save_if_large(self.model, Path(output_dir or self.args.output_dir, tables.FOLDER))

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        tables.load_if_saved(self.model, Path(checkpoint, tables.FOLDER))
        super()._load_from_checkpoint(checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()  # Rank 0 may still be saving the last tables.
        tables.load_if_saved(self.model, Path(self.state.best_model_checkpoint, tables.FOLDER))
        super()._load_best_model()
        self._run.settle(in_any_case=True)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._run.saving():
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        own_state.save(self._run, output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and self._run.replaces_ddp:
            # Wrapping has replaced the loaded weights, if the servers had the job already.
            super()._load_from_checkpoint(checkpoint)
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            if Path(checkpoint, transformers.trainer.OPTIMIZER_NAME).is_file():
                own_state.load(self._run, checkpoint)
            self._run.settle(in_any_case=True)


class _OneModelAtTheEnd(transformers.TrainerCallback):
    """It is the first callback, since others may save the model."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._run.settle()
