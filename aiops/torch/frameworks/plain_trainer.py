"""Hugging Face's own Trainer, given a `ServerOptimizer` or a `DataParallel` it knows nothing of."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

import aiops
from aiops.torch.callers import calling_trainer

_WAY_OUT = (
    "use Trainer and TrainingArguments of aiops.torch.huggingface, and give every trainer the "
    "whole dataset"
)
_SAMPLES_COMPARED = 8


def refuse_data_parallel() -> None:
    if calling_trainer() is not None:
        raise aiops.InvalidType(
            "Hugging Face's Trainer cannot train an aiops.torch.DataParallel, since it reads the "
            f"model's own signature and adds its own DDP; pass the bare model, {_WAY_OUT}"
        )


def adapt(client: aiops.BlockingClient) -> None:
    """Called when an optimizer's state is loaded, which Trainer does before its first batch."""
    trainer = calling_trainer()
    if trainer is None or hasattr(trainer.accelerator, "_run") or client.world_size == 1:
        return
    if trainer.args.world_size > 1:
        _require_whole_dataset(trainer)
    elif isinstance(client.mode, aiops.Sync) and trainer.args.average_tokens_across_devices:
        _share_label_counts(trainer, client)


def _share_label_counts(trainer: Any, client: aiops.BlockingClient) -> None:
    """Trainer divides the loss by its own count of labels. Divided by the mean count, the mean
    over trainers weighs all labels alike."""

    def get_batch_samples(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        batches, count = type(trainer).get_batch_samples(trainer, *args, **kwargs)
        if count is None or client.joined_late:
            return batches, count
        count = torch.as_tensor(count)
        mean = count.to("cpu", torch.float64, copy=True)
        client.all_reduce("Trainer: labels in a step", mean)
        return batches, mean.float().to(count.device)

    trainer.get_batch_samples = get_batch_samples


def _require_whole_dataset(trainer: Any) -> None:
    if not getattr(trainer.accelerator, "_dataloaders", True):  # The script's loader is not split.
        return
    own = torch.tensor([_checksum(trainer.train_dataset)], device=trainer.args.device)
    found = set(trainer.accelerator.gather(own).tolist())
    if len(found) > 1 or -1 in found:
        size, differ = trainer.args.world_size, "may differ" if -1 in found else "differ"
        raise aiops.InvalidArgument(
            f"Trainer has found {size} processes and splits train_dataset among them, but their "
            f"datasets {differ}, so it would train on 1/{size} of each; {_WAY_OUT}"
        )


def _checksum(dataset: Any) -> int:
    """Of the length and a few samples, or -1 if they cannot be read without using them up."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        return -1
    places = np.linspace(0, len(dataset) - 1, _SAMPLES_COMPARED).astype(int).tolist()
    with _same_random_numbers():
        parts = [part for place in places for part in _contents(dataset[place])]
    return zlib.crc32(b"".join([b"%d" % len(dataset), *parts])) if parts else -1


def _contents(value: object) -> Iterator[bytes]:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        yield repr(value.tolist()).encode()
    elif isinstance(value, str | bytes | int | float):
        yield repr(value).encode()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(item)


@contextlib.contextmanager
def _same_random_numbers() -> Iterator[None]:
    """A dataset may augment its samples, and the run's own random numbers must stay as they are."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
