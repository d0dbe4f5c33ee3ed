"""The shortest example, and what importing the package costs."""

import contextlib
import os
from pathlib import Path

from tests.support import python

ROOT = Path(__file__).parent.parent
EXAMPLE = (ROOT / "examples/linear_regression.py").read_text()


def test_the_example_alone():
    with python(EXAMPLE) as trainer:
        assert trainer.stdout.read() == "[ 1. -2.  3.]\n"


def test_the_example_as_two_trainers(own_server):
    place = {**os.environ, "AIOPS_SERVERS": own_server.address, "WORLD_SIZE": "2"}
    with contextlib.ExitStack() as stack:
        trainers = [stack.enter_context(python(EXAMPLE, env={**place, "RANK": r})) for r in "01"]
        assert [trainer.stdout.read() for trainer in trainers] == ["[ 1. -2.  3.]\n"] * 2


def test_importing_aiops_loads_nothing_heavy():
    heavy = {"torch", "cupy", "ray", "numba", "rich", "multiprocessing"}
    with python(f"import sys, aiops.launch; print(sys.modules.keys() & {heavy})") as process:
        assert process.stdout.read() == "set()\n"
