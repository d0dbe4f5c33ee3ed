"""Jobs on two nodes, each a network namespace. `two_nodes.py` has the scenarios."""

import subprocess

import pytest

from bench import isolation
from tests.launch.processes import ROOT, environment

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]


@pytest.mark.parametrize("scenario", ["torchrun", "torchrun_elastic", "ray_example", "ray_restart"])
def test_two_nodes(scenario):
    command = isolation.command("tests.launch.two_nodes", scenario)
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, timeout=380)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
