"""Wrote `state-samples/`, by stopping real servers with SIGTERM. It is here as a record.

The samples stand for what users have on their disks, so never write them with later code. Run this
from the repository's root, against a checkout of commit eb8a769:

    PYTHONPATH=CHECKOUT/src:. python tests/server/persistence/write_samples.py
"""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import aiops
from tests.server.persistence.samples import (
    FOLDER,
    PROPOSED_LR,
    RANKS,
    SAMPLES,
    STEPS,
    TABLES,
    TIMEOUT,
    Session,
    Trainer,
    register,
    train,
)


class Stage:
    """A sample's servers, the arbiter first."""

    def __init__(self, sample, stack):
        self.sample, self.stack = sample, stack
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = sorted(self._start(scratch / str(each)) for each in range(sample.shards))
        self.ids, self.addresses, self.folders, self.processes = zip(*servers, strict=True)

    def _start(self, folder):
        # The memory is too little for `push_too_much()`, and a closed session stays.
        flags = ["--port", "0", "--max-memory", "2M", "--grace", "60", "--log-level", "error"]
        command = [sys.executable, "-P", "-m", "aiops.server", "--state-dir", folder, *flags]
        process = self.stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.stack.callback(process.kill)
        address = process.stdout.readline().split()[-1].decode()
        return json.loads((folder / "server.json").read_text())["id"], address, folder, process

    async def connect(self, **options):
        where = {"job": self.sample.name, "transport": "tcp", "dispatcher": "round_robin"}
        return await aiops.connect(list(self.addresses), timeout=TIMEOUT, **where, **options)

    def session(self, name, shard=0):
        session = self.stack.enter_context(Session(self.addresses[shard]))
        return session.open(self.sample.name, name)

    def application(self, rank, world_size, **more):
        mode = {"kind": type(self.sample.mode).__name__.lower(), **vars(self.sample.mode)}
        return {"servers": self.ids, "rank": rank, "world_size": world_size, "mode": mode, **more}

    def trainer(self, rank, world_size=2, name=None, **more):
        name = name or f"rank {rank}"
        sessions = [self.session(name, shard) for shard in range(self.sample.shards)]
        application = self.application(rank, world_size, **more)
        ticket = sessions[0].ask("join", **application)["ticket"]
        for session in sessions[1:]:
            session.ask("join", **application, ticket=ticket)
        for name in self.sample.names:
            found = sessions[0].ask("lookup", name=name)
            for shard in self.sample.owners_of(name):
                sessions[shard].ask(
                    "open_table" if name in TABLES else "bind", **found, draft=False
                )
        for session in sessions:
            session.confirm()
        return Trainer(self.sample, ticket["rank"], sessions)

    def stop_and_store(self):
        for process in self.processes:
            process.terminate()
        for shard, (process, folder) in enumerate(zip(self.processes, self.folders, strict=True)):
            assert process.wait() == 0
            identity = json.loads((folder / "server.json").read_text()) | {"boot": "an earlier one"}
            (folder / "server.json").write_text(json.dumps(identity) + "\n")
            target = FOLDER / self.sample.name / str(shard)
            shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.lock"))


def handled(*sessions):
    """Waits until the servers have handled all that these have sent."""
    for session in sessions:
        session.send("count_ids", table=32768)
        session.until("count")


def push_too_much(trainer):
    ids = np.arange(200_000)
    tensors = ids, np.ones_like(ids), np.ones((len(ids), 2), np.float32)
    trainer.arbiter.send("push_ids", tensors, table=trainer.sample.id_of("refused"), last=True)


def push_nan(trainer):
    tensors = np.array([1]), np.full((1, 2), np.nan, np.float32)
    trainer.arbiter.send("push_rows", tensors, param=trainer.sample.id_of("sparse"), last=True)


def propose(trainer):
    trainer.arbiter.send("tune", params=[trainer.sample.id_of("b")], values={"lr": PROPOSED_LR})


def one_committed(stage):
    """Rank 0 has committed, and has a draft that rank 1 waits for. Rank 2 has left."""
    first, second, third = (stage.trainer(rank, 3) for rank in range(3))
    third.arbiter.ask("leave")
    for trainer in first, second:
        trainer.arbiter.send("meet", name="", call="barrier()", root=None)
    for trainer in first, second:
        trainer.arbiter.until("ticket")
    spec = {"name": "draft", "shape": [2], "dtype": "f32", "optimizer": None}
    draft = first.arbiter.ask("declare", **spec, dispatcher="balanced")
    first.arbiter.ask("bind", **draft)
    second.arbiter.send("declare", **spec, dispatcher="balanced")
    propose(first)
    first.push(*stage.sample.names)
    first.commit()
    second.push("w")
    second.push("sparse", "t", part=slice(1), last=False)
    second.arbiter.send("pull_ids", [np.array([77])], table=32768, after=STEPS)
    handled(first.arbiter, second.arbiter)


