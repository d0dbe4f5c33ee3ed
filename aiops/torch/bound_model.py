"""A model's layout and buffers on the servers, which all its `ServerOptimizer`s share."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

import aiops
from aiops.protocol.model_layout import (
    BUFFERS,
    LAYOUT,
    VERSION,
    Buffer,
    ModelLayout,
    Source,
    prefixed,
)
from aiops.torch import buffers, state
from aiops.torch.buffers import PackedBuffers
from aiops.torch.frozen import LeftOff
from aiops.torch.structure import Structure

_OLD_BUFFERS_KEPT = 4  # A trainer that lags behind may be about to register one of them.


class BoundModel:
    """The leader writes the layout and the buffers, and the other trainers follow by name.

    They learn of a new layout without asking, through a small registered array: it has the
    layout's number, and the step after which they meet to read it.
    """

    def __init__(self, model: nn.Module, client: aiops.BlockingClient, name: str) -> None:
        self.model, self._client, self.name = model, client, name
        self.structure = Structure(model)
        self.owners = [name]  # Each of the model's optimizers has a copy of the layout.
        self.sources: dict[Tensor, Source] = {}
        self.stores_frozen, self.left_off = True, LeftOff()
        self._frozen_agree = False  # Outside Sync: they have been compared with the job's.
        self._is_described = False  # Whether the layout is known to describe this very model.
        self._caches: set[str] = set()
        self._old_buffers: list[str] = []
        self._version, self._number = torch.zeros(2, dtype=torch.int64), 0
        self._has_version = False
        self._layout: ModelLayout | None = None
        self._packed: PackedBuffers | None = None
        self._agreed = self._taken = torch.empty(0, dtype=torch.uint8)
        self._offered_at = client.step_count
        self._read_at = -1  # The step before which the trainers take the buffers, each in its time.

    def stored_layout(self) -> ModelLayout | None:
        """What the servers have. A trainer that cannot start the job waits for the leader's."""
        if not self._may_start() or prefixed(self.name, VERSION) in self._client.names():
            self._register_version()
        return state.pull_layout(self._client, self.name)

    def start(self, stored: ModelLayout | None) -> None:
        """Takes the buffers of a job that exists, once the parameters are registered."""
        client = self._client
        if stored is None and self.left_off.checksums and isinstance(client.mode, aiops.Async):
            self._require_frozen_of_first()
        if stored is not None:
            self._register_version()
            self._use(stored)
            self._adopt(persistent_only=self._leads())
        if stored is None or self._leads():
            self._publish(self._describe(), announce=stored is not None)
        if stored is None:
            self._register_version()
        self._offered_at = self._read_at = client.step_count

    def add_owner(self, name: str) -> None:
        self.owners.append(name)
        self._adopt_own_buffers_of(name)
        if self._leads():
            self._publish(self._describe())

    def rescan(self) -> bool:
        """Walks the model again, and says whether its parameters are no longer the same."""
        before, now = self.structure, Structure(self.model)
        same = now.parameter_signature == before.parameter_signature and now.lazy == before.lazy
        # A module can be replaced by one with the same parameters, as by `torch.jit.script`.
        has_same_modules = now.modules == before.modules
        if not (same and has_same_modules and now.buffer_signature == before.buffer_signature):
            self.structure, self._packed, self._is_described = now, None, False
        return not same

    def set_sources(self, sources: dict[Tensor, Source]) -> None:
        self.sources, self._is_described = sources, False

    @property
    def may_change_frozen(self) -> bool:
        """Only in Sync are trainers at the same step, where new checksums can be compared."""
        client = self._client
        return self._layout is None or client.world_size == 1 or isinstance(client.mode, aiops.Sync)

    def check_frozen(self) -> None:
        """Follows edits of the weights that are left off the servers."""
        if not (changes := self.left_off.changes()):
            return
        if not self.may_change_frozen:
            param, now = next(iter(changes.items()))
            raise aiops.Mismatch(
                f"the frozen weight {self.structure.names.get(param)!r} was "
                f"{self.left_off.checksums[param]}, and is now {now}. With store_frozen=False, "
                f"{type(self._client.mode).__name__} cannot tell whether all trainers have done "
                "the same; change it before the model is wrapped, or use store_frozen=True"
            )
        self.left_off.checksums |= changes
        self._is_described = False

    def before_step(self, has_trained: bool) -> None:
        """Tells the servers of a new layout, and of the buffers if the model has trained."""
        client = self._client
        if self._read_at == client.step_count and self._would_disturb_a_start():
            version = torch.tensor([self._number, client.step_count + 1])
            client.assign(prefixed(self.name, VERSION), version)
            return
        self.describe_if_changed()
        if has_trained:
            self.offer_buffers()

    def describe_if_changed(self) -> None:
        if self._leads() and not self._is_described:
            if (layout := self._describe()) != self._layout:
                self._publish(layout)
            self._is_described = True

    def offer_buffers(self, now: bool = False) -> None:
        """Outside Sync it waits for the servers, so there it does not do so at every step."""
        client, mode = self._client, self._client.mode
        period = getattr(mode, "every", getattr(mode, "max_merge", 1))
        if self._layout is None:  # The model is being registered.
            return
        if self._leads() and (now or client.step_count + 1 - self._offered_at >= period):
            self._offered_at = client.step_count + (not now)
            if self._buffers() and not torch.equal(packed := self._pack(), self._agreed):
                client.assign(self._current().packed, packed, wait=now)

    def take_buffers(self, in_any_case: bool = False) -> None:
        """Takes the leader's buffers if fresh ones have arrived."""
        if self._layout is not None:
            is_fresh = self._take_layout() or not torch.equal(self._taken, self._agreed)
            if (is_fresh or in_any_case) and not self._leads():
                self._adopt()
            self._taken.copy_(self._agreed)

    def wait_for_buffers(self, pending: aiops.BlockingPendingStep) -> bool:
        """Waits for what `end_step()` reads. Returns False if that has to follow a new layout."""
        pending.wait(prefixed(self.name, VERSION))
        pending.wait(self._current().packed)
        number, meeting = self._version.tolist()
        return bool(number <= self._number and meeting != self._client.step_count)

    def end_step(self, has_trained: bool) -> None:
        is_sync = isinstance(self._client.mode, aiops.Sync)
        if is_sync and self._version.tolist()[1] == self._client.step_count:
            self._agree(has_trained)
        else:
            self.take_buffers(has_trained and is_sync)
        if self.left_off.checksums and not (self._frozen_agree or self._leads()):
            self._require_same_frozen(is_sync)

    def loaded(self, stored: ModelLayout) -> None:
        """Takes the buffers of a checkpoint that the client has just loaded."""
        self._number, self._offered_at = int(self._version[0]), self._client.step_count
        self._read_at = self._client.step_count
        self._use(stored)
        self._adopt(persistent_only=True)
        for owner in self.owners[1:]:
            self._adopt_own_buffers_of(owner)
        self._is_described = False

    def for_checkpoint(self, sources: Mapping[Tensor, Source]) -> dict[str, Tensor | None]:
        """The layout and the buffers as they are now on this trainer, by their names in the job."""
        structure, packed = Structure(self.model), self._current().packed
        entries = self._entries(structure)
        described = state.describe(
            structure, sources, entries, packed, self.left_off.by_key(structure)
        )
        layout = state.bytes_of(described.to_json())
        return {
            **dict.fromkeys(self._old_buffers),
            **{prefixed(owner, LAYOUT): layout for owner in self.owners},
            packed: PackedBuffers(structure, entries).pack(),
        }

    def release(self) -> None:
        for name in (self._current().packed, prefixed(self.name, VERSION)):
            self._client.unregister(name)

    def _would_disturb_a_start(self) -> bool:
        """Says whether the leader has changed buffers or checksums whose first values a slower
        trainer may have yet to read. They are then written after the step, which it is part of."""
        if not (self._leads() and isinstance(self._client.mode, aiops.Sync)):
            return False
        if self._entries(self.structure) != self._current().buffers:
            return True
        if self.left_off.by_key(self.structure) != self._current().frozen:
            return True
        return bool(self._buffers()) and not torch.equal(self._pack(), self._agreed)

    def _agree(self, has_trained: bool) -> None:
        """Between two meetings, the others read the layout and buffers that the leader wrote."""
        client, meeting = self._client, prefixed(self.name, LAYOUT)
        self.describe_if_changed()
        self.offer_buffers(now=True)
        client.all_reduce(meeting, torch.zeros(1))
        client.pull(prefixed(self.name, VERSION), out=self._version)
        client.pull(self._current().packed, out=self._agreed)
        self.take_buffers(has_trained)
        client.all_reduce(meeting, torch.zeros(1))
        self._require_same_sources()

    def _leads(self) -> bool:
        return self._client.rank == self._client.leader

    def _may_start(self) -> bool:
        return self._leads() or isinstance(self._client.mode, aiops.Async)

    def _current(self) -> ModelLayout:
        assert self._layout is not None
        return self._layout

    def _register_version(self) -> None:
        if not self._has_version:
            self._client.register(prefixed(self.name, VERSION), self._version)
            self._number, self._has_version = int(self._version[0]), True

    def _entries(self, structure: Structure) -> tuple[Buffer, ...]:
        if self._layout is not None:
            self._caches |= buffers.resized_caches(self._layout.buffers, buffers.lay_out(structure))
        return buffers.lay_out(structure, self._caches)

    def _describe(self) -> ModelLayout:
        """Buffers that are laid out anew get a new name, since trainers have registered the old."""
        entries, packed = self._entries(self.structure), prefixed(self.name, BUFFERS)
        if (before := self._layout) is not None:
            packed = before.packed if entries == before.buffers else f"{packed}#{self._number + 1}"
        return state.describe(
            self.structure, self.sources, entries, packed, self.left_off.by_key(self.structure)
        )

    def _publish(self, layout: ModelLayout, announce: bool = True) -> None:
        client, before = self._client, self._layout
        if before is None or before.packed != layout.packed:
            packed = PackedBuffers(self.structure, layout.buffers).pack()
            client.assign(layout.packed, packed, create=True)
        self._use(layout)
        self.offer_buffers(now=True)
        for owner in self.owners:
            client.assign(prefixed(owner, LAYOUT), state.bytes_of(layout.to_json()), create=True)
        if announce and layout != before:
            self._number += 1
            version = torch.tensor([self._number, client.step_count + 1])
            client.assign(prefixed(self.name, VERSION), version)
        while len(self._old_buffers) > _OLD_BUFFERS_KEPT:
            drop_if_unused(client, self._old_buffers.pop(0))

    def _take_layout(self) -> bool:
        if (number := int(self._version[0])) <= self._number:
            return False
        self._number, self._is_described = number, False
        if (layout := state.pull_layout(self._client, self.name)) is not None:
            self._use(layout)
        return True

    def _use(self, layout: ModelLayout) -> None:
        """Registers the array that has the buffers in this layout."""
        client = self._client
        if (before := self._layout) is not None:
            with contextlib.suppress(aiops.UnknownName):  # A load() of another size has done so.
                client.unregister(before.packed)
            self._old_buffers.append(before.packed)
        self._old_buffers = [name for name in self._old_buffers if name != layout.packed]
        self._layout, self._packed = layout, None
        self._agreed = torch.zeros(buffers.nbytes(layout.buffers), dtype=torch.uint8)
        client.register(layout.packed, self._agreed, replaceable=True)
        self._taken = self._agreed.clone()

    def _buffers(self) -> PackedBuffers:
        if self._packed is None:
            self._packed = PackedBuffers(self.structure, self._current().buffers)
        return self._packed

    def _pack(self) -> Tensor:
        return self._buffers().pack().cpu()

    def _adopt(self, persistent_only: bool = False) -> None:
        packed = self._buffers()
        packed.packed.copy_(self._agreed)
        packed.unpack(persistent_only, keep_shapes=self._current().is_partial)

    def _adopt_own_buffers_of(self, owner: str) -> None:
        """In layout format 1 each optimizer has a copy of the buffers, and the last one counts."""
        stored = state.pull_layout(self._client, owner)
        if stored and stored.packed == prefixed(owner, BUFFERS) and not self._client.joined_late:
            packed = PackedBuffers(self.structure, stored.buffers)
            self._client.pull(stored.packed, out=packed.packed)
            packed.unpack(persistent_only=True)

    def _require_same_sources(self) -> None:
        theirs = self._current().parameters
        for key, param in self.structure.keys.parameters.items():
            if (
                key in theirs
                and param in self.sources
                and theirs[key].key != self.sources[param].key
            ):
                raise aiops.Mismatch(
                    f"rank {self._client.leader} has replaced the parameter {key!r}, and this "
                    "trainer has not; change the model alike on all trainers, in the same step"
                )

    def _require_same_frozen(self, is_sync: bool) -> None:
        """Outside Sync they cannot change, so once is enough."""
        layout, own = self._current(), self.left_off.by_key(self.structure)
        layout.require_frozen(own, "in the job")
        if is_sync and (stored := own.keys() & layout.parameters.keys()):
            raise aiops.Mismatch(
                f"rank {self._client.leader} has unfrozen {min(stored)!r}, and this trainer has "
                "not; change the model alike on all trainers, in the same step"
            )
        self._frozen_agree = not (is_sync or layout.is_partial)

    def _require_frozen_of_first(self) -> None:
        """In Async, several trainers may find the job empty, and each would write its own layout.
        The first to register the version leaves a digest there, in place of a step."""
        digest = -1 - zlib.crc32(
            repr(sorted(self.left_off.by_key(self.structure).items())).encode()
        )
        if not self._has_version:
            self._version[1] = digest
            self._register_version()
        if (stored := state.pull_layout(self._client, self.name)) is not None:
            stored.require_frozen(self.left_off.by_key(self.structure), "in the job")
        if 0 > int(self._version[1]) != digest:
            raise aiops.Mismatch(
                "another trainer is starting this job with other frozen weights. With "
                "store_frozen=False the servers lack them, so give every trainer the same values, "
                "before the model is wrapped"
            )


def drop_if_unused(client: aiops.BlockingClient, name: str) -> None:
    """The servers refuse while another trainer has it registered, so the last one succeeds."""
    with contextlib.suppress(aiops.InvalidArgument, aiops.UnknownName):
        client.drop(name)
