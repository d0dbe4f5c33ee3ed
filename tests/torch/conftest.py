import contextlib
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import aiops


def _run(function, servers, job, rank, options, args):
    torch.set_num_threads(1)
    warnings.simplefilter("error")
    with aiops.connect_blocking(servers, job=job, rank=rank, world_size=2, **options) as client:
        client.barrier()
        return function(client, *args)


@pytest.fixture(scope="session")
def trainer_processes():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        yield [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(2)]


@pytest.fixture
def on_two_trainers(trainer_processes, servers, job):
    """Runs `function(client, *args)` in two processes, on two servers, and gives both results."""

    def run(function, *args, **options):
        futures = [
            process.submit(_run, function, servers[:2], job, rank, {"timeout": 30, **options}, args)
            for rank, process in enumerate(trainer_processes)
        ]
        return [future.result(80) for future in futures]

    return run


@pytest.fixture
def client(servers, job):
    with aiops.connect_blocking(servers[:2], job=job, timeout=30) as client:
        yield client
