"""Reads and writes a checkpoint's data files, which are in the safetensors format.

The `safetensors` package is not used, because it cannot stream and lacks complex128.
"""

from __future__ import annotations

import contextlib
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from aiops.checkpoint import disk
from aiops.checkpoint.content import Entry, Json, Layout, Outline, Part, from_json, to_json
from aiops.checkpoint.manifest import File
from aiops.checkpoint.permissions import Permissions
from aiops.errors import LimitExceeded
from wire.dtypes import DTYPES
from wire.frames import field, items

FILE_BYTES = 64 << 20
HEADER_BYTES_MAX = 100_000_000  # That of safetensors.
METADATA = "__metadata__"

# The header comes first and is known last, so the data starts after this much room.
_HEADER_ROOM = 256 << 10
_FRAMING_BYTES = 64  # Around the parts' own text: the length, the braces and the padding.
_THREAD_BYTES_MIN = 512 << 10


class Stored(NamedTuple):
    """Says where a part's data is in its file, and what its checksum must be."""

    outline: Outline
    offset: int
    crc32: int


def describe(layout: Layout, offset: int) -> Json:
    """Returns a tensor's entry in a safetensors header. A complex128 becomes two float64."""
    dtype, shape = ("f64", (*layout.shape, 2)) if layout.dtype == "c128" else layout
    offsets = [offset, offset + layout.nbytes]
    return {"dtype": dtype.upper(), "shape": list(shape), "data_offsets": offsets}


