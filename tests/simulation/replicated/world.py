"""A replicated job on real councils and copies, whose servers are killed, frozen and cut off."""

import itertools

from aiops.dialing.search import Whereabouts
from aiops.protocol.shard_map import Server, ShardMap
from aiops.server.replication import layout
from tests.simulation import audit
from tests.simulation.clients import Trainer
from tests.simulation.replicated import checks
from tests.simulation.replicated.channels import Channel
from tests.simulation.replicated.processes import Connection, Pipe, Process
from tests.simulation.replicated.scripts import Scripted, unbroken

_HUNG_SECONDS = 400.0
_RECOVERY_SECONDS = 30.0
_EPOCHS_MAX = 200


class ReplicatedWorld(Scripted):
    option = "--replicas "

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        random = self.random
        self.tick_seconds = random.choice((0.05, 0.25, 0.5)) if self.is_large else 0.5
        self.batching = random.choice((0.3, 0.7) if self.is_large else (0.6, 0.9, 0.9))
        self.ready, self._blocked, self.paused = [], [], {}
        self.cuts = set()  # From and to a server's index, or None for the clients.
        self.numbers, self.messages, self.has_news = itertools.count(), 0, False
        self.checks, self._whereabouts = checks.Checks(self), {}
        # With these, a server keeps its id and its votes, but not its copies.
        self.disks = [{} for _ in self.ids] if random.random() < 0.2 else None
        self._faults.remove(self.restart)
        self._faults_left = self.has_trainer_faults * random.choice((1, 1, 2, 3))
        self._saves_left = int(random.random() < 0.15)
        self._server_faults = [self.kill_server] * 6 + [self.freeze, self.isolate, self.part]
        self._server_faults.append(self.oversleep)
        self._server_faults += [
            self.crash_host,
            self.cut_pipe,
            self.cut_pipe,
            self.break_connection,
        ]
        self._server_faults_left = random.choice((2, 3, 5) if self.is_large else (1, 1, 1, 1, 2))
        self._is_hasty = not self.has_trainer_faults and random.random() < 0.3
        self._may_lose, self._is_protected, self._outages = False, True, 0
        steps = sum(self.steps_of(rank) for rank in range(self.world_size))
        per_shard = (1 + 2 * len(self.names)) * (self.world_size + steps)
        self._length = per_shard * len(self.ids)  # About so many messages will be sent.
        self._next_fault = random.randrange(self._length // self._server_faults_left)
        self._ever_lost = set()
        self._breaks_left = 0  # Of clients' connections, soon.
        self._spare_seconds = 0.0  # That may pass while there is something else to do.
        self._tick_rate = random.choice((0.01, 0.1, 0.3)) * 0.5 / self.tick_seconds

    def connect(self, client, index):
        if client not in self._whereabouts:
            self._whereabouts[client] = Whereabouts(self.map)
        return Channel(self, client, index, self._whereabouts[client])

    def found(self):
        servers = [Server(f"at {id}", id, "host", id, True) for id in self.ids]
        self.map = ShardMap.founded("job", "uid", servers, self.ids)
        self.maps = {0: self.map}
        self.processes = [Process(self, index, id, id) for index, id in enumerate(self.ids)]
        for process in self.processes:
            process.learn(self.map)
            self.adopted(process, self.map)
        self.recover()

    def run(self):
        self.found()
        for rank in range(self.world_size):
            self.start(rank)
        self.run_until_quiet()
        self._calm = True
        if (
            self.is_large
            or self.has_trainer_faults
            or self._may_lose
            or self.random.random() < 0.25
        ):
            self.recover()
        if self.map.ended:  # Its clients were kept away from the start, and would found it anew.
            self.seen["ended unused"] += 1
            assert not any(each.ready for each in self.trainers()), "a job in use has ended"
            assert not self.steps, "a job that was trained has ended"
        elif self.is_beyond_help():
            self.check_loss()
        else:
            self.check_result()
        for process in self.processes:
            process.kill()

    # Events and time.

    def run_until_quiet(self):
        random, deadline = self.random.random, self.now + _HUNG_SECONDS
        while self.wires or self.due:
            if self.messages >= self._next_fault and self._server_faults_left and random() < 0.2:
                self.inject_into_servers()
            if self._breaks_left and random() < 0.1:
                self._breaks_left -= 1
                self.break_connection(self.random.choice(self.processes))
            if self._spare_seconds > 0 and random() < self._tick_rate:
                self._spare_seconds -= self.tick_seconds
            elif self.step():
                if (self._faults_left or self._saves_left) and random() < 2 / self._length:
                    self.inject()
                continue
            if self.map.ended or (self._may_lose and self.is_beyond_help()):
                return
            assert self.now < deadline, f"a hang of {[each for each in self.clients if each.alive]}"
            self.tick()

    def step(self):
        """Lets one thing happen, if there is any that needs no time."""
        if self.has_news and self.paused and (not self.ready or self.random.random() < 0.05):
            paused, self.paused, self.has_news = self.paused, {}, False
            for channel in paused:
                channel.search()
        if not (ready := self.ready):
            return False
        self._serve(ready.pop(int(self.random.random() * len(ready))), is_whole=False)
        return True

    def tick(self):
        while late := [each for each in self.ready if each.due <= self.now]:
            self.ready = [each for each in self.ready if each.due > self.now]
            self.random.shuffle(late)
            for stream in late:
                self._serve(stream, is_whole=True)
        if self.random.random() < 0.1:
            self.checks.compare_copies()
        if self._server_faults_left and not self._is_protected:
            self._is_protected = not self._outages and self.is_protected()
        self.now += self.tick_seconds
        for process in self.processes:
            process.tick(self.tick_seconds)
        self.progressed()
        self.paused.clear()
        for channel in [*self.wires]:
            if not channel.broken:
                channel.tick()
        self.has_news = True
        due, self.due = self.due, []
        for when, act in due:
            act() if when <= self.now else self.due.append((when, act))

    def _serve(self, stream, is_whole):
        if stream.is_blocked:
            self._blocked.append(stream)
        elif stream.step(is_whole):
            stream.due = self.now + stream.latency if is_whole else stream.due
            self.ready.append(stream)
        else:
            stream.is_ready = False

    def _unblock(self):
        self.ready += self._blocked
        self._blocked = []

    # What the servers do.

    def adopted(self, process, map):
        assert self.maps.setdefault(map.epoch, map) == map, "two maps of one epoch"
        assert map.epoch < _EPOCHS_MAX, "the map never comes to rest"
        if map.epoch > self.map.epoch:
            self.trace(
                self.now, process, "decides", map.epoch, map.primaries, map.backups, map.voters
            )
            for old, new, backup in zip(
                self.map.primaries, map.primaries, map.backups, strict=True
            ):
                self.seen["swaps" if backup == old else "failovers"] += new != old
            self.map = map
        self.has_news = True
        for shard in range(len(self.ids)):
            primary = process.copies.primary(shard)
            is_current = primary and map.primaries[shard] == self.map.primaries[shard]
            if is_current and self.checks.note_primary(shard, primary) and not shard:
                last = (job := primary.machine.job) and job.arbiter.last_verdict
                kept = last.step if last else -1  # The others were never told to anybody.
                self.verdicts = {step: each for step, each in self.verdicts.items() if step < kept}
                self.progressed()

    def progressed(self):
        for job in self.checks.leader(0).machine.shard.jobs.values():
            if (verdict := job.arbiter.last_verdict) is not None:
                self.verdicts[verdict.step] = verdict

    def machine_of(self, copy):
        if copy is None:
            return None
        copies = self.processes[copy.server].copies
        held = copies._primaries.get(copy.token) or copies._backups.get(copy.token)
        return held and held[1].machine

    def lost_shards(self):
        pairs = enumerate(zip(self.map.primaries, self.map.backups, strict=True))
        return [shard for shard, pair in pairs if not any(map(self.machine_of, pair))]

    def is_beyond_help(self):
        voters = self.map.voters
        left = [each for each in self.processes if voters.get(each.index) == each.id]
        has_majority = 2 * sum(bool(self.disks) or each.is_alive for each in left) > len(voters)
        if has_majority and not self.lost_shards():
            return False
        self._ever_lost.update(self.lost_shards())
        assert self._may_lose, f"one fault has cost shards {self.lost_shards()}, or the majority"
        return True

    def is_protected(self):
        living = [each for each in self.processes if each.is_alive]
        if not all(each.council and each.council.map == self.map for each in living):
            return False
        leaders = (self.checks.leader(shard) for shard in range(len(self.ids)))
        if not all(each.followers.only_backup for each in leaders):
            return False
        pipes = (pipe for each in living for pipe in each.sockets if isinstance(pipe, Pipe))
        if any(pipe.out.is_over for pipe in pipes):
            return False
        return all(each.council.standing()["survives"] for each in living)

    def recover(self):
        """Protection and balance come back."""
        deadline, home = self.now + _RECOVERY_SECONDS, layout.home_backups(self.map.servers)
        while not (self.map.ended or self.is_beyond_help()):
            while self.step():
                pass
            places = [copy and copy.server for copy in self.map.primaries + self.map.backups]
            if places == [*range(len(home)), *home] and not self.due and self.is_protected():
                return
            assert self.now < deadline, f"protection and balance do not come back: {self.map}"
            self.tick()

    # The end.

    def check_result(self):
        self.checks.compare_copies()
        if self.has_trainer_faults:  # Whatever has happened, a new trainer can take a step.
            self.outwait_sessions()
            self.enter(last := Trainer(self, 0, 1, 0))
            self.run_until_quiet()
            assert last.error is None, f"the job is of no use any more: {last.error}"
            self.recover()
        # A fault may still be under way, but either copy has all that a trainer has seen.
        pairs = zip(self.map.primaries, self.map.backups, strict=True)
        copies = [[*filter(None, map(self.machine_of, pair))] for pair in pairs]
        audit.check(self, checks.weights_of(each[0] for each in copies))
        self.check_bits()
        for process in self.processes:
            held = sum(part.memory.own_bytes for *_, part in process.copies.shards())
            assert process.memory.used_bytes == held, f"{process} charges memory that no copy has"
        for machine in itertools.chain(*copies):
            machine.shard.delete(machine.job)
            assert machine.memory.own_bytes == 0, "memory is still charged after the job's deletion"

    def outwait_sessions(self):
        deadline = self.now + 3 * self.timeout
        while any(self.checks.leader(shard).clients for shard in range(len(self.ids))):
            assert self.now < deadline, "a session outlasts its client for ever"
            self.tick()

    def check_bits(self):
        if self.is_noisy:
            self.seen["same bits"] += 1
            expected = unbroken(self.script)
            for client, round, view in self.views:
                if round:
                    assert view.tobytes() == expected[round], f"{client} differs before {round}"

    def check_loss(self):
        """It is reported, and nobody has seen anything wrong until then."""
        self.seen["losses"] += 1
        for _ in range(round(10 / self.tick_seconds)):
            self.tick()
            while self.step():
                pass
            if not self.is_beyond_help():  # A vote that nobody knew to be chosen has saved it.
                break
            councils = [each.council for each in self.processes if each.council and each.is_alive]
            told = {shard for each in councils for shard in each.standing()["lost"]}
            if not (self.due or any(each.standing()["survives"] for each in councils)) and (
                told >= {*self.lost_shards()} or not councils
            ):
                break
        else:
            raise AssertionError(f"nobody reports the loss of {self.lost_shards()}")
        self.check_bits()
        for *_, view in self.views:
            audit.check_sent(self, view)

    def stopped(self, client):
        if client.error is not None and client.error["code"] == "lost":
            self.seen["told of a loss"] += 1
            self.is_beyond_help()
            assert client.error["shard"] in self._ever_lost, "a shard that lives is called lost"
        elif not (client.error and self._may_lose and self.is_beyond_help()):
            super().stopped(client)

    # Faults.

    def inject(self):
        if self.checks.leader(0).machine.job is None or self._calm:
            return
        if self._faults_left:
            super().inject()
        elif self.steps:
            self._saves_left -= 1
            self.seen["save"] += 1
            self.save(None)

    def inject_into_servers(self):
        if self._calm or not (self._is_protected or self._is_hasty):
            return
        random = self.random
        fault = random.choice(self._server_faults)
        process = random.choice([each for each in self.processes if each.is_alive] or [None])
        if process is not None:
            self.trace(self.now, process, f"FAULT: {fault.__name__}")
            self.seen[fault.__name__] += 1
            self._may_lose |= not self._is_protected
            self._is_protected, self._spare_seconds = False, self.random.choice((1, 4, 7))
            fault(process)
        self._server_faults_left -= 1
        self._next_fault = self.messages + random.choice((0, random.randrange(self._length // 4)))

    def after_outage(self, seconds, heal):
        def end():
            self.trace(self.now, "an outage ends")
            self._outages -= 1
            heal()
            self._unblock()

        self._outages += 1
        self.due.append((self.now + self.random.choice(seconds), end))

    def kill_server(self, process, away=(0, 0, 0.5, 1)):
        def start():
            incarnation = f"start {next(self.numbers)}"
            self.trace(self.now, process, "starts again")
            id = process.id if self.disks else incarnation
            self.processes[process.index] = Process(self, process.index, id, incarnation)
            self._is_protected = False

        process.kill()
        self._unblock()
        for other in self.processes:
            if other.is_alive and (process.index, other.index) not in self.cuts:
                other.note_gone(process.index)
        seconds = self.random.choice((*away, 4) if len(self.ids) > 3 else away)
        self.due.append((self.now + seconds, start))

    def crash_host(self, process):
        """Nothing tells the others."""
        self._cut_off(process, [None, *range(len(self.ids))], (3,))
        self.kill_server(process, (3,))

    def freeze(self, process):
        process.is_frozen = True
        self.after_outage((1, 2.5, 3, 3.5, 5), lambda: setattr(process, "is_frozen", False))

    def oversleep(self, process):
        """It wakes up with its old map, and clients find it before the other servers do."""

        def wake():
            process.is_frozen, self._breaks_left = False, 6

        process.is_frozen = True
        self.after_outage((5, 6), wake)
        self._cut_off(process, range(len(self.ids)), (8,))
        self._spare_seconds, self._tick_rate = 7.0, 0.05

    def isolate(self, process):
        """Its clients may still reach it."""
        self._cut_off(process, [None] * self.random.randrange(2) + [*range(len(self.ids))])

    def part(self, process):
        """From one other server, perhaps in one direction only."""
        other = self.random.choice([each for each in self.processes if each is not process])
        pairs = [(process.index, other.index), (other.index, process.index)]
        self._cut(pairs[: self.random.choice((1, 2))])

    def cut_pipe(self, process):
        if pipes := [each for each in process.sockets if isinstance(each, Pipe)]:
            (pipe := self.random.choice(pipes)).out.cut()
            pipe.other.out.cut()

    def break_connection(self, process):
        if connections := [each for each in process.sockets if isinstance(each, Connection)]:
            (connection := self.random.choice(connections)).up.cut()
            connection.down.cut()

    def _cut_off(self, process, others, seconds=(1, 2.5, 3, 3.5, 5)):
        pairs = [(process.index, other) for other in others if other != process.index]
        self._cut(pairs + [pair[::-1] for pair in pairs], seconds)

    def _cut(self, pairs, seconds=(1, 2.5, 3, 3.5, 5)):
        new = set(pairs) - self.cuts
        self.cuts |= new
        self.after_outage(seconds, lambda: self.cuts.difference_update(new))
