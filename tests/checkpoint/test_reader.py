import os
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from aiops.checkpoint import Entry, Part, Reader, datafile, writer
from aiops.errors import BadCheckpoint
from tests.checkpoint import fuzz
from tests.checkpoint.sample import META, PARTS, load, parameter, save, summary, whole
from wire.dtypes import DTYPES


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(fuzz.GOLDEN, tmp_path / "checkpoint")


def refused(folder, match):
    with pytest.raises(BadCheckpoint, match=match) as caught, Reader(folder) as reader:
        reader.verify()
    assert "\n" not in str(caught.value)


def test_format_1_always_opens():
    assert load(fuzz.GOLDEN) == (META, summary(PARTS))


def test_a_checkpoint_written_from_the_docs_opens(tmp_path):
    fuzz.put_together(tmp_path, *fuzz.take_apart(save(tmp_path / "new", PARTS, META)))
    assert load(tmp_path) == (META, summary(PARTS))


@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (300, 1000)])
def test_every_dtype_comes_back_and_safetensors_agrees(tmp_path, shape):
    numbers = np.random.default_rng(0).integers(0, 100, shape[::-1]).T
    tensors = {code: numbers.astype(dtype) for code, dtype in DTYPES.items()}
    parts = [Part(Entry("any", "thing"), extras=tensors), Part(Entry("no", "tensors"))]
    assert load(save(tmp_path, parts))[1] == summary(parts)
    (path,) = tmp_path.glob("*.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        for code, tensor in tensors.items():
            expected = np.stack([tensor.real, tensor.imag], -1) if code == "c128" else tensor
            found = file.get_tensor(f"0.extras.{code}")
            np.testing.assert_array_equal(found, expected, strict=True)


def test_a_large_part_is_cut_and_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 1 << 18)
    monkeypatch.setattr(datafile, "FILE_BYTES", 1 << 20)
    values = np.arange(1 << 20, dtype=np.float32)
    rows = {"values": values, "strided": values[::-1]}
    tracemalloc.start()
    try:
        save(tmp_path, [Part(parameter("w", values), rows, 0, {"step": 3}, {"x": values[:1]})])
        covered = 0
        with Reader(tmp_path) as reader:
            for part in reader.parts():
                assert (part.start, part.meta) == (covered, {"step": 3})
                assert bool(part.extras) == (covered == 0)
                covered += len(part.rows["values"])
                for name, tensor in rows.items():
                    assert np.array_equal(part.rows[name], tensor[part.start : covered])
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    assert covered == values.size
    assert len(list(tmp_path.glob("*.safetensors"))) == 9


def test_headers_that_outgrow_their_room(tmp_path):
    parts = [Part(Entry("x", str(n)), meta={"text": '"' * n}) for n in (1, 10**5, 4 * 10**4) * 2]
    parts.insert(2, whole("w", np.ones(1 << 16)))
    assert load(save(tmp_path, parts))[1] == summary(parts)


@pytest.mark.parametrize("pattern", ["manifest.json", "*.safetensors"])
def test_a_change_anywhere_is_refused_by_the_name_of_the_file(folder, pattern):
    (path,) = folder.glob(pattern)
    raw = path.read_bytes().removesuffix(b"\n")
    for at in {*range(60), *range(0, len(raw), 23), *range(len(raw) - 150, len(raw))}:
        with path.open("r+b") as file:
            file.write(raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :])
        refused(folder, f"{path.name}.*altered")
    for size in (len(raw) - 1, 100, 7, 0):
        path.write_bytes(raw[:size])
        refused(folder, f"{path.name}.*cut")
    path.unlink()
    refused(folder, f"{path.name}.*No such file")
    os.mkfifo(path)
    refused(folder, f"{path.name}.*not a regular file")


def test_what_is_no_checkpoint_of_ours(folder):
    path = folder / "manifest.json"
    refused(folder / "absent", "absent.*No such file")
    refused(path, "a checkpoint is a folder")
    path.write_bytes(path.read_bytes().replace(b'"format":1', b'"format":2'))
    refused(folder, "format 2.*up to 1; upgrade")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("manifest", "files", 0, "name"), "../x.safetensors", "not the name"),
        (("manifest", "files", 0, "name"), "/aiops-0123456789abcdef-00000.safetensors", "not the"),
        (("manifest", "files"), [], "'w' lacks elements 0 to 5"),
        (("manifest", "entries", 0, "spec", "shape"), [7], "'w' lacks elements 6 to 6"),
        (("parts", 0, "start"), 2, "'w' has element 2 twice"),
        (("parts", 0, "start"), 4, "'w' has 6 elements, and a part ends at 7"),
        (("parts", 4, "extras", 0, "shape"), [1 << 40], "limit is"),
        (("parts", 4, "extras", 0, "shape"), [1 << 20], "not those that its parts list"),
        (("parts", 4, "extras", 0, "shape"), [0, 1 << 62], "impossible shape"),
    ],
)
def test_right_checksums_do_not_excuse_wrong_content(tmp_path, place, value, message):
    def edit(node):
        for key in place[:-1]:
            node = node[key]
        node[place[-1]] = value

    fuzz.put_together(tmp_path, *fuzz.take_apart(), edit)
    refused(tmp_path, message)


@settings(max_examples=200)
@given(st.binary(min_size=4, max_size=12))
def test_only_bad_checkpoint_comes_out(data):
    fuzz.read_checkpoint(data)
