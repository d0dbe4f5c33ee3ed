"""A parameter's state as checkpoints name it. docs/checkpoints.md has the names."""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops import checks
from aiops.errors import BadCheckpoint
from aiops.kernels.state import OptimizerState
from aiops.optim import optimizers
from aiops.protocol.pieces import Piece
from aiops.server.store.parameter import Parameter

_OUTER = "outer."
SLOTS = {"momentum_buffer", "sum", "square_avg", "grad_avg"}
SLOTS |= {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}


def piece_of(parameter: Parameter, index: int) -> Piece:
    """Returns one block with its optimizer state, as views of the live arrays."""
    span, rows = parameter.local_span(index), {"values": parameter.block_values[index]}
    meta: dict[str, Any] = {}
    if parameter.master is not parameter.values:
        rows["master"] = parameter.master[span]
    for prefix, state in states(parameter):
        rows |= {prefix + slot: array[span] for slot, array in state.slots.items()}
        meta[prefix + "step"] = state.steps.item(index)
    if parameter.optimizer is not None:
        meta["optimizer"] = optimizers.to_fields(parameter.optimizer)
    return Piece(rows, parameter.placement.bounds[parameter.blocks[index]], meta)


def bytes_to_restore(parameter: Parameter, piece: Piece) -> int:
    """Returns the memory that the parameter takes once it has such a piece's arrays."""
    wide = len(piece.rows.keys() - {"values"})
    return parameter.values.nbytes + wide * parameter.values.size * parameter.sum_dtype.itemsize


def states(parameter: Parameter) -> list[tuple[str, OptimizerState]]:
    """Returns the states of its own optimizer and of the outer one, each with its prefix."""
    return [("", parameter.own_state), (_OUTER, parameter.outer_state)]


def saved_step(piece: Piece, prefix: str) -> int:
    return checks.integer("a saved step", piece.meta.get(prefix + "step", 0), 0, 1 << 62)


def check_piece(parameter: Parameter, index: int, piece: Piece) -> None:
    span = parameter.placement.span(parameter.blocks[index])
    if "values" not in piece.rows or not span.start <= piece.start <= span.stop - piece.length:
        raise BadCheckpoint(f"a part of {parameter.name!r} has no values within its block")
    for name, array in piece.rows.items():
        known = name in ("values", "master") or name.removeprefix(_OUTER) in SLOTS
        dtype = parameter.dtype if name == "values" else parameter.sum_dtype
        if not known or array.dtype != dtype or array.ndim != 1:
            raise BadCheckpoint(f"{parameter.name!r} can have no {array.dtype} array {name[:64]!r}")
        if parameter.optimizer is not None and not np.isfinite(array).all():
            raise BadCheckpoint(f"the saved {name} of {parameter.name!r} holds NaN or infinity")
