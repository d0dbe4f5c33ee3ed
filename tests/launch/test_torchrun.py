import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed

import aiops
from aiops.client import environment
from aiops.launch.leases import Lease, LeaseServer
from aiops.launch.torchrun import _Rendezvous
from tests.launch.processes import ROOT, alive, descendants, output_of, reports, started
from tests.support import free_port

JOB = ROOT / "tests/launch/torchrun_job.py"
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def test_two_nodes_start_servers_that_last_as_long_as_any_trainer():
    shared = [*TORCHRUN, "--master-port", free_port(), "--nnodes", 2]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(
                started(*shared, "--node-rank", node, "--nproc-per-node", size, JOB, "linger")
            )
            for node, size in enumerate([1, 2])
        ]
        found = reports("".join(map(output_of, nodes)))
    assert [each["values"] for each in found] == [[-8]] * 3
    assert len({tuple(each["servers"]) for each in found}) == 1
    assert [address.split(":")[0] for address in found[0]["servers"]] == ["127.0.0.1"] * 2
    assert [bool(each["helpers"]) for each in found] == [True, True, False]
    assert not alive([pid for each in found for pid in each["helpers"]], after_seconds=10)


@pytest.mark.parametrize(
    ("named", "first_step"), [(True, 2), pytest.param(False, 0, marks=pytest.mark.cluster)]
)
def test_a_restart_resumes_on_named_servers_and_begins_anew_on_its_own(request, named, first_step):
    address = request.getfixturevalue("own_server").address if named else ""
    options = ["--master-port", free_port(), "--nproc-per-node", 2, "--max-restarts", 1]
    with started(*TORCHRUN, *options, JOB, "crash", AIOPS_SERVERS=address) as node:
        found = reports(output_of(node))
    assert [(each["first_step"], each["values"]) for each in found] == [(first_step, [-4])] * 2


def test_a_lease_needs_the_token_and_the_server_goes_with_the_last():
    with LeaseServer(["127.0.0.1", "2"], token="right") as lease_server:
        address = lease_server.wait_until_ready()
        pids = descendants(lease_server.process.pid)
        with pytest.raises(ConnectionRefusedError, match="token"):
            Lease(address, "wrong", 1)
        with contextlib.closing(Lease(address, "right", 0)) as first:
            with pytest.raises(TimeoutError):
                first.wait_for_all(0)
            Lease(address, "right", 1).close()
            first.wait_for_all(30)
            lease_server.close_pipes()
            aiops.connect_blocking(first.server, token="right", timeout=10).close()
        assert lease_server.process.wait(30) == 0
    assert pids
    assert not alive(pids)


@pytest.fixture
def store():
    return torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)


def place(store, rank, node, nodes):
    """The variables that torchrun gives one of two trainers."""
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_RUN_ID": "id",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank - node),
        "WORLD_SIZE": "2",
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(nodes),
    }


def contents(store):
    return b" ".join(key.encode() + store.get(key) for key in store.list_keys()).decode()


def test_a_node_that_never_comes_is_named(monkeypatch, store):
    monkeypatch.setattr(os, "environ", {**os.environ, **place(store, 1, 0, 1)})
    with pytest.raises(aiops.Timeout, match="the server of node 0"):
        aiops.connect_blocking(timeout=0.3, token="my own token")
    assert "my own token" not in contents(store)


def test_the_token_leaves_the_store_and_restarts_still_find_their_servers(monkeypatch, store):
    def arrive(*nodes):
        trainers = []
        for node in nodes:
            monkeypatch.setattr(os, "environ", {**os.environ, **place(store, node, node, 2)})
            trainers.append(_Rendezvous(None, 60))
            stack.callback(trainers[-1].leave)
        everyone.extend(trainers)
        with ThreadPoolExecutor() as pool:
            list(pool.map(_Rendezvous.join, trainers))
        assert trainers[0].token not in contents(store)
        return trainers

    def wait_for_servers():
        for trainer in everyone:
            if trainer._lease_server:
                trainer._lease_server.process.wait(30)

    everyone = []
    with contextlib.ExitStack() as stack:
        stack.callback(wait_for_servers)
        first, second = arrive(0, 1)
        second.leave()
        (restarted,) = arrive(1)
        assert (restarted.token, restarted.servers()) == (first.token, first.servers())

        # Node 1 vanishes, and its lease on node 0 has yet to time out when all start again.
        second._lease_server.process.kill()
        second._lease_server.process.wait()
        again = arrive(0, 1)
        assert again[0].token == again[1].token != first.token
        assert again[0].servers() == again[1].servers()
        assert first.servers()[0] not in again[0].servers()


SBATCH = {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = {**SBATCH, "SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("variables", "place"),
    [(SBATCH, (None, None)), (SRUN, (3, 4)), ({**SRUN, "RANK": "9", "WORLD_SIZE": "16"}, (9, 16))],
)
def test_slurms_variables(monkeypatch, variables, place):
    monkeypatch.setattr(os, "environ", variables)
    assert (environment.rank(), environment.world_size()) == place
