"""A parameter's state as checkpoints name it. docs/reference/formats.md has the names."""

from __future__ import annotations

from typing import Any

from aiops.errors import InvalidArgument
from aiops.kernels import rules
from aiops.kernels.state import OptimizerState
from aiops.optim import optimizers
from aiops.protocol.pieces import OUTER, Piece
from aiops.server.store.parameter import Parameter


def piece_of(parameter: Parameter, index: int) -> Piece:
    """Returns one block with its optimizer state, as views of the live arrays."""
    span, rows = parameter.local_span(index), {"values": parameter.blocks[index].values}
    meta: dict[str, Any] = {}
    if parameter.master is not parameter.values:
        rows["master"] = parameter.master[span]
    for prefix, state in states(parameter):
        rows |= {prefix + slot: array[span] for slot, array in state.slots.items()}
        meta[prefix + "step"] = state.steps.item(index)
    if parameter.optimizer is not None:
        meta["optimizer"] = optimizers.to_fields(parameter.optimizer)
    return Piece(rows, parameter.placement.bounds[parameter.numbers[index]], meta)


def bytes_with(parameter: Parameter, arrays: int) -> int:
    """Returns the memory that the parameter takes with so many arrays beside its values."""
    return parameter.values.nbytes + arrays * parameter.values.size * parameter.sum_dtype.itemsize


def states(parameter: Parameter) -> list[tuple[str, OptimizerState]]:
    """Returns the states of its own optimizer and of the outer one, each with its prefix."""
    return [("", parameter.own_state), (OUTER, parameter.outer_state)]


def require_known_slots(parameter: Parameter, piece: Piece) -> None:
    """Refuses optimizer state that no optimizer of this parameter would ever read."""
    known = {"values", "master"}
    for prefix, rule in (("", parameter.optimizer), (OUTER, parameter.outer)):
        known |= {prefix + slot for slot in (rules.slots(rule) if rule else ()) if slot}
        if hasattr(rule, "momentum"):  # It may be switched on later.
            known.add(prefix + "momentum_buffer")
    for key in piece.rows.keys() - known:
        if parameter.outer is not None or not key.startswith(OUTER):
            raise InvalidArgument(
                f"the optimizer of {parameter.name!r} has no state {key[:64]!r}; it takes "
                f"{', '.join(sorted(known))}"
            )
