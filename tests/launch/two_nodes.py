"""Scenarios that run only in namespaces of their own, where no packet has a route out."""

import contextlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import aiops
from bench import isolation
from tests.launch.processes import ROOT, alive, descendants, output_of, reports, started

JOB = ROOT / "tests/launch/torchrun_job.py"
HOSTS = ["10.99.0.1", "10.99.0.2"]


def second_node():
    """Makes a namespace, joined to this one by veth. Returns the command that enters it."""
    command = ["unshare", "--net", "sh", "-c", "echo && exec sleep 1000"]
    anchor = subprocess.Popen(command, stdout=subprocess.PIPE)
    anchor.stdout.readline()
    enter = ["nsenter", "--target", str(anchor.pid), "--net"]
    veth = f"ip link add eth0 type veth peer name eth0 netns {anchor.pid}"
    subprocess.run(veth.split(), check=True)
    for inside, host in zip([[], enter], HOSTS, strict=True):
        for words in (f"addr add {host}/24 dev eth0", "link set eth0 up", "link set lo up"):
            subprocess.run([*inside, "ip", *words.split()], check=True)
    return enter


def run_torchrun(options, *arguments):
    shared = ["-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 2]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*shared, *own, JOB, *arguments, inside=inside))
            for inside, own in zip([[], second_node()], options, strict=True)
        ]
        found = reports("".join(map(output_of, nodes)))
    assert [each["values"] for each in found] == [[-12]] * 4, found
    assert all([server.split(":")[0] for server in each["servers"]] == HOSTS for each in found)
    assert not alive([pid for each in found for pid in each["helpers"]], after_seconds=10)


def torchrun():
    """The master knows itself by a loopback address, as Debian's /etc/hosts has it."""
    masters = ["127.0.1.1", HOSTS[0]]
    run_torchrun([["--node-rank", n, "--master-addr", masters[n]] for n in (0, 1)], "linger")


def torchrun_elastic():
    """Only the node whose trainer died counts the restart."""
    shared = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{HOSTS[0]}:29400", "--max-restarts", 1]
    own = [["--local-addr", HOSTS[n], "--rdzv-conf", f"is_host={1 - n}"] for n in (0, 1)]
    run_torchrun([[*shared, *each] for each in own], "crash")


@contextlib.contextmanager
def ray_cluster():
    """Two nodes on loopback."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file Ray asks cloud metadata addresses, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home,
            RAY_TMPDIR=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        import ray  # It reads those variables at import.
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
        head = {**node, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            cluster.add_node(**node)
            os.environ["RAY_ADDRESS"] = cluster.address
            yield ray, home
        finally:
            ray.shutdown()
            cluster.shutdown()


def servers_running():
    commands = {pid: Path(f"/proc/{pid}/cmdline") for pid in alive(descendants(os.getpid()))}
    found = []
    for pid, command in commands.items():
        with contextlib.suppress(OSError):
            found += [pid] * (b"aiops.server" in command.read_bytes())
    return found


def ray_example():
    with ray_cluster():
        results = runpy.run_path(str(ROOT / "examples/ray_workers.py"))["main"]()
        np.testing.assert_allclose(results, [[1, -2, 3]] * 2, atol=1e-3)
        assert not alive(servers_running(), after_seconds=10)


def ray_restart():
    """First an actor is killed, and then a server under its actor."""
    with ray_cluster() as (ray, home):
        from aiops.launch.ray import Servers

        def node_of(actor):
            ask = actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
            return ray.get(ask)

        def train(steps):
            goal = client.step_count + steps
            while client.step_count < goal:  # The first step after a crash is void.
                client.send_grad("w", np.ones(w.size))
                client.step()
            assert np.unique(w).tolist() == [-client.step_count]

        ray.init()
        with (
            Servers(state_dir=Path(home, "state"), snapshot_every=0.5) as servers,
            aiops.connect_blocking(
                servers.addresses, token=servers.token, allow_lost_steps=True, timeout=90
            ) as client,
        ):
            nodes = list(map(node_of, servers.actors))
            assert len(set(nodes)) == 2
            client.register("w", w := np.zeros(1 << 20), aiops.SGD(lr=1))
            for victim in ("actor", "server"):
                train(5)
                time.sleep(3)  # Several snapshot periods, so that no step is lost.
                before = servers_running()
                if victim == "actor":
                    ray.kill(servers.actors[0], no_restart=False)
                else:
                    os.kill(before[0], signal.SIGKILL)
                while alive(before) == before:
                    time.sleep(0.01)
                client.stats()  # A step begun before it is back would reach the other one alone.
                train(5)
            assert client.step_count == 20
            assert list(map(node_of, servers.actors)) == nodes
        assert not alive(servers_running(), after_seconds=10)


if __name__ == "__main__":
    isolation.require_inside()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this runs only in a network namespace that has nothing but loopback")
    globals()[sys.argv[1]]()
