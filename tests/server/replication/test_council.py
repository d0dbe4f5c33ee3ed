"""Real councils on a seeded network, with holders whose copies are no more than tokens."""

import copy
import itertools
from collections import Counter
from random import Random

import pytest

from aiops import InvalidArgument
from aiops.protocol.shard_map import Copy, Server, ShardMap
from aiops.server.replication import layout
from aiops.server.replication.council import Council
from wire import WireError

TICK = 0.05


def servers_on(hosts, groups=None):
    groups = groups or range(len(hosts))
    places = enumerate(zip(hosts, groups, strict=True))
    return [Server(f"at{i}", f"id{i}", host, str(group), True) for i, (host, group) in places]


def founded(servers):
    return ShardMap.founded("job", "uid", servers, [server.id for server in servers])


class Process:
    """Does with its council what a server's copies do. A new backup is whole at once."""

    def __init__(self, net, index, id, map):
        self.net, self.index, self.id = net, index, id
        self.held, self.followers = {}, {}  # The shard of each token; each shard's followers.
        disk = net.disks[index] if net.disks else None
        self.council = Council(
            map,
            index,
            id,
            self,
            lambda to, fields: net.flying.append((index, to, fields)),
            net.random,
            disk if disk is None else disk.update,
            copy.deepcopy(disk) or None,
        )
        self.ruled_out = set()

    def tokens(self):
        return list(self.held)

    def adopt(self, map):
        net = self.net
        assert net.maps.setdefault(map.epoch, map) == map, "two maps of one epoch"
        assert not self.ruled_out & set(map.backups), "a backup that may_name() had ruled out"
        for token, shard in list(self.held.items()):
            if Copy(self.index, token) in (map.primaries[shard], map.backups[shard]):
                net.named.add(token)
            elif token in net.named:
                del self.held[token]

    def leads(self, shard):
        primary = self.council.map.primaries[shard]
        return primary.server == self.index and primary.token in self.held

    def tick(self, seconds):
        council, net = self.council, self.net
        council.tick(seconds)
        for shard in filter(self.leads, range(net.size)) if net.is_tending else ():
            followers = self.followers.setdefault(shard, set())
            for follower in [each for each in followers if not council.may_name(shard, each)]:
                followers.remove(follower)
                self.ruled_out.add(follower)
            if net.random.random() < net.whims and followers:
                council.drop_backup(shard, net.random.choice(sorted(followers)))
            elif council.wants_swap(shard):
                followers.clear()
                net.swaps.add((council.map.epoch, shard))
                council.offer_swap(shard)
            elif (place := council.choose_backup(shard)) is not None and net.processes[place]:
                follower = net.new_copy(place, shard)
                followers.add(follower)
                council.offer_backup(shard, follower)


class Net:
    def __init__(self, servers, seed=0, disks=False):
        self.random, self.size = Random(seed), len(servers)
        self.disks = [{} for _ in servers] if disks else None
        self.maps = {0: (map := founded(servers))}
        self.flying, self.cuts, self.frozen = [], set(), set()
        self.named, self.swaps, self.revived = {each.token for each in map.primaries}, set(), set()
        self.numbers, self.noise, self.whims, self.is_tending = itertools.count(), 0, 0, True
        self.processes = [Process(self, i, server.id, map) for i, server in enumerate(servers)]
        for index, process in enumerate(self.processes):
            process.held[map.primaries[index].token] = index

    @property
    def map(self):
        return self.maps[max(self.maps)]

    def council(self, index):
        return self.processes[index].council

    def new_copy(self, index, shard):
        new = Copy(index, f"copy{next(self.numbers)}")
        self.processes[index].held[new.token] = shard
        return new

    def hop(self):
        """Each message goes one way. With noise it may be lost, repeated, or late."""
        flying, self.flying = self.flying, []
        for message in flying:
            source, to, fields = message
            if self.noise and self.random.random() < self.noise:
                self.flying.append(message)
            if (source, to) in self.cuts or (self.noise and self.random.random() < self.noise):
                continue
            if to in self.frozen:
                self.late.append(message)
            elif self.processes[to]:
                self.council(to).hear(source, fields)
            elif self.processes[source] and source not in self.frozen:
                self.council(source).note_gone(to)

    def run(self, seconds, tick=0.125):
        for _ in range(round(seconds / tick)):
            for index, process in enumerate(self.processes):
                if process and index not in self.frozen:
                    process.tick(tick)
            for _ in range(self.random.randint(1, 6) if self.noise else 100):
                if self.flying:
                    self.random.shuffle(self.flying)
                    self.hop()

    def kill(self, index):
        self.processes[index] = None

    def start(self, index):
        id = f"id{index}" if self.disks else f"new{next(self.numbers)}"
        process = self.processes[index] = Process(self, index, id, self.maps[0])
        map = process.council.map
        for shard, pair in enumerate(zip(map.primaries, map.backups, strict=True)):
            for old in (each for each in pair if self.disks and each and each.server == index):
                self.revived.add(new := self.new_copy(index, shard))
                process.council.offer_revival(shard, old.token, new)

    def isolate(self, index):
        for other in range(self.size):
            self.cuts |= {(index, other), (other, index)}

    def freeze(self, index):
        self.frozen, self.late = {index}, []

    def heal(self):
        self.flying += self.late if self.frozen else []
        self.cuts, self.frozen = set(), set()
        for index in range(self.size):
            if self.processes[index] is None:
                self.start(index)

    def check_history(self):
        for epoch in range(1, len(self.maps)):
            old, new = self.maps[epoch - 1], self.maps[epoch]
            assert len(new.voters) >= 3
            for shard, pair in enumerate(zip(new.primaries, new.backups, strict=True)):
                primary, backup = pair
                assert primary in {old.primaries[shard], old.backups[shard], *self.revived}
                assert backup != old.primaries[shard] or (epoch - 1, shard) in self.swaps
                groups = [new.servers[each.server].group for each in pair if each]
                assert len(set(groups)) == len(groups)

    def check_balanced(self):
        self.check_history()
        map = self.map
        assert [each.server for each in map.primaries] == [*range(self.size)]
        assert tuple(each.server for each in map.backups) == layout.home_backups(map.servers)
        assert map.voters == {process.index: process.id for process in self.processes}
        for process in self.processes:
            expected = {"alive": [True] * self.size, "lost": [], "survives": True}
            assert process.council.standing() == {"map": map.to_fields(), **expected}
        self.run(3)
        assert self.map == map


