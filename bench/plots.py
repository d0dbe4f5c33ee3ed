"""The plots of the performance page and of the README."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from bench.field import EMPTY, FLOOR, HOST, OURS, PEERS, TCP
from bench.record import Sections
from bench.standings import fastest, median_ms, races
from bench.step_races import COLUMNS
from bench.step_races import results as step_results
from bench.tables import figure

WORKLOADS = {
    "fc4096": "64 MiB tensor",
    "resnet50": "ResNet-50's tensors",
    "sparse": "8,192 sparse rows",
    "tiny": "4 KiB tensor",
}
AHEAD, BEHIND, OTHERS = "#1f6fb2", "#d9730d", "#a8adb3"


def headline(sections: Sections, path: Path) -> None:
    shown = step_results(sections)[:2]
    plot = Figure(figsize=(7.6, 2.15), layout="constrained")
    plot.suptitle("A training step: times faster than DDP (short of the line: slower)", size=11)
    panels = plot.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, (title, _, speedups) in zip(panels, shown, strict=True):
        for row, way in enumerate(COLUMNS):
            if (speedup := speedups.get(way)) is None:
                continue
            axes.barh(row, speedup, 0.68, color=AHEAD if speedup >= 1 else BEHIND)
            axes.text(max(speedup, 1), row, f" {speedup:.2f}x", va="center", size=8.5)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, size=9.5, loc="left")
        axes.set(xlim=(0, 1.8), ylim=(len(COLUMNS) - 0.5, -0.5), xticks=[])
        labels = [label.replace("`", "") for label in COLUMNS.values()]
        axes.set_yticks(range(len(COLUMNS)), labels, size=9.5)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    plot.savefig(path, dpi=110)


def rounds(sections: Sections, path: Path) -> None:
    fields = {name: field for name, field in races(sections).items() if name in WORKLOADS}
    plot = Figure(figsize=(10, 4.6), layout="constrained")
    plot.suptitle("Median ms per round, each system in its best tuning", size=11)
    grid = plot.subplots(2, len(fields), sharey="row", squeeze=False, height_ratios=[2, 1])
    for panels, way in zip(grid, (TCP, HOST), strict=True):
        ran = {e["system"] for field in fields.values() for e in field if e["path"] == way}
        systems = [system for system in (OURS, EMPTY, *PEERS, FLOOR) if system in ran]
        for axes, (workload, field) in zip(panels, fields.items(), strict=True):
            for row, system in enumerate(systems):
                if best := fastest(e for e in field if (e["system"], e["path"]) == (system, way)):
                    color = AHEAD if system.startswith(OURS) else OTHERS
                    bars = axes.barh(row, median_ms(best), 0.7, color=color)
                    axes.bar_label(bars, [figure(median_ms(best))], padding=2, size=8.5)
            axes.set_title(f"{workload}, {way}", size=9.5, loc="left")
            axes.margins(x=0.25)
            axes.set(ylim=(len(systems) - 0.5, -0.5), xticks=[])
            axes.set_yticks(range(len(systems)), systems, size=9.5)
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    plot.savefig(path, dpi=100)
