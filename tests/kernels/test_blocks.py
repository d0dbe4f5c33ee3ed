"""The kernel that updates a bucket, against the one for a single array."""

import numpy as np
import pytest

from aiops import Adam
from aiops.kernels import arithmetic, blocks, rules

SIZES = [1, 15, 16, 17, 255, 256, 257, 1001]
OPTIMIZER = Adam(lr=0.1)


def addresses(rows):
    return np.array([[0 if a is None else a.ctypes.data for a in row] for row in rows], np.int64)


class Bucket:
    def __init__(self, dtype):
        self.dtype, self.random = np.dtype(dtype), np.random.default_rng(0)
        self.weights, self.steps = self.arrays(), np.zeros((len(SIZES), 1), np.int64)
        self.first, self.second = ([np.zeros(n, dtype) for n in SIZES] for _ in range(2))

    def arrays(self):
        return [self.random.normal(size=n).astype(self.dtype) for n in SIZES]

    def update(self, gradients, scales, targets):
        columns = self.weights, self.weights, self.first, self.second, [None] * len(SIZES)
        table = np.vstack([SIZES, addresses([*columns, self.steps])]).T.copy()
        sources, outcomes, step = addresses(gradients), np.zeros(len(SIZES) + 1, np.int64), 1
        rest = addresses(targets), np.array(scales), np.empty(max(SIZES), self.dtype), outcomes
        while step:
            rule = rules.rule(OPTIMIZER, self.dtype, step, 2, sparse=False)
            step = blocks.update_blocks(*rule, step, blocks.WIDE, table, sources, *rest)
        return outcomes[:-1].tolist(), sources == blocks.SPOILED

    def update_singly(self, gradients, scales):
        for block, size in enumerate(SIZES):
            pairs = [(each[block], scale) for each, scale in zip(gradients, scales, strict=True)]
            parts = [g / scale for g, scale in pairs if g is not None and np.isfinite(g).all()]
            if parts:
                self.steps[block] += 1
                rule = rules.rule(OPTIMIZER, self.dtype, self.steps.item(block), 2, sparse=False)
                arrays = self.weights[block], self.first[block], self.second[block], parts[0][:0]
                arithmetic.update(*rule, sum(parts), *arrays, np.zeros(1, np.int64), size)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("scales", [[1.0], [3.0], [1.0, 0.7, 1024.0]])
def test_a_bucket_gets_the_bits_of_its_blocks_updated_singly(dtype, scales):
    together, singly = Bucket(dtype), Bucket(dtype)
    for step in range(8):
        gradients = [together.arrays() for _ in scales]
        gradients[step % len(scales)][step][-1] = np.inf
        for each in gradients:
            each[step - 3] = None
        offset = step * 9 % 64
        rooms = [[np.zeros(w.nbytes + 128, np.uint8) for w in together.weights] for _ in range(2)]
        targets = [[room[offset:] for room in row] for row in rooms]
        targets[0][2] = None
        outcomes, spoiled = together.update(gradients, scales, targets)
        singly.update_singly(gradients, scales)
        assert np.argwhere(spoiled).tolist() == [[step % len(scales), step]]
        assert outcomes[step - 3] == blocks.NOT_SENT
        assert together.steps.tolist() == singly.steps.tolist()
        for block, weights in enumerate(singly.weights):
            assert together.weights[block].tobytes() == weights.tobytes()
            for row, wanted in zip(rooms, targets, strict=True):
                expected = np.zeros_like(row[block])
                if outcomes[block] == blocks.APPLIED and wanted[block] is not None:
                    expected[offset : offset + weights.nbytes] = weights.view(np.uint8)
                assert row[block].tobytes() == expected.tobytes()
