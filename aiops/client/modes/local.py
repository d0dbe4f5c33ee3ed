"""Training on this side, between the exchanges of Geo and DiLoCo."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import numpy as np

from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.client.modes.buffering import BufferingStepper, StepGradients
from aiops.client.modes.merging import Merged
from aiops.client.modes.stepper import Changes, Start
from aiops.client.parameters import Parameters
from aiops.client.replicas import Replica
from aiops.client.transfers import Transfers
from aiops.device import HostDestination
from aiops.kernels import arithmetic, rules
from aiops.kernels.state import OptimizerState
from aiops.optim import optimizers
from aiops.protocol.modes import DiLoCo, Geo
from aiops.protocol.pieces import SLOTS
from aiops.protocol.placement import Placement
from aiops.protocol.rows import RowSet
from aiops.protocol.spec import TRAINABLE_DTYPES, sum_dtype
from wire import Array


class LocalParameter:
    """A parameter that is trained on this side. `weights` are its present values, and `base` the
    servers' as last known. Both are matrices on the host, in the dtype of sums. If the replica is
    such an array, `weights` is the replica. Else `load()` and `store()` copy between the two.

    A frozen one has neither, only a checksum that tells whether the replica has been edited.
    """

    def __init__(self, replica: Replica, transfers: Transfers) -> None:
        self.placement = placement = replica.placement
        self.optimizer = placement.spec.optimizer
        self.touched: RowSet | None = None  # The rows trained, while all gradients are sparse.
        self._got_dense = False
        self._transfers = transfers
        self._dtype = sum_dtype(placement.spec.dtype)
        self._merged = Merged(placement)
        self._checksum: int | None = None
        self.base: Array = np.empty((0, placement.width), self._dtype)
        self.clear_state()

    def clear_state(self) -> None:
        self.state = OptimizerState(self.placement.size, self._dtype, 1)

    async def watch(self, replica: Replica) -> None:
        """Notes that a frozen replica has the servers' values."""
        self._destination = replica.destination
        self._checksum = await self._present_checksum()

    async def was_edited(self) -> bool:
        """Says whether the replica has changed since `watch()`."""
        return await self._present_checksum() != self._checksum

    async def _present_checksum(self) -> int:
        flat = await self._transfers.read(self._destination)
        return zlib.crc32(np.ascontiguousarray(flat).view(np.uint8).data)

    async def reset(self, replica: Replica) -> None:
        """Sets the weights and the base to the replica's values, which are those of the servers."""
        self._destination = destination = replica.destination
        flat = await self._transfers.read(destination)
        direct = isinstance(destination, HostDestination) and destination.direct
        self._is_replica = direct and flat.dtype == self._dtype and flat.flags.aligned
        if (shape := (self.placement.height, self.placement.width)) != self.base.shape:
            self.base = np.empty(shape, self._dtype)
        self.weights = flat.astype(self._dtype, copy=not self._is_replica).reshape(shape)
        self.base[:] = self.weights

    async def load(self, rows: Array | None) -> None:
        """Copies the replica into `weights`, since the user may have edited it."""
        if self._is_replica:
            return
        at = slice(None) if rows is None else rows
        flat = await self._transfers.read(self._destination, rows)
        current = flat.reshape(-1, self.base.shape[1])
        if current.dtype != self._dtype:  # What has not been edited keeps its precision.
            unedited = current == self._narrowed(at)
            current = np.where(unedited, self.weights[at], current.astype(self._dtype))
        self.weights[at] = current

    async def store(self, rows: Array | None) -> None:
        if not self._is_replica:
            where = slice(0, self.placement.size) if rows is None else rows
            values = self._narrowed(slice(None) if rows is None else rows).ravel()
            await self._transfers.write({self._destination: [(where, values)]})

    async def train(self, gradients: list[Gradient], scale: float) -> tuple[bool, bool]:
        """Applies one step's gradients. Says whether any was rejected, and whether the update
        overflowed."""
        self._merged.clear()
        rejected = [gradient for gradient in gradients if not self._merged.add(gradient, scale)]
        if not self._merged:
            return bool(rejected), False
        total = self._merged.total()
        await self.load(total.rows)
        fine = self._update(total)
        await self.store(total.rows)
        if total.rows is None:
            self._got_dense, self.touched = True, None
        elif not self._got_dense:
            if self.touched is None:
                self.touched = RowSet(self.placement.height)
            self.touched.add(total.rows)
        return bool(rejected), not fine

    async def delta_to_base(self, rows: Array | None) -> tuple[Array, bool]:
        """Returns `base - weights`, and whether it was finite. Non-finite weights go back to
        base."""
        await self.load(rows)
        at = slice(None) if rows is None else rows
        delta = difference(self.base[at], self.weights[at])
        if arithmetic.all_finite(delta.ravel()):
            return delta, True
        non_finite = ~np.isfinite(delta)
        self.weights[at] = np.where(non_finite, self.base[at], self.weights[at])
        delta[non_finite] = 0
        await self.store(rows)
        return delta, False

    def _update(self, gradient: Gradient) -> bool:
        placement, optimizer, rows = self.placement, self.optimizer, gradient.rows
        assert optimizer is not None
        values = gradient.values
        assert isinstance(values, np.ndarray)
        arrays = self.weights.ravel(), *self.state.arrays(optimizer)
        self.state.steps += 1
        step, dtype = self.state.steps.item(), placement.spec.dtype
        rule = rules.rule(optimizer, dtype, step, 1.0, sparse=rows is not None)
        if rows is not None:
            return arithmetic.update(
                *rule, values, *arrays, rows * placement.width, placement.width
            )
        fine = True
        for span in map(placement.span, gradient.block_numbers()):
            start, size = np.array([span.start], np.int64), span.stop - span.start
            fine &= arithmetic.update(*rule, values[span], *arrays, start, size)
        return fine

    def _narrowed(self, at: slice | Array) -> Array:
        with np.errstate(over="ignore"):
            return self.weights[at].astype(self.placement.spec.dtype, copy=False)


