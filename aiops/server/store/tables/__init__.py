"""One shard's part of an embedding table, and the sums of gradients that wait for it."""

from aiops.server.store.tables.sums import IdSums
from aiops.server.store.tables.table import Chunk, Table

__all__ = ["Chunk", "IdSums", "Table"]
