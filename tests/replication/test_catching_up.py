"""A backup that runs the log more slowly than clients can fill it."""

import numpy as np

from aiops.protocol.shard_map import Copy
from aiops.server.replication.bond import Bond
from aiops.server.replication.followers import ACK, Follower
from wire import Message


def test_the_log_slows_down_until_the_backup_has_caught_up():
    follower = Follower(Copy(1, "token"), 0, lambda: None)
    follower.bond, follower.held = Bond(follower), []
    entry, sent = Message("request", 0, {}, [np.zeros(1 << 20, "u1")]), 0
    for acked in range(1, 200):
        while not follower.is_too_far_behind(64 << 20):
            follower.send(entry, sent := sent + 1)
        fields = {"position": acked, "whole": True, "limit": 0, "ceiling": 0}
        follower.receive(Message(ACK, 0, fields))
    assert sent - acked <= 2
