"""A server's session without a socket, for tests that drive the server's logic themselves."""

import msgpack

from aiops import errors
from aiops.protocol import UNSOLICITED
from aiops.server.requests.session import Session
from wire import Message, Outbox


class MemoryLink:
    """As on a real link, a queued message is read from the live weights when its turn comes."""

    def __init__(self, shard):
        self.session = Session(shard, self, dict)
        self.outbox = Outbox()
        self.open = True

    def send(self, message, *, urgent=False, counted=True):
        if self.open:
            self.outbox.put(message, urgent=urgent, counted=counted)

    def stream(self, messages, kept_bytes=0, source=None):
        if self.open:
            self.outbox.put_stream(messages, kept_bytes, source)

    def is_alive(self):
        return self.open

    def may_touch(self):
        return True

    def shared_array(self, offset, dtype, count):
        return None

    def detach(self, memory):
        """No message is ever half-sent here."""

    def freeze(self, memory):
        self.outbox.freeze(memory)

    def dismiss(self, error):
        if self.open:
            if not isinstance(error, errors.JobDeleted):
                self.outbox.clear()
            self.send(Message("error", UNSOLICITED, errors.to_fields(error)))
            self.open = False

    def take(self):
        """The next message as the client gets it, or None."""
        message = next(self.outbox.take_all(), None)
        return message and as_received(message)


def as_received(message):
    fields = msgpack.unpackb(msgpack.packb(message.fields))
    return Message(message.op, message.request, fields, [each.copy() for each in message.tensors])
