import contextlib

import pytest

import aiops


@pytest.fixture
async def join(servers, job):
    """Connects, and deletes the jobs that began on the shared servers, wherever they end up."""
    clients, jobs = [], {}

    async def join(at, name=job, **options):
        jobs.setdefault(name, at)
        clients.append(await aiops.connect(at, **{"job": name, "timeout": 30, **options}))
        return clients[-1]

    yield join
    for client in clients:
        await client.close()
    for name, at in jobs.items():
        with contextlib.suppress(aiops.JobNotFound):
            await (await aiops.connect(at, job=name, admin=True)).delete_job()
