"""An asyncio-native parameter server. What this module exports is the public interface."""

from aiops.client import BlockingClient, Client, StepResult, connect, connect_blocking
from aiops.errors import (
    ClientClosed,
    ConnectionLost,
    Dropped,
    Error,
    InvalidArgument,
    InvalidType,
    JobDeleted,
    JobExists,
    JobNotFound,
    LimitExceeded,
    Mismatch,
    NonFinite,
    ProtocolError,
    ServerUnavailable,
    Timeout,
    UnknownName,
)
from aiops.modes import Sync
from aiops.optim import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop
from aiops.rows import SelectedRows
from aiops.version import __version__

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "BlockingClient",
    "Client",
    "ClientClosed",
    "ConnectionLost",
    "Dropped",
    "Error",
    "InvalidArgument",
    "InvalidType",
    "JobDeleted",
    "JobExists",
    "JobNotFound",
    "LimitExceeded",
    "Mismatch",
    "NonFinite",
    "Optimizer",
    "ProtocolError",
    "RMSprop",
    "SelectedRows",
    "ServerUnavailable",
    "StepResult",
    "Sync",
    "Timeout",
    "UnknownName",
    "__version__",
    "connect",
    "connect_blocking",
]
