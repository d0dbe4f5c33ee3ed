"""A client's session with one replicated shard, on the real `Journal` and `Search`."""

import itertools
from collections import deque

from aiops import Async
from aiops.dialing.journal import Journal
from aiops.dialing.search import Search
from aiops.protocol import UNSOLICITED
from aiops.protocol.shard_map import ShardMap
from tests.simulation.network import take_next
from tests.simulation.replicated.processes import Connection
from tests.simulation.replicated.streams import END, Stream, as_received
from wire import Message
from wire.ledger import SILENCE_SECONDS

_PASSING = "server_unavailable", "protocol_error"


class Channel:
    """To the simulation's clients it is a `Wire`."""

    def __init__(self, world, client, index, whereabouts):
        self.world, self.client, self.index, self._whereabouts = world, client, index, whereabouts
        self.urgent, self.bulk, self._lost = deque(), [], deque()
        self.broken = self.has_joined = False
        self.heard_at = self.stalled_until = world.now
        self.connection = None
        self._journal = Journal(not isinstance(world.mode, Async))
        self._writer = Stream(world, None, None, self._write, 0.5)
        self._hello = self._greeting = self._session = None
        self._attempts = itertools.count(1)
        self._search, self._round, self._deadline = None, [], 0.0  # While it has no session.
        self._is_refilling = False

    def __repr__(self):
        return f"{self.client}, shard {self.index}"

    @property
    def open(self):
        return not self.broken

    @property
    def is_stalled(self):
        return self.stalled_until > self.world.now

    def put(self, message, bulk):
        if message.op == "hello":
            self._hello = message
            self._begin_search()
        else:
            (self.bulk if bulk else self.urgent).append(message)
            self._want_to_write()

    def sever(self, delay):
        """A client that ends by itself says goodbye."""
        if self.broken:
            return
        self.broken, connection, self.connection = True, self.connection, None
        self.world.wires.remove(self)
        if connection is None:
            return
        if self._search is None and not (self.client.alive or delay):
            connection.up.put(Message("goodbye", 0, {}))
            connection.up.put(END)
        elif delay <= SILENCE_SECONDS:  # Else its host has gone with it.
            connection.up.cut()

    def tick(self):
        connection, now = self.connection, self.world.now
        if self._search is not None:
            if connection is not None and now > self._deadline:
                self._search.note_silent(self._address, now)
                self._hang_up()
            self.search()
        elif self.is_stalled:
            self.heard_at = now
        elif connection.down.items and not connection.down.is_blocked:
            connection.heard = True
        elif now - self.heard_at > SILENCE_SECONDS:
            self._begin_search(is_silent=True)
        else:
            connection.heard |= not connection.up.is_blocked
            self._want_to_write()

    def note_heard(self, connection):
        if connection is self.connection:
            self.heard_at = self.world.now

    def search(self):
        """Asks each server of a round in turn. Then it pauses, until this is called again."""
        if self._search is not None and self.connection is None and not self.broken:
            self._round = self._round or self._search.next_round(self.world.now)
            self._ask_next()

    def take(self, connection, items):
        journal = self._journal
        for item in items:
            if connection is not self.connection:
                return
            self.heard_at = self.world.now
            if item is END and self._search is None:
                self._begin_search()
            elif item is END:
                self._hang_up()
                self._ask_next()
            elif type(item) is int:
                assert item >= journal.confirmed, "a receipt was taken back"
                journal.confirm(item)
            elif self._search is not None:
                self._take_answer(as_received(item))
            else:
                journal.received += 1
                if item.op in ("ok", "error"):
                    journal.answered(item.request)
                    self.has_joined |= "ticket" in item.fields
                self._give(as_received(item))

    def _give(self, message):
        self.world.trace(self.world.now, self, "gets", message.op, message.fields)
        self.client.receive(self.index, message)

    def _want_to_write(self):
        is_idle = not self._writer.items and self._search is None
        if is_idle and (self.urgent or self.bulk or self._lost):
            self._writer.put(None)

    def _write(self, _):
        if self._search is not None or self.broken or self.is_stalled:
            return
        journal, up, random = self._journal, self.connection.up, self.world.random
        if journal.told != journal.received:
            journal.told = journal.received
            up.put(journal.told)
        while self._lost or self.urgent or self.bulk:
            message = (
                self._lost.popleft() if self._lost else take_next(self.urgent, self.bulk, random)
            )
            journal.keep(message, 0)
            up.put(message)
            self.world.messages += 1
            if random.random() > self.world.batching:
                break
        self._want_to_write()

    def _hang_up(self):
        if self.connection is not None:
            self.connection.up.cut()
        self.connection, self._is_refilling = None, False

    def _begin_search(self, is_silent=False):
        self._hang_up()
        self._search, self._round = Search(self._whereabouts, self.index), []
        if is_silent:
            self._search.note_silent(self._address, self.world.now)
        self.search()

    def _ask_next(self):
        if not self._round:
            self.world.paused[self] = None
            return
        world, self._address = self.world, self._round.pop(0)
        process = world.processes[self._whereabouts.addresses.index(self._address)]
        if not process.is_alive and (None, process.index) not in world.cuts:
            self._ask_next()
            return
        self.connection = Connection(process, self)
        self.connection.up.latency = self.connection.down.latency = 0.0
        self._deadline = world.now + self._search.patience(self._address) - 1e-6
        fields = self._hello.fields | self._whereabouts.name_copy(self.index)
        if self._greeting is None:
            self._session = fields["session"] = f"session {next(world.numbers)}"
        else:
            fields |= {"session": self._session, "incarnation": self._greeting["incarnation"]}
            fields |= {"attempt": next(self._attempts), "received": self._journal.received}
        op = "hello" if self._greeting is None else "resume"
        self.connection.up.put(Message(op, self._hello.request, fields))

    def _take_answer(self, answer):
        world, fields, journal = self.world, answer.fields, self._journal
        world.trace(world.now, self, "asks", self.connection.process, answer.op, _short(fields))
        if (map := fields.get("map")) and map["epoch"] > self._whereabouts.map.epoch:
            self._whereabouts.learn(ShardMap.from_fields(map))
        if fields.get("lost"):
            self.client.stop({"code": "lost", "message": "", "shard": self.index})
        elif answer.op == "error" and fields["code"] not in _PASSING:
            self._give(Message("error", UNSOLICITED, fields))
        elif answer.op == "error" or self._is_refilling:
            assert not self._is_refilling or answer.op == "ok", f"a refill failed: {fields}"
            world.has_news |= self._is_refilling
            self._hang_up()
            self._ask_next()
        elif fields.get("refill"):
            world.seen["refills"] += 1
            self._is_refilling, self._deadline = True, world.now + SILENCE_SECONDS
            self.connection.up.latency = world.tick_seconds
            for message in (*journal.refill(fields["received"]), Message("refilled", 0, {})):
                self.connection.up.put(message)
        else:
            self._search = None
            self.connection.up.latency = self.connection.down.latency = 0.5
            if self._greeting is None:
                self._greeting = fields
                self._give(answer)
            else:
                world.seen["resumes"] += 1
                self._lost.extendleft(reversed(journal.rewind(fields["received"])[1]))
                journal.told = journal.received
            self._want_to_write()


def _short(fields):
    return {key: value for key, value in fields.items() if key != "map"}
