"""The request handlers' fuzz target: a valid conversation, with a few edits."""

import copy
import logging
from unittest import mock

import msgpack
import numpy as np

from aiops import errors
from aiops.protocol.shard_map import ShardMap
from aiops.server.job.shard import Shard
from aiops.server.requests import dispatch
from aiops.server.requests.dispatch import REQUESTS
from aiops.server.store.memory import Memory
from tests.checkpoint.fuzz import places
from tests.fuzz.conversations import CONVERSATIONS, INCARNATION, SERVER, TABLE, Line
from tests.fuzz.decoder import SEGMENT, feed
from tests.links import MemoryLink
from wire import FrameDecoder, Message, WireError, frames
from wire.dtypes import DTYPES, byte_view

EDIT_BYTES = 5
_INTEGERS = [0, 1, 2, 3, -1, -2, 8, TABLE, 1 << 31, 1 << 40, (1 << 62) - 1, -(1 << 63), 2**64 - 1]
_FLOATS = [0.0, -1.0, 0.5, 5e-324, 1e-40, 1e30, 1e308, np.inf, np.nan]
_WORDS = ["", "w", "t", "job", "x" * 2000, "../x", "f16", "f64", "bool", "c128", "bf16", "int8"]
_WORDS += ["sum", "max", "broadcast", "async", "geo", "Adam", "RMSprop", "values", "master", "ids"]
_WORDS += ["counts", "exp_avg", "outer.momentum_buffer", "Zeros", SERVER]
_ALIKE = {
    int: _INTEGERS,
    float: _FLOATS,
    str: _WORDS,
    bool: [False, True],
    bytes: [b"", b"\0", b"\0\0", b"\0\0\1\0", b"\1\0", b"\0" * 8, b"\1\0" * 4, b"\xff" * 4],
    list: [[], [0], [0, 0], [1, 2, 3], [4, 0], [2, 8], [1 << 20, 1 << 10], [[]], [{}], [1] * 70],
    dict: [{}, {"lr": -1}, {"momentum": 0.9}, {"betas": [0.5, 0.5]}, {"x": 1}, {b"lr": 1}],
}
_ANYTHING = [None, *(each for values in _ALIKE.values() for each in values)]
_OPS = sorted(REQUESTS)


