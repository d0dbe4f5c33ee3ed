"""Rewrites the tables and plots of the published pages from results/performance.json."""

from __future__ import annotations

import argparse
import re

from bench import plots, record, tables

NOTHING = "Not measured."
PAGES = record.ROOT / "docs" / "performance.md", record.ROOT / "bench" / "README.md"


def filled(pages: list[str], parts: dict[str, str]) -> list[str]:
    """Puts each part between its marks, on whichever page has them."""
    pages = list(pages)
    for name, text in parts.items():
        start, end = f"<!-- generated: {name} -->\n", "<!-- end -->"
        for at, page in enumerate(pages):
            if found := re.search(f"{start}((?!<!--).)*{end}", page, re.DOTALL):
                part = f"{start}\n{text or NOTHING}\n\n{end}"
                pages[at] = page[: found.start()] + part + page[found.end() :]
                break
        else:
            raise SystemExit(f"a page needs the lines {start.strip()} and, after it, {end}")
    return pages


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.parse_args()
    if not (sections := record.read(source := record.PUBLISHED)):
        parser.error(f"there are no results; make them with `python -m bench --json {source}`")
    if quick := [name for name, section in sections.items() if section["quick"]]:
        parser.error(f"{', '.join(quick)} came from a quick run; measure them again")
    parts = tables.parts(sections)
    raced = any(workload in sections for workload in plots.WORKLOADS)
    if raced:
        parts["times"] = f"![The next table as bars](results/rounds.png)\n\n{parts['times']}"
    for page, text in zip(PAGES, filled([each.read_text() for each in PAGES], parts), strict=True):
        page.write_text(text)
    if "race" in sections:
        plots.headline(sections, record.IMAGES / "headline.png")
    if raced:
        plots.rounds(sections, record.RESULTS / "rounds.png")


if __name__ == "__main__":
    main()
