"""Collects the parts of a step that were not applied, and turns them into an error."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from aiops.errors import Error, LimitExceeded, NonFinite
from wire import Message
from wire.frames import items


@dataclass(slots=True)
class Faults:
    """The gradients that were rejected as non-finite, the updates that overflowed, and a server's
    reason for refusing a table's gradient."""

    rejected: set[int] = field(default_factory=set)  # Ids of parameters and tables.
    overflowed: set[int] = field(default_factory=set)
    refusal: str | None = None

    def __bool__(self) -> bool:
        return bool(self.rejected or self.overflowed or self.refusal)

    def read(self, answer: Message) -> None:
        fields = answer.fields
        if fields.get("rejected") or fields.get("overflowed"):
            self.rejected.update(items(fields, "rejected", int))
            self.overflowed.update(items(fields, "overflowed", int))
        if fields.get("refusal") is not None:
            self.refusal = answer.get("refusal", str)

    def add(self, other: Faults) -> None:
        self.rejected |= other.rejected
        self.overflowed |= other.overflowed
        self.refusal = self.refusal or other.refusal

    def error(self, when: str, names_of: Callable[[Collection[int]], list[str]]) -> Error:
        parts = []
        for ids, fault in (
            (self.rejected, "the gradient of {} holds NaN or infinity, and that part is left out"),
            (self.overflowed, "the update of {} overflowed, and those elements are unchanged"),
        ):
            if ids:
                parts.append(fault.format(", ".join(map(repr, names_of(ids)))))
        if self.refusal is not None:
            parts.append(f"a server left out a table's gradient: {self.refusal}")
            return LimitExceeded(f"{when}, {'; '.join(parts)}. The rest is applied")
        return NonFinite(
            f"{when}, {'; '.join(parts)}. The rest is applied. "
            "Lower the learning rate, or pass skip=True for such steps"
        )
