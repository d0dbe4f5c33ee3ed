"""`save()` from a real server, in turns with a plain write and fsync of as many bytes."""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import aiops
from aiops.checkpoint import Reader
from aiops.spawn import ServerProcess
from bench.machine import resident_bytes
from wire import Array

MIB = 1 << 20
PARAMETER_BYTES = 64 * MIB


def write_plainly(file: Path, data: Array, count: int) -> None:
    with file.open("wb", buffering=0) as stream:
        for _ in range(count):
            stream.write(data.data)
        os.fsync(stream.fileno())


def start_peak(pid: int) -> int:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return resident_bytes(pid)


def peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def check(folder: Path, data: Array, count: int) -> None:
    with Reader(folder) as reader:
        assert len(reader.entries) == count
        for part in reader.parts():
            values = part.rows["values"]
            expected = data[part.start : part.start + len(values)] + int(part.entry.name)
            assert np.array_equal(values, expected)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.saving", description=__doc__)
    parser.add_argument("--mib", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--dir", help="a folder on the disk to measure (default: a temporary one)")
    args = parser.parse_args()
    count = max(1, args.mib * MIB // PARAMETER_BYTES)
    data = np.random.default_rng(0).random(PARAMETER_BYTES // 4, np.float32)
    with (
        tempfile.TemporaryDirectory(dir=args.dir) as scratch,
        ServerProcess() as server,
        aiops.connect_blocking(server.wait_until_ready(), transport="tcp") as client,
    ):
        for index in range(count):
            client.register(str(index), data + index, aiops.SGD())
            client.unregister(str(index))
        folder, pids = Path(scratch, "turn"), {"client": os.getpid(), "server": server.process.pid}
        ways = {
            "plain": lambda: write_plainly(folder / "plain", data, count),
            "save": lambda: client.save(folder),
        }
        speeds: dict[str, list[float]] = {way: [] for way in ways}
        before = {side: start_peak(pid) for side, pid in pids.items()}
        for turn in reversed(range(args.turns)):  # The last ends with a checkpoint to check.
            for way in reversed(ways) if turn % 2 else ways:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                os.sync()
                start = time.perf_counter()
                ways[way]()
                speeds[way].append(count * PARAMETER_BYTES / MIB / (time.perf_counter() - start))
        extra = {side: (peak_bytes(pid) - before[side]) / MIB for side, pid in pids.items()}
        check(folder, data, count)
    for way, each in speeds.items():
        print(f"{way}: {statistics.median(each):.0f} MiB/s, {min(each):.0f} to {max(each):.0f}")
    ratio = statistics.median(np.divide(speeds["save"], speeds["plain"]))
    print(f"ratio {ratio:.2f}")
    for side, mib in extra.items():
        print(f"{side}: {mib:.0f} MiB more at the peak")


if __name__ == "__main__":
    main()
