"""Reads a batch for an `EmbeddingBagCollection`: each feature's ids, bags and weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import aiops
from aiops.protocol import columns
from aiops.torch.embedding import EmbeddingBag
from aiops.torch.table_gradient import Ids

_KEYED_METHODS = "keys", "values", "lengths", "weights_or_none"


class Feature(NamedTuple):
    """Flat ids on the host. Bag `i` has those from `bounds[i] - bounds[0]` on."""

    ids: Ids
    bounds: Ids
    weights: Tensor | None

    def without(self, padding: int) -> Feature:
        if (kept := self.ids != padding).all():
            return self
        bounds = np.append(0, kept.cumsum())[self.bounds - self.bounds[0]]
        weights = self.weights
        if weights is not None:
            weights = weights[torch.from_numpy(kept.nonzero()[0]).to(weights.device)]
        return Feature(self.ids[kept], bounds, weights)


def read(
    modules: Mapping[str, EmbeddingBag], batch: Any, is_weighted: bool | None
) -> tuple[list[Feature], object]:
    """Returns a feature for each module, and the ids of the first as they were given."""
    if isinstance(batch, Mapping):
        _require_all(modules, batch)
        calls = [_arguments(module, batch[key]) for key, module in modules.items()]
        features = [
            _from_call(*each) for each in zip(modules, modules.values(), calls, strict=True)
        ]
        _require_same_samples(modules, features)
        return features, calls[0][0]
    if all(callable(getattr(batch, method, None)) for method in _KEYED_METHODS):
        return _from_keyed(modules, batch, is_weighted), batch.values()
    if (named := columns.by_name(batch)) is not None:
        return read(modules, dict(named), is_weighted)
    raise aiops.InvalidType(
        "an EmbeddingBagCollection takes a KeyedJaggedTensor, a DataFrame, an Arrow table, or a "
        "dict with each feature's ids, (ids, offsets) or (ids, offsets, weights); got "
        f"{type(batch).__name__}"
    )


def _arguments(module: EmbeddingBag, given: Any) -> tuple[Any, ...]:
    """Returns a dict's entry as the arguments of its module."""
    if isinstance(given, Tensor):
        return (given,)
    if isinstance(given, list) and given and isinstance(given[0], Tensor) and given[0].ndim:
        return tuple(given)  # A DataLoader makes lists of tuples.
    if hasattr(given, "weights_or_none"):  # TorchRec's JaggedTensor.
        offsets = given.offsets()[: None if module.include_last_offset else -1]
        return given.values(), offsets, given.weights_or_none()
    return given if isinstance(given, tuple) else (given,)


def _from_call(key: str, module: EmbeddingBag, call: tuple[Any, ...]) -> Feature:
    if not 1 <= len(call) <= 3:
        raise aiops.InvalidType(
            f"feature {key!r} takes ids, (ids, offsets) or (ids, offsets, weights); got "
            f"{len(call)} entries. Give the ids of all samples as one tensor"
        )
    given, offsets, weights, *_ = (*call, None, None)
    ids, lists = column = module._on_host(given)
    if offsets is None and lists is None and ids.ndim == 1:  # One id for each sample.
        bounds = np.arange(len(ids) + 1)
        return Feature(ids, bounds, module._weights(ids, weights, bounds))
    return Feature(ids.reshape(-1), *module._bags(column, offsets, weights))


def _from_keyed(
    modules: Mapping[str, EmbeddingBag], batch: Any, is_weighted: bool | None
) -> list[Feature]:
    places = {key: place for place, key in enumerate(batch.keys())}
    _require_all(modules, places)
    if len(places) != len(batch.keys()):
        raise aiops.InvalidArgument(
            f"the KeyedJaggedTensor repeats a key, in {batch.keys()}; give each its own name"
        )
    if getattr(batch, "variable_stride_per_key", bool)():
        raise aiops.InvalidArgument(
            "the KeyedJaggedTensor has a variable stride, and an EmbeddingBagCollection needs one "
            "bag of each feature for each sample; make it without stride_per_key_per_rank"
        )
    ids = next(iter(modules.values()))._on_host(batch.values()).values
    lengths = batch.lengths().numpy(force=True).reshape(-1)
    weights = _keyed_weights(modules, batch, is_weighted)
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
        features.append(
            Feature(own, bounds[place * samples : (place + 1) * samples + 1], own_weights)
        )
    return features


def _keyed_weights(
    modules: Mapping[str, EmbeddingBag], batch: Any, is_weighted: bool | None
) -> Any:
    weights = None if is_weighted is False else batch.weights_or_none()
    if weights is None and is_weighted:
        raise aiops.InvalidArgument(
            "the collection has is_weighted=True, and the KeyedJaggedTensor has no weights; give "
            "it some, or leave is_weighted out"
        )
    for key, module in () if weights is None else modules.items():
        if module.mode != "sum":
            raise aiops.InvalidArgument(
                f"the KeyedJaggedTensor has weights, which need mode='sum', and feature {key!r} "
                f"has mode={module.mode!r}; to ignore them, give the collection is_weighted=False"
            )
    return weights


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
