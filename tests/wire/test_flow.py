"""Flow control, on a link that is only arithmetic, and its effect on a real socket."""

from __future__ import annotations

import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

import pytest

from wire import flow
from wire.flow import Bound, BoundFinder, FlowControl, Progress

MBIT = 1e6 / 8
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's TCP_INFO")


@dataclass
class Sender:
    round_trip: float
    window: float = 4 << 20
    acked: float = 0
    seconds: float = 0
    finder: BoundFinder = field(default_factory=BoundFinder)

    def send(self, nbytes: float, seconds: float) -> Bound | None:
        self.acked += nbytes
        self.seconds += seconds
        bound = self.finder.update(Progress(int(self.acked), self.seconds, self.round_trip))
        self.window = self.window if bound is None else bound.total_bytes + bound.extra_bytes
        return bound


def share(link: float, senders: list[Sender], seconds: float) -> tuple[list[float], float]:
    """Lets each sender keep its window full. Returns the last rates, and the wait in the queue."""
    for _ in range(round(seconds / 0.025)):
        trip = max(senders[0].round_trip, sum(each.window for each in senders) / link)
        rates = [each.window / trip for each in senders]
        for each, rate in zip(senders, rates, strict=True):
            each.send(rate * 0.025, 0.025)
    return rates, trip - senders[0].round_trip


@pytest.mark.parametrize("round_trip", [0.0001, 0.01, 0.1])
@pytest.mark.parametrize("mbit", [100, 1000, 25_000])
def test_a_link_stays_full_with_a_short_queue(mbit: int, round_trip: float) -> None:
    rates, wait = share(mbit * MBIT, [Sender(round_trip) for _ in range(4)], 20)
    assert sum(rates) == pytest.approx(mbit * MBIT)
    assert wait < 0.055 + round_trip / 2


@pytest.mark.parametrize(("round_trip", "seconds"), [(0.0001, 0.2), (0.01, 0.8), (0.1, 6)])
def test_the_bound_grows_when_the_link_gets_faster(round_trip: float, seconds: float) -> None:
    sender = Sender(round_trip)
    share(50 * MBIT, [sender], 10)
    assert sender.window < 2 << 20
    assert share(10_000 * MBIT, [sender], seconds)[0] == [pytest.approx(10_000 * MBIT)]


def test_a_latecomer_gets_an_even_share() -> None:
    early, late = Sender(0.001), Sender(0.001, window=64 << 10)
    share(280 * MBIT, [early], 2)
    assert share(280 * MBIT, [early, late], 6)[0] == [pytest.approx(140 * MBIT, rel=0.02)] * 2


def test_a_link_is_shared_by_weight() -> None:
    senders = [Sender(0.001, window=64 << 10) for _ in range(5)]
    senders[0].finder.weight = 8
    (weighted, *others), wait = share(280 * MBIT, senders, 10)
    assert others == [pytest.approx(weighted / 8, rel=0.05)] * 4
    assert wait < 0.06


def test_heartbeats_and_one_stall_leave_the_bound_alone() -> None:
    sender = Sender(0.01)
    share(1000 * MBIT, [sender], 2)
    before = sender.window
    for _ in range(3600):
        sender.send(20, 0.04)
    assert sender.send(1 << 20, 3) is not None
    assert sender.window == pytest.approx(before, rel=0.01)


def test_little_stays_unsent_on_a_slow_link_however_long() -> None:
    slow, fast = Sender(0.1).send(50 * MBIT, 1), Sender(0.1).send(25_000 * MBIT, 1)
    assert slow is not None
    assert fast is not None
    assert slow.unsent_bytes < 128 << 10 < 50 * MBIT * 0.1 < slow.total_bytes
    assert fast.unsent_bytes == 1 << 20


@pytest.fixture
def pair() -> Iterator[tuple[socket.socket, socket.socket]]:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), timeout=10) as near,
        listener.accept()[0] as far,
    ):
        yield near, far


@linux_only
def test_progress_is_read_from_the_kernel(pair: tuple[socket.socket, socket.socket]) -> None:
    near, far = pair
    before = flow.read_progress(near)
    near.sendall(bytes(5000))
    far.recv(5000, socket.MSG_WAITALL)
    far.sendall(b"!")  # It carries the acknowledgement.
    near.recv(1)
    after = flow.read_progress(near)
    assert before is not None
    assert after is not None
    assert after.acked_bytes - before.acked_bytes == 5000
    assert 0 < after.round_trip_seconds < 10
    assert 0 <= after.sending_seconds < 60


@linux_only
def test_a_bound_too_large_to_set_is_left_to_the_kernel(
    pair: tuple[socket.socket, socket.socket],
) -> None:
    if not flow.settable_buffer_bytes():
        pytest.skip("this kernel cannot take a buffer back")
    sock = pair[0]
    control = FlowControl(sock)
    control.follow(Progress(4_000_000, 1, 0.001))
    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) == pytest.approx(191_536, abs=2)
    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT) == 85_536
    assert sock.getsockopt(socket.SOL_SOCKET, flow._SO_BUF_LOCK)
    control.follow(Progress(3_000_000_000, 2, 0.001))
    assert not sock.getsockopt(socket.SOL_SOCKET, flow._SO_BUF_LOCK)
    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT) == 1 << 20


@linux_only
def test_a_weight_adds_only_what_can_be_set(
    pair: tuple[socket.socket, socket.socket], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(flow, "settable_buffer_bytes", lambda: 400_000)
    control = FlowControl(pair[0])
    control.weigh(8)
    control.follow(Progress(4_000_000, 1, 0.001))
    assert pair[0].getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) == 400_000


@linux_only
@pytest.mark.parametrize(("rate", "copies"), [(10**7, True), (10**9, False)])
def test_only_a_connection_that_proves_slow_stops_lending(
    pair: tuple[socket.socket, socket.socket], rate: int, copies: bool
) -> None:
    control = FlowControl(pair[0])
    assert not control.is_too_slow_to_lend
    control.follow(Progress(rate, 1.0, 0.001))
    assert control.is_too_slow_to_lend == copies


def test_reno_takes_over_only_once_the_peer_proves_near(
    pair: tuple[socket.socket, socket.socket], monkeypatch: pytest.MonkeyPatch
) -> None:
    def algorithm() -> bytes:
        return pair[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")

    if (stock := algorithm()) not in (b"bbr", b"cubic"):
        pytest.skip(f"this system uses {stock!r}, which is kept")
    monkeypatch.setattr(flow, "read_progress", lambda _: Progress(0, 0, 0.08))
    control = FlowControl(pair[0])
    assert algorithm() == stock
    control.follow(Progress(0, 0, 0.01))
    assert algorithm() == b"reno"
