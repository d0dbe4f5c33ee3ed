"""Streams a checkpoint's plain weights into one safetensors file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from aiops.checkpoint import datafile, disk, manifest, models
from aiops.checkpoint.content import PARAMETER, TABLE, Json, Layout, is_whole, to_json
from aiops.checkpoint.models import Weight
from aiops.checkpoint.reader import Reader
from aiops.errors import InvalidArgument
from wire.dtypes import DTYPES


def export(
    checkpoint: disk.PathLike,
    output: disk.PathLike,
    *,
    tables: bool = True,
    optimizer: str | Sequence[str] | None = None,
    plain: bool = False,
) -> list[str]:
    """Writes the weights, without optimizer state, and returns their names.

    Of a `ServerOptimizer` job it writes the model's `state_dict()`; where the job has several,
    `optimizer` names the one, or those that share the model. With `plain`, or in any other job,
    it writes each parameter under its registered name. `output` is replaced whole or not at all.
    """
    path = disk.absolute(output)
    with Reader(checkpoint) as reader, disk.writing(path):
        _require_replaceable(path, reader.folder)
        if reader.shard and not is_whole(reader.shard):
            raise InvalidArgument(
                f"{str(reader.folder)!r} has only shard {reader.shard[0]} of {reader.shard[1]}; "
                "export a checkpoint that client.save() wrote"
            )
        table_weights = _tables(reader)  # Also checks the sizes that the output will be given.
        weights = _parameters(reader, optimizer, plain) + (table_weights if tables else [])
        header, offsets = _lay_out(weights)
        with disk.replacing(path) as descriptor:
            disk.write_at(descriptor, header, 0)
            _copy(reader, weights, descriptor, {k: len(header) + at for k, at in offsets.items()})
    return [weight.name for weight in weights]


def _require_replaceable(path: Path, folder: Path) -> None:
    if path.exists() and not path.is_file():
        raise InvalidArgument(f"{str(path)!r} is not a file; name one, such as model.safetensors")
    if path == folder / manifest.NAME or manifest.DATA_FILE.fullmatch(path.name):
        raise InvalidArgument(f"{str(path)!r} belongs to a checkpoint; name another file")


def _parameters(reader: Reader, optimizer: str | Sequence[str] | None, plain: bool) -> list[Weight]:
    present = models.optimizer_names(reader)
    chosen = [optimizer] if isinstance(optimizer, str) else list(optimizer or ())
    if plain and chosen:
        raise InvalidArgument("a plain export has all parameters; name no optimizer with it")
    if unknown := [name for name in chosen if name not in present]:
        raise InvalidArgument(
            f"the checkpoint has no ServerOptimizer named {unknown[0]!r}; it has {present}"
        )
    if plain or not present:
        return [Weight.of(entry.name, entry) for entry in reader.entries if entry.kind == PARAMETER]
    if not chosen and len(present) > 1:
        raise InvalidArgument(
            f"the checkpoint has the ServerOptimizers {present}; choose with --optimizer, once "
            "for each that trains the model"
        )
    return models.state_dict(reader, chosen or present)


def _tables(reader: Reader) -> list[Weight]:
    found: dict[str, Layout] = {}
    for part in reader.outlines():
        if part.entry.kind == TABLE and (values := part.rows.get("values")):
            before = found[part.entry.name].shape[0] if part.entry.name in found else 0
            found[part.entry.name] = Layout(values.dtype, (before + part.length, values.shape[1]))
    weights = []
    for entry in reader.entries:
        if entry.kind == TABLE:
            dim = entry.spec.get("dim")
            empty = Layout("f32", (0, dim if type(dim) is int and 0 <= dim < 1 << 32 else 0))
            values = found.get(entry.name, empty)
            weights += [
                Weight(f"{entry.name}.ids", Layout("i64", values.shape[:1]), entry, "ids"),
                Weight(f"{entry.name}.values", values, entry),
            ]
    return weights


def _lay_out(weights: list[Weight]) -> tuple[bytes, dict[str, int]]:
    """Returns the header and each tensor's offset. Wide dtypes come first, to align them all."""
    header: Json = {datafile.METADATA: {"format": "pt"}}  # Hugging Face's loaders ask for it.
    offsets, offset = {}, 0
    for weight in sorted(weights, key=lambda weight: -DTYPES[weight.layout.dtype].itemsize):
        if weight.name in header:
            raise InvalidArgument(
                f"the name {weight.name!r} would be in the file twice; if one is a table's, "
                "leave the tables out"
            )
        header[weight.name] = datafile.describe(weight.layout, offset)
        if weight.stored_as:
            header[weight.name]["dtype"] = weight.stored_as
        offsets[weight.name] = offset
        offset += weight.layout.nbytes
    return datafile.frame(to_json(header)), offsets


def _copy(reader: Reader, weights: list[Weight], descriptor: int, offsets: dict[str, int]) -> None:
    by_entry: dict[tuple[str, str], list[Weight]] = {}
    for weight in weights:
        by_entry.setdefault((weight.entry.kind, weight.entry.name), []).append(weight)
    table_bytes: Counter[str] = Counter()
    for part in reader.parts(lambda entry: (entry.kind, entry.name) in by_entry):
        if "values" not in part.rows:
            continue
        for weight in by_entry[part.entry.kind, part.entry.name]:
            tensor = part.rows[weight.tensor]
            if part.entry.kind == TABLE:
                at = table_bytes[weight.name]
                table_bytes[weight.name] += tensor.nbytes
            else:
                at = part.start * tensor.itemsize - weight.offset
            inside = disk.raw(tensor)[max(0, -at) : max(0, weight.layout.nbytes - at)]
            disk.write_at(descriptor, inside, offsets[weight.name] + max(0, at))
