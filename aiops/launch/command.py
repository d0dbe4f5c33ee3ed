"""The command line of `aiops run`."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from aiops.arguments import Parser
from aiops.errors import InvalidArgument
from aiops.launch import devices, trainers
from aiops.launch.local import PROCESSES_MAX, local_servers, servers_for
from aiops.spawn import STOP_SIGNALS, not_ignored


class _Signalled(KeyboardInterrupt):
    """Unwinds the launcher after a stop signal."""

    def __init__(self, number: int) -> None:
        self.number = number


def main(argv: Sequence[str], prog: str) -> int:
    args = _parser(prog).parse_args(argv)
    arguments, gpus = _python_arguments(args), _gpus(args)
    count = servers_for(args.servers, args.replicas)
    for number in not_ignored(STOP_SIGNALS):
        signal.signal(number, _interrupt)
    try:
        with local_servers(count) as servers:
            environments = servers.environments(gpus, args.replicas)
            failure = trainers.run([trainers.Trainer(arguments, each) for each in environments])
    except _Signalled as interrupt:
        return 128 + interrupt.number
    finally:
        _drop_unwritable_output()
    if failure is None:
        return 0
    print(f"{prog}: {failure}", file=sys.stderr)
    return failure.status


def _drop_unwritable_output() -> None:
    """Points closed output streams at /dev/null, or Python would fail to flush them at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _count(argument: str) -> int:
    if not argument.isdecimal() or not 1 <= int(argument) <= PROCESSES_MAX:
        raise argparse.ArgumentTypeError(f"must be from 1 to {PROCESSES_MAX}, got {argument!r}")
    return int(argument)


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = Parser(
        prog=prog,
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a training script as several trainers on this machine, with servers of "
        "their own. In the script, aiops.connect() needs no arguments. If one trainer fails, the "
        "others are stopped, and its status is returned.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--servers",
        type=_count,
        metavar="N",
        help="each uses one core (default: 1, or 3 with --replicas 2)",
    )
    parser.add_argument(
        "--replicas",
        type=int,
        choices=[1, 2],
        help="with 2, training outlives the loss of a server (default: $AIOPS_REPLICAS, or 1)",
    )
    parser.add_argument(
        "--trainers",
        type=_count,
        metavar="N",
        help="default: one for each device, or 1 without any",
    )
    parser.add_argument(
        "--devices",
        metavar="LIST",
        help="dealt out to the trainers in turn, such as 0,1 or cpu (default: all visible GPUs)",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument(
        "script",
        metavar="SCRIPT [ARGS ...]",
        nargs=argparse.REMAINDER,
        help="all that follows the script is passed to it",
    )
    return parser


def _python_arguments(args: argparse.Namespace) -> list[str]:
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        raise InvalidArgument("name a script, as in: aiops run --trainers 2 train.py")
    if args.module:
        return ["-m", *script]
    if not os.path.exists(script[0]):
        raise InvalidArgument(f"there is no script {script[0]!r}; name a Python file, or -m MODULE")
    return ["--", *script]


def _gpus(args: argparse.Namespace) -> list[str]:
    if args.devices is None:
        gpus = devices.visible_gpus() or [""]
    else:
        gpus = devices.resolve(args.devices.split(","))
    return [gpus[rank % len(gpus)] for rank in range(args.trainers or len(gpus))]


def _interrupt(number: int, _: object) -> NoReturn:
    raise _Signalled(number)
