"""Turns text into examples: a few tokens, and the one that follows them."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np

from aiops.demo.model import CONTEXT
from aiops.demo.text import Text
from aiops.errors import InvalidArgument
from wire import Array

VOCABULARY_MAX = 2000
TOKENS_MIN = 1000
_PASSAGE_TOKENS = 50  # Every tenth passage is held out.
# Scripts without spaces between words, where each character is a token.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


@dataclass(frozen=True)
class Corpus:
    """A text as examples of token ids, split into those to train on and those to test on."""

    train: Array  # One example in each row, with the token to predict last.
    held_out: Array
    vocabulary: int

    def unigram(self) -> Array:
        """Returns the log-probability of each token, whatever came before it."""
        counts = np.bincount(self.train[:, -1], minlength=self.vocabulary) + 1
        log_probabilities: Array = np.log(counts / counts.sum())
        return log_probabilities

    def unigram_perplexity(self) -> float:
        return float(np.exp(-self.unigram()[self.held_out[:, -1]].mean()))


def tokenize(content: str) -> list[str]:
    """Splits text into lower-case words and single signs."""
    # The letters are listed, because a regex's \w would cut words at their combining marks.
    content = unicodedata.normalize("NFKC", content).casefold()
    characters = set(content)
    invisible = {ord(c): None for c in characters if unicodedata.category(c) == "Cf" or c == "\x1a"}
    letters = "".join(
        c
        for c in characters
        if unicodedata.category(c)[0] in "LMN" and not unicodedata.name(c, "").startswith(_UNSPACED)
    )
    return re.findall(f"[_{re.escape(letters)}]+|\\S", content.translate(invisible))


def build(text: Text) -> Corpus:
    tokens = tokenize(text.content)
    if len(tokens) < TOKENS_MIN:
        raise InvalidArgument(
            f"{text.origin} has {len(tokens)} words and signs, and the demo needs at least "
            f"{TOKENS_MIN}; name a longer text, or none"
        )
    held_out = np.arange(len(tokens)) // _PASSAGE_TOKENS % 10 == 9
    counts = Counter(token for token, held in zip(tokens, held_out, strict=True) if not held)
    common = [token for token, count in counts.most_common(VOCABULARY_MAX - 1) if count > 1]
    if len(common) < 2:
        raise InvalidArgument(f"{text.origin} repeats fewer than 2 words; name a natural text")
    ids = {token: id for id, token in enumerate(common, 1)}  # 0 stands for all the others.
    sequence = np.array([0] * CONTEXT + [ids.get(token, 0) for token in tokens], np.int32)
    examples = np.lib.stride_tricks.sliding_window_view(sequence, CONTEXT + 1)
    return Corpus(examples[~held_out], examples[held_out], len(ids) + 1)
