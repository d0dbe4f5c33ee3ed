"""The jobs in `state-samples/`: their parameters, their gradients, and raw trainers for them.

The folders were written from these numbers, so none of them may change.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import aiops
from tests.support import RawClient, frame

FOLDER = Path(__file__).with_name("state-samples")
RANKS = 0, 1
STEPS = 4  # Every sample has finished these, so this is also the number of the open step.
TUNED_AT, TUNED_LR = 2, 0.05  # Of "w", in every mode but DiLoCo.
PROPOSED_LR = 0.25  # Of "b", in the open step of a sample that `tunes`.
FIRST_VALUE = 0.5  # Of the rows of all tables that are trained.
OUTER = {"lr": 0.7, "momentum": 0.9, "nesterov": True}
TIMEOUT = 600

# Shape, dtype, optimizer and its settings.
PARAMETERS = {
    "w": ((3, 2), "float32", "Adam", {"lr": 0.1}),
    "b": ((4,), "float32", "SGD", {"lr": 0.1, "momentum": 0.9}),
    "sparse": ((6, 2), "float32", "Adagrad", {"lr": 0.1}),
    "half": ((5,), "float16", "AdamW", {"lr": 0.1, "amsgrad": True}),
    "local": ((3,), "float32", "SGD", {"lr": 0.1}),
    "overflowing": ((2,), "float32", "SGD", {"lr": 8.0}),
}
# All have rows of two values, and Adagrad.
TABLE_LR = 0.1
TABLES = {
    "t": {},
    "refused": {},
    "rare": {"min_count": 3, "max_candidates": 64},
    "aging": {"ttl_steps": 3},
    "capped": {"max_rows": 4},
}
IDS_BY_SHARD = (
    [3, 4, 9223372036854775807, -9223372036854775808],
    [1, -3, -4],
)  # Those of "t", if there are two shards.


@dataclass(frozen=True)
class Sample:
    name: str
    names: tuple
    mode: object
    shards: int = 1
    tunes: bool = False

    def id_of(self, name):
        same_kind = [each for each in self.names if (each in TABLES) == (name in TABLES)]
        return same_kind.index(name) + 32768 * (name in TABLES)

    def owners_of(self, name):
        return range(self.shards) if name in TABLES else [self.id_of(name) % self.shards]


_USUAL = "w", "b", "sparse", "t"
_FAULTY = *_USUAL, "overflowing", "refused"
SAMPLES = {
    sample.name: sample
    for sample in [
        Sample("between-steps", (*_USUAL, "half"), aiops.Sync(), shards=2),
        Sample("diloco", ("local",), aiops.DiLoCo(every=2, outer=aiops.SGD(**OUTER))),
        Sample("one-committed", _USUAL, aiops.Sync(), tunes=True),
        Sample("skipped", ("w", "t"), aiops.Sync()),
        Sample("decided", _FAULTY, aiops.Sync(), tunes=True),
        Sample("clipped", _USUAL, aiops.Sync(max_grad_norm=0.5), shards=2),
        Sample("eager", _USUAL, aiops.Sync(eager=True)),
        Sample("tables", ("rare", "aging", "capped"), aiops.Sync()),
        Sample("async", _FAULTY, aiops.Async(staleness=8)),
    ]
}


def _numbers(shape, seed):
    """Multiples of 1/16 that float16 holds exactly. No library's random stream is for ever."""
    whole = (np.arange(np.prod(shape)) * 7 + seed * 11) % 31 - 15
    return (np.where(whole, whole, 16) / 16).reshape(shape).astype(np.float32)


def first_weights(name):
    shape, dtype, *_ = PARAMETERS[name]
    return _numbers(shape, len(name)).astype(dtype)


