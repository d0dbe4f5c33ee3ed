"""A small checkpoint with a bit of everything. The folder `format-1` holds it too, for good."""

import json

import numpy as np

import aiops
from aiops.checkpoint import PARAMETER, TABLE, Entry, Part, Reader, Writer
from aiops.protocol.spec import Spec
from wire import BFLOAT16


def parameter(name, array, optimizer=None, **meta):
    return Entry(PARAMETER, name, Spec(name, array.shape, array.dtype, optimizer).to_fields(), meta)


def whole(name, array):
    return Part(parameter(name, array), {"values": array.reshape(-1)})


def save(folder, parts, meta=None, shard=None):
    with Writer(folder, shard) as writer:
        for part in parts:
            writer.write(part)
        writer.commit(meta or {})
    return folder


def summary(parts):
    def tensors(group):
        return {name: (each.dtype, each.shape, each.tobytes()) for name, each in group.items()}

    return [
        (json.dumps([e.kind, e.name, e.spec, e.meta]), p.start, p.meta, *map(tensors, groups))
        for p in parts
        for e, *groups in [(p.entry, p.rows, p.extras)]
    ]


def load(folder):
    with Reader(folder) as reader:
        return reader.meta, summary(reader.parts())


W = np.arange(6, dtype=np.float32).reshape(2, 3)
META = {"step": 7}
_w = parameter("w", W.astype(BFLOAT16), aiops.SGD(lr=0.5, momentum=0.5), hyperparameters={"lr": 1})
_users = Entry(TABLE, "users", {"dim": 2}, {"step": 7})
PARTS = [
    *(
        Part(_w, {"values": w.astype(BFLOAT16), "master": w, "momentum": -w}, at, {"step": 7})
        for at, w in ((3, W[1]), (0, W[0]))
    ),
    Part(_users, {"ids": np.array([-5, 1 << 62]), "values": W[:, :2]}),
    whole("../é\n", np.array(1 + 2j)),
    Part(_users, {"ids": np.array([9]), "values": W[:1, 1:]}, extras={"clock": np.array(3)}),
    Part(Entry("server", "sessions"), meta={"applied": [4, 2]}),
]
