"""Helps the commands to read their arguments, and to print errors about them."""

from __future__ import annotations

import argparse
import contextlib
from typing import NoReturn

from aiops.errors import InvalidArgument
from aiops.protocol import TIMEOUT_SECONDS_MAX

_TOKEN_BYTES_MAX = 4096


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}; see `{self.prog} --help`\n")


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < TIMEOUT_SECONDS_MAX:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, got {text!r}")


def token_in(path: str) -> str:
    """Reads the token from the file that --token-file names."""
    try:
        with open(path, "rb") as file:
            content = file.read(_TOKEN_BYTES_MAX + 1)
    except OSError as error:
        raise InvalidArgument(f"cannot read --token-file {path!r}: {error.strerror}") from None
    with contextlib.suppress(UnicodeError):  # Its message would quote the token.
        token = content.decode("utf-8-sig").strip()
        if token and token.isprintable() and len(content) <= _TOKEN_BYTES_MAX:
            return token
    raise InvalidArgument(
        f"--token-file {path!r} must contain one line of UTF-8 text, of up to {_TOKEN_BYTES_MAX} "
        "bytes; make one with `openssl rand -hex 32`"
    )


def printable(text: str) -> str:
    """Escapes line breaks and control characters, so that a terminal shows the text as it is."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
