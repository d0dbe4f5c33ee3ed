"""The JSON file of results. Each section has its own account of where and when it was measured."""

from __future__ import annotations

import datetime
import json
import re
from pathlib import Path
from typing import Any

from bench import machine, turns

ROOT = Path(__file__).resolve().parent.parent
RESULTS, IMAGES = ROOT / "bench" / "results", ROOT / "docs" / "images"
PUBLISHED = RESULTS / "performance.json"
Sections = dict[str, dict[str, Any]]


def read(path: Path) -> Sections:
    return dict(json.loads(path.read_text())) if path.exists() else {}


def unfit(path: Path) -> str | None:
    """Why this run cannot go there, to be said before it starts."""
    if not path.parent.is_dir():
        return f"there is no folder {path.parent}"
    if turns.is_quick() and path.resolve() == PUBLISHED:
        return "a quick or dry run measures nothing; give it another file"
    return None


def section(results: dict[str, Any], **about: Any) -> dict[str, Any]:
    return {
        "date": datetime.date.today().isoformat(),
        "quick": turns.is_quick(),
        "machine": machine.describe() | about,
        "results": results,
    }


def merge(path: Path, sections: Sections) -> None:
    text = json.dumps(read(path) | sections, indent=1)
    text = re.sub(r"\[[\d\s.,e+-]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    draft = path.with_name(path.name + ".part")
    draft.write_text(text + "\n")
    draft.replace(path)
