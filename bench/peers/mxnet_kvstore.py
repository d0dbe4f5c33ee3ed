"""MXNet's distributed KVStore (ps-lite over ZeroMQ): a scheduler, a server and a worker.

It needs Python 3.9 and numpy==1.23.5.
"""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

import numpy as np

from bench import isolation, turns, workloads
from bench.workloads import Array


def run_dense(mx: Any, kv: Any, workload: str, call: str) -> None:
    """The store receives into the array last pushed, so pulling into it saves a copy."""
    grads = [mx.nd.array(array) for array in workloads.gradients(workload)]
    buffers = [grad.copy() for grad in grads]
    keys = list(range(len(grads)))
    kv.init(keys, [mx.nd.array(array) for array in workloads.initial(workload)])
    kv.set_optimizer(mx.optimizer.SGD(learning_rate=workloads.LR))
    rounds_left = workloads.PLANS[workload].rounds

    def one_round(_: int) -> None:
        if call == "pushpull":
            kv.pushpull(keys, buffers, out=buffers)
        else:
            kv.push(keys, buffers)
            kv.pull(keys, out=buffers)
        mx.nd.waitall()

    def refill() -> None:
        nonlocal rounds_left
        rounds_left -= 1
        if rounds_left:
            for grad, buffer in zip(grads, buffers):  # noqa: B905 (Python 3.9)
                grad.copyto(buffer)
            mx.nd.waitall()

    workloads.measure(workload, one_round, refill)
    workloads.check_dense(workload, [array.asnumpy() for array in buffers])


def run_sparse(mx: Any, kv: Any) -> None:
    """row_sparse needs sorted ids, so gradients are sorted and wrapped before the clock starts."""
    shape = (workloads.ROWS, workloads.DIM)
    (grad,), batches = workloads.gradients("sparse"), workloads.sparse_ids("sparse")
    ids = [mx.nd.array(batch, dtype="int64") for batch in batches]
    grads = [
        mx.nd.sparse.row_sparse_array((grad[np.argsort(batch)], np.sort(batch)), shape=shape)
        for batch in batches
    ]
    rows = mx.nd.sparse.zeros("row_sparse", shape)
    kv.init(0, mx.nd.array(workloads.initial("sparse")[0]).tostype("row_sparse"))
    kv.set_optimizer(mx.optimizer.AdaGrad(learning_rate=workloads.LR, eps=workloads.EPS))

    def one_round(step: int) -> None:
        kv.row_sparse_pull(0, out=rows, row_ids=ids[step])
        rows.wait_to_read()
        kv.push(0, grads[step])
        mx.nd.waitall()

    def pull(batch: Array) -> Array:
        kv.row_sparse_pull(0, out=rows, row_ids=mx.nd.array(batch, dtype="int64"))
        return np.asarray(rows.data.asnumpy()[np.argsort(np.argsort(batch))])

    workloads.measure("sparse", one_round)
    workloads.check_sparse("sparse", pull)


def work(workload: str, mode: str, call: str) -> None:
    import mxnet as mx  # type: ignore[import, unused-ignore]

    turns.announce(mx.__version__)
    kv = mx.kv.create(mode)
    run_sparse(mx, kv) if workload == "sparse" else run_dense(mx, kv, workload, call)


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--mode", choices=["dist_sync", "dist_async"], default="dist_sync")
    parser.add_argument("--call", choices=["pushpull", "separate"], default="separate")
    args = parser.parse_args()
    isolation.require_loopback_only()
    if "DMLC_ROLE" in os.environ:
        work(args.workload, args.mode, args.call)  # Other roles run inside `import mxnet`.
        return
    env = {
        **os.environ,
        "DMLC_PS_ROOT_URI": workloads.HOST,
        "DMLC_PS_ROOT_PORT": str(workloads.free_port()),
        "DMLC_NODE_HOST": workloads.HOST,
        "DMLC_INTERFACE": "lo",
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "1",
    }
    children = [
        subprocess.Popen(
            [sys.executable, "-m", "bench.peers.mxnet_kvstore", *sys.argv[1:]],
            env={**env, "DMLC_ROLE": role},
        )
        for role in ("worker", "server", "scheduler")
    ]
    try:
        status = children[0].wait()
    finally:
        for child in children:
            child.kill()
            child.wait()
    sys.exit(status)


if __name__ == "__main__":
    main()
