"""The copies of one job's shards that a server holds, in the roles that the map gives them."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from aiops.errors import Error, ServerUnavailable
from aiops.protocol.routes import own_name
from aiops.protocol.shard_map import Copy, ShardMap, founding_token
from aiops.server.job.job import Job
from aiops.server.job.shard import Shard
from aiops.server.replication.backup import Backup
from aiops.server.replication.bond import Bond
from aiops.server.replication.council import Council
from aiops.server.replication.machine import Machine
from aiops.server.replication.ports import Host, Pipe, PipeEnd
from aiops.server.replication.primary import Primary
from aiops.server.replication.retries import Probed
from aiops.server.store.memory import Memory
from wire import WireError
from wire.frames import field

log = logging.getLogger("aiops.server")

_ORPHAN_SECONDS = 10.0  # So long, a backup without a pipe waits for a map that may yet name it.


class Copies:
    """The council's `Holder`. All three maps are keyed by a copy's token, and give its shard."""

    def __init__(self, host: Host, index: int, incarnation: str) -> None:
        self._host, self._index, self._incarnation = host, index, incarnation
        self._council: Council | None = None
        self._primaries: dict[str, tuple[int, Primary]] = {}
        self._backups: dict[str, tuple[int, Backup]] = {}
        self._stored: dict[str, tuple[int, str, Callable[[Memory], Job | None]]] = {}
        self._named: set[str] = set()  # The backups that the last map names.

    @property
    def council(self) -> Council:
        assert self._council is not None
        return self._council

    @property
    def problem(self) -> str | None:
        """Why a backup could not be made."""
        problems = (primary.problem for _, primary in self._primaries.values())
        return next(filter(None, problems), None)

    def start(self, council: Council) -> None:
        self._council, map = council, council.map
        token = founding_token(map.uid, self._incarnation)
        for number, copy in enumerate(map.primaries):
            if copy.token == token and not map.ended:
                machine = Machine(self._host, map.shards[number], token)
                machine.keeper = self._host.keep(number, token, machine.shard)
                self._lead(number, token, machine)

    def revive(self, shard: int, old_token: str, read: Callable[[Memory], Job | None]) -> str:
        """Offers a copy from the state folder, which is read only if no live one is left. Returns
        its new token."""
        copy = Copy(self._index, self._host.random.randbytes(12).hex())
        self._stored[copy.token] = shard, old_token, read
        self.council.offer_revival(shard, old_token, copy)
        return copy.token

    def tokens(self) -> list[str]:
        backups = [token for token, (_, each) in self._backups.items() if each.is_whole]
        return [*self._primaries, *backups, *self._stored]

    def primary(self, shard: int) -> Primary | None:
        return next((each for at, each in self._primaries.values() if at == shard), None)

    def shards(self) -> Iterator[tuple[int, bool, Shard]]:
        for number, primary in self._primaries.values():
            yield number, True, primary.machine.shard
        for number, backup in self._backups.values():
            yield number, False, backup.machine.shard

    def accept_pipe(self, sender: int, fields: dict[str, Any], pipe: Pipe) -> PipeEnd:
        """Begins a new backup, or says whether there is room for one."""
        if fields.get("probe") is True:
            return Probed(pipe, self._refusal(field(fields, "bytes", int)) is None)
        map, number = self.council.map, field(fields, "shard", int)
        token = field(fields, "token", str)
        if not 0 <= number < len(map.shards) or token in self._backups:
            raise WireError(f"job {map.job!r} has no shard {number}, or that backup already")
        epoch, is_primary = (
            field(fields, "epoch", int),
            map.primaries[number].token == fields.get("primary"),
        )
        if map.ended or (epoch <= map.epoch and not is_primary):
            raise ServerUnavailable(
                f"another server has shard {number} of job {own_name(map.job)!r} now"
            )
        for old, (at, _) in [*self._backups.items()]:  # Their primary has given them up.
            if at == number and epoch <= map.epoch and old not in self._named:
                self._drop_backup(old)
        incarnation, position = field(fields, "incarnation", str), field(fields, "position", int)
        refusal = self._refusal(needed := field(fields, "bytes", int))
        machine = Machine(self._host, map.shards[number], incarnation, position)

        def keep() -> None:
            machine.keeper = self._host.keep(number, token, machine.shard)

        backup = Backup(self._host, machine, True, self._share, keep)
        backup.bond = bond = Bond(backup)
        bond.pipe, self._backups[token] = pipe, (number, backup)
        if refusal is None:
            backup.expected_bytes = needed
        else:
            self._host.soon(functools.partial(backup.refuse, refusal))
        return bond

    def adopt(self, map: ShardMap) -> None:
        if map.ended:
            self.close(discard=True)
            return
        for token, (number, primary) in [*self._primaries.items()]:
            if map.primaries[number].token != token:
                self._step_down(map, number, token, primary)
        named = {each.token for each in map.backups if each is not None}
        for token, (number, backup) in [*self._backups.items()]:
            if map.primaries[number].token == token and backup.is_whole:
                self._step_up(map, number, token, backup)
            elif token in self._named and token not in named:
                self._drop_backup(token)
        self._named = named
        for token, (number, old_token, read) in [*self._stored.items()]:
            if map.primaries[number].token == token:
                del self._stored[token]
                self._read(map, number, token, read)
            elif old_token != map.primaries[number].token and old_token not in named:
                del self._stored[token]
        self._host.soon(self._review)

    def tick(self, seconds: float) -> None:
        for token, (_, backup) in [*self._backups.items()]:
            backup.age(seconds)
            is_orphan = not backup.bond.is_open and token not in self._named
            patience = _ORPHAN_SECONDS * backup.is_whole
            if (is_orphan and backup.orphaned_seconds > patience) or (
                backup.has_failed and not backup.bond.is_open
            ):
                self._drop_backup(token)
        for _, primary in [*self._primaries.values()]:
            primary.tick(seconds)
        for machine in self._machines():
            machine.memory.tidy()
            if machine.keeper is not None:
                machine.keeper.tick(self._host.now())

    def close(self, discard: bool = False) -> None:
        """Drops all copies. Their snapshots stay, unless it is to `discard` them."""
        machines = self._machines()
        while self._primaries:
            self._primaries.popitem()[1][1].close()
        while self._backups:
            _, backup = self._backups.popitem()[1]
            backup.stop()
            backup.bond.close()
        self._stored.clear()
        for machine in machines:
            _close(machine, discard)

    def _machines(self) -> list[Machine]:
        primaries = [each.machine for _, each in self._primaries.values()]
        return primaries + [each.machine for _, each in self._backups.values()]

    def _refusal(self, nbytes: int) -> str | None:
        """Returns why a new backup does not fit, beside those that are on their way."""
        coming = sum(each.coming_bytes for _, each in self._backups.values())
        try:
            self._host.memory.require(nbytes, "it", coming)
        except Error as error:
            return str(error)
        return None

    def _share(self) -> int:
        """Returns one copy's part of the free memory. All of them grow at the same time, and each
        server has a backup beside its own shard, or soon will."""
        return self._host.memory.free_bytes // max(2, len(self._primaries) + len(self._backups))

    def _review(self) -> None:
        for _, primary in [*self._primaries.values()]:
            primary.tick(0.0)

    def _lead(self, number: int, token: str, machine: Machine) -> Primary:
        primary = Primary(self._host, self.council, number, machine, self._share)
        self._primaries[token] = number, primary
        return primary

    def _step_up(self, map: ShardMap, number: int, token: str, backup: Backup) -> None:
        del self._backups[token]
        backup.stop()
        primary = self._lead(number, token, backup.machine)
        if (former := map.backups[number]) is None:
            log.warning("job %r: this server has taken over shard %d", own_name(map.job), number)
            backup.bond.close()
        else:
            log.info("job %r: shard %d has moved to this server", own_name(map.job), number)
            primary.followers.take_over(former, backup.bond)

    def _step_down(self, map: ShardMap, number: int, token: str, primary: Primary) -> None:
        del self._primaries[token]
        successor = [each for each in primary.followers.all if each.copy == map.primaries[number]]
        if map.backups[number] != Copy(self._index, token) or not successor:
            log.warning("job %r: another server has taken over shard %d", own_name(map.job), number)
            primary.close()
            _close(primary.machine, discard=True)
            return
        primary.followers.all.remove(follower := successor[0])
        primary.close()
        backup = Backup(self._host, primary.machine, False, self._share)
        self._backups[token] = number, backup
        backup.follow(follower.bond, follower.early)

    def _read(
        self, map: ShardMap, number: int, token: str, read: Callable[[Memory], Job | None]
    ) -> None:
        machine = Machine(self._host, map.shards[number], token, position=1)
        try:
            if (job := read(machine.memory)) is not None:
                machine.shard.put(job)
        except Error as error:
            log.error("job %r: shard %d cannot be restored: %s", own_name(map.job), number, error)
            machine.close()
            return
        machine.keeper = self._host.keep(number, token, machine.shard)
        self._lead(number, token, machine)

    def _drop_backup(self, token: str) -> None:
        _, backup = self._backups.pop(token)
        backup.stop()
        backup.bond.close()
        _close(backup.machine, discard=True)


def _close(machine: Machine, discard: bool) -> None:
    if discard and machine.keeper is not None:
        machine.keeper.discard()
    machine.close()
