"""Reads a user's text file, whichever way it was saved."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

from aiops.errors import InvalidArgument

BYTES_MAX = 8 << 20
# UTF-32 first: its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_HINT = "save it as UTF-8, or name its encoding with --encoding"


@dataclass(frozen=True)
class Text:
    content: str
    origin: str  # For the user: where it is from, and what was assumed.


def manual() -> Text:
    """Its topics overlap, and a paragraph that came twice would leak into the held-out part."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InvalidArgument("this Python has no pydoc_data; name a text file") from None
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    return Text("\n\n".join(paragraphs), "Python's reference manual")


def read(path: Path, encoding: str | None = None) -> Text:
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(BYTES_MAX)
            whole = not file.read(1)
    except OSError as error:
        raise InvalidArgument(f"cannot read {name}: {error.strerror}") from None
    encoding = encoding or _guess(data, whole)
    try:
        content = _decode(data, encoding, whole)
    except LookupError:
        raise InvalidArgument(f"{encoding!r} is not a known text encoding") from None
    except UnicodeError as error:
        raise InvalidArgument(f"{name} is not {encoding} text ({error}); {_HINT}") from None
    if control := _CONTROL.search(content):
        raise InvalidArgument(
            f"{name} is not plain text: read as {encoding}, it holds the control character "
            f"{control[0]!r}; if it is a document or an archive, extract its text, or else {_HINT}"
        )
    extent = "" if whole else f", its first {BYTES_MAX >> 20} MiB"
    return Text(content, f"{name} ({encoding}{extent})")


def _decode(data: bytes, encoding: str, whole: bool) -> str:
    "".encode(encoding)  # Refuses codecs that are not for text, such as "zip".
    return codecs.getincrementaldecoder(encoding)().decode(data, final=whole)


def _guess(data: bytes, whole: bool) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in its spaces and line ends, which have a zero on one side.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(len(data) // 50, 5 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        _decode(data, "utf-8", whole)
    except UnicodeError:
        # Western text has an accent here and there. Other scripts' old encodings, and UTF-8 with
        # one damaged byte, have such bytes in runs, and would silently be misread.
        runs = re.findall(rb"[\x80-\xff]+", data)
        if sum(map(len, runs)) < 1.5 * len(runs):
            return "latin-1" if re.search(rb"[\x81\x8d\x8f\x90\x9d]", data) else "windows-1252"
    return "utf-8"
