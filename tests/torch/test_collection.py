"""`EmbeddingBagCollection`, against an `nn.EmbeddingBag` for each feature."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiops
import aiops.torch
from aiops.torch import EmbeddingBag, EmbeddingBagCollection, pooling

HEIGHT, SAMPLES, PADDING = 30, 40, 3
IDS = torch.arange(HEIGHT) * 0x5851F42D4C957F2D
DIMS = {"narrow": 3, "wide": 260, "shared": 12}
# Each feature's table and settings.
FEATURES = {
    "items": ("wide", {"mode": "mean"}),
    "a": ("shared", {"mode": "sum", "padding_idx": PADDING}),
    "weighted": ("narrow", {"mode": "sum", "padding_idx": PADDING}),
    "b": ("shared", {"mode": "mean", "padding_idx": PADDING}),
}
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class Pair:
    """A collection, and torch's modules with the same first rows."""

    def __init__(self, client, features=FEATURES, **shared):
        self.client, ours, self.theirs, self.weights = client, {}, {}, {}
        for key, (name, options) in features.items():
            own = {**options, **shared}
            if "padding_idx" in own:
                own["padding_idx"] = int(IDS[PADDING])
            sgd, init = aiops.SGD(lr=0.1), aiops.Normal(1.0)
            ours[key] = EmbeddingBag(name, DIMS[name], sgd, init=init, client=client, **own)
            self.theirs[key] = nn.EmbeddingBag(HEIGHT, DIMS[name], **options)
            self.theirs[key].weight = self.weights.setdefault(name, nn.Parameter(self.rows(name)))
        self.features = EmbeddingBagCollection(ours)
        self.optimizer = torch.optim.SGD(self.weights.values(), lr=0.1)

    def rows(self, name):
        return torch.from_numpy(self.client.pull_rows(name, IDS))

    def expected(self, batch):
        return torch.cat([bag(*batch[key]) for key, bag in self.theirs.items()], 1)

    def step_and_compare(self):
        aiops.torch.step(client=self.client)
        self.client.flush()
        self.optimizer.step()
        self.optimizer.zero_grad()
        for name, weight in self.weights.items():
            torch.testing.assert_close(self.rows(name), weight.data, atol=1e-5, rtol=1e-5)


def make_batch(seed, features=FEATURES, samples=SAMPLES):
    """Row numbers, offsets and perhaps weights. Some bags are empty."""
    generator, batch = torch.Generator().manual_seed(seed), {}
    for key in features:
        lengths = torch.randint(4, (samples,), generator=generator)
        rows = torch.randint(HEIGHT, (int(lengths.sum()),), generator=generator)
        batch[key] = rows, lengths.cumsum(0) - lengths
        if key == "weighted":
            batch[key] += (torch.rand(len(rows), generator=generator, requires_grad=True),)
    return batch


def with_ids(batch, device="cpu"):
    return {
        key: tuple(each.to(device) for each in (IDS[rows], *rest))
        for key, (rows, *rest) in batch.items()
    }


def keyed(batch, weights=None, **changes):
    """Has the methods of a KeyedJaggedTensor."""
    ends = [torch.tensor([len(rows)]) for rows, *_ in batch.values()]
    lengths = [each[1].diff(append=end) for each, end in zip(batch.values(), ends, strict=True)]
    values = IDS[torch.cat([rows for rows, *_ in batch.values()])]
    found = {"keys": [*batch], "values": values, "lengths": torch.cat(lengths).int()}
    found |= {"weights_or_none": weights, **changes}
    return SimpleNamespace(**{name: (lambda value=value: value) for name, value in found.items()})


def loss_of(pooled):
    return (pooled.cpu().float() * torch.linspace(-1, 2, pooled.shape[1])).sin().sum()


@pytest.mark.parametrize(
    "where", ["host", "as on a GPU", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])]
)
@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Sync(eager=True), aiops.Async()], ids=str)
def test_outputs_and_gradients_equal_torch(servers, job, monkeypatch, mode, where):
    if where == "as on a GPU":
        monkeypatch.setattr(pooling, "pools_on_host", lambda _: False)
    device = "cuda" if where == "cuda" else "cpu"
    with aiops.connect_blocking(servers[:2], job=job, mode=mode, timeout=30) as client:
        pair = Pair(client)
        for step, samples in enumerate([SAMPLES, 1, 0, SAMPLES]):
            ours, theirs = (make_batch(step, samples=samples) for _ in range(2))
            pooled = pair.features(with_ids(ours, device))
            assert (pooled.keys(), pooled.length_per_key()) == ([*FEATURES], [260, 12, 3, 12])
            assert pooled.values().device.type == device
            loss_of(pooled.values()).backward()
            if samples:
                torch.testing.assert_close(pooled.values().cpu(), expected := pair.expected(theirs))
                torch.testing.assert_close(pooled["weighted"].cpu(), expected[:, 272:275])
                loss_of(expected).backward()
                torch.testing.assert_close(ours["weighted"][2].grad, theirs["weighted"][2].grad)
            pair.step_and_compare()
        assert [client.delete_rows("shared", IDS[[row]]) for row in (0, PADDING)] == [1, 0]


