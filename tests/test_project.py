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
    heavy = {"torch", "cupy", "ray", "numba", "rich", "multiprocessing"}
    with python(f"import sys, aiops.launch; print(sys.modules.keys() & {heavy})") as process:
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
        (
            "aiops/checkpoint",
            ["aiops.client", "aiops.server", "asyncio", "numba", "torch", "safetensors"],
        ),
        ("aiops/status", ["aiops.server", "numba"]),
        ("aiops/launch", ["aiops.server", "aiops.torch", "numba"]),
    ],
)
def test_imports_point_downwards(folder, forbidden):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    assert not [path for path in paths if imports(path, forbidden)]


def test_the_client_loads_the_launcher_only_when_it_needs_it():
    paths = (ROOT / "aiops/client").rglob("*.py")
    assert not [path for path in paths if imports(path, ["aiops.launch"], ast.iter_child_nodes)]


def test_pickle_is_only_for_a_parent_and_its_own_children():
    paths = [*(ROOT / "aiops").rglob("*.py"), *(ROOT / "wire").rglob("*.py")]
    users = [path for path in paths if imports(path, ["pickle", "multiprocessing"])]
    assert users == [ROOT / "aiops/launch/calls.py"]


def imports(path, modules, nodes=ast.walk):
    imported = set()
    for node in nodes(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {prefix + alias.name for alias in node.names}
    return any(name.startswith(tuple(modules)) for name in imported)
