"""A scheduler warns a job, and its trainers write a last checkpoint."""

import os
import signal
from pathlib import Path

import pytest

from aiops.checkpoint import Reader
from aiops.launch import trainers
from aiops.spawn import NOTICE_SIGNALS, STOP_SIGNALS
from tests.launch.processes import ROOT, alive, descendants, output_of, started
from tests.launch.test_run import WITH_A_FAKE_SERVER, run_scripts
from tests.support import free_port

JOB = ROOT / "tests/launch/warned_job.py"
EVERY_SIGNAL = [*NOTICE_SIGNALS, *STOP_SIGNALS]

# Prints each signal that it gets, and ends when its input does. Its child would die of a signal.
ECHO = f"""
import os, signal, subprocess, sys
child = subprocess.Popen(["sleep", "600"])
for number in {list(map(int, EVERY_SIGNAL))}:
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
print("ready")
sys.stdin.read()
print("child", child.poll())
"""


@pytest.fixture(autouse=True)
def nothing_ignored():
    """Under nohup, or as a shell's background job, the launchers would inherit ignored signals."""
    before = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGHUP, signal.SIGQUIT)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def send(pids, number):
    for pid in pids:
        os.kill(pid, number)


def command_of(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def saved_step(folder):
    with Reader(folder) as reader:
        return reader.meta["step"]


def test_each_signal_reaches_a_trainer_once_whoever_gets_it(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    with started("-c", WITH_A_FAKE_SERVER, "run", "echo.py", cwd=tmp_path) as run:
        assert run.stdout.readline() == "[0] ready\n"
        run.send_signal(signal.SIGTERM)  # The first to come decides the status.
        assert run.stdout.readline() == f"[0] {signal.SIGTERM:d}\n"
        job = [run.pid, *(pid for pid in descendants(run.pid) if b"sleep\0" not in command_of(pid))]
        by_name = [pid for pid in job if b"aiops" in command_of(pid)]
        warnings = sorted(set(EVERY_SIGNAL) - {signal.SIGINT, signal.SIGURG})
        for pids in (job, job[::-1], [run.pid], [run.pid, run.pid], by_name):
            for number in warnings:
                send(pids, number)
            got = sorted(run.stdout.readline() for _ in warnings)
            assert got == sorted(f"[0] {number:d}\n" for number in warnings)
            # It takes the same way, so a second copy of the others would come before it.
            run.send_signal(signal.SIGURG)
            assert run.stdout.readline() == f"[0] {signal.SIGURG:d}\n"
        assert output_of(run, 128 + signal.SIGTERM) == "[0] child None\n"


def test_a_notice_does_not_end_the_job_and_a_second_ctrl_c_does(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    for numbers, status in (([signal.SIGUSR1], 0), ([signal.SIGINT] * 2, 130)):
        with started("-c", WITH_A_FAKE_SERVER, "run", "echo.py", cwd=tmp_path) as run:
            assert run.stdout.readline() == "[0] ready\n"
            run.send_signal(numbers[0])
            assert run.stdout.readline() == f"[0] {numbers[0]:d}\n"
            for number in numbers[1:]:
                run.send_signal(number)
                run.wait(30)
            output_of(run, status)


def test_a_trainer_that_dies_of_a_notice_does_not_end_anothers_save(monkeypatch):
    monkeypatch.setattr(trainers, "_FAILURE_GRACE_SECONDS", 0)
    saves = """
    import signal, time
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    print("ready")
    signal.sigwait([signal.SIGUSR1])
    time.sleep(0.5)  # The save.
    print("saved")
    """
    lines = []

    def warn(_, line):
        lines.append(line)
        if len(lines) == 2:
            signal.raise_signal(signal.SIGUSR1)

    failure = run_scripts(saves, "import signal; print('ready'); signal.pause()", stdout=warn)
    assert (failure.rank, failure.status, lines[2:]) == (1, 128 + signal.SIGUSR1, [b"saved\n"])


def test_nor_does_a_pipe_that_the_notice_has_broken(tmp_path):
    saves = f"""
    import pathlib, signal, time
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    print("ready")
    signal.sigwait([signal.SIGUSR1])
    print("saving")
    time.sleep(0.5)  # The save.
    pathlib.Path({str(tmp_path / "saved")!r}).touch()
    """

    def tee(_, line):
        if line != b"ready\n":
            raise BrokenPipeError
        signal.raise_signal(signal.SIGUSR1)

    assert run_scripts(saves, stdout=tee) is None
    assert (tmp_path / "saved").exists()
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("launcher", "options", "status"),
    [
        ([], [], 0),
        (["-m", "aiops", "run"], [], 128 + signal.SIGHUP),
        ([], ["executor"], -signal.SIGHUP),
    ],
    ids=["embedded", "run", "executor"],
)
def test_servers_stay_for_a_last_checkpoint_when_every_process_is_signalled(
    tmp_path, launcher, options, status
):
    with started(*launcher, JOB, tmp_path, *options) as job:
        assert job.stdout.readline().endswith("ready\n")
        pids = [job.pid, *descendants(job.pid)]
        for number in sorted(EVERY_SIGNAL):
            send(pids, number)
            assert job.stdout.readline().endswith(f"got {number:d}\n")
        output_of(job, status)
    assert saved_step(tmp_path) == len(EVERY_SIGNAL)
    assert not alive(pids, after_seconds=10)


def test_torchruns_servers_stay_too(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    with started(*torchrun, "--master-port", free_port(), JOB, tmp_path) as agent:
        assert agent.stdout.readline() == "ready\n"
        pids = descendants(agent.pid)
        assert len(pids) == 3  # The trainer, the lease server and the server.
        for number in EVERY_SIGNAL:
            send(pids, number)
            assert agent.stdout.readline() == f"got {number:d}\n"
        output_of(agent)
    assert saved_step(tmp_path) == len(EVERY_SIGNAL)
    assert not alive(pids, after_seconds=10)
