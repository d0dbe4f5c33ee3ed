"""Decides which of a checkpoint's parameters and tables goes where in a job, and how."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from aiops.client.loading.options import LoadResult
from aiops.errors import Mismatch
from aiops.optim import Optimizer, optimizers
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TableSpec, default_seed
from wire import Array

AnySpec: TypeAlias = Spec | TableSpec


@dataclass(frozen=True)
class Load:
    """How one parameter or table of the job is filled."""

    spec: AnySpec  # As it will be made if the job lacks it. A table's has the seed that it gets.
    source: str | Array  # The checkpoint's name, or flat values that were made for it.
    optimizer: Optimizer | None = None  # The script's, where that takes the saved one's place.
    fresh: bool = False  # It takes none of the saved optimizer's state.


class Plan:
    """Collects the loads, by the job's names, and what is left out. Where it is `strict`, it
    raises `Mismatch` for what does not fit."""

    def __init__(self, folder: str, present: Mapping[str, AnySpec], strict: bool) -> None:
        self.present, self.strict, self._folder = present, strict, folder
        self.loads: dict[str, Load] = {}
        self.result = LoadResult(0)

    def add(
        self, saved: AnySpec, name: str, shown: tuple[str, str], may_freeze: bool = False
    ) -> bool:
        """Plans to fill `name` from a saved entry, and says whether that fits. `shown` has what the
        user calls the two. With `may_freeze`, a parameter may gain or lose its optimizer."""
        job = self.present.get(name)
        if job is None:
            load: Load | str = Load(dataclasses.replace(saved, name=name), saved.name)
        elif isinstance(saved, TableSpec) and isinstance(job, TableSpec):
            load = self._table(saved, job)
        elif isinstance(saved, Spec) and isinstance(job, Spec):
            load = self._parameter(saved, job, may_freeze)
        else:
            load = f"is a {_kind(saved)} in the checkpoint, and a {_kind(job)} in the job"
        if isinstance(load, str):
            self.refuse(shown, load)
            return False
        self.loads[name] = load
        self.result.loaded.append(shown[1])
        if load.fresh and load.optimizer is not None:
            self.result.fresh.append(shown[1])
        return True

    def add_values(self, name: str, values: Array) -> None:
        self.loads[name] = Load(Spec(name, values.shape, values.dtype, None), values)

    def refuse(self, shown: tuple[str, str], why: str, way_out: str = "make them alike") -> None:
        """Leaves out a saved name, which is the first of `shown`."""
        saved, own = shown
        if self.strict:
            named = repr(saved) if saved == own else f"{saved!r}, as {own!r},"
            raise Mismatch(
                f"{self._folder} does not fit the job: {named} {why}; {way_out}, or pass "
                "strict=False to load what fits"
            )
        self.result.skipped[saved] = why

    def _parameter(self, saved: Spec, job: Spec, may_freeze: bool) -> Load | str:
        for aspect in ("shape", "dtype"):
            if getattr(saved, aspect) != getattr(job, aspect):
                return differs(aspect, getattr(saved, aspect), getattr(job, aspect))
        fresh = not optimizers.can_tune(saved.optimizer, job.optimizer)
        is_frozen = may_freeze and None in (saved.optimizer, job.optimizer)
        if fresh and self.strict and not is_frozen:
            return differs("optimizer", saved.optimizer, job.optimizer)
        return Load(job, saved.name, _own_optimizer(saved, job), fresh)

    def _table(self, saved: TableSpec, job: TableSpec) -> Load | str:
        aspect = saved.difference(job, later_run=True)
        if aspect is not None and (self.strict or aspect == "dim"):
            return differs(aspect, getattr(saved, aspect), getattr(job, aspect))
        seed = saved.seed if job.seed == default_seed(job.name) else job.seed
        fresh = job.optimizer is not None and not optimizers.can_tune(
            saved.optimizer, job.optimizer
        )
        spec = dataclasses.replace(job, seed=seed)
        return Load(spec, saved.name, _own_optimizer(saved, job), fresh)


def differs(aspect: str, saved: object, own: object, place: str = "job") -> str:
    if aspect == "optimizer" and type(saved) is not type(own):  # Their settings would mislead.
        saved, own = (each and type(each).__name__ for each in (saved, own))
    return f"has {aspect} {saved} in the checkpoint, and {own} in the {place}"


def _own_optimizer(saved: AnySpec, job: AnySpec) -> Optimizer | None:
    return None if job.optimizer == saved.optimizer else job.optimizer


def _kind(spec: AnySpec) -> str:
    return "table" if isinstance(spec, TableSpec) else "parameter"
