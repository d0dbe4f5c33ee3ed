"""What `send_grad()` and `send_grads()` do: check every gradient, wait for room, and queue them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from aiops import checks
from aiops.client import gradients
from aiops.client.gradients import Gradient
from aiops.client.state import ClientState
from aiops.client.timeline import now
from aiops.protocol.modes import Sync

QUEUE_BYTES_MIN = 64 << 20  # The send queue holds this much, or one whole gradient of the model.


async def send(state: ClientState, grads: Mapping[str, Any], copy: bool, doing: str) -> None:
    """Sends none of the gradients unless all pass their checks."""
    state.require_idle_trainer(doing)
    copy, cluster, parameters = checks.flag("copy", copy), state.cluster, state.parameters
    # Only Sync copies a small gradient before the call returns.
    plain = gradients.plain(parameters, grads) if type(cluster.settings.mode) is Sync else {}
    checked: list[Gradient] = []
    nbytes, tables = 0, None
    for name, grad in grads.items():
        if name in plain:
            gradient = plain[name]
        elif (table := parameters.known_table(name)) is None:
            gradient = await gradients.checked(parameters, state.transfers, name, grad, copy)
            if gradient.rows is not None and type(cluster.settings.mode) is Sync:
                await gradients.sum_repeats(cluster.monitor, gradient)  # Other modes merge anyway.
        else:
            if tables is None:
                state.require_mode_for_tables()
                tables = await state.table_access()
            gradient = await tables.gradient(table, grad, copy)
        checked.append(gradient)
        nbytes += gradient.values.nbytes
    limit = max(QUEUE_BYTES_MIN, parameters.registered_bytes * 9 // 8)
    if cluster.queued_bytes() + nbytes > limit:
        await cluster.wait_for_room(nbytes, limit, doing)
    if state.stepping or cluster.closed:  # Either may have changed in the waits.
        state.require_idle_trainer(doing)
    if not state.step_is_void:
        began = 0 if (tracer := cluster.tracer) is None else now()
        await state.stepper.send_all(checked)
        if tracer is not None:
            for name, gradient in zip(grads, checked, strict=True):
                tracer.add("staging", name, began, bytes=gradient.nbytes)
    state.totals["gradients"] += len(checked)
