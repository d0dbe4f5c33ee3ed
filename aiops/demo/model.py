"""The demo's model: it embeds the last few tokens, and predicts the next through a hidden layer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from aiops.protocol.rows import SelectedRows
from wire import Array

CONTEXT, EMBEDDING, HIDDEN = 3, 48, 192
_EVALUATION_BATCH = 1024


def initial_weights(unigram: Array) -> dict[str, Array]:
    """Returns weights with which the untrained model predicts the unigram distribution."""
    rng, inputs = np.random.default_rng(0), CONTEXT * EMBEDDING
    weights = {
        "embedding": rng.normal(0, 0.1, (len(unigram), EMBEDDING)),
        "hidden.weight": rng.normal(0, inputs**-0.5, (inputs, HIDDEN)),
        "hidden.bias": np.zeros(HIDDEN),
        "output.weight": np.zeros((HIDDEN, len(unigram))),
        "output.bias": unigram,
    }
    return {name: array.astype(np.float32) for name, array in weights.items()}


class Pass:
    """Runs the forward pass over a batch of examples, and keeps what `backward()` needs."""

    def __init__(self, weights: dict[str, Array], examples: Array) -> None:
        self._weights, self._context = weights, examples[:, :-1]
        self._targets = np.arange(len(examples)), examples[:, -1]
        self._inputs = weights["embedding"][self._context].reshape(len(examples), -1)
        self._hidden = np.tanh(self._inputs @ weights["hidden.weight"] + weights["hidden.bias"])
        logits = self._hidden @ weights["output.weight"] + weights["output.bias"]
        logits -= logits.max(axis=1, keepdims=True)
        right = logits[self._targets]
        self._odds = np.exp(logits, out=logits)
        self._totals = self._odds.sum(axis=1, keepdims=True)
        self.loss = float((np.log(self._totals[:, 0]) - right).mean())

    def backward(self) -> Iterator[tuple[str, Array | SelectedRows]]:
        """Yields each gradient of the loss as soon as it has been computed."""
        batch = len(self._inputs)
        d_logits = self._odds / (self._totals * batch)
        d_logits[self._targets] -= 1 / batch
        yield "output.weight", self._hidden.T @ d_logits
        yield "output.bias", d_logits.sum(axis=0)
        d_hidden = (d_logits @ self._weights["output.weight"].T) * (1 - self._hidden**2)
        yield "hidden.weight", self._inputs.T @ d_hidden
        yield "hidden.bias", d_hidden.sum(axis=0)
        d_inputs = d_hidden @ self._weights["hidden.weight"].T
        yield "embedding", SelectedRows(self._context.ravel(), d_inputs.reshape(-1, EMBEDDING))


def perplexity(weights: dict[str, Array], examples: Array) -> float:
    batches = np.split(examples, range(_EVALUATION_BATCH, len(examples), _EVALUATION_BATCH))
    total = sum(Pass(weights, batch).loss * len(batch) for batch in batches)
    return float(np.exp(total / len(examples)))
