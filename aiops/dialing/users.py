"""Asks Linux which user is at the other end of a TCP connection within this machine."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
from pathlib import Path
from typing import TypeAlias

_End: TypeAlias = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]

# The layouts and numbers of sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_QUERY = struct.Struct("=BBxxI")  # The family, the protocol, and the states that are wanted.
_ENDS = struct.Struct("!HH16s16s")
_ANY_INTERFACE_AND_COOKIE = bytes(4) + 8 * b"\xff"
_ANSWER = struct.Struct(f"=4x{_ENDS.size}s24xII")  # The socket's ends, user and inode.

_OVERFLOW_UID = 65534  # What a user namespace shows for each user that it does not map.


def user_of_peer(sock: socket.socket) -> int | None:
    """Returns the uid that owns the other end's socket, or None if that cannot be told.

    It cannot for another machine or network namespace, nor once the peer has closed its socket.
    """
    try:
        theirs, ours = _end(*sock.getpeername()[:2]), _end(*sock.getsockname()[:2])
        try:
            uid, inode = _ask_sock_diag(theirs, ours)
        except OSError:  # Some kernels and sandboxes lack it.
            uid, inode = _read_proc(theirs, ours)
        # A socket that no process has open lacks an inode, and may be listed as root's.
        return uid if inode and not _is_unmapped(uid) else None
    except OSError:
        return None


def _end(host: str, port: int) -> _End:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, port


def _ask_sock_diag(local: _End, remote: _End) -> tuple[int, int]:
    """Looks up one socket by its two ends. Returns its uid and inode, or zeros."""
    family = socket.AF_INET if local[0].version == 4 else socket.AF_INET6
    ends = _ENDS.pack(local[1], remote[1], local[0].packed, remote[0].packed)
    query = _QUERY.pack(family, socket.IPPROTO_TCP, 0xFFFFFFFF) + ends + _ANY_INTERFACE_AND_COOKIE
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.connect((0, 0))  # Then nobody else can answer.
        kernel.send(header + query)
        answer = kernel.recv(8192, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("sock_diag found no such socket, or knows no TCP")
    found, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # Where no connection matches, the kernel answers with a listener on that port.
    return (uid, inode) if _ENDS.unpack(found)[:2] == (local[1], remote[1]) else (0, 0)


def _read_proc(local: _End, remote: _End) -> tuple[int, int]:
    """Does the same by reading the list of all TCP sockets, which is slower."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
                if row[1].endswith(f":{local[1]:04X}") and (
                    (_parse_end(row[1]), _parse_end(row[2])) == (local, remote)
                ):
                    return int(row[7]), int(row[9])
    return 0, 0


def _parse_end(text: str) -> _End:
    """Parses ADDRESS:PORT in hexadecimal, where the address is 32-bit words in native order."""
    host, port = text.split(":")
    words = (struct.pack("=I", int(host[at : at + 8], 16)) for at in range(0, len(host), 8))
    return _end(str(ipaddress.ip_address(b"".join(words))), int(port, 16))


def _is_unmapped(uid: int) -> bool:
    everyone = ["0", "0", str(2**32 - 1)]
    return uid == _OVERFLOW_UID and Path("/proc/self/uid_map").read_text().split() != everyone
