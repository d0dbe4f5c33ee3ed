"""Framed messages with raw tensors over a byte stream. Internal to the distribution."""

from wire.connection import Connection, TlsConnection
from wire.decoder import FrameDecoder, Receiver
from wire.dtypes import BFLOAT16, Array, DType
from wire.frames import Message, WireError
from wire.ledger import Ledger
from wire.outbox import Outbox
from wire.threaded import ThreadedConnection

__all__ = [
    "BFLOAT16",
    "Array",
    "Connection",
    "DType",
    "FrameDecoder",
    "Ledger",
    "Message",
    "Outbox",
    "Receiver",
    "ThreadedConnection",
    "TlsConnection",
    "WireError",
]
