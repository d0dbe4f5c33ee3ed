"""Reads the text that the demo learns from: a user's file, or Python's reference manual."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from aiops.errors import InvalidArgument

CHARACTERS_MAX = 8_000_000
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_HINT = "save it as UTF-8, or name its encoding, as in --encoding utf-16 or --encoding cp1252"


@dataclass(frozen=True)
class Text:
    """A text to learn from, with a description of its source."""

    content: str
    origin: str  # Where it is from, in words for the user.


def manual() -> Text:
    """Returns Python's reference manual, with each paragraph once.

    Its topics overlap, and a repeated paragraph could be both trained on and held out.
    """
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InvalidArgument("this Python has no pydoc_data; name a text file") from None
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    return Text("\n\n".join(paragraphs), "Python's reference manual")


def read(path: Path, encoding: str | None = None) -> Text:
    """Reads a text file in `encoding`, or else in UTF-8 with or without a byte order mark."""
    name, shown = repr(str(path)), encoding or "UTF-8"
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            content = file.read(CHARACTERS_MAX + 1)
    except OSError as error:
        raise InvalidArgument(f"cannot read {name}: {error.strerror}") from None
    except LookupError:
        raise InvalidArgument(f"--encoding {encoding!r} is not a known text encoding") from None
    except UnicodeError:
        raise InvalidArgument(f"{name} is not {shown} text; {_HINT}") from None
    if control := _CONTROL.search(content):
        raise InvalidArgument(
            f"{name} is not plain text: read as {shown}, it has the control character "
            f"{control[0]!r}; if it is a document or an archive, extract its text, or else {_HINT}"
        )
    if len(content) > CHARACTERS_MAX:
        return Text(content[:-1], f"the first {CHARACTERS_MAX:,} characters of {name}")
    return Text(content, name)
