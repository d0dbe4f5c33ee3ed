"""TensorFlow's gRPC parameter server: variables on a `ps` task, one graph run per request."""

from __future__ import annotations

import multiprocessing
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf  # type: ignore[import, unused-ignore]

from bench import isolation, turns, workloads
from bench.workloads import Array

PS, WORKER = "/job:ps/task:0", "/job:worker/task:0"


def config() -> Any:
    # Without this, Grappler may fold the gradient onto the server or drop the transfer back.
    result = tf.ConfigProto()
    result.graph_options.rewrite_options.disable_meta_optimizer = True
    result.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return result


def start(cluster: dict[str, list[str]], job: str) -> Any:
    return tf.distribute.Server(cluster, job_name=job, task_index=0, config=config())


def serve(cluster: dict[str, list[str]]) -> None:
    start(cluster, "ps").join()


def variable(device: str, array: Array, feeds: dict[Any, Array]) -> Any:
    with tf.device(device):
        value = tf.placeholder(array.dtype, array.shape)
        feeds[value] = array
        return tf.Variable(value, use_resource=True)


def session(target: str, feeds: dict[Any, Array]) -> Any:
    result = tf.Session(target, config=config())
    result.run(tf.global_variables_initializer(), feeds)
    return result


def run_dense(target: str, workload: str) -> None:
    """Gradients and fresh values stay in the worker's runtime, as they do in training."""
    feeds: dict[Any, Array] = {}
    fresh, stores = [], []
    for value, grad in zip(workloads.initial(workload), workloads.gradients(workload), strict=True):
        param, local_grad = variable(PS, value, feeds), variable(WORKER, grad, feeds).read_value()
        fresh.append(variable(WORKER, value, feeds))
        with tf.device(PS):
            update = tf.raw_ops.ResourceApplyGradientDescent(
                var=param.handle, alpha=workloads.LR, delta=local_grad
            )
            with tf.control_dependencies([update]):
                updated = param.read_value()
        with tf.device(WORKER):
            stores.append(fresh[-1].assign(updated, read_value=False))
    with tf.device(WORKER):
        everything = tf.group(stores)
    sess = session(target, feeds)
    step = sess.make_callable(everything)
    workloads.measure(workload, lambda _: step())
    workloads.check_dense(workload, sess.run(fresh))


def run_sparse(target: str) -> None:
    feeds: dict[Any, Array] = {}
    (values,), batches = workloads.initial("sparse"), workloads.sparse_ids("sparse")
    table, squares = variable(PS, values, feeds), variable(PS, np.zeros_like(values), feeds)
    grad = variable(WORKER, workloads.gradients("sparse")[0], feeds)
    with tf.device(WORKER):
        ids = tf.placeholder(tf.int64, [workloads.BATCH])
    with tf.device(PS):
        gathered = table.sparse_read(ids)
    with tf.device(WORKER):
        rows = tf.identity(gathered)
        with tf.control_dependencies([rows]):  # The gradient leaves only once the rows are here.
            late_grad = tf.identity(grad.read_value())
    with tf.device(PS):
        update = tf.raw_ops.ResourceSparseApplyAdagrad(
            var=table.handle, accum=squares.handle, lr=workloads.LR, grad=late_grad, indices=ids
        )
    sess = session(target, feeds)
    workloads.measure("sparse", lambda step: sess.run(update, {ids: batches[step]}))
    workloads.check_sparse("sparse", lambda batch: sess.run(rows, {ids: batch}))


def main() -> None:
    workload = workloads.parser(__doc__).parse_args().workload
    isolation.require_loopback_only()
    turns.announce(tf.__version__)
    tf.disable_eager_execution()
    cluster = {job: [f"{workloads.HOST}:{workloads.free_port()}"] for job in ("ps", "worker")}
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(cluster,))
    server.start()
    try:
        worker = start(cluster, "worker")
        sparse = workload == "sparse"
        run_sparse(worker.target) if sparse else run_dense(worker.target, workload)
    finally:
        server.kill()
        server.join()


if __name__ == "__main__":
    main()
