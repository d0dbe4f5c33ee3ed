"""Changes of hyperparameters that trainers ask for during one round."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

from aiops.server.job.members import Member

Values: TypeAlias = dict[str, Any]


class Proposal(NamedTuple):
    """The values that one member has asked for, for one parameter or table."""

    member: int
    param: int
    values: Values


class Proposals:
    """Collects a round's changes. For each setting, the most senior member's last value wins.

    A scheduler gives many parameters the same values, so those share one dictionary, which is
    never changed, and are told apart by its identity.
    """

    def __init__(self) -> None:
        self._by_member: dict[Member, dict[int, Values]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_member)

    def add(self, member: Member, params: list[int], values: Values) -> None:
        # They are hashed, and a state folder gives `betas` back as a list.
        values = {key: tuple(each) if type(each) is list else each for key, each in values.items()}
        proposed = self._by_member.setdefault(member, {})
        for group in _sharing(params, [proposed]):
            proposed.update(dict.fromkeys(group, proposed.get(group[0], {}) | values))

    def forget(self, member: Member) -> None:
        self._by_member.pop(member, None)

    def drop(self, param: int) -> None:
        for proposed in self._by_member.values():
            proposed.pop(param, None)

    def winners(self, params: Collection[int]) -> list[tuple[list[int], Values]]:
        """Groups the parameters by their winning values, which may be none."""
        members = sorted(self._by_member, key=lambda member: member.precedence, reverse=True)
        proposals = [self._by_member[member] for member in members]
        groups: dict[tuple[tuple[str, Any], ...], list[int]] = {}
        for group in _sharing(params, proposals):
            values: Values = {}
            for proposed in proposals:
                values |= proposed.get(group[0], {})
            groups.setdefault(tuple(values.items()), []).extend(group)
        return [(group, dict(values)) for values, group in groups.items()]

    def grouped(self) -> list[dict[str, Any]]:
        """Returns the winning values as a verdict carries them."""
        if not self._by_member:
            return []
        params = dict.fromkeys(itertools.chain(*self._by_member.values()))
        return [{"params": group, "values": values} for group, values in self.winners(params)]

    def clear(self) -> None:
        self._by_member.clear()

    def export(self) -> list[Proposal]:
        return [
            Proposal(member.id, param, values)
            for member, proposed in self._by_member.items()
            for param, values in proposed.items()
        ]


def _sharing(params: Collection[int], proposals: list[dict[int, Values]]) -> list[list[int]]:
    """Groups the parameters that have the same dictionary, or none, in each of `proposals`."""
    groups: dict[tuple[int, ...], list[int]] = {}
    identities = [map(id, map(proposed.get, params)) for proposed in proposals]
    for entry in zip(params, *identities, strict=True):
        groups.setdefault(entry[1:], []).append(entry[0])
    return list(groups.values())
