"""Trainers and savers that follow docs/reference/protocol.md, and note down what they send and see.

Each step of each trainer has a column of its own in every parameter. So the weights tell whose
gradient was applied where, how often, and with what factor.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from aiops import SGD, Async, Zeros
from aiops.client.commit import Commit
from aiops.kernels import routing
from aiops.protocol import UNSOLICITED, modes
from aiops.protocol.placement import Placement
from aiops.protocol.spec import FLOAT32, Spec
from aiops.protocol.tables import TableSpec
from tests.simulation.network import Call, Client

COLUMNS = 64
ROWS_PER_BLOCK = 2
# Seen as one matrix: a parameter of three blocks, one of a single block, and a table.
ROWS = {"wide": range(6), "small": range(6, 8), "table": range(8, 14)}
HEIGHT = 14
SPECS = [Spec(name, (len(ROWS[name]), COLUMNS), FLOAT32, SGD(lr=1)) for name in ("wide", "small")]
TABLE = TableSpec("table", COLUMNS, SGD(lr=1), Zeros())
IDS = np.array(ROWS["table"])
# All trainers share this column, with values that round, so that the order of a sum shows there.
NOISE = COLUMNS - 1


@functools.cache
def owners_of_ids(shards):
    return routing.shards_of(IDS, shards)


@dataclass(eq=False)
class Step:
    """One trainer's, with the `gradient` that it has for each row in its column."""

    member: int
    rank: int
    round: int
    column: int
    first: bool
    seniority: int
    gradient: np.ndarray = field(default_factory=lambda: np.zeros(HEIGHT))
    lr: float | None = None
    skip: bool = False
    committed: bool = False
    answers: list | None = None


