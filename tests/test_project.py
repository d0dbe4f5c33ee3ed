"""The example, and the rules of the architecture."""

import ast
import contextlib
import os
from pathlib import Path

import pytest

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
    heavy = {"torch", "cupy", "ray", "numba", "rich"}
    with python(f"import sys, aiops; print(sys.modules.keys() & {heavy})") as process:
        assert process.stdout.read() == "set()\n"


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("wire", ["aiops"]),
        ("aiops/client", ["aiops.server", "numba"]),
        ("aiops/server", ["aiops.client"]),
        ("aiops/optim", ["aiops.client", "aiops.server", "asyncio", "socket"]),
        ("aiops/device", ["aiops.client", "aiops.server"]),
        ("aiops/torch", ["aiops.client", "aiops.server", "aiops.device", "wire"]),
        ("", ["pickle", "multiprocessing"]),
    ],
)
def test_imports_point_downwards(folder, forbidden):
    imported = set()
    for path in (ROOT / "src" / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    assert imported
    assert not {name for name in imported if name.startswith(tuple(forbidden))}
