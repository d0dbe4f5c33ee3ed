"""The floor: a round's bytes go up and come back over a blocking socket, and nothing is updated."""

from __future__ import annotations

import multiprocessing
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench import workloads
from wire.sockets import tune

PIECE_BYTES = 1 << 20


def receive(sock: socket.socket, view: memoryview) -> None:
    if sock.recv_into(view, 0, socket.MSG_WAITALL) != len(view):
        raise ConnectionError("the other side closed the connection")


def echo(listener: socket.socket, nbytes: int, rounds: int) -> None:
    sock, _ = listener.accept()
    tune(sock)
    piece = memoryview(bytearray(PIECE_BYTES))
    for _ in range(rounds):
        for start in range(0, nbytes, PIECE_BYTES):
            receive(sock, view := piece[: nbytes - start])
            sock.sendall(view)


def main() -> None:
    workload = workloads.parser(__doc__).parse_args().workload
    up = np.concatenate([grad.ravel() for grad in workloads.gradients(workload)]).view(np.uint8)
    down = np.zeros_like(up)
    listener = socket.create_server((workloads.HOST, 0))
    server = multiprocessing.get_context("spawn").Process(
        target=echo, args=(listener, up.nbytes, workloads.PLANS[workload].rounds), daemon=True
    )
    server.start()
    with socket.create_connection(listener.getsockname()) as sock, ThreadPoolExecutor(1) as sender:
        tune(sock)

        def one_round(_: int) -> None:
            if up.nbytes > PIECE_BYTES:
                sender.submit(sock.sendall, up.data)
            else:
                sock.sendall(up.data)
            receive(sock, down.data)

        workloads.measure(workload, one_round)
    server.join()
    assert np.array_equal(up, down)


if __name__ == "__main__":
    main()
