"""The wrappers' CUDA branches: following a model, its state and clipping, on a real GPU."""

import warnings

import pytest
import torch

import aiops
from aiops.torch.fingerprints import Fingerprints
from tests.torch import test_clipping as clipping
from tests.torch import test_following as following
from tests.torch import test_state_dicts as state_dicts
from tests.torch.models import assert_same
from tests.torch.scripts import WRAPPERS, Session

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="this torch has no CUDA"),
]
MODES = [aiops.Sync(), aiops.Async(staleness=0), aiops.DiLoCo(3, aiops.SGD(lr=1))]


def compare(client, wrapper, script, *args):
    assert_same(
        script(Session(client, wrapper, "cuda"), *args), script(Session(device="cuda"), *args), 1e-7
    )


def edited_on_the_gpu(run):
    model = run.start(kind="batchnorm")
    run.train(after_step=lambda: model[1].weight.data[:2].neg_())
    return run.train(1)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "change", [following.pruned, following.grown_with_its_state, following.shrunk_through_data]
)
def test_a_changed_model(client, wrapper, change):
    compare(client, wrapper, following.changing, change)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("script", [following.remembering, following.renormed])
def test_buffers_and_max_norm(client, wrapper, script):
    compare(client, wrapper, script)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(
    ("script", "args"),
    [
        (edited_on_the_gpu, ()),
        (state_dicts.with_habit, ("roll back",)),
        (state_dicts.with_habit, ("in place",)),
        (clipping.clipped, ("method", 0.1)),
    ],
)
def test_edits_state_and_clipping(servers, job, mode, script, args):
    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        compare(client, "ServerOptimizer", script, *args)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_checkpoint(client, tmp_path, wrapper):
    (run := Session(client, wrapper, "cuda")).start(kind="batchnorm")
    run.train()
    run.model[1].bias.data.zero_()
    weights = run.weights()
    client.save(tmp_path)
    run.train()
    client.load(tmp_path)
    assert_same(run.weights(), weights, 0)


def test_looking_for_edits_waits_for_the_gpu_once():
    tensors = [
        torch.randn(size, dtype=dtype, device="cuda")
        for size in (3, 100_000, 70_001)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    fingerprints = Fingerprints(tensors, exact=True)
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fingerprints.take()
            assert not fingerprints.changes()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in waits) == 1
    tensors[3][777] += 1
    assert fingerprints.changes() == {3: False}
