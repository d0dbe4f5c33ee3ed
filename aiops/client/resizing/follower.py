"""Takes a trainer or an admin along when its job moves, on a thread of its own.

Once the client is still, it takes its seat on the new shards, and binds its names there. After the
commit its cluster gets the new channels and its placements the new owners, so that all else on this
side stays as it is. What the open round has sent, and what waits at the arbiter, is sent again.
"""

from __future__ import annotations

import dataclasses
import logging
import threading
import time
from typing import Any

from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.resizing import finding
from aiops.client.resizing.gate import Wait
from aiops.client.state import ClientState
from aiops.client.waiting import run_blocking
from aiops.errors import ClientClosed, Error, UnknownName
from aiops.protocol.placement import Placement
from aiops.protocol.routes import Route, route_in
from aiops.protocol.tables import TablePlacement
from wire import Message, WireError
from wire.frames import items

log = logging.getLogger("aiops.client")

# These wait at the arbiter for other trainers, and have done nothing that a repeat would do twice.
_REPEATABLE = {"commit", "meet", "stand_by", "declare", "await_slowest", "advance"}
_DOING = "following a resize"
_POLL_SECONDS_MIN, _POLL_SECONDS_MAX = 0.002, 0.02
_TIDY_DELAY_SECONDS = 2.0  # The mover does it, unless it has died.


def follow_moves(state: ClientState) -> None:
    """Has a client follow the resizes of the job that its cluster has joined."""
    state.cluster.membership.on_move = _Follower(state).wake


