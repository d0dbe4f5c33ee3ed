"""A trainer of dense float32 parameters in `Sync`, to go with docs/reference/protocol.md.

    with Trainer(["127.0.0.1:7000"], "demo", rank=0, world_size=1) as trainer:
        w = trainer.register("w", np.zeros((256, 256)), lr=0.1)
        trainer.step({"w": np.ones((256, 256))})  # w now has the new weights.

It blocks, and has no token, TLS, resuming or shared memory. After an error it is of no more use.
"""

import itertools
import math
import secrets
import socket
import struct
from dataclasses import dataclass

import msgpack
import numpy as np

PREFIX = struct.Struct("<4sHHII")  # Magic, frame version, flags, header bytes, payload bytes.
MAGIC = b"TWF\n"
F32 = np.dtype("<f4")
ROW_BYTES_MAX = 4 << 20
SMALL_BYTES_MAX = 32 << 10
PACK_PARAMS_MAX = (512 << 10) // SMALL_BYTES_MAX  # So many fit, whatever their sizes.


class ServerError(Exception):
    """An `error` message. Its arguments are the code and the text."""


class Shard:
    """The connection to one shard. It passes each `values` message to `on_values`."""

    def __init__(self, host, port, timeout, on_values):
        self.socket = socket.create_connection((host, port), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream = self.socket.makefile("rb")
        self.on_values = on_values
        self.numbers = itertools.count(1)
        self.incoming = self._messages()

    def send(self, operation, fields, tensor=None):
        """Sends one message in a frame of its own, and returns its number."""
        number = next(self.numbers)
        tensors = [] if tensor is None else [["f32", tensor.size]]
        header = msgpack.packb([[operation, number, fields, tensors]])
        payload = b"" if tensor is None else tensor.tobytes()
        self.socket.sendall(PREFIX.pack(MAGIC, 1, 0, len(header), len(payload)) + header + payload)
        return number

    def expect(self, wanted, number):
        """Reads up to the message `wanted` of request `number`, and returns its fields."""
        while True:
            operation, request, fields, tensors = next(self.incoming)
            if operation == "error":
                raise ServerError(fields["code"], fields["message"])
            if operation == "values":
                self.on_values(fields, *tensors)
            elif (operation, request) == (wanted, number):
                return fields

    def ask(self, operation, fields, tensor=None):
        return self.expect("ok", self.send(operation, fields, tensor))

    def close(self):
        self.stream.close()
        self.socket.close()

    def _messages(self):
        while True:
            magic, version, _, header_bytes, _ = PREFIX.unpack(self._read(PREFIX.size))
            if (magic, version) != (MAGIC, 1):
                raise ConnectionError("the peer is not an aiops server")
            for operation, request, fields, specs in msgpack.unpackb(self._read(header_bytes)):
                # Only f32 parameters are bound, so only f32 tensors come.
                tensors = [np.frombuffer(self._read(4 * count), F32) for _, count in specs]
                yield operation, request, fields, tensors

    def _read(self, size):
        data = self.stream.read(size)
        if len(data) < size:
            raise ConnectionError("the server closed the connection")
        return data


@dataclass
class Parameter:
    id: int
    weights: np.ndarray
    owners: list[int]  # A shard number for each block.

    @property
    def small(self):
        return len(self.owners) == 1 and self.weights.nbytes <= SMALL_BYTES_MAX

    def run(self, block, count=1):
        """The slice of the flat parameter that `count` blocks from `block` on hold."""
        shape = self.weights.shape
        width = math.prod(shape[1:])
        if width * F32.itemsize > ROW_BYTES_MAX:
            width = 1
        height, blocks = self.weights.size // width, len(self.owners)
        return slice(block * height // blocks * width, (block + count) * height // blocks * width)


class Trainer:
    """`addresses` has one `HOST:PORT` for each server, however many shards that has."""

    def __init__(self, addresses, job, rank, world_size, timeout=30):
        self.shards = []
        self.by_name, self.by_id = {}, {}
        try:
            servers = self._greet(addresses, job, timeout)
            self._join(servers, rank, world_size)
        except BaseException:
            self._close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        try:
            if error is None:
                for shard in self.shards:
                    shard.ask("leave", {})
        finally:
            self._close()

    def register(self, name, initial, **sgd):
        """Returns the replica, which each step updates. Only rank 0's `initial` values count."""
        weights = np.array(initial, F32, order="C")
        declaration = {
            "name": name,
            "shape": weights.shape,
            "dtype": "f32",
            "dispatcher": "balanced",
            "optimizer": {"kind": "SGD", "settings": sgd},
        }
        placement = self.shards[0].ask("declare", declaration)
        owners = np.frombuffer(placement["owners"], "<u2").tolist()
        param = Parameter(placement["param"], weights, owners)
        self.by_name[name] = self.by_id[param.id] = param

        for owner in set(owners):
            self.shards[owner].ask("bind", placement)
        if placement["draft"]:
            for block, owner in enumerate(owners):
                fields = {"param": param.id, "block": block, "draft": True}
                self.shards[owner].ask("assign", fields, weights.reshape(-1)[param.run(block)])
            self.shards[0].ask("publish", {"param": param.id})
        else:
            for owner in set(owners):
                self.shards[owner].ask("pull", {"param": param.id})
        return weights

    def step(self, gradients):
        """Takes one round with `{name: gradient}`, and returns the arbiter's answer."""
        flat = {}
        for name, gradient in gradients.items():
            param = self.by_name[name]
            flat[param.id] = np.asarray(gradient, F32).reshape(param.weights.size)
        commits = [
            {"step": self.round, "skip": False, "scale": 1.0, "sent": self._push(owner, flat)}
            for owner in range(len(self.shards))
        ]

        arbiter, *others = self.shards
        numbers = [arbiter.send("commit", commits[0])]
        if others:
            verdict = arbiter.expect("verdict", numbers[0])
            for shard, commit in zip(others, commits[1:], strict=True):
                numbers.append(shard.send("commit", {**commit, "verdict": verdict}))
        answers = [shard.expect("ok", n) for shard, n in zip(self.shards, numbers, strict=True)]
        self.round += 1
        refused = [id for answer in answers for id in answer["rejected"] + answer["overflowed"]]
        if refused:
            raise FloatingPointError(f"the gradients or updates of {refused} were not finite")
        return answers[0]

    def _greet(self, addresses, job, timeout):
        """Connects to every shard, puts them in order, and returns their ids."""
        ids = {}

        def hello(host, port):
            # The socket waits longer than the server, whose error says who is missing.
            shard = Shard(host, port, timeout + 5, self._write)
            self.shards.append(shard)
            fields = {"versions": [2], "session": secrets.token_hex(16), "job": job}
            answer = shard.ask("hello", {**fields, "timeout": timeout})
            ids[shard] = answer["server"]
            return answer["group"]

        for address in addresses:
            host, port = address.rsplit(":", 1)
            if group := hello(host, int(port)):
                for index, other_port in enumerate(group["ports"]):
                    if index != group["index"]:
                        hello(host, other_port)
        self.shards.sort(key=ids.get)
        return sorted(ids.values())

    def _join(self, servers, rank, world_size):
        join = {"servers": servers, "rank": rank, "world_size": world_size}
        join["mode"] = {"kind": "sync"}
        ticket = self.shards[0].ask("join", join)["ticket"]
        for shard in self.shards[1:]:
            shard.ask("join", {**join, "ticket": ticket})
        self.round = ticket["step"]

    def _push(self, owner, gradients):
        """Sends one shard its part of the gradients, and returns the `sent` of its commit."""
        shard = self.shards[owner]
        params = [self.by_id[id] for id in gradients if owner in self.by_id[id].owners]
        for param in params:
            for block, its_owner in enumerate(param.owners):
                if its_owner == owner and not param.small:
                    fields = {"param": param.id, "block": block}
                    shard.send("push", fields, gradients[param.id][param.run(block)])
        small = [param.id for param in params if param.small]
        for start in range(0, len(small), PACK_PARAMS_MAX):
            pack = small[start : start + PACK_PARAMS_MAX]
            shard.send("push", {"params": pack}, np.concatenate([gradients[id] for id in pack]))
        return [[param.id, 1, 0] for param in params]

    def _write(self, fields, values):
        """Copies a pack or a run of weights into the replicas."""
        if "params" in fields:
            parts = np.split(values, np.cumsum(fields["sizes"][:-1], dtype=int))
            for id, part in zip(fields["params"], parts, strict=True):
                self.by_id[id].weights.reshape(-1)[:] = part
        else:
            param = self.by_id[fields["param"]]
            param.weights.reshape(-1)[param.run(fields["block"], fields.get("count", 1))] = values

    def _close(self):
        for shard in self.shards:
            shard.close()
