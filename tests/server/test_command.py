import contextlib
import functools
import logging
import re
import signal
import socket
import subprocess
import sys

import pytest

import aiops
from aiops import cli
from aiops.server import listening
from aiops.spawn import NOTICE_SIGNALS, ServerProcess


def run(*args):
    command = [sys.executable, "-m", "aiops", "server", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_it_says_where_it_listens_outlasts_warnings_and_stops_cleanly(stop):
    command = [sys.executable, "-m", "aiops.server", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    as_without_nohup = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, **pipes, preexec_fn=as_without_nohup) as server:
        try:
            line = server.stdout.readline()
            address = re.fullmatch(r"aiops server listening on (127\.0\.0\.1:\d+)\n", line)[1]
            with aiops.connect_blocking(address) as client:
                for notice in NOTICE_SIGNALS:
                    server.send_signal(notice)
                assert client.step().step == 1
                server.send_signal(stop)
                output, log = server.communicate(timeout=30)
                with pytest.raises(aiops.ConnectionLost, match=address):
                    client.step()
        finally:
            server.kill()
    assert (server.returncode, output) == (0, "")
    assert "rank 0 joined" in log
    assert "Traceback" not in log


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("--port", str(port))
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert re.search(f"port {port} .* already in use.*--port", done.stderr)


def test_listening_beyond_loopback_must_be_asked_for():
    done = run("--host", "0.0.0.0", "--port", "0")
    assert done.returncode == 1
    assert re.search("AIOPS_TOKEN.*--token-file.*--insecure", done.stderr)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `main()` here, with no socket and no loop. Gives its policy, or else its complaint."""
    from aiops.server import command

    def run(*args):
        served = []
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
        monkeypatch.setattr(logging.getLogger("aiops"), "setLevel", lambda _: None)
        monkeypatch.setattr(socket, "create_server", lambda *_, **__: contextlib.nullcontext(1))
        monkeypatch.setattr(command, "_serve", lambda _, policy, *__, **___: policy)
        monkeypatch.setattr(command.uvloop, "run", served.append)
        with contextlib.suppress(SystemExit):
            command.main(args, "server")
        return served[0] if served else capsys.readouterr().err

    return run


def test_a_token_allows_any_host_and_a_file_wins(command, monkeypatch, tmp_path):
    monkeypatch.setenv("AIOPS_TOKEN", " ")
    assert "not a loopback address" in command("--host", "0.0.0.0")
    assert command("--host", "0.0.0.0", "--insecure").token is None
    monkeypatch.setenv("AIOPS_TOKEN", "sesame")
    assert command("--host", "0.0.0.0").token == "sesame"
    (tmp_path / "token").write_bytes("\ufeffsésame\r\n".encode())
    policy = command("--token-file", str(tmp_path / "token"))
    assert policy.token == "sésame"
    assert "same" not in repr(policy)


@pytest.mark.parametrize(
    "content",
    [b"", b" \n", b"sesame\nsesame", b"sesame\xff", "sesame".encode("utf-16"), b"x" * 5000],
)
def test_a_bad_token_file_is_refused_and_not_quoted(command, tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    complaint = command("--token-file", str(tmp_path / "token"))
    assert "must contain one line" in complaint
    assert "sesame" not in complaint.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("--token-file absent", "cannot read --token-file 'absent'"),
        ("--tls-cert absent", "cannot use --tls-cert 'absent'"),
        ("--tls-client-ca absent", "need --tls-cert"),
        ("--state-dir s3://bucket/state", "'s3://bucket/state' is a URL"),
        ("--state-dir gs://bucket/state --shards 2", "is a URL"),
        ("--max-memory 0", "512M or 8G, got '0'"),
        ("--max-memory lots", "512M or 8G, got 'lots'"),
        ("--max-connections 0", "positive"),
        ("--port 65535 --shards 2", "beyond 65535"),
    ],
)
def test_nonsense_flags_are_refused(command, args, words):
    assert words in command(*args.split())


@pytest.mark.parametrize(
    ("text", "nbytes"), [("8G", 8 << 30), ("1.5gib", 3 << 29), ("512 MB", 1 << 29), ("4096", 4096)]
)
def test_sizes(command, text, nbytes):
    assert command("--max-memory", text).memory_bytes == nbytes


def test_the_default_memory_leaves_room_for_the_server_and_its_snapshots(
    command, monkeypatch, tmp_path
):
    monkeypatch.setattr("aiops.server.command.available_bytes", lambda: 1 << 30)
    assert command().memory_bytes >> 20 == 665
    assert command("--state-dir", str(tmp_path)).memory_bytes >> 20 == 332


def test_nothing_is_compiled_after_it_is_ready():
    from aiops.kernels import arithmetic

    compiled = [each for each in vars(arithmetic).values() if getattr(each, "signatures", None)]
    assert arithmetic.update in compiled
    assert not any(kernel._can_compile for kernel in compiled)


def test_a_server_that_fails_to_start_is_reported():
    with (
        ServerProcess(["--port", "x"], stderr=subprocess.DEVNULL) as server,
        pytest.raises(aiops.ServerUnavailable, match="status 2"),
    ):
        server.wait_until_ready()


@pytest.mark.parametrize(
    ("files", "shards", "words"),
    [
        ({"shards.json": '{"ports": [1, 2]}'}, 1, "written with --shards 2, got 1"),
        ({"shards.json": '{"ports": [1, 2]}'}, 3, "written with --shards 2, got 3"),
        ({"server.json": "{}"}, 2, "written with --shards 1, got 2"),
        ({"shard-0/server.json": "", "shard-1/server.json": ""}, 1, "--shards 2, got 1"),
        ({"shards.json": '{"ports": [1, 2]}', "shard-0/server.json": ""}, 2, "lacks shard-1"),
        ({"shards.json": '{"ports": ["1"]}'}, 2, "cannot read"),
        ({"shards.json": "\0"}, 2, "cannot read"),
    ],
)
def test_a_state_folder_keeps_its_number_of_shards(command, tmp_path, files, shards, words):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    before = sorted(tmp_path.rglob("*"))
    assert words in command("--state-dir", str(tmp_path), "--shards", str(shards))
    assert sorted(tmp_path.rglob("*")) == before


def test_shards_take_the_ports_above_the_first():
    assert listening.ports_for(7164, 3, None) == [7164, 7165, 7166]


def test_metrics_need_their_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "needs prometheus_client" in command("--metrics-port", "0")


@pytest.mark.parametrize("name", ["", "server", "status", "run", "demo", "export"])
def test_every_command_has_help(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*name.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: aiops {name}")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"aiops {aiops.__version__}\n"


@pytest.mark.parametrize(
    "argv",
    [
        "",
        "serve",
        "server --shards 0",
        "server --shards 257",
        "server --snapshot-every inf",
        "server --what\never",
        "run --trainers x",
        "status host:port",
        "status --interval nan",
        "status 127.0.0.1:1 --tls-ca absent",
        "status 127.0.0.1:1 --tls-key absent",
        "status 127.0.0.1:1 --token-file absent",
        "export absent out",
    ],
)
def test_a_mistake_prints_one_line(capsys, argv):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(cli.main(argv.split(" ") if argv else []))
    assert re.fullmatch("aiops.*: .+\n", capsys.readouterr().err)
