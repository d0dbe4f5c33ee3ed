"""The `aiops` command."""

from __future__ import annotations

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from aiops.arguments import Parser, printable
from aiops.errors import Error
from aiops.version import __version__

# Each module has `main(argv, prog)`, and is loaded only when asked for.
_COMMANDS = {
    "server": ("aiops.server.command", "run a parameter server"),
    "status": ("aiops.status.command", "show the jobs on running servers"),
    "jobs": ("aiops.status.jobs", "list, show or delete the jobs on running servers"),
    "run": ("aiops.launch.command", "run a training script as several local trainers"),
    "demo": ("aiops.demo.command", "train a small language model through local servers"),
    "compile": ("aiops.kernels.command", "compile the kernels ahead, as for a container image"),
    "export": ("aiops.checkpoint.command", "write a checkpoint's weights to a safetensors file"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(
        prog="aiops",
        description="An asyncio-native parameter server.",
        epilog="Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"aiops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    prog = f"aiops {command}"
    try:
        return int(importlib.import_module(_COMMANDS[command][0]).main(argv[1:], prog))
    except Error as error:
        print(f"{prog}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As after `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
