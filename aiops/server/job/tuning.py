"""Changes of hyperparameters that trainers ask for during one round."""

from __future__ import annotations

from typing import Any, NamedTuple

from aiops.server.job.members import Member


class Proposal(NamedTuple):
    """The values that one member has asked for, for one parameter or table."""

    member: int
    param: int
    values: dict[str, Any]


class Proposals:
    """Collects a round's changes. For each setting, the most senior member's last value wins."""

    def __init__(self) -> None:
        self._by_param: dict[int, dict[Member, dict[str, Any]]] = {}

    def add(self, member: Member, param: int, values: dict[str, Any]) -> None:
        self._by_param.setdefault(param, {}).setdefault(member, {}).update(values)

    def forget(self, member: Member) -> None:
        for proposed in self._by_param.values():
            proposed.pop(member, None)

    def drop(self, param: int) -> None:
        self._by_param.pop(param, None)

    def values(self, param: int) -> dict[str, Any]:
        proposed, values = self._by_param.get(param, {}), {}
        for member in sorted(proposed, key=lambda member: member.precedence, reverse=True):
            values.update(proposed[member])
        return values

    def grouped(self) -> list[dict[str, Any]]:
        """Returns the winning values as a verdict carries them: grouped, since a scheduler gives
        many parameters the same."""
        if not self._by_param:
            return []
        groups: dict[tuple[tuple[str, Any], ...], list[int]] = {}
        for param in self._by_param:
            groups.setdefault(tuple(self.values(param).items()), []).append(param)
        return [{"params": params, "values": dict(values)} for values, params in groups.items()]

    def clear(self) -> None:
        self._by_param.clear()

    def export(self) -> list[Proposal]:
        return [
            Proposal(member.id, param, values)
            for param, proposed in self._by_param.items()
            for member, values in proposed.items()
        ]
