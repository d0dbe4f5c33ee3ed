"""In which order a client asks the servers for a shard. It does no I/O, and is told the time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from aiops.protocol.shard_map import ShardMap
from wire.ledger import SILENCE_SECONDS

_PATIENCE_SECONDS_MIN = 0.5


class Whereabouts:
    """The newest map of a job that any of a client's sessions has heard of."""

    def __init__(
        self, map: ShardMap, named: Iterable[str] = (), by_id: Mapping[str, str] | None = None
    ) -> None:
        """The client may know a server by another address than the map does. It has `named` some,
        and those that have answered are in `by_id`."""
        self.map = map
        by_id = by_id or {}
        self.addresses = [by_id.get(server.id, server.address) for server in map.servers]
        self.all_addresses = list(dict.fromkeys([*self.addresses, *named]))

    def learn(self, map: ShardMap) -> None:
        if map.epoch > self.map.epoch:
            self.map = map

    def name_copy(self, shard: int) -> dict[str, object]:
        """Returns the fields with which a greeting asks for a shard's primary."""
        map = self.map
        primary = map.primaries[shard].token
        return {"shard": shard, "uid": map.uid, "epoch": map.epoch, "primary": primary}

    def holders(self, shard: int) -> list[str]:
        """Returns the addresses of a shard's primary, and of its backup if it has one."""
        map = self.map
        copies = map.primaries[shard], map.backups[shard]
        return [self.addresses[copy.server] for copy in copies if copy is not None]


class Search:
    """One search for a shard's primary. A holder that does not answer is left out for as long as it
    was waited for, and is given ever more time, since it may only be far away or busy."""

    def __init__(self, whereabouts: Whereabouts, shard: int) -> None:
        self._whereabouts, self._shard = whereabouts, shard
        self._silences: Counter[str] = Counter()
        self._silent_at: dict[str, float] = {}
        self._turn = shard

    def next_round(self, now: float) -> list[str]:
        """Returns whom to ask now: the shard's holders, and in turn one of the other servers, which
        may know a newer map."""

        def has_rested(address: str, seconds: float) -> bool:
            return address not in self._silent_at or now - self._silent_at[address] >= seconds

        holders = self._whereabouts.holders(self._shard)
        # Waiting for a silent server that has lost the shard would only hold up its successor.
        others = [
            address
            for address in self._whereabouts.all_addresses
            if address not in holders and has_rested(address, SILENCE_SECONDS)
        ]
        self._turn += 1
        other = [others[self._turn % len(others)]] if others else []
        return [each for each in holders if has_rested(each, self.patience(each))] + other

    def patience(self, address: str) -> float:
        doublings = min(max(self._silences[address] - 1, 0), 8)
        return min(_PATIENCE_SECONDS_MIN * (1 << doublings), SILENCE_SECONDS)

    def note_silent(self, address: str, now: float) -> None:
        self._silences[address] += 1
        self._silent_at[address] = now
