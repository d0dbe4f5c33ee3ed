"""One direction of a connection. The simulation chooses when each part of it arrives."""

from collections import deque

import msgpack

from wire import Message

END = "the end of a stream"
pack = msgpack.Packer().pack


class Stream:
    """From one process to another, where None is a client. `take` gets what arrives in one read.

    What it holds arrives within `latency` of the world's time, unless a fault is in the way.
    """

    __slots__ = ("due", "is_over", "is_ready", "items", "latency", "source", "take", "to", "world")

    def __init__(self, world, source, to, take, latency=0.0):
        self.world, self.source, self.to, self.take, self.latency = world, source, to, take, latency
        self.items, self.due = deque(), 0.0
        self.is_ready = self.is_over = False

    @property
    def is_blocked(self):
        if self.to is not None and self.to.is_frozen:
            return True
        cuts = self.world.cuts
        return bool(cuts) and (self.source and self.source.index, self.to and self.to.index) in cuts

    def put(self, item):
        if not self.is_over:
            self.items.append(item)
            self.is_over = item is END
            self.wake()

    def wake(self):
        if not self.is_ready:
            self.is_ready, self.due = True, self.world.now + self.latency
            self.world.ready.append(self)

    def cut(self):
        """Ends it, after some of what is on its way."""
        count = self.world.random.randint(0, len(self.items))
        kept = [*self.items][:count]
        self.items = deque(as_received(each) if type(each) is Message else each for each in kept)
        self.is_over = END in kept
        self.put(END)

    def step(self, is_whole):
        """Returns whether more is left."""
        items, random = self.items, self.world.random.random
        if not items:
            return False
        if is_whole or len(items) == 1 or random() < self.world.batching:
            self.items = deque()
            self.take(items)
        else:
            self.take([items.popleft() for _ in range(1 + int(random() * len(items)))])
        return bool(self.items)


def as_received(message):
    """Its tensors are read only now, as a socket may do."""
    fields = msgpack.unpackb(pack(message.fields)) if message.fields else {}
    tensors = message.tensors and [each.copy() for each in message.tensors]
    return Message(message.op, message.request, fields, tensors)