def settled(hosts="hhh", groups=None, **how):
    net = Net(servers_on(hosts, groups), **how)
    net.run(3)
    net.check_balanced()
    return net


SHAPES = [("hhh", None), ("hhhh", None), ("xyxy", None), ("xxxyz", None), ("hhhhhh", "aabbcc")]


def shake(seed):
    net = settled(*SHAPES[seed % len(SHAPES)], seed=seed, disks=seed % 3 == 0)
    random, victims = net.random, range(net.size)
    for _ in range(4):
        victim, net.noise = random.choice(victims), random.choice((0, 0.05, 0.2))
        fault = random.choice(("kill", "freeze", "isolate", "cut", "whims"))
        if fault == "cut":
            net.cuts |= {tuple(random.sample(victims, 2)) for _ in range(random.randint(1, 4))}
        elif fault == "whims":
            net.whims = 0.3
        else:
            getattr(net, fault)(victim)
        net.run(random.choice((0, 0.25, 2.5, 2.75, 5)))
        net.heal()
        net.whims = 0
        net.run(random.choice((0.5, 1)))
        net.noise = 0
        for _ in range(40):
            net.run(0.25)
            if all(each.council.standing()["survives"] for each in net.processes):
                break
    net.run(6)
    net.check_balanced()


@pytest.mark.parametrize("seed", range(15))
def test_faults_leave_one_map_for_each_epoch_and_balance_returns(seed):
    shake(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 2100, 100))
def test_many_more_seeds(first):
    for seed in range(first, first + 100):
        shake(seed)


@pytest.mark.parametrize("hosts", ["hhh", "hhhh"])
def test_a_kill_is_decided_in_two_round_trips_without_a_tick(hosts):
    net = settled(hosts)
    before = net.map
    net.kill(0)
    for index in range(1, net.size):
        net.council(index).note_gone(0)
    for _ in range(4):
        net.hop()
    assert net.map.epoch == before.epoch + 1
    assert net.map.primaries[0] == before.backups[0]
    assert all(each is None or each.server != 0 for each in net.map.backups)


def test_silence_is_given_its_time_and_a_frozen_server_blames_nobody():
    net = settled()
    before = net.map
    net.freeze(0)
    net.run(2, TICK)
    assert net.map == before
    net.run(0.6, TICK)
    assert net.map.primaries[0] == before.backups[0]
    net.run(5)
    net.heal()
    net.run(6)
    assert all(map.primaries[1:] == before.primaries[1:] for map in net.maps.values())
    net.check_balanced()


def test_a_server_that_was_never_heard_is_given_the_same_time():
    net = Net(servers_on("hhhh"))
    net.isolate(3)
    net.run(2.4, TICK)
    assert len(net.map.voters) == 4
    net.run(0.6, TICK)
    assert len(net.map.voters) == 3
    assert net.map.backups[2].server == 0
    assert not net.council(0).is_lost(3)


