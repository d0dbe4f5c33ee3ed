"""`aiops jobs`, against real servers."""

import io
import json

import numpy as np
import pytest

import aiops
from aiops.cli import main
from tests.support import free_port


@pytest.fixture
def run(capsys):
    def run(*args, status=0):
        assert main(["jobs", *args]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def trained(servers, job):
    name = f"[red]{job}\n"
    with aiops.connect_blocking(servers[:2], job=name, timeout=30) as client:
        client.create_table("users", 8, aiops.Adagrad(lr=0.5), ttl_steps=9)
        client.send_grad("users", aiops.SelectedRows(np.arange(1234), np.ones((1234, 8), "f4")))
        for number in range(12):
            client.register(f"w{number}", np.zeros((3, 5), "f4"), aiops.SGD())
        client.step()
        yield name, "--servers", ",".join(servers[:2])


def test_show_has_every_name_with_its_settings(run, trained):
    shown = json.loads(run("show", *trained, "--json"))
    assert (shown["name"], shown["step"], shown["trainers"]) == (trained[0], 1, 1)
    assert [each["name"] for each in shown["parameters"]] == [f"w{n}" for n in range(12)]
    (table,) = shown["tables"]
    assert (table["rows"], table["ttl_steps"], table["optimizer"]["settings"]["lr"]) == (
        1234,
        9,
        0.5,
    )
    text = run("show", *trained)
    assert all(word in text for word in ("[red]", "\\n", "1,234", "ttl_steps=9", "w11", "3 x 5"))


def test_delete_asks_first(run, trained, monkeypatch):
    assert "--yes" in run("delete", *trained, status=1)
    for typed, status in (("\n", 1), ("y\n", 0)):
        monkeypatch.setattr("sys.stdin", terminal := io.StringIO(typed))
        terminal.isatty = lambda: True
        assert "[y/N]" in run("delete", *trained, status=status)
    assert "no job" in run("delete", *trained, "--yes", status=1)


def test_a_job_is_not_deleted_from_some_of_its_servers(run, trained, servers):
    assert "spread over 2" in run("delete", trained[0], "--yes", "--servers", servers[0], status=1)
    assert "deleted" in run("delete", *trained, "--yes")


def test_list_has_all_jobs_and_names_a_server_that_is_down(run, own_server):
    at = "--servers", own_server.address
    assert run("list", *at) == "No jobs.\n"
    names = [f"job {number:03}" for number in range(140)]
    for name in names:
        aiops.connect_blocking(own_server.address, job=name, transport="tcp").close()
    assert [job["name"] for job in json.loads(run("list", "--json", *at))] == names
    assert json.loads(run("show", "job 139", "--json", *at))["tables"] == []
    down = f"127.0.0.1:{free_port()}"
    text = run("list", "--servers", f"{own_server.address},{down}", "--timeout", "0.5", status=1)
    assert "job 139" in text
    assert down in text
