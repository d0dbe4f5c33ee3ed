"""A table's entries in a module's `state_dict()`: its rows and their state, or else a checksum."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

import aiops
from aiops.torch.client import Readable

log = logging.getLogger("aiops.torch")

MAX_STATE_BYTES = 256 << 20
_DIGEST = "digest"
_left_out = ContextVar("tables are left out of state dicts", default=False)


@contextlib.contextmanager
def without_tables() -> Iterator[None]:
    """Inside it, `state_dict()` has no entries for tables, and asks the servers for nothing."""
    token = _left_out.set(True)
    try:
        yield
    finally:
        _left_out.reset(token)


class TableState:
    """Copies one table from the servers to state dict entries, and back."""

    def __init__(self, client: Readable, name: str, dim: int, max_bytes: int) -> None:
        self._client, self._name, self._dim, self._max_bytes = client, name, dim, max_bytes
        is_trainer = isinstance(client, aiops.BlockingClient) and client.rank is not None
        self._trainer = cast(aiops.BlockingClient, client) if is_trainer else None
        self._first_step = self._trainer.step_count if self._trainer else 0
        self._warned = False

    def fits(self) -> bool:
        """Says whether a state dict would have the rows, and not only their checksum."""
        return self._nbytes() <= self._max_bytes

    def entries(self) -> dict[str, Tensor]:
        """Returns tensors that share no memory with each other, as safetensors demands."""
        if _left_out.get():
            return {}
        client, name = self._client, self._name
        if (nbytes := self._nbytes()) <= self._max_bytes:
            return {key: _tensor(array) for key, array in self._pull().items()}
        if not self._warned:
            self._warned = True
            log.warning(
                "table %r has %d bytes of rows, over max_state_bytes=%d, so state_dict() has only "
                "their checksum; save them with client.save(), as aiops does within a framework",
                *(name, nbytes, self._max_bytes),
            )
        return {_DIGEST: _tensor(np.frombuffer(client.digest(name).encode(), np.uint8))}

    def load(self, entries: Mapping[str, Any]) -> None:
        """Makes the table what `entries` say, or raises unless it is that already."""
        client, name = self._client, self._name
        state = self._arrays(entries)
        if self._follows_others():
            log.warning("table %r keeps the rows that the other trainers are training", name)
        elif _DIGEST in state:
            if state[_DIGEST].tobytes() != client.digest(name).encode():
                raise aiops.Mismatch(
                    f"the state dict has only a checksum of table {name!r}, which was larger than "
                    "max_state_bytes, and the servers have other rows; first client.load() what "
                    "client.save() wrote at the same step, or to keep the servers' rows, delete "
                    "the table's key from the state dict"
                )
        elif self._trainer is not None:
            self._trainer.assign_state(name, state, replicated=True)
        elif not self._has_rows(state["ids"], state["values"]):
            raise aiops.Mismatch(
                f"the state dict has other rows of table {name!r} than the servers, and a "
                "readonly client, a mirror or a checkpoint cannot change them; load it with a "
                "trainer's client, or to keep the servers' rows, delete the table's keys from "
                "the state dict"
            )

    def note_absence(self) -> None:
        """A state dict without the table loads strictly, which would hide that rows are lacking."""
        if self._client.count_rows(self._name) == 0:
            log.warning("the state dict has nothing for table %r, which has no rows", self._name)

    def _nbytes(self) -> int:
        return self._client.count_rows(self._name) * self._dim * 4

    def _pull(self) -> dict[str, np.ndarray[Any, Any]]:
        """A mirror or a checkpoint has no optimizer state."""
        source, name = self._client, self._name
        if isinstance(source, aiops.BlockingClient):
            return source.pull_state([name])[name]
        ids = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in source.scan_rows(name))])
        return {"ids": (ids := np.sort(ids)), "values": source.pull_rows(name, ids)}

    def _follows_others(self) -> bool:
        """Says whether this trainer is only starting, while others may be training the table."""
        if (client := self._trainer) is None:
            return False
        if client.joined_late:
            return True
        # In Async nobody waits for a slow starter, even one that connected in time.
        starting = isinstance(client.mode, aiops.Async) and client.step_count == self._first_step
        return starting and client.rank != client.leader and client.count_rows(self._name) > 0

    def _arrays(self, entries: Mapping[str, Any]) -> dict[str, np.ndarray[Any, Any]]:
        """Checks the entries, and converts them. The `weight` of an nn.Embedding has ids 0, 1..."""
        what = f"the state dict of table {self._name!r}"
        for key, value in entries.items():
            if not isinstance(value, Tensor):
                raise aiops.InvalidType(f"{key} in {what} must be a tensor, got {type(value)}")
        if entries.keys() == {"weight"}:
            weight = entries["weight"]
            entries = {"ids": torch.arange(weight.shape[:1].numel()), "values": weight}
        if entries.keys() != {_DIGEST}:
            if _DIGEST in entries or not entries.keys() >= {"ids", "values"}:
                raise aiops.Mismatch(
                    f"{what} must have ids and values, or only a digest, or only a weight; got "
                    f"{', '.join(entries)}. Keep all of a table's keys, or none"
                )
            ids, values = entries["ids"], entries["values"]
            if ids.dtype != torch.int64:
                raise aiops.InvalidType(
                    f"ids in {what} must be int64, got {ids.dtype}; leave them out of casts and "
                    "averages"
                )
            if ids.ndim != 1 or values.shape != (len(ids), self._dim):
                raise aiops.Mismatch(
                    f"{what} has ids of shape {tuple(ids.shape)} and values of shape "
                    f"{tuple(values.shape)}, and each id needs a row of dim={self._dim}"
                )
        return {
            key: (value.float() if value.is_floating_point() else value).numpy(force=True)
            for key, value in entries.items()
        }

    def _has_rows(self, ids: np.ndarray[Any, Any], values: np.ndarray[Any, Any]) -> bool:
        client, name = self._client, self._name
        return client.count_rows(name) == len(ids) and np.array_equal(
            client.pull_rows(name, ids), values
        )


def _tensor(array: np.ndarray[Any, Any]) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=("C", "W", "O")))
