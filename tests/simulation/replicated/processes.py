"""A server's process: its real council and copies, and stand-ins for all its I/O."""

import functools

from aiops import errors
from aiops.protocol import UNSOLICITED
from aiops.server.replication import links
from aiops.server.replication.copies import Copies
from aiops.server.replication.council import Council
from aiops.server.replication.followers import REFUSED
from aiops.server.store.memory import Memory
from tests.simulation.replicated.streams import END, Stream, as_received
from wire import Message, Outbox, WireError


class Process:
    """The `Host` of its copies, and the `Holder` of its council."""

    def __init__(self, world, index, id, incarnation):
        self.world, self.index, self.id, self.random = world, index, id, world.random
        self.memory = Memory(1 << 30)
        self.copies = Copies(self, index, incarnation)
        self.tokens = self.copies.tokens
        self.council = None
        self.is_alive, self.is_frozen = True, False
        self.sockets = {}
        self._clock = world.random.random() * 1000  # No two agree.
        self._soon = Stream(world, self, self, self._run)
        self._inboxes = {}  # Of the council, by sender.

    def __repr__(self):
        return f"server {self.index}"

    def learn(self, map):
        disks = self.world.disks
        disk = disks and disks[self.index]
        store, stored = (None, None) if disk is None else (disk.update, dict(disk) or None)
        self.council = Council(
            map, self.index, self.id, self, self._tell, self.random, store, stored
        )
        self.copies.start(self.council)

    def adopt(self, map):
        self.copies.adopt(map)
        self.world.adopted(self, map)

    def tick(self, seconds):
        if self.is_alive and not self.is_frozen and self.council is not None:
            self.council.tick(seconds)
            self.copies.tick(seconds)

    def kill(self):
        self.is_alive = self.is_frozen = False
        for socket in [*self.sockets]:
            socket.cut()
        self.copies.close()
        assert self.memory.used_bytes == 0, f"{self} has not refunded its copies' memory"

    def note_gone(self, index):
        self.soon(lambda: self.council and self.council.note_gone(index))

    def now(self):
        return self._clock + self.world.now

    def soon(self, action):
        self._soon.put(action)

    def stats(self):
        return {}

    def keep(self, shard, token, part):
        return None

    def open_pipe(self, server, fields, end):
        other = self.world.processes[server]
        near, far = Pipe(self), Pipe(other)
        near.end, far.greeting = end, (self.index, fields)
        near.connect(far)
        far.connect(near)
        near.out.put(None)
        return near

    def send_snapshot(self, messages, pipe, done):
        frozen = [as_received(each) for each in messages()]

        def relay():
            if pipe.is_open:
                for message in frozen:
                    pipe.send(message)
                done()

        self.world.seen["snapshots"] += 1
        Stream(self.world, self, self, self._run, self.world.tick_seconds).put(relay)

    def _run(self, actions):
        for action in actions:
            if self.is_alive:
                action()

    def _tell(self, index, fields):
        other = self.world.processes[index]
        if (inbox := other._inboxes.get(self)) is None:
            take = functools.partial(other._hear, self)
            inbox = other._inboxes[self] = Stream(self.world, self, other, take)
        if self.world.cuts and inbox.is_blocked and self.random.random() < 0.9:
            return
        if other.is_alive:
            inbox.put(fields)
        elif not inbox.is_blocked:
            self.note_gone(index)

    def _hear(self, sender, messages):
        if self.is_alive:
            if self.council is None:
                self.learn(sender.council.map)
            for fields in messages:
                self.council.hear(sender.index, fields)


class Pipe:
    """One end of a connection between two servers."""

    queued_bytes = 0

    def __init__(self, process):
        self.process, self.is_open = process, True
        self.end = self.greeting = None
        self._unflushed = []
        process.sockets[self] = None

    def connect(self, other):
        world = self.process.world
        self.other = other
        self.out = Stream(world, self.process, other.process, other._take, world.tick_seconds)

    def send(self, message):
        assert message.op != REFUSED, f"a backup has diverged: {message.fields['why']}"
        self._unflushed.append(message)

    def flush(self):
        for message in self._unflushed:
            self.out.put(message)
        self._unflushed.clear()

    def close(self):
        """What it has not written yet is lost."""
        if self.is_open:
            self.is_open = False
            del self.process.sockets[self]
            self.out.cut()

    cut = close

    def _take(self, items):
        process = self.process
        if not process.is_alive:
            self.close()
        for item in items:
            if not self.is_open:
                return
            if item is None:
                self._accept()
            elif item is END:
                self.close()
                if self.end is not None:
                    self.end.after_read()
                    self.end.closed()
                return
            else:
                self.end.receive(as_received(item))
        if self.is_open:
            self.end.after_read()
            process.world.progressed()

    def _accept(self):
        process = self.process
        if process.council is None:
            process.learn(self.other.process.council.map)
        try:
            self.end = process.copies.accept_pipe(*self.greeting, self)
        except errors.Error:
            self.close()


