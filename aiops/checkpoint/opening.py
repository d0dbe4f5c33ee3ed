"""Reads a checkpoint's weights into this process, to serve them."""

from __future__ import annotations

from collections.abc import Sequence

from aiops import checks
from aiops.checkpoint import jobs
from aiops.checkpoint.disk import PathLike
from aiops.checkpoint.reader import Reader
from aiops.errors import BadCheckpoint, InvalidType, Mismatch, NonFinite, UnknownName
from aiops.serving.weights import Weights


def open(path: PathLike, names: Sequence[str] | None = None) -> Weights:
    """Returns the values of these parameters and tables, or of all, without optimizer state. The
    folder is not needed afterwards."""
    from aiops.serving.contents import Contents  # It loads the kernels.
    from aiops.serving.tables import TableUpdate

    with Reader(path) as reader:
        (step, specs), folder = jobs.step_and_specs(reader), repr(str(reader.folder))
        wanted = [*specs] if names is None else checks.names("open()", names)
        if unknown := [name for name in wanted if name not in specs]:
            raise UnknownName(
                f"{folder} has no parameter or table {unknown[0]!r}; it has {checks.some(specs)}"
            )
        contents = Contents(f"the checkpoint {folder}")
        updates = {name: contents.update(specs[name], whole=True) for name in wanted}
        for part in reader.parts(lambda entry: jobs.is_weights(entry) and entry.name in updates):
            if (values := part.rows.get("values")) is None:
                continue
            try:
                if isinstance(update := updates[part.entry.name], TableUpdate):
                    update.add(part.rows["ids"], values)
                else:
                    update.add(slice(part.start, part.start + len(values)), values)
            except (InvalidType, Mismatch, NonFinite) as error:
                raise BadCheckpoint(f"{folder} is not whole: {error}") from None
    contents.publish(step, [*updates], updates)
    return Weights(contents)
