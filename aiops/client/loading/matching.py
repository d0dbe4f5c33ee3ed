"""Matches a checkpoint's names with a job's, and a PyTorch model's by the keys of its state."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from aiops.checkpoint import Reader, models
from aiops.checkpoint.models import Model
from aiops.client.loading.options import LoadOptions
from aiops.client.loading.plan import AnySpec, Load, Plan, differs
from aiops.errors import BadCheckpoint, InvalidArgument, Mismatch
from aiops.protocol.model_layout import (
    LAYOUT,
    UNTRAINED,
    Buffer,
    ModelLayout,
    Source,
    is_bookkeeping,
    prefixed,
)
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TableSpec
from wire import Array

log = logging.getLogger("aiops.client")

_NOT_CHOSEN = "is not in only="


class OwnModel(NamedTuple):
    """A model of the job, with the bytes that its buffers have now."""

    owners: list[str]
    layout: ModelLayout
    packed: Array


def match(
    reader: Reader,
    saved: Mapping[str, AnySpec],
    present: Mapping[str, AnySpec],
    replaceable: Collection[str],
    wrapped: Sequence[OwnModel],
    options: LoadOptions,
) -> Plan:
    """Plans a load into a job that has the `present` names, of which some may get another shape.
    `wrapped` has the job's models."""
    folder = repr(str(reader.folder))
    plan = Plan(folder, present, options.strict)
    # A load of everything takes the saved models as they are, and the wrappers follow them.
    stored = models.read_all(reader) if options.is_warm_start else []
    if not options.is_warm_start and any(each.layout.frozen for each in wrapped):
        _require_same_frozen(models.read_all(reader), wrapped, folder)
    matchers = [_ModelMatcher(each, wrapped, is_alone=len(stored) == 1) for each in stored]
    owned = {name for each in matchers for name in each.saved_names()}
    plain = [name for name in saved if name not in owned and not (stored and _is_internal(name))]
    keys = [label for each in matchers for label in each.labels()]
    chosen = options.choose([*keys, *plain], folder)
    for name in [*keys, *plain]:
        if name not in chosen:
            plan.result.skipped[name] = _NOT_CHOSEN
    _settle_collisions(chosen, plan)
    for matcher in matchers:
        matcher.add_to(plan, reader, saved, chosen)
    has_parameters = any(isinstance(each, Spec) for each in present.values())
    for name in filter(chosen.__contains__, plain):
        spec, target = saved[name], chosen[name]
        is_unwanted = bool(present) if isinstance(spec, TableSpec) else has_parameters
        is_added = isinstance(spec, Spec) and options.strict and target == name
        if target not in present and is_unwanted and not is_added:
            way_out = "create it before load(), rename= it, or leave it out of only="
            plan.refuse((name, target), "is in the checkpoint, and not in the job", way_out)
        elif target in replaceable and isinstance(spec, Spec) and spec.optimizer is None:
            plan.loads[target] = Load(dataclasses.replace(spec, name=target), name)
            plan.result.loaded.append(target)
        else:
            plan.add(spec, target, (name, target))
    plan.result.loaded[:] = [name for name in plan.result.loaded if not _is_internal(name)]
    if plan.result.skipped and not plan.result.loaded:
        name, why = min(plan.result.skipped.items(), key=lambda each: each[1] == _NOT_CHOSEN)
        raise Mismatch(f"nothing of {folder} fits the job: {name!r} {why}; check the names")
    _note_missing(plan, wrapped if options.is_warm_start else (), folder, options)
    return plan


