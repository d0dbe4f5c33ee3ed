"""Waiting for a client whose caller awaits, while its own threads block."""

from __future__ import annotations

import asyncio

from aiops.client.waiting import Condition, LoopMonitor, ThreadMonitor


class MixedMonitor(LoopMonitor, ThreadMonitor):
    async def wait(self, ready: Condition, seconds: float) -> None:
        kind = ThreadMonitor if asyncio._get_running_loop() is None else LoopMonitor
        await kind.wait(self, ready, seconds)
