"""Rewrites the tables and plots of performance.md from the performance.json beside it."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from bench import plots, record, tables

NOTHING = "Not measured."


def filled(page: str, parts: dict[str, str]) -> str:
    for name, text in parts.items():
        start, end = f"<!-- generated: {name} -->\n", "<!-- end -->"
        if not (found := re.search(f"{start}((?!<!--).)*{end}", page, re.DOTALL)):
            raise SystemExit(f"the page needs the lines {start.strip()} and, after it, {end}")
        page = f"{page[: found.start()]}{start}\n{text or NOTHING}\n\n{end}{page[found.end() :]}"
    return page


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=record.DOCS, help="default: docs")
    folder = parser.parse_args().folder
    source, page = folder / record.PUBLISHED.name, folder / "performance.md"
    if not (sections := record.read(source)):
        parser.error(f"there are no results; make them with `python -m bench --json {source}`")
    quick = [name for name, section in sections.items() if section["quick"]]
    if quick and folder.resolve() == record.DOCS:
        parser.error(f"{', '.join(quick)} came from a quick run; measure them again")
    parts = tables.parts(sections)
    raced = any(workload in sections for workload in plots.WORKLOADS)
    if raced:
        parts["times"] = f"![The next table as bars](rounds.png)\n\n{parts['times']}"
    page.write_text(filled(page.read_text(), parts))
    if "race" in sections:
        plots.headline(sections, folder / "headline.png")
    if raced:
        plots.rounds(sections, folder / "rounds.png")


if __name__ == "__main__":
    main()
