"""Starting launchers, and seeing what they leave behind."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**more):
    """Lets a script import this module, and keeps Gloo on loopback."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", **more}


@contextlib.contextmanager
def started(*arguments, inside=(), cwd=None, **variables):
    command = [*inside, sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, **pipes, text=True, cwd=cwd, env=environment(**variables)
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def output_of(process, status=0):
    out, err = process.communicate(timeout=150)
    assert process.returncode == status, out + err
    return out


def report(**values):
    os.write(1, json.dumps(values).encode() + b"\n")


def reports(output):
    found = map(json.loads, re.findall(r"(?m)\{.*\}$", output))
    return sorted(found, key=lambda each: each["rank"])


def _state_and_parent(pid):
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return b"Z", 0
    return state, int(parent)


def descendants(pid):
    parents = {int(n): _state_and_parent(n)[1] for n in os.listdir("/proc") if n.isdecimal()}
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found[1:]


def alive(pids, after_seconds=0):
    deadline = time.monotonic() + after_seconds
    while (left := [pid for pid in pids if _state_and_parent(pid)[0] != b"Z"]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.01)
    return left