@pytest.mark.parametrize("options", [{"mode": "max"}, {"mode": "sum", "max_norm": 1.0}], ids=str)
def test_settings_that_the_compiled_pooling_lacks_equal_torch_too(client, options):
    features = {**FEATURES, "items": ("wide", options)}
    pair, batch = Pair(client, features), make_batch(0)
    pooled, expected = pair.features(with_ids(batch)).values(), pair.expected(batch)
    torch.testing.assert_close(pooled, expected)
    (loss_of(pooled) + loss_of(expected)).backward()
    pair.step_and_compare()


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_keyed_jagged_tensor_is_read_by_name(client, is_weighted):
    features = {key: (name, {**own, "mode": "sum"}) for key, (name, own) in FEATURES.items()}
    pair, batch = Pair(client, features), make_batch(0, ["b", "unused", "weighted", "items", "a"])
    weights = {
        key: torch.rand(len(each[0])) if is_weighted else None for key, each in batch.items()
    }
    given = keyed(batch, torch.cat([*weights.values()]) if is_weighted else None)
    expected = pair.expected({key: (*each[:2], weights[key]) for key, each in batch.items()})
    torch.testing.assert_close(pooled := pair.features(given).values(), expected)
    (loss_of(pooled) + loss_of(expected)).backward()
    pair.step_and_compare()


def test_ids_may_be_flat_a_matrix_jagged_or_a_list(client):
    pair, rows = Pair(client), torch.tensor([[1, 2], [PADDING, 5]])
    nested = torch.nested.nested_tensor([IDS[:0], IDS[1:4]], layout=torch.jagged)
    batch = {"items": IDS[rows[0]], "a": IDS[rows], "weighted": nested, "b": IDS[rows].tolist()}
    theirs = {"items": [rows[:1].T], "a": [rows], "b": [rows]}
    theirs["weighted"] = torch.arange(1, 4), torch.tensor([0, 0])
    torch.testing.assert_close(pair.features(batch).values(), pair.expected(theirs))


def test_a_data_loaders_lists_and_torchrecs_jagged_tensors_are_ids_with_offsets(client):
    pair, batch = Pair(client), make_batch(0)
    (given,) = torch.utils.data.DataLoader([with_ids(batch)], batch_size=None)
    ids, offsets = given["a"]
    bounds = torch.cat([offsets, torch.tensor([len(ids)])])
    given["a"] = SimpleNamespace(
        values=lambda: ids, offsets=lambda: bounds, weights_or_none=lambda: None
    )
    torch.testing.assert_close((pooled := pair.features(given)).values(), pair.expected(batch))
    assert [*pooled] == [*pair.features] == [*FEATURES]


def test_weights_may_be_ignored_or_demanded(client):
    pair, batch = Pair(client), {key: each[:2] for key, each in make_batch(0).items()}
    weighted = keyed(batch, torch.rand(len(keyed(batch).values())))
    modules = {key: pair.features[key] for key in FEATURES}
    ignoring = EmbeddingBagCollection(modules, is_weighted=False)
    torch.testing.assert_close(ignoring(weighted).values(), pair.expected(batch))
    with pytest.raises(aiops.InvalidArgument, match=r"'items' has mode='mean'.*is_weighted=False"):
        pair.features(weighted)
    with pytest.raises(aiops.InvalidArgument, match="has no weights"):
        EmbeddingBagCollection(modules, is_weighted=True)(keyed(batch))


def test_a_model_that_prefetches_can_be_served(client, servers, job):
    pair, batch = Pair(client), with_ids(make_batch(0))
    with aiops.connect_blocking(servers[:2], job=job, readonly=True) as reader:
        (features := Pair(reader).features).prefetch(batch)
        features["a"].prefetch(IDS)
        assert torch.equal(features(batch).values(), pair.features(batch).values())