def test_old_suspicions_do_not_reach_the_map():
    net = settled()
    before = net.map
    for index in range(3):
        net.isolate(index)
    net.run(10)
    assert not any(each.council.has_majority for each in net.processes)
    net.cuts -= {(0, 1), (1, 0)}
    net.run(1.5)
    net.heal()
    net.run(5)
    assert net.map == before


@pytest.mark.parametrize("size", [3, 4, 5])
@pytest.mark.parametrize(
    "cuts",
    [
        {(0, 1)},
        {(1, 0)},
        {(0, 1), (1, 0)},
        {(i, 0) for i in range(5)},
        {(0, i) for i in range(5)},
        {(i, j) for i in range(5) for j in range(5) if abs(i - j) > 1},
    ],
    ids=["one way", "other way", "pair", "deaf", "mute", "chain"],
)
def test_a_lasting_cut_does_not_make_the_map_flap(size, cuts):
    net = settled("h" * size)
    net.cuts = set(cuts)
    net.run(10, 0.25)
    map = net.map
    net.run(10, 0.25)
    assert net.map == map
    net.heal()
    net.run(6, 0.25)
    net.check_balanced()


def test_a_firewall_that_refuses_one_server_does_not_make_the_map_flap():
    net = settled("hhhh")
    net.cuts, epochs = {(2, 0)}, []
    for _ in range(80):
        net.council(2).note_gone(0)
        net.run(0.25)
        epochs.append(net.map.epoch)
    assert epochs[40] == epochs[-1]
    assert net.map.primaries[0].server == 0


def test_four_servers_survive_one_loss_after_another():
    net = settled("hhhh")
    for first, second in itertools.permutations(range(4), 2):
        for victim in first, second:
            net.kill(victim)
            net.run(1.5, 0.25)
        assert {each.server for each in net.map.primaries + net.map.backups}.isdisjoint(
            (first, second)
        )
        net.heal()
        net.run(5, 0.25)
    net.check_balanced()


def test_a_cluster_with_state_folders_comes_back_after_all_have_stopped():
    net = settled(disks=True)
    before = net.map
    for index in range(3):
        net.kill(index)
    net.heal()
    net.run(8)
    net.check_balanced()
    assert not {*net.map.primaries} & {*before.primaries, *before.backups}


def test_a_restarted_voter_keeps_its_promise_and_its_vote():
    net = settled(disks=True)
    before, net.is_tending = net.map, False
    net.isolate(2)
    net.council(0).drop_backup(0, before.backups[0])
    for _ in range(3):  # Server 1 has accepted, so it is chosen. Nobody knows that yet.
        net.hop()
    net.flying.clear()
    net.kill(0)
    net.disks[1], net.cuts = copy.deepcopy(net.disks[1]), set()
    net.start(1)
    net.run(1)
    assert net.maps[before.epoch + 1].primaries == before.primaries
    assert net.maps[before.epoch + 1].backups == (None, *before.backups[1:])


def test_a_snapshot_does_not_displace_a_live_copy_that_is_silent_for_a_while():
    net = settled(disks=True)
    before = net.map
    net.isolate(1)
    net.kill(0)
    net.start(0)
    net.run(10)
    assert net.map.primaries[0] in (before.primaries[0], before.backups[0])
    net.heal()
    net.run(6)
    assert any(map.primaries[0] == before.backups[0] for map in net.maps.values())


def test_a_shard_is_lost_only_if_both_copies_are_known_to_be_gone():
    net = settled("hhhhh")
    before = net.map
    net.isolate(0)
    net.isolate(1)
    net.run(5)
    assert (net.map.primaries[0], net.map.backups[0]) == (before.primaries[0], before.backups[0])
    net.cuts = {pair for pair in net.cuts if 1 in pair}
    net.kill(0)
    net.run(5)
    assert net.council(3).standing()["lost"] == []
    net.kill(1)
    net.heal()
    net.run(1)
    standing = net.council(3).standing()
    assert (standing["lost"], standing["survives"]) == ([0], False)


def test_a_late_heartbeat_does_not_condemn_a_newer_copy():
    net = Net(servers_on("hhh"))
    net.processes[1].tick(TICK)
    old = list(net.flying)
    net.run(3)
    map = net.map
    net.flying += old
    net.run(3)
    assert net.map == map


def test_a_withdrawn_offer_may_be_named_until_an_epoch_is_decided():
    net = settled()
    net.is_tending, council, offer = False, net.council(0), net.new_copy(2, 0)
    council.offer_backup(0, offer)
    net.hop()
    net.hop()
    net.flying.clear()  # Only its own server has voted for it.
    council.drop_backup(0, offer)
    assert council.may_name(0, offer)
    net.run(2)
    assert not council.may_name(0, offer)
    assert net.map.backups[0] != offer


