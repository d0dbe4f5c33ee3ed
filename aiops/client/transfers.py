"""Reads and writes the user's arrays, whether they are on the host or on a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from aiops import device
from aiops.client.cluster import Cluster
from aiops.client.waiting import Condition
from aiops.device import (
    Destination,
    DeviceArray,
    DeviceDestination,
    DeviceSpan,
    Flat,
    HostDestination,
)
from aiops.device.fetching import Fetch
from aiops.device.staging import Gate
from aiops.errors import Error, Timeout
from aiops.protocol import columns
from wire import Array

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

    async def wait_for_device(self, destinations: Collection[Destination]) -> None:
        """Does `begin()`, and waits until the GPU has finished what the caller queued before it.

        Values that were asked for sooner would hold up the receiving thread, and with it the
        receipts that free the buffers of uploads. Destinations that had begun are not waited for.
        """
        if on_gpu := _on_gpu(destinations):
            for fence in self._staging.begin(on_gpu):
                if not fence.reached:
                    await self._off_the_loop(fence.wait)

    def end(self, destinations: Collection[Destination]) -> None:
        """Makes the work that the caller queues from now on wait for what has been received."""
        self._staging.end(_on_gpu(destinations))

    async def finish(self, destinations: Collection[Destination]) -> None:
        """Does `end()`, and makes all that has been received visible in the user's arrays."""
        self._staging.end(on_gpu := _on_gpu(destinations))
        for each in on_gpu:
            if (rows := each.take_rows()) is not None:
                each.scatter(*[await self._to_device(part, each.target) for part in rows])
        for destination in destinations:
            destination.finish()

    @contextlib.asynccontextmanager
    async def filling(self, destinations: Collection[Destination]) -> AsyncIterator[None]:
        """Surrounds a wait for values. On exit, they are visible in the user's arrays."""
        try:
            await self.wait_for_device(destinations)
            yield
        except BaseException:
            self.end(destinations)
            raise
        await self.finish(destinations)

    async def on_host(self, what: str, value: object) -> Array:
        """Returns `value` as a NumPy array, copied from its GPU if it is on one."""
        array = device.readable(what, value)
        if isinstance(array, np.ndarray):
            return array
        flat = await self.flat_on_host(device.flattened(what, array, array.dtype))
        return flat.reshape(array.shape)

    async def ids_on_host(self, what: str, ids: object) -> object:
        """Returns ids for `table_ids()` or `row_ids()`, from their GPU if they are on one."""
        if not device.is_foreign(ids):
            return ids
        if columns.is_jagged(ids):
            parts = [await self.on_host(what, part) for part in columns.jagged_parts(what, ids)]
            return columns.between(*parts).values
        return await self.on_host(what, ids)

    async def flat_on_host(self, flat: Flat) -> Array:
        if isinstance(flat, np.ndarray):
            return flat
        await self.wait_for_fetches([fetch := self.start_fetch(flat)])
        return fetch.values

    def start_fetch(self, span: DeviceSpan) -> Fetch:
        """Copies a span to the host in the background, as soon as the GPU has produced it."""
        return self._staging.fetcher.start(span, self._cluster.monitor.notify)

    async def wait_for_fetches(self, fetches: Iterable[Fetch]) -> None:
        for fetch in fetches:
            if fetch.missing:
                await self._wait_for_fetch(fetch)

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

    async def _wait_for_fetch(self, fetch: Fetch) -> None:
        cluster, fetcher = self._cluster, self._staging.fetcher
        await self._wait(lambda: not fetch.missing or fetcher.failure or cluster.closed)
        if fetch.missing:
            cluster.check()
            raise _failed(fetcher.failure) from fetcher.failure

    async def _off_the_loop(self, work: Callable[[], object]) -> None:
        running = self._cluster.monitor.start(work)
        await self._wait(running.done)
        if (error := running.exception()) is not None:
            raise _failed(error) from error

    async def _wait(self, over: Condition) -> None:
        timeout = self._cluster.settings.timeout
        await self._cluster.monitor.wait(over, timeout)
        if not over():
            raise Timeout(f"a copy waited {timeout:g} s for the work queued before it on the GPU")


def _failed(error: BaseException | None) -> Error:
    return Error(f"a copy between the GPU and the host failed: {error}")


def _on_gpu(destinations: Collection[Destination]) -> list[DeviceDestination]:
    return [each for each in destinations if isinstance(each, DeviceDestination)]
