import re
import subprocess
import sys

import numpy as np
import pytest

import aiops
from aiops import cli
from aiops.demo import corpus, model, text
from tests.launch import borrowing

WESTERN = "Le café où l'élève naïve a déjà dîné.\nIl y fait très chaud, même à Noël.\n" * 40


def demo(*args):
    command = [sys.executable, "-m", "aiops", "demo", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.fixture
def quick_demo(servers, monkeypatch, capfd):
    """Runs it in this process, on a shared server, and gives its output."""
    borrowing.lend(monkeypatch, "aiops.demo.command", servers)

    def run(*args):
        status = cli.main(["demo", "--servers", "1", *map(str, args)])
        output, errors = capfd.readouterr()
        assert (status, errors) == (0, "")
        return output

    return run


def perplexities(output):
    found = re.search(r"perplexity: ([\d.]+) \(unigram baseline: ([\d.]+)\)", output)
    return float(found[1]), float(found[2])


@pytest.mark.timeout(200)
def test_the_default_run_beats_the_unigram_baseline():
    done = demo()
    assert (done.returncode, done.stderr) == (0, "")
    ours, baseline = perplexities(done.stdout)
    assert ours < baseline / 2
    assert re.search(r"(?s)100%.*tokens/s.*hidden: \d+%", done.stdout)


def test_a_users_file_with_three_trainers_equals_one(tmp_path, quick_demo):
    path = tmp_path / "[bold] my text.txt"
    path.write_text(text.manual().content[:9000], encoding="utf-16")
    outputs = [quick_demo(path, "--encoding", "utf-16", "--trainers", count) for count in (1, 3)]
    assert "[bold] my text.txt" in outputs[0]
    (one, baseline), (three, _) = map(perplexities, outputs)
    assert three == pytest.approx(one, rel=0.05)
    assert three < baseline


@pytest.mark.parametrize(
    "options", ["async --compression fp16", "geo", "diloco --compression int8"]
)
def test_the_other_modes_learn_too(tmp_path, quick_demo, options):
    (tmp_path / "text").write_text(text.manual().content[:20_000], encoding="utf-8")
    ours, baseline = perplexities(quick_demo(tmp_path / "text", "--mode", *options.split()))
    assert ours < baseline


def test_a_mistake_prints_one_line(tmp_path):
    done = demo(tmp_path / "absent")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "No such file" in done.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("saved_as", "named"),
    [
        *((encoding, None) for encoding in ("utf-8", "utf-8-sig")),
        *((encoding, encoding) for encoding in ("utf-16", "utf-16-be", "cp1252")),
        ("utf-8-sig", "utf-8"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved_as, named, newline):
    (tmp_path / "text").write_bytes(WESTERN.replace("\n", newline).encode(saved_as))
    tokens = corpus.tokenize(text.read(tmp_path / "text", named).content)
    assert tokens[:6] == ["le", "café", "où", "l", "'", "élève"]
    assert tokens == corpus.tokenize(WESTERN)


@pytest.mark.parametrize(
    ("content", "tokens"),
    [
        ("Привет, МИР", ["привет", ",", "мир"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("你好abc世界。", ["你", "好", "abc", "世", "界", "。"]),
        ("cafe\u0301 soft\u00adware", ["café", "software"]),
    ],
)
def test_other_scripts(content, tokens):
    assert corpus.tokenize(content) == tokens


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("Съешь ещё этих булок. ".encode("cp1251") * 500, "--encoding"),
        ("吾輩は猫である。".encode("shift_jis") * 500, "--encoding"),
        (WESTERN.encode("cp1252"), "not UTF-8 .*--encoding"),
        (WESTERN.encode("utf-16"), "not UTF-8 .*--encoding"),
        ("plain words ".encode("utf-16-le") * 600, "not plain text.*--encoding"),
        (WESTERN.encode() + b"\xff", "not UTF-8"),
        (np.random.default_rng(0).bytes(5000), "--encoding"),
        (b"PK\3\4" + b"word " * 2000, "not plain text"),
        (b"", "0 words"),
        (" ".join(map(str, range(2000))).encode(), "repeats"),
    ],
    ids=range(10),
)
def test_what_cannot_be_used_gets_a_message(tmp_path, data, words):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(aiops.InvalidArgument, match=words):
        corpus.build(text.read(tmp_path / "text"))


def test_a_named_encoding_is_used(tmp_path):
    (tmp_path / "text").write_bytes("Съешь".encode("cp1251"))
    assert text.read(tmp_path / "text", "cp1251").content == "Съешь"
    with pytest.raises(aiops.InvalidArgument, match="'zip' is not a known text encoding"):
        text.read(tmp_path / "text", "zip")


def test_only_the_start_of_a_long_text_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHARACTERS_MAX", 7)
    (tmp_path / "text").write_text(WESTERN, encoding="utf-8")
    found = text.read(tmp_path / "text")
    assert found.content == "Le café"
    assert found.origin.startswith("the first 7 characters of")


def test_backward_matches_finite_differences():
    rng = np.random.default_rng(0)
    start = model.initial_weights(np.zeros(7))
    weights = {name: rng.normal(0, 0.1, array.shape) for name, array in start.items()}
    examples = rng.integers(0, 7, (5, model.CONTEXT + 1))
    for name, grad in model.Pass(weights, examples).backward():
        direction = rng.normal(size=weights[name].shape) * 1e-6
        up, down = (
            model.Pass({**weights, name: weights[name] + sign * direction}, examples).loss
            for sign in (1, -1)
        )
        sparse = isinstance(grad, aiops.SelectedRows)
        slope = (grad.values * direction[grad.rows] if sparse else grad * direction).sum()
        assert slope == pytest.approx((up - down) / 2, rel=1e-4)
