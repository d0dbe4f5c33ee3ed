"""One table's gradient between backward and the step, and how torch's habits act on it."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

import aiops
from aiops.torch.grad_proxy import GradProxy

Ids: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]

_ANCHOR = itemgetter(0)


class Rows(NamedTuple):
    """A float32 row of gradient for each id. Ids may repeat."""

    ids: Ids
    values: Tensor


class BatchRows:
    """One table's part of a collection's gradient. It is copied out only if it has to be read."""

    def __init__(self, batch: aiops.RowBatch, name: str) -> None:
        self.batch, self._name = batch, name

    @property
    def ids(self) -> Ids:
        return self._rows.ids

    @property
    def values(self) -> Tensor:
        return self._rows.values

    @functools.cached_property
    def _rows(self) -> Rows:
        selected = self.batch.selected_rows(self._name)
        return Rows(selected.rows, torch.from_numpy(selected.values))


Part: TypeAlias = Rows | BatchRows


class Trainers(Protocol):
    """What a table's gradient must know of the other trainers, which have a share of it too."""

    def mean_to_clip(self, name: str) -> Tensor | None:
        """Returns the mean of all trainers' gradients, if it is being clipped, or else None."""

    def before_edit(self, name: str, alike: bool) -> None:
        """Raises if an edit would be wrong. One is `alike` if it ignores this trainer's share."""


