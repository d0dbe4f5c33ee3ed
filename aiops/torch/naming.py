"""Chooses the names that a model's parameters have on the servers."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor

from aiops.protocol.model_layout import ModelLayout, Source
from aiops.torch import state
from aiops.torch.structure import Structure


class Naming:
    """A parameter's key is its name when it was first seen. One that takes another's place gets
    `NAME#2`, then `NAME#3`, so all trainers arrive at the same key without having to meet."""

    def __init__(self, stored: ModelLayout | None) -> None:
        self.keys: dict[Tensor, str] = {}
        self._generations: dict[str, int] = {}
        self._stored = dict(stored.parameters) if stored else {}
        self._first_stored = dict(self._stored)
        self._is_loading = False
        if stored and stored.is_partial:  # A parameter that does not fit needs another name.
            self._generations = dict(split(each.key) for each in stored.parameters.values())

    def loaded(self, stored: ModelLayout) -> None:
        """The next `update()` gives every parameter the key that it has in this checkpoint."""
        self._stored, self._first_stored, self._is_loading = dict(stored.parameters), {}, True

    def end_step(self) -> None:
        self._first_stored = {}

    def update(
        self, structure: Structure, resized: Collection[Tensor], unwanted: Collection[Tensor]
    ) -> dict[Tensor, Source]:
        """Gives a key to each parameter that is new or `resized`, but to an `unwanted` one only if
        the job has it already. Returns, for those that the job has, where their values are."""
        for param in resized:
            self.keys.pop(param, None)
        found: dict[Tensor, Source] = {}
        for entry, param in structure.keys.parameters.items():
            if param in found or (param in self.keys and not self._is_loading):
                continue
            if (source := self._source(entry, param)) and source not in found.values():
                found[param] = source
        taken = {source.key for source in found.values()}
        self.keys = {param: key for param, key in self.keys.items() if key not in taken}
        for param, source in found.items():
            self.keys[param] = source.key
            name, generation = split(source.key)
            self._generations[name] = max(generation, self._generations.get(name, 0))
        for param, name in structure.names.items():
            if param not in self.keys and param not in unwanted:
                self.keys[param] = self.next_key(name)
                self._generations[name] = self._generations.get(name, 0) + 1
        self._is_loading = False
        return found

    def next_key(self, name: str) -> str:
        generation = self._generations.get(name, 0) + 1
        return name if generation == 1 else f"{name}#{generation}"

    def _source(self, entry: str, param: Tensor) -> Source | None:
        if (source := self._stored.get(entry)) and state.fits(source, param):
            return self._stored.pop(entry)
        # Before its first step, a script repeats a replacement that the job has behind it.
        source = self._first_stored.get(entry)
        if source and split(source.key)[1] > 1 and state.fits(source, param):
            return source
        return None


def split(key: str) -> tuple[str, int]:
    """A key's name, and how many parameters have had that name."""
    name, mark, number = key.rpartition("#")
    return (name, int(number)) if mark and number.isdecimal() else (key, 1)
