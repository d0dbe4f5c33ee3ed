"""Without a token a server lets in only its own user, and its state folder is private."""

import contextlib
import http.client
import os
import re
import socket
import stat

import numpy as np
import pytest

import aiops
from aiops.dialing import users
from aiops.protocol.addresses import parse_address
from aiops.server.persistence.privacy import make_private
from aiops.server.policy import Policy
from aiops.spawn import ServerProcess
from tests.support import Proxy

OTHER = 4321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as a second user")


@contextlib.contextmanager
def as_other_user():
    os.seteuid(OTHER)
    try:
        yield
    finally:
        os.seteuid(0)


@contextlib.contextmanager
def connection(host="127.0.0.1", dialed=None, maker=contextlib.nullcontext):
    """Gives a client's socket, and the server's."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    with listener:
        with maker():
            client = socket.create_connection((dialed or host, listener.getsockname()[1]))
        with client, listener.accept()[0] as accepted:
            yield client, accepted


def unavailable(*_):
    raise OSError("not in this sandbox")


@pytest.fixture(params=["_read_proc", "_ask_sock_diag"], ids=["sock_diag", "proc"])
def one_source(request, monkeypatch):
    monkeypatch.setattr(users, request.param, unavailable)


@needs_root
@pytest.mark.parametrize(
    ("host", "dialed"), [("127.0.0.2", None), ("::1", None), ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_each_side_learns_the_others_user(one_source, host, dialed):
    with connection("::1"), connection(host, dialed, as_other_user) as (client, accepted):
        assert (users.user_of_peer(accepted), users.user_of_peer(client)) == (OTHER, 0)


def test_a_peer_that_has_closed_its_socket_is_nobody(one_source):
    with connection() as (client, accepted):
        assert Policy(1).objection_to(accepted) is None
        client.close()
        assert users.user_of_peer(accepted) is None


def test_where_the_user_cannot_be_told_nobody_gets_in(monkeypatch):
    for source in ("_read_proc", "_ask_sock_diag"):
        monkeypatch.setattr(users, source, unavailable)
    with connection() as (_, accepted):
        assert re.search("cannot tell.*AIOPS_TOKEN.*--insecure", Policy(1).objection_to(accepted))
        assert Policy(1, token="t").objection_to(accepted) is None


@needs_root
def test_another_user_needs_the_token_or_insecure(servers, special, caplog):
    def visit(address, **options):
        aiops.connect_blocking(address, readonly=True, timeout=600, **options).close()

    visit(servers[0])
    with as_other_user():
        with pytest.raises(aiops.AccessDenied, match=f"uid 0, and you are uid {OTHER}.*--insecure"):
            visit(servers[0])
        visit(special.guarded, token=special.token)
        assert not caplog.text
        visit(special.small)
    assert "belongs to another user, uid 0" in caplog.text


@needs_root
def test_a_client_does_not_resume_with_another_user_who_took_the_port():
    with (
        ServerProcess(["--insecure"]) as server,
        Proxy(server.wait_until_ready()) as proxy,
        aiops.connect_blocking(proxy.address, readonly=True, timeout=30) as client,
        as_other_user(),
    ):
        # The proxy's pending accept() made its socket before the user changed.
        socket.create_connection(parse_address(proxy.address)).close()
        proxy.cut()
        with pytest.raises(aiops.Error, match=f"uid {OTHER} has taken it"):
            client.names()


def open_to_others(folder):
    return {path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077}


@pytest.mark.parametrize("shards", [1, 2])
def test_a_state_folder_and_the_metrics_are_private(tmp_path, shards):
    state, log = tmp_path / "state", tmp_path / "log"
    state.mkdir()
    state.chmod(0o755)
    flags = ["--state-dir", state, "--shards", shards, "--metrics-port", 0, "--log-level", "info"]
    with log.open("wb") as stderr, ServerProcess(map(str, flags), stderr=stderr) as server:
        with aiops.connect_blocking(server.wait_until_ready()) as client:
            client.register("w", np.zeros(2))
        metrics = re.search("metrics at http://(.*)/", log.read_text())[1]

        def status_of(page):
            with contextlib.closing(http.client.HTTPConnection(metrics, timeout=30)) as web:
                web.request("GET", page)
                return web.getresponse().status

        assert status_of("/metrics") == 200
        if os.geteuid() == 0:
            with as_other_user():
                assert (status_of("/metrics"), status_of("/healthz")) == (403, 200)
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert list(state.rglob("*.safetensors"))
    assert not open_to_others(state)


@pytest.mark.parametrize("shared_by", [None, "a file", "its sticky bit"])
def test_an_existing_state_folder_becomes_private_but_not_a_shared_one(tmp_path, shared_by):
    job = tmp_path / "shard-0" / f"job-{32 * 'a'}"
    job.mkdir(parents=True)
    files = [job / "manifest.json", tmp_path / "shards.json"]
    notes = [tmp_path / "notes"] * (shared_by == "a file")
    for file in (*files, *notes):
        file.touch()
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o755)
    if shared_by == "its sticky bit":
        tmp_path.chmod(0o777 | stat.S_ISVTX)
    make_private(tmp_path)
    assert open_to_others(tmp_path) == ({tmp_path, *notes} if shared_by else set())
