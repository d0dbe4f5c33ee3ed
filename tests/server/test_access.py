"""No peer gets in without the token, and none keeps others out."""

import asyncio
import contextlib
import hmac
import resource
import socket
import time

import numpy as np
import pytest
import trustme

import aiops
from aiops.server.policy import GREETING_SECONDS, GREETINGS_MAX
from tests.support import PREFIX, Proxy, RawClient, frame, memory_of

NONCE = bytes(range(32))


def proof(token, role, server_nonce, session="s"):
    """As docs/reference/protocol.md gives it."""
    words = b"aiops " + role + NONCE + server_nonce + session.encode()
    return hmac.digest(token.encode(), words, "sha256")


def challenged(raw):
    return raw.ask("challenge", nonce=NONCE, session="s")["nonce"]


async def trains(client):
    await client.register("w", weights := np.zeros(100_000, "f4"), aiops.SGD(lr=1))
    before = weights.copy()
    await client.send_grad("w", np.full(100_000, 1234.5, "f4"))
    await client.step()
    return np.array_equal(weights, before - 1234.5)


async def test_the_token_lets_a_client_in_and_never_travels(connect, special, monkeypatch):
    monkeypatch.setenv("AIOPS_TOKEN", special.token)
    seen = bytearray()
    with Proxy(special.guarded, seen.extend) as proxy:
        async with await connect(at=proxy.address) as client:
            proxy.cut()
            assert await trains(client)
            assert special.token not in repr(client._state.cluster.settings)
    assert seen.count(b"prove") == 2
    assert special.token.encode() not in seen


@pytest.mark.parametrize(
    ("server", "token", "words"),
    [
        ("guarded", None, "asks for a token; set AIOPS_TOKEN"),
        ("guarded", "wrong horse", "not this server's.*AIOPS_TOKEN"),
        ("small", "wrong horse", "this server has none"),
    ],
)
async def test_a_token_that_differs_is_refused_at_once(connect, special, server, token, words):
    address = getattr(special, server)
    with pytest.raises(aiops.AccessDenied, match=f"{address}.*{words}") as raised:
        await connect(at=address, token=token, timeout=600)
    assert "horse" not in str(raised.value) + special.log.read_text()


def test_the_documented_exchange(special, job):
    with RawClient(special.guarded) as raw:
        nonce = challenged(raw)
        answer = raw.ask("prove", proof=proof(special.token, b"client", nonce))
        assert answer["proof"] == proof(special.token, b"server", nonce)
        assert raw.hello(job).id


def test_a_proof_is_good_for_one_connection_one_role_and_one_session(special, job):
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(RawClient(special.guarded)) for _ in range(4)]
        nonces = [challenged(raw) for raw in links]
        links[0].ask("prove", proof=proof(special.token, b"client", nonces[0]))
        links[0].send("resume", session="another", incarnation="", attempt=1, received=0)
        links[1].send("prove", proof=proof(special.token, b"client", nonces[0]))
        links[2].send("prove", proof=proof(special.token, b"server", nonces[2]))
        links[3].send("hello", versions=[2], session="s", job=job, timeout=1)
        expected = ["another session", "not this server's", "not this server's", "asks for a token"]
        for raw, words in zip(links, expected, strict=True):
            assert words in raw.last_words()


async def test_a_server_must_prove_the_token_too():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        connecting = asyncio.ensure_future(aiops.connect(address, token="t", timeout=30))
        with (await asyncio.to_thread(listener.accept))[0] as sock:
            for fields in ({"nonce": NONCE}, {"proof": NONCE}):
                await asyncio.to_thread(sock.recv, 4096)
                sock.sendall(frame([["ok", 1, fields, []]]))
            with pytest.raises(aiops.AccessDenied, match="could not prove"):
                await connecting


async def test_a_wrong_token_a_cut_frame_and_an_oversized_length_disturb_nobody(connect, special):
    client = await connect(at=special.guarded, token=special.token)
    for data, words in [
        (frame([["prove", 1, {"proof": NONCE}, []]]), "asks for a token"),
        (PREFIX.pack(b"TWF\n", 1, 0, 2**32 - 1, 0), "the limit is"),
        (PREFIX.pack(b"TWF\n", 1, 0, 20, 1 << 20), "the limit is 4096"),
        (frame([["push", 1, {}, [["f32", 1]]]], bytes(4)), "no tensors"),
        (frame([["challenge", 1, {"nonce": b"", "session": "s"}, []]]), "32 bytes"),
        (frame([["challenge", 1, {"nonce": NONCE, "session": "s"}, []]])[:-9], None),
    ]:
        with RawClient(special.guarded) as raw:
            raw.sock.sendall(data)
            assert words is None or words in raw.last_words()
        assert await trains(client)


async def test_idle_peers_cost_little_and_not_for_long_and_keep_nobody_out(connect, special):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    pid, count = special.processes["guarded"].process.pid, GREETINGS_MAX + 10
    before = memory_of(pid, "VmRSS")
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(RawClient(special.guarded)) for _ in range(count)]
        for raw in crowd[-GREETINGS_MAX:]:
            raw.sock.sendall(frame(bytes(4000))[:-1])
        assert "others are connecting" in crowd[0].last_words()
        start, client = time.monotonic(), await connect(at=special.guarded, token=special.token)
        assert memory_of(pid, "VmRSS") - before < count * 24 * 1024
        assert await trains(client)
        assert "no greeting" in crowd[-1].last_words()
        assert time.monotonic() - start < 2 * GREETING_SECONDS


async def test_tls_hides_the_gradients(connect, special):
    gradient, seen = np.full(8, 1234.5, "f4").tobytes(), {}
    for address, tls in ((special.guarded, None), (special.encrypted, special.tls())):
        with Proxy(address, seen.setdefault(address, bytearray()).extend) as proxy:
            async with await connect(at=proxy.address, token=special.token, tls=tls) as client:
                assert await trains(client)
    assert [gradient in data for data in seen.values()] == [True, False]


@pytest.mark.parametrize(
    ("server", "options", "words"),
    [
        ("encrypted", None, "uses TLS; pass tls="),
        ("encrypted", {"certified_by": None}, "certificate required"),
        ("encrypted", {"certified_by": trustme.CA()}, "unknown ca"),
        ("encrypted", {"trusting": trustme.CA()}, "certificate verify failed"),
        ("guarded", {}, "has --tls-cert"),
    ],
)
async def test_tls_that_does_not_match_is_refused_at_once(connect, special, server, options, words):
    tls = None if options is None else special.tls(**options)
    with pytest.raises(aiops.AccessDenied, match=words):
        await connect(at=getattr(special, server), token=special.token, tls=tls, timeout=600)
