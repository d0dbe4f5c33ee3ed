"""The comparison that tells which gradients on a GPU have changed since they were sent."""

import pytest
import torch

from aiops.torch import early

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])


def equal_pairs(device):
    generator, pairs = torch.Generator().manual_seed(0), {}
    for dtype in (torch.float32, torch.bfloat16):
        for shape in [(), (0,), (3,), (4, 5, 3, 3), (3000,), *[(900,)] * 10]:
            sent = torch.randn(shape, generator=generator).to(device, dtype)
            layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
            pairs[len(pairs)] = sent, sent.clone(memory_format=layout)
    return pairs


def test_a_change_of_one_bit_is_found_in_any_tensor(device, monkeypatch):
    monkeypatch.setattr(early, "_JOINED_BYTES_MAX", 4 << 10)
    monkeypatch.setattr(early, "_COMPARED_BYTES_MAX", 16 << 10)
    pairs = equal_pairs(device)
    for sent, now in pairs.values():
        if sent.numel() > 1:
            sent[(0,) * sent.ndim] = now[(0,) * now.ndim] = torch.nan
    assert early.differing(pairs) == []
    for key, (sent, now) in pairs.items():
        if sent.numel():
            last = (-1,) * sent.ndim
            sent[last], now[last] = 0.0, -0.0
            assert early.differing(pairs) == [key]
            now[last] = 0.0


def test_small_tensors_are_compared_together(device, monkeypatch):
    pairs = {key: (torch.ones(5, device=device), torch.ones(5, device=device)) for key in range(99)}
    compared, bits = [], early.bits
    monkeypatch.setattr(early, "bits", lambda each: compared.append(len(each)) or bits(each))
    assert early.differing(pairs) == []
    assert compared == [5 * 99] * 2
