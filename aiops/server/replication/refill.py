"""Takes again the gradients that a backup had no values of, once it has become primary."""

from __future__ import annotations

import numpy as np

from aiops.kernels import codecs
from aiops.protocol.compression import WORD
from aiops.server.job.job import Job
from aiops.server.job.members import Member
from aiops.server.job.pending import PendingIds, PendingRows
from aiops.server.requests import pushes
from aiops.server.requests.registry import tensors
from aiops.server.store.memory import Buffer
from aiops.server.store.slices import finish
from aiops.server.store.tables import Push
from wire import Array, Message, WireError


class Refill:
    """One trainer's try at sending again all that it has sent in the open round.

    Rows of tables and chunks of collectives still lie in their messages, and are filled in there.
    The gradients of parameters are added up as they come, so that is done anew.
    """

    def __init__(self, job: Job, member: Member) -> None:
        self._job, self._member = job, member
        # Without rounds nothing is summed, so the log has all gradients whole.
        self._blocks = member.dense.held_blocks() if job.has_rounds else set()
        self._dense = member.dense.blank()
        self._rows = dict[int, list[tuple[Array, Array]]]()
        self._pushes: dict[int, Push] = {}
        for id, pending in member.gradients.items() if job.has_rounds else ():
            if isinstance(pending, PendingIds):
                found = (segment[0] for segment in pending.segments)
                self._pushes |= {each.request: each for each in found if each.request is not None}
            elif isinstance(pending, PendingRows) and pending.has_rows:
                self._rows[id] = []
        self._chunks = {part.reply.request: part for part in job.reductions.terms_of(member)}

    @property
    def is_needed(self) -> bool:
        return bool(self._blocks or self._rows or self._pushes or self._chunks)

    def take(self, message: Message) -> None:
        if message.op == "push":
            self._take_dense(message)
        elif message.op == "discard":
            self._dense.discard(param := message.get("param", int))
            self._rows.get(param, []).clear()
        elif message.op == "push_rows":
            self._take_rows(message)
        elif (push := self._pushes.pop(message.request, None)) is not None:
            width = push.batch.tables[0].dim
            _fill(push.values.values, message, width)
        elif (part := self._chunks.pop(message.request, None)) and part.data is not None:
            _copy(part.data, message)

    def finish(self) -> None:
        """Raises unless all has come."""
        lacking = len(self._blocks - self._dense.held_blocks()) + len(self._pushes)
        lacking += len(self._chunks) + sum(not each for each in self._rows.values())
        if lacking:
            raise WireError(f"after a failover, {lacking} of its gradients did not come again")
        if self._blocks:
            self._member.dense.replace_values(self._dense)
        for id, parts in self._rows.items():
            pending = self._member.gradients[id]
            assert isinstance(pending, PendingRows)
            assert pending.row_sums is not None
            pending.row_sums.clear()
            for rows, values in parts:
                pending.add_rows(rows, values, False)
            finish(pending.row_sums.catching_up())

    def _take_dense(self, message: Message) -> None:
        store, fields = self._job.store, message.fields
        named = message.get("params", list) if "params" in fields else [message.get("param", int)]
        if not self._dense.takes(named):  # It was discarded, and has been unregistered since.
            return
        bucket, (values,) = store.plan.named(fields), tensors(message, 1)
        if self._blocks.isdisjoint(bucket.blocks):
            return
        if values.dtype == WORD:
            placement = store.parameters[bucket.params[0]].placement
            if values.size != pushes.word_count(message, placement):
                raise WireError("a compressed push that is sent again has another size")
            buffer = pushes.decoded(message, placement, bucket, store.memory)
        elif values.size == bucket.size and values.dtype in (bucket.dtype, bucket.sum_dtype):
            buffer = Buffer(values, store.memory)
        else:
            raise WireError("a push that is sent again does not fit its blocks")
        self._dense.add(bucket, buffer)

    def _take_rows(self, message: Message) -> None:
        if (parts := self._rows.get(param := message.get("param", int))) is None:
            return
        parameter, (rows, values) = self._job.store.parameters[param], tensors(message, 2)
        dtype = parameter.dtype if values.dtype == parameter.dtype else parameter.sum_dtype
        _fill(values := np.empty(len(rows) * parameter.width, dtype), message, parameter.width)
        parts.append((parameter.local_rows(rows.astype(np.int64, casting="no")), values))


def _fill(target: Array, message: Message, width: int) -> None:
    """Copies or decodes a message's rows."""
    if "codec" not in message.fields:
        _copy(target, message)
        return
    layout, words = pushes.layout_in(message, width), message.tensors[-1]
    if (words.dtype, words.size) != (WORD, target.size // width * layout.row_words):
        raise WireError("compressed rows that are sent again have another size")
    codecs.decode(layout, words, target)


def _copy(target: Array, message: Message) -> None:
    if [(each.dtype, each.size) for each in message.tensors[-1:]] != [(target.dtype, target.size)]:
        raise WireError("a gradient that is sent again has another size")
    target[:] = message.tensors[-1]
