"""The types of a checkpoint's content, and the rules that its writer and its reader enforce."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from aiops import checks
from aiops.errors import InvalidArgument, InvalidType, LimitExceeded
from aiops.protocol import DIMENSIONS_MAX
from aiops.protocol.spec import Spec
from wire import Array, WireError
from wire.dtypes import CODES, DTYPES

Json: TypeAlias = dict[str, Any]

PARAMETER, TABLE = "parameter", "table"
PART_BYTES_MAX = 256 << 20


@dataclass(frozen=True)
class Entry:
    """A parameter, a table, or something of the writer's own kind. Kind and name identify it."""

    kind: str
    name: str
    spec: Json = field(default_factory=dict)  # Of a parameter: `Spec.to_fields()`.
    meta: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        checks.name("an entry's kind", self.kind)
        checks.name("an entry's name", self.name)
        _require_object(f"the spec of {self}", self.spec)
        _require_object(f"the meta of {self}", self.meta)

    def __str__(self) -> str:
        kind = self.kind if self.kind in (PARAMETER, TABLE) else repr(self.kind)
        return f"{kind} {self.name!r}"

    @cached_property
    def parameter(self) -> Spec:
        """The parsed spec of an entry of kind `PARAMETER`."""
        try:
            spec = Spec.from_fields(json.loads(to_json(self.spec)))
        except WireError as error:
            raise InvalidArgument(f"{self} has a bad spec: {error}") from None
        if spec.name != self.name:
            raise InvalidArgument(f"{self} has the spec of {spec.name!r}")
        return spec


@dataclass(frozen=True, eq=False)
class Part:
    """Some of an entry's data.

    All `rows` are equally long, and a large part is cut along them: each cut repeats `meta` and
    advances `start`, and the first keeps `extras`. A parameter's rows are flat, include `values`,
    and begin at its element `start`. A table's `values` [n, dim] come with int64 `ids` [n].
    """

    entry: Entry
    rows: Mapping[str, Array] = field(default_factory=dict)
    start: int = 0
    meta: Json = field(default_factory=dict)
    extras: Mapping[str, Array] = field(default_factory=dict)


class Layout(NamedTuple):
    """The dtype and shape of a stored tensor."""

    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Array) -> Layout:
        if tensor.dtype not in CODES:
            raise InvalidType(f"a checkpoint cannot hold dtype {tensor.dtype}; convert it")
        return cls(CODES[tensor.dtype], tensor.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Outline:
    """Describes a part and its tensors' layouts, without their data."""

    entry: Entry
    rows: dict[str, Layout]
    start: int
    meta: Json
    extras: dict[str, Layout]

    def __post_init__(self) -> None:
        checks.integer(f"the start of a part of {self.entry}", self.start, 0, 1 << 62)
        _require_object(f"the meta of a part of {self.entry}", self.meta)
        for name, (_, shape) in (*self.rows.items(), *self.extras.items()):
            checks.name("a tensor's name", name)
            require_shape(name, shape)
        lengths = {layout.shape[:1] for layout in self.rows.values()}
        if len(lengths) > 1 or () in lengths:
            raise self._needs("rows of one length")
        values = self.rows.get("values")
        if self.entry.kind == PARAMETER:
            dtype = CODES[self.entry.parameter.dtype]
            if values is None or values.dtype != dtype:
                raise self._needs(f"'values' of dtype {dtype}")
            if any(len(layout.shape) != 1 for layout in self.rows.values()):
                raise self._needs("flat rows")
        elif self.entry.kind == TABLE and values is not None:
            ids = self.rows.get("ids")
            if len(values.shape) != 2 or ids != ("i64", (self.length,)):
                raise self._needs("'values' [n, dim] with 'ids' [n] of dtype i64")

    @property
    def length(self) -> int:
        return next((layout.shape[0] for layout in self.rows.values()), 0)

    @property
    def nbytes(self) -> int:
        return sum(layout.nbytes for layout in (*self.rows.values(), *self.extras.values()))

    def require_bounded(self) -> None:
        if self.nbytes > PART_BYTES_MAX:
            raise LimitExceeded(
                f"a part of {self.entry} has {self.nbytes} bytes that cannot be cut, and the "
                f"limit is {PART_BYTES_MAX}; store them as rows"
            )

    def _needs(self, what: str) -> InvalidArgument:
        rows = {name: tuple(layout) for name, layout in self.rows.items()}
        return InvalidArgument(f"a part of {self.entry} needs {what}, got {rows}")


class Census:
    """Checks that the parts fit together: each parameter covered once, a table's rows all alike."""

    def __init__(self) -> None:
        self._ranges: dict[str, list[tuple[int, int]]] = {}
        self._table_rows: dict[str, tuple[str, int]] = {}

    def count(self, part: Outline) -> None:
        entry = part.entry
        if entry.kind == PARAMETER:
            stop, size = part.start + part.length, math.prod(entry.parameter.shape)
            if stop > size:
                raise InvalidArgument(f"{entry} has {size} elements, and a part ends at {stop}")
            if part.length:
                self._ranges.setdefault(entry.name, []).append((part.start, stop))
        elif entry.kind == TABLE and (values := part.rows.get("values")):
            row = values.dtype, values.shape[1]
            if (first := self._table_rows.setdefault(entry.name, row)) != row:
                raise InvalidArgument(f"{entry} has rows of both {first} and {row}")

    def finish(self, entries: list[Entry], shard: tuple[int, int] | None) -> None:
        for entry in entries:
            if entry.kind != PARAMETER:
                continue
            covered, size = 0, math.prod(entry.parameter.shape)
            for start, stop in (*sorted(self._ranges.get(entry.name, ())), (size, size)):
                if start < covered:
                    raise InvalidArgument(f"{entry} has element {start} twice")
                if start > covered and is_whole(shard):
                    raise InvalidArgument(f"{entry} lacks elements {covered} to {start - 1}")
                covered = stop


def is_whole(shard: tuple[int, int] | None) -> bool:
    return shard is None or shard[1] == 1


def require_shape(name: str, shape: tuple[int, ...]) -> None:
    """Refuses a shape that NumPy could not allocate, even for an empty tensor."""
    if (
        len(shape) > DIMENSIONS_MAX
        or min(shape, default=0) < 0
        or math.prod(filter(None, shape)) >= 1 << 56
    ):
        raise InvalidArgument(f"the tensor {name!r} has an impossible shape")


def to_json(value: object) -> str:
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"a checkpoint's spec and meta must be JSON: {error}") from None


def from_json(text: bytes | str) -> Json:
    value: Json = json.loads(text)
    _require_object("its JSON", value)
    return value


def _require_object(what: str, value: object) -> None:
    if not isinstance(value, dict):
        raise InvalidType(f"{what} must be a JSON object, got {type(value).__name__}")
