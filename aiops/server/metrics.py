"""Serves /metrics for Prometheus and /healthz, from what each shard's loop answers."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from aiops.errors import InvalidArgument
from aiops.protocol.routes import own_name
from aiops.server.policy import Policy
from aiops.server.supervisor import ANSWER_SECONDS, PING, REPORT, Child

try:
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.core import Metric
    from prometheus_client.registry import Collector
except ImportError:
    raise InvalidArgument(
        "--metrics-port needs prometheus_client; install it, or the extra `metrics` of aiops-ps"
    ) from None

_REQUEST_BYTES_MAX = 16 << 10
_REQUEST_SECONDS = 10.0
_REQUESTS_MAX = 64
_TEXT = "text/plain; version=0.0.4; charset=utf-8"

# A metric's name, its key in a report, and its meaning.
_OF_SHARDS = [
    ("jobs", "jobs", "Jobs on the shard"),
    ("connections", "connections", "Open connections"),
    ("memory_reserved_bytes", "reserved_bytes", "Memory set aside for jobs"),
    ("memory_limit_bytes", "limit_bytes", "The shard's share of --max-memory"),
    ("received_bytes_total", "bytes_received", "Bytes from clients"),
    ("sent_bytes_total", "bytes_sent", "Bytes to clients"),
    ("replication_received_bytes_total", "peer_bytes_received", "Bytes from other servers"),
    ("replication_sent_bytes_total", "peer_bytes_sent", "Bytes to other servers"),
    ("update_seconds_total", "update_seconds", "Time spent applying gradients"),
    ("cpu_seconds_total", "cpu_seconds", "Processor time"),
]
_OF_JOBS = [
    ("job_step", "step", "Steps that the job has finished"),
    ("job_trainers", "trainers", "Trainers in the job"),
    ("job_awaited_trainers", "awaited", "Trainers that others are waiting for"),
    ("job_stored_bytes", "stored_bytes", "Weights, optimizer state and tables"),
]
_OF_REPLICATED_JOBS = [
    ("job_survives_loss", "survives", "Whether the job would survive the loss of any server now"),
    ("job_has_majority", "has_majority", "Whether a majority of the job's servers is heard"),
    ("job_epoch", "epoch", "Changes to the job's map of primaries and backups"),
    ("job_failovers_total", "failovers", "Primaries that were replaced after a loss"),
]


class _Scrape(Collector):
    """Turns the shards' reports into metrics. A shard that did not answer has None."""

    def __init__(self, reports: list[dict[str, Any] | None]) -> None:
        self._reports = {str(index): report for index, report in enumerate(reports)}

    def collect(self) -> Iterator[Metric]:
        # Prometheus keeps the label "job" for itself.
        ups = [({"shard": at}, report is not None) for at, report in self._reports.items()]
        shards = [({"shard": at}, report) for at, report in self._reports.items() if report]
        jobs = [
            (at | {"name": own_name(job["name"])}, job)
            for at, each in shards
            for job in _jobs(each)
        ]
        replicated = [
            (at | {"name": name}, job)
            for at, each in shards
            # During a resize there are two of a name, and the older comes first.
            for name, job in {own_name(j["name"]): j for j in each["replicated"][::-1]}.items()
        ]
        yield _metric("shard_up", "Whether the shard's loop answered", ups)
        kinds = (_OF_SHARDS, shards), (_OF_JOBS, jobs), (_OF_REPLICATED_JOBS, replicated)
        for metrics, sources in kinds:
            for name, key, meaning in metrics:
                yield _metric(name, meaning, [(labels, each[key]) for labels, each in sources])
        parts = [
            (at | {"part": str(number)}, part)
            for at, job in replicated
            for number, part in enumerate(job["shards"])
        ]
        places = [
            (at | {"primary": part["primary"], "backup": part["backup"] or ""}, 1)
            for at, part in parts
        ]
        yield _metric("job_part_info", "The servers that hold each shard of a job", places)
        lost = [(at, part["lost"]) for at, part in parts]
        yield _metric("job_part_lost", "Whether both copies of that shard are gone", lost)


def _jobs(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns one entry for each job. After a failover, a process serves two shards of one."""
    jobs: dict[str, dict[str, Any]] = {}
    for part in report["listed"]:
        if (job := jobs.setdefault(own_name(part["name"]), part)) is not part:
            job |= {key: max(job[key], part[key]) for key in ("step", "trainers", "awaited")}
            job["stored_bytes"] += part["stored_bytes"]
    return list(jobs.values())


def _metric(name: str, meaning: str, samples: list[tuple[dict[str, str], Any]]) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(f"aiops_{name.removesuffix('_total')}", meaning, kind)
    for labels, value in samples:
        metric.add_sample(f"aiops_{name}", labels, float(value))
    return metric


async def serve(listener: socket.socket, children: list[Child], policy: Policy) -> None:
    """Starts to serve both pages on `listener`, for as long as the loop runs."""
    requests: dict[asyncio.StreamWriter, None] = {}

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(requests) >= _REQUESTS_MAX:  # The oldest goes, so idle ones shut nobody out.
            del requests[oldest := next(iter(requests))]
            oldest.transport.abort()
        requests[writer] = None
        ended = (OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError)
        try:
            with contextlib.suppress(*ended):
                async with asyncio.timeout(_REQUEST_SECONDS):
                    objection = policy.objection_to(writer.get_extra_info("socket"))
                    request = await reader.readuntil(b"\r\n\r\n")
                    writer.write(await _response(request, children, objection))
                    writer.close()
                    await writer.wait_closed()
                    return
            writer.transport.abort()
        finally:
            requests.pop(writer, None)

    await asyncio.start_server(handle, sock=listener, limit=_REQUEST_BYTES_MAX)


async def _response(request: bytes, children: list[Child], objection: str | None) -> bytes:
    method, _, rest = request.partition(b" ")
    status, body = await _page(rest.partition(b" ")[0].partition(b"?")[0], children, objection)
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {_TEXT}\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (b"" if method == b"HEAD" else body)


async def _page(
    path: bytes, children: list[Child], objection: str | None
) -> tuple[HTTPStatus, bytes]:
    if path == b"/metrics":
        if objection is not None:
            return HTTPStatus.FORBIDDEN, f"{objection}\n".encode()
        registry = CollectorRegistry()
        registry.register(_Scrape(await asyncio.gather(*(each.ask(REPORT) for each in children))))
        return HTTPStatus.OK, generate_latest(registry)
    if path != b"/healthz":
        return HTTPStatus.NOT_FOUND, b"try /metrics or /healthz\n"
    answers = await asyncio.gather(*(child.ask(PING) for child in children))
    faults = "".join(
        f"shard {index} did not answer within {ANSWER_SECONDS:g} s\n"
        for index, answer in enumerate(answers)
        if not answer
    )
    return (HTTPStatus.SERVICE_UNAVAILABLE, faults.encode()) if faults else (HTTPStatus.OK, b"ok\n")