class _Follower:
    """The `Watch` of a client's gate."""

    def __init__(self, state: ClientState) -> None:
        self._state, self._cluster, self._gate = state, state.cluster, state.gate
        self._running = threading.Lock()
        self._twin: Cluster | None = None  # It has the channels to the new shards.
        self._dealt: dict[Placement, Placement | None] = {}  # None where a name is gone.
        self._seat: dict[str, Any] = {}
        self._leads = False

    def wake(self) -> None:
        """Is called on a receiving thread with each notice of a move."""
        if self._running.acquire(blocking=False):
            threading.Thread(target=self._run, name="aiops follower", daemon=True).start()

    def waits_if_still(self, waits: list[Wait]) -> list[int] | None:
        arbiter, round = self._cluster.arbiter, self._state.stepper.open_round
        repeatable: dict[int, Call] = {}
        for channel in self._cluster.channels:
            for call, request in channel.unanswered():
                if channel is arbiter and request.op in _REPEATABLE:
                    repeatable[request.request] = call
                elif not (_is_own(request) or _is_prefetch(request, round)):
                    return None
        calls = set(repeatable.values())
        if not calls.issuperset(self._state.collectives.exchanges.under_way()):
            return None
        if any(ready() or (call is not None and call not in calls) for call, ready in waits):
            return None
        return [*repeatable]

    def is_open(self) -> bool:
        return not self._cluster.closed

    def is_answered(self, requests: list[int]) -> bool:
        return not all(map(self._cluster.arbiter.awaits, requests))

    def is_awaited(self) -> bool:
        return any(each.meeting for each in self._state.collectives.exchanges.under_way())

    def _run(self) -> None:
        cluster = self._cluster
        self._gate.watch, self._leads = self, False
        try:
            run_blocking(self._follow())
        except Exception as error:
            # Whether it was committed is unknown, so this client cannot go on.
            if not any(channel.failure for channel in cluster.channels):
                cause = f"it lost its job during a resize: {error}"
                cluster.abort(cause if isinstance(error, Error) else f"{cause} ({error!r})")
        finally:
            self._drop_twin()
            self._gate.open()
            self._running.release()
        self._state.collectives.exchanges.resume()
        if self._leads and not cluster.closed:
            run_blocking(finding.tidy(cluster.settings, cluster.route, _TIDY_DELAY_SECONDS))

    async def _follow(self) -> None:
        cluster, gate = self._cluster, self._gate
        report: dict[str, Any] = {"job": None, "ready": False, "failure": None}
        fenced, nap = 0, _POLL_SECONDS_MIN
        while True:
            mark, waits = gate.try_to_shut()
            if waits is None:
                self._state.collectives.exchanges.resume()
            elif mark != fenced and cluster.settings.rank is not None:
                await self._stale_blocks()  # Its answers show that all `tune`s have arrived.
                fenced = mark
            asked = {**report, "mark": mark, "waits": waits}
            # Behind all else, so that the arbiter has the requests that it names.
            answer = (await self._ask([cluster.arbiter], "follow_move", asked, urgent=False))[0]
            if (route := route_in(answer.fields, "route")) is None:
                return
            if answer.get("committed", bool):
                if not (report["ready"] and report["job"] == route.job):
                    raise route.error()
                self._switch(route)
                return
            if route.job != report["job"]:  # Another attempt.
                self._drop_twin()
                report, gate.latched = {"job": route.job, "ready": False, "failure": None}, False
                nap = _POLL_SECONDS_MIN
            elif answer.get("invited", bool) and not gate.latched and gate.latch():
                self._leads = answer.fields.get("leads") is True
                report["failure"] = await self._try_to_arrive(route, answer.fields.get("seat"))
                report["ready"], nap = report["failure"] is None, _POLL_SECONDS_MIN
            else:
                time.sleep(nap := min(1.2 * nap, _POLL_SECONDS_MAX))

    async def _ask(
        self, channels: list[Channel], op: str, fields: dict[str, Any], urgent: bool = True
    ) -> list[Message]:
        call = Call()
        for channel in channels:
            channel.request(call, op, fields, urgent=urgent)
        await self._cluster.wait(call, _DOING, peers=True, beside=True)
        return [*call.answers.values()]

    async def _stale_blocks(self) -> list[list[Any]]:
        answers = await self._ask(self._cluster.channels, "stale_blocks", {})
        return [entry for answer in answers for entry in items(answer.fields, "stale", list)]

    async def _try_to_arrive(self, route: Route, seat: dict[str, Any] | None) -> str | None:
        """Returns why it has failed, if it has."""
        cluster, rank = self._cluster, self._cluster.settings.rank
        stale = [] if seat is None else await self._stale_blocks()
        settings = dataclasses.replace(cluster.settings, exists=True)
        twin = self._twin = Cluster(settings, cluster.monitor, cluster.tracer)
        twin.replicas, twin.membership, self._seat = (
            cluster.replicas,
            cluster.membership,
            seat or {},
        )
        patience = finding.patience(settings)
        giving_up = threading.Timer(patience, twin.abort, [f"no answer came in {patience:g} s"])
        giving_up.daemon = True
        giving_up.start()
        try:
            greetings = await finding.greet(twin, route)
            finding.await_restarts(twin, False)
            joining = {"servers": [each.get("server", str) for each in greetings]}
            if seat is None:
                await twin.ask_each(twin.channels, "observe", {**joining, "admin": True}, _DOING)
            else:
                await twin.ask_each(twin.channels, "take_seat", {**joining, "seat": seat}, _DOING)
            await self._bind(twin)
            if stale:
                await twin.ask_each(twin.channels, "mark_stale", {"stale": stale}, _DOING)
            giving_up.cancel()
            giving_up.join()
            twin.check()
        except (Error, WireError) as error:
            self._drop_twin()
            return f"{'an admin' if rank is None else f'rank {rank}'} cannot follow ({error})"
        finally:
            giving_up.cancel()
        return None

    async def _bind(self, twin: Cluster) -> None:
        """Looks up all that this client knows, and binds what it has bound on the old shards."""
        parameters, shards, binding = self._state.parameters, len(twin.channels), Call()
        lookups = {each: Call() for each in parameters.known()}
        for old, call in lookups.items():
            twin.arbiter.request(call, "lookup", {"name": old.spec.name})
        for old, call in lookups.items():
            self._dealt[old] = None
            try:
                await twin.wait(call, _DOING)
            except UnknownName:
                continue
            fields = call.answers[twin.arbiter].fields
            if fields.get("table", fields.get("param")) != old.id:
                continue
            if isinstance(old, TablePlacement):
                self._dealt[old] = TablePlacement(old.id, old.table, shards)
                for channel in twin.channels:
                    channel.request(binding, "open_table", fields)
                continue
            new = self._dealt[old] = Placement.from_fields(fields, shards)
            if (replica := parameters.registered.get(old.spec.name)) is not None:
                bound = {**fields, "draft": False, "frozen": replica.frozen}
                for shard in new.blocks_by_shard:
                    twin.channels[shard].request(binding, "bind", bound)
        await twin.wait(binding, _DOING)

    def _switch(self, route: Route) -> None:
        state, cluster, twin = self._state, self._cluster, self._twin
        assert twin is not None
        finding.await_restarts(twin, True)
        old, waiting = cluster.channels, {each: each.disown() for each in cluster.channels}
        cluster.channels, twin.channels, cluster.route = twin.channels, old, route
        # First, since an old shard may yet apply eager gradients, and send values of no step.
        for channel in reversed(old):
            channel.send([channel.message("leave", {"failed": False})], urgent=True)
        twin.abort("the job has moved")
        state.parameters.follow(self._dealt)
        if state.tables is not None:
            state.tables.lookups.follow()
        state.stepper.follow()
        for call, request in waiting[old[0]]:
            if request.op in _REPEATABLE and not call.abandoned:
                if request.op != "commit":  # The stepper has cut that anew.
                    missed = request.op == "stand_by" and self._seat.get("missed")
                    fields = request.fields | ({"tickets": -1} if missed else {})
                    cluster.arbiter.request(call, request.op, fields)
                call.pending.discard((old[0], request.request))
        for channel in cluster.channels if cluster.closed else ():
            channel.close(ClientClosed("this client was closed meanwhile"))
        log.info("job %r goes on at %s", cluster.settings.job, ",".join(route.servers))
        self._gate.open()

    def _drop_twin(self) -> None:
        twin, self._twin, self._dealt = self._twin, None, {}
        if twin is not None:
            twin.abort("the resize is over")


def _is_own(request: Message) -> bool:
    return request.op in ("follow_move", "stale_blocks")


def _is_prefetch(request: Message, round: int | None) -> bool:
    """Says whether it waits for the end of the open round. It is asked for again after that."""
    return request.op == "pull_ids" and round is not None and request.fields.get("after") == round