def test_accumulation_checkpointing_clipping_and_a_module_beside_it_add_up(client):
    pair = Pair(client)
    for step in range(2):
        for number in range(3):
            batch = make_batch(3 * step + number)
            pooled = checkpoint(
                lambda b: pair.features(b).values(), with_ids(batch), use_reentrant=False
            )
            (loss_of(pooled) + loss_of(pair.expected(batch))).backward()
        (
            pair.features["a"](IDS[None, :9]) + pair.theirs["a"](torch.arange(9)[None])
        ).sum().backward()
        if step:
            ours = nn.utils.clip_grad_norm_(pair.features.parameters(), 1.0)
            torch.testing.assert_close(ours, nn.utils.clip_grad_norm_(pair.weights.values(), 1.0))
        pair.step_and_compare()


@pytest.mark.parametrize("frozen", ["items", "a"])
def test_a_frozen_feature_trains_no_row_even_of_a_table_that_it_shares(client, frozen):
    pair, batch = Pair(client), make_batch(0, samples=3)
    pair.features[frozen].requires_grad_(False)
    pair.theirs[frozen].weight = nn.Parameter(pair.theirs[frozen].weight.data, requires_grad=False)
    (loss_of(pair.features(with_ids(batch)).values()) + loss_of(pair.expected(batch))).backward()
    pair.step_and_compare()
    trained = [batch[key][0] for key in {"a", "b"} - {frozen}]
    assert client.count_rows("shared") == len({*torch.cat(trained).tolist()} - {PADDING})


@pytest.mark.parametrize("passes", [1, 2])
def test_each_occurrence_counts_towards_admission(client, passes):
    pair = Pair(client, {"a": ("shared", {}), "b": ("shared", {})}, min_count=3 * passes)
    for _ in range(passes):
        pair.features({"a": [7, 7, 8], "b": [7, 8, 9]}).values().sum().backward()
    aiops.torch.step(client=client)
    assert [id for ids, _ in client.scan_rows("shared") for id in ids] == [7]


def test_zero_grad_drops_the_gradient_and_a_kept_loss_keeps_no_rows(client, monkeypatch):
    pair, batches, pull = Pair(client), [], client.pull_batch

    def watched(features):
        batches.append(weakref.ref(batch := pull(features)))
        return batch

    monkeypatch.setattr(client, "pull_batch", watched)
    loss = pair.features(with_ids(make_batch(0))).values().sum()
    for retain_graph in (True, False):
        gc.collect()
        assert batches[0]() is not None
        loss.backward(retain_graph=retain_graph)
    assert batches[0]() is None
    pair.features.zero_grad()
    pair.step_and_compare()


@pytest.mark.parametrize("by_module", [False, True])
def test_features_that_share_a_table_fetch_no_more_with_prefetching(servers, job, by_module):
    with aiops.connect_blocking(servers[:2], job=job, transport="tcp", timeout=30) as client:
        pair, received = Pair(client, {"a": ("wide", {}), "b": ("wide", {})}), []
        batch = {"a": IDS[:20, None], "b": IDS[10:, None]}
        for prefetches in (False, True):
            before = client.stats()["bytes_received"]
            for key in batch if prefetches and by_module else ():
                pair.features[key].prefetch(batch[key])
            if prefetches and not by_module:
                pair.features.prefetch(batch)
            aiops.torch.step(client=client)
            pooled = pair.features(batch)
            received.append(client.stats()["bytes_received"] - before)
            torch.testing.assert_close(pooled["b"], pair.weights["wide"].data[10:])
        assert HEIGHT * 260 * 4 < received[1] < 1.05 * received[0]


def test_mistakes_are_named(client):
    pair, batch = Pair(client), make_batch(0)
    good, features, offsets = with_ids(batch), pair.features, batch["a"][1]
    for call, words in [
        (lambda: features({"a": IDS}), "lacks the feature 'items'"),
        (lambda: features({**good, "a": IDS[:7]}), "has 40 bags, and 'a' has 7"),
        (lambda: features({**good, "a": (good["a"][0], offsets.flip(0))}), "never fall"),
        (lambda: features({**good, "b": (*good["b"], torch.ones(1))}), "need mode='sum'"),
        (lambda: features({**good, "b": IDS.float()}), "integers"),
        (lambda: features(IDS), "takes a KeyedJaggedTensor"),
        (lambda: features(keyed(batch, values=IDS)), r"values of shape \(30,\)"),
        (lambda: features(keyed(batch, variable_stride_per_key=True)), "variable stride"),
        (lambda: features(keyed(batch, keys=[*batch, "a"])), "repeats a key"),
        (lambda: EmbeddingBagCollection({"a.b": features["a"]}), "without a dot"),
        (lambda: EmbeddingBagCollection({"a": pair.theirs["a"]}), "got torch.nn"),
        (lambda: EmbeddingBagCollection({}), "at least one"),
    ]:
        with pytest.raises(aiops.Error, match=words):
            call()
