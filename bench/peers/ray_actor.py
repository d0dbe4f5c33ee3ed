"""A parameter server as a Ray actor, with NumPy arrays passed through the object store."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from bench import isolation, turns, workloads
from bench.workloads import Array


class Server:
    def __init__(self, workload: str) -> None:
        import torch

        from bench.peers.store import Store

        self._wrap = torch.from_numpy
        self._store = Store(workload)

    def sgd(self, start: int, grads: list[Array]) -> list[Array]:
        return [param.numpy() for param in self._store.sgd(start, list(map(self._wrap, grads)))]

    def pull(self, ids: Array) -> Array:
        return self._store.pull(self._wrap(ids)).numpy()

    def adagrad(self, ids: Array, grad: Array) -> None:
        self._store.adagrad(self._wrap(ids), self._wrap(grad))


def run_dense(ray: Any, server: Any, workload: str, bucket_mib: float) -> None:
    grads = workloads.gradients(workload)
    buckets = workloads.buckets(workload, bucket_mib)
    fresh: list[Array] = []  # Read-only views of the object store; they are not copied out.

    def one_round(_: int) -> None:
        fresh.clear()
        for arrays in ray.get([server.sgd.remote(part.start, grads[part]) for part in buckets]):
            fresh.extend(arrays)

    workloads.measure(workload, one_round)
    workloads.check_dense(workload, fresh)


def run_sparse(ray: Any, server: Any) -> None:
    (grad,), ids = workloads.gradients("sparse"), workloads.sparse_ids("sparse")

    def one_round(step: int) -> None:
        ray.get(server.pull.remote(ids[step]))
        ray.get(server.adagrad.remote(ids[step], grad))

    workloads.measure("sparse", one_round)
    workloads.check_sparse("sparse", lambda batch: ray.get(server.pull.remote(batch)))


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--bucket-mib", type=float, default=0, help="0: one call per round")
    args = parser.parse_args()
    isolation.require_loopback_only()
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file Ray asks cloud metadata addresses, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home,
            PYTHONPATH=str(Path(__file__).resolve().parents[2]),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Or 127.0.0.1 is swapped for the LAN address.
            RAY_task_events_report_interval_ms="0",
            RAY_free_objects_period_milliseconds="0",  # Free at once, so that pages are reused.
            RAY_free_objects_batch_size="1",
            RAY_preallocate_plasma_memory="1",
        )
        import ray  # It reads the variables above at import.

        turns.announce(ray.__version__)
        ray.init(
            address="local",
            num_cpus=1,
            num_gpus=0,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=1 << 30,
            _node_ip_address=workloads.HOST,
            _temp_dir=home,
        )
        try:
            server = ray.remote(enable_task_events=False)(Server).remote(args.workload)
            if args.workload == "sparse":
                run_sparse(ray, server)
            else:
                run_dense(ray, server, args.workload, args.bucket_mib)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
