"""A job with replicas that has been resized, and whose servers then come and go."""

import asyncio

import pytest

import aiops
from tests.client.resizing.support import assert_counted, counting


@pytest.mark.slow
async def test_it_is_found_after_all_its_servers_were_replaced(fleet, job):
    async with aiops.connect(fleet.addresses[:3], job=job, replicas=2, timeout=30) as client:
        await counting(client, 100)
        await client.resize(fleet.addresses)
        for index in range(4):
            fleet.strike(index, "kill")
            await client.count()
            fleet.heal(index)
            await asyncio.to_thread(fleet.wait_for_protection, job)
    async with aiops.connect(fleet.addresses, job=job, exists=True, timeout=30) as restarted:
        await assert_counted(restarted, 4)
    assert r"\x1f" not in fleet.log.read_text()
