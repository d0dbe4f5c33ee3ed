"""Reads and writes the user's arrays, whether they are on the host or on a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import TypeAlias, TypeVar

import numpy as np

from aiops import device
from aiops.client.cluster import Cluster
from aiops.device import Destination, DeviceArray, DeviceDestination, Flat, HostDestination
from aiops.device.staging import Gate
from aiops.errors import Error, Timeout
from wire import Array

T = TypeVar("T")
AnyDestination: TypeAlias = HostDestination | DeviceDestination
Piece: TypeAlias = tuple[slice | Array, Array]  # A span of elements, or rows; and their values.


class Transfers:
    """Copies values between the user's arrays and the host. Waits for a GPU are on a thread."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._staging = cluster.staging

    def destination(self, what: str, value: object) -> AnyDestination:
        array = device.writable(what, value)
        if isinstance(array, np.ndarray):
            return HostDestination(what, array)
        return DeviceDestination(what, array, self._staging)

    @staticmethod
    def contents(destination: AnyDestination) -> Flat:
        """Returns the flat values of a destination that nothing has been received into yet."""
        if isinstance(destination, HostDestination):
            return destination.flat
        return device.flattened("an array", destination.target, destination.dtype)

    def begin(self, destinations: Collection[Destination]) -> None:
        """Lets values be received into these destinations from now on."""
        if on_gpu := _on_gpu(destinations):
            self._staging.begin(on_gpu)

    @contextlib.asynccontextmanager
    async def filling(self, destinations: Collection[Destination]) -> AsyncIterator[None]:
        """Surrounds a wait for values. On exit, they are visible in the user's arrays."""
        self.begin(on_gpu := _on_gpu(destinations))
        try:
            yield
        finally:
            self._staging.end(on_gpu)
        for each in on_gpu:
            if (rows := each.take_rows()) is not None:
                each.scatter(*[await self._to_device(part, each.target) for part in rows])
        for destination in destinations:
            destination.finish()

    async def on_host(self, what: str, value: object) -> Array:
        """Returns `value` as a NumPy array, copied from its GPU if it is on one."""
        array = device.readable(what, value)
        if isinstance(array, np.ndarray):
            return array
        flat = await self.flat_on_host(device.flattened(what, array, array.dtype))
        return flat.reshape(array.shape)

    async def flat_on_host(self, flat: Flat) -> Array:
        if isinstance(flat, np.ndarray):
            return flat
        return await self._off_the_loop(functools.partial(self._staging.copy_to_host, flat))

    async def read(self, destination: AnyDestination, rows: Array | None = None) -> Array:
        """Returns the present values of the user's array, or some rows of it, flat and on the
        host."""
        array = destination.array
        if rows is not None and isinstance(array, np.ndarray):
            array = array[rows]
        elif rows is not None and not isinstance(array, np.ndarray):
            array = array.take_rows(await self._to_device(rows, array))
        return await self.flat_on_host(device.flattened("an array", array, destination.dtype))

    async def write(self, changes: Mapping[AnyDestination, list[Piece]]) -> None:
        gate, on_gpu = Gate(), _on_gpu(changes)

        def put(destination: AnyDestination) -> None:
            for where, values in changes[destination]:
                if not isinstance(where, slice):
                    destination.put_rows(where, values)
                elif isinstance(destination, DeviceDestination):
                    self._staging.copy_to_device(values, destination, where.start, gate)
                else:
                    destination.landing(where)[:] = values
                    destination.landed(where, values)

        async with self.filling(changes):
            for destination in changes.keys() - on_gpu:
                put(destination)
            try:
                if on_gpu:
                    await self._off_the_loop(lambda: list(map(put, on_gpu)))
            finally:
                gate.close()

    async def fill(self, destination: DeviceDestination, flat: Array) -> None:
        await self.write({destination: [(slice(0, flat.size), flat)]})

    async def _to_device(self, array: Array, beside: DeviceArray) -> DeviceArray:
        result = beside.empty(array.shape, array.dtype)
        await self.fill(DeviceDestination("an array", result, self._staging), array.ravel())
        return result

    async def _off_the_loop(self, copy: Callable[[], T]) -> T:
        timeout, running = self._cluster.settings.timeout, self._cluster.monitor.start(copy)
        await self._cluster.monitor.wait(running.done, timeout)
        if not running.done():
            raise Timeout(f"a copy waited {timeout:g} s for the work queued before it on the GPU")
        if (error := running.exception()) is not None:
            raise Error(f"a copy between the GPU and the host failed: {error}") from error
        return running.result()


def _on_gpu(destinations: Collection[Destination]) -> list[DeviceDestination]:
    return [each for each in destinations if isinstance(each, DeviceDestination)]
