"""Connections whose every delivery the simulation chooses, and a client's end of them."""

import itertools
import math
from collections import deque

from aiops import errors
from aiops.server.requests import dispatch
from tests.links import MemoryLink, as_received
from wire import Message

TIMEOUT = 20.0
PATIENCE = TIMEOUT + 1  # After so much silence, a real client takes a server for dead.


def take_next(urgent, bulk, random):
    """Urgent messages may overtake. Pushes keep their order only within a block."""
    if not bulk:
        return urgent.popleft()
    newest = urgent[0].request if urgent else math.inf
    older = [each for each in bulk if each.request < newest]
    if urgent and (not older or random.random() < 0.7):
        return urgent.popleft()
    tag = random.choice(older).tag or older[0].tag
    bulk.remove(message := next(each for each in older if each.tag == tag))
    return message


class Wire(MemoryLink):
    def __init__(self, world, client, index):
        super().__init__(world.shards[index])
        self.world, self.client, self.index = world, client, index
        self.urgent, self.bulk = deque(), []
        self.speeds = [world.random.choice((1, 10, 10, 100)) for _ in ("up", "down")]
        self.stalled_until = self.heard_at = world.now
        self.ends_at = math.inf  # When the server notices that the connection is gone.
        self.broken, self.arrivals_left = False, math.inf

    @property
    def has_upward(self):
        return self.arrivals_left > 0 and bool(self.urgent or self.bulk)

    def put(self, message, bulk):
        (self.bulk if bulk else self.urgent).append(message)

    def carry_up(self):
        self.arrivals_left -= 1
        message = take_next(self.urgent, self.bulk, self.world.random)
        self.world.trace(self.world.now, self.client, "to", self.index, message.op, message.fields)
        if self.open and (message := self.land(as_received(message))):
            dispatch.handle(self.session, message, self.world.now)

    def land(self, message):
        if message.tensors:
            wanted = [(each.dtype, each.size) for each in message.tensors]
            if (places := dispatch.destinations(self.session, message, wanted)) is None:
                return None
            for place, tensor in zip(places, message.tensors, strict=True):
                place[:] = tensor
            message.tensors = places
        return message

    def carry_down(self):
        if (message := self.take()) is not None:
            now = self.heard_at = self.world.now
            self.world.trace(now, self.client, "from", self.index, message.op, message.fields)
            self.client.receive(self.index, message)

    def dismiss(self, error):
        if self.open:
            self.client.dismissals.append(errors.to_fields(error))
        super().dismiss(error)

    @property
    def has_joined(self):
        return self.session.member is not None

    def sever(self, delay):
        """Some of what is on its way still arrives."""
        if not self.broken:
            random = self.world.random
            self.broken, self.ends_at = True, self.world.now + delay
            self.arrivals_left = random.randint(0, len(self.urgent) + len(self.bulk))

    def end(self):
        if self.open and self.bulk:  # In the middle of a tensor.
            self.land(as_received(self.bulk[0]))
        self.open = False
        self.session.end(self.world.now, "lost its connection")


class Call:
    def __init__(self):
        self.pending, self.answers, self.news = {}, {}, []
        self.commit = None  # If set, it is given the interim answers.


class Client:
    """Its `run()` is a generator, which yields whenever it waits."""

    def __init__(self, world):
        self.world, self.shards = world, range(len(world.ids))
        self.wires = [world.connect(self, index) for index in self.shards]
        self.alive, self.leaving, self.harmed, self.error = True, False, False, None
        self.dismissals, self.started_at = [], world.now
        self._numbers, self._calls = itertools.count(1), {}
        self._awaited, self._waiting_since = Call(), world.now
        self._program = self.run()

    def resume(self):
        try:
            next(self._program)
        except StopIteration:
            self.stop()

    def receive(self, shard, message):
        call = self._calls.get(message.request)
        if message.op == "error":
            self.stop(message.fields)
        elif message.op in ("values", "rows"):
            self.install(shard, message)
        elif message.op == "ok":
            del call.pending[message.request]
            call.answers[shard] = message
            self.resume()
        elif call is not None and call.commit is not None:
            for other, op, fields in call.commit.hear(shard, message):
                self.send(other, op, fields, call=call if op == "commit" else None)
                self._waiting_since = self.world.now
            self.resume()
        elif message.op != "waiting":
            call.news.append(message)
            self.resume()

    def stop(self, error=None, delays=(0, 0, 0, 1)):
        if self.alive:
            self.alive, self.error = False, error
            for wire in self.wires:
                wire.sever(self.world.random.choice(delays))
            self.world.stopped(self)

    def silent_shards(self):
        now, owing = self.world.now, self._awaited.pending.values()
        return [
            shard
            for shard in owing
            if now > max(self._waiting_since, self.wires[shard].heard_at) + PATIENCE
        ]

    def send(self, shard, op, fields, tensors=(), *, call=None, bulk=False, tag=None):
        message, wire = Message(op, next(self._numbers), fields, tensors, tag), self.wires[shard]
        if call is not None:
            call.pending[message.request] = shard
            self._calls[message.request] = call
        if not wire.broken:
            wire.put(message, bulk)

    def wait(self, call, until=lambda: False):
        self._awaited, self._waiting_since = call, self.world.now
        while call.pending and not until():
            yield
        return call

    def ask(self, shards, op, fields, **how):
        call = Call()
        for shard in shards:
            self.send(shard, op, fields, call=call, **how)
        return (yield from self.wait(call))

    def ask_arbiter(self, op, fields, **how):
        return (yield from self.ask([0], op, fields, **how)).answers[0].fields

    def greet(self):
        hello = {"versions": [2], "session": "s", "job": "job", "timeout": self.world.timeout}
        yield from self.ask(self.shards, "hello", hello)
