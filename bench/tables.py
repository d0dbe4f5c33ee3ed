"""The generated parts of the performance page, as Markdown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any

from aiops.server.policy import CONNECTIONS_MAX
from bench import projection, replica_races, resize, step_races, table_races, workloads
from bench.field import BLOCKING, EMPTY, FLOOR, HOST, OURS, PEERS, PREFETCHING, TCP
from bench.record import Sections
from bench.standings import Entry, Ratio, fastest, median_ms, races, standings

TRANSPORTS = {"tcp": TCP, "shm": HOST}
MODELS = "ResNet-50", "8 x fc4096"
SHARDS_CORES_MIN = 16


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    if not (body := list(rows)):
        return ""
    lines = [head, ["---"] * len(head), *body]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def machines(sections: Sections) -> str:
    alike: dict[str, list[str]] = {}
    for name, section in sections.items():
        about = section["machine"]
        versions = {"Linux": about["kernel"], "Python": about["python"], **about["packages"]}
        text = (
            f"on {section['date']}, with {about['cores']} cores ({about['cpu']}), "
            f"{about['memory_gib']} GiB, {about.get('gpu', 'no GPU')} and TCP's "
            f"`{about['congestion_control']}`;\n"
            + ", ".join(f"{key} {version}" for key, version in versions.items() if version)
        )
        alike.setdefault(text, []).append(f"`{name}`")
    if len(alike) == 1:
        return f"Measured {text}."
    return "\n\n".join(f"{', '.join(names)}: measured {text}." for text, names in alike.items())


def steps(sections: Sections) -> str:
    return table(
        ["Times faster than DDP", "DDP, ms", *step_races.COLUMNS.values()],
        (
            [
                title,
                figure(ddp_ms),
                *(f"{speedups[way]:.2f}" if way in speedups else "" for way in step_races.COLUMNS),
            ]
            for title, ddp_ms, speedups in step_races.results(sections)
        ),
    )


def recommenders(sections: Sections) -> str:
    found = table(table_races.HEAD, table_races.rows(sections))
    return f"{found}\n\n{table_races.one_table(sections)}".strip()


def replica_costs(sections: Sections) -> str:
    return table(replica_races.COST_HEAD, replica_races.costs(sections))


def failovers(sections: Sections) -> str:
    return table(replica_races.PAUSE_HEAD, replica_races.pauses(sections))


def _named(entry: Entry) -> str:
    options = f" `{entry['options']}`" if entry["options"] else ""
    return f"{entry['system']}{options}{', Reno' * entry['reno']}"


def speedups(sections: Sections) -> str:
    head = "Workload", "Path", "Fastest peer", "Times faster (quartiles)"
    return table(
        [*head, "Against stock TCP"],
        (
            [
                f"`{each.workload}`",
                each.path + each.system.removeprefix(OURS),
                _named(each.peer),
                each.speedup,
                f"{each.stock_speedup.median:.2f}" if each.stock_speedup else "",
            ]
            for each in standings(sections)
        ),
    )


def times(sections: Sections) -> str:
    fields, rows = races(sections), []
    for path in (TCP, HOST):
        for system in (OURS, BLOCKING, PREFETCHING, EMPTY, *PEERS, FLOOR):
            best = [
                fastest(e for e in field if (e["system"], e["path"]) == (system, path))
                for field in fields.values()
            ]
            if found := next(filter(None, best), None):
                name = f"{system} {found['version'] or ''}".strip()
                rows.append([name, path, *(figure(median_ms(e)) if e else "" for e in best)])
    text = table(["Median ms, best tuning", "Path", *(f"`{name}`" for name in fields)], rows)
    absent = {peer for name in fields for peer in sections[name]["results"]["left_out"]}
    return text + f"\n\nNot installed, and left out: {', '.join(sorted(absent))}." * bool(absent)


def _under_load(sections: Sections) -> Iterator[list[str]]:
    results = {name: section["results"] for name, section in sections.items()}
    if link := results.get("link"):
        share = 8e3 * link["bytes"] / median(link["round_ms"]) / link["bits_per_second"]
        what = f"`fc4096` at {link['bits_per_second'] / 1e9:g} Gbit/s: share of the rate, both ways"
        yield [what, "veth", f"{share:.1%}"]
    for transport, cases in results.get("packs", {}).items():
        many, one = cases["many"]["round_ms"], cases["one"]["round_ms"]
        yield [
            "A round of 1,610 tensors of 4 KiB over that of one as large as all",
            TRANSPORTS[transport],
            f"{Ratio.of(many, one).median:.1f}x ({figure(median(many))} against "
            f"{figure(median(one))} ms)",
        ]
    for transport, cases in results.get("scaling", {}).items():
        for what in ("bytes", "tensors", "trainers"):
            small, large = (cases[name]["server_cpu_ms"] for name in (what, f"10x {what}"))
            growth = Ratio.of(large, small).median
            yield [
                f"Server's CPU time at 10x the {what}",
                TRANSPORTS[transport],
                f"{growth:.1f}x ({figure(median(small))} to {figure(median(large))} ms)",
            ]
    for transport, tail in results.get("tail", {}).items():
        p99, longest = tail["beside"]["p99_ms"], tail["beside"]["max_ms"]
        yield [
            "p99 of `tiny` beside `fc4096`",
            TRANSPORTS[transport],
            f"{figure(p99)} ms (longest {figure(longest)}; "
            f"p99 alone {figure(tail['alone']['p99_ms'])})",
        ]


def under_load(sections: Sections) -> str:
    return table(["", "Path", "Measured"], _under_load(sections))


def on_paper(sections: Sections) -> str:
    if "costs" not in sections:
        return ""
    costs, error = projection.fit(sections["costs"]["results"])
    fitted = table(
        ["A shard's CPU time in a round", "For each trainer", "Once"],
        [
            [
                "Per message and its answer",
                *(f"{c * 1e6:.0f} µs" for c in (costs.per_message, costs.per_round)),
            ],
            [
                "Per tensor",
                *(f"{c * 1e6:.1f} µs" for c in (costs.per_tensor_sent, costs.per_tensor_updated)),
            ],
            [
                "Per byte",
                *(f"{c * 1e9:.2f} ns" for c in (costs.per_byte_sent, costs.per_byte_updated)),
            ],
        ],
    )
    rows = []
    for model, shard_counts in (("resnet50", projection.SHARDS), ("tiny", (1,))):
        sizes = [4 * math.prod(shape) for shape in workloads.shapes(model)]
        for trainers in projection.TRAINERS:
            for shards in shard_counts:
                cpu, link, memory, limit = projection.outlook(
                    costs, trainers, shards, len(sizes), sum(sizes)
                )
                amounts = map(figure, (cpu * 1e3, link * 1e3, memory / workloads.MIB))
                rows.append([f"`{model}`", f"{trainers:,}", shards, *amounts, limit])
    head = "Model", "Trainers", "Shards", "CPU, ms", "Link, ms", "Memory, MiB", "The limit"
    return (
        f"{fitted}\n\nThe fit misses the measured jobs by at most {error:.0%}. The next table is "
        "for one shard in one round, with a core\nof its own and with links of "
        f"{projection.LINK_BITS_PER_SECOND / 1e9:g} Gbit/s each way. Each trainer also takes one "
        f"of a shard's {CONNECTIONS_MAX:,} connections.\n\n{table(head, rows)}"
    )


def _large_machine(section: dict[str, Any] | None) -> Iterator[list[str]]:
    unknown = "not measured"
    results, about = (section["results"], section["machine"]) if section else ({}, {})
    for model in MODELS:
        for transport in TRANSPORTS:
            measured = unknown
            if "gpu" in about:  # Else it was a dry run.
                runs = results["steps"][model][transport]
                shards = min(runs, key=lambda count: runs[count]["default"])
                best = runs[shards]
                measured = f"{best['default']}x with {shards} shards (eager: {best['eager']}x)"
            what = f"{model}: a step over compute alone"
            yield [what, TRANSPORTS[transport], measured]
    for transport, path in TRANSPORTS.items():
        measured = unknown
        if about.get("cores", 0) >= SHARDS_CORES_MIN:
            # Four trainers move four times the bytes in a round.
            one, four = (results["shards"][transport][count]["round_ms"] for count in "14")
            share = Ratio.of(one, four).median
            measured = f"{share:.0%}"
        what = "`fc4096`, 4 trainers and 4 shards: share of 4x the throughput of 1 and 1"
        yield [what, path, measured]


def resizes(sections: Sections) -> str:
    return table(resize.HEAD, resize.rows(sections))


def large_machine(sections: Sections) -> str:
    return table(["", "Path", "Measured"], _large_machine(sections.get("gpu")))


def parts(sections: Sections) -> dict[str, str]:
    """By the name of their markers. One whose sections are missing is empty."""
    makers = machines, steps, recommenders, speedups, times, under_load, on_paper, large_machine
    of_replicas = replica_costs, failovers, replica_races.soaked, resizes
    return {make.__name__: make(sections) for make in (*makers, *of_replicas)}
