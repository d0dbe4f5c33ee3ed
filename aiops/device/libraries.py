"""Arrays on a GPU. Whatever is not a plain copy is done by the array's own library, on that
library's current stream, so its allocator and its ordering stay right."""

from __future__ import annotations

import contextlib
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from aiops.device import cuda
from aiops.errors import InvalidType
from wire import BFLOAT16, DType
from wire.dtypes import CODES

_BY_NAME = {dtype.name: dtype for dtype in CODES}


class DeviceArray(ABC):
    """An array on a GPU, behind the few operations that the client needs."""

    dtype: DType
    device: int
    pointer: int
    contiguous: bool
    strides: tuple[int, ...]
    library: Any
    sources: object = None  # Keeps alive the memory from which this is still being filled.

    def __init__(self, native: Any) -> None:
        self.native = native
        self.shape: tuple[int, ...] = tuple(native.shape)
        self.size = math.prod(self.shape)

    @abstractmethod
    def stream(self) -> int:
        """Returns the calling thread's current stream on this array's device."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Self:
        """Returns a new contiguous array on the same device."""

    @abstractmethod
    def copy_from(self, source: Self) -> None: ...

    @abstractmethod
    def put_rows(self, rows: Self, values: Self) -> None: ...

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which the library's operations run on this array's device."""
        return contextlib.nullcontext()

    def take_rows(self, rows: Self) -> Self:
        with self.current():
            return type(self)(self.native[rows.native])

    def copied(self, dtype: DType) -> Self:
        copy = self.empty(self.shape, dtype)
        copy.copy_from(self)
        return copy

    def fence(self) -> cuda.Event:
        return cuda.Event(self.device, self.stream())


class CupyArray(DeviceArray):
    """A `DeviceArray` of CuPy's."""

    def __init__(self, native: Any) -> None:
        super().__init__(native)
        self.dtype, self.device = native.dtype, native.device.id
        self.pointer, self.contiguous = native.data.ptr, native.flags.c_contiguous
        self.strides, self.library = native.strides, cuda.cupy()

    def current(self) -> contextlib.AbstractContextManager[object]:
        return cuda.on(self.device)

    def stream(self) -> int:
        return int(cuda.cupy().cuda.get_current_stream(self.device).ptr)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Self:
        with self.current():
            return type(self)(cuda.cupy().empty(shape, dtype))

    def copy_from(self, source: Self) -> None:
        with self.current():
            cuda.cupy().copyto(self.native, source.native, casting="unsafe")

    def put_rows(self, rows: Self, values: Self) -> None:
        with self.current():
            self.native[rows.native] = values.native


class TorchArray(DeviceArray):
    """A `DeviceArray` of torch's."""

    def __init__(self, native: Any) -> None:
        super().__init__(native)
        cuda.cupy()  # Says what is missing, before anything is sent.
        self.dtype, self.device = torch_dtype(native), native.device.index
        self.pointer, self.contiguous = native.data_ptr(), native.is_contiguous()
        self.strides, self.library = native.stride(), sys.modules["torch"]

    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self.device).cuda_stream)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Self:
        kind = getattr(sys.modules["torch"], dtype.name)
        return type(self)(self.native.new_empty(shape, dtype=kind))

    def copy_from(self, source: Self) -> None:
        self.native.copy_(source.native)

    def put_rows(self, rows: Self, values: Self) -> None:
        self.native[rows.native] = values.native


def torch_dtype(tensor: Any) -> DType:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in _BY_NAME:
        raise InvalidType(f"a tensor of dtype {tensor.dtype} cannot be sent; convert it")
    return _BY_NAME[name]


def from_torch(what: str, tensor: Any) -> Any:
    """Returns a NumPy view of a tensor on the host, or a `TorchArray`. Neither is a copy."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise InvalidType(f"{what} must be a plain dense tensor, got layout {tensor.layout}")
    # Unlike detach(), this has its own version counter: our writes must not upset autograd.
    tensor = tensor.data
    if _is_on_gpu(tensor):
        return TorchArray(tensor)
    if not tensor.is_cpu:
        raise InvalidType(f"{what} is on the device {tensor.device}; it must be on a CPU or CUDA")
    if torch_dtype(tensor) == BFLOAT16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return np.asarray(tensor.numpy())


def _is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


class DeviceSpan:
    """A run of a contiguous array's elements, which may be read once `fence` is reached. It is
    sliced and sized as a flat NumPy array is, and keeps the array's memory alive."""

    __slots__ = ("array", "dtype", "fence", "nbytes", "pointer", "size", "start")

    def __init__(self, array: DeviceArray, fence: cuda.Event, start: int, stop: int) -> None:
        self.array, self.fence, self.dtype = array, fence, array.dtype
        self.start, self.size = start, stop - start
        self.nbytes = self.size * self.dtype.itemsize
        self.pointer = array.pointer + start * self.dtype.itemsize

    def __getitem__(self, span: slice) -> DeviceSpan:
        start, stop, _ = span.indices(self.size)
        return DeviceSpan(self.array, self.fence, self.start + start, self.start + stop)

    @property
    def kind(self) -> Hashable:
        """The library, GPU and dtype. Spans of one kind can be concatenated."""
        return type(self.array), self.array.device, self.dtype

    def view(self) -> Any:
        """Returns these elements as a flat array of their library."""
        flat = self.array.native.reshape(-1)
        return flat if self.size == self.array.size else flat[self.start : self.start + self.size]


def concatenated(spans: Sequence[DeviceSpan]) -> DeviceSpan:
    """Returns spans of one kind end to end, gathered by one operation on this thread's current
    stream. That stream first waits for the fences that were taken on others."""
    if len(spans) == 1:
        return spans[0]
    first = spans[0].array
    stream = first.stream()
    for span in spans:
        span.fence.make_wait(stream)
    with first.current():
        result = first.empty((sum(span.size for span in spans),), first.dtype)
        first.library.concatenate([span.view() for span in spans], out=result.native)
    result.sources = tuple(spans)  # Another stream's allocator would reuse them too early.
    return DeviceSpan(result, result.fence(), 0, result.size)
