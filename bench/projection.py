"""Fits a server's CPU time per round to what the round carries, and extends that on paper."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

LINK_BITS_PER_SECOND = 25e9  # An assumption: of each trainer and of each shard, each way.
TRAINERS, SHARDS = (64, 1024), (1, 8, 64)


class Costs(NamedTuple):
    """Seconds of a shard's CPU in one round."""

    per_message: float  # One trainer's commit and its answer.
    per_tensor_sent: float
    per_byte_sent: float  # Received, added, and sent back.
    per_tensor_updated: float
    per_byte_updated: float
    per_round: float


class Round(NamedTuple):
    """One shard's share of a round."""

    trainers: int
    tensors: float
    nbytes: float

    def counts(self) -> list[float]:
        """How often it pays each of the `Costs`."""
        trainers, tensors, nbytes = self
        return [trainers, trainers * tensors, trainers * nbytes, tensors, nbytes, 1]

    def cpu_seconds(self, costs: Costs) -> dict[str, float]:
        paid = Costs(*(count * cost for count, cost in zip(self.counts(), costs, strict=True)))
        return {
            "shard's CPU, on messages": paid.per_message + paid.per_round,
            "shard's CPU, on tensors": paid.per_tensor_sent + paid.per_tensor_updated,
            "shard's CPU, on bytes": paid.per_byte_sent + paid.per_byte_updated,
        }


def fit(cases: Mapping[str, Any]) -> tuple[Costs, float]:
    """Least squares on the relative errors, with no cost below zero; and the largest error."""
    terms = np.array(
        [
            np.divide(
                Round(case["trainers"], case["tensors"], case["bytes"]).counts(),
                statistics.median(case["server_cpu_ms"]) / 1e3,
            )
            for case in cases.values()
        ]
    )
    scale, kept = terms.max(axis=0), np.ones(terms.shape[1], bool)
    while True:
        costs = np.zeros(len(kept))
        costs[kept] = np.linalg.lstsq((terms / scale)[:, kept], np.ones(len(terms)))[0]
        if costs.min() >= 0:
            costs /= scale
            return Costs(*costs.tolist()), float(np.abs(terms @ costs - 1).max())
        kept[costs.argmin()] = False


class Outlook(NamedTuple):
    cpu_seconds: float
    link_seconds: float
    memory_bytes: float
    limit: str


def outlook(costs: Costs, trainers: int, shards: int, tensors: int, nbytes: int) -> Outlook:
    """For the busiest shard, taking the model to spread evenly."""
    share = Round(trainers, math.ceil(tensors / shards), nbytes / shards)
    cpu = share.cpu_seconds(costs)
    link = 8 * max(trainers * share.nbytes, nbytes) / LINK_BITS_PER_SECOND
    limit = max(cpu, key=cpu.__getitem__) if sum(cpu.values()) > link else "links"
    # The weights, and room for one gradient of each trainer.
    return Outlook(sum(cpu.values()), link, (trainers + 1) * share.nbytes, limit)
