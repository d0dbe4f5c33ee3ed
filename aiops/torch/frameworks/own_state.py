"""In Geo and DiLoCo each trainer's optimizer has its own state, and a framework saves only that of
rank 0. So each of the others writes a file beside it, as Hugging Face does for random generators.
"""

from __future__ import annotations

import logging
import os
from pathlib import Path

import torch

from aiops.torch.frameworks.run import Run

log = logging.getLogger("aiops.torch")


def save(run: Run, folder: str | os.PathLike[str]) -> None:
    if run.has_own_state:
        os.makedirs(folder, exist_ok=True)
        torch.save(run.own_state(), _file(run, folder))


def load(run: Run, folder: str | os.PathLike[str]) -> None:
    if not run.has_own_state:
        return
    if (path := _file(run, folder)).is_file():
        run.load_own_state(torch.load(path, map_location="cpu", weights_only=True))
    else:
        note_absence(path)


def note_absence(path: object) -> None:
    """That is no fault in a checkpoint of another mode, or of fewer trainers."""
    log.warning("there is no %s, so this trainer takes the optimizer's state of rank 0", path)


def _file(run: Run, folder: str | os.PathLike[str]) -> Path:
    assert run.client is not None
    return Path(folder, f"local_optimizer_{run.client.rank}.pt")
