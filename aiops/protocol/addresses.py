"""Parses and formats servers' addresses, as users write them."""

from __future__ import annotations

import re

from aiops.errors import InvalidArgument
from aiops.protocol import DEFAULT_PORT

_ADDRESS = re.compile(r"(?:\[([^\[\]\s]+)\]|([\w.-]+))(?::([0-9]{1,5}))?")


def split_addresses(text: str) -> list[str]:
    """Cuts a list of addresses at commas and line ends, but not inside brackets."""
    return re.findall(r"(?:\[[^\[\]]*\]|[^,\n])+", text)


def parse_address(text: str) -> tuple[str, int]:
    """Returns the host and the port of HOST, HOST:PORT or [IPV6]:PORT."""
    if re.match(r"[\w.-]+\[", text):
        raise InvalidArgument(
            f"{text!r} is a range of hosts; name each one, as `scontrol show hostnames` does"
        )
    # A lone number is a port without its host, which the resolver would take for an IP address.
    match = None if text.isdecimal() else _ADDRESS.fullmatch(text)
    if match is None or not 0 < (port := int(match[3] or DEFAULT_PORT)) <= 65535:
        raise InvalidArgument(
            f"{text!r} is not a server's address; write HOST:PORT, such as localhost:7164 or "
            "[::1]:7164, with a port from 1 to 65535"
        )
    return match[1] or match[2], port


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
