"""Keeps the servers in line with the models that a client's `ServerOptimizer`s train."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import aiops
from aiops.protocol.model_layout import UNTRAINED, Source, prefixed
from aiops.torch import buffers, frozen, state, sync_batch_norm
from aiops.torch.anchors import is_anchor
from aiops.torch.bound_model import BoundModel, drop_if_unused
from aiops.torch.client import is_eager, is_local
from aiops.torch.hooks import weakly
from aiops.torch.naming import Naming, split
from aiops.torch.owner import Owner
from aiops.torch.registry import Registry, Wish
from aiops.torch.slots import Slot, is_frozen, named
from aiops.torch.structure import Structure


class Bindings:
    """A parameter is registered under the name of the latest optimizer that has had it. One that
    none has had is registered as untrained."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self._client = client
        self.registry = Registry(client)
        self.owners: weakref.WeakValueDictionary[str, Owner] = weakref.WeakValueDictionary()
        self.models: dict[nn.Module, BoundModel] = {}
        self._namings: dict[nn.Module, Naming] = {}
        self._names_used: list[str] = []
        self._known: set[Tensor] = set()  # In an optimizer's groups, and once in its model.
        self._retired: set[str] = set()  # The names of parameters that no model has any more.
        self._is_outdated = False
        self._unhook: list[Callable[[], None]] = []
        client.on_load(self._loaded, self._before_load)
        client.on_save(self._for_checkpoint)
        client.on_flush(self._before_flush, self._after_flush)

    def add(self, owner: Owner, name: str | None) -> None:
        client, model = self._client, owner.model
        self.registry.edits.arrivals.end_step()
        buffers.lay_out(structure := Structure(model))
        owner.wishes(structure, self._known)
        if is_eager(client) and self.owners:
            raise aiops.InvalidArgument(
                "with eager=True a client can have only one ServerOptimizer, because any backward "
                "pass would update them all; delete the other, or use eager=False"
            )
        owner.name = self._claim(name)
        self.registry.edits.send()
        self._release_unowned(but=model)
        self.owners[owner.name], self._is_outdated = owner, True
        if (bound := self.models.get(model)) is not None:
            bound.stores_frozen &= owner.store_frozen
            self.follow()
            bound.add_owner(owner.name)
            return
        bound = BoundModel(model, client, owner.name)
        bound.stores_frozen = owner.store_frozen
        try:
            if (stored := bound.stored_layout()) is not None:
                frozen.require_same(structure, stored, "in the job")
            self.models[model], self._namings[model] = bound, Naming(stored)
            self.follow()
            bound.start(stored)
        except BaseException:
            del self.owners[owner.name]
            self.models.pop(model, None)
            self._namings.pop(model, None)
            self._is_outdated = True
            raise

    def follow(self) -> list[Slot]:
        """Registers what has been added to the models or the groups, and lets go of what is gone.
        Returns the new parameters that had other values on this trainer than on the leader."""
        changes = [bound.rescan() for bound in self.models.values()]
        changes += [owner.regroup() for owner in self.owners.values()]
        changes += [not is_frozen(param) for param in self._left_off()]
        self._is_outdated |= any(changes)
        if not self._is_outdated:
            self.registry.unfreeze()
            return []
        self.registry.edits.arrivals.end_step()
        is_sync = isinstance(self._client.mode, aiops.Sync)
        for owner in self.owners.values():
            bound = self.models[owner.model]
            sync_batch_norm.link(self._client, bound.name, bound.structure, is_sync)
            owner.wishes(bound.structure, self._known)
        self.registry.edits.send()
        if isinstance(self._client.mode, aiops.Async) and self.registry.edits.has_stepped:
            self._client.flush()  # Unregistering would drop the steps that are queued.
        return self._arrange()

    def require_own(self, owner: Owner) -> None:
        """Refuses the step of an optimizer whose parameters a later one has."""
        slots = self.registry.slots_of(owner.params)
        if lost := [slot for slot in slots if slot.owner not in (None, owner.name)]:
            raise aiops.InvalidArgument(
                f"a later ServerOptimizer has taken over {named(lost)}; step that one instead"
            )

    def check_frozen(self) -> None:
        for bound in self.models.values():
            bound.check_frozen()

    def before_step(self, model: nn.Module) -> None:
        for each, bound in self.models.items():
            bound.before_step(has_trained=each is model)

    def step_ahead(self, **options: Any) -> aiops.StepResult:
        """Does the client's `step()`, but returns while weights are on their way if it can."""
        client, edits = self._client, self.registry.edits
        if client.joined_late or edits.awaits_leader:
            return client.step(**options)
        pending, models = client.commit(**options), self.models.values()
        result = pending.wait_for_verdict()
        # Only the step's end tells who leads, once a trainer has left.
        is_plain = result.applied and not (edits.has_stepped and result.trainers < edits.trainers)
        if is_plain and all(bound.wait_for_buffers(pending) for bound in models):
            modules = {module for bound in models for module in bound.structure.modules.values()}
            edits.arrivals.begin(pending, self.registry.slots.values(), modules)
        return result if edits.arrivals.is_open else pending.wait()

    def describe_changes(self) -> None:
        for bound in self.models.values():
            bound.describe_if_changed()

    def end_step(self, model: nn.Module, result: aiops.StepResult | None) -> None:
        self.registry.end_step(result)
        for each, bound in self.models.items():
            self._namings[each].end_step()
            bound.end_step(has_trained=each is model)
        for name in self._retired - {slot.name for slot in self.registry.slots.values()}:
            # A first name stays, since a trainer that restarts may build the model as it began.
            if split(name)[1] > 1:
                self._retired.remove(name)
                drop_if_unused(self._client, name)

    def _claim(self, name: str | None) -> str:
        """A name is never used twice, since its state stays on the servers."""
        if name is None:
            numbers = (str(number) for number in range(2, len(self._names_used) + 2))
            name = next(each for each in ("", *numbers) if each not in self._names_used)
        if name in self._names_used:
            raise aiops.InvalidArgument(
                f"this client has had a ServerOptimizer with name={name!r} already; choose "
                "another, or leave it out"
            )
        self._names_used.append(name)
        return name

    def _release_unowned(self, but: nn.Module) -> None:
        """Lets go of the models of optimizers that no longer exist."""
        for model in self.models.keys() - {but, *(each.model for each in self.owners.values())}:
            del self._namings[model]
            self.models.pop(model).release()

    def _arrange(self, loading: bool = False) -> list[Slot]:
        slots, sources = self.registry.slots, dict[Tensor, Source]()
        resized = {param for param, slot in slots.items() if not slot.fits}
        keys_before = {model: dict(naming.keys) for model, naming in self._namings.items()}
        left_off, unwanted = self._left_off(), self._unwanted()
        for model, bound in self.models.items():
            found = self._namings[model].update(bound.structure, resized, unwanted)
            sources |= {p: s for p, s in found.items() if loading or p in resized or p not in slots}
        # These have another key now, or have lost theirs to another parameter.
        rekeyed = resized | {
            param
            for model, keys in keys_before.items()
            for param, key in keys.items()
            if self._namings[model].keys.get(param) != key
        }
        kept = {
            param: Wish(slot.name, slot.owner, slot.optimizer)
            for param, slot in slots.items()
            if param not in rekeyed
        }
        wishes = self._wishes(kept, sources)
        self._retire(wishes, {param for keys in keys_before.values() for param in keys}, rekeyed)
        overwritten = self.registry.arrange(wishes, sources, left_off)
        self.registry.unfreeze()
        self._known = {p for each in self.owners.values() for p in each.params}
        for model, bound in self.models.items():
            naming = self._namings[model]
            naming.keys = {param: key for param, key in naming.keys.items() if param in slots}
            bound.left_off.choose(p for p in bound.structure.names if p not in slots)
            bound.set_sources(self._sources(bound.structure, model))
        self._hook_modules()
        self._is_outdated = False
        return overwritten

    def _left_off(self) -> set[Tensor]:
        return {param for bound in self.models.values() for param in bound.left_off.checksums}

    def _unwanted(self) -> set[Tensor]:
        """The frozen parameters that need not go to the servers. One that is there stays."""
        unwanted, wanted = set[Tensor](), set(self.registry.slots)
        for bound in self.models.values():
            for param in bound.structure.names:
                can_compare = bound.may_change_frozen or param in bound.left_off.checksums
                is_unwanted = not bound.stores_frozen and can_compare and is_frozen(param)
                (unwanted if is_unwanted else wanted).add(param)
        return unwanted - wanted

    def _wishes(
        self, kept: dict[Tensor, Wish], sources: dict[Tensor, Source]
    ) -> dict[Tensor, Wish]:
        wishes: dict[Tensor, Wish] = {}
        for model, bound in self.models.items():
            keys = self._namings[model].keys
            for param in filter(keys.__contains__, bound.structure.names):
                name = prefixed(bound.name, UNTRAINED + keys[param])
                wishes.setdefault(param, kept.get(param) or Wish(name, None, None))
        for owner in list(self.owners.values()):
            keys, structure = self._namings[owner.model].keys, self.models[owner.model].structure
            for param, optimizer in owner.wishes(structure, self._known).items():
                if param in kept and not self._precedes(kept[param].owner, owner.name):
                    wishes[param] = wishes.get(param, kept[param])
                elif param in keys:
                    wishes[param] = Wish(prefixed(owner.name, keys[param]), owner.name, optimizer)
        if is_local(self._client):
            # No name has an optimizer there, and a new one would lose the progress on the old.
            names = {param: source.name for param, source in sources.items()}
            names = {param: wish.name for param, wish in kept.items()} | names
            return {p: wish._replace(name=names.get(p, wish.name)) for p, wish in wishes.items()}
        return wishes

    def _retire(self, wishes: dict[Tensor, Wish], had: set[Tensor], rekeyed: set[Tensor]) -> None:
        """Notes the names of parameters that the models `had`, and have no longer."""
        in_use = {param for bound in self.models.values() for param in bound.structure.names}
        # A new parameter may have been made from the memory of one that left the model.
        memory = {param.untyped_storage().data_ptr() for param in in_use}
        for param in wishes.keys() - in_use:
            if param.untyped_storage().data_ptr() in memory:
                del wishes[param]
        self._retired |= {slot.name for slot in self.registry.slots_of((had - in_use) | rekeyed)}
        self._retired -= {wish.name for param, wish in wishes.items() if param in in_use}

    def _precedes(self, earlier: str | None, later: str) -> bool:
        return earlier is None or self._names_used.index(earlier) < self._names_used.index(later)

    def _sources(
        self, structure: Structure, model: nn.Module, loading: bool = False
    ) -> dict[Tensor, Source]:
        """Where a model's parameters are, or for unregistered ones, where a checkpoint has them.
        Those that are left off the servers have such a place only for `loading`."""
        naming, sources, bound = self._namings[model], {}, self.models[model]
        for param, name in structure.names.items():
            if param in bound.left_off.checksums and not loading:
                continue
            if (slot := self.registry.slots.get(param)) and slot.fits and param in naming.keys:
                sources[param] = state.source_of(slot.name, naming.keys[param], param)
            else:
                key = naming.next_key(name)
                unsent = prefixed(bound.name, f"unsent:{key}")
                sources[param] = state.source_of(unsent, key, param)
        return sources

    def _hook_modules(self) -> None:
        for unhook in self._unhook:
            unhook()
        structures = [bound.structure for bound in self.models.values()]
        self._unhook = [each.after_materializing(weakly(self.follow)) for each in structures]
        for model in self.models:
            if any(map(is_anchor, model.parameters())):
                hook = model.register_load_state_dict_post_hook(weakly(self._after_state_dict))
                self._unhook.append(hook.remove)
        for structure in structures:
            for module in structure.modules.values():
                self.registry.edits.watch_loads(module)

    def _after_state_dict(self, *_: object) -> None:
        """Tables load at once. The rest must too, or the job would be left with half of each."""
        if not self.registry.edits.weights_are_arriving:
            self._before_flush()

    def _before_flush(self) -> None:
        self.registry.edits.send()
        for bound in self.models.values():
            bound.offer_buffers(now=True)

    def _after_flush(self) -> None:
        self.registry.edits.after_flush()
        for bound in self.models.values():
            bound.take_buffers()

    def _before_load(self) -> dict[str, Tensor | None]:
        """Sends the edits, since the checkpoint may not cover them, and describes the models."""
        if not self._client.joined_late:
            self.registry.edits.send()
        self.check_frozen()
        values: dict[str, Tensor | None] = {}
        for model, bound in self.models.items():
            values |= bound.for_checkpoint(self._sources(Structure(model), model, loading=True))
        return values

    def _loaded(self) -> None:
        """The client has written the parameters, over any edit, and has dropped its gradients."""
        self.registry.edits.arrivals.lift()
        for slot in self.registry.slots.values():
            slot.sent = False
            if slot.moved and slot.fits:
                slot.register(self._client)
        for owner in self.owners.values():
            owner.regroup()
        layouts = {}
        for model, bound in self.models.items():
            bound.rescan()
            if (stored := state.pull_layout(self._client, bound.name)) is not None:
                self._namings[model].loaded(stored)
                bound.loaded(stored)
                layouts[bound] = stored
                lost = stored.parameters.keys() - bound.structure.keys.parameters.keys()
                self._retired |= {stored.parameters[key].name for key in lost}
        self.registry.edits.forget()
        self._arrange(loading=True)
        for bound, stored in layouts.items():
            frozen.require_same(bound.structure, stored, "in what was loaded")

    def _for_checkpoint(self) -> dict[str, Tensor | None]:
        """What this trainer has changed in its models since the last step."""
        values: dict[str, Tensor | None] = dict.fromkeys(self._retired)
        if self._client.joined_late:
            return values
        self.check_frozen()
        edited = {slot.param for slot in self.registry.edits.unsent()}
        in_use = set()
        for model, bound in self.models.items():
            sources = self._sources(Structure(model), model)
            values |= bound.for_checkpoint(sources)
            for param, source in sources.items():
                slot = self.registry.slots.get(param)
                in_use.add(source.name)
                if param in edited or slot is None or slot.name != source.name:
                    values[source.name] = param.detach()
        gone = {slot.name for slot in self.registry.slots.values()} - in_use
        return values | dict.fromkeys(gone)


# The client's callbacks keep its Bindings alive.
_by_client: weakref.WeakKeyDictionary[aiops.BlockingClient, weakref.ref[Bindings]] = (
    weakref.WeakKeyDictionary()
)


def of(client: aiops.BlockingClient) -> Bindings:
    if client not in _by_client or (bindings := _by_client[client]()) is None:
        _by_client[client] = weakref.ref(bindings := Bindings(client))
    return bindings