def skipped(stage):
    """Rank 0 has voted to skip its last step, a reader pauses the job, and rank 1 was replaced."""
    first = stage.trainer(0, min_trainers=2)
    stage.trainer(1, name="replaced", min_trainers=2).arbiter.sock.close()
    handled(first.arbiter)
    second = stage.trainer(1, min_trainers=2)
    again = stage.stack.enter_context(Session(stage.addresses[0]))
    again.resume(stage.sample.name, "rank 1", 1, second.arbiter.received)
    first.push(*stage.sample.names)
    first.commit(skip=True, leaving=True)
    reader = stage.session("reader")
    reader.ask("observe", servers=stage.ids)
    reader.send("hold", round=None)
    reader.until("clean")
    handled(first.arbiter, again)


def decided(stage):
    """Both have committed, but "b" and the end of "t" are outstanding. Rank 2 waits to join."""
    first, second = map(stage.trainer, RANKS)
    propose(first)
    first.push(*stage.sample.names)
    second.push("w", "overflowing")
    second.push("t", part=slice(1), last=False)
    push_nan(second)
    push_too_much(second)
    first.commit()
    second.commit()
    handled(first.arbiter, second.arbiter)
    (joiner := stage.session("rank 2")).send("join", **stage.application(2, 3))
    handled(joiner)


def clipped(stage):
    """Both shards have added everything up, and wait for the norm."""
    trainers = [stage.trainer(rank) for rank in RANKS]
    for trainer in trainers:
        trainer.push(*stage.sample.names)
        trainer.commit()
    for trainer in trainers:
        trainer.commit(1, verdict=trainer.arbiter.until("members"))
    for trainer in trainers:
        for session in trainer.sessions:
            session.until("squared")


def eager(stage):
    """Only "w" and "sparse" are applied. Rank 0 lost its connection before it heard of that."""
    first, second = map(stage.trainer, RANKS)
    first.push(*stage.sample.names)
    handled(first.arbiter)
    first.arbiter.sock.close()
    handled(second.arbiter)
    second.push("w", "sparse")
    handled(second.arbiter)
    handled(second.arbiter)  # The work follows the read.


def tables(stage):
    """Rank 0 has committed, and rank 1 has pushed to one table."""
    first, second = map(stage.trainer, RANKS)
    first.push(*stage.sample.names)
    first.commit()
    second.push("rare")
    handled(first.arbiter, second.arbiter)


def asynchronous(stage):
    """Rank 0 waits for a guest, who has faults to hear of and half a push. Neither is refreshed."""
    first, guest = stage.trainer(0, 1), stage.trainer(None, 0, name="rank 1")
    first.push("w", "b", "sparse", "t")
    first.arbiter.ask("advance", clock=STEPS + 1)
    first.arbiter.send("await_slowest", clock=STEPS + 1)
    handled(first.arbiter)
    guest.push("overflowing")
    push_nan(guest)
    push_too_much(guest)
    guest.push("t", part=slice(1), last=False)
    handled(guest.arbiter)


OPEN_STEPS = {
    "one-committed": one_committed,
    "skipped": skipped,
    "decided": decided,
    "clipped": clipped,
    "eager": eager,
    "tables": tables,
    "async": asynchronous,
}


async def write(sample):
    with contextlib.ExitStack() as stack:
        stage = Stage(sample, stack)
        clients = [await stage.connect(rank=r, world_size=2, mode=sample.mode) for r in RANKS]
        for client in clients:
            await register(client, sample)
        for step in range(STEPS):
            if isinstance(sample.mode, aiops.Async):
                for client in clients:
                    await train(client, sample, step)
                    await client.flush()
            else:
                await asyncio.gather(*(train(client, sample, step) for client in clients))
        if sample.name == "between-steps":
            await clients[0].create_table("defaults", 3)
        if sample.name in OPEN_STEPS:
            for client in clients:
                await client.close()
            OPEN_STEPS[sample.name](stage)
        stage.stop_and_store()
        for client in clients:  # Leaving in good order would wait for the servers.
            await client.__aexit__(RuntimeError, RuntimeError(), None)


if __name__ == "__main__":
    assert Path(aiops.__file__).parents[1].name == "src", "this is not the aiops of eb8a769"
    FOLDER.mkdir()
    (FOLDER / ".gitattributes").write_text("* -text\n")
    for each in SAMPLES.values():
        asyncio.run(write(each))
