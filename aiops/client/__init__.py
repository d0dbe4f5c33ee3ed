"""The trainer's side: `connect()` and the clients that it returns."""

from aiops.client.blocking import BlockingClient, connect_blocking
from aiops.client.client import Client
from aiops.client.connecting import connect
from aiops.client.modes import StepResult

__all__ = ["BlockingClient", "Client", "StepResult", "connect", "connect_blocking"]
