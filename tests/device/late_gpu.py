"""A stand-in for the part of CuPy that aiops uses. Its "GPU" is host memory, its streams are
threads, and its copies finish late, so whatever is not ordered by an event goes wrong."""

import collections
import ctypes
import itertools
import queue
import sys
import threading
import time
import types
import weakref

import numpy as np

COPY_DELAY_SECONDS = 0.002
_handles, _numbers, _local = {}, itertools.count(1), threading.local()
pinned_blocks, waits_on_main_thread = [], []
calls = collections.Counter()  # Of each function of CUDA.
contexts = set()  # The GPUs on which the process has a context.


def call(name):
    """Counts a call. As in CUDA, it makes a context on the thread's GPU."""
    calls[name] += 1
    contexts.add(get_device())


def get_device():
    return getattr(_local, "device", 0)


def set_device(device):
    _local.device = device
    call("setDevice")


def cuDevicePrimaryCtxGetState(device, flags, active):
    active[0] = device in contexts


class Stream:
    def __init__(self, non_blocking=False):
        call("streamCreate")
        self.ptr = next(_numbers)
        _handles[self.ptr], self._work = self, queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def __enter__(self):
        self._before, _local.stream = get_current_stream(), self
        return self

    def __exit__(self, *_):
        _local.stream = self._before

    def launch_host_func(self, function, argument):
        self.put(lambda: function(argument))

    def put(self, function):
        self._work.put(function)

    def _run(self):
        for function in iter(self._work.get, None):
            function()
            del function


class HostStream:
    """Stream 0 stands for torch on the CPU, which does its work at once."""

    ptr = 0

    def put(self, function):
        function()


class Event:
    def __init__(self, block, disable_timing):
        call("eventCreate")
        self.ptr = next(_numbers)
        _handles[self.ptr] = self

    @property
    def done(self):
        call("eventQuery")
        return self.reached.is_set()

    def synchronize(self):
        call("eventSynchronize")
        if threading.current_thread() is threading.main_thread():
            waits_on_main_thread.append(self)
        self.reached.wait()


def event_record(event, stream):
    """Whoever waits already keeps waiting for the event's earlier point."""
    call("eventRecord")
    reached = _handles[event].reached = threading.Event()
    _handles[stream].put(reached.set)


def stream_wait_event(stream, event):
    call("streamWaitEvent")
    _handles[stream].put(_handles[event].reached.wait)


def get_current_stream(device=0):
    return getattr(_local, "stream", _handles[0])


def memcpy(target, source, nbytes, kind, stream):
    call("memcpyAsync")
    on_host = target if kind == 2 else source
    assert any(0 <= on_host - block.ctypes.data <= block.nbytes - nbytes for block in pinned_blocks)
    _handles[stream].put(lambda: time.sleep(COPY_DELAY_SECONDS))
    _handles[stream].put(lambda: ctypes.memmove(target, source, nbytes))


def alloc_pinned_memory(nbytes):
    call("hostAlloc")
    pinned_blocks.append(np.zeros(nbytes, np.uint8))
    return pinned_blocks[-1].data


def host_register(pointer, nbytes, flags):
    call("hostRegister")
    pinned_blocks.append(np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(pointer)))


class ndarray:
    def __init__(self, memory, base=None):
        self._memory, self.shape, self.dtype = memory, memory.shape, memory.dtype
        self.flags, self.strides = memory.flags, memory.strides
        self.device = base.device if base else types.SimpleNamespace(id=get_device())
        self._owner = base._owner if base else set()  # Stands for the allocation.
        self.data = types.SimpleNamespace(ptr=memory.ctypes.data)

    @property
    def T(self):
        return ndarray(self._memory.T, self)

    def reshape(self, shape):
        return ndarray(self._memory.reshape(shape, copy=False), self)

    def __setitem__(self, rows, values):
        get_current_stream().put(lambda: self._memory.__setitem__(rows._memory, values._memory))

    def __getitem__(self, rows):
        if isinstance(rows, slice):
            return ndarray(self._memory[rows], self)
        result = empty(rows.shape + self.shape[1:], self.dtype)
        get_current_stream().put(lambda: self._memory.take(rows._memory, 0, result._memory))
        return result

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, **_):
        return self

    def fill(self, value):
        get_current_stream().put(lambda: self._memory.fill(value))

    def get(self):
        result = queue.SimpleQueue()
        get_current_stream().put(lambda: result.put(self._memory.copy()))
        return result.get(timeout=30)


def asarray(array):
    return ndarray(np.array(array))


def empty(shape, dtype):
    call("malloc")
    return ndarray(np.full(shape, 77, dtype))


def copyto(target, source, casting="same_kind"):
    get_current_stream().put(lambda: np.copyto(target._memory, source._memory, casting))


def concatenate(arrays, out):
    """As in CUDA, queued work does not keep its arrays alive."""
    call("concatenate")
    sources, target = [weakref.ref(each._owner) for each in arrays], out._memory
    parts = [each._memory for each in arrays]

    def run():
        np.concatenate(parts, out=target)
        if any(source() is None for source in sources):
            target.fill(66)

    get_current_stream().put(run)


def from_dlpack(value):
    return value.__dlpack__()


def is_available():
    return True


_handles[0] = HostStream()
cuda = sys.modules[__name__]
runtime = types.SimpleNamespace(
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
    CUDARuntimeError=RuntimeError,
    hostRegister=host_register,
    hostUnregister=lambda pointer: None,
    memcpyAsync=memcpy,
    eventRecord=event_record,
    streamWaitEvent=stream_wait_event,
    getDevice=get_device,
    setDevice=set_device,
)