class _ModelMatcher:
    """Loads part of a saved model, and writes the layout and buffers that result."""

    def __init__(self, saved: Model, wrapped: Sequence[OwnModel], is_alone: bool) -> None:
        self._saved = saved
        self._prefix = "" if is_alone else prefixed(saved.owners[0], "")
        same = [each for each in wrapped if {*each.owners} & {*saved.owners}]
        # It is None where the model is wrapped after the load.
        self._own = next(iter(wrapped if is_alone and len(wrapped) == 1 else same), None)

    def labels(self) -> list[str]:
        return [self._prefix + key for key in self._saved.layout.entries()]

    def saved_names(self) -> set[str]:
        """The checkpoint's names for the model, with those that earlier optimizers have left."""
        sources = self._saved.layout.parameters.values()
        return {each.name for each in sources} | {
            prefixed(owner, kind + each.key)
            for owner in self._saved.owners
            for kind in ("", UNTRAINED)
            for each in sources
        }

    def add_to(
        self, plan: Plan, reader: Reader, specs: Mapping[str, AnySpec], chosen: Mapping[str, str]
    ) -> None:
        layout, model = self._saved.layout, self._own or self._saved
        own_buffers = {each.name: each for each in model.layout.buffers if each.persistent}
        sources: dict[str, Source] = {}
        buffers: dict[Buffer, str] = {}
        for key, entry in layout.entries().items():
            if (label := self._prefix + key) not in chosen:
                continue
            shown = label, chosen[label]
            new = shown[1].removeprefix(self._prefix)
            own = (own_buffers if isinstance(entry, Buffer) else model.layout.parameters).get(new)
            if self._own is not None and own is None:
                way_out = "leave it out of only=, or rename= it"
                plan.refuse(shown, "is in the checkpoint, and not in the model", way_out)
            elif isinstance(entry, Buffer):
                if self._fits(plan, shown, entry.dtype, entry.shape, own):
                    buffers[entry] = new
                    plan.result.loaded.append(shown[1])
            elif not isinstance(spec := specs.get(entry.name), Spec):
                raise BadCheckpoint(f"{str(reader.folder)!r} lacks {entry.name!r} of its model")
            elif self._fits(plan, shown, spec.dtype.name, spec.shape, own):
                target = (
                    own if self._own and isinstance(own, Source) else self._moved(entry, key, new)
                )
                if self._add_parameter(plan, spec, target.name, shown):
                    sources[new] = target._replace(dtype=spec.dtype.name, shape=spec.shape)
        if sources or buffers:
            result, packed = self._outcome(plan, sources, _bytes_of(reader, layout, buffers))
            plan.add_values(result.packed, packed)
            for owner in model.owners:
                plan.add_values(prefixed(owner, LAYOUT), np.frombuffer(result.to_json(), np.uint8))

    def _outcome(
        self, plan: Plan, sources: dict[str, Source], buffers: dict[Buffer, Array]
    ) -> tuple[ModelLayout, Array]:
        """Returns the layout and the packed buffers after the load. Without a model in the job,
        they have only what is loaded."""
        if self._own is None:
            starts = itertools.accumulate(map(len, buffers.values()), initial=0)
            entries = (*(each._replace(at=at) for each, at in zip(buffers, starts, strict=False)),)
            part = ModelLayout(sources, entries, self._saved.layout.packed, (), is_partial=True)
            return part, np.concatenate([np.empty(0, np.uint8), *buffers.values()])
        layout, packed = self._own.layout, self._own.packed.copy()
        places = {each.name: each.at for each in layout.buffers}
        for buffer, data in buffers.items():
            packed[places[buffer.name] :][: len(data)] = data
        stored = plan.loads.keys() | plan.present.keys()
        held = {key: each for key, each in layout.parameters.items() if each.name in stored}
        frozen = {key: each for key, each in layout.frozen.items() if key not in held}
        result = dataclasses.replace(
            layout,
            parameters=held,
            frozen=frozen,
            unstored=tuple(sorted({*layout.unstored, *frozen})),
            is_partial=bool(layout.parameters.keys() - held.keys() - frozen.keys()),
        )
        return result, packed

    def _fits(
        self,
        plan: Plan,
        shown: tuple[str, str],
        dtype: str,
        shape: tuple[int, ...],
        own: Buffer | Source | None,
    ) -> bool:
        for aspect, value in (("shape", shape), ("dtype", dtype)) if self._own else ():
            if getattr(own, aspect) not in (value, None):  # Layout format 1 has neither.
                plan.refuse(shown, differs(aspect, value, getattr(own, aspect), "model"))
                return False
        return True

    def _add_parameter(self, plan: Plan, spec: Spec, name: str, shown: tuple[str, str]) -> bool:
        if name in plan.loads:  # The model ties it to one that has been planned.
            if plan.loads[name].source != spec.name:
                plan.refuse(
                    shown, "is tied to another weight in the model, and not in the checkpoint"
                )
                return False
        elif self._own is None or name in plan.present:
            return plan.add(spec, name, shown, may_freeze=True)
        else:  # The servers only hand it to the wrapper.
            plan.loads[name] = Load(Spec(name, spec.shape, spec.dtype, None), spec.name, fresh=True)
        plan.result.loaded.append(shown[1])
        return True

    def _moved(self, source: Source, key: str, new: str) -> Source:
        """Returns where a wrapper that comes later will look for a parameter with a new key."""
        if new == key:
            return source
        return Source(source.name.removesuffix(source.key) + new, new)