class LocalStepper(BufferingStepper):
    """A stepper that runs the optimizer itself, and exchanges with the servers now and then."""

    def __init__(
        self, cluster: Cluster, parameters: Parameters, transfers: Transfers, start: Start
    ) -> None:
        super().__init__(cluster, parameters, transfers, start)
        mode = cluster.settings.mode
        assert isinstance(mode, Geo | DiLoCo)
        self._every = mode.every
        self._exchanged_at = start.step
        # The registered floats. Those without an optimizer are the user's to edit.
        self._model: dict[Placement, LocalParameter] = {}
        self._frozen: dict[Placement, LocalParameter] = {}  # They take no part in exchanges.

    @property
    def has_unsent_steps(self) -> bool:
        return super().has_unsent_steps or self.step_count > self._exchanged_at

    @property
    def unconfirmed_steps(self) -> int:
        return max(super().unconfirmed_steps, self.step_count - self._exchanged_at)

    def tune(self, changes: Changes) -> None:
        for placements, values in changes:
            for local in filter(None, map(self._local, placements)):
                assert local.optimizer is not None
                local.optimizer = optimizers.tuned(local.optimizer, values)

    async def local_state(self, name: str) -> dict[str, Array]:
        if (local := self._trained(name)) is None:
            return {}
        assert local.optimizer is not None
        await self._unfreeze_edited([local.placement])
        spec, arrays = local.placement.spec, local.state.slots
        if local.placement in self._model:
            await local.load(None)
            local.state.arrays(local.optimizer)
            wide = {} if spec.dtype == local.base.dtype else {"master": local.weights}
            arrays = {"values": local.weights.astype(spec.dtype), **wide, **local.state.slots}
        state = {key: array.reshape(spec.shape).copy() for key, array in arrays.items()}
        return state | {"step": np.array(local.state.steps.item())}

    def assign_local_state(self, name: str, state: dict[str, Array]) -> None:
        if (local := self._trained(name)) is not None:
            local.clear_state()
            for slot in state.keys() & SLOTS:
                local.state.slot(slot)[:] = state[slot].ravel()
            local.state.steps[:] = state.get("step", "momentum_buffer" in state)

    def _trained(self, name: str) -> LocalParameter | None:
        replica = self._parameters.registered.get(name)
        local = self._local(replica.placement) if replica else None
        return local if local is not None and local.optimizer is not None else None

    def rewind(self, step: int) -> None:
        super().rewind(step)
        self._exchanged_at = step
        for local in (self._model | self._frozen).values():
            local.clear_state()  # It belongs to weights that are gone.

    def forget(self, placement: Placement) -> None:
        super().forget(placement)
        self._model.pop(placement, None)
        self._frozen.pop(placement, None)

    async def after_overwrite(self, replica: Replica) -> None:
        placement = replica.placement
        if placement.size and placement.spec.dtype in TRAINABLE_DTYPES:
            local = self._local(placement) or LocalParameter(replica, self._transfers)
            await (local.watch(replica) if replica.frozen else local.reset(replica))
            self._frozen.pop(placement, None)
            (self._frozen if replica.frozen else self._model)[placement] = local

    async def unfreeze(self, replicas: list[Replica]) -> None:
        await super().unfreeze(replicas)
        with self._closing_on_failure("unfreeze()"):
            for replica in replicas:
                if (local := self._frozen.get(replica.placement)) is None:
                    continue
                was_edited = await local.was_edited()
                await local.reset(replica)
                self._model[replica.placement] = self._frozen.pop(replica.placement)
                if was_edited:  # The edit is progress, and only the servers know where it began.
                    stored = await self._parameters.pull(replica.placement.spec.name, None)
                    local.base[:] = stored.reshape(local.base.shape)

    async def _unfreeze_edited(self, placements: Iterable[Placement]) -> None:
        """An edit of a frozen replica is progress like any other, so it needs a base."""
        frozen = [self._frozen[each] for each in placements if each in self._frozen]
        if names := [each.placement.spec.name for each in frozen if await each.was_edited()]:
            await self.unfreeze([*map(self._parameters.replica, names)])

    def _local(self, placement: Placement) -> LocalParameter | None:
        return self._model.get(placement) or self._frozen.get(placement)

    @property
    def _exchange_is_due(self) -> bool:
        return self.step_count - self._exchanged_at >= self._every

    async def _train(self, buffered: StepGradients, scale: float) -> None:
        for placement, gradients in buffered.items():
            rejected, overflowed = await self._model[placement].train(gradients, scale)
            if rejected:
                self._faults.rejected.add(placement.id)
            if overflowed:
                self._faults.overflowed.add(placement.id)


def difference(a: Array, b: Array) -> Array:
    """Returns `a - b`, but zero where both have the same NaN or infinity, as a parameter without an
    optimizer may."""
    with np.errstate(all="ignore"):
        result: Array = a - b
    if not arithmetic.all_finite(result.ravel()):
        result[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return result