class TableGradient:
    """Adds up one table's gradient, and shows it as the `.grad` of each of its modules' anchors.

    Setting such a `.grad` to None drops the gradient. What a local optimizer has stepped on is
    safe from that, so `aiops.torch.step()` may come after `optimizer.zero_grad()`.
    """

    def __init__(self, name: str, dim: int, trainers: Trainers) -> None:
        self.name, self.dim = name, dim
        self.anchors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.backward_passes: set[int] = set()
        self.local_steps: Counter[int] = Counter()  # By each optimizer's id().
        self.scaled = False  # A GradScaler has stepped a local optimizer after this backward.
        self._trainers = trainers
        self._open: list[Part] = []
        self._stepped_on: dict[object, list[Part]] = {}  # By the local step that took them.
        # These go by each anchor's id(), as a tensor is slow to hash.
        self._shown: dict[int, tuple[Tensor, GradProxy]] = {}
        self._proxies: dict[int, GradProxy] = {}  # A new one costs much.
        self._differentiated: set[Tensor] = set()
        self._zeroed = self._after_local_step = self._was_read = False
        self._reader: GradProxy | None = None
        self._unscaling: Tensor | float = 1.0

    @property
    def is_shown(self) -> bool:
        return bool(self._shown or self._differentiated)

    def parts(self) -> list[Part]:
        """Returns what a step would commit now."""
        if not (self._open or self._stepped_on or self._shown or self._zeroed):
            return []
        if not self._after_local_step:  # That optimizer's zero_grad() is meant for the next step.
            self._drop_if_zeroed()
        if not self._stepped_on:
            return self._open.copy()
        return [part for parts in (*self._stepped_on.values(), self._open) for part in parts]

    def track(self, anchor: Tensor) -> None:
        self.anchors[id(anchor)] = anchor
        self._proxies.pop(id(anchor), None)  # An anchor that has gone may have had this id.

    def add(self, rows: Part) -> None:
        """Adds a lookup's gradient, during backward."""
        if self._shown or self._zeroed:
            self._drop_if_zeroed()
        self._open.append(rows)
        self.backward_passes.add(torch._C._current_graph_task_id())
        self._after_local_step = self._was_read = False
        self._reader, self._unscaling = None, 1.0

    def show(self, anchor: Tensor) -> None:
        """Makes the anchor's `.grad` a proxy of this gradient."""
        if (grad := anchor.grad) is None:
            if (grad := self._proxies.get(id(anchor))) is None:
                grad = self._proxies[id(anchor)] = self._proxy_of(torch.empty_like(anchor))
            anchor.grad = grad
        elif not isinstance(grad, GradProxy):
            # DDP may have put a view of its bucket there, and needs that memory to stay.
            anchor.grad = grad = self._proxy_of(grad.data)
        self._shown[id(anchor)] = anchor, grad

    def show_on_all(self) -> None:
        """Does `show()` for each of the table's modules that is not frozen."""
        if self._after_local_step:
            return
        # The usual case, which spares listing the weak references.
        if len(self._shown) == len(self.anchors) and not self._zeroed:
            for anchor, proxy in self._shown.values():
                if anchor.grad is not proxy:
                    break
            else:
                return
        self._drop_if_zeroed()
        for anchor in list(self.anchors.values()):
            if anchor.requires_grad:
                self.show(anchor)

    def move(self, anchor: Tensor, data: Tensor) -> None:
        """Gives an anchor another device or dtype, and keeps the gradient."""
        shown, anchor.grad = isinstance(anchor.grad, GradProxy), None
        anchor.data = data
        self._proxies.pop(id(anchor), None)
        if shown:
            self.show(anchor)

    def note_autograd_grad(self, anchor: Tensor) -> None:
        """Notes that `autograd.grad()` has returned an empty gradient in place of the table's."""
        self._differentiated.add(anchor)

    def require_not_replaced(self) -> None:
        """Raises if the user has assigned a `.grad`, which cannot carry a table's gradient."""
        shown = map(_ANCHOR, self._shown.values()) if self._open else ()
        for anchor in (*shown, *self._differentiated):
            if (grad := anchor.grad) is not None and not isinstance(grad, GradProxy):
                raise aiops.InvalidArgument(
                    f"the .grad of the anchor of table {self.name!r} was assigned, and that cannot "
                    "reach the table; get its gradient from backward(), and change it in place, "
                    "as in param.grad.div_(2)"
                )

    def hand_to(self, step: object) -> None:
        """Puts the gradient out of reach, as a local optimizer that has the anchor is stepping.
        If that `step` evaluates its closure again, the later gradient replaces the earlier."""
        self._drop_if_zeroed()
        self.require_not_replaced()
        if self._open:
            self._stepped_on[step], self._open = self._open, []
        self._hide()

    def note_local_step(self, optimizer: torch.optim.Optimizer, scaled: bool) -> None:
        if self.parts():
            self.local_steps[id(optimizer)] += 1
            self.scaled |= scaled
            self._after_local_step = True

    def clear(self) -> None:
        """Forgets everything, after a commit or when the step is given up."""
        self._open, self._stepped_on, self.scaled = [], {}, False
        self.backward_passes.clear()
        self.local_steps.clear()
        self._hide()

    def total(self) -> Rows:
        """Returns the distinct ids that the anchors show, and their summed, unscaled rows."""
        ids, values = self._sum()
        distinct, first = np.unique(ids, return_index=True)
        return Rows(distinct, values[torch.from_numpy(first)] * self._factor(values))

    def read(self, proxy: GradProxy) -> Tensor:
        rows = None
        if self._acts_through(proxy) and (rows := self._trainers.mean_to_clip(self.name)) is None:
            rows, self._was_read = self.total().values, True
        if rows is None or not len(rows):  # An empty tensor has no maximum.
            rows = torch.zeros(1, self.dim)
        return rows.to(proxy.device)

    def edit(self, proxy: GradProxy, change: Callable[[Tensor], object], linear: bool) -> None:
        if self._acts_through(proxy):
            # A factor that was chosen after a look at the gradient may differ between trainers.
            self._trainers.before_edit(self.name, alike=linear and not self._was_read)
            ids, values = self._sum()
            values = values.to(proxy.device)
            change(rows := values * self._factor(values))
            if len(ids):
                self._open = [Rows(ids, rows / self._factor(values))]

    def zero(self) -> None:
        self._zeroed = True

    def unscale(self, factor: Tensor) -> None:
        self._unscaling = factor

    def _proxy_of(self, empty: Tensor) -> GradProxy:
        (proxy := empty.as_subclass(GradProxy)).target = self
        return proxy

    def _acts_through(self, proxy: GradProxy) -> bool:
        """Says whether this is the one proxy that counts, so that a shared table counts once."""
        if any(proxy is each for _, each in self._shown.values()) and self._reader is None:
            self._reader = proxy
        return proxy is self._reader

    def _sum(self) -> Rows:
        """Returns the open parts as one. Repeated ids stay in it, as `min_count` counts them."""
        if self._is_zeroed() or not self._open:
            return Rows(np.empty(0, np.int64), torch.zeros(0, self.dim))
        return summed(self._open)

    def _factor(self, values: Tensor) -> Tensor:
        return torch.as_tensor(self._unscaling, device=values.device)

    def _is_zeroed(self) -> bool:
        for anchor, _ in self._shown.values():
            if anchor.grad is None:
                return True
        return self._zeroed

    def _drop_if_zeroed(self) -> None:
        if self._is_zeroed():
            self._open = []
            self._hide()
            if not self._stepped_on:
                self.backward_passes.clear()

    def _hide(self) -> None:
        for anchor, _ in self._shown.values():
            anchor.grad = None
        self._shown, self._differentiated, self._reader = {}, set(), None
        self._zeroed = self._after_local_step = self._was_read = False


def joined(parts: list[Part], device: torch.device | str) -> Rows:
    """Returns the parts one after the other."""
    values = [part.values.to(device) for part in parts]
    ids = np.concatenate([part.ids for part in parts])
    return Rows(ids, values[0] if len(values) == 1 else torch.cat(values))


def summed(parts: list[Part]) -> Rows:
    """Joins the parts, with each id's sum where it first occurs, and zeros where it repeats."""
    ids, values = joined(parts, parts[0].values.device)
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    places = torch.from_numpy(first[inverse]).to(values.device)
    return Rows(ids, torch.zeros_like(values).index_add_(0, places, values))
