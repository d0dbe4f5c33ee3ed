"""Three real shards, their clients and a clock, with faults that a seed chooses."""

import itertools
import logging
from collections import Counter
from random import Random
from unittest import mock

import numpy as np

from aiops import Async, Sync
from aiops.server.job.shard import Shard
from aiops.server.store import slices
from aiops.server.store.memory import Memory
from tests.simulation import audit
from tests.simulation.clients import (
    COLUMNS,
    HEIGHT,
    ROWS,
    ROWS_PER_BLOCK,
    Saver,
    Trainer,
    owners_of_ids,
)
from tests.simulation.network import TIMEOUT, Wire
from tests.simulation.restart import restarted

MODES = {
    "plain": Sync(),
    "clipped": Sync(max_grad_norm=6.0),
    "eager": Sync(eager=True),
    "async": Async(),
    "stale": Async(staleness=1),
}
_STEPS = 4
_CLIENTS_MAX = 10
_HUNG_AFTER = 30 * TIMEOUT


def simulate(seed, trace=lambda *_: None, kind=None):
    """Raises if a promise is broken, and else returns a count of what happened."""
    with (
        mock.patch("aiops.protocol.placement.BLOCK_BYTES", ROWS_PER_BLOCK * COLUMNS * 4),
        mock.patch("aiops.server.job.job.TURN_BYTES", 1),  # Anything may come between two blocks.
        mock.patch.object(slices, "SLICE_BYTES", 1 if seed % 2 else slices.SLICE_BYTES),  # Or rows.
        mock.patch.object(logging.getLogger("aiops.server"), "disabled", True),
    ):
        world = (kind or World)(seed, trace)
        try:
            world.run()
        except Exception as error:
            error.add_note(f"to replay: python -m tests.simulation {world.option}--trace {seed}")
            raise
    return world.seen