class Connection:
    """A server's end of a client's connection, with as much of `wire.Connection` as links use."""

    def __init__(self, process, channel):
        world = self.world = process.world
        self.process, self.channel, self.decoder = process, channel, self
        self.up = Stream(world, None, process, self._take, 1.0)
        self.down = Stream(world, process, None, functools.partial(channel.take, self), 1.0)
        self.outbox, self.link, self.primary = Outbox(), None, None
        self.heard, self.is_open = True, True
        self._ledger = self._take_receipt = self.session = None
        process.sockets[self] = None

    def count_in(self, ledger, take_receipt):
        self._ledger, self._take_receipt = ledger, take_receipt

    def adopt(self, outbox):
        self.flush()
        self.outbox = outbox

    def flush(self):
        if not self.is_open:
            return
        ledger, down = self.outbox.ledger, self.down
        if ledger is None:
            for message in self.outbox.take_all():
                down.put(message)
            return
        is_news = ledger.told != ledger.received
        if is_news or ledger.owes_receipt:
            ledger.owes_receipt, ledger.told = False, ledger.received
            if is_news or down.is_blocked:
                down.put(ledger.told)
            else:
                self.channel.note_heard(self)
        if self.outbox.queued_bytes:
            for message in self.outbox.take_all():
                ledger.keep(message, 0)
                self.world.checks.check_reply(self, ledger.sent, message)
                down.put(message)
                is_news = True
        if is_news:
            self.world.checks.check_release(self, ledger.sent, ledger.told)

    def close(self, seconds):
        self.flush()
        self.down.put(END)
        self._shut()

    def abort(self):
        if self.is_open:
            self.down.cut()
            self._shut()

    cut = abort

    def take_turns(self):
        """No connection gets more than one read at a time."""

    def listen(self):
        """All that has arrived was read."""

    def detach(self, memory):
        """No message is ever half-sent."""

    def hold_reading(self, held):
        raise AssertionError("so little has filled a primary's window")

    def _shut(self):
        if self.is_open:
            self.is_open = False
            del self.process.sockets[self]
            if self.link is not None:
                self.process.soon(functools.partial(self.link.lose, self))

    def _take(self, items):
        if not self.process.is_alive:
            self.abort()
        self.heard = True
        for item in items:
            if not self.is_open:
                break
            if item is END:
                self.close(0)
            elif type(item) is int:
                self._take_receipt(item)
            elif self.link is None:
                self._admit(as_received(item))
            else:
                self.world.trace(
                    self.world.now, self.channel, "to", self.process, item.op, item.fields
                )
                if self._ledger is not None:
                    self._ledger.received += 1
                self.link.deliver(as_received(item))
        if self.link is not None and self.process.is_alive:
            self.link.after_read()
            self.world.progressed()

    def _admit(self, greeting):
        council, shard = self.process.council, self.channel.index
        self.primary, self.session = self.process.copies.primary(shard), greeting.fields["session"]
        try:
            if self.primary is None:
                raise errors.ServerUnavailable("it is not the primary")
            links.admit(self.primary, greeting, self._enter)
        except (errors.Error, WireError) as error:
            known = error if isinstance(error, errors.Error) else errors.ProtocolError(str(error))
            fields = errors.to_fields(known)
            if isinstance(error, errors.ServerUnavailable) and council is not None:
                fields |= {"map": council.map.to_fields(), "lost": council.is_lost(shard)}
            self.outbox.put(Message("error", UNSOLICITED, fields))
            self.close(0)

    def _enter(self, link, answer):
        if self.is_open:
            self.link = link
            self.outbox.put(answer)
            link.attach(self)
            self.flush()
