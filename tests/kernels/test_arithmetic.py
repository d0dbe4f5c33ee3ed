import numpy as np
import pytest

import aiops
from aiops.kernels import arithmetic, rules
from tests.kernels.reference import CASES, Reference
from wire import BFLOAT16

halves = pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)


@halves
def test_every_16_bit_value_widens_exactly(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = rules.widen(values, np.empty(len(values), "f4"))
    assert np.array_equal(wide, values.astype("f4"), equal_nan=True)


@halves
def test_narrowing_rounds_to_nearest_even_at_every_boundary(dtype):
    exact = np.arange(1 << 15, dtype=np.uint16).view(dtype).astype("f4")
    exact = exact[np.isfinite(exact)]
    ties = (exact[:-1] / 2 + exact[1:] / 2).astype("f4")
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([values, -values])
    narrow = rules.narrow(values, np.empty(len(values), dtype))
    assert narrow.tobytes() == values.astype(dtype).tobytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_is_found_anywhere(bad):
    for position in range(150):
        values = np.full(150, np.finfo("f4").max)
        assert arithmetic.all_finite(values)
        values[position] = bad
        assert not arithmetic.all_finite(values)


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_an_update_matches_numpy_with_the_same_bits_however_it_is_cut(kind, options):
    optimizer, rng = getattr(aiops, kind)(**options), np.random.default_rng(0)
    start, grads = rng.normal(size=1001).astype("f4"), rng.random((5, 1001), "f4") + 1
    reference, results = Reference(optimizer, start), []
    for grad in grads:
        reference.step(grad.astype("f8") / 3)
    for width in (1001, 143, 7, 1):
        weights, starts = start.copy(), np.arange(0, 1001, width)
        initial = rules.initial_state(optimizer)
        state = [np.full(1001 if slot else 0, initial, "f4") for slot in rules.slots(optimizer)]
        for step, grad in enumerate(grads, 1):
            rule = rules.rule(optimizer, start.dtype, step, 3, sparse=False)
            assert arithmetic.update(*rule, grad, weights, *state, starts, width)
        results.append(weights.tobytes())
    np.testing.assert_allclose(weights, reference.weights, atol=1e-5)
    assert len(set(results)) == 1
