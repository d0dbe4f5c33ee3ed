"""Which folder may import which. Imports for typing, and those inside functions, count too."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

EVERYWHERE = {"wire", "errors", "checks", "version"}
COMMANDS = {"arguments", "spawn"}
BELOW_THE_CLIENT = {"optim", "protocol", "kernels", "dialing", "checkpoint", "heap", *COMMANDS}
STORE = {"kernels", "optim", "protocol"}
JOB = {"server.store", *STORE}
REQUESTS = {"server.job", *JOB}
PERSISTENCE = {"server.requests", "checkpoint", *REQUESTS}
ON_THE_CLIENT = {"client", "protocol", *COMMANDS}

# By folder or module of aiops. "" is the package itself, with the public names.
MAY_IMPORT = {
    "wire": set(),
    "errors": set(),
    "checks": set(),
    "version": set(),
    "heap": set(),
    "arguments": {"protocol"},
    "spawn": {"protocol"},
    "cli": {"arguments"},
    "__main__": {"cli"},
    "optim": set(),
    "protocol": {"optim"},
    "kernels": {"optim", "protocol", "arguments"},
    "dialing": {"protocol"},
    "device": {"protocol"},
    "serving": {"rows", "server.store", "protocol"},
    "checkpoint": {"protocol", "arguments", "serving"},
    "rows": {"kernels", "protocol"},
    "client": {"device", "launch", "rows", "serving", *BELOW_THE_CLIENT},
    "server.store": STORE,
    "server.job": JOB,
    "server.requests": REQUESTS,
    "server.persistence": PERSISTENCE,
    "server": {"server.persistence", *PERSISTENCE, *BELOW_THE_CLIENT},
    "torch": {"", "protocol"},
    "launch": {"checkpoint", *ON_THE_CLIENT},
    "status": ON_THE_CLIENT,
    "demo": {"", "launch", *ON_THE_CLIENT},
    "": {"client", "launch", "optim", "protocol", "rows", "serving", "checkpoint"},
}


def module_at(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {
    module_at(path): ast.parse(path.read_text())
    for package in ("aiops", "wire")
    for path in (ROOT / package).rglob("*.py")
}


def imports(module, nodes=ast.walk):
    found = set()
    for node in nodes(SOURCES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            named = {f"{node.module}.{alias.name}" for alias in node.names}
            found |= {name if name in SOURCES else node.module for name in named}
    return found


def layer(module):
    parts = module.split(".")[module != "wire" and not module.startswith("wire.") :]
    return next(name for n in (2, 1) if (name := ".".join(parts[:n])) in MAY_IMPORT)


def users_of(*libraries):
    return {
        module
        for module in SOURCES
        if any(name.partition(".")[0] in libraries for name in imports(module))
    }


def test_each_folder_imports_only_what_it_may():
    wrong = []
    for module in SOURCES:
        own = layer(module)
        allowed = {own, *MAY_IMPORT[own], *(EVERYWHERE if own != "wire" else ())}
        used = imports(module) & SOURCES.keys()
        wrong += [f"{module} imports {name}" for name in used if layer(name) not in allowed]
    assert not wrong


def test_there_is_no_import_cycle():
    """Importing a module first runs the packages around it, but for those that one is in."""

    def with_packages(name, importer):
        packages = {name.rsplit(".", n)[0] for n in range(1, name.count(".") + 1)}
        return {name} | {each for each in packages if not f"{importer}.".startswith(f"{each}.")}

    graph = {
        module: {
            each
            for name in imports(module) & SOURCES.keys()
            for each in with_packages(name, module)
        }
        for module in SOURCES
    }
    graphlib.TopologicalSorter(graph).prepare()


def test_the_client_loads_the_launcher_only_on_first_use():
    at_import = {
        layer(name)
        for module in SOURCES
        if layer(module) == "client"
        for name in imports(module, ast.iter_child_nodes) & SOURCES.keys()
    }
    assert "launch" not in at_import


@pytest.mark.parametrize(
    ("libraries", "layers"),
    [(["numba", "llvmlite"], {"kernels"}), (["torch"], {"torch"}), (["safetensors"], set())],
)
def test_heavy_libraries_stay_in_their_folders(libraries, layers):
    assert {layer(module) for module in users_of(*libraries)} == layers


def test_the_logic_does_no_io():
    logic = {"optim", "protocol", "kernels", "server.store", "server.job", "server.requests"}
    assert not logic & {layer(module) for module in users_of("asyncio", "socket")}
    assert "checkpoint" not in {layer(module) for module in users_of("asyncio")}


def test_pickle_is_only_for_a_parent_and_its_own_children():
    assert users_of("pickle", "multiprocessing") == {"aiops.launch.calls"}