def test_a_swap_that_loses_its_epoch_is_not_tried_again():
    net = settled()
    before, net.is_tending = net.map, False
    net.isolate(0)
    net.council(0).offer_swap(0)
    net.council(1).drop_backup(1, before.backups[1])
    net.run(1)
    assert net.council(0).is_swapping(0)
    net.heal()
    net.run(3)
    assert not net.council(0).is_swapping(0)
    assert (net.map.epoch, net.map.primaries) == (before.epoch + 1, before.primaries)


def test_a_new_process_at_a_voters_address_has_no_vote():
    net = settled()
    before = net.map
    net.kill(1)
    net.kill(2)
    net.heal()
    net.run(5)
    assert net.map == before
    assert not any(each.council.has_majority for each in net.processes)


def test_a_server_that_has_missed_a_restart_does_not_bring_the_old_voter_back():
    net = settled()
    net.cuts = {(0, 2), (2, 0)}
    net.kill(2)
    net.start(2)
    net.run(5)
    ids = [map.servers[2].id for map in net.maps.values()]
    assert [id for id, _ in itertools.groupby(ids)] == ["id2", net.processes[2].id]


def test_a_replaced_primary_forgets_that_it_wanted_its_backup_dropped():
    net = settled()
    before, net.is_tending = net.map, False
    net.council(0).offer_swap(0)
    net.run(1)
    # The new primary is cut off, and next hears of a map with the same backup.
    net.isolate(1)
    net.council(1).drop_backup(0, before.primaries[0])
    net.run(3)
    assert net.map.primaries[0] == before.primaries[0]
    net.council(0).offer_backup(0, net.new_copy(2, 0))
    net.run(1)
    net.council(0).offer_swap(0)
    net.run(1)
    assert net.map.backups[0] == before.primaries[0]
    net.heal()
    net.run(1)
    net.council(2).offer_backup(1, net.new_copy(1, 1))
    net.run(1)
    assert net.council(1).standing()["survives"]


def test_the_end_reaches_all():
    net = settled()
    net.freeze(2)
    net.council(0).end()
    net.run(1)
    net.heal()
    net.run(1)
    assert all(each.council.map.ended for each in net.processes)
    net.council(0).note_gone(1)
    net.processes[0].held.clear()
    assert net.council(0).standing()["lost"] == []


def test_a_malformed_message_is_a_wire_error():
    net = settled()
    net.council(0).drop_backup(0, net.map.backups[0])
    net.processes[0].tick(1.0)
    for _ in range(3):
        for source, to, fields in list(net.flying):
            for key in fields.keys() - {"map"}:
                with pytest.raises(WireError):
                    net.council(to).hear(source, {**fields, key: [b""]})
        net.hop()


@pytest.mark.parametrize(
    ("hosts", "groups", "most"),
    [
        ("hhh", None, 1),
        ("xxyy", None, 1),
        ("xyzxy", None, 1),
        ("hhhhhhh", "abcabca", 1),
        ("xxxxy", None, 4),
        ("xyxyxx", None, 2),
    ],
)
def test_backups_are_spread_over_other_hosts_and_groups(hosts, groups, most):
    servers = tuple(servers_on(hosts, groups))
    places = layout.home_backups(servers)
    assert max(Counter(places).values()) == most
    for server, place in zip(servers, places, strict=True):
        assert servers[place].group != server.group
        assert servers[place].host != server.host or len(set(hosts)) == 1


@pytest.mark.parametrize(
    ("groups", "words"),
    [("ab", "at least 3 servers"), ("aab", "2 of the 3"), ("aabc", "2 of the 4")],
)
def test_too_few_servers_are_refused(groups, words):
    with pytest.raises(InvalidArgument, match=words):
        founded(servers_on("h" * len(groups), groups))


@pytest.mark.parametrize(
    "change",
    [
        {"epoch": -1},
        {"shards": ["a"]},
        {"primaries": [[0, "a"], [1, "b"], [3, "c"]]},
        {"backups": [[0, "a"], None, None]},
        {"backups": [[True, "a"], None, None]},
        {"servers": [["at", "id", "host", "group", False]] * 3},
        {"ended": None},
    ],
    ids=str,
)
def test_a_malformed_map_is_a_wire_error(change):
    fields = (map := founded(servers_on("hhh"))).to_fields()
    assert ShardMap.from_fields(fields) == map
    with pytest.raises(WireError):
        ShardMap.from_fields(fields | change)
