"""Valid conversations of two trainers and a reader with one shard, for the fuzzer to spoil."""

from dataclasses import dataclass

import numpy as np

import aiops
from aiops.kernels import routing
from aiops.optim import optimizers
from aiops.protocol import Verdict, modes
from aiops.protocol.collectives import GROUP_PREFIX
from aiops.protocol.compression import WORD, Layout
from aiops.protocol.placement import Placement
from aiops.protocol.routes import stored_name
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TABLE_IDS, TableSpec

SERVER, INCARNATION = "m", "i"
TRAINERS, READER, FOUNDER = (0, 1), 2, 3
MOVER, FILLER, FOLLOWER, ARRIVER = 4, 5, 6, 7  # Each on the old job, and on the new one.
TABLE = TABLE_IDS[0]


@dataclass
class Line:
    speaker: int
    op: str
    fields: dict
    tensors: list


class Conversation:
    """Parameter 0 has two blocks of 2 x 4 on this shard, and parameter 1 no optimizer."""

    def __init__(self, mode, optimizer, dtype="f4", servers=(SERVER,), job="job", **limits):
        self.lines, self.job = [], job
        self.mode, self.dtype, self.servers = mode, np.dtype(dtype), list(servers)
        self.shard = servers.index(SERVER)
        self.table = TableSpec("t", 4, optimizer, max_candidates=16, **limits)
        self.specs = Spec("w", (4, 4), self.dtype, optimizer), Spec("n", (3,), np.dtype("i8"), None)
        ids = np.arange(40)
        self.ids = ids[routing.shards_of(ids, len(servers)) == self.shard][:3]
        self.join()
        self.register()
        self.step(0)
        self.read()
        self.mirror()
        self.collectives()
        if job.startswith(GROUP_PREFIX):
            self.group()
        self.save()
        self.load()
        self.step(1)
        self.say(1, "unbind", param=1)
        self.say(0, "drop", param=1, name="n", check=False)
        self.say(1, "leave")
        self.say(0, "delete_job")
        self.replicate()
        if len(servers) == 1 and mode == aiops.Sync():
            self.resize()

    def say(self, speaker, op, *tensors, **fields):
        self.lines.append(Line(speaker, op, fields, list(tensors)))

    def replicate(self):
        self.say(FOUNDER, "hello", versions=[2], session="s", job="replicated", timeout=10.0)
        servers = [[f"{id}:1", id, INCARNATION, id, id] for id in (SERVER, "x", "y")]
        self.say(FOUNDER, "replicate", servers=servers)
        self.say(FOUNDER, "standing")
        self.say(FOUNDER, "status")
        self.say(FOUNDER, "dissolve")

    def resize(self):
        """Moves a job of one block within this shard."""
        old, new, servers = "moving", stored_name("moving", 1), self.servers
        route = {"job": new, "servers": ["m:1"], "past": ["x:1"]}
        leftover = {"job": new, "uid": "u", "servers": ["m:1"]}
        for speaker, job in (MOVER, old), (FOLLOWER, old), (FILLER, new), (ARRIVER, new):
            self.say(speaker, "hello", versions=[2], session="s", job=job, timeout=10.0)
        mode, spec = modes.to_fields(self.mode), self.specs[0]
        placement = Placement(0, spec, np.zeros(1, "<u2")).to_fields()
        self.say(FOLLOWER, "join", servers=servers, rank=0, world_size=1, mode=mode)
        self.say(FOLLOWER, "declare", **spec.to_fields(), dispatcher="balanced")
        self.say(FOLLOWER, "bind", **placement, draft=True)
        self.say(FOLLOWER, "assign", np.ones(16, self.dtype), param=0, block=0, draft=True)
        self.say(FOLLOWER, "publish", param=0)
        self.say(MOVER, "ask_for_name", job=old)
        self.say(MOVER, "observe", servers=servers)
        self.say(MOVER, "hold", round=None, afresh=True)
        self.say(MOVER, "begin_move", route=route, new=leftover)
        self.say(MOVER, "poll_move", invite=False, notify=True)
        self.say(FOLLOWER, "follow_move", job=new, mark=1, waits=[], ready=False, failure=None)
        self.say(MOVER, "poll_move", invite=False, notify=False)
        job = dict.fromkeys(("round", "clock", "start", "began_at"), 0)
        job |= dict.fromkeys(("generation", "admitted", "world_size", "min_trainers"), 1)
        job |= {"mode": mode, "formed": True, "finished": False, "dropped": [1]}
        job |= {"ranks_seen": [0], "ranks_finished": []}
        arrival = {"servers": servers, "uid": "u", "route": route, "leftovers": [leftover]}
        self.say(FILLER, "begin_arrival", **arrival, job=job)
        self.say(FILLER, "place_parameter", **placement)
        self.say(FILLER, "place_table", table=TABLE, **self.table.to_fields())
        self.say(FILLER, "keep_block", param=0, block=0, **{"from": old})
        self.say(MOVER, "poll_move", invite=True, notify=False)
        self.say(FOLLOWER, "stale_blocks")
        seat = {"member": 1, "rank": 0, "seniority": 0, "clock": 0, "process": "p", "joined": True}
        self.say(ARRIVER, "take_seat", servers=servers, seat=seat)
        self.say(ARRIVER, "bind", **placement, draft=False)
        self.say(ARRIVER, "mark_stale", stale=[[0, 0]])
        self.say(FOLLOWER, "follow_move", job=new, mark=1, waits=[], ready=True, failure=None)
        self.say(FILLER, "end_arrival")
        self.say(FILLER, "is_safe", job=new)
        self.say(MOVER, "commit_move", marks=[[1, 1]])
        self.say(MOVER, "count_followers")
        self.say(FILLER, "forward", job=new, route=route, leftovers=[leftover | {"job": old}])
        self.say(FILLER, "tidied", jobs=[new])
        self.say(FILLER, "forward", job=new, ended=new)

    def say_to_arbiter(self, *words, **fields):
        if self.shard == 0:
            self.say(*words, **fields)

    def join(self):
        for speaker in (*TRAINERS, READER):
            self.say(speaker, "hello", versions=[2], session="s", job=self.job, timeout=10.0)
        for rank in TRAINERS:
            wish = {"servers": self.servers, "rank": rank, "world_size": 2, "min_trainers": 1}
            if self.shard:
                wish["ticket"] = {"uid": "u", "member": rank + 1, "rank": rank, "world_size": 2}
                wish["ticket"] |= {"step": 0, "clock": 0, "generation": 1, "verdict": None}
            self.say(rank, "join", **wish, mode=modes.to_fields(self.mode), exists=None)
        self.say(READER, "observe", servers=self.servers)

    def register(self):
        for id, (spec, blocks) in enumerate(zip(self.specs, (2, 1), strict=True)):
            placement = Placement(id, spec, np.full(blocks, self.shard, "<u2")).to_fields()
            for rank in TRAINERS:
                self.say_to_arbiter(rank, "declare", **spec.to_fields(), dispatcher="balanced")
            self.say(0, "bind", **placement, draft=True)
            for block in range(blocks):
                values = np.ones(np.prod(spec.shape) // blocks, spec.dtype)
                self.say(0, "assign", values, param=id, block=block, draft=True)
            self.say_to_arbiter(0, "publish", param=id)
            self.say(1, "bind", **placement, draft=False)
        self.say_to_arbiter(0, "declare_table", **self.table.to_fields())
        for speaker in (*TRAINERS, READER):
            self.say(speaker, "open_table", table=TABLE, **self.table.to_fields())

    def step(self, number):
        rounds, eager = modes.has_rounds(self.mode), getattr(self.mode, "eager", False)
        block, ids, counts = np.ones(8, self.dtype), self.ids, np.ones(3, np.int64)
        tuning = {"params": [0, TABLE], "values": {"lr": 0.5}}
        self.say(0, "tune", **tuning)
        self.say(1, "tune", params=[0], values={"weight_decay": 0.1})
        self.draft_in_vain()
        if rounds and not eager:
            self.say(0, "push", block, param=0, block=0)
            self.say(0, "discard", param=0)
        self.say(0, "push", block, param=0, block=0, merged=2)
        words = Layout("int8", 16).words_of(slice(8, 16))
        self.say(0, "push", np.ones(words.stop - words.start, WORD), param=0, block=1, codec="int8")
        self.say(1, "push_rows", np.array([3, 0]), block, param=0, last=False)
        words = np.ones(Layout("fp16", 4).row_words, WORD)
        self.say(1, "push_rows", np.array([3]), words, param=0, last=True, codec="fp16")
        batch, one = {"tables": [TABLE], "sizes": [len(ids)]}, {"tables": [TABLE], "sizes": [1]}
        self.say(0, "pull_ids", ids, **batch, into=1 << 18)
        self.say(0, "push_ids", ids, counts, np.ones(12, "f4"), **batch, last=True)
        self.say(1, "push_ids", ids[:1], words, **one, last=True, codec="fp16")
        self.say(1, "pull_ids", ids, counts, **batch, after=number)
        sents = [[[0, 1 - rank, rank], [TABLE, 0, 1]] for rank in TRAINERS]
        for rank in TRAINERS if self.shard and getattr(self.mode, "eager", False) else ():
            self.say(rank, "preview", step=number, sent=sents[rank])
        for rank in TRAINERS:
            if rounds:
                commit = {"step": number, "clock": number + 1, "skip": False, "scale": 1.0}
                if self.shard:
                    commit["verdict"] = Verdict(number, [1, 2], False, [tuning]).to_fields()
                self.say(rank, "commit", **commit, sent=sents[rank], leaving=False)
                self.draft_in_vain()
            else:
                self.say(rank, "advance", clock=number + 1)
                self.say_to_arbiter(rank, "await_slowest", clock=number + 1)
                self.say(rank, "refresh", params=[0, 1])
        if getattr(self.mode, "max_grad_norm", None):
            self.say(1, "clip", step=number, squared=9.0)

    def draft_in_vain(self):
        spec = Spec("d", (2,), self.dtype, aiops.Adam())
        placement = Placement(2, spec, np.full(1, self.shard, "<u2"))
        self.say(0, "bind", **placement.to_fields(), draft=True, series=1, number=3)
        self.say(0, "retract", param=2)

    def read(self):
        self.say_to_arbiter(READER, "lookup", name="w")
        self.say_to_arbiter(READER, "names")
        self.say(READER, "stats")
        self.say(READER, "status")
        self.say(READER, "pull", param=0)
        self.say(READER, "pull_rows", np.array([1, 3, 1]), param=0)
        self.say(READER, "count_ids", table=TABLE)
        self.say(READER, "begin_scan", table=TABLE)
        self.say(READER, "scan_ids", table=TABLE, cursor=0)
        self.say(READER, "end_scan", table=TABLE)
        self.say(1, "assign", np.ones(8, self.dtype), param=0, block=1, draft=False)
        self.say(1, "claim_ids", self.ids, table=TABLE)
        self.say(1, "assign_ids", self.ids, np.ones(12, "f4"), table=TABLE)
        self.say(1, "unclaim_ids", table=TABLE)
        self.say(1, "delete_ids", self.ids[:1], table=TABLE)
        self.say(1, "tidy_table", table=TABLE)
        self.say(READER, "digest_ids", table=TABLE, cursor=0)
        self.say(1, "assign_state", param=0, block=0, meta={"step": 2})
        self.say(1, "clear_table", table=TABLE, seed=7)
        self.say(1, "unstage")
        self.say(1, "swap_tables", tables=[])

    def mirror(self):
        self.say(READER, "follow", feed=0, anew=True, ids=[0, 1, TABLE], forget=[])
        self.say(READER, "feed_status", feed=0)
        self.say(READER, "catch_up", feed=0, hot=True)
        self.say(1, "assign_ids", self.ids, np.ones(12, "f4"), table=TABLE)
        self.say(READER, "follow", feed=0, anew=False, ids=[], forget=[1])
        self.say(READER, "cut", feed=0, round=None, names=[0, 3 * (self.shard == 0)], seconds=1.0)
        self.say(READER, "unfollow", feed=0)

    def collectives(self):
        for rank in TRAINERS:
            self.say_to_arbiter(rank, "stand_by", label="x", min_trainers=True, joining=False)
        for ticket, op in enumerate(("mean", "broadcast")):
            for rank in TRAINERS:
                self.say_to_arbiter(rank, "meet", name="x", call=op, root=0)
            for rank in TRAINERS:
                data = [np.ones(3, "f4")] if op == "mean" or rank == 0 else []
                fields = {"ticket": ticket, "chunk": 0, "op": op, "members": [1, 2]}
                self.lines.append(Line(rank, "reduce", fields, data))

    def group(self):
        self.say(0, "watch_group")
        self.say(0, "post", sender=None, receiver=0, tag=3)
        self.say(1, "post", sender=1, receiver=0, tag=3)
        for sender, receiver in ((None, None), (None, 1), (0, None), (1, 0)):
            fields = {"message": receiver == 0, "number": 0, "chunk": 0, "timeout": 5.0}
            fields |= {"sender": sender, "receiver": receiver}
            fields["op"] = "xor" if sender is None else "broadcast"
            for rank in TRAINERS:
                data = [np.ones(3, "i4")] if sender in (None, rank) else []
                self.lines.append(Line(rank, "route", dict(fields), data))

    def save(self):
        verdict = Verdict(0, [1, 2], False, []).to_fields() if self.shard else None
        round = int(modes.has_rounds(self.mode)) if self.shard else None
        self.say(READER, "hold", round=round, verdict=verdict if round else None)
        self.say(READER, "save_block", param=0, block=1)
        self.say(READER, "save_rows", table=TABLE, cursor=0)
        self.say(READER, "lift")

    def load(self):
        optimizer = optimizers.to_fields(self.table.optimizer)
        self.say(0, "reserve", params=[0], arrays=[2], bytes=64)
        self.say(0, "begin_load")
        meta = {"step": 3, "outer.step": 1, "optimizer": optimizer}
        piece = {"names": ["values", "sum"], "widths": [0, 0], "start": 8, "meta": meta}
        wide = np.ones(8, np.promote_types(self.dtype, "f4"))
        self.say(0, "load_block", np.ones(8, self.dtype), wide, param=0, block=1, **piece)
        self.say(0, "clear_table", table=TABLE)
        rows = {"ids": self.ids, "values": np.ones(12, "f4")}
        if isinstance(self.table.optimizer, aiops.Adagrad):
            rows["sum"] = rows["values"]
        if self.table.ttl_steps:
            rows["stamps"] = (3 << 30) + np.arange(3)
        for each in (rows, {"ids": self.ids, "counts": np.ones(3, np.int64)}):
            widths = [4 * (tensor.size == 12) for tensor in each.values()]
            piece = {"names": [*each], "widths": widths, "start": 0, "meta": {}}
            self.say(0, "load_rows", *each.values(), table=TABLE, **piece)
        progress = {"step": 2, "momentum_steps": 0, "optimizer": optimizer}
        self.say(0, "finish_table", table=TABLE, progress=progress)
        self.say(0, "end_load", clock=1)


_SGD, _ADAGRAD = aiops.SGD(lr=0.1, momentum=0.5), aiops.Adagrad(lr=0.1)
_FIRST, _SECOND = (SERVER, "z"), ("a", SERVER)
CONVERSATIONS = [
    Conversation(aiops.Sync(), _SGD).lines,
    Conversation(aiops.Sync(), _ADAGRAD, "f2", _SECOND, min_count=2).lines,
    Conversation(aiops.Sync(max_grad_norm=1), _ADAGRAD, "f4", _FIRST, ttl_steps=2).lines,
    Conversation(aiops.Sync(max_grad_norm=1), _SGD, "f4", _SECOND).lines,
    Conversation(aiops.Sync(eager=True), _SGD, "f4", _SECOND).lines,
    Conversation(aiops.Async(staleness=1), _ADAGRAD, ttl_steps=2, max_rows=2).lines,
    Conversation(aiops.Geo(), _SGD, "f4", _SECOND).lines,
    Conversation(aiops.DiLoCo(), _SGD, "f2", job=f"{GROUP_PREFIX}job").lines,
]
