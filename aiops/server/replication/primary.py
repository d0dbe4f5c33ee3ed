"""The copy of a replicated shard that serves its clients, and writes the log.

Nothing leaves it before the backup has acknowledged the entries behind that. So a primary that has
been replaced can tell nobody anything, whatever its clock says: its backup answers no more.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from aiops import errors
from aiops.protocol import RESUME
from aiops.server.policy import GRACE_SECONDS
from aiops.server.replication import transfer
from aiops.server.replication.clients import Client
from aiops.server.replication.council import Council
from aiops.server.replication.followers import Followers
from aiops.server.replication.logged_link import MESSAGE_BYTES
from aiops.server.replication.machine import Machine
from aiops.server.replication.ports import Host, Outlet
from aiops.server.replication.refill import Refill
from aiops.server.requests.joining import lost_session
from wire import Message, WireError
from wire.outbox import payload_bytes

log = logging.getLogger("aiops.server")

_RETURN_SECONDS = 5.0  # Beyond the grace: a client notices a silent server later than its peers do.
_IDLE_TICK_SECONDS = 0.25
_BOUNDARY_SECONDS = 2.0  # How long an export waits for a moment without gradients.
_EMPTY_SECONDS, _UNUSED_SECONDS = 2.0, 30.0
_SHORT_BYTES = 256 << 10


class Primary:
    """`share()` gives the bytes of its server's free memory that are this copy's."""

    def __init__(
        self, host: Host, council: Council, number: int, machine: Machine, share: Callable[[], int]
    ) -> None:
        self.machine, self.council, self.number = machine, council, number
        self.followers = Followers(host, council, number, machine, self._on_followers)
        self.clients = {
            id: Client(link, machine.position, -_RETURN_SECONDS)
            for id, link in machine.links.items()
        }
        self._host, self._share = host, share
        self._time_shift = machine.now - host.now()
        self._waiting: dict[Client, None] = {}  # Those with something that is not safe yet.
        self._greetings: deque[tuple[int, Callable[[], None]]] = deque()
        self._unfilled: dict[Client, None] = {}  # Those whose gradients are to come again.
        self._is_refilling = False
        self._swap_position: int | None = None  # Where the log has stopped for a swap.
        self._swap_is_offered = self._is_closed = self._is_holding = False
        self._has_news = self._is_scheduled = False
        self._export_seconds: float | None = None  # For how long one has been wanted.
        self._since_tick = 0.0
        self._empty_seconds = 0.0 if machine.position else _EMPTY_SECONDS - _UNUSED_SECONDS
        machine.relay.forward = self.followers.forward
        if machine.job is not None:
            machine.job.store.finish_reading()
        self._await_refills()

    @property
    def is_serving(self) -> bool:
        return not (self._is_closed or self._swap_position is not None or self.followers.is_stalled)

    @property
    def problem(self) -> str | None:
        """Why it has no backup."""
        is_overdue = (self._export_seconds or 0.0) > _BOUNDARY_SECONDS
        if is_overdue and (obstacle := transfer.obstacle(self.machine.job)):
            return f"shard {self.number} waits for the end of {obstacle} to make a backup"
        return self.followers.problem

    def open(self, hello: Message, then: Callable[[Client, Message], None]) -> None:
        """Opens a session, and calls `then` with the answer once that may be sent."""
        self._require_serving()
        if hello.get("session", str) in self.clients:
            raise WireError("another session has this id")
        answer = self._enter(Message("open", hello.request, {"fields": hello.fields}))
        answer.fields |= {"features": [RESUME], "group": None, "shared": False}
        answer.fields["map"] = self.council.map.to_fields()
        link = self.machine.links[hello.fields["session"]]
        client = self.clients[link.id] = Client(link, self.machine.position, -_RETURN_SECONDS)
        self._greetings.append((self.machine.position, lambda: then(client, answer)))
        self._empty_seconds = 0.0
        self.progress()

    def resume(self, request: Message) -> tuple[Client, Refill | None]:
        """Gives up a session's connection for a new one. With a `Refill`, that is for sending
        gradients again, up to `refilled()`. Else `attach()` follows."""
        if not self.is_serving:  # One that awaits refills lets them in.
            self._require_serving()
        self._require_not_replaced(request)
        if (client := self.clients.get(request.get("session", str))) is None:
            raise lost_session(self.machine.shard, request, GRACE_SECONDS)
        if (attempt := request.get("attempt", int)) <= client.attempt:
            raise WireError(f"attempt {attempt} to resume comes after attempt {client.attempt}")
        client.require_kept(request.get("received", int))
        client.attempt, client.away_seconds = attempt, min(client.away_seconds, -_RETURN_SECONDS)
        self._hang_up(client)
        if client in self._unfilled:
            return client, Refill(*client.link.session.trainer())
        self._require_serving()
        if client.safe_received != client.link.ledger.received:  # It would drop them too soon.
            raise errors.ServerUnavailable("the backup has yet to confirm this client's messages")
        return client, None

    def awaits_refill(self, client: Client, attempt: int) -> bool:
        """Says whether that attempt's refill is still wanted, and takes it as a sign of life."""
        if client not in self._unfilled or attempt != client.attempt or self._is_closed:
            return False
        client.away_seconds = -_RETURN_SECONDS
        return True

    def refilled(self, client: Client, refill: Refill) -> None:
        if self.awaits_refill(client, client.attempt):
            refill.finish()
            del self._unfilled[client]
            self._end_refills()

    def attach(self, client: Client, outlet: Outlet, received: int) -> None:
        if not self.is_serving or self.clients.get(client.link.id) is not client:
            outlet.hang_up()
            return
        self._hang_up(client)
        client.receipt = received
        client.attach(outlet, received)
        self.note_heard(client, True)
        self.progress()

    def lose(self, client: Client, outlet: Outlet) -> None:
        if client.link.outlet is outlet:
            client.link.outlet, client.away_seconds = None, 0.0
            self.note_heard(client, False)

    def note_heard(self, client: Client, is_heard: bool) -> None:
        if client.link.is_heard != is_heard:
            self._enter(Message("heard", 0, {"link": client.link.id, "heard": is_heard}))

    def deliver(self, client: Client, message: Message) -> None:
        """Takes a message from the client's outlet. `progress()` follows the last of a read."""
        if message.op == "goodbye":
            self.end(client, "closed its connection")
        else:
            receipt, client.receipt = client.receipt, None
            self._enter(*self.machine.entries_for(client.link, message, self._now(), receipt))
            nbytes = MESSAGE_BYTES + payload_bytes(message)
            client.note(self.machine.position, received_bytes=nbytes)
            self._waiting[client], self._has_news = None, True

    def expel(self, client: Client, error: errors.Error, why: str) -> None:
        fields = {"link": client.link.id, "why": why, **errors.to_fields(error)}
        self._enter(Message("expel", 0, fields))
        self._has_news = True
        self.progress()

    def end(self, client: Client, why: str) -> None:
        self._hang_up(client)
        del self.clients[client.link.id]
        self._waiting.pop(client, None)
        self._enter(Message("end", 0, {"link": client.link.id, "why": why}))
        self._has_news = True
        self._schedule()

    def progress(self) -> None:
        """Gives the job a turn, sends the log, and lets out what is safe."""
        if self._is_closed or self._is_refilling:
            return
        if self._swap_position is None:
            self._work()
            if self._export_seconds is not None:
                self._export()
            self._take()
        self.machine.note()
        self.followers.flush()
        self._release()

    def tick(self, seconds: float) -> None:
        self.followers.age(seconds)
        self._review()
        if self.followers.is_stalled:  # Another server may have the shard by now.
            self._send_all_away()
        if self.is_serving:
            self._age_clients(seconds)  # That may begin a swap, after which nothing is logged.
        if not self.is_serving or self._is_refilling:
            self._stop_clock()
            return
        job, self._since_tick = self.machine.job, self._since_tick + seconds
        is_late = self._since_tick >= _IDLE_TICK_SECONDS
        if is_late or (job is not None and (job.roster or job.pauses or job.boundaries.waiting)):
            self._since_tick *= not is_late
            self._enter(Message("tick", 0, {**self._circumstances(), "tidy": is_late}))
            self._has_news = job is not None
        is_wanted = self._wants_swap() or self.followers.wanted_server() is not None
        self._export_seconds = (self._export_seconds or 0.0) + seconds if is_wanted else None
        self._end_if_empty(seconds)
        self.progress()

    def close(self) -> None:
        self._is_closed = True
        self._send_all_away()
        self.followers.close()

    def _now(self) -> float:
        return self._host.now() + self._time_shift

    def _stop_clock(self) -> None:
        """No trainer is to blame for the time in which it could not be served."""
        self._time_shift = self.machine.now - self._host.now()

    def _circumstances(self) -> dict[str, Any]:
        """Returns the time, and the memory that the tightest of the copies' servers has."""
        limit, free = self._host.memory.limit_bytes, self._share()
        for follower in self.followers.all:
            if follower.room is not None and follower.is_whole:
                limit = min(limit, follower.room[0])
                free = min(free, follower.room[1] - self.machine.memory.own_bytes)
        return {"now": self._now(), "limit": limit, "free": max(0, min(free, limit))}

    def _enter(self, entry: Message, forwarded: Message | None = None) -> Any:
        """Runs an entry, and then forwards it behind the sums that it has made."""
        try:
            result = self.machine.run(entry)
        except BaseException:
            if entry.op == "open":
                self.machine.position -= 1
            else:  # Whatever it has done by now, no backup would do the same.
                for follower in self.followers.all:
                    follower.bond.close()
            raise
        self.followers.forward(forwarded or entry)
        return result

    def _require_serving(self) -> None:
        if not self.is_serving or self._is_refilling:
            raise errors.ServerUnavailable(f"shard {self.number} is changing its server")

    def _require_not_replaced(self, request: Message) -> None:
        """A client that has been with its successor would take its old counts for a failure."""
        map = self.council.map
        is_newer = "epoch" in request.fields and request.get("epoch", int) > map.epoch
        if is_newer and request.get("primary", str) != map.primaries[self.number].token:
            raise errors.ServerUnavailable(f"another server has shard {self.number} now")

    def _work(self) -> None:
        if not self._has_news or (job := self.machine.job) is None:
            return
        # A verdict must not wait for a slice of work, and long work gets one for each turn.
        if self._is_scheduled and job.midway:
            return
        if job.round.next_bytes > _SHORT_BYTES and self._take():
            self._schedule()
            return
        self._has_news = self._enter(Message("work", 0, {}))
        if self._has_news:
            self._schedule()

    def _schedule(self) -> None:
        def go_on() -> None:
            self._is_scheduled = False
            self.progress()

        if not self._is_scheduled:
            self._is_scheduled = True
            self._host.soon(go_on)

    def _take(self) -> bool:
        """Takes the replies that there is room for, and says whether there were any."""
        clients = [self.clients[link.id] for link in self.machine.with_replies]
        if not (ready := [each for each in clients if each.room_bytes > 0]):
            return False
        self._log_taking(ready)
        return True

    def _log_taking(self, ready: list[Client]) -> None:
        receipts = []
        for client in ready or self.clients.values():
            if client.receipt is not None:
                receipts.append([client.link.id, client.receipt])
                client.receipt = None
        budgets = [[each.link.id, each.room_bytes] for each in ready]
        if not (receipts or budgets):
            return
        before = [each.link.ledger.sent_bytes for each in ready]
        self._enter(Message("take", 0, {"receipts": receipts, "budgets": budgets}))
        for client, nbytes in zip(ready, before, strict=True):
            client.note(self.machine.position, client.link.ledger.sent_bytes - nbytes)
            self._waiting[client] = None

    def _release(self) -> None:
        position, is_backlogged = self.followers.safe_position, self.followers.is_backlogged
        while self._greetings and self._greetings[0][0] <= position:
            self._greetings.popleft()[1]()
        touched = [*(self.clients.values() if is_backlogged or self._is_holding else self._waiting)]
        self._is_holding = is_backlogged
        for client in touched:
            client.release(position)
            if not client.is_waiting:
                self._waiting.pop(client, None)
            if (outlet := client.link.outlet) is not None:
                outlet.hold_reading(held := is_backlogged or client.is_flooding)
                self._is_holding |= held
        if any(self.clients[link.id].room_bytes > 0 for link in self.machine.with_replies):
            self._schedule()

    def _on_followers(self) -> None:
        if not self._is_closed:
            self._review()
            self.progress()

    def _review(self) -> None:
        self.followers.review()
        if self._swap_position is None or self._is_closed:
            return
        backup = self.followers.only_backup
        if self._swap_is_offered:
            if not self.council.is_swapping(self.number):
                self._swap_position, self._swap_is_offered = None, False
        elif backup is None:
            self._swap_position = None
        elif backup.acked == self._swap_position:
            self._swap_is_offered = True
            self.council.offer_swap(self.number)

    def _wants_swap(self) -> bool:
        return self.followers.only_backup is not None and self.council.wants_swap(self.number)

    def _export(self) -> None:
        """Makes a new backup, or prepares a swap with the present one, if the moment suits."""
        job, is_patient = self.machine.job, (self._export_seconds or 0.0) < _BOUNDARY_SECONDS
        if transfer.obstacle(job) or (is_patient and transfer.holds_gradients(job)):
            return
        self._export_seconds = None
        server = None if (swaps := self._wants_swap()) else self.followers.wanted_server()
        if not swaps and server is None:
            return
        self._log_taking([])
        self._enter(Message("settle", 0, {}))
        if server is not None:
            self.followers.add(server)
        heard = [link.id for link in self.machine.links.values() if link.is_heard]
        fields = {"seed": self._host.random.getrandbits(62), "heard": heard}
        self._enter(Message("restart", 0, {**self._circumstances(), **fields}))
        self._has_news = True
        if swaps:
            self._send_all_away()
            self._swap_position = self.machine.position
        else:
            self._schedule()

    def _age_clients(self, seconds: float) -> None:
        for client in [*self.clients.values()]:
            if (outlet := client.link.outlet) is not None:
                outlet.age(seconds)
                continue
            client.away_seconds += seconds
            if client.away_seconds > GRACE_SECONDS and not self._is_refilling:
                self.end(client, "lost its connection")
        if self._is_refilling:
            self._end_refills()
        else:
            self._log_taking([])

    def _await_refills(self) -> None:
        """Keeps a former backup from working until it has the values that its log lacked."""
        if self.machine.lacks_values and (job := self.machine.job) is not None:
            for client in self.clients.values():
                member = client.link.session.member
                if member is not None and member.present and Refill(job, member).is_needed:
                    self._unfilled[client] = None
            self._is_refilling = True
            self._end_refills()
        self._has_news = True
        self._schedule()

    def _end_refills(self) -> None:
        if any(each.away_seconds <= GRACE_SECONDS for each in self._unfilled):
            return
        gone, self._unfilled = self._unfilled, {}
        self._is_refilling = self.machine.lacks_values = False
        if (job := self.machine.job) is not None:
            lacking = {each.link.session.member for each in gone}
            job.reductions.keep_terms({each for each in job.roster if each not in lacking})
        for client in gone:
            self.end(client, "lost its connection")
        self._schedule()

    def _end_if_empty(self, seconds: float) -> None:
        """The arbiter is the first to have a job, and the first to lose it."""
        if self.number or self.clients or self.machine.job is not None:
            return
        self._empty_seconds += seconds
        if self._empty_seconds > _EMPTY_SECONDS and self.council.has_majority:
            self._is_closed = True
            self.council.end()

    def _hang_up(self, client: Client) -> None:
        outlet, client.link.outlet = client.link.outlet, None
        if outlet is not None:
            outlet.hang_up()

    def _send_all_away(self) -> None:
        for client in self.clients.values():
            self._hang_up(client)
            client.away_seconds = -_RETURN_SECONDS
