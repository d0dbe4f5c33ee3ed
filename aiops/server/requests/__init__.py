"""What a server does for each request: checks it, and hands it to the job."""

from aiops.server.requests import (
    checkpoints,
    collectives,
    joining,
    parameters,
    pushes,
    steps,
    tables,
)
from aiops.server.requests.registry import REQUESTS

__all__ = [
    "REQUESTS",
    "checkpoints",
    "collectives",
    "joining",
    "parameters",
    "pushes",
    "steps",
    "tables",
]
