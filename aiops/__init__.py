"""An asyncio-native parameter server. What this module exports is the public interface."""

from aiops import checkpoint
from aiops.client import (
    BlockingClient,
    BlockingPendingStep,
    Client,
    PendingStep,
    StepResult,
    connect,
    connect_blocking,
)
from aiops.client.group import Group, Pending
from aiops.client.grouping import connect_group
from aiops.client.loading.options import LoadResult
from aiops.client.mirror import BlockingMirror, Mirror
from aiops.client.routes import Route
from aiops.client.series import BlockingSeries, Series
from aiops.errors import (
    AccessDenied,
    BadCheckpoint,
    ClientClosed,
    ConnectionLost,
    Dropped,
    Error,
    InvalidArgument,
    InvalidType,
    JobDeleted,
    JobExists,
    JobMoved,
    JobNotFound,
    LimitExceeded,
    MemberLost,
    Mismatch,
    NonFinite,
    ProtocolError,
    RootLeft,
    ServerUnavailable,
    StepsLost,
    StorageError,
    Timeout,
    UnknownName,
)
from aiops.launch.executor import ParallelExecutor
from aiops.optim import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop
from aiops.optim.optimizers import FTRL, RowwiseAdagrad
from aiops.protocol.ids import hash_ids
from aiops.protocol.modes import Async, DiLoCo, Geo, Sync
from aiops.protocol.rows import SelectedRows
from aiops.protocol.tables import Normal, Uniform, Zeros
from aiops.rows.batch import Bags, RowBatch
from aiops.serving.changes import Changes
from aiops.serving.weights import Weights
from aiops.version import __version__

__all__ = [
    "FTRL",
    "SGD",
    "AccessDenied",
    "Adagrad",
    "Adam",
    "AdamW",
    "Async",
    "BadCheckpoint",
    "Bags",
    "BlockingClient",
    "BlockingMirror",
    "BlockingPendingStep",
    "BlockingSeries",
    "Changes",
    "Client",
    "ClientClosed",
    "ConnectionLost",
    "DiLoCo",
    "Dropped",
    "Error",
    "Geo",
    "Group",
    "InvalidArgument",
    "InvalidType",
    "JobDeleted",
    "JobExists",
    "JobMoved",
    "JobNotFound",
    "LimitExceeded",
    "LoadResult",
    "MemberLost",
    "Mirror",
    "Mismatch",
    "NonFinite",
    "Normal",
    "Optimizer",
    "ParallelExecutor",
    "Pending",
    "PendingStep",
    "ProtocolError",
    "RMSprop",
    "RootLeft",
    "Route",
    "RowBatch",
    "RowwiseAdagrad",
    "SelectedRows",
    "Series",
    "ServerUnavailable",
    "StepResult",
    "StepsLost",
    "StorageError",
    "Sync",
    "Timeout",
    "Uniform",
    "UnknownName",
    "Weights",
    "Zeros",
    "__version__",
    "checkpoint",
    "connect",
    "connect_blocking",
    "connect_group",
    "hash_ids",
]