def serve_requests(data: bytes) -> list[Message]:
    """The first byte chooses the conversation, and from 128 on shared memory for its tensors.
    Each five more are one edit. Returns the errors that were sent."""
    lines = [copy.copy(line) for line in CONVERSATIONS[sum(data[:1]) % len(CONVERSATIONS)]]
    for at in range(1, min(len(data), 64) - EDIT_BYTES + 1, EDIT_BYTES):
        kind, line, where, what, variant = data[at : at + EDIT_BYTES]
        _EDITS[kind % len(_EDITS)](lines, line % len(lines), where, what + 256 * (variant % 4))
    with mock.patch.object(logging.getLogger("aiops.server"), "disabled", True):
        return _play(lines, None if data[:1] < b"\x80" else (data[0] - 0x80) // 43)


def _play(lines, stay):
    shard, now = Shard(Memory(64 << 20)), 0.0
    shard.id, shard.incarnation, shard.replicated = SERVER, INCARNATION, Maps()
    *speakers, bystander = (Speaker(shard, stay, (n % 4) << 16) for n in range(9))
    opening = CONVERSATIONS[0][0], CONVERSATIONS[0][3]
    for line, changes in zip(opening, ({"job": "other"}, {"world_size": 1}), strict=True):
        bystander.say(line.op, line.fields | changes, [], now)
    for line in lines:
        if line.op == "(wait)":
            now += 11
            for job in shard.jobs.values():
                job.expire(now)
        elif line.op == "(hang up)":
            speakers[line.speaker].hang_up(now)
        else:
            speakers[line.speaker].say(line.op, line.fields, line.tensors, now)
        # Whatever is raised from here on would hit a session that has done no wrong.
        for job in shard.jobs.values():
            while job.work():
                pass
            if line.tensors or line.op in ("commit", "clip"):
                _require_finite(job)
        for speaker in speakers:
            speaker.listen()
    commit = {"step": 0, "skip": False, "scale": 1.0, "sent": []}
    bystander.say("commit", commit, [], now)
    shard.jobs["other"].work()
    assert [each.op for each in iter(bystander.take, None)] == ["ok"] * 3
    for speaker in speakers:
        speaker.hang_up(now)
    for job in list(shard.jobs.values()):
        job.work()
        shard.delete(job)
    assert shard.memory.used_bytes == 0
    return [error for speaker in speakers for error in speaker.errors]


def _require_finite(job):
    for parameter in job.store.parameters.values():
        if parameter.optimizer is not None and parameter.values.size < 100:
            assert np.isfinite(parameter.values).all()


class Maps:
    """The replicated jobs of a server that reaches no other."""

    def __init__(self):
        self._maps = {}
        self.map_of, self.dissolve, self.primaries = self._maps.get, self._maps.pop, tuple

    def names(self):
        return list(self._maps)

    def found(self, name, servers, incarnations):
        return self._maps.setdefault(name, ShardMap.founded(name, "u", servers, incarnations))

    def standing(self, name):
        map = self._maps[name]
        alone = {"survives": False, "has_majority": False, "failovers": 0, "problem": None}
        return {"map": map.to_fields(), "alive": [False] * len(map.servers), "lost": [], **alone}


class Speaker(MemoryLink):
    """Unless `stay` is None, its tensors lie in shared memory from `offset` on."""

    def __init__(self, shard, stay=None, offset=0):
        super().__init__(shard)
        self._stay, self._offset = stay, offset
        self.errors = []
        self._decoder, self._now, self._requests = FrameDecoder(self), 0.0, 0
        self._decoder.segment = SEGMENT

    def say(self, op, fields, tensors, now):
        self._now, self._requests = now, self._requests + 1
        message = Message(op, self._requests, fields, tensors)
        shared = None if self._stay is None else [*map(self._share, tensors)]
        entry = frames.pack_entry(msgpack.Packer(), message, shared)
        payload = b"".join(byte_view(tensor) for tensor in tensors if tensor.size and not shared)
        try:
            if self.open:
                feed(self._decoder, frames.pack_head([entry], len(payload), 0) + payload)
        except (WireError, errors.Error) as error:
            self.dismiss(errors.ProtocolError(str(error)))
            self.hang_up(now)

    def shared_array(self, offset, dtype, count):
        return None if self._stay is None else SEGMENT.view(offset, dtype, count)

    def _share(self, tensor):
        offset, self._offset = self._offset, self._offset + (tensor.nbytes // 16 + 1) * 16
        SEGMENT.view(offset, tensor.dtype, tensor.size)[:] = tensor
        return offset, self._stay

    def destinations(self, message, wanted):
        return dispatch.destinations(self.session, message, wanted)

    def deliver(self, message):
        dispatch.handle(self.session, message, self._now)

    def listen(self):
        self.errors += [each for each in iter(self.take, None) if each.op == "error"]

    def hang_up(self, now):
        self.open = False
        self.session.end(now, "hung up")


class Asker(Speaker):
    """A speaker with shorthands, for tests that script a session."""

    def tell(self, op, *tensors, **fields):
        self.say(op, fields, [np.ascontiguousarray(each).ravel() for each in tensors], 0.0)

    def ask(self, op, *tensors, **fields):
        self.tell(op, *tensors, **fields)
        return self.heard()[-1].fields

    def heard(self):
        return list(iter(self.take, None))


def _set_field(lines, at, where, what):
    """Mostly to a value of the same type, which gets past the first check."""
    fields = lines[at].fields = msgpack.unpackb(msgpack.packb(lines[at].fields))
    if found := list(places(fields)):
        node, key = found[where % len(found)]
        values = _ALIKE.get(type(node[key]), _ANYTHING) if what >= 256 else _ANYTHING
        if what == 0:
            del node[key]
        else:
            node[key] = copy.deepcopy(values[what % len(values)])


def _set_field_throughout(lines, at, where, what):
    """So that the lines still agree with each other, as on a parameter's shape."""
    before = lines[at].fields
    _set_field(lines, at, where, what)
    for key, new in lines[at].fields.items():
        if msgpack.packb(new) != msgpack.packb(before[key]):
            for line in lines:
                if msgpack.packb(line.fields.get(key)) == msgpack.packb(before[key]):
                    line.fields = line.fields | {key: new}


def _set_tensor(lines, at, where, what):
    line = next((each for each in lines[at:] if each.tensors), lines[at])
    tensors = line.tensors = [tensor.copy() for tensor in line.tensors] or [np.ones(2, "f4")]
    kind, index = divmod(where % (8 * len(tensors)), len(tensors))
    tensor = tensors[index]
    if kind == 0:
        tensors[index] = np.ones(tensor.size, [*DTYPES.values()][what % len(DTYPES)])
    elif kind == 1:
        tensors[index] = np.resize(tensor, what % 20)
    elif kind == 2:
        tensors[:] = [np.resize(each, each.size * (what % 3)) for each in tensors]
    elif kind == 3:
        tensors[index : index + 1] = [tensor] * (what % 3)
    else:
        values = _FLOATS if tensor.dtype.kind == "f" else _INTEGERS
        with np.errstate(all="ignore"):
            tensor[: None if kind % 2 else 1] = np.array(values[what % len(values)]).astype(
                tensor.dtype
            )


def _omit(lines, at, where, what):
    del lines[at : min(at + 1 + (what % 8 == 0) * (where % 8), len(lines) - 1)]


def _repeat(lines, at, where, what):
    """Near by, or anywhere."""
    place = max(0, at + where % 9 - 4) if what % 2 else where % len(lines)
    lines[place:place] = [copy.copy(line) for line in lines[at : at + 1 + what // 256]]


def _move(lines, at, where, what):
    line = lines.pop(at)
    lines.insert(max(0, at + where % 17 - 8) if what % 2 else where % (len(lines) + 1), line)


def _misattribute(lines, at, where, what):
    if what % 4:
        lines[at].speaker = where % 3
    else:
        lines[at].op = _OPS[where % len(_OPS)]


def _interrupt(lines, at, where, what):
    lines.insert(at, Line(where % 3, "(wait)" if what % 2 else "(hang up)", {}, []))


_EDITS = [_set_field, _set_field, _set_field, _set_field_throughout, _set_tensor, _set_tensor]
_EDITS += [_omit, _repeat, _repeat, _move, _misattribute, _interrupt]
