"""The Fashion-MNIST example, on made-up images in its format."""

import contextlib
import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest

from examples import fashion_mnist
from tests.support import python

SOURCE = Path(fashion_mnist.__file__).read_text()


@pytest.fixture
def folder(tmp_path):
    """The label is where a bright stripe lies."""
    rng = np.random.default_rng(0)
    for part, count in (("train", 2560), ("t10k", 200)):
        labels = rng.integers(0, 10, count, np.uint8)
        images = rng.integers(0, 128, (count, 28, 28), np.uint8)
        images[np.arange(count), 2 * labels + 4] += 100
        data = struct.pack(">4I", 0x803, count, 28, 28) + images.tobytes()
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(data, 1))
        data = struct.pack(">2I", 0x801, count) + labels.tobytes()
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(data)
    return tmp_path


def test_two_trainers_learn(folder, own_server):
    place = {"AIOPS_SERVERS": own_server.address, "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        trainers = [
            stack.enter_context(python(SOURCE, folder, env={**os.environ, **place, "RANK": rank}))
            for rank in "01"
        ]
        first, second = (trainer.stdout.read().split()[-1] for trainer in trainers)
    assert first == second
    assert float(first.rstrip("%")) > 95


@pytest.mark.parametrize(
    ("name", "words"),
    [("train-images-idx3-ubyte.gz", "cannot read"), ("train-labels-idx1-ubyte", "not a whole")],
)
def test_a_cut_or_missing_file_is_named(folder, name, words):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SystemExit, match=f"{words}.*again"):
        fashion_mnist.load(folder, "train")
    path.unlink()
    with pytest.raises(SystemExit, match="has neither"):
        fashion_mnist.load(folder, "train")
