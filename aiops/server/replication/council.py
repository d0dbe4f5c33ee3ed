"""One server's part in deciding a job's shard maps. It does no I/O, and reads no clock.

The map of each epoch is chosen by Paxos among the voters of the epoch before, and is a change of
that epoch's map. So only the backup that is named at that moment can ever be promoted.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from random import Random
from typing import Any, Protocol

from aiops.protocol.shard_map import Copy, ShardMap, outlive_any_group
from aiops.server.replication import layout
from aiops.server.replication.layout import Fate
from aiops.server.replication.paxos import ACCEPT, KINDS, REFUSE, Ballot, Note, Paxos, Vote
from aiops.server.replication.watch import Heartbeat, Watch
from wire.frames import WireError, field

HEARTBEAT = "heartbeat"
HEARTBEAT_SECONDS = 0.25
RETRY_SECONDS = 0.1  # The least that a ballot is given. It doubles with each, up to 8 times this.
REVIVAL_SECONDS = 30.0  # How long a snapshot waits for a silent copy, which would lose no step.

Fields = dict[str, Any]


class Holder(Protocol):
    """This server's copies."""

    def tokens(self) -> list[str]:
        """Of the live copies. A copy is listed from before it is offered, and never after a gap."""

    def adopt(self, map: ShardMap) -> None:
        """Takes each newer map, before anything else is done on its ground."""


