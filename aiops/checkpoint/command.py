"""The command line of `aiops export`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from aiops.arguments import Parser
from aiops.checkpoint.exporting import export
from aiops.errors import Error


def main(argv: Sequence[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        description="Write a checkpoint's weights, without optimizer state, to one safetensors "
        "file. For a ServerOptimizer job, that is the model's state_dict().",
    )
    parser.add_argument("checkpoint", help="the folder that contains manifest.json")
    parser.add_argument("output", help="the file to write, such as model.safetensors")
    parser.add_argument("--no-tables", action="store_true", help="leave embedding tables out")
    parser.add_argument(
        "--optimizer",
        action="append",
        metavar="NAME",
        help="which ServerOptimizer's model, if there are several; repeat it for those that "
        "share one model",
    )
    parser.add_argument(
        "--plain", action="store_true", help="write every parameter under its registered name"
    )
    args = parser.parse_args(argv)
    try:
        names = export(
            args.checkpoint,
            args.output,
            tables=not args.no_tables,
            optimizer=args.optimizer,
            plain=args.plain,
        )
    except Error as error:
        print(f"{prog}: {error}", file=sys.stderr)
        return 1
    print(f"wrote {len(names)} tensor{'s' * (len(names) != 1)} to {args.output!r}")
    return 0
