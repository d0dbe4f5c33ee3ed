"""The trainer's side: `connect()` and the clients that it returns."""

from aiops.client.blocking import BlockingClient, BlockingPendingStep, connect_blocking
from aiops.client.client import Client
from aiops.client.connecting import connect
from aiops.client.modes import StepResult
from aiops.client.steps import PendingStep

__all__ = [
    "BlockingClient",
    "BlockingPendingStep",
    "Client",
    "PendingStep",
    "StepResult",
    "connect",
    "connect_blocking",
]