class Council:
    """It neither sends nor calls the holder before the first call of one of its methods."""

    def __init__(
        self,
        map: ShardMap,
        index: int,
        id: str,
        holder: Holder,
        send: Callable[[int, Fields], None],
        random: Random,
        store: Callable[[Fields], None] | None = None,
        stored: Fields | None = None,
    ) -> None:
        """What `store` is given is durable when it returns. `stored` is the last of that."""
        self._index, self._id, self._holder = index, id, holder
        self._send, self._random, self._store = send, random, store
        self._others = [i for i in range(len(map.servers)) if i != index]
        self.map, self._paxos = map, self._instance(map)
        kept = None if stored is None else ShardMap.from_fields(stored.get("map"))
        if stored is not None and kept and kept.uid == map.uid and kept.epoch >= map.epoch:
            promised, vote = _ballot(stored.get("promised")), _vote(stored.get("vote"), kept)
            self.map = kept
            self._paxos = self._instance(kept)._replace(promised=promised, vote=vote)
        else:
            self._save(map, self._paxos)
        self._watch = Watch(self.map, index, id, holder.tokens)
        self._beat_at = 0.0
        self._retry_at = 0.0
        self._tries = 0
        self._voters_stay_until = 0.0  # Heartbeats get their time between two changes.
        self._is_adopting = False
        self._is_ending = False
        self._offers: dict[int, Copy] = {}
        self._drops: set[tuple[int, Copy]] = set()
        self._revivals: dict[int, tuple[Copy, Copy]] = {}  # As the map names it, and as it is now.
        # These last for one epoch.
        self._swaps: set[int] = set()
        self._proposed: set[tuple[int, Copy]] = set()  # Offers that only a decision can rule out.

    # What happens to the server.

    def hear(self, sender: int, fields: Fields) -> None:
        """Takes a message from another council. It may be lost, repeated, late or out of order."""
        kind, id = field(fields, "kind", str), field(fields, "id", str)
        epoch = field(fields, "epoch", int)
        if sender not in self._others or (kind != HEARTBEAT and kind not in KINDS):
            raise WireError(f"a council does not expect {kind!r} from server {sender}")
        if field(fields, "uid", str) != self.map.uid:
            return
        if epoch > self.map.epoch and fields.get("map") is not None:
            self._adopt(_map_after(self.map, fields["map"], epoch))
        is_news = False
        if kind == HEARTBEAT:
            is_news = self._watch.hear(sender, id, epoch, Heartbeat.from_fields(fields))
        elif epoch == self.map.epoch and not self.map.ended:
            note = Note(kind, _ballot(fields.get("ballot")), _vote(fields.get("vote"), self.map))
            if kind == ACCEPT and (note.vote is None or note.vote.ballot != note.ballot):
                raise WireError("an accept needs a vote of its own ballot")
            if self.map.servers[sender].id == id:
                self._hear_note(sender, id, note)
        if is_news or epoch < self.map.epoch:
            self._beat([sender], with_map=epoch < self.map.epoch)
        if is_news:
            self._beat_at = 0.0
            self._act()

    def tick(self, seconds: float) -> None:
        """Only this time counts, so a server that was frozen blames nobody for it."""
        if self.map.ended:
            return
        self._watch.tick(seconds)
        if self._watch.now >= self._beat_at:
            self._beat_all()
        self._act()

    def note_gone(self, index: int) -> None:
        """That server's port refuses connections."""
        if self._watch.note_refusal(index):
            self._beat_at = 0.0
            self._act()

    # What its copies ask for.

    def choose_backup(self, shard: int, avoid: Collection[int] = ()) -> int | None:
        """Where the primary should make a backup now: it has none, or there is a better place."""
        if not self._may_move(shard):
            return None
        watch, backup = self._watch, self.map.backups[shard]
        if backup is not None and (shard, backup) not in self._drops:
            if (
                shard == self._index
                and backup.server == layout.home_backups(self.map.servers)[shard]
            ):
                return None
            steady = (i for i in watch.steady() if i not in avoid)
            return layout.best_backup(self.map, shard, steady, backup.server)
        # One that has yet to be heard for the first time is worth a moment, to save a move later.
        present, steady_now = watch.present(), watch.steady()
        awaited = [i for i in self._others if i not in watch.links and not watch.is_suspect(i)]
        candidates = [i for i in present + awaited if i not in avoid]
        # A server that has just returned may fail again, so it is taken only for want of another.
        for some in [i for i in candidates if i in steady_now], candidates:
            if (best := layout.best_backup(self.map, shard, some)) is not None:
                return best if best in present else None
        return None

    def offer_backup(self, shard: int, copy: Copy) -> None:
        """Has the map name a copy that has all that was ever answered, in place of any other.
        The offer lapses if its server is suspected first."""
        if self._is_primary(shard):
            self._offers[shard] = copy
            self._drops.discard((shard, copy))
            if copy == self.map.backups[shard]:
                del self._offers[shard]
            self._act()

    def drop_backup(self, shard: int, copy: Copy) -> None:
        """Withdraws an offer, or has the map forget the copy."""
        if self._offers.get(shard) == copy:
            del self._offers[shard]
        if self._is_primary(shard) and self.may_name(shard, copy):
            self._drops.add((shard, copy))
            self._act()

    def may_name(self, shard: int, copy: Copy) -> bool:
        """Whether the copy is the backup, or may yet become it. It turns False only in
        `drop_backup`, in `offer_backup`, or with a new map."""
        is_named = copy in (self.map.backups[shard], self._offers.get(shard))
        return is_named or (shard, copy) in self._proposed

    def wants_swap(self, shard: int) -> bool:
        if shard == self._index or not self._may_move(shard):
            return False
        is_dropping = (shard, self.map.backups[shard]) in self._drops
        return not is_dropping and layout.should_swap(self.map, shard, self._watch.steady())

    def offer_swap(self, shard: int) -> None:
        """Tries, in this epoch only, to exchange the roles of two equal copies."""
        if self._is_primary(shard) and not self.map.ended:
            self._swaps.add(shard)
            self._act()

    def is_swapping(self, shard: int) -> bool:
        return shard in self._swaps

    def offer_revival(self, shard: int, old_token: str, copy: Copy) -> None:
        """Makes a copy from the state folder the primary, if no live copy is left. The offer
        lapses when the map no longer names `old_token`."""
        old = Copy(self._index, old_token)
        if old in self._copies(shard):
            self._revivals[shard] = old, copy
            self._act()

    def end(self) -> None:
        self._is_ending = True
        self._act()

    # What it knows.

    @property
    def has_majority(self) -> bool:
        return self._watch.has_majority

    def is_alive(self, index: int) -> bool:
        """Whether that server and this one have lately heard each other."""
        return index == self._index or index in self._watch.links

    def is_lost(self, shard: int) -> bool:
        """Whether every copy is known to be gone for good, and not merely silent."""
        copies, vote = self._copies(shard), self._paxos.vote
        if self.map.ended or not all(map(self._watch.is_gone_for_good, copies)):
            return False
        if vote and {vote.value.primaries[shard], vote.value.backups[shard]} - {None, *copies}:
            return False
        return shard not in self._revivals and not self._watch.is_behind()

    def standing(self) -> Fields:
        map, watch = self.map, self._watch
        voters = watch.present() + [self._index] * self._votes
        survives = (
            not map.ended
            and not self._drops
            and outlive_any_group(len(map.voters), (map.servers[i].group for i in voters))
            and all(copy and watch.fate(copy) is Fate.LIVE for copy in map.primaries + map.backups)
        )
        return {
            "map": map.to_fields(),
            "alive": [self.is_alive(i) for i in range(len(map.servers))],
            "lost": [shard for shard in range(len(map.shards)) if self.is_lost(shard)],
            "survives": survives,
        }

    @property
    def _votes(self) -> bool:
        server = self.map.servers[self._index]
        return server.votes and server.id == self._id

    def _copies(self, shard: int) -> list[Copy]:
        return [copy for copy in (self.map.primaries[shard], self.map.backups[shard]) if copy]

    def _is_primary(self, shard: int) -> bool:
        return self.map.primaries[shard].server == self._index

    def _may_move(self, shard: int) -> bool:
        is_busy = self.map.ended or shard in self._offers or shard in self._swaps
        return not is_busy and self._is_primary(shard) and self.has_majority and self._votes

    # The next map.

    def _wanted(self) -> ShardMap | None:
        """The next map as this server would have it now, or None if it needs no decision."""
        map, watch = self.map, self._watch
        for shard, copy in list(self._offers.items()):
            if watch.is_suspect(copy.server):
                del self._offers[shard]
                self._proposed.add((shard, copy))  # So that the primary learns it from a new map.
                self._drops.add((shard, copy))
        primaries, backups = zip(*[self._entry(i) for i in range(len(map.shards))], strict=True)
        servers = map.servers
        if watch.now >= self._voters_stay_until:
            servers = layout.with_voters(servers, watch.arrived(), watch.absent())
        is_same = (primaries, backups, servers) == (map.primaries, map.backups, map.servers)
        # A vote may have been chosen without anybody knowing, if its proposer has died since.
        is_open = self._proposed or self._swaps or self._paxos.vote
        if is_same and not is_open and not self._is_ending:
            return None
        return dataclasses.replace(
            map,
            epoch=map.epoch + 1,
            servers=servers,
            primaries=primaries,
            backups=backups,
            ended=self._is_ending,
        )

    def _entry(self, shard: int) -> tuple[Copy, Copy | None]:
        primary, backup, watch = self.map.primaries[shard], self.map.backups[shard], self._watch
        if shard in self._revivals and all(
            watch.fate(copy) is Fate.GONE or watch.is_suspect(copy.server, REVIVAL_SECONDS)
            for copy in self._copies(shard)
            if copy != self._revivals[shard][0]
        ):
            return self._revivals[shard][1], None
        if primary.server == self._index and watch.fate(primary) is Fate.LIVE:
            if shard in self._offers:
                return primary, self._offers[shard]
            if (shard, backup) in self._drops:
                return primary, None
            if shard in self._swaps and backup and watch.fate(backup) is Fate.LIVE:
                return backup, primary
        return layout.repaired(primary, backup, self._index, watch.fate)

    def _adopt(self, map: ShardMap) -> None:
        paxos = self._instance(map)
        self._save(map, paxos)
        old, self.map, self._paxos = self.map, map, paxos
        self._watch.adopt(map)
        self._retry_at, self._tries = 0.0, 0
        if map.servers != old.servers:
            self._voters_stay_until = self._watch.now + HEARTBEAT_SECONDS
        self._swaps.clear()
        self._proposed.clear()
        self._offers = {
            shard: copy
            for shard, copy in self._offers.items()
            if map.primaries[shard] == old.primaries[shard] and map.backups[shard] != copy
        }
        self._drops = {
            (shard, copy)
            for shard, copy in self._drops
            if map.primaries[shard] == old.primaries[shard] and map.backups[shard] == copy
        }
        self._revivals = {
            shard: pair for shard, pair in self._revivals.items() if pair[0] in self._copies(shard)
        }
        self._is_adopting = True
        try:
            self._holder.adopt(map)
        finally:
            self._is_adopting = False
        self._beat_all()
        self._act()

    # Paxos.

    def _instance(self, map: ShardMap) -> Paxos:
        return Paxos(self._id, frozenset(map.voters.values()))

    def _act(self) -> None:
        if self._is_adopting or self.map.ended or not self._votes:
            return
        if not self.has_majority:
            self._tries = 0
            return
        is_prepared = self._paxos.is_prepared
        if not is_prepared and self._watch.now < self._retry_at:
            return
        # The value is made at the last moment, so that no old suspicion gets into it.
        if (wanted := self._wanted()) is None:
            return
        if is_prepared:
            paxos, note = self._paxos.propose(wanted)
            self._proposed.update(self._offers.items())
        else:
            paxos, note = self._paxos.prepare()
            self._tries += 1
        self._back_off()
        self._become(paxos)
        for index in self.map.voters:
            if index != self._index:
                self._tell(index, _note_fields(note))

    def _hear_note(self, sender: int, id: str, note: Note) -> None:
        paxos, answer = self._paxos.hear(id, note)
        self._become(paxos)
        if answer is not None:
            if answer.kind != REFUSE:
                self._back_off()  # That ballot gets its time.
            self._tell(sender, _note_fields(answer))
        elif paxos.chosen is not None:
            self._adopt(paxos.chosen)
        elif paxos.is_prepared:
            self._act()

    def _back_off(self) -> None:
        seconds = RETRY_SECONDS * 2 ** min(max(self._tries - 1, 0), 3)
        self._retry_at = self._watch.now + seconds * (1 + self._random.random())

    def _become(self, paxos: Paxos) -> None:
        if (paxos.promised, paxos.vote) != (self._paxos.promised, self._paxos.vote):
            self._save(self.map, paxos)
        self._paxos = paxos

    def _save(self, map: ShardMap, paxos: Paxos) -> None:
        if self._store is not None:
            promised, vote = list(paxos.promised), _vote_fields(paxos.vote)
            self._store({"map": map.to_fields(), "promised": promised, "vote": vote})

    # Messages.

    def _beat_all(self) -> None:
        self._beat_at = self._watch.now + HEARTBEAT_SECONDS - 1e-6  # Sums of ticks are inexact.
        self._beat(self._others)

    def _beat(self, indexes: list[int], with_map: bool = False) -> None:
        tokens = list(self._holder.tokens())
        for index in indexes:
            fields = self._watch.heartbeat(index, tokens)
            fields["kind"] = HEARTBEAT
            self._tell(index, fields, with_map)

    def _tell(self, index: int, fields: Fields, with_map: bool = False) -> None:
        fields.update(id=self._id, uid=self.map.uid, epoch=self.map.epoch)
        if with_map or self._watch.may_lack_map(index):
            fields["map"] = self.map.to_fields()
        self._send(index, fields)


def _note_fields(note: Note) -> Fields:
    return {"kind": note.kind, "ballot": list(note.ballot), "vote": _vote_fields(note.vote)}


def _vote_fields(vote: Vote | None) -> Fields | None:
    return vote and {"ballot": list(vote.ballot), "map": vote.value.to_fields()}


def _ballot(row: Any) -> Ballot:
    if not isinstance(row, list) or [type(each) for each in row] != [int, str]:
        raise WireError("a ballot must be [round, id]")
    return Ballot(*row)


def _vote(fields: Any, map: ShardMap) -> Vote | None:
    if fields is None:
        return None
    if not isinstance(fields, dict):
        raise WireError("a vote must have a ballot and a map")
    return Vote(_ballot(fields.get("ballot")), _map_after(map, fields.get("map"), map.epoch + 1))


def _map_after(map: ShardMap, fields: Any, epoch: int) -> ShardMap:
    later = ShardMap.from_fields(fields)
    if (later.uid, later.shards, later.epoch) != (map.uid, map.shards, epoch):
        raise WireError(f"expected the map of epoch {epoch} of job {map.job!r}")
    return later