class Trainer(Client):
    def __init__(self, world, rank, world_size, last_clock):
        super().__init__(world)
        self.rank, self.world_size, self.last_clock = rank, world_size, last_clock
        self.random = world.random_of(rank)
        self.replica = np.zeros((HEIGHT, COLUMNS), FLOAT32)
        self.placements, self.ids = {}, {}
        self.ready, self.landed = False, Counter()  # This round's blocks, by shard and parameter.

    def __repr__(self):
        return f"trainer {self.world.clients.index(self)} of rank {self.rank}"

    def run(self):
        yield from self.greet()
        yield from self.join()
        for spec in SPECS:
            if spec.name in self.world.names:
                yield from self.register(spec)
        if "table" in self.world.names:
            table = yield from self.ask_arbiter("declare_table", TABLE.to_fields())
            yield from self.ask(self.shards, "open_table", table)
            self.ids["table"] = table["table"]
        self.ready = first = True
        while first or self.clock < self.last_clock:
            step = Step(
                self.member,
                self.rank,
                self.round,
                self.world.column_for(self),
                first,
                self.seniority,
            )
            self.world.steps.append(step)
            if self.world.reduces:
                yield from self.reduce()
            asynchronous = isinstance(self.world.mode, Async)
            yield from self.step_alone(step) if asynchronous else self.step_in_round(step)
            first = False
        self.leaving = True
        yield from self.ask(self.shards, "leave", {})

    def join(self):
        wish = {
            "servers": self.world.ids,
            "rank": self.rank,
            "world_size": self.world_size,
            "min_trainers": min(self.world.min_trainers, self.world_size),
            "mode": modes.to_fields(self.world.mode),
        }
        ticket = (yield from self.ask_arbiter("join", wish))["ticket"]
        self.member, self.round, self.clock = ticket["member"], ticket["step"], ticket["clock"]
        self.seniority = ticket["seniority"]
        yield from self.ask(self.shards[1:], "join", {**wish, "ticket": ticket})

    def register(self, spec):
        wish = {**spec.to_fields(), "dispatcher": self.world.dispatcher}
        answer = yield from self.ask_arbiter("declare", wish)
        placement = Placement.from_fields(answer, len(self.shards))
        self.placements[placement.id], self.ids[spec.name] = placement, placement.id
        yield from self.ask(placement.blocks_by_shard, "bind", answer)
        if not answer["draft"]:
            yield from self.ask(placement.blocks_by_shard, "pull", {"param": placement.id})
            return
        call, zeros = Call(), np.zeros(ROWS_PER_BLOCK * COLUMNS, FLOAT32)
        for block, shard in enumerate(placement.shards):
            fields = {"param": placement.id, "block": block, "draft": True}
            self.send(shard, "assign", fields, [zeros], call=call, bulk=True)
        yield from self.wait(call)
        yield from self.ask_arbiter("publish", {"param": placement.id})

    def install(self, shard, message):
        if message.op == "values":
            rows = ROWS_PER_BLOCK * message.fields["block"] + np.arange(ROWS_PER_BLOCK)
        else:
            rows = message.tensors[0]
        first = ROWS[self.placements[message.fields["param"]].spec.name].start
        self.replica[first + rows] = message.tensors[-1].reshape(-1, COLUMNS)
        if message.request == UNSOLICITED and message.op == "values":
            self.landed[shard, message.fields["param"]] += 1
            self.resume()

    def reduce(self):
        meeting = yield from self.ask_arbiter("meet", {"name": "x", "call": "sum"})
        fields = {"ticket": meeting["ticket"], "members": meeting["members"], "op": "sum"}
        call, terms = Call(), np.arange(1.0, 4.0) * meeting["ticket"] + 1
        for chunk in range(2):
            shard = (meeting["ticket"] + chunk) % len(self.shards)
            tensors = [terms * 2**self.rank]
            self.send(shard, "reduce", {**fields, "chunk": chunk}, tensors, call=call, bulk=True)
        expected = terms * sum(2**rank for rank in meeting["ranks"])
        for answer in (yield from self.wait(call)).answers.values():
            assert (answer.tensors[0] == expected).all(), f"{self} got a wrong sum"

    def step_in_round(self, step):
        world, random, eager = self.world, self.random, self.world.mode.eager
        if not eager and random.random() < 0.15:
            step.lr = random.choice((0.5, 2.0, 3.0))
            for shard in self.shards:
                tuning = {"params": [*self.ids.values()], "values": {"lr": step.lr}}
                self.send(shard, "tune", tuning)
        sent = {name: [id, 0, 0] for name, id in self.ids.items()}
        for name in self.two_names() if eager else random.choices(world.names, k=len(sent) + 1):
            sent[name][self.push(step, name)] += 1
            if random.random() < 0.3:  # Backward takes a while.
                yield from self.ask([random.choice(self.shards)], "lift", {})
            if not eager and random.random() < 0.1:
                self.discard(step, name)
                sent[name][1:] = 0, 0
        step.skip = not eager and random.random() < 0.08
        scale = 1.0 if eager else random.choice((1.0, 1.0, 4.0))
        step.gradient /= scale
        commit = {"step": self.round, "clock": self.clock + 1, "skip": step.skip, "scale": scale}

        def sent_to(shard):
            return [n for name, n in sent.items() if any(n[1:]) and shard in self.owners(name)]

        prefetch = self.pull_table(after=self.round) if random.random() < 0.5 else None
        call, step.committed = Call(), True
        if early := step.column % 3 > 0 and bool(self.placements):
            commit["early"] = True
        call.commit = Commit([{**commit, "sent": sent_to(s)} for s in self.shards])
        self.send(0, "commit", call.commit.by_shard[0], call=call)
        if early:
            placement = [*self.placements.values()][step.column % len(self.placements)]
            rows = ROWS[placement.spec.name]
            yield from self.wait(call, lambda: self.is_whole(call, placement))
            seen = self.replica[rows]
        yield from self.wait(call)
        assert not early or (seen == self.replica[rows]).all(), f"{self} took a replica for whole"
        self.landed.clear()
        step.answers = [answer.fields for answer in call.answers.values()]
        yield from self.install_table(prefetch or self.pull_table())
        self.round, self.clock = self.round + 1, self.clock + 1
        world.views.append((self, self.round, self.replica.copy()))

    def is_whole(self, call, placement):
        return not any(
            call.commit.may_send(shard, placement.id, self.landed[shard, placement.id])
            for shard in placement.blocks_by_shard.keys() - call.answers.keys()
        )

    def step_alone(self, step):
        world = self.world
        for name in self.two_names():
            self.push(step, name)
        self.clock, step.committed = self.clock + 1, True
        call = yield from self.ask(self.shards[1:], "advance", {"clock": self.clock}, bulk=True)
        yield from self.ask_arbiter("advance", {"clock": self.clock}, bulk=True)
        step.answers = [answer.fields for answer in call.answers.values()]
        if (staleness := world.mode.staleness) is not None and self.clock > staleness:
            team = [each for each in world.trainers() if each.ready]
            yield from self.ask_arbiter("await_slowest", {"clock": self.clock - staleness})
            for other in team:
                gone = other.leaving or other.harmed or not other.wires[0].open
                assert gone or other.clock >= self.clock - staleness, f"{self} outran {other}"
        known = sum(world.column_of(each) for each in world.steps if each.answers)
        yield from self.ask(
            self.shards if self.placements else (), "refresh", {"params": [*self.placements]}
        )
        yield from self.install_table(self.pull_table())
        assert self.replica[known != 0].all(), f"{self} lacks an update that was confirmed"
        world.views.append((self, None, self.replica.copy()))

    def two_names(self):
        return self.random.sample(self.world.names, min(2, len(self.world.names)))

    def owners(self, name):
        return self.shards if name == "table" else self.placements[self.ids[name]].blocks_by_shard

    def push(self, step, name):
        """Returns the place of its kind in a commit's entry."""
        random, id, span = self.random, self.ids[name], ROWS[name]
        dense = name != "table" and random.random() < 0.6
        rows = np.array(span if dense else random.choices(span, k=random.randint(0, 3)), np.int64)
        values = np.zeros((len(rows), COLUMNS), FLOAT32)
        values[:, step.column] = amount = random.choice((1, 5, 7))
        if self.world.is_noisy:
            values[:, NOISE] = random.random() / 1000
        np.add.at(step.gradient, rows, amount)
        if dense:
            for block, shard in enumerate(self.placements[id].shards):
                fields, part = {"param": id, "block": block}, values[:ROWS_PER_BLOCK].ravel()
                self.send(shard, "push", fields, [part], bulk=True, tag=(id, block))
            return 1
        if name == "table":
            op, owners = "push_ids", self.world.owners[rows - span.start]
        else:
            op, rows = "push_rows", rows - span.start
            owners = self.placements[id].owners[rows // ROWS_PER_BLOCK]
        for shard in self.owners(name):
            own = np.flatnonzero(owners == shard)
            for part, last in (
                [(own[:1], False), (own[1:], True)] if len(own) > 1 else [(own, True)]
            ):
                counts = [np.ones(len(part), np.int64)] if name == "table" else []
                tensors = [rows[part], *counts, values[part].ravel()]
                named = {"tables": [id], "sizes": [len(part)]} if counts else {"param": id}
                self.send(shard, op, {**named, "last": last}, tensors, bulk=True, tag=(id, None))
        return 2

    def discard(self, step, name):
        id, step.gradient[ROWS[name]] = self.ids[name], 0
        for shard in self.owners(name):
            wire = self.wires[shard]
            wire.bulk = [each for each in wire.bulk if each.tag[0] != id]
            self.send(shard, "discard", {"param": id})

    def pull_table(self, after=None):
        call = Call()
        for shard in self.shards if "table" in self.ids else ():
            ids = IDS[shard == self.world.owners]
            fields = {"tables": [self.ids["table"]], "sizes": [len(ids)], "after": after}
            self.send(shard, "pull_ids", fields, [ids], call=call)
        return call

    def install_table(self, call):
        for shard, answer in (yield from self.wait(call)).answers.items():
            self.replica[IDS[shard == self.world.owners]] = answer.tensors[0].reshape(-1, COLUMNS)


class Saver(Client):
    """Reads everything that `trainer` has registered, under a hold."""

    def __init__(self, world, trainer):
        super().__init__(world)
        self.trainer = trainer

    def __repr__(self):
        return f"saver {self.world.clients.index(self)}"

    def run(self):
        yield from self.greet()
        yield from self.ask(self.shards, "observe", {"servers": self.world.ids})
        round, saved = (yield from self.hold()), np.zeros((HEIGHT, COLUMNS), FLOAT32)
        for id, placement in self.trainer.placements.items():
            for block, shard in enumerate(placement.shards):
                call = yield from self.ask([shard], "save_block", {"param": id, "block": block})
                first = ROWS[placement.spec.name].start + block * ROWS_PER_BLOCK
                saved[first : first + ROWS_PER_BLOCK] = call.news[0].tensors[0].reshape(-1, COLUMNS)
        table = {"table": self.trainer.ids.get("table"), "cursor": 0}
        call = yield from self.ask(self.shards if table["table"] else (), "save_rows", table)
        for piece in call.news:
            saved[piece.tensors[0]] = piece.tensors[1].reshape(-1, COLUMNS)
        lifted = yield from self.ask(self.shards, "lift", {})
        if all(answer.fields["held"] for answer in lifted.answers.values()):
            asynchronous, self.steps_begun = isinstance(self.world.mode, Async), {*self.world.steps}
            self.world.views.append((self, None if asynchronous else round, saved))

    def hold(self):
        first = yield from self.ask([0], "hold", {"round": None})
        round, verdict = first.answers[0].fields["round"], first.news and first.news[0].fields
        others = yield from self.ask(
            self.shards[1:], "hold", {"round": round, "verdict": verdict or None}
        )
        if all(each.fields["clean"] for each in (first.answers | others.answers).values()):
            return round
        yield from self.ask(reversed(self.shards), "hold", {"round": round + 1})
        return round + 1
