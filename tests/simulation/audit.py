"""What must hold at the end of a simulation, worked out from the clients' notes."""

import functools

import numpy as np

from aiops import Async
from tests.simulation.clients import HEIGHT, NOISE, ROWS, ROWS_PER_BLOCK, Saver, owners_of_ids


@functools.cache
def _blocks_of_rows(shards):
    """Numbers the sets of rows that take a trainer's gradient whole or not at all."""
    dense = np.arange(ROWS["table"].start) // ROWS_PER_BLOCK
    return np.concatenate([dense, HEIGHT + owners_of_ids(shards)])


def check_error(world, client):
    """Only a fault may end a client, and one that was spared is never blamed."""
    cause = [*client.dismissals, client.error][0]  # The other shards follow, and know no reason.
    code, message = cause["code"], cause["message"]
    assert world.disturbed or world.min_trainers > 1, f"{client} failed without a fault: {message}"
    assert code in ("killed", "connection_lost", "dropped", "timeout", "mismatch"), message
    # A joiner has only what is left of the timeout of those that were waiting when it came.
    hurried = client.started_at > 0 and all(viewer is not client for viewer, *_ in world.views)
    assert client.harmed or hurried or code != "dropped", f"{client} did no wrong: {message}"


def check(world, final):
    moved = -final.astype(float)
    check_sent(world, final)
    if isinstance(world.mode, Async):
        for step in world.steps:
            _check_factor(step, moved, 1.0, owed=step.answers is not None)
    else:
        lr = 1.0
        for round in sorted({step.round for step in world.steps}):
            steps = [step for step in world.steps if step.round == round]
            lr = _check_round(world, steps, world.verdicts.get(round), lr, moved)
    for client, round, view in world.views:
        _check_view(world, client, round, view, final)


def check_sent(world, weights):
    """They hold nothing but whole blocks of the trainers' gradients."""
    blocks, is_moved = _blocks_of_rows(len(world.ids)), weights != 0
    reached = (blocks[:, None] == blocks) @ is_moved
    for step in world.steps:
        expected = reached[:, step.column] & (step.gradient != 0)
        assert (is_moved[:, step.column] == expected).all(), (
            f"{-weights[:, step.column]} is not of {step}"
        )
    is_moved[:, [step.column for step in world.steps] + [NOISE] * world.is_noisy] = False
    assert not is_moved.any(), "an update that nobody sent"


def _check_factor(step, moved, factor, owed):
    """A trainer that did not see its step end may have reached some blocks only."""
    moved = moved[:, step.column]
    expected = factor * step.gradient * (True if owed else moved != 0)
    assert np.abs(moved - expected).max() < 1e-4, f"moved by {moved}, not {expected}: {step}"


def _check_round(world, steps, verdict, lr, moved):
    """Returns the learning rate that it leaves."""
    members = [step for step in steps if verdict and step.member in verdict.members]
    finished = [step for step in steps if step.answers is not None]
    assert set(finished) <= {step for step in members if step.committed} == set(members)
    assert len(members) == (len(verdict.members) if verdict else 0), "a verdict without a vote"
    skipped = any(step.skip for step in members)
    for answer in (answer for step in finished for answer in step.answers):
        outcome = answer["applied"], answer["trainers"]
        assert outcome == (not skipped, len(members)), f"shards disagree on {verdict}: {answer}"
    world.seen["skipped"] += skipped
    world.seen["partial"] += any(moved[:, s.column].any() for s in steps if s not in finished)
    if world.mode.eager:
        _check_eager_round(steps, len(members), moved, not world.disturbed)
        return lr
    lr = _rate_after(members, verdict, lr)
    factor = 0 if skipped or not members else lr / len(members)
    if factor and (limit := world.mode.max_grad_norm) is not None:
        factor *= _clipped(limit, members, finished, moved, factor)
    for step in steps:
        _check_factor(step, moved, factor * (step in members), owed=step in finished)
    return lr


def _rate_after(members, verdict, lr):
    """The lowest of the first ranks wins. A late joiner may have to defer to one that has left."""
    tuners = sorted((step for step in members if step.lr), key=lambda step: step.rank)
    for step in tuners:
        if not step.seniority:
            return step.lr
    chosen = verdict.tuning[0]["values"].get("lr", lr) if verdict and verdict.tuning else lr
    assert chosen in (lr, *(step.lr for step in tuners)), f"nobody asked for {chosen}"
    return chosen


def _clipped(limit, members, finished, moved, factor):
    """The share of the gradient that clipping leaves."""
    taken = np.array([step.gradient * (moved[:, step.column] != 0) for step in members])
    share = limit / max(limit, np.linalg.norm(taken) / len(members))
    if finished or not taken.any():
        return share
    # The norm may have reached only some shards, and then counts what the others have dropped.
    found = sum(moved[:, step.column].sum() for step in members) / taken.sum() / factor
    assert found < share + 1e-4, "a round that was clipped too little"
    return found


def _check_eager_round(steps, members, moved, steady):
    """A block is divided by the trainers that its shard had then, and is applied only once: a
    trainer that joins after that is too late for it."""
    for step in steps:
        column = moved[:, step.column]
        found = set(np.round(step.gradient[column != 0] / column[column != 0], 3))
        assert found <= ({members} if steady else {1, 2, 3, 4}), f"moved by {column}: {step}"
        if step.answers is not None and not step.first:
            assert np.array_equal(column != 0, step.gradient != 0), f"a lost update: {step}"


def _check_view(world, client, round, view, final):
    """A column changes in one round only. So the weights before a round are the final ones, less
    the columns of that round and later ones, bit for bit."""
    world.seen["views"] += 1
    if round is None:
        assert np.array_equal(view, final * (view != 0)), f"{client} saw what was never there"
        return
    expected = final.copy()
    expected[:, NOISE] = view[:, NOISE]
    for step in world.steps:
        # Eager trainers that all die leave a part of their round, whose number is used again.
        left_over = world.mode.eager and step.round == round and step.answers is None
        later = isinstance(client, Saver) and step not in client.steps_begun
        if step.round >= round or later:
            kept = view[:, step.column] != 0 if left_over and isinstance(client, Saver) else 0
            expected[:, step.column] *= kept
    assert np.array_equal(view, expected), f"{client} has other weights before round {round}"
