"""The reader's fuzz target. With atheris installed: `python -m tests.checkpoint.fuzz`."""

import contextlib
import json
import sys
import tempfile
import zlib
from pathlib import Path

from aiops.checkpoint import Reader
from aiops.errors import BadCheckpoint

GOLDEN = Path(__file__).parent / "format-1"
ODD = [None, True, -1, 0, 1, 2, 7, 1 << 40, 1 << 70, 0.5, 1e999, "", "\ud800", "../x", "c128"]
ODD += ["table", "parameter", "values", "ids", [], {}, [0, 1 << 62], [1] * 70, [[]], [0, 2], [{}]]


def take_apart(folder=GOLDEN):
    """A checkpoint of one file as its JSON and its data. Written from the docs alone."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    raw = (folder / manifest["files"][0]["name"]).read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    parts = [json.loads(text) for text in header.pop("__metadata__").values()]
    for key in ("aiops", "format", "crc32"):
        del manifest[key]
    return {"manifest": manifest, "tensors": header, "parts": parts}, raw[end:]


def put_together(folder, tree, data, edit=lambda _: None):
    """With checksums that are right, whatever `edit` does to the JSON."""
    name, original = tree["manifest"]["files"][0]["name"], dict(tree["manifest"]["files"][0])
    manifest, tensors, parts = tree.values()
    file = manifest["files"][0]
    edit(tree)
    records = {str(number): json.dumps(part) for number, part in enumerate(parts)}
    text = json.dumps({"__metadata__": records, **tensors}).encode()
    header = len(text).to_bytes(8, "little") + text
    (folder / name).write_bytes(header + data)
    for key, value in (("size", len(header + data)), ("crc32", zlib.crc32(header))):
        if file.get(key) == original[key]:
            file[key] = value
    body = json.dumps(manifest)[1:].encode()
    opening = b'{"aiops":"checkpoint","format":1,"crc32":"%08x",' % zlib.crc32(body)
    (folder / "manifest.json").write_bytes(opening + body)
    return folder / name


def places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def read_checkpoint(data: bytes) -> None:
    """Each four bytes are one edit: of the JSON, under its checksums, or of a file's bytes."""
    edits = [
        (data[at] % 8, int.from_bytes(data[at + 1 : at + 3]), data[at + 3])
        for at in range(0, min(len(data), 64) - 3, 4)
    ]

    def edit_json(tree):
        for kind, where, what in edits:
            if kind < 6 and (found := [each for part in tree.values() for each in places(part)]):
                node, key = found[where % len(found)]
                if kind == 5:
                    del node[key]
                else:
                    node[key] = json.loads(json.dumps(ODD[what % len(ODD)]))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = put_together(folder, *take_apart(), edit_json), folder / "manifest.json"
        for kind, where, what in edits:
            if kind >= 6:
                raw = paths[what % 2].read_bytes()
                at = where % (len(raw) + 1)
                tail = bytes([what]) + raw[at + 1 :] if kind == 6 else b""
                paths[what % 2].write_bytes(raw[:at] + tail)
        with contextlib.suppress(BadCheckpoint), Reader(folder) as reader:
            reader.verify()


if __name__ == "__main__":
    import atheris

    atheris.instrument_all()
    atheris.Setup(sys.argv, read_checkpoint)
    atheris.Fuzz()
