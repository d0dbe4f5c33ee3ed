"""Trainers whose gradients do not depend on the order of events, so that runs can be compared."""

import functools
from random import Random

from aiops import Sync
from tests.simulation.clients import Trainer
from tests.simulation.world import World

SCRIPTS = 1000  # Many seeds share one, and so its unbroken run.


class Scripted(World):
    """Most scripts are as small as can be, since each message costs time."""

    def __init__(self, seed, trace):
        self.script = seed % SCRIPTS
        random = Random(self.script)
        self.is_large = random.random() < 0.012
        super().__init__(
            seed, trace, random.choice((3, 4, 5) if self.is_large else (3,) * 11 + (4,))
        )
        self.world_size = 3 if self.is_large else random.choice((1,) * 6 + (2, 2, 2, 3))
        self.dispatcher = random.choice(("balanced", "round_robin", "hash"))
        if not self.is_large:
            self.names = random.choice([("wide",)] * 4 + [("table",)] * 3 + [self.names])
        self.has_trainer_faults = random.random() < (0.5 if self.is_large else 0.08)
        self.reduces = not self.has_trainer_faults and random.random() < 0.15
        is_exact = isinstance(self.mode, Sync) and not self.mode.eager
        self.is_noisy = is_exact and not self.has_trainer_faults
        self._steps = [random.choice((4, 4, 2) if self.is_large else (1, 1, 2)) for _ in range(4)]
        if not self.has_trainer_faults:
            self._faults_left, self.min_trainers, self.timeout = 0, 1, 100.0

    def random_of(self, rank):
        return self.random if self.has_trainer_faults else Random(4 * self.script + rank)

    def column_for(self, trainer):
        return len(self.steps) if self.has_trainer_faults else 3 * trainer.clock + trainer.rank

    def steps_of(self, rank):
        return self._steps[rank]


@functools.cache
def unbroken(script):
    """The bytes of the weights after each round, from plain shards without faults."""
    world = Scripted(script, lambda *_: None)
    world.found()
    for rank in range(world.world_size):
        world.start(rank)
    world.run_until_quiet()
    return {round: view.tobytes() for who, round, view in world.views if isinstance(who, Trainer)}
