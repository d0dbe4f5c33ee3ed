"""One shard's part of an embedding table, and batches of the rows of several."""

from aiops.server.store.tables.batches import RowBatch
from aiops.server.store.tables.sums import Push, Segment, Sums
from aiops.server.store.tables.table import Chunk, Table

__all__ = ["Chunk", "Push", "RowBatch", "Segment", "Sums", "Table"]
