"""What a trainer says to the shards to end a round, and what it learns. It does no I/O."""

from __future__ import annotations

from typing import Any, TypeAlias

from wire import Message, WireError
from wire.frames import items

Fields: TypeAlias = dict[str, Any]
Outgoing: TypeAlias = tuple[int, str, Fields]  # A shard, an operation and its fields.


class Commit:
    """Commits at the arbiter, carries its verdict to the other shards, and where the round is
    clipped, tells all of them the gradient's norm. The round is over when each has answered.

    A "commit" that `hear()` returns is a request, and the other messages have no answer.
    """

    def __init__(self, by_shard: list[Fields]) -> None:
        """`by_shard` has the fields of each shard's commit. The arbiter's leaves first."""
        self.by_shard = by_shard
        self.verdict: Message | None = None
        self._squares: list[float] = []
        # The round's blocks, by shard and parameter, or -1 where the shard cannot tell.
        self._due: dict[int, dict[int, int]] = {}
        self._assumed_members: dict[int, list[int]] = {}  # Where that was said from previews.

    def previews(self) -> list[Outgoing]:
        """Returns what lets the other shards of an eager round say what is due at once."""
        return [
            (shard, "preview", {"step": fields["step"], "sent": fields["sent"]})
            for shard, fields in enumerate(self.by_shard)
            if shard
        ]

    def hear(self, shard: int, message: Message) -> list[Outgoing]:
        """Takes what a shard says before its final answer, and returns what to send next."""
        by_shard, outgoing = self.by_shard, list[Outgoing]()
        if message.op == "verdict":
            self.verdict = message
            for other in range(1, len(by_shard)):
                outgoing.append((other, "commit", {**by_shard[other], "verdict": message.fields}))
        elif message.op == "norm":
            self._squares.append(message.get("squared", float))
            if len(self._squares) == len(by_shard) > 1:
                # In rising order, so that every trainer gets the same bits.
                clip = {"step": by_shard[0]["step"], "squared": sum(sorted(self._squares))}
                outgoing = [(each, "clip", clip) for each in range(len(by_shard))]
        elif message.op == "due":
            params, blocks = (items(message.fields, key, int) for key in ("params", "blocks"))
            if len(params) != len(blocks):
                raise WireError(f"{len(params)} parameters are due, with {len(blocks)} counts")
            if "members" in message.fields:
                self._assumed_members[shard] = items(message.fields, "members", int)
            self._due[shard] = dict(zip(params, blocks, strict=True))
        return outgoing

    def may_send(self, shard: int, param: int, landed: int) -> bool:
        """Says whether a shard that has not given its final answer may send more of a parameter,
        after the `landed` blocks of this round."""
        due, assumed = self._due.get(shard), self._assumed_members.get(shard)
        if assumed is not None and (not self.verdict or self.verdict.fields["members"] != assumed):
            return True
        return due is None or not 0 <= due.get(param, 0) <= landed
