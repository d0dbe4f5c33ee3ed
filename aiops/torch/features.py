"""Reads a batch for an `EmbeddingBagCollection`: each feature's ids, bags and weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import aiops
from aiops.torch.embedding import EmbeddingBag
from aiops.torch.table_gradient import Ids

_KEYED_METHODS = "keys", "values", "lengths", "weights_or_none"


class Feature(NamedTuple):
    """Flat ids on the host. Bag `i` has those from `bounds[i] - bounds[0]` on."""

    ids: Ids
    bounds: Ids
    weights: Tensor | None

    def without(self, padding: int | None) -> Feature:
        if padding is None or (kept := self.ids != padding).all():
            return self
        bounds = np.append(0, kept.cumsum())[self.bounds - self.bounds[0]]
        weights = self.weights
        if weights is not None:
            weights = weights[torch.from_numpy(kept.nonzero()[0]).to(weights.device)]
        return Feature(self.ids[kept], bounds, weights)


def read(modules: Mapping[str, EmbeddingBag], batch: Any) -> tuple[list[Feature], object]:
    """Returns a feature for each module, and the ids of the first as they were given."""
    if isinstance(batch, Mapping):
        _require_all(modules, batch)
        calls = [each if type(each) is tuple else (each,) for each in map(batch.get, modules)]
        features = [
            _from_call(*each) for each in zip(modules, modules.values(), calls, strict=True)
        ]
        _require_same_samples(modules, features)
        return features, calls[0][0]
    if all(callable(getattr(batch, method, None)) for method in _KEYED_METHODS):
        return _from_keyed(modules, batch), batch.values()
    raise aiops.InvalidType(
        "an EmbeddingBagCollection takes a KeyedJaggedTensor, or a dict with each feature's ids, "
        f"(ids, offsets) or (ids, offsets, weights); got {type(batch).__name__}"
    )


def _from_call(key: str, module: EmbeddingBag, call: tuple[Any, ...]) -> Feature:
    if not 1 <= len(call) <= 3:
        raise aiops.InvalidType(
            f"feature {key!r} takes ids, (ids, offsets) or (ids, offsets, weights); got a tuple of "
            f"{len(call)}. Give ids as a tensor or a list"
        )
    given, offsets, weights, *_ = (*call, None, None)
    ids = module._on_host(given)
    if offsets is None and getattr(given, "ndim", ids.ndim) == 1:  # One id for each sample.
        return Feature(ids, np.arange(len(ids) + 1), module._weights(ids, weights))
    return Feature(ids.reshape(-1), *module._bags(ids, given, offsets, weights))


def _from_keyed(modules: Mapping[str, EmbeddingBag], batch: Any) -> list[Feature]:
    places = {key: place for place, key in enumerate(batch.keys())}
    _require_all(modules, places)
    if getattr(batch, "variable_stride_per_key", bool)():
        raise aiops.InvalidArgument(
            "the KeyedJaggedTensor has a variable stride, and an EmbeddingBagCollection needs one "
            "bag of each feature for each sample; make it without stride_per_key_per_rank"
        )
    ids = next(iter(modules.values()))._on_host(batch.values())
    lengths, weights = batch.lengths().numpy(force=True).reshape(-1), batch.weights_or_none()
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=bounds[1:])
    samples, odd = divmod(len(lengths), len(places))
    if odd or ids.shape != (bounds[-1],) or lengths.min(initial=0) < 0:
        raise aiops.InvalidArgument(
            f"the KeyedJaggedTensor has {len(places)} keys, values of shape {ids.shape}, and "
            f"{len(lengths)} lengths that add up to {bounds[-1]}; it needs as many lengths for "
            "each key, none negative, that add up to the number of values"
        )
    if weights is not None and weights.shape != ids.shape:
        raise aiops.Mismatch(
            f"the KeyedJaggedTensor's weights must have its values' shape {ids.shape}, got "
            f"{tuple(weights.shape)}"
        )
    edges = bounds[::samples].tolist() if samples else [0] * (len(places) + 1)
    shares = None if weights is None else weights.split(np.diff(edges).tolist())
    features = []
    for key, module in modules.items():
        own = ids[edges[place := places[key]] : edges[place + 1]]
        own_weights = None if shares is None else module._weights(own, shares[place])
        features.append(Feature(own, bounds[place * samples :][: samples + 1], own_weights))
    return features


def _require_all(modules: Mapping[str, EmbeddingBag], given: Mapping[Any, Any]) -> None:
    if missing := [key for key in modules if key not in given]:
        raise aiops.InvalidArgument(
            f"the batch lacks the feature {missing[0]!r}, and has {[*given]}; give it that one "
            "too, with empty bags if need be"
        )


def _require_same_samples(modules: Mapping[str, EmbeddingBag], features: list[Feature]) -> None:
    keys = {len(each.bounds) - 1: key for key, each in zip(modules, features, strict=True)}
    if len(keys) > 1:
        (count, key), (other_count, other), *_ = keys.items()
        raise aiops.Mismatch(
            f"feature {key!r} has {count} bags, and {other!r} has {other_count}; give each "
            "feature one bag for each sample, empty if need be"
        )
