"""The calls that a mirror and an opened checkpoint have in common."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aiops import checks
from aiops.rows.batch import RowBatch
from wire import Array

if TYPE_CHECKING:
    from aiops.serving.contents import Contents  # It loads the kernels.


class Weights:
    """A job's parameters and tables in this process. Its calls are a client's, but they use no
    network and are never awaited. Any thread may make them, and each answers from one step."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def step(self) -> int:
        """The steps that the job had finished when it had these weights."""
        return self._contents.step

    def names(self) -> list[str]:
        return [*self._contents.entries]

    def pull(self, name: str) -> Array:
        """A copy of a parameter."""
        return self._contents.pull_all([checks.name("a parameter's name", name)])[name]

    def pull_all(self, names: Sequence[str]) -> dict[str, Array]:
        return self._contents.pull_all(checks.names("pull_all()", names))

    def pull_rows(self, name: str, ids: Any) -> Array:
        """The rows of a table or a parameter. An id without one gives its first value."""
        return self._contents.pull_many({checks.name("a table's name", name): ids})[name]

    def pull_many(self, ids: Mapping[str, Any]) -> dict[str, Array]:
        """Does `pull_rows()` for each name in `ids`."""
        return self._contents.pull_many(checks.mapping("pull_many()", "names and ids", ids))

    def pull_batch(self, features: Mapping[str, Any] | Sequence[tuple[str, Any]]) -> RowBatch:
        """Returns one row for each distinct id of several tables."""
        return self._contents.pull_batch(checks.features("pull_batch()", features))

    def count_rows(self, name: str) -> int:
        return self._contents.count_rows(name)

    def scan_rows(self, name: str) -> Iterator[tuple[Array, Array]]:
        """Yields a table's ids and rows in chunks. A row that exists throughout comes once."""
        return self._contents.scan_rows(name)

    def digest(self, name: str) -> str:
        """The checksum that `client.digest()` gives for a table with these ids and rows."""
        return self._contents.digest(name)
