"""The empty parameter that stands for a table among a model's parameters.

torch freezes, zeroes and clips a model by walking its `parameters()`, so a table needs one there.
"""

from __future__ import annotations

from torch import Tensor


def is_anchor(param: Tensor) -> bool:
    """Says whether this parameter stands for a table. It has no values to send or to average."""
    return getattr(param, "_is_table_anchor", False)
