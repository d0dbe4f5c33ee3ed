import os
import re
import signal
import sys
import textwrap

import pytest

from aiops import cli
from aiops.launch import devices, trainers
from aiops.launch.local import LocalServers
from tests.launch.processes import alive, descendants, output_of, reports, started
from tests.launch.replicas import FAKE_SERVER

TRAIN = """
import os, sys, numpy as np, aiops
from tests.launch.processes import descendants, report

with aiops.connect_blocking() as client:
    client.register("w", w := np.full(1, 10.0 + client.rank), aiops.SGD(lr=1))
    client.send_grad("w", [client.rank])
    client.step()
    launcher = int(open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1])
    pids = descendants(launcher)
    commands = "".join(open(f"/proc/{pid}/cmdline").read() for pid in pids)
    assert os.environ["AIOPS_TOKEN"] not in commands + "stale"
    servers = len(client.stats()["servers"])
    client.barrier()
gpu = os.environ["CUDA_VISIBLE_DEVICES"]
report(rank=client.rank, w=w[0], argv=sys.argv[1:], servers=servers, gpu=gpu, pids=pids)
"""

# It leaves an orphan in another session, and fails when told to.
LINGER = """
import os, signal, subprocess, sys
subprocess.run(["setsid", "sh", "-c", "sleep 600 &"])
try:
    print("ready")
    if os.environ["RANK"] == "0":
        sys.exit(int(input()))
    signal.pause()
except KeyboardInterrupt:
    print("interrupted")
"""

WITH_A_FAKE_SERVER = f"""
import sys, aiops.cli, aiops.spawn
aiops.spawn.ServerProcess.COMMAND = "-uc", {FAKE_SERVER[1] + "; import time; time.sleep(600)"!r}
sys.exit(aiops.cli.main())
"""


def test_a_job_runs_to_its_end(tmp_path):
    (tmp_path / "my train.py").write_text(TRAIN)
    argv = ["--trainers", "9", "-m", "--", "a b", "$HOME", "-h"]
    command = ["-m", "aiops", "run", "--servers", 2, "--trainers", 3, "my train.py", *argv]
    with started(*command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="5,3", AIOPS_TOKEN="stale") as run:
        output = output_of(run)
    assert sorted(line[:4] for line in output.splitlines()) == ["[0] ", "[1] ", "[2] "]
    found = reports(output)
    assert [(each["w"], each["argv"], each["servers"]) for each in found] == [(9, argv, 2)] * 3
    assert [each["gpu"] for each in found] == ["5", "3", "5"]
    assert len(found[0]["pids"]) >= 5
    assert not alive(found[0]["pids"])


@pytest.mark.parametrize("end", ["failure", signal.SIGINT, signal.SIGKILL], ids=str)
def test_no_process_is_left(tmp_path, end):
    (tmp_path / "linger.py").write_text(LINGER)
    # Only a server whose launcher is killed has to stop by itself.
    launcher = ["-m", "aiops"] if end == signal.SIGKILL else ["-c", WITH_A_FAKE_SERVER]
    with started(*launcher, "run", "--trainers", 2, "-m", "linger", cwd=tmp_path) as run:
        assert sorted(run.stdout.readline() for _ in "01") == ["[0] ready\n", "[1] ready\n"]
        pids = descendants(run.pid)
        assert len(pids) == 1 + 2 * 3  # A server; two reapers, trainers and orphans.
        if end != "failure":
            run.send_signal(end)
            run.wait(30)
        out, err = run.communicate("7\n" if end == "failure" else None, timeout=30)
    if end == "failure":
        assert (run.returncode, err) == (
            7,
            "aiops run: the trainer of rank 0 exited with status 7\n",
        )
    elif end == signal.SIGINT:
        assert (run.returncode, out.count("interrupted"), err) == (130, 2, "")
    assert not alive(pids, after_seconds=30 * (end == signal.SIGKILL))


