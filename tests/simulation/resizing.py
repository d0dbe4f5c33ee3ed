"""Resizes of a Sync job among four real shards, whose movers are killed at any point.

The movers run the client's own `Move`, and deal and tidy as it does. The trainers follow
docs/reference/protocol.md. Each is a coroutine that waits for conditions.
"""

import contextlib
import itertools
import types
from collections import Counter, deque
from random import Random

import numpy as np

from aiops import SGD, Sync, Zeros, errors
from aiops.client.commit import Commit
from aiops.client.resizing.dealing import deal
from aiops.client.resizing.finding import tidying
from aiops.client.resizing.move import Move
from aiops.kernels import routing
from aiops.protocol import UNSOLICITED, modes
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.routes import Leftover, Route, leftovers_in, route_in, stored_name
from aiops.protocol.spec import FLOAT32, Spec
from aiops.protocol.tables import TableSpec
from aiops.server.job.shard import Shard
from aiops.server.requests import dispatch
from aiops.server.store.memory import Memory
from tests.links import MemoryLink, as_received
from tests.simulation.clients import COLUMNS, ROWS_PER_BLOCK
from wire import Message

ADDRESSES = [f"{id}:1" for id in "abcd"]
BLOCK = ROWS_PER_BLOCK * COLUMNS
SPEC = Spec("w", (4 * ROWS_PER_BLOCK, COLUMNS), FLOAT32, SGD(lr=1, momentum=0.5))
TABLE, IDS = TableSpec("t", 1, SGD(lr=1), Zeros()), np.arange(6)
_STEPS, _TIMEOUT = 3, 1e6


@types.coroutine
def until(condition=lambda: True):
    yield condition


def ids_of(addresses):
    return sorted(address[0] for address in addresses)


class Line(MemoryLink):
    """One session, whose messages arrive in their order, whenever the seed likes."""

    def __init__(self, actor, address, job):
        super().__init__(actor.world.shards[address])
        self.actor, self.address, self.upward = actor, address, deque()
        self.requests, self.failure, self.is_closed = {}, None, False
        actor.lines.append(self)
        actor.world.lines.append(self)
        self.hello = self.request("hello", versions=[2], session="s", job=job, timeout=_TIMEOUT)

    def request(self, op, /, *tensors, **fields):
        self.upward.append(Message(op, number := len(self.requests) + 1, fields, tensors))
        self.requests[number] = types.SimpleNamespace(number=number, line=self, end=None, news=[])
        return self.requests[number]

    def carry_up(self):
        if not self.upward:  # Its sender has hung up since this event was chosen.
            return
        message, session = as_received(self.upward.popleft()), self.session
        self.actor.world.trace(self.actor, "to", self.address, message.op, message.fields)
        if self.open and message.tensors:
            wanted = [(each.dtype, each.size) for each in message.tensors]
            if (places := dispatch.destinations(session, message, wanted)) is None:
                return
            for place, tensor in zip(places, message.tensors, strict=True):
                place[:] = tensor
            message.tensors = places
        if self.open:
            dispatch.handle(session, message, 0.0)
        self.actor.world.work(session.shard)

    def carry_down(self):
        if (message := self.take()) is None:
            return
        if message.op == "moving":
            self.actor.is_told = True
        elif message.request == UNSOLICITED:
            self.failure = _error_in(message) if message.op == "error" else self.failure
        elif message.op in ("ok", "error"):
            self.requests[message.request].end = message
        else:
            self.requests[message.request].news.append(message)

    def end(self):
        self.actor.world.lines.remove(self)
        self.open = False
        self.session.end(0.0, "lost its connection")
        self.actor.world.work(self.session.shard)


def _error_in(message):
    return errors.from_code(message.fields["code"], message.fields["message"])


async def answers(requests):
    requests = list(requests)
    await until(lambda: all(each.end or each.line.failure for each in requests))
    for each in requests:
        if each.end is None or each.end.op == "error":
            raise _error_in(each.end) if each.end else each.line.failure
    return [each.end.fields for each in requests]


async def ask(lines, op, /, *tensors, **fields):
    return await answers([line.request(op, *tensors, **fields) for line in lines])


