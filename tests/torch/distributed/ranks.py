"""Three processes that run a test's function. They fork from one that has imported torch, so
replacing one that a test has killed is quick."""

import contextlib
import multiprocessing
import os
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

import aiops.torch  # noqa: F401

SIZE = 3
DIED = "died"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["aiops.torch", "pytest", "torch._dynamo", "torch.distributed.checkpoint"]
)


def _serve(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*(deprecated|torch.jit)")
    with contextlib.suppress(EOFError):
        while True:
            function, args, servers, setup = pipe.recv()
            os.environ["AIOPS_SERVERS"] = servers
            try:
                if setup["init_method"] is not None:
                    dist.init_process_group("aiops", world_size=SIZE, **setup)
                try:
                    result = function(setup["rank"], *args)
                finally:
                    if dist.is_initialized():
                        dist.destroy_process_group()
                pipe.send((result, None))
            except SystemExit:
                raise
            except BaseException:
                pipe.send((None, f"rank {setup['rank']}: {traceback.format_exc()}"))


class Ranks:
    def __init__(self):
        self.servers = self.store = None
        self._workers = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in list(self._workers):
            self._end(rank)

    def run(self, function, *args, init=True, timeout=25):
        """Returns each rank's `function(rank, *args)`, or DIED."""
        for rank in range(SIZE):
            if rank not in self._workers:
                pipe, theirs = _context.Pipe()
                process = _context.Process(target=_serve, args=(theirs,))
                process.start()
                theirs.close()
                self._workers[rank] = process, pipe
            setup = {
                "init_method": f"file://{self.store}" if init else None,
                "rank": rank,
                "timeout": timedelta(seconds=timeout),
            }
            self._workers[rank][1].send((function, args, self.servers, setup))
        results, errors = zip(*map(self._outcome, range(SIZE)), strict=True)
        assert not any(errors), "\n".join(filter(None, errors))
        return list(results)

    def _outcome(self, rank):
        pipe = self._workers[rank][1]
        try:
            if pipe.poll(40):
                return pipe.recv()
            outcome = None, f"rank {rank} hangs"
        except (EOFError, ConnectionError):
            outcome = DIED, None
        self._end(rank)
        return outcome

    def _end(self, rank):
        process, pipe = self._workers.pop(rank)
        pipe.close()
        process.kill()
        process.join()


def values(rank, shape=(5, 3), dtype=torch.float32, salt=0):
    """Small whole numbers, whose sums and products are exact in every dtype and order."""
    generator = torch.Generator().manual_seed(100 * salt + rank)
    whole = torch.randint(1, 5, (2, *shape), generator=generator)
    if dtype == torch.bool:
        return whole[0] > 2
    return torch.complex(*whole.float()).to(dtype) if dtype.is_complex else whole[0].to(dtype)


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def like_gloo(call, *variants):
    """Compares `call(group, *variant)` on the default group and on one of Gloo."""
    gloo = dist.new_group(backend="gloo")
    for variant in variants or [()]:
        try:
            same(call(None, *variant), call(gloo, *variant))
        except Exception as error:
            error.add_note(f"in {call.__name__}{variant}")
            raise
    dist.barrier()
