"""PaddlePaddle's parameter server (fleet PS mode, brpc). Needs 2.6.x: 3.3.1 wheels omit it.

Paddle queues pushes, merges them in a background thread and does not acknowledge them, so:
- fc4096 pushes once, flushes, then pulls until the update shows (a pessimistic round);
- sparse never waits for a push; a turn gives the mean of its rounds and one flush (optimistic).
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle  # type: ignore[import, unused-ignore]
from paddle.distributed import fleet  # type: ignore[import, unused-ignore]

from bench import isolation, turns, workloads
from bench.workloads import Array

DENSE_ROWS = 4095  # The server refuses a message over 64 MiB, headers included.
G2SUM = 3.0  # Paddle's default initial_g2sum.
FILL = 123 * workloads.BATCH  # The smallest whole number of batches that covers the table.


def build(workload: str) -> tuple[Any, str]:
    """Let fleet transpile a model whose gradient is the fed variable `grad`."""
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    attr = paddle.ParamAttr(name="w")
    if workload == "sparse":
        ids = paddle.static.data("ids", [workloads.BATCH, 1], "int64")
        values = paddle.static.nn.sparse_embedding(
            ids, [workloads.ROWS, workloads.DIM], param_attr=attr
        )
        table = strategy.strategy.downpour_table_param.add()
        table.table_name, table.table_class, table.shard_num = "w", "MemorySparseTable", 10
        for rule in (table.accessor.embed_sgd_param, table.accessor.embedx_sgd_param):
            rule.name = "StdAdaGradSGDRule"  # One accumulator per value, not per row.
            rule.adagrad.learning_rate, rule.adagrad.initial_g2sum = workloads.LR, G2SUM
    else:
        values = paddle.static.create_parameter([DENSE_ROWS, 4096], "float32", attr=attr)
    loss = paddle.sum(values * paddle.static.data("grad", values.shape, "float32"))
    fleet.distributed_optimizer(paddle.optimizer.SGD(workloads.LR), strategy).minimize(loss)
    return loss.block.program, values.name


def only(program: Any, *op_types: str) -> Callable[[], object]:
    """Run just these ops, on variables that live in the global scope (no model, no feed copy)."""
    program = program.clone()
    block = program.global_block()
    for index in reversed(range(len(block.ops))):
        if block.ops[index].type not in op_types:
            block._remove_op(index)
    for var in block.vars.values():
        var.persistable = True
    executor = paddle.static.Executor(paddle.CPUPlace())
    return lambda: executor.run(program, use_program_cache=True)


def tensor(name: str) -> Any:
    return paddle.static.global_scope().var(name).get_tensor()


def put(name: str, array: Array) -> None:
    tensor(name).set(array, paddle.CPUPlace())


def run_dense(program: Any) -> None:
    client = fleet.fleet._runtime_handle._worker
    grad, start = workloads.gradients("fc4096")[0][:DENSE_ROWS], np.array(tensor("w"))
    put("w@GRAD", grad)
    push = only(program, "send")
    probes = np.linspace(0, grad.size - 1, 100).astype(int)

    def pull() -> Array:
        client.pull_dense_params(paddle.static.global_scope(), 0, ["w"])
        return np.array([tensor("w")._get_float_element(int(index)) for index in probes])

    def one_round(step: int) -> None:
        push()
        client.client_flush()  # Or a lone push stays queued.
        want = start.flat[probes] - (step + 1) * workloads.LR * grad.flat[probes]
        while np.abs(pull() - want).max() > workloads.LR / 50:
            pass

    workloads.measure("fc4096", one_round)
    pull()
    want = start - workloads.PLANS["fc4096"].rounds * workloads.LR * grad
    np.testing.assert_allclose(np.array(tensor("w")), want, rtol=0, atol=workloads.LR / 50)


def run_sparse(program: Any, rows: str) -> None:
    client = fleet.fleet._runtime_handle._worker
    (grad,) = workloads.gradients("sparse")
    plan, batches = workloads.PLANS["sparse"], workloads.sparse_ids("sparse")
    lookup = only(program, "distributed_lookup_table")
    exchange = only(program, "distributed_lookup_table", "distributed_push_sparse")
    only(program, "fill_constant")()  # Paddle's show and click counters.

    def pull(ids: Array) -> Array:
        put("ids", ids[:, None])
        lookup()
        return np.array(tensor(rows))

    def pull_and_push(ids: Array, scaled_grad: Array) -> None:
        put("ids", ids[:, None])
        put(f"{rows}@GRAD", scaled_grad)  # The push multiplies it by the batch size, in place.
        exchange()

    for ids in np.arange(FILL).reshape(-1, workloads.BATCH):  # Rows exist only once pushed to.
        pull_and_push(ids % workloads.ROWS, np.zeros_like(grad))
    client.client_flush()
    start, scaled = pull(batches[-1]), grad / workloads.BATCH
    for step in turns.rounds(plan, statistics.mean):
        pull_and_push(batches[step], scaled)
        if (step + 1) % plan.rounds_per_turn in (plan.warm_up, 0):
            client.client_flush()

    # Queued pushes of one id may be merged, so replay only the rows that were pushed to once.
    once = np.bincount(np.concatenate(batches))[batches[-1]] == 1
    assert once.any()
    moved = start - pull(batches[-1])
    np.testing.assert_allclose(moved[once], workloads.LR * grad[once], rtol=0, atol=1e-6)
    assert (moved > 0).all()


def run_role(workload: str) -> None:
    paddle.enable_static()
    fleet.init()
    program, values = build(workload)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return
    paddle.static.Executor(paddle.CPUPlace()).run(paddle.static.default_startup_program())
    fleet.init_worker()
    turns.announce(paddle.__version__)
    run_sparse(program, values) if workload == "sparse" else run_dense(program)
    fleet.stop_worker()


def main() -> None:
    workload = workloads.parser(__doc__).parse_args().workload
    isolation.require_loopback_only()
    if "TRAINING_ROLE" in os.environ:
        run_role(workload)
        return
    port = workloads.free_port()
    env = {
        **os.environ,
        "PYTHONPATH": str(Path(__file__).resolve().parents[2]),
        "PADDLE_PSERVERS_IP_PORT_LIST": f"{workloads.HOST}:{port}",
        "PADDLE_TRAINER_ENDPOINTS": f"{workloads.HOST}:{workloads.free_port()}",
        "PADDLE_TRAINERS_NUM": "1",
        "PADDLE_TRAINER_ID": "0",
        "PADDLE_PORT": str(port),
        "POD_IP": workloads.HOST,
    }
    command = [sys.executable, "-m", "bench.peers.paddle_fleet", "--workload", workload]
    with tempfile.TemporaryDirectory() as folder:  # Paddle writes debug files where it runs.
        server = subprocess.Popen(
            command, env={**env, "TRAINING_ROLE": "PSERVER"}, cwd=folder, stdout=sys.stderr
        )
        try:
            trainer = subprocess.run(command, env={**env, "TRAINING_ROLE": "TRAINER"}, cwd=folder)
        finally:
            server.kill()
            server.wait()
    sys.exit(trainer.returncode)


if __name__ == "__main__":
    main()