class Actor:
    def __init__(self, world):
        self.world, self.lines, self.is_told, self.is_alive = world, [], False, True
        self.program, self.awaited = self.run(), lambda: True
        world.actors.append(self)

    def __repr__(self):
        return f"{type(self).__name__} {self.world.actors.index(self)}"

    def resume(self):
        try:
            self.awaited = self.program.send(None)
        except StopIteration:
            self.stop()

    def stop(self):
        self.is_alive = False
        self.hang_up(self.lines)

    def hang_up(self, lines):
        """Some of what is on its way still arrives."""
        for line in lines:
            for _ in range(self.world.random.randint(0, len(line.upward))):
                line.upward.pop()
            line.is_closed = True

    async def dial(self, addresses, job):
        lines = [Line(self, address, job) for address in sorted(addresses)]
        return lines, await answers(line.hello for line in lines)

    async def find(self, route):
        """Returns the lines to the job's shards, its route, and what its arbiter says of it."""
        while True:
            lines, greetings = await self.dial(route.servers, route.job)
            if not (moved := [route_in(each, "moved") for each in greetings if each["moved"]]):
                job = greetings[0]["job"] or {}
                return lines, route_in(job, "route") or route, job
            self.hang_up(lines)
            route = self.world.random.choice(moved)

    async def tidy(self, route):
        lines, route, job = await self.find(route)
        if leftovers := leftovers_in(job):
            for address, fields in tidying(route, leftovers).items():
                await ask((await self.dial([address], "visit"))[0], "forward", **fields)
            await ask(lines[:1], "tidied", jobs=[each.job for each in leftovers])


class Mover(Actor):
    """The `Ends` of its move."""

    async def run(self):
        random, self.old, self.new = self.world.random, [], []
        self.addresses = random.sample(ADDRESSES, random.randint(1, 4))
        try:
            await self.attempt()
            self.world.seen["committed"] += 1
        except errors.Error as error:
            self.world.seen[type(error).__name__] += 1
        self.hang_up(self.old + self.new)
        await self.tidy(self.world.first)

    async def attempt(self):
        self.old, self.route, job = await self.find(self.world.first)
        name = stored_name("job", next(self.world.epochs))
        self.new, _ = await self.dial(self.addresses, name)
        await ask(self.old, "observe", servers=ids_of(self.route.servers))
        first = self.old[0].request("hold", round=None)
        self.round = (await answers([first]))[0]["round"]
        verdict = first.news[0].fields if first.news else None
        await ask(self.old[1:], "hold", round=self.round, verdict=verdict)
        old = Leftover(self.route.job, job["uid"], self.route.servers)
        new = Leftover(name, name, self.addresses)
        await Move(self, self.route, old, new, ids_of(self.addresses)).run()

    async def ask_old_arbiter(self, op, fields):
        return (await ask(self.old[:1], op, **fields))[0]

    async def ask_new_shards(self, op, fields):
        return await ask(self.new, op, **fields)

    ask_new_servers = ask_new_shards

    async def hold(self, afresh):
        held = await ask(self.old, "hold", round=self.round, afresh=afresh)
        assert all(each["clean"] for each in held)

    async def nap(self, awaited, since):
        await until()

    async def copy(self):
        old, new = self.old, self.new
        parameter, table = await answers(old[0].request("lookup", name=name) for name in "wt")
        source, places = Placement.from_fields(parameter, len(old)), [each.address for each in new]
        stays = {at: places.index(o.address) for at, o in enumerate(old) if o.address in places}
        (target,) = deal([source], stays, len(new))
        await ask(new, "place_parameter", **target.to_fields())
        await ask(new, "place_table", **table)
        for block, (was, now) in enumerate(zip(source.shards, target.shards, strict=True)):
            where = {"param": source.id, "block": block}
            if stays.get(was) == now:
                await ask([new[now]], "keep_block", **where, **{"from": self.route.job})
                continue
            await answers([saved := old[was].request("save_block", **where)])
            await ask(
                [new[now]], "load_block", *saved.news[0].tensors, **saved.news[0].fields, **where
            )
        scans = [line.request("save_rows", table=table["table"], cursor=0) for line in old]
        progress = (await answers(scans))[0]["progress"]
        for rows in [Piece.read(piece).rows for scan in scans for piece in scan.news]:
            owners = routing.shards_of(rows["ids"], len(new))
            for shard in set(owners.tolist()):
                own = Piece({key: each[owners == shard] for key, each in rows.items()}, 0, {})
                for fields, tensors in own.messages():
                    await ask([new[shard]], "load_rows", *tensors, **fields, table=table["table"])
        await ask(new, "finish_table", table=table["table"], progress=progress)