class World:
    option = ""  # Of the command that runs it.
    timeout = TIMEOUT
    names = tuple(ROWS)  # Of the model's parts.
    is_noisy = reduces = False

    def __init__(self, seed, trace, size=3):
        self.ids, self.owners = [*"abcdef"[:size]], owners_of_ids(size)
        self.random, self.trace, self.now = Random(seed), trace, 0.0
        name = [*MODES][seed % len(MODES)]
        self.mode, self.seen, self.disturbed = MODES[name], Counter([name]), False
        self.world_size = self.random.choice((1, 2, 2, 3, 3))
        self.min_trainers = min(self.random.choice((1, 1, 1, 2)), self.world_size)
        self.dispatcher = self.random.choice(("balanced", "round_robin", "hash"))
        self.clients, self.wires, self.busy, self.due = [], [], set(), []
        self.steps, self.views, self.verdicts = [], [], {}
        self._faults = [self.kill, self.kill, self.kill_all, self.cut, self.stall, self.stall]
        self._faults += [self.replace, self.grow, self.save, self.save, self.restart]
        self._faults_left = self.random.choice((0, 1, 2, 3, 5))
        self._early_rate = self.random.choice((0, 0.003, 0.003, 0.03))  # While they register.
        self._calm = False

    def connect(self, client, index):
        return Wire(self, client, index)

    def random_of(self, rank):
        return self.random

    def column_for(self, trainer):
        return len(self.steps)

    def steps_of(self, rank):
        return self.random.choice((_STEPS, _STEPS, _STEPS, _STEPS - 2))

    def found(self):
        self.shards = [Shard(Memory(1 << 30)) for _ in self.ids]
        for shard, id in zip(self.shards, self.ids, strict=True):
            shard.id = id

    def run(self):
        self.found()
        for rank in range(self.world_size):
            self.start(rank)
        self.run_until_quiet()
        # Whatever has happened, a new trainer can take a step, and so reads the final weights.
        self._calm = True
        self.enter(last := Trainer(self, 0, 1, 0))
        self.run_until_quiet()
        assert last.error is None, f"the job is of no use any more: {last.error}"
        audit.check(self, last.replica)
        for shard in self.shards:
            shard.delete(shard.jobs["job"])
            assert shard.memory.used_bytes == 0, "memory is still charged after the job's deletion"

    def run_until_quiet(self):
        random, deadline = self.random, self.now + _HUNG_AFTER
        for _ in range(100_000):
            if not self.wires and not self.due and not self.busy:
                return
            if events := self.events():
                weights = list(itertools.accumulate(event[0] for event in events))
                _, act, target = random.choices(events, cum_weights=weights)[0]
                act(target)
                rate = 0.012 if self.steps else self._early_rate
                if self._faults_left and not self._calm and random.random() < rate:
                    self.inject()
            elif self.now < deadline:
                self.tick()
            else:
                break
        raise AssertionError(f"a hang of {[each for each in self.clients if each.alive]}")

    def events(self):
        events = [(10, self.work, index) for index in sorted(self.busy)]
        for wire in self.wires:
            if wire.stalled_until > self.now:
                continue
            if wire.has_upward:
                events.append((wire.speeds[0], self.up, wire))
            elif wire.ends_at <= self.now:
                events.append((wire.speeds[0], self.end, wire))
            if not wire.broken and wire.outbox:
                events.append((wire.speeds[1], self.down, wire))
        return events

    def up(self, wire):
        wire.carry_up()
        while wire.has_upward and self.random.random() < 0.4:  # Several in one read.
            wire.carry_up()
        self.work(wire.index)

    def down(self, wire):
        wire.carry_down()

    def end(self, wire):
        self.trace(self.now, wire.client, f"is gone from shard {wire.index}")
        self.wires.remove(wire)
        wire.end()
        self.work(wire.index)

    def work(self, index):
        self.busy.discard(index)
        if (job := self.shards[index].jobs.get("job")) is not None:
            if index == 0 and (verdict := job.arbiter.last_verdict) is not None:
                self.verdicts[verdict.step] = verdict
            if job.work():
                self.busy.add(index)

    def tick(self):
        self.now += 1
        for index, shard in enumerate(self.shards):
            if (job := shard.jobs.get("job")) is not None and (job.roster or job.pauses):
                job.expire(self.now)
                self.work(index)
        due, self.due = self.due, []
        for when, act in due:
            act() if when <= self.now else self.due.append((when, act))
        for client in self.clients:
            if client.alive and not client.harmed:
                silent = [
                    shard for shard in client.silent_shards() if not client.wires[shard].outbox
                ]
                assert not silent, f"a hang: shards {silent} leave {client} without a word"

    def trainers(self):
        return [each for each in self.clients if each.alive and isinstance(each, Trainer)]

    def column_of(self, step):
        matrix = np.zeros((HEIGHT, COLUMNS))
        matrix[:, step.column] = step.gradient
        return matrix

    def enter(self, client):
        self.clients.append(client)
        self.wires += client.wires
        client.resume()

    def start(self, rank):
        if len(self.clients) < _CLIENTS_MAX:
            for old in self.trainers():
                old.harmed |= old.rank == rank
            steps = self.steps_of(rank)
            # Of two that join at once, either may be replaced, even by one that has died.
            joining = [wire.client for wire in self.wires if not wire.has_joined]
            self.enter(new := Trainer(self, rank, max(self.world_size, rank + 1), steps))
            new.harmed = any(isinstance(old, Trainer) and old.rank == rank for old in joining)

    def stopped(self, client):
        self.trace(self.now, client, f"stops: {client.error}")
        if client.error is None or client.leaving:
            return
        self.seen[client.error["code"]] += 1
        audit.check_error(self, client)
        if isinstance(client, Trainer) and not self._calm and self.random.random() < 0.6:
            if delay := self.random.choice((0, 0, 1, 5, TIMEOUT + 5)):
                self.due.append((self.now + delay, lambda: self.start(client.rank)))
            else:
                self.start(client.rank)

    def inject(self):
        if living := [each for each in self.clients if each.alive]:
            self._faults_left -= 1
            fault, client = self.random.choice(self._faults), self.random.choice(living)
            self.trace(self.now, client, f"FAULT: {fault.__name__}")
            self.seen[fault.__name__] += 1
            self.disturbed |= fault not in (self.save, self.restart)
            fault(client)

    def kill(self, client):
        """Its host may go with it, and then only the silence tells."""
        client.harmed = True
        delays = self.random.choice(((0,), (0, 0, 1, 3), (TIMEOUT + 2, TIMEOUT + 3)))
        client.stop({"code": "killed", "message": ""}, delays)

    def kill_all(self, _):
        for trainer in self.trainers():
            self.kill(trainer)

    def cut(self, client):
        """One connection breaks for good, and each side finds out in its own time."""
        client.harmed = True
        self.random.choice(client.wires).sever(self.random.choice((0, 3)))
        lost = {"code": "connection_lost", "message": ""}
        self.due.append((self.now + self.random.choice((1, 5, TIMEOUT)), lambda: client.stop(lost)))

    def stall(self, client):
        """To the server's logic, a connection that breaks and is resumed is just this."""
        seconds = self.random.choice((1, 2, TIMEOUT - 1, TIMEOUT + 2, 2.5 * TIMEOUT))
        client.harmed |= seconds > 2
        for wire in self.random.sample(client.wires, self.random.choice((1, 1, 3))):
            wire.stalled_until = self.now + seconds

    def replace(self, client):
        if isinstance(client, Trainer):
            self.start(client.rank)

    def grow(self, _):
        self.start(self.world_size)

    def restart(self, _):
        index = self.random.randrange(len(self.ids))
        if "job" in self.shards[index].jobs:
            wires = [wire for wire in self.wires if wire.index == index]
            self.shards[index] = restarted(self.shards[index], wires, self.now)
            self.work(index)

    def save(self, _):
        if ready := [each for each in self.clients if isinstance(each, Trainer) and each.ready]:
            self.enter(Saver(self, ready[0]))
