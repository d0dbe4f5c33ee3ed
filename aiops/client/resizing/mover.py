"""`resize()`: runs a `Move` over sessions of its own, beside those of the calling client."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import secrets
import time
from collections.abc import Sequence

from aiops import checks
from aiops.client.pause import Pause
from aiops.client.resizing import copying, finding
from aiops.client.resizing.gate import Gate
from aiops.client.resizing.move import Disturbed, Fields, Move
from aiops.client.settings import Settings, named_servers
from aiops.client.state import ClientState
from aiops.errors import (
    ConnectionLost,
    Error,
    InvalidArgument,
    InvalidType,
    JobMoved,
    JobNotFound,
    LimitExceeded,
    ProtocolError,
    ServerUnavailable,
    StepsLost,
    Timeout,
)
from aiops.protocol.routes import (
    ADDRESSES_CHARACTERS_MAX,
    Leftover,
    Route,
    epoch_of,
    stored_name,
)
from wire import Message, WireError
from wire.frames import field

log = logging.getLogger("aiops.client")

_DOING = "resize()"
_NAP_SECONDS = 0.005
_RETRY_SECONDS = 0.05
_REACH_SECONDS = 10.0  # The other trainers may be waiting for the caller meanwhile.
_FAREWELL_SECONDS = 30.0


async def resize_for(state: ClientState, servers: str | Sequence[str]) -> None:
    """Checks the call, and resizes on a thread, which goes on if the caller is cancelled. The
    client itself follows like any other."""
    await state.settle()
    state.require_writer(_DOING, idle=True)
    if servers is None:
        raise InvalidType(f"{_DOING} takes a string or a list of HOST:PORT, got None")
    if isinstance(servers, str | list | tuple) and not servers:
        raise InvalidArgument(f"{_DOING} got no server; name all that the job is to be on")
    addresses, cluster = named_servers(servers), state.cluster
    if state.settings.dry:
        raise InvalidArgument(f'with transport="null" there is no job on servers for {_DOING}')
    if state.stepper.is_mid_update:
        raise InvalidArgument(f"with eager=True, call {_DOING} before a step's first send_grad()")
    if any(
        each.meeting and not each.is_complete for each in state.collectives.exchanges.under_way()
    ):
        raise InvalidArgument(f"{_DOING} within a series; end() that first")
    work = functools.partial(_resize, cluster.settings, cluster.route, state.gate, addresses)
    await cluster.monitor.run(work, cluster.settings.timeout)
    async with state.gate:
        state.check()


async def _resize(settings: Settings, route: Route, gate: Gate, addresses: list[str]) -> None:
    """Moves the job at `route`, whose calling client has that `gate`. It blocks."""
    if (size := len(",".join(addresses))) > ADDRESSES_CHARACTERS_MAX:
        raise LimitExceeded(
            f"the new servers' addresses have {size} characters, and the limit is "
            f"{ADDRESSES_CHARACTERS_MAX}; use shorter names, or fewer servers with --shards"
        )
    deadline = time.monotonic() + settings.timeout
    while True:
        attempt = _Attempt(settings, route, addresses)
        try:
            await attempt.run()
            return
        except Disturbed as error:
            why = error
        except WireError as error:
            raise ProtocolError(f"{_DOING} got an answer that is not aiops's: {error}") from None
        except Error as error:
            if not attempt.has_met_a_commit(error):
                raise attempt.explain(error) from None
            why = Disturbed("other resizes came first")
        finally:
            route = await attempt.close()
        time.sleep(_RETRY_SECONDS)
        while gate.watch is not None:  # Another resize, which has deadlines of its own.
            time.sleep(_RETRY_SECONDS)
            deadline = time.monotonic() + settings.timeout
        if time.monotonic() > deadline:
            raise Timeout(
                f"{_DOING} of job {settings.job!r} tried for {settings.timeout:g} s, but {why}; "
                "the job goes on where it is, so try again later"
            )


class _Attempt:
    """The `Ends` of one move."""

    def __init__(self, settings: Settings, route: Route, addresses: list[str]) -> None:
        self._settings, self._route, self._addresses = settings, route, addresses
        patience = min(_REACH_SECONDS, settings.timeout / 3)
        self._probe = finding.as_visitor(settings, timeout=patience)
        self._old = finding.as_visitor(settings)
        # The job stands still while a new server is awaited, so that gets less time.
        self._brief = dataclasses.replace(settings, timeout=finding.patience(settings))
        self._processes, self._new = (finding.as_visitor(self._brief) for _ in range(2))
        self._pause = Pause(self._old, _DOING)
        self._has_begun = self._is_in_doubt = self._is_held = False
        self._waiting_since = self._held_at = 0.0

    async def run(self) -> None:
        old, settings = self._old, self._settings
        await finding.reach_processes(self._probe, self._addresses)
        self._probe.abort("all have answered")
        await finding.reach_processes(self._processes, self._addresses)
        finding.await_restarts(self._processes, False)
        greetings = await finding.find(old, self._route)
        self._route, ids = old.route, copying.ids_of(self._processes)
        _require_whole(greetings)
        if ids == copying.ids_of(old):
            return
        here = Leftover(old.route.job, _uid_in(greetings[0]), old.route.servers)
        epoch = max(epoch_of(here.job) + 1, time.time_ns() // 1000 << 8 | secrets.randbits(8))
        name = checks.name(
            "with the mark of a resize, the job's name", stored_name(here.job, epoch)
        )
        new = await self._reach_new_shards(Route(name, self._addresses, []))
        move = Move(self, old.route, here, new, copying.ids_of(self._new))
        await old.ask_each(old.channels, "observe", {"servers": copying.ids_of(old)}, _DOING)
        start = time.monotonic()

        async def work() -> None:
            self._has_begun = True
            await move.run()
            self._route, self._is_in_doubt = move.route, False
            log.info(
                "job %r has moved from %d to %d shards in %.2f s",
                *(settings.job, len(old.channels), len(ids), time.monotonic() - start),
            )
            await self._see_followers_off()

        try:
            await self._pause.run(work)
        except Timeout:
            if self._pause.lapsed:
                raise Disturbed("the job changed while it was copied") from None
            raise

    async def close(self) -> Route:
        """Frees what is left over, and returns where the job was last known to be."""
        for cluster in (self._probe, self._processes, self._new, self._old):
            cluster.abort(f"{_DOING} is over")
        if self._has_begun:
            await finding.tidy(self._settings, self._route)
        return self._route

    def has_met_a_commit(self, error: Error) -> bool:
        """Says whether another client's resize has ended the old job under this attempt."""
        failures = [error, *[channel.failure for channel in self._old.channels]]
        return any(isinstance(each, JobMoved) for each in failures)

    def explain(self, error: Error) -> Error:
        """The calling client is not closed, which a `ConnectionLost` would say."""
        kind = ServerUnavailable if isinstance(error, ConnectionLost) else type(error)
        outcome = (
            "It is whole either there or on the old ones, and either list finds it"
            if self._is_in_doubt
            else "It stays where it is"
        )
        where = ",".join(self._addresses)
        why = f"{error}{'' if str(error).endswith('?') else '.'}"
        return kind(f"job {self._settings.job!r} could not be moved to {where}: {why} {outcome}")

    async def ask_old_arbiter(self, op: str, fields: Fields) -> Fields:
        self._is_in_doubt = op == "commit_move"
        answer = await self._old.ask(self._old.arbiter, op, fields, _DOING)
        self._is_in_doubt = False
        return answer.fields

    async def ask_new_shards(self, op: str, fields: Fields) -> None:
        await self._new.ask_each(self._new.channels, op, fields, _DOING)

    async def ask_new_servers(self, op: str, fields: Fields) -> list[Fields]:
        processes = self._processes
        answers = await processes.ask_each(processes.channels, op, fields, _DOING)
        return [{**answers[each].fields, "address": each.address} for each in processes.channels]

    async def hold(self, afresh: bool) -> None:
        await self._pause.confirm(afresh)
        self._held_at, self._is_held = time.monotonic(), True

    async def copy(self) -> None:
        await copying.copy(self._pause, self._new)

    async def nap(self, awaited: str, since: int) -> None:
        now, timeout = time.monotonic(), self._settings.timeout
        self._waiting_since = self._waiting_since if since else now
        if now > self._waiting_since + timeout:
            raise Timeout(f"it waited {timeout:g} s for {awaited}; a longer timeout allows more")
        self._new.check()
        if now > self._held_at + timeout / 4:  # Until all are still, the job may well change.
            await self._pause.confirm(afresh=not self._is_held)
            self._held_at = now
        time.sleep(_NAP_SECONDS)

    async def _reach_new_shards(self, route: Route) -> Leftover:
        """With replicas, greeting them founds the job's map, which ends by itself if unused."""
        self._new = finding.as_visitor(
            self._brief, readonly=False, replicas=self._old.settings.replicas
        )
        arbiter = (await finding.greet(self._new, route))[0]
        finding.await_restarts(self._new, False)
        is_replicated = self._new.settings.replicas == 2
        return Leftover(
            route.job, _uid_in(arbiter) if is_replicated else secrets.token_hex(8), route.servers
        )

    async def _see_followers_off(self) -> None:
        """Waits until nobody needs the old servers, so that the caller may stop them."""
        deadline = time.monotonic() + min(_FAREWELL_SECONDS, self._settings.timeout)
        with contextlib.suppress(Error):
            while time.monotonic() < deadline:
                if not field(await self.ask_old_arbiter("count_followers", {}), "count", int):
                    return
                time.sleep(_NAP_SECONDS)


def _uid_in(greeting: Message) -> str:
    return field(greeting.fields.get("map") or greeting.get("job", dict), "uid", str)


def _require_whole(greetings: list[Message]) -> None:
    jobs = [each.fields.get("job") for each in greetings]
    if not jobs[0]:
        raise JobNotFound("the servers have no such job")
    if any(job and job.get("crash") is not None for job in jobs):
        raise StepsLost("a crash has lost steps, so let a trainer accept that first")
