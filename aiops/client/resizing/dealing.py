"""Deals a job's blocks out to a new set of shards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from aiops.protocol.placement import Placement


def deal(placements: Sequence[Placement], stays: Mapping[int, int], shards: int) -> list[Placement]:
    """Returns the parameters with the same ids and blocks, each spread evenly. Within that, as many
    blocks as can stay on their server. `stays` has the new numbers of the old shards that do."""
    fair = sum(each.nbytes for each in placements) / shards
    sizes = [each.nbytes / max(len(each.shards), 1) for each in placements]
    even = sum(size * (len(p.shards) // shards) for size, p in zip(sizes, placements, strict=True))
    loads, dealt = [even] * shards, {}
    for size, old in sorted(zip(sizes, placements, strict=True), key=lambda pair: -pair[0]):
        holders = [stays.get(shard) for shard in old.shards]
        held, (each, spare) = Counter(holders), divmod(len(holders), shards)
        quotas = [each] * shards
        order = [
            (not (held[shard] > each and loads[shard] + size <= fair), loads[shard], shard)
            for shard in range(shards if spare else 0)
        ]
        for *_, shard in sorted(order)[:spare]:
            quotas[shard] += 1
            loads[shard] += size
        owners = np.array(_owners(holders, quotas), old.owners.dtype)
        dealt[old.id] = Placement(old.id, old.spec, owners)
    return [dealt[each.id] for each in placements]


def _owners(holders: list[int | None], quotas: list[int]) -> list[int]:
    kept: list[int | None] = []
    for holder in holders:
        kept.append(holder if holder is not None and quotas[holder] else None)
        if holder is not None and quotas[holder]:
            quotas[holder] -= 1
    takers = (shard for shard, quota in enumerate(quotas) for _ in range(quota))
    return [next(takers) if owner is None else owner for owner in kept]
