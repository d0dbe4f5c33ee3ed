import gzip
import re
import sys

import pytest
import torch

from examples import dlrm

ROWS = [
    ["1", "3", "", "-1", *["0"] * 10, "68fd1e64", "", *["05db9164"] * 23, ""],
    ["0", *[""] * 13, "68fd1e64", *["x"] * 25],
]


def written(folder, text, name="clicks.txt"):
    (path := folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def lines(rows, delimiter="\t", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def test_it_learns_as_one_process_does(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dlrm.py", "--lines", "20481"])
    dlrm.main()
    alone, on_servers = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert alone > 0.65
    assert on_servers == pytest.approx(alone, abs=0.03)


def test_auc_counts_pairs_and_half_of_the_ties():
    labels, scores = torch.tensor([1, 0, 1, 0, 0]), torch.tensor([0.9, 0.1, 0.5, 0.5, 0.7])
    assert dlrm.auc(labels, scores) == 4.5 / 6


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff" + lines(ROWS, end="\r\n") + "\r\n"),
        ("a.csv", lines([dlrm.NUMBERED, *ROWS], ";")),
        ("a.gz", gzip.compress(lines(ROWS).encode())),
        ("a.csv", lines([["Id", *dlrm.COLUMNS[::-1]], *(["7", *row[::-1]] for row in ROWS)], ", ")),
    ],
    ids=["from Windows", "from pandas", "gzipped", "with a header"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    clean, other = (
        dlrm.read(written(tmp_path, *each), 9) for each in [[lines(ROWS)], (content, name)]
    )
    assert all(map(torch.equal, clean, other))
    assert clean.labels.tolist() == [1, 0]
    assert clean.numbers[0, :3].tolist() == pytest.approx([1.386294, 0, 0])
    assert clean.ids[0, 0] == clean.ids[1, 0] != clean.ids[0, 1] == dlrm.MISSING


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lines([ROWS[0], ROWS[1][1:]]), "line 2 .* has 39 cells, and needs 40"),
        (lines([["2", *ROWS[0][1:]]]), "line 1 .* a label of 0 or 1"),
        (lines([["1", "nan", *ROWS[0][2:]]]), "line 1 .* 13 numbers"),
        (lines([["1", "1.382", *ROWS[0][2:]]], ";"), "line 1 .* thousands or decimals"),
        (lines(ROWS).encode("utf-16"), "in UTF-8"),
    ],
    ids=["short", "label", "nan", "thousands", "UTF-16"],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, words):
    with pytest.raises(SystemExit, match=words):
        dlrm.read(written(tmp_path, content), 9)
