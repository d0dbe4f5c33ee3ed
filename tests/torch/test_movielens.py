"""The MovieLens example, on made-up ratings in its formats."""

import sys

import numpy as np
import pytest

from examples import movielens


def test_two_trainers_do_as_well_as_one_process(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    tastes, traits = rng.normal(size=(2, 40, 2))
    users, movies = rng.integers(40, size=(2, 2276))  # The last batch has one, for two trainers.
    stars = np.clip(np.round(6 + 2 * (tastes[users] * traits[movies]).sum(1)), 1, 10) / 2
    lines = [f"{u << 40}::{m}::{s}::0\n" for u, m, s in zip(users, movies, stars, strict=True)]
    (tmp_path / "ratings.dat").write_text("".join(lines))
    monkeypatch.setattr(sys, "argv", ["movielens.py", str(tmp_path / "ratings.dat")])
    movielens.main()
    output = capsys.readouterr().out
    mean, alone, together = (float(line.split()[-1]) for line in output.splitlines()[1:])
    assert together < mean / 2
    assert together == pytest.approx(alone, rel=0.1)


@pytest.mark.parametrize(
    "text",
    [
        "7\t31\t2.5\t99\n8\t12\t4\t99\n",
        "7::31::2.5::99\n8::12::4::99",
        "userId,movieId,rating,timestamp\r\n7,31,2.5,99\r\n8,12,4.0,99\r\n",
        '\ufeff\n"Rating";"Movie ID";"User ID"\n2.5; 31; 7\n;;\n4;12;8\n',
        "7.0,31.0,2.5E+00\n8.0,12.00,4\n",
        "7;31;2,5\n8;12;4\n",
        "7,0;31,0;2,5\n8,0;12,0;4,0\n",
        "7\t31\t2,5\n\n8\t12\t4\n",
        '7,31,"2,5"\n8,12,4\n',
        "Ratings of May\n\nuser_id,item_id,rating,votes\n7,31,2.5,1\n8,12,4,5\n",
    ],
)
def test_each_format_gives_the_same_ratings(tmp_path, text):
    (path := tmp_path / "ratings").write_bytes(text.encode())
    assert [each.tolist() for each in movielens.read(path)] == [[7, 8], [31, 12], [2.5, 4]]


def test_large_ids_stay_exact(tmp_path):
    (path := tmp_path / "ratings").write_text(f"{2**53 + 1}.0;{2**64 - 1};1\n1.0;{2**63 - 1};1\n")
    users, movies, _ = movielens.read(path)
    assert (users.tolist(), movies.tolist()) == ([2**53 + 1, 1], [-1, 2**63 - 1])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"userId,movieId,rating\n", "no ratings"),
        (b"movieId,title,genres\n1,Heat,Action\n", "line 1 "),
        (b"7,31,2,99\n8,12,nan,99\n", "line 2 "),
        (b"7,31,2,99\n8,12,3,5,99\n", "line 2, saw 5.*decimal comma"),
        (b"", "no ratings"),
        (b"7 31 2\n", "line 1 .*between them"),
        (b"7,31,2,5\n8,12,4\n", "line 1 .*2,5.*one rating or two columns"),
        (b"\n7;31;2\n\n1.000;12;4\n", "line 4 .*user is '1.000'.*thousands"),
        (b"7;1,5;2\n", "movie is '1,5'.*whole number"),
        (b"9,0072E+15;31;2\n", "lost digits"),
        (b"18446744073709551616,31,2\n", "64 bits"),
        (b"7::31::5.5\n", "rating is '5.5'.*0 to 5"),
        (b"7,31,2,99\n8,12", "line 2 "),
        (b"PK\x03\x04\xff\xfe", "cannot read"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, data, words):
    (path := tmp_path / "ratings").write_bytes(data)
    with pytest.raises(SystemExit, match=words):
        movielens.read(path)
