"""The link between one parameter of a model and its name on the servers."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

import aiops


@dataclass(eq=False)
class Slot:
    """A parameter that is registered with the client under `name`."""

    name: str
    param: Tensor
    owner: str | None  # The name of the ServerOptimizer that trains it.
    optimizer: aiops.Optimizer | None  # As registered.
    frozen: bool = True  # It has not been seen to train, so the servers keep only its values.
    memory: Tensor = field(init=False)  # What the client writes into.
    _version: int = 0

    # What was sent early is a copy. It cannot be torn by an edit, and comparing with it finds
    # every edit, even one through `.data`.
    snapshot: Tensor | None = None
    sent: bool = False
    replaced: bool = False
    replacements: int = 0

    def register(self, client: aiops.BlockingClient) -> None:
        """Overwrites the parameter with the servers' value, unless it starts that value."""
        self.frozen = self.frozen and not self.trains
        client.register(self.name, self.param, self.optimizer, frozen=self.frozen)
        self.memory = self.param.data
        self.remember()

    def remember(self) -> None:
        self._version = self.param._version

    @property
    def trains(self) -> bool:
        return self.owner is not None and not is_frozen(self.param)

    @property
    def fits(self) -> bool:
        """Whether the parameter still has the shape and dtype that the servers know."""
        return (self.param.shape, self.param.dtype) == (self.memory.shape, self.memory.dtype)

    @property
    def moved(self) -> bool:
        return self.param.data_ptr() != self.memory.data_ptr()

    @property
    def edited(self) -> bool:
        """Whether it is known to have changed since `remember()`. Its values are not read."""
        return self.param._version != self._version or self.moved

    def move_back(self) -> None:
        """After an assignment to `.data`, puts the new values into the registered memory."""
        if self.moved and self.fits and self.param.device == self.memory.device:
            self.param.data = self.memory.copy_(self.param.data)


def is_frozen(param: Tensor) -> bool:
    """torch's optimizers step whatever has a gradient, even if it requires none."""
    return not param.requires_grad and param.grad is None


def named(slots: list[Slot]) -> str:
    return repr(slots[0].name) + (f" (and {len(slots) - 1} more)" if len(slots) > 1 else "")
