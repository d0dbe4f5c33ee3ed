"""What a server does for each request: checks it, and hands it to the job."""

from aiops.server.requests import collectives, joining, parameters, pushes, steps, tables
from aiops.server.requests.registry import REQUESTS

__all__ = ["REQUESTS", "collectives", "joining", "parameters", "pushes", "steps", "tables"]
