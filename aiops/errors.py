"""Every error that aiops raises. The class says what survived; `code` names it on the wire."""

from __future__ import annotations

import re
from typing import Any, ClassVar


class Error(Exception):
    """The base of all errors of aiops."""

    code: ClassVar[str] = "error"


class InvalidArgument(Error, ValueError):
    """The call was refused. Nothing changed, and the client is still usable."""

    code = "invalid_argument"


class InvalidType(Error, TypeError):
    """An argument has the wrong type or dtype. Nothing changed."""

    code = "invalid_type"


class UnknownName(InvalidArgument):
    """No parameter has this name."""

    code = "unknown_name"


class Mismatch(InvalidArgument):
    """A shape, dtype, optimizer or setting differs from the one that the job already has."""

    code = "mismatch"


class LimitExceeded(InvalidArgument):
    """The request is larger than a stated limit, or than a server's memory."""

    code = "limit_exceeded"


class JobExists(InvalidArgument):
    """`exists=False`, but the job was there already. Or it is a finished job that nobody named."""

    code = "job_exists"


class JobNotFound(InvalidArgument):
    """`exists=True`, but the servers have no such job."""

    code = "job_not_found"


class BadCheckpoint(InvalidArgument):
    """A checkpoint is missing, cut, altered, or of a newer format. Nothing changed."""

    code = "bad_checkpoint"


class StorageError(Error, OSError):
    """A file could not be written. What the folder held before is still whole."""

    code = "storage_error"


class AccessDenied(Error, PermissionError):
    """One side could not prove the token, or its certificate was refused."""

    code = "access_denied"


class NonFinite(Error, ValueError):
    """NaN or infinity was kept out of the weights. The client is still usable."""

    code = "non_finite"


class ClientClosed(Error, ValueError):
    """The client was closed, by `close()` or by an earlier failure."""

    code = "client_closed"


class Timeout(Error, TimeoutError):
    """A wait ran out. The message names who or what was missing."""

    code = "timeout"


class ServerUnavailable(Timeout, ConnectionError):
    """No server could be reached at an address within the timeout."""

    code = "server_unavailable"


class ConnectionLost(Error, ConnectionError):
    """A server went away. The client is closed."""

    code = "connection_lost"


class Dropped(ConnectionLost):
    """The job went on without this trainer, which was too slow or was replaced."""

    code = "dropped"


class StepsLost(ConnectionLost):
    """A server crashed, and came back with an older state of the job."""

    code = "steps_lost"

    @property
    def steps(self) -> int | None:
        """How many that server has lost. None if it has lost a whole parameter."""
        found = re.search(r"has lost (\d+) steps?\b", str(self))
        return int(found[1]) if found else None


class RootLeft(ConnectionLost):
    """A broadcast's root left half-way, and its array is partly overwritten. All the other
    trainers get this from the same broadcast, and their clients stay open."""

    code = "root_left"


class JobDeleted(ConnectionLost):
    """Another client deleted the job."""

    code = "job_deleted"


class JobMoved(ConnectionLost):
    """A resize has taken the job to other servers, or it has begun with replicas. Clients follow
    it by themselves, so only a call that cannot be repeated raises this."""

    code = "job_moved"


class MemberLost(ConnectionLost):
    """Another member of a group has died, or has left before a call that needs it."""

    code = "member_lost"


class ProtocolError(ConnectionLost):
    """The other side does not speak this protocol, or broke it."""

    code = "protocol_error"


# Raised by clients and by servers alike.


def no_such_job(job: str) -> JobNotFound:
    return JobNotFound(
        f"exists=True, but the servers have no job {job!r}; leave it out to start one"
    )


def job_exists(job: str) -> JobExists:
    return JobExists(
        f"exists=False, but the servers already have a job {job!r}; use another name, leave it "
        "out to continue that job, or connect and call delete_job()"
    )


def other_servers(job: str, theirs: int, named: int) -> Mismatch:
    return Mismatch(
        f"job {job!r} is spread over {theirs} servers, and they are not the {named} named now "
        "(one restarted without --state-dir is new); name the same ones, use another job name, or "
        "restart the job's other servers too"
    )


_BY_CODE: dict[str, type[Error]] = {
    kind.code: kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, Error)
}
_MESSAGE_CHARACTERS_MAX = 8192  # A message may quote what a peer sent.


def to_fields(error: Error) -> dict[str, Any]:
    return {"code": error.code, "message": str(error)[:_MESSAGE_CHARACTERS_MAX]}


def from_code(code: str, message: str) -> Error:
    """The class that the server raised. A newer server's code becomes a plain `Error`."""
    return _BY_CODE.get(code, Error)(message)
