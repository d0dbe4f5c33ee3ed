"""Short runs of two trainers. Each calls `fault()` where a server is to be lost, and returns all
that it has seen."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import aiops

STEPS, FAULTY_STEP = 6, 3
SHAPES = {"large": (3000, 300), "small": (7, 3), "tiny": (5,)}  # The first is on all shards.


def run(scenario, servers, job, fault=None, **options):
    """Returns what the two trainers have seen. Only rank 0 is given the fault."""

    def train(rank):
        def maybe_fault(step=FAULTY_STEP):
            if fault is not None and rank == 0 and step == FAULTY_STEP:
                fault(client)

        arguments = {"job": job, "rank": rank, "world_size": 2, "timeout": 30, **options}
        with aiops.connect_blocking(servers, **arguments) as client:
            return scenario(client, np.random.default_rng(rank), maybe_fault)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(train, range(2)))


def _registered(client, optimizer=None):
    weights = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
    for name, array in weights.items():
        client.register(name, array, optimizer or aiops.Adam(lr=0.1))
    return weights


def _gradients(weights, rng):
    return {name: each - rng.standard_normal(each.shape, "f4") for name, each in weights.items()}


def _state(client, weights):
    client.barrier()
    return [weights, client.pull_state(list(weights))]


def dense(client, rng, fault):
    weights = _registered(client)
    for step in range(STEPS):
        client.send_grads(_gradients(weights, rng))
        fault(step)
        client.step()
    return _state(client, weights)


def accumulation_and_discard(client, rng, fault):
    weights = _registered(client)
    for step in range(STEPS):
        client.send_grads(unwanted := _gradients(weights, rng))
        client.stats()
        client.discard_grads()
        for gradient in unwanted.values():
            gradient.fill(np.nan)
        client.send_grads(_gradients(weights, rng))
        client.send_grads(_gradients(weights, rng))
        fault(step)
        client.send_grads(_gradients(weights, rng))
        client.step(skip=step == FAULTY_STEP + 1)
    return _state(client, weights)


def clipping_and_hyperparameters(client, rng, fault):
    weights = _registered(client)
    for step in range(STEPS):
        client.set_hyperparameters(lr=0.1 / (1 + step))
        client.send_grads(_gradients(weights, rng))
        fault(step)
        client.step(max_grad_norm=0.5, grad_scale=2.0)
    return _state(client, weights)


def overlap(client, rng, fault):
    weights = _registered(client)
    for step in range(STEPS):
        client.send_grads(_gradients(weights, rng))
        pending = client.commit()
        fault(step)
        for name in weights:
            pending.wait(name)
        pending.wait()
    return _state(client, weights)


def sparse_rows(client, rng, fault):
    weights = _registered(client, aiops.Adagrad(lr=0.1))
    for step in range(STEPS):
        rows, values = rng.integers(3000, size=500), rng.standard_normal((500, 300), "f4")
        client.send_grad("large", aiops.SelectedRows(rows, values))
        fault(step)
        client.step()
    return _state(client, weights)


def tables(client, rng, fault):
    client.create_table("t", 16, aiops.Adam(lr=0.1), min_count=2, ttl_steps=3, max_rows=600)
    batches, seen = [rng.zipf(1.1, 4000) % 5000 for _ in range(STEPS + 1)], []
    for step in range(STEPS):
        seen.append(rows := client.pull_rows("t", batches[step]))
        client.prefetch_rows("t", batches[step + 1])
        gradient = rows - rng.standard_normal(rows.shape, "f4")
        client.send_grad("t", aiops.SelectedRows(batches[step], gradient))
        fault(step)
        client.step()
    return [seen, client.count_rows("t"), client.digest("t")]


def all_reduce(client, rng, fault):
    """Rank 0's parts wait on the servers for those of rank 1, which come after the fault."""
    seen = []
    for step in range(STEPS):
        seen.append(values := rng.standard_normal(1_000_000, "f4"))
        series = client.open_series("sums")
        series.attendance()
        if client.rank == 0:
            series.all_reduce(values)
        fault(step)
        client.barrier()
        if client.rank == 1:
            series.all_reduce(values)
        series.end()
        series.wait()
    return seen


def _torch_run(client, rng, fault, wrap):
    import torch

    layers = torch.nn.Linear(600, 600), torch.nn.Tanh(), torch.nn.Linear(600, 3)
    model, first = torch.nn.Sequential(*layers), np.random.default_rng(9)
    for each in model.parameters():
        each.data.copy_(torch.from_numpy(first.standard_normal(each.shape, "f4") / 30))
    wrapped, optimizer = wrap(model, torch.optim.Adam(model.parameters(), lr=0.01))
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = wrapped(torch.from_numpy(rng.standard_normal((8, 600), "f4"))).square().mean()
        loss.backward()
        fault(step)
        optimizer.step()
    return {name: each.numpy() for name, each in model.state_dict().items()}


def server_optimizer(client, rng, fault):
    from aiops.torch import ServerOptimizer

    def wrap(model, optimizer):
        return model, ServerOptimizer(model, optimizer, client=client, overlap_forward=True)

    return _torch_run(client, rng, fault, wrap)


def data_parallel(client, rng, fault):
    from aiops.torch import DataParallel

    def wrap(model, optimizer):
        return DataParallel(model, client=client), optimizer

    return _torch_run(client, rng, fault, wrap)


def whole_numbers(client, rng, fault):
    """Its sums are exact, so that in any mode the order of the updates does not matter."""
    weights = _registered(client, aiops.SGD(lr=1))
    for step in range(STEPS):
        for name, each in weights.items():
            client.send_grad(name, 4 * rng.integers(-9, 9, each.shape).astype("f4"))
        client.step()
        fault(step)
    client.flush()
    client.barrier()
    return client.pull_all(list(weights))


def saving_and_loading(folder, at):
    def scenario(client, rng, fault):
        weights = _registered(client)
        client.create_table("t", 16, aiops.Adagrad(lr=0.1))
        for step in range(STEPS):
            client.send_grads(_gradients(weights, rng))
            ids, values = rng.integers(1 << 40, size=20_000), rng.random((20_000, 16), "f4")
            client.send_grad("t", aiops.SelectedRows(ids, values))
            client.step()
            if step == 1 and client.rank == 0:
                fault(FAULTY_STEP * (at == "save"))
                client.save(folder)
            if step == 3:
                fault(FAULTY_STEP * (at == "load"))
                client.load(folder)
        return [_state(client, weights), client.digest("t"), client.step_count]

    return scenario
