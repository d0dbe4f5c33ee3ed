"""Changes of hyperparameters that trainers ask for during one round."""

from __future__ import annotations

from typing import Any


class Proposals:
    """For each hyperparameter of each parameter, the lowest rank's last word wins."""

    def __init__(self) -> None:
        self._by_param: dict[int, dict[str, tuple[int, Any]]] = {}

    def add(self, rank: int, param: int, values: dict[str, Any]) -> None:
        proposed = self._by_param.setdefault(param, {})
        for key, value in values.items():
            if key not in proposed or rank <= proposed[key][0]:
                proposed[key] = rank, value

    def values(self, param: int) -> dict[str, Any]:
        return {key: value for key, (_, value) in self._by_param.get(param, {}).items()}

    def grouped(self) -> list[dict[str, Any]]:
        """As a verdict carries them. A scheduler gives many parameters the same values."""
        groups: dict[tuple[tuple[str, Any], ...], list[int]] = {}
        for param in self._by_param:
            groups.setdefault(tuple(self.values(param).items()), []).append(param)
        return [{"params": params, "values": dict(values)} for values, params in groups.items()]

    def clear(self) -> None:
        self._by_param.clear()
