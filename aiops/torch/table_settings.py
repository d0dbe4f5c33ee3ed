"""The settings of table modules: torch's own options, and the script's hyperparameters."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec

from torch import Tensor

import aiops
from aiops.torch import translate
from aiops.torch.table_optimizer import TableOptimizer

P = ParamSpec("P")

LOAD_WEIGHTS = "make the module, and call its load_state_dict({'weight': weights})"
_TORCH_OPTIONS = {
    "num_embeddings": "it takes any 64-bit id, so give the table's name in that place",
    "embedding_dim": "call it dim",
    "_weight": LOAD_WEIGHTS,
    "_freeze": "call requires_grad_(False)",
}


def checking_options(init: Callable[P, None]) -> Callable[P, None]:
    """Makes a constructor explain the arguments of torch's embeddings that it does not take."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def checked(*args: P.args, **options: P.kwargs) -> None:
        kind = type(args[0]).__name__
        named = ["num_embeddings"] if len(args) > 1 and isinstance(args[1], int) else options
        for option in named:
            if option in _TORCH_OPTIONS:
                raise aiops.InvalidType(f"{kind} has no {option}; {_TORCH_OPTIONS[option]}")
        try:
            signature.bind(*args, **options)
        except TypeError as error:
            raise aiops.InvalidType(
                f"{kind}(name, dim, optimizer, ...) takes its other options by name: {error}"
            ) from None
        init(*args, **options)

    return checked


def require_same_when_dense(name: str, optimizer: aiops.Optimizer | None) -> None:
    """Raises for `sparse=False` if the optimizer would move rows whose gradient is zero."""
    settings = {} if optimizer is None else dataclasses.asdict(optimizer)
    # RMSprop's alpha and Adam's betas decay the state of every row.
    if found := [k for k in ("momentum", "weight_decay", "alpha", "betas") if settings.get(k)]:
        raise aiops.InvalidArgument(
            f"table {name!r} cannot have sparse=False: a step touches only the rows that were "
            f"looked up, so {found[0]} would not act on the others; leave sparse out"
        )


def require_renorm_possible(name: str, mode: object, min_count: int) -> None:
    """Raises for `max_norm` where a lookup cannot safely write the shrunken rows back."""
    if not isinstance(mode, aiops.Sync) or min_count > 1:
        raise aiops.InvalidArgument(
            f"max_norm of table {name!r} writes rows at each lookup, which needs Sync and "
            f"min_count=1, got {type(mode).__name__} and {min_count}; leave it out, and use "
            "torch.renorm() on the output"
        )


class Hyperparameters:
    """Keeps the script's hyperparameters of one client's tables in force over stored ones."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self._client = weakref.proxy(client)
        self._declared: dict[str, aiops.Optimizer] = {}
        self._current: dict[str, dict[str, Any]] = {}  # As they were last sent.
        self._groups: dict[str, dict[str, Any]] = {}  # As schedulers have set them since.
        self.optimizers: dict[tuple[int, ...], TableOptimizer] = {}  # By each group's id().
        client.on_load(self._send_all)

    @contextlib.contextmanager
    def declaring(self, name: str, optimizer: aiops.Optimizer | None) -> Iterator[None]:
        """Surrounds the creation of a table, and then sets its optimizer's hyperparameters.
        If an earlier module has done so, its schedule goes on."""
        if name in self._declared and name not in self._client.names():  # It has been dropped.
            del self._declared[name], self._current[name]
            self._groups.pop(name, None)
        if optimizer is not None and (first := self._declared.get(name, optimizer)) != optimizer:
            raise aiops.Mismatch(
                f"an earlier module gave table {name!r} the optimizer {first}, got {optimizer}; "
                "give modules that share a table the same, and change it with set_hyperparameters()"
            )
        yield
        if optimizer is not None and name not in self._declared:
            self._declared[name], self._current[name] = optimizer, {}
            self.set(name, dataclasses.asdict(optimizer))

    def set(self, name: str, values: dict[str, Any]) -> None:
        self._client.set_hyperparameters(name, **values)
        self._current.setdefault(name, {}).update(values)
        self._groups.get(name, {}).update(values)

    def torch_optimizer(self, anchors: Sequence[tuple[str, Tensor]]) -> TableOptimizer:
        """Returns the one optimizer of these tables, each given with the anchor of a module."""
        if not (trained := [(name, anchor) for name, anchor in anchors if name in self._declared]):
            raise aiops.InvalidArgument(
                f"table {anchors[0][0]!r} has no optimizer, so there is nothing to schedule; give "
                "its module one, such as optimizer=aiops.Adagrad(lr=0.05)"
            )
        for name, anchor in trained:
            group = self._groups.setdefault(
                name, {"params": [], "name": name, **self._current[name]}
            )
            if not any(anchor is each for each in group["params"]):
                group["params"].append(anchor)
        groups = [self._groups[name] for name in dict(trained)]
        if (key := tuple(map(id, groups))) not in self.optimizers:
            settings = [{*self._current[name]} for name in dict(trained)]
            self.optimizers[key] = TableOptimizer(groups, settings)
        return self.optimizers[key]

    def send_changes(self, names: Iterable[str]) -> None:
        """Sends what has changed in these tables' param groups, in one call where it is alike."""
        alike: dict[str, tuple[dict[str, Any], list[str]]] = {}
        for name in filter(self._groups.__contains__, names):
            wanted = translate.settings(type(self._declared[name]), self._groups[name], {})
            sent = self._current[name]
            if changes := {key: wanted[key] for key in sorted(wanted) if wanted[key] != sent[key]}:
                alike.setdefault(repr(changes), (changes, []))[1].append(name)
        for changes, tables in alike.values():
            try:
                self._client.set_hyperparameters(tables, **changes)
            except aiops.UnknownName:  # One has been dropped.
                if left := [name for name in self._client.names() if name in tables]:
                    self._client.set_hyperparameters(left, **changes)
            for name in tables:
                self._current[name].update(changes)

    def _send_all(self) -> None:
        for name, values in self._current.items():
            with contextlib.suppress(aiops.UnknownName):  # It has been dropped.
                self._client.set_hyperparameters(name, **values)


_by_client: weakref.WeakKeyDictionary[aiops.BlockingClient, Hyperparameters] = (
    weakref.WeakKeyDictionary()
)


def hyperparameters(client: aiops.BlockingClient) -> Hyperparameters:
    """Returns the hyperparameters that the script has given this client's tables."""
    if client not in _by_client:
        _by_client[client] = Hyperparameters(client)
    return _by_client[client]
