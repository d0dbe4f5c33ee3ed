"""Reads and writes `manifest.json`, which lists a checkpoint's entries and its data files."""

from __future__ import annotations

import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aiops import checks
from aiops.checkpoint import disk
from aiops.checkpoint.content import Entry, Json, from_json, to_json
from aiops.errors import LimitExceeded
from aiops.protocol import SERVERS_MAX
from wire.frames import field, items

NAME = "manifest.json"
FORMAT = 1
BYTES_MAX = 512 << 20
DATA_FILE = re.compile(r"aiops-[0-9a-f]{16}-[0-9]{5,12}\.safetensors")

_MARK = re.compile(rb'"aiops":\s*"checkpoint"')
_VERSION = re.compile(rb'\{"aiops":"checkpoint","format":([0-9]{1,9}),')
_CHECKSUM = re.compile(rb'"crc32":"([0-9a-f]{8})",')


class File(NamedTuple):
    """A data file, as the manifest lists it."""

    name: str
    size: int
    crc32: int  # Of the header, which contains the checksum of each part.


@dataclass(frozen=True)
class Manifest:
    """The parsed content of `manifest.json`."""

    meta: Json
    shard: tuple[int, int] | None
    entries: list[Entry]
    files: list[File]


def encode_entry(entry: Entry) -> str:
    return to_json({"kind": entry.kind, "name": entry.name, "spec": entry.spec, "meta": entry.meta})


def encode(
    meta: Json, shard: tuple[int, int] | None, encoded_entries: list[str], files: list[File]
) -> bytes:
    body = (
        f'"meta":{to_json(meta)},"shard":{to_json(shard)},"entries":[{",".join(encoded_entries)}],'
        f'"files":{to_json([file._asdict() for file in files])}}}'
    ).encode()
    data = b'{"aiops":"checkpoint","format":%d,"crc32":"%08x",%b\n' % (
        FORMAT,
        zlib.crc32(body),
        body,
    )
    if len(data) > BYTES_MAX:
        raise LimitExceeded(f"the manifest has {len(data)} bytes and the limit is {BYTES_MAX}")
    return data


def read(path: Path) -> Manifest:
    with disk.reading(path):
        fields = _read_fields(path)
        entries = [
            Entry(
                field(each, "kind", str),
                field(each, "name", str),
                field(each, "spec", dict),
                field(each, "meta", dict),
            )
            for each in items(fields, "entries", dict)
        ]
        if len({(entry.kind, entry.name) for entry in entries}) < len(entries):
            raise ValueError("it lists an entry twice")
        shard = checked_shard(fields.get("shard"))
        return Manifest(field(fields, "meta", dict), shard, entries, _files(fields))


def file_names(path: Path) -> set[str]:
    with disk.reading(path):
        return {file.name for file in _files(_read_fields(path))}


def is_ours(path: Path) -> bool:
    """Says whether aiops wrote this manifest, even if it is damaged or of another format."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_MARK.search(file.read(64)))


def checked_shard(shard: object) -> tuple[int, int] | None:
    if shard is None:
        return None
    pair = shard if isinstance(shard, list | tuple) and len(shard) == 2 else (None, None)
    count = checks.integer("the number of shards", pair[1], 1, SERVERS_MAX)
    return checks.integer("the shard", pair[0], 0, count - 1), count


def _read_fields(path: Path) -> Json:
    with disk.open_regular(path) as file:
        opening = file.read(64)
        version = _VERSION.match(opening)
        if version and int(version[1]) > FORMAT:
            raise ValueError(
                f"it has format {int(version[1])}, and this release reads up to {FORMAT}; "
                "upgrade aiops"
            )
        checksum = version and int(version[1]) and _CHECKSUM.match(opening, version.end())
        if not checksum:
            raise ValueError("it does not begin as aiops writes it: cut, altered, or not of aiops")
        if (size := os.fstat(file.fileno()).st_size) > BYTES_MAX:
            raise ValueError(f"it has {size} bytes and the limit is {BYTES_MAX}")
        file.seek(checksum.end())
        body = file.read(size).rstrip()
    if zlib.crc32(body) != int(checksum[1], 16):
        raise ValueError("its checksum is wrong, so it was cut or altered")
    return from_json(b"{" + body)


def _files(fields: Json) -> list[File]:
    files = [
        File(field(each, "name", str), field(each, "size", int), field(each, "crc32", int))
        for each in items(fields, "files", dict)
    ]
    for file in files:
        if not DATA_FILE.fullmatch(file.name):
            raise ValueError(f"{file.name!r} is not the name of a checkpoint's file")
    if len({file.name for file in files}) < len(files):
        raise ValueError("it lists a file twice")
    return files