class Trainer(Actor):
    def __init__(self, world, rank):
        self.rank, self.mark, self.steps = rank, 0, 0
        super().__init__(world)

    async def run(self):
        await self.join()
        self.world.joined += 1
        for self.steps in range(_STEPS):
            if self.rank == 0 and self.world.random.random() < 0.3:
                mover = self.world.start_mover()
                while mover is not None and mover.is_alive:
                    await until(lambda mover=mover: self.is_told or not mover.is_alive)
                    await self.follow(None)
            while not await self.step():
                self.world.seen["sent again"] += 1
        await ask(self.shards, "leave")

    async def join(self):
        self.shards, _ = await self.dial(self.world.first.servers, "job")
        wish = {"servers": ids_of(self.world.first.servers), "mode": modes.to_fields(Sync())}
        wish |= {"rank": self.rank, "world_size": self.world.world_size}
        ticket = (await ask(self.shards[:1], "join", **wish))[0]["ticket"]
        await ask(self.shards[1:], "join", **wish, ticket=ticket)
        (declared,) = await ask(self.shards[:1], "declare", **SPEC.to_fields(), dispatcher="hash")
        self.placement = Placement.from_fields(declared, len(self.shards))
        await ask([self.shards[at] for at in self.placement.blocks_by_shard], "bind", **declared)
        if declared["draft"]:
            for block, shard in enumerate(self.placement.shards):
                where = {"param": 0, "block": block, "draft": True}
                await ask([self.shards[shard]], "assign", np.zeros(BLOCK, FLOAT32), **where)
            await ask(self.shards[:1], "publish", param=0)
        (table,) = await ask(self.shards[:1], "declare_table", **TABLE.to_fields())
        await ask(self.shards, "open_table", **table)
        self.table = table["table"]

    async def step(self):
        """Returns False if the job has moved first."""
        shards, value = self.shards, 6 << self.rank  # Any mean of these is whole.
        for block, shard in enumerate(self.placement.shards):
            shards[shard].request("push", np.full(BLOCK, value, FLOAT32), param=0, block=block)
            await until()
            if await self.follow(None):
                return False
        for shard, line in enumerate(shards):
            ids = IDS[routing.shards_of(IDS, len(shards)) == shard]
            batch = {"tables": [self.table], "sizes": [len(ids)], "last": True}
            line.request("push_ids", ids, np.full(len(ids), value, FLOAT32), **batch)
        common = {"step": self.steps, "clock": self.steps + 1, "skip": False, "scale": 1.0}
        sent = [
            [[self.table, 0, 1]] + [[0, 1, 0]] * (at in self.placement.shards) for at in range(4)
        ]
        commit = Commit([{**common, "sent": each} for each in sent[: len(shards)]])
        requests = [first := shards[0].request("commit", **commit.by_shard[0])]
        while not (first.news or first.end or shards[0].failure):
            await until(lambda: self.is_told or first.news or first.end or shards[0].failure)
            if await self.follow(first):
                return False
        for shard, op, fields in commit.hear(0, first.news[0]) if first.news else ():
            requests.append(shards[shard].request(op, **fields))
        assert (await answers(requests))[0]["applied"]
        return True

    async def follow(self, waiting):
        """Is still, if it has been told of a move, and says whether the job has moved."""
        if not self.is_told:
            return False
        self.is_told, self.mark, new = False, self.mark + 1, []
        waits = [] if waiting is None else [waiting.number]
        report = {"job": None, "mark": self.mark, "waits": waits, "ready": False}
        while report["ready"] or not (waiting and (waiting.news or waiting.end)):
            (answer,) = await ask(self.shards[:1], "follow_move", **report)
            if (route := route_in(answer, "route")) is None:
                break
            if answer["committed"]:
                assert report["ready"], "the job has moved without this trainer"
                self.hang_up(self.shards)
                self.shards, self.placement = new, self.dealt
                return True
            if route.job != report["job"]:
                self.hang_up(new)
                report |= {"job": route.job, "ready": False, "failure": None}
            elif answer["invited"] and not (report["ready"] or report["failure"]):
                new, _ = await self.dial(route.servers, route.job)
                report["failure"] = "it cannot follow"
                with contextlib.suppress(errors.Error):
                    await self.arrive(new, route, answer["seat"])
                    report |= {"ready": True, "failure": None}
        self.hang_up(new)
        return False

    async def arrive(self, new, route, seat):
        await ask(new, "take_seat", servers=ids_of(route.servers), seat=seat)
        parameter, table = await answers(new[0].request("lookup", name=name) for name in "wt")
        self.dealt = Placement.from_fields(parameter, len(new))
        await ask([new[at] for at in self.dealt.blocks_by_shard], "bind", **parameter, draft=False)
        await ask(new, "open_table", **table)


