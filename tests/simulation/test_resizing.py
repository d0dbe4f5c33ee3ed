from collections import Counter
from unittest import mock

import pytest

from aiops.server.job import handover
from tests.simulation.resizing import ResizedWorld
from tests.simulation.world import simulate


def test_a_job_is_whole_on_one_set_however_its_resizes_end():
    seen = sum((simulate(seed, kind=ResizedWorld) for seed in range(80)), Counter())
    assert all(seen[key] for key in ("committed", "sent again", "killed Mover", "Disturbed"))


def test_it_notices_a_resize_that_loses_the_step_count():
    def forgetful(job, described, take_over=handover.take_over):
        take_over(job, {**described, "clock": 0})

    def run():
        for seed in range(40):
            simulate(seed, kind=ResizedWorld)

    with mock.patch.object(handover, "take_over", forgetful), pytest.raises(AssertionError):
        run()