def test_trainers_get_their_time_to_stop_when_ctrl_c_ends_the_reader_of_the_output(tmp_path):
    source = """
    import time
    try:
        print("ready")
        time.sleep(600)
    except KeyboardInterrupt:
        print("saving" * 200_000)  # More than a pipe holds, so the launcher has to pass it on.
        open("saved", "w").close()
    """
    (tmp_path / "save.py").write_text(textwrap.dedent(source))
    with started("-c", WITH_A_FAKE_SERVER, "run", "save.py", cwd=tmp_path) as run:
        assert run.stdout.readline() == "[0] ready\n"
        run.stdout.close()
        run.send_signal(signal.SIGINT)
        assert (run.stderr.read(), run.wait(30)) == ("", 130)
    assert (tmp_path / "saved").exists()


def run_scripts(*sources, stdout=None):
    team = [trainers.Trainer(["-uc", textwrap.dedent(source)], os.environ) for source in sources]
    return trainers.run(team, stdout)


def test_a_trainer_that_will_not_stop_is_killed(monkeypatch):
    monkeypatch.setattr(trainers, "_FAILURE_GRACE_SECONDS", 0.2)
    source = "import os, signal as s; s.signal(s.SIGTERM, s.SIG_IGN); print(os.getpid()); s.pause()"
    pids = {}

    def kill_rank_1(rank, line):
        pids[rank] = pids.get(rank) or int(line)
        if len(pids) == 2:
            os.kill(pids[1], signal.SIGKILL)

    failure = run_scripts(source, source, stdout=kill_rank_1)
    assert str(failure) == "the trainer of rank 1 exited with status 137 (SIGKILL)"
    assert not alive(pids.values())


def test_lines_stay_whole(capfd):
    source = "for i in range(3000): print(i, 'x' * (i % 90), {0})"
    assert run_scripts(*map(source.format, range(3))) is None
    lines = capfd.readouterr().out.splitlines()
    for rank in range(3):
        own = [line for line in lines if line.startswith(f"[{rank}]")]
        assert own == [f"[{rank}] {i} {'x' * (i % 90)} {rank}" for i in range(3000)]


def test_progress_bars_and_bad_bytes_survive(capfdbinary):
    run_scripts(r"import os; os.write(2, b'1%\r2%\r\n\xff\0\n\nend'); print('y' * 3_000_000)")
    out, err = capfdbinary.readouterr()
    assert err == b"[0] 1%\r[0] 2%\r\n[0] \xff\0\n[0] \n[0] end"
    assert out == b"[0] " + b"y" * 3_000_000 + b"\n"


def test_an_unfinished_line_is_shown_while_the_trainer_runs():
    source = "import os, signal; print(os.getpid(), end=''); signal.pause()"
    failure = run_scripts(source, stdout=lambda _, pid: os.kill(int(pid), signal.SIGTERM))
    assert failure.status == 143


def test_local_rank_is_the_index_of_a_trainers_gpu(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    keys = ["RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"]
    servers = LocalServers(["a:1", "b:1"], "token")
    found = [[each[key] for key in keys] for each in servers.environments(["4", "6", ""])]
    assert found == [["0", "0", "4", "4"], ["1", "0", "6", "4"], ["2", "2", "", "4"]]
    monkeypatch.setenv("OMP_NUM_THREADS", "9")
    assert servers.environments([""])[0]["OMP_NUM_THREADS"] == "9"


def test_gpus_are_found(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, GPU-ab,-1,2")
    assert devices.resolve([1, "cuda:0", "cpu", "cuda"]) == ["GPU-ab", "7", "", "7"]
    assert len(devices.visible_gpus()) == 2
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.visible_gpus() == []
    listing = "GPU 0: NVIDIA H100 (UUID: GPU-a)\nGPU 1: NVIDIA H100 (UUID: GPU-b)"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert devices.visible_gpus() == ["0", "1"]


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ([], "name a script"),
        (["absent.py"], "no script 'absent.py'"),
        (["--devices", "0,tpu", sys.executable], "'tpu' is not a device"),
        (["--devices", "1", sys.executable], "device 1 .* GPUs is 1"),
    ],
)
def test_a_mistake_prints_one_line(capsys, monkeypatch, argv, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert cli.main(["run", *argv]) == 1
    assert re.fullmatch(f"aiops run: .*{words}.*\n", capsys.readouterr().err)
