import contextlib
import io

import pytest

from aiops.cli import main
from bench.fleet import Fleet


@pytest.fixture(scope="session")
def shared_fleet(tmp_path_factory):
    path = tmp_path_factory.mktemp("fleet") / "log"
    with path.open("ab") as log, Fleet(4, log) as fleet:
        fleet.log = path
        yield fleet


@pytest.fixture
def fleet(shared_fleet, job):
    """Four servers that a test may kill and freeze. They are brought back for the next."""
    start = shared_fleet.log.stat().st_size
    yield shared_fleet
    print(written := shared_fleet.log.read_bytes()[start:].decode())
    crashed = shared_fleet.have_crashed()
    for index, server in enumerate(shared_fleet.servers):
        if server.process.poll() is not None:
            shared_fleet.strike(index, "kill")
    for index in list(shared_fleet.struck):
        shared_fleet.heal(index)
    with contextlib.redirect_stderr(io.StringIO()):  # The test may have deleted it.
        main(["jobs", "delete", job, "--yes", "--servers", ",".join(shared_fleet.addresses)])
    assert not crashed
    assert "Traceback" not in written