def frame(header: str, room: int = 0) -> bytes:
    """Returns the header behind its length, padded to fill `room` and to align the data."""
    size = max(-(-len(header) // 8) * 8, room - 8)
    if size > HEADER_BYTES_MAX:
        raise LimitExceeded(f"a header has {size} bytes and the limit is {HEADER_BYTES_MAX}")
    return size.to_bytes(8, "little") + header.encode().ljust(size)


class _Checksum:
    """Computes the CRC-32 of some buffers: of large ones in a thread, while they are written."""

    def __init__(self, buffers: list[memoryview]) -> None:
        self._buffers = buffers
        self._thread: threading.Thread | None = None
        self.value = 0

    def __enter__(self) -> Self:
        if sum(map(len, self._buffers)) >= _THREAD_BYTES_MIN:
            with contextlib.suppress(RuntimeError):  # No thread can be started, as at exit.
                thread = threading.Thread(target=self._compute, name="aiops-checksum")
                thread.start()
                self._thread = thread
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread:
            self._thread.join()
        else:
            self._compute()

    def _compute(self) -> None:
        for buffer in self._buffers:
            self.value = zlib.crc32(buffer, self.value)


class Draft:
    """Writes one data file, a part at a time."""

    def __init__(self, path: Path, permissions: Permissions | None) -> None:
        self._name = path.name
        self.descriptor = disk.create(path, permissions)
        self._records: list[str] = []
        self._tensors: list[str] = []
        self._header_bytes = _FRAMING_BYTES
        self._room = _HEADER_ROOM
        self._data_bytes = 0

    def append(self, entry: int, outline: Outline, buffers: list[memoryview]) -> bool:
        """Writes a part, or returns False if the file is full. The first part always fits."""
        number = len(self._records)
        fields = {"entry": entry, "start": outline.start, "meta": outline.meta}
        for group, layouts in (("rows", outline.rows), ("extras", outline.extras)):
            fields[group] = [{"name": name, **each._asdict()} for name, each in layouts.items()]
        widest = _record(number, fields, 0xFFFFFFFF)
        tensors = to_json(dict(_describe_part(number, outline, self._data_bytes)))[1:-1]
        header_bytes = self._header_bytes + len(widest) + len(tensors) + 2
        if not number:
            self._room = max(self._room, -(-header_bytes // 4096) * 4096)
        elif header_bytes > self._room or self._data_bytes + outline.nbytes > FILE_BYTES:
            return False
        with _Checksum(buffers) as checksum:
            for buffer in buffers:
                disk.write_at(self.descriptor, buffer, self._room + self._data_bytes)
                self._data_bytes += len(buffer)
        self._header_bytes = header_bytes
        self._records.append(_record(number, fields, checksum.value))
        if tensors:
            self._tensors.append(tensors)
        return True

    def finish(self) -> File:
        text = ",".join([f'"{METADATA}":{{{",".join(self._records)}}}', *self._tensors])
        small = self._data_bytes < _HEADER_ROOM  # Not worth the padding: move the data up.
        header = frame(f"{{{text}}}", 0 if small else self._room)
        data = os.pread(self.descriptor, self._data_bytes, self._room) if small else b""
        disk.write_at(self.descriptor, header + data, 0)
        os.ftruncate(self.descriptor, size := len(header) + self._data_bytes)
        disk.release_pages(self.descriptor)
        return File(self._name, size, zlib.crc32(header))


def read_header(stream: BinaryIO, file: File, entries: list[Entry]) -> list[Stored]:
    if (size := os.fstat(stream.fileno()).st_size) != file.size:
        fault = "cut" if size < file.size else "altered"
        raise ValueError(f"it has {size} bytes instead of {file.size}, so it was {fault}")
    prefix = stream.read(8)
    length = int.from_bytes(prefix, "little")
    if length > min(size - 8, HEADER_BYTES_MAX):
        raise ValueError(f"its header cannot have {length} bytes, so it was altered")
    text = stream.read(length)
    if zlib.crc32(text, zlib.crc32(prefix)) != file.crc32:
        raise ValueError("the checksum of its header is wrong, so it was altered")
    header = from_json(text)
    records = field(header, METADATA, dict)
    parts, offset = [], 0
    expected: Json = {METADATA: records}
    for number in range(len(records)):
        fields = from_json(field(records, str(number), str))
        outline = _outline(fields, entries)
        parts.append(Stored(outline, 8 + length + offset, field(fields, "crc32", int)))
        expected.update(_describe_part(number, outline, offset))
        offset += outline.nbytes
    if header != expected or 8 + length + offset != size:
        raise ValueError("its tensors are not those that its parts list")
    return parts


def read_part(stream: BinaryIO, stored: Stored) -> Part:
    outline, crc32 = stored.outline, 0
    rows, extras = (
        {name: np.empty(shape, DTYPES[dtype]) for name, (dtype, shape) in layouts.items()}
        for layouts in (outline.rows, outline.extras)
    )
    stream.seek(stored.offset)
    for tensor in (*rows.values(), *extras.values()):
        buffer = disk.raw(tensor)
        if stream.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise ValueError("it was cut while being read")
        crc32 = zlib.crc32(buffer, crc32)
    if crc32 != stored.crc32:
        raise ValueError(f"the checksum of a part of {outline.entry} is wrong, so it was altered")
    return Part(outline.entry, rows, outline.start, outline.meta, extras)


def _record(number: int, fields: Json, crc32: int) -> str:
    return f'"{number}":{to_json(to_json(fields | {"crc32": crc32}))}'


def _describe_part(number: int, outline: Outline, offset: int) -> Iterator[tuple[str, Json]]:
    for group, layouts in (("rows", outline.rows), ("extras", outline.extras)):
        for name, layout in layouts.items():
            yield f"{number}.{group}.{name}", describe(layout, offset)
            offset += layout.nbytes


def _outline(fields: Json, entries: list[Entry]) -> Outline:
    if not 0 <= (entry := field(fields, "entry", int)) < len(entries):
        raise ValueError(f"a part belongs to entry {entry}, and there are {len(entries)}")
    rows, extras = (_layouts(items(fields, group, dict)) for group in ("rows", "extras"))
    start, meta = field(fields, "start", int), field(fields, "meta", dict)
    outline = Outline(entries[entry], rows, start, meta, extras)
    outline.require_bounded()
    return outline


def _layouts(tensors: list[Json]) -> dict[str, Layout]:
    layouts = {}
    for each in tensors:
        if (dtype := field(each, "dtype", str)) not in DTYPES:
            raise ValueError(f"a tensor has the unknown dtype {dtype!r}")
        layouts[field(each, "name", str)] = Layout(dtype, tuple(items(each, "shape", int)))
    return layouts
