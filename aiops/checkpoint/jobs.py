"""Finds a job's step, parameters and tables in a checkpoint."""

from __future__ import annotations

from aiops import checks
from aiops.checkpoint.content import PARAMETER, TABLE, Entry, is_whole
from aiops.checkpoint.reader import Reader
from aiops.errors import BadCheckpoint, Error
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TableSpec
from wire import WireError


def is_weights(entry: Entry) -> bool:
    return entry.kind in (PARAMETER, TABLE)


def step_and_specs(reader: Reader) -> tuple[int, dict[str, Spec | TableSpec]]:
    folder, entries = repr(str(reader.folder)), [*filter(is_weights, reader.entries)]
    if not is_whole(reader.shard):
        raise BadCheckpoint(
            f"{folder} holds one server's share of a job; start the servers from their "
            "--state-dir, and save() the job"
        )
    try:
        step = checks.integer("its step", reader.meta.get("step", 0), 0, 1 << 62)
        specs = [
            entry.parameter if entry.kind == PARAMETER else TableSpec.from_fields(entry.spec)
            for entry in entries
        ]
    except (Error, WireError) as error:
        raise BadCheckpoint(f"{folder} is not a job's checkpoint: {error}") from None
    named = {spec.name: spec for spec in specs}
    if [entry.name for entry in entries] != [*named]:
        raise BadCheckpoint(f"{folder} is not a job's checkpoint: its names contradict each other")
    return step, named