class Auditor(Actor):
    """Comes last, with one of the first servers."""

    async def run(self):
        world = self.world
        await self.tidy(world.first)
        _, self.route, _ = await self.find(world.first)
        for address in self.route.past:
            assert (await self.find(Route("job", [address], [])))[1] == self.route


class ResizedWorld:
    option = "--resizes "

    def __init__(self, seed, trace):
        self.random, self.trace, self.seen = Random(seed), trace, Counter()
        self.shards = {address: Shard(Memory(1 << 30)) for address in ADDRESSES}
        for address, shard in self.shards.items():
            shard.id, shard.random = address[0], Random(seed)
        self.first = Route("job", self.random.sample(ADDRESSES, self.random.randint(1, 3)), [])
        self.world_size, self.joined = self.random.choice((1, 2, 2, 3)), 0
        self.actors, self.lines, self.epochs = [], [], itertools.count(1)
        self.means = {}  # By round: the mean gradient of the trainers in its verdict.
        self._movers_left, self._kills_left = (
            self.random.choice((1, 2, 3)),
            self.random.randint(0, 2),
        )
        self._kill_rate = self.random.choice((0.003, 0.01))

    def run(self):
        for rank in range(self.world_size):
            Trainer(self, rank)
        self.run_until_quiet()
        while self.start_mover():  # Without any trainer.
            self.run_until_quiet()
        self._kills_left, auditor = 0, Auditor(self)
        self.run_until_quiet()
        self.check(auditor.route)

    def start_mover(self):
        if not self._movers_left or self.joined < self.world_size:
            return None
        self._movers_left -= 1
        return Mover(self)

    def run_until_quiet(self):
        random = self.random
        for _ in range(50_000):
            events = [each.resume for each in self.actors if each.is_alive and each.awaited()]
            for line in self.lines:
                if line.upward or line.is_closed:
                    events.append(line.carry_up if line.upward else line.end)
                if line.outbox and not line.is_closed:
                    events.append(line.carry_down)
            if not events:
                break
            for event in random.sample(events, random.randint(1, len(events))):
                event()
            if (chance := random.random()) < 0.02:
                self.start_mover()
            elif chance < 0.02 + self._kill_rate:
                self.kill()
        assert not (stuck := [each for each in self.actors if each.is_alive]), f"a hang of {stuck}"

    def kill(self):
        """Only while a resize is under way, as the other worlds have all other deaths."""
        living = [each for each in self.actors if each.is_alive]
        if self._kills_left and (movers := [each for each in living if isinstance(each, Mover)]):
            self._kills_left -= 1
            self.trace(victim := self.random.choice(2 * movers + living), "is killed")
            self.seen[f"killed {type(victim).__name__}"] += 1
            victim.program.close()
            victim.stop()

    def work(self, shard):
        for job in list(shard.jobs.values()):
            if job.arbiter is not None and (verdict := job.arbiter.last_verdict) is not None:
                ranks = [each.rank for each in job.roster if each.id in verdict.members]
                self.means.setdefault(verdict.step, np.mean([6 << rank for rank in ranks] or 0))
            while job.work():
                pass
        shard.sweep()

    def check(self, route):
        momentum = weight = row = 0.0
        for _, mean in sorted(self.means.items()):
            momentum = momentum / 2 + mean
            weight, row = weight - momentum, row - mean
        is_whole = not self.seen["killed Trainer"]  # A dead one's last gradient may count in part.
        assert len(self.means) == _STEPS or not is_whole
        blocks, rows = [], []
        for address, shard in self.shards.items():
            assert [*shard.jobs] == [route.job] * (address in route.servers), (
                "a leftover, or a loss"
            )
            for job in list(shard.jobs.values()):
                for parameter in job.store.parameters.values():
                    blocks += parameter.numbers
                    assert not is_whole or (parameter.values == weight).all()
                for table in job.store.tables.values():
                    rows += table.scan(0, 100)[0]["values"].ravel().tolist()
                assert not is_whole or job.clock == _STEPS
                shard.delete(job)
            assert shard.memory.used_bytes == 0
            assert address in route.servers + route.past or not shard.forwards.by_name
        assert sorted(blocks) == [0, 1, 2, 3]
        assert not is_whole or rows == [row] * len(IDS)
