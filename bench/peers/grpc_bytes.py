"""A parameter server on grpcio: raw bytes, no protobuf, one long-lived two-way stream."""

from __future__ import annotations

import multiprocessing
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import grpc  # type: ignore[import, unused-ignore]
import numpy as np

from bench import turns, workloads
from bench.workloads import Array

OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
Send = Callable[[list[Array]], None]


def chunks(arrays: list[Array], mib: float) -> list[list[Array]]:
    """Cut and group the arrays into messages of `mib` MiB, as flat views; 0 means one message."""
    limit = int(mib * workloads.MIB) // 4 or sum(array.size for array in arrays)
    result: list[list[Array]] = []
    room = 0
    for array in arrays:
        rest = array.reshape(-1)
        while rest.size:
            if not room:
                result.append([])
                room = limit
            piece, rest = rest[:room], rest[room:]
            result[-1].append(piece)
            room -= piece.size
    return result


def split(message: bytes, like: list[Array]) -> Iterator[Array]:
    offset = 0
    for piece in like:
        yield np.frombuffer(message, np.float32, piece.size, offset)
        offset += piece.nbytes


def serve(workload: str, chunk_mib: float, parent: Connection) -> None:
    import torch

    from bench.peers.store import Store

    store = Store(workload)

    def dense(requests: Iterator[bytes], _: grpc.ServicerContext) -> Iterator[bytes]:
        plan = chunks([param.numpy() for param in store.params], chunk_mib)
        tensors = [list(map(torch.from_numpy, pieces)) for pieces in plan]
        for count, request in enumerate(requests):
            index = count % len(plan)
            for param, grad in zip(tensors[index], split(request, plan[index]), strict=True):
                param.add_(torch.from_numpy(grad), alpha=-workloads.LR)
            yield b"".join(piece.data for piece in plan[index])

    def sparse(requests: Iterator[bytes], _: grpc.ServicerContext) -> Iterator[bytes]:
        for request in requests:  # Ids alone are a pull; ids and then gradients are a push.
            ids = torch.from_numpy(np.frombuffer(request, np.int64, workloads.BATCH))
            if len(request) == ids.nbytes:
                yield store.pull(ids).numpy().tobytes()
            else:
                grad = np.frombuffer(request, np.float32, offset=ids.nbytes)
                store.adagrad(ids, torch.from_numpy(grad).view(-1, workloads.DIM))
                yield b"ok"

    method = grpc.stream_stream_rpc_method_handler(sparse if workload == "sparse" else dense)
    handler = grpc.method_handlers_generic_handler("ps", {"Rounds": method})
    server = grpc.server(ThreadPoolExecutor(1), [handler], options=OPTIONS)
    port = server.add_insecure_port(f"{workloads.HOST}:0")
    server.start()
    parent.send(port)
    parent.recv()
    server.stop(1).wait()


def run_dense(send: Send, replies: Iterator[bytes], workload: str, mib: float) -> None:
    fresh = workloads.initial(workload)
    outgoing, incoming = chunks(workloads.gradients(workload), mib), chunks(fresh, mib)

    def one_round(_: int) -> None:
        for pieces in outgoing:
            send(pieces)
        for pieces in incoming:
            for piece, values in zip(pieces, split(next(replies), pieces), strict=True):
                piece[:] = values

    workloads.measure(workload, one_round)
    workloads.check_dense(workload, fresh)


def run_sparse(send: Send, replies: Iterator[bytes]) -> None:
    (grad,), ids = workloads.gradients("sparse"), workloads.sparse_ids("sparse")

    def pull(batch: Array) -> Array:
        send([batch])
        return np.frombuffer(next(replies), np.float32).reshape(-1, workloads.DIM)

    def one_round(step: int) -> None:
        pull(ids[step])
        send([ids[step], grad])
        next(replies)

    workloads.measure("sparse", one_round)
    workloads.check_sparse("sparse", pull)


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--chunk-mib", type=float, default=1, help="0: one message per round")
    args = parser.parse_args()
    turns.announce(grpc.__version__)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(
        target=serve, args=(args.workload, args.chunk_mib, theirs), daemon=True
    )
    server.start()
    theirs.close()
    with grpc.insecure_channel(f"ipv4:{workloads.HOST}:{ours.recv()}", OPTIONS) as channel:
        outbox: queue.SimpleQueue[list[Array] | None] = queue.SimpleQueue()
        replies = channel.stream_stream("/ps/Rounds", b"".join)(iter(outbox.get, None))
        if args.workload == "sparse":
            run_sparse(outbox.put, replies)
        else:
            run_dense(outbox.put, replies, args.workload, args.chunk_mib)
        outbox.put(None)
        assert not list(replies)
    ours.send("stop")
    server.join()


if __name__ == "__main__":
    main()