def gradient(name, step, rank):
    """The rows or ids, which are None if it is dense, and the values."""
    rows = {
        "sparse": [(step + rank) % 4, 4],
        "t": [ids[(step + rank) % 3] for ids in IDS_BY_SHARD] + [IDS_BY_SHARD[0][3]],
        "refused": [rank],
        # 1 is admitted early, 2 in the open step, and the others never.
        "rare": [1, 10 * step + 5] + [2] * (rank == 0 and step >= STEPS - 2),
        "aging": [10 * step + rank],
        "capped": [10 * step + rank],
    }.get(name)
    values = _numbers(PARAMETERS[name][0] if rows is None else (len(rows), 2), 2 * step + rank)
    if name == "overflowing" and step == STEPS:
        values[0] = 1e38
    return rows and np.array(rows), values


async def register(client, sample):
    arrays = {name: first_weights(name) for name in sample.names if name in PARAMETERS}
    for name in sample.names:
        if name in TABLES:
            init, optimizer = aiops.Uniform(FIRST_VALUE, FIRST_VALUE), aiops.Adagrad(lr=TABLE_LR)
            await client.create_table(name, 2, optimizer, init=init, seed=1, **TABLES[name])
        else:
            kind, settings = PARAMETERS[name][2:]
            await client.register(name, arrays[name], getattr(aiops, kind)(**settings))
    return arrays


async def train(client, sample, step):
    if step == TUNED_AT and "w" in sample.names:
        await client.set_hyperparameters("w", lr=TUNED_LR)
    for name in sample.names:
        rows, values = gradient(name, step, client.rank)
        await client.send_grad(name, values if rows is None else aiops.SelectedRows(rows, values))
    await client.step()


class Session(RawClient):
    """One that can be resumed."""

    received = 0

    def receive(self):
        self.received += 1
        return super().receive()

    def open(self, job, session):
        fields = {"versions": [1, 2], "features": ["resume"], "timeout": TIMEOUT}
        self.id = self.ask("hello", session=session, job=job, **fields)["server"]
        self.received = 0
        return self

    def resume(self, job, session, attempt, received):
        self._numbers = itertools.count(100 * attempt)
        fields = {"versions": [1, 2], "incarnation": "", "attempt": attempt, "received": received}
        self.ask("resume", job=job, session=session, **fields)
        self.received = received
        return self

    def confirm(self):
        self.sock.sendall(frame([self.received]))

    def until(self, key):
        """The fields of the next message that has this one. `skipped` has those before it."""
        self.skipped = []
        while key not in (message := self.receive())[1]:
            assert message[0] != "error", message
            self.skipped.append(message)
        return message[1]


class Trainer:
    """Takes the open step, a message at a time. It has a session for each shard."""

    def __init__(self, sample, rank, sessions):
        self.sample, self.rank, self.sessions, self.arbiter = sample, rank, sessions, sessions[0]
        scalable = isinstance(sample.mode, aiops.Sync) and not sample.mode.eager
        self.scale = 2.0 if scalable else 1.0

    def push(self, *names, part=slice(None), last=True):
        for name in names:
            rows, values = gradient(name, STEPS, self.rank)
            id, values = self.sample.id_of(name), values * np.float32(self.scale)
            for shard in self.sample.owners_of(name):
                send = self.sessions[shard].send
                if rows is None:
                    send("push", [values], param=id, block=0)
                elif name in PARAMETERS:
                    send("push_rows", [rows[part], values[part]], param=id, last=last)
                else:
                    own = np.isin(rows[part], IDS_BY_SHARD[shard]) | (self.sample.shards == 1)
                    ids = rows[part][own]
                    tensors = ids, np.ones_like(ids), values[part][own]
                    # `table` is for protocol 1, in which the samples were written.
                    send("push_ids", tensors, table=id, tables=[id], sizes=[len(ids)], last=last)

    def commit(self, shard=0, skip=False, **more):
        sample = self.sample
        names = [name for name in sample.names if shard in sample.owners_of(name)]
        dense = {name: gradient(name, STEPS, self.rank)[0] is None for name in names}
        sent = [[sample.id_of(name), int(dense[name]), 1 - dense[name]] for name in names]
        self.sessions[shard].send(
            "commit", step=STEPS, skip=skip, scale=self.scale, sent=sent, **more
        )
