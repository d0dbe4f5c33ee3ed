"""What must hold between the copies of a shard, by the simulation's view of all servers."""

import numpy as np

from aiops.server.store import contents
from tests.simulation.clients import COLUMNS, HEIGHT, ROWS, ROWS_PER_BLOCK
from tests.simulation.replicated.streams import pack


class Checks:
    def __init__(self, world):
        self._world = world
        self._replies = {}  # By session and number.
        self._leaders = {}  # The latest primary of each shard.
        self._bequests = {}  # By former primary: each session's counts, as its successor got them.

    def leader(self, shard):
        return self._leaders[shard]

    def note_primary(self, shard, primary):
        """Returns whether it is a new one."""
        old = self._leaders.get(shard)
        if primary is old or primary in self._bequests:
            return False
        self._leaders[shard] = primary
        if old is not None:
            self._bequests[old] = {id: _counts(link) for id, link in primary.machine.links.items()}
        return True

    def check_reply(self, connection, number, message):
        said = message.op, message.request, pack(message.fields)
        first = self._replies.setdefault((connection.session, number), said)
        assert first == said, f"two servers have given reply {number}: {first} and {said}"

    def check_release(self, connection, sent, received):
        """Whatever a client is told, each copy that is or may become the primary has."""
        primary, session = connection.primary, connection.session
        if primary in self._bequests:
            counts = self._bequests[primary].get(session)
            problem = "two servers release replies for one shard"
        else:
            map = self._world.map
            copies = map.primaries[primary.number], map.backups[primary.number]
            others = (self._world.machine_of(each) for each in copies)
            other = next((each for each in others if each not in (None, primary.machine)), None)
            link = other and other.links.get(session)
            counts, problem = link and _counts(link), "an answer before the backup has its entry"
        assert not counts or (sent <= counts[0] and received <= counts[1]), problem

    def compare_copies(self):
        """Those that have run the same log."""
        map = self._world.map
        for shard, copies in enumerate(zip(map.primaries, map.backups, strict=True)):
            first, second = (self._world.machine_of(each) for each in copies)
            if first and second and first.position == second.position:
                self._world.seen["comparisons"] += 1
                assert _weights(first) == _weights(second), f"shard {shard}: the weights differ"
                assert _replies(first) == _replies(second), f"shard {shard}: the replies differ"


def weights_of(machines):
    """As one matrix, like a trainer's replica."""
    matrix = np.zeros((HEIGHT, COLUMNS), np.float32)
    for machine in machines:
        for parameter in machine.job.store.parameters.values():
            for block in parameter.blocks:
                first = ROWS[parameter.name].start + block.number * ROWS_PER_BLOCK
                matrix[first : first + ROWS_PER_BLOCK] = block.values.reshape(-1, COLUMNS)
        for table in machine.job.store.tables.values():
            rows = _rows(table)
            matrix[rows["ids"]] = rows["values"].reshape(-1, COLUMNS)
    return matrix


def _counts(link):
    return link.ledger.sent, link.ledger.received


def _rows(table):
    rows, cursor = table.scan(0, 1000, saving=True)
    assert cursor is None
    return rows


def _weights(machine):
    if (job := machine.job) is None:
        return None
    found = []
    for parameter in job.store.parameters.values():
        for index in range(len(parameter.blocks)):
            piece = contents.piece_of(parameter, index)
            found += [piece.meta, *(each.tobytes() for each in piece.rows.values())]
    for table in job.store.tables.values():
        found += [table.optimizer, *(each.tobytes() for each in _rows(table).values())]
    return found


def _replies(machine):
    if machine.job is not None:
        machine.job.store.finish_reading()
    return {
        id: [_counts(link), link.outbox.queued_bytes]
        + [
            (
                each.op,
                each.request,
                pack(each.fields),
                [tensor.tobytes() for tensor in each.tensors],
            )
            for each, _ in link.ledger.kept
        ]
        for id, link in machine.links.items()
    }
