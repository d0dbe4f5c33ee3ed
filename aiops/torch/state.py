"""How a `ServerOptimizer` names a model's state on the servers, and how to read it back."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import aiops
from aiops.torch import buffers
from aiops.torch.client import trainer


@dataclass(frozen=True)
class Names:
    """A trained parameter keeps its own name. No attribute's name holds a colon, in practice."""

    model: str

    def trained(self, name: str) -> str:
        return f"{self.model}/{name}" if self.model else name

    def untrained(self, name: str) -> str:
        """Apart, because a registered name cannot get an optimizer later."""
        return self.trained(f"untrained:{name}")

    @property
    def buffers(self) -> str:
        return self.trained("torch:buffers")

    @property
    def layout(self) -> str:
        return self.trained("torch:layout")


def describe(model: nn.Module, packed: buffers.PackedBuffers) -> np.ndarray[Any, Any]:
    """JSON, as an array of bytes: for each key of `state_dict()`, where its value is."""
    first_names = {param: name for name, param in model.named_parameters()}
    state = model.state_dict(keep_vars=True)
    own = dict(model.named_parameters(remove_duplicate=False))
    parameters = {key: first_names[own[name]] for key, name in buffers.saved(state, own).items()}
    unstored = sorted(state.keys() - parameters.keys() - {each["name"] for each in packed.layout})
    text = json.dumps(
        {"format": 1, "parameters": parameters, "buffers": packed.layout, "unstored": unstored}
    )
    return np.frombuffer(text.encode(), np.uint8).copy()


def pull_state_dict(
    client: aiops.BlockingClient | None = None, name: str = ""
) -> dict[str, Tensor]:
    """The parameters and buffers that a `ServerOptimizer` of this `name` keeps on the servers,
    on the CPU and ready for `model.load_state_dict()`. The client may be readonly."""
    client, names = trainer(client), Names(name)
    present = set(client.names())
    if names.layout not in present:
        raise aiops.UnknownName(f"no ServerOptimizer with name={name!r} has registered in this job")
    layout = json.loads(client.pull(names.layout).tobytes())
    values = {}
    for source in dict.fromkeys(layout["parameters"].values()):
        trained = names.trained(source)
        values[source] = _tensor(
            client.pull(trained if trained in present else names.untrained(source))
        )
    state = {key: values[source] for key, source in layout["parameters"].items()}
    packed = buffers.views(_tensor(client.pull(names.buffers)), layout["buffers"])
    return state | {key: view.clone() for key, view in packed.items()}


def _tensor(array: np.ndarray[Any, Any]) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
