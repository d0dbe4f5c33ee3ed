import pytest

from tests.torch.distributed.ranks import Ranks


@pytest.fixture(scope="package")
def rank_processes():
    with Ranks() as ranks:
        yield ranks


@pytest.fixture
def ranks(rank_processes, servers, tmp_path):
    """Three processes, with two servers and a fresh store for `init_process_group()`."""
    rank_processes.servers, rank_processes.store = ",".join(servers[:2]), tmp_path / "store"
    return rank_processes
