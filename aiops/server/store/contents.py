"""A parameter's state as checkpoints name it. docs/checkpoints.md has the names."""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops import checks
from aiops.errors import BadCheckpoint
from aiops.kernels import rules
from aiops.kernels.state import OptimizerState
from aiops.optim import optimizers
from aiops.protocol.pieces import Piece
from aiops.server.store.parameter import Parameter
from wire.frames import field

_OUTER = "outer."
_SLOTS = {"momentum_buffer", "sum", "square_avg", "grad_avg"}
_SLOTS |= {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}


def piece_of(parameter: Parameter, index: int) -> Piece:
    """One block, as views of the live arrays."""
    span, rows = parameter.local_span(index), {"values": parameter.block_values[index]}
    meta: dict[str, Any] = {}
    if parameter.master is not parameter.values:
        rows["master"] = parameter.master[span]
    for prefix, state in _states(parameter):
        rows |= {prefix + slot: array[span] for slot, array in state.slots.items()}
        meta[prefix + "step"] = state.steps.item(index)
    if parameter.optimizer is not None:
        meta["optimizer"] = optimizers.to_fields(parameter.optimizer)
    return Piece(rows, parameter.placement.bounds[parameter.blocks[index]], meta)


def bytes_to_restore(parameter: Parameter, piece: Piece) -> int:
    """What the parameter takes once it has such a piece's arrays."""
    wide = len(piece.rows.keys() - {"values"})
    return parameter.values.nbytes + wide * parameter.values.size * parameter.sum_dtype.itemsize


def restore(parameter: Parameter, index: int, piece: Piece) -> None:
    """The piece lies within that block. Slots that it lacks start anew."""
    _check(parameter, index, piece)
    steps = [_step(piece, prefix) for prefix, _ in _states(parameter)]
    if (first := parameter.placement.spec.optimizer) is not None:
        saved = piece.meta.get("optimizer") and field(piece.meta, "optimizer", dict)
        settings = optimizers.settings(optimizers.from_fields(saved)) if saved else {}
        parameter.optimizer = optimizers.tuned(first, settings)
    block_start = parameter.placement.bounds[parameter.blocks[index]]
    start = parameter.local_span(index).start + piece.start - block_start
    span = slice(start, start + piece.length)
    parameter.values[span] = values = piece.rows["values"]
    parameter.unfilled.discard(index)
    if "master" in piece.rows:
        parameter.keep_master()
    if parameter.master is not parameter.values:
        parameter.master[span] = piece.rows.get("master", values)
    rules_in_use = parameter.optimizer, parameter.outer
    for (prefix, state), step, rule in zip(_states(parameter), steps, rules_in_use, strict=True):
        for slot in _SLOTS:
            if prefix + slot in piece.rows:
                state.slot(slot)[span] = piece.rows[prefix + slot]
            elif rule is not None and slot in rules.slots(rule):
                state.slot(slot)[span] = rules.initial_state(rule)
            else:
                state.forget(slot)
        state.steps[index] = step


def _states(parameter: Parameter) -> list[tuple[str, OptimizerState]]:
    return [("", parameter.own_state), (_OUTER, parameter.outer_state)]


def _step(piece: Piece, prefix: str) -> int:
    return checks.integer("a saved step", piece.meta.get(prefix + "step", 0), 0, 1 << 62)


def _check(parameter: Parameter, index: int, piece: Piece) -> None:
    span = parameter.placement.span(parameter.blocks[index])
    if "values" not in piece.rows or not span.start <= piece.start <= span.stop - piece.length:
        raise BadCheckpoint(f"a part of {parameter.name!r} has no values within its block")
    for name, array in piece.rows.items():
        known = name in ("values", "master") or name.removeprefix(_OUTER) in _SLOTS
        dtype = parameter.dtype if name == "values" else parameter.sum_dtype
        if not known or array.dtype != dtype or array.ndim != 1:
            raise BadCheckpoint(f"{parameter.name!r} can have no {array.dtype} array {name[:64]!r}")
        if parameter.optimizer is not None and not np.isfinite(array).all():
            raise BadCheckpoint(f"the saved {name} of {parameter.name!r} holds NaN or infinity")
