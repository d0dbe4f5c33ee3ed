"""Many features' `EmbeddingBag`s as one module, with one lookup and one autograd node."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

import aiops
from aiops import checks
from aiops.torch import features, lookups, pooling
from aiops.torch.embedding import EmbeddingBag
from aiops.torch.features import Feature
from aiops.torch.table_module import torch_optimizer, uncompiled


@dataclass(eq=False)  # So that wrappers such as DDP find its tensor.
class PooledFeatures:
    """An `EmbeddingBagCollection`'s output. It has the usual methods of TorchRec's KeyedTensor."""

    _values: Tensor
    _dims: dict[str, int]

    def values(self) -> Tensor:
        """All features side by side, in the collection's order: `[samples, sum of dims]`."""
        return self._values

    def keys(self) -> list[str]:
        return [*self._dims]

    def length_per_key(self) -> list[int]:
        return [*self._dims.values()]

    def to_dict(self) -> dict[str, Tensor]:
        return dict(self._by_key)

    def __getitem__(self, key: str) -> Tensor:
        return self._by_key[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._dims)

    @functools.cached_property
    def _by_key(self) -> dict[str, Tensor]:
        """One split, since the backward of each single slice would fill a tensor of full size."""
        with torch.set_grad_enabled(self._values.requires_grad):
            return dict(zip(self._dims, self._values.split(self.length_per_key(), 1), strict=True))


class EmbeddingBagCollection(nn.Module):
    """Pools each feature of a batch with the `EmbeddingBag` of its name. Features may share a
    module, or a table. The modules' own forward hooks do not run.

    A KeyedJaggedTensor's weights count, unless `is_weighted` is False. If True, it must have some.
    """

    def __init__(
        self, features: Mapping[str, EmbeddingBag], is_weighted: bool | None = None
    ) -> None:
        super().__init__()
        self.is_weighted = None if is_weighted is None else checks.flag("is_weighted", is_weighted)
        if not isinstance(features, Mapping | nn.ModuleDict) or not len(features):
            raise aiops.InvalidType(
                "an EmbeddingBagCollection takes a dict of at least one feature's name and "
                f"EmbeddingBag, got {type(features).__name__}"
            )
        # Not a ModuleDict, which refuses names such as "items".
        self.embedding_bags = nn.Module()
        for key, module in features.items():
            if not isinstance(key, str) or key in ("", "training") or "." in key:
                raise aiops.InvalidArgument(
                    f"a feature's name names its module, so it must be text without a dot, and not "
                    f"'training'; got {key!r}"
                )
            if not isinstance(module, EmbeddingBag):
                raise aiops.InvalidType(
                    f"feature {key!r} needs an aiops.torch.EmbeddingBag, got "
                    f"{type(module).__module__}.{type(module).__name__}"
                )
            self.embedding_bags._modules[key] = module
        lookups.source_of([*self._bags.values()])

    def __getitem__(self, key: str) -> EmbeddingBag:
        """Returns a feature's module."""
        return self._bags[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._bags)

    def forward(self, batch: Any) -> PooledFeatures:
        """Takes a KeyedJaggedTensor, a DataFrame, an Arrow table, or a dict with each feature's
        ids, `(ids, offsets)` or `(ids, offsets, weights)`."""
        dims = {key: each.dim for key, each in self._bags.items()}
        return PooledFeatures(uncompiled(self._pool)(batch), dims)

    def prefetch(self, batch: Any) -> None:
        """Announces the next step's batch. The sooner in this step, the more can be hidden."""
        uncompiled(self._prefetch)(batch)

    def torch_optimizer(self) -> torch.optim.Optimizer:
        """Returns an optimizer for torch's schedulers, with a param group for each table that has
        an optimizer, in the features' order."""
        return torch_optimizer([*self._bags.values()])

    @property
    def _bags(self) -> dict[str, EmbeddingBag]:
        return cast("dict[str, EmbeddingBag]", self.embedding_bags._modules)

    @property
    def _is_plain(self) -> bool:
        """Whether the compiled pooling can do all that the modules ask for."""
        modules = self._bags.values()
        return not any(
            m.mode == "max" or m.max_norm is not None or m.scale_grad_by_freq for m in modules
        )

    def _read(self, batch: Any) -> tuple[list[Feature], object]:
        found, first_ids = features.read(self._bags, batch, self.is_weighted)
        paddings = [each.padding_idx for each in self._bags.values()]
        if paddings.count(None) < len(paddings) and self._is_plain:
            pairs = zip(found, paddings, strict=True)
            found = [each if id is None else each.without(id) for each, id in pairs]
        return found, first_ids

    def _prefetch(self, batch: Any) -> None:
        modules, (found, _) = [*self._bags.values()], self._read(batch)
        if modules[0]._is_trainer:
            wanted = [(module.name, each.ids) for module, each in zip(modules, found, strict=True)]
            modules[0].client.prefetch_batch(wanted)

    def _pool(self, batch: Any) -> Tensor:
        modules, (found, first_ids) = [*self._bags.values()], self._read(batch)
        rows = lookups.pull(modules, [each.ids for each in found])
        device = modules[0]._device_for(first_ids)
        if self._is_plain:
            return pooling.pool(modules, found, rows, device)
        outputs = []
        for at, (module, (ids, bounds, weights)) in enumerate(zip(modules, found, strict=True)):
            own = module._in_graph(ids, rows.rows(at), device)
            outputs.append(module._reduce(ids, own, bounds - bounds[0], weights))
        return torch.cat(outputs, 1)
