"""Reads and writes checkpoints, in the format of docs/reference/formats.md."""

from aiops.checkpoint.content import PARAMETER, TABLE, Entry, Part
from aiops.checkpoint.exporting import export
from aiops.checkpoint.opening import open
from aiops.checkpoint.reader import Reader
from aiops.checkpoint.writer import Writer

__all__ = ["PARAMETER", "TABLE", "Entry", "Part", "Reader", "Writer", "export", "open"]
