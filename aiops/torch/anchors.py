"""The empty parameter that stands for a table among a model's parameters.

torch freezes, zeroes and clips a model by walking its `parameters()`, so a table needs one there.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def new_anchor() -> nn.Parameter:
    """Returns an anchor on the CPU, whatever the default device is."""
    _accept_optimizer_states_without_anchors()
    with torch.inference_mode(False):
        anchor = nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"))
    # Marked, not subclassed: a subclass would switch off torch's foreach optimizers.
    vars(anchor)["_is_table_anchor"] = True
    return anchor


def is_anchor(param: Tensor) -> bool:
    """Says whether this parameter stands for a table. It has no values to send or to average."""
    return getattr(param, "_is_table_anchor", False)


def with_anchors(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Returns the state dict with an index for each anchor, in the groups saved without them."""
    saved_groups = state_dict.get("param_groups", ())
    if len(saved_groups) != len(optimizer.param_groups):
        return state_dict
    groups, added = [], 0
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        places = [place for place, param in enumerate(group["params"]) if is_anchor(param)]
        if places and len(saved["params"]) + len(places) == len(group["params"]):
            saved = {**saved, "params": list(saved["params"])}
            for place in places:
                added += 1
                saved["params"].insert(place, -added)  # torch's own indices count up from 0.
            if "param_names" in group:
                saved["param_names"] = group["param_names"]
        groups.append(saved)
    return {**state_dict, "param_groups": groups} if added else state_dict


@functools.cache
def _accept_optimizer_states_without_anchors() -> None:
    """Wraps `Optimizer.load_state_dict()`, since torch has no hook for it on all optimizers."""
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        load(self, with_anchors(self, state_dict))

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
