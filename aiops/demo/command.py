"""The demo's command line: starts servers and trainers, and reports how it went."""

from __future__ import annotations

import argparse
import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

import aiops
from aiops.arguments import Parser
from aiops.demo import corpus, model, text, trainer
from aiops.launch import trainers
from aiops.launch.local import local_servers
from aiops.spawn import ONE_THREAD, import_path

_PROCESSES_MAX = 32


def main(argv: Sequence[str], prog: str) -> int:
    args = _parser(prog).parse_args(argv)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    source = text.manual() if args.text_file is None else text.read(args.text_file, args.encoding)
    data = corpus.build(source)
    console.print(f"Text: {source.origin}")
    console.print(
        f"{len(data.train):,} tokens to train on, {len(data.held_out):,} held out, "
        f"a vocabulary of {data.vocabulary:,}"
    )
    with contextlib.ExitStack() as stack:
        with console.status("Starting the servers (the first time, they compile their kernels)"):
            servers = stack.enter_context(local_servers(args.servers))
        # The file has no name, so that it is gone even if this process is killed.
        file = stack.enter_context(tempfile.TemporaryFile())
        np.savez(file, examples=data.train, unigram=data.unigram())
        file.flush()
        path = f"/proc/self/fd/{file.fileno()}"
        arguments = ["-P", "-m", "aiops.demo.trainer", path, args.mode, args.compression or "none"]
        team = [
            trainers.Trainer(arguments, environment | ONE_THREAD | import_path(), [file.fileno()])
            for environment in servers.environments([""] * args.trainers)
        ]
        steps, batch = trainer.schedule(len(data.train), args.trainers)
        title = f"Trainers: {args.trainers}, servers: {args.servers}"
        reports = _follow(team, steps, title, console)
        with aiops.connect_blocking(
            servers.addresses, readonly=True, token=servers.token
        ) as reader:
            weights = {name: reader.pull(name) for name in reader.names()}
    ours, baseline = model.perplexity(weights, data.held_out), data.unigram_perplexity()
    console.print(f"Held-out perplexity: {ours:.1f} (unigram baseline: {baseline:.1f})")
    if ours >= baseline:
        console.print("It did not beat the baseline: the text is too short, or has no word order.")
    for line in _speed(reports, steps * batch * args.trainers):
        console.print(line)
    return 0


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = Parser(
        prog=prog,
        description="Train a small neural n-gram language model in NumPy, with several trainer "
        "and server processes on this machine.",
    )
    parser.add_argument(
        "text_file",
        metavar="TEXT_FILE",
        nargs="?",
        type=Path,
        help="plain text to learn from (default: the reference manual that ships with Python)",
    )
    for role in ("trainers", "servers"):
        parser.add_argument(f"--{role}", type=_count, default=2, help="default: %(default)s")
    parser.add_argument(
        "--mode",
        choices=list(trainer.MODES),
        default="sync",
        help="how the trainers' updates are combined (default: %(default)s)",
    )
    parser.add_argument(
        "--compression", choices=["fp16", "bf16", "int8"], help="of gradients (default: none)"
    )
    parser.add_argument("--encoding", help="that of TEXT_FILE, such as cp1251 (default: UTF-8)")
    return parser


def _count(argument: str) -> int:
    if not argument.isdecimal() or not 1 <= int(argument) <= _PROCESSES_MAX:
        raise argparse.ArgumentTypeError(f"must be from 1 to {_PROCESSES_MAX}, got {argument!r}")
    return int(argument)


def _follow(
    team: list[trainers.Trainer], steps: int, title: str, console: Console
) -> list[dict[str, Any]]:
    """Runs the trainers, shows rank 0's progress, and returns each one's last report."""
    reports = []
    unread = [bytearray() for _ in team]
    columns = (
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[loss]}"),
    )

    def read(rank: int, piece: bytes) -> None:
        unread[rank] += piece
        if piece.endswith(b"\n"):
            if "loss" not in (report := json.loads(unread[rank])):
                reports.append(report)
            elif rank == 0:
                progress.update(bar, advance=1, loss=f"loss {report['loss']:.2f}")
            unread[rank].clear()

    with Progress(*columns, console=console) as progress:
        bar = progress.add_task(title, total=steps, loss="")
        if (failure := trainers.run(team, read)) is not None:
            raise aiops.Error(str(failure))
    return reports


def _speed(reports: list[dict[str, Any]], tokens: int) -> Iterator[str]:
    def total(key: str) -> float:
        return float(sum(report[key] for report in reports))

    seconds = max(report["seconds"] for report in reports)
    megabytes = (total("bytes_sent") + total("bytes_received")) / 1e6
    yield (
        f"Throughput: {tokens / seconds:,.0f} tokens/s and {megabytes / seconds:,.0f} MB/s, "
        f"for {seconds:.1f} s"
    )
    yield (
        f"Communication hidden: {total('overlapped_bytes') / total('gradient_bytes'):.0%} of the "
        f"gradient bytes travelled during computation; step() took "
        f"{total('step_seconds') / total('seconds'):.0%} of the time"
    )
