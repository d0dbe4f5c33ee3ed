"""Changes of hyperparameters that trainers ask for during one round."""

from __future__ import annotations

from typing import Any

from aiops.server.job.members import Member


class Proposals:
    """For each hyperparameter of each parameter, the lowest rank's last word wins."""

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
        for member in sorted(proposed, key=lambda member: -member.rank):
            values.update(proposed[member])
        return values

    def grouped(self) -> list[dict[str, Any]]:
        """As a verdict carries them. A scheduler gives many parameters the same values."""
        if not self._by_param:
            return []
        groups: dict[tuple[tuple[str, Any], ...], list[int]] = {}
        for param in self._by_param:
            groups.setdefault(tuple(self.values(param).items()), []).append(param)
        return [{"params": params, "values": dict(values)} for values, params in groups.items()]

    def clear(self) -> None:
        self._by_param.clear()