def _require_same_frozen(saved: Sequence[Model], wrapped: Sequence[OwnModel], folder: str) -> None:
    for theirs, own in itertools.product(saved, wrapped):
        if {*theirs.owners} & {*own.owners}:
            theirs.layout.require_frozen(own.layout.frozen, f"in {folder}")


def _bytes_of(
    reader: Reader, layout: ModelLayout, buffers: Mapping[Buffer, str]
) -> dict[Buffer, Array]:
    """Returns these buffers under their new names, each with its bytes and their padding."""
    stored = models.read_bytes(reader, layout.packed) if buffers else np.empty(0, np.uint8)
    ends = dict(itertools.pairwise(sorted({*(each.at for each in layout.buffers), len(stored)})))
    return {
        each._replace(name=name): stored[each.at : ends.get(each.at, 0) if all(each.shape) else 0]
        for each, name in buffers.items()
    }


def _settle_collisions(chosen: dict[str, str], plan: Plan) -> None:
    """A name that is renamed takes the place of the checkpoint's own of that name."""
    renamed: dict[str, str] = {}
    for old, new in [(old, new) for old, new in chosen.items() if old != new]:
        if renamed.setdefault(new, old) != old:
            raise InvalidArgument(
                f"rename= gives both {renamed[new]!r} and {old!r} the name {new!r}; leave one out"
            )
        if chosen.get(new) == new:
            del chosen[new]
            plan.result.skipped[new] = f"is replaced by {old!r}"


def _note_missing(
    plan: Plan, wrapped: Sequence[OwnModel], folder: str, options: LoadOptions
) -> None:
    loaded, missing = set(plan.result.loaded), plan.result.missing
    in_models: set[str] = set()
    for owners, layout, _ in wrapped:
        prefix = prefixed(owners[0], "") if len(wrapped) > 1 else ""
        for key, entry in layout.entries().items():
            is_tied = isinstance(entry, Source) and entry.name in plan.loads
            is_settled = is_tied or key in layout.frozen  # The script loads those by itself.
            if not is_settled and loaded.isdisjoint((key, prefixed(owners[0], key))):
                missing.append(prefix + key)
        in_models |= {each.name for each in layout.parameters.values()}
    taken = in_models | plan.loads.keys()
    missing += [name for name in plan.present if name not in taken and not _is_internal(name)]
    if missing and options.only is None:
        log.warning(
            "%s has nothing%s for %r (and %d more), which stay as they are",
            *(folder, "" if options.strict else " that fits", missing[0], len(missing) - 1),
        )


def _is_internal(name: str) -> bool:
    return is_bookkeeping(name) or name.rpartition("/")[2] == LAYOUT
