"""What kernels in several files share."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from aiops.kernels.compiler import inlined
from wire import Array

ROWS_AHEAD = 32
LINE_BYTES = 64
_CACHE_LINE_ELEMENTS = 16
_PREFETCH_ELEMENTS_MAX = 256
_LANES = 8

# A table's ids fall into a fixed number of partitions, and each shard owns a run of them.
PARTITION_BITS = 12
PARTITIONS = 1 << PARTITION_BITS

u64 = np.uint64


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetches into the second-level cache, which can wait for more lines than the first."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        i32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(prefetch, [address, i32(0), i32(2), i32(1)])

    return types.void(array, types.int64), generate


def _stream_line(typing_context: Any, target: Any, source: Any, index: Any) -> Any:
    """Copies a cache line past the caches, to a target that is aligned to one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE_BYTES // 8)
        starts = [
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args[:2], args, strict=False)
        ]
        to, at = (builder.bitcast(builder.gep(s, [args[2]]), line.as_pointer()) for s in starts)
        store = builder.store(builder.load(at, align=1), to, align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(target, source, types.int64), generate


def _fence(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def _array_at(typing_context: Any, address: Any, size: Any, dtype: Any) -> Any:
    """Returns the flat array at an address, or an empty one if that is 0. numba's own `carray()`
    needs reference counts."""
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, element = (
            context.make_array(kind)(context, builder),
            context.get_data_type(kind.dtype),
        )
        itemsize = context.get_constant(types.intp, context.get_abi_sizeof(element))
        length = builder.select(cgutils.is_null(builder, args[0]), args[0], args[1])
        data = builder.inttoptr(args[0], element.as_pointer())
        context.populate_array(
            array, data=data, shape=[length], strides=[itemsize], itemsize=itemsize, meminfo=None
        )
        return array._getvalue()

    return kind(types.int64, types.int64, dtype), generate


def _lanes_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    start = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(start, ir.VectorType(ir.FloatType(), _LANES).as_pointer())


def _in_all_lanes(builder: Any, value: Any) -> Any:
    lanes = ir.VectorType(value.type, _LANES)(ir.Undefined)
    for lane in range(_LANES):
        lanes = builder.insert_element(lanes, value, ir.IntType(32)(lane))
    return lanes


def _add_lanes(
    typing_context: Any, target: Any, at: Any, source: Any, start: Any, factor: Any, keeps: Any
) -> Any:
    """Does `add_row()` for `_LANES` values. LLVM's own vector loops spend longer on getting
    started than a short row takes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to = _lanes_at(context, builder, target, args[0], args[1])
        values = builder.load(_lanes_at(context, builder, source, args[2], args[3]), align=4)
        values = builder.fmul(values, _in_all_lanes(builder, args[4]))
        # A mask and not a branch, which would be mispredicted. Adding to -0 changes no bit.
        mask = _in_all_lanes(builder, builder.sext(args[5], ir.IntType(32)))
        minus_zero = builder.and_(
            builder.not_(mask), _in_all_lanes(builder, ir.IntType(32)(1 << 31))
        )
        old = builder.and_(builder.bitcast(builder.load(to, align=4), mask.type), mask)
        old = builder.bitcast(builder.or_(old, minus_zero), values.type)
        builder.store(builder.fadd(old, values), to, align=4)

    integer = types.int64
    return types.void(target, integer, source, integer, types.float32, types.boolean), generate


def _bitcast(source: Any, target: Any) -> Any:
    def typer(typing_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(typer)


prefetch = intrinsic(_prefetch)
stream_line = intrinsic(_stream_line)
fence = intrinsic(_fence)
array_at = intrinsic(_array_at)
bits_of = _bitcast(types.float32, types.uint32)
float_of = _bitcast(types.uint32, types.float32)
add_lanes = intrinsic(_add_lanes)


@inlined
def add_row(
    target: Array, at: int, source: Array, start: int, width: int, factor: Any, keeps: Any
) -> None:
    """Adds `source[start:][:width] * factor` to `target[at:][:width]`, in float32. Unless it
    `keeps` what is there, it overwrites that."""
    j = 0
    while j + _LANES <= width:
        add_lanes(target, at + j, source, start + j, factor, keeps)
        j += _LANES
    while j < width:
        value = source[u64(start + j)] * np.float32(factor)
        target[u64(at + j)] = target[u64(at + j)] + value if keeps else value
        j += 1


@inlined
def prefetch_row(array: Array, start: int, width: int) -> None:
    if len(array):
        count = min(width, _PREFETCH_ELEMENTS_MAX)
        for offset in range(0, count, _CACHE_LINE_ELEMENTS):
            prefetch(array, start + offset)
        prefetch(array, start + count - 1)  # Rows do not begin where cache lines do.


@inlined
def mix(value: Any) -> Any:
    """SplitMix64's permutation of 64 bits. Saved tables depend on it."""
    x = u64(value) + u64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> u64(27))) * u64(0x94D049BB133111EB)
    return x ^ (x >> u64(31))


@inlined
def partition_of(key: int) -> Any:
    return np.int64(mix(key) >> u64(64 - PARTITION_BITS))
