"""Single machine operations that Numba has no name for. Only loops can call them.

A *mask* is a uint64 with a bit for each of 64 consecutive words. LLVM picks AVX-512, AVX2 or NEON
for the vectors that make one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

MASK_WORDS = 64
BYTES = np.zeros(0, np.uint8)  # As the `like` of `array_at`.

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


# Each function below gets its arguments' types, and returns a signature and what emits LLVM's code.
# A loop calls it without `typing`, which type checkers cannot follow.
_operation: Callable[[Any], Any] = intrinsic


@_operation
def array_at(typing: Any, address: Any, size: Any, like: Any) -> Any:
    """The ``size`` items at an address, as an array of the dtype of ``like``."""
    kind = types.Array(like.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        array = context.make_array(kind)(context, builder)
        itemsize = _INT64(kind.dtype.bitwidth // 8)
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(
            array,
            data=data,
            shape=[values[1]],
            strides=[itemsize],
            itemsize=itemsize,
            meminfo=None,
        )
        return array._getvalue()

    return kind(types.int64, types.int64, like), emit


@_operation
def address_of(typing: Any, array: Any) -> Any:
    """The address of an array's first item."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, _INT64)

    return types.int64(array), emit


@_operation
def item_bytes(typing: Any, array: Any) -> Any:
    """``array.itemsize`` as a constant. Numba's is a variable, which keeps loops from unrolling."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return _INT64(array.dtype.bitwidth // 8)

    return types.int64(array), emit


@_operation
def divide(typing: Any, dividend: Any, divisor: Any) -> Any:
    """``divmod`` of two counts, without Python's corrections for negative numbers."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        results = [builder.udiv(*values), builder.urem(*values)]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), emit


@_operation
def divide_by(typing: Any, dividend: Any, divisor: Any) -> Any:
    """``divide``, for a dividend below 2**50 and a divisor that stays the same through a loop.

    It multiplies by the divisor's reciprocal, which LLVM computes once before the loop. Adding a
    half keeps each product well away from a whole number, so that rounding cannot tip it over.
    Two int32 give int32, which AVX2 can vectorize.
    """
    kind = types.int32 if dividend == divisor == types.int32 else types.int64

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        real = ir.DoubleType()
        reciprocal = builder.fdiv(real(1), builder.sitofp(values[1], real))
        centred = builder.fadd(builder.sitofp(values[0], real), real(0.5))
        quotient = builder.fptosi(builder.fmul(centred, reciprocal), values[0].type)
        results = [quotient, builder.sub(values[0], builder.mul(quotient, values[1]))]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(kind, 2)(kind, kind), emit


@_operation
def smaller(typing: Any, first: Any, second: Any) -> Any:
    """``min`` of two integers. Numba would compile the built-in as a function of its own."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.select(builder.icmp_signed("<", *values), *values)

    return types.int64(types.int64, types.int64), emit


@_operation
def larger(typing: Any, first: Any, second: Any) -> Any:
    """``max`` of two integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.select(builder.icmp_signed(">", *values), *values)

    return types.int64(types.int64, types.int64), emit


@_operation
def count_bits(typing: Any, mask: Any) -> Any:
    """The number of bits that are set."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.ctpop(values[0])

    return types.int64(types.uint64), emit


@_operation
def lowest_bit(typing: Any, mask: Any) -> Any:
    """The number of the lowest bit that is set, or 64 if none is."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@_operation
def bit_length(typing: Any, value: Any) -> Any:
    """``int.bit_length`` of a count."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.sub(_INT64(64), builder.ctlz(values[0], ir.IntType(1)(0)))

    return types.int64(types.int64), emit


@_operation
def prefetch(typing: Any, address: Any) -> Any:
    """Starts to bring an address into the cache. One that is not mapped does no harm."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        _prefetch(builder, values[0], locality=3)
        return context.get_dummy_value()

    return types.none(types.int64), emit


@_operation
def prefetch_once(typing: Any, address: Any) -> Any:
    """``prefetch``, for a word that is soon read and then not needed. It evicts little else."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        _prefetch(builder, values[0], locality=0)
        return context.get_dummy_value()

    return types.none(types.int64), emit


@_operation
def mask_of_differences(typing: Any, old: Any, new: Any, start: Any) -> Any:
    """The mask of ``old != new``, from the index ``start``."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        before = _load_vector(context, builder, old, values[0], values[2])
        after = _load_vector(context, builder, new, values[1], values[2])
        return builder.bitcast(builder.icmp_unsigned("!=", before, after), _INT64)

    return types.uint64(old, new, types.int64), emit


@_operation
def mask_of_range(typing: Any, words: Any, start: Any, field: Any, low: Any, length: Any) -> Any:
    """The mask of ``low <= words & field < low + length``, from the index ``start``."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        vector = _load_vector(context, builder, words, values[0], values[1])
        fields, lows, lengths = (_broadcast(builder, x, vector.type) for x in values[2:])
        above = builder.sub(builder.and_(vector, fields), lows)  # Lower values wrap around.
        return builder.bitcast(builder.icmp_unsigned("<", above, lengths), _INT64)

    return types.uint64(words, types.int64, types.int64, types.int64, types.int64), emit


@_operation
def round_to_bfloat16(typing: Any, masters: Any, start: Any, rounded: Any) -> Any:
    """Rounds the bits of a mask's worth of float32, with ties to even, from the index ``start``."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        bits = _load_vector(context, builder, masters, values[0], values[1])
        one, half, sixteen = (_broadcast(builder, _INT64(x), bits.type) for x in (1, 0x7FFF, 16))
        is_odd = builder.and_(builder.lshr(bits, sixteen), one)
        wide = builder.lshr(builder.add(builder.add(bits, half), is_odd), sixteen)
        target = _vector_pointer(context, builder, rounded, values[2], values[1])
        builder.store(builder.trunc(wide, target.type.pointee), target, align=1)
        return context.get_dummy_value()

    return types.none(masters, types.int64, rounded), emit


def _prefetch(builder: Any, address: Any, locality: int) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    for_reading = _INT32(0)
    of_data = _INT32(1)
    builder.call(function, [pointer, for_reading, _INT32(locality), of_data])


def _vector_pointer(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    vector = ir.VectorType(ir.IntType(kind.dtype.bitwidth), MASK_WORDS)
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [start])
    return builder.bitcast(first, vector.as_pointer())


def _load_vector(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    return builder.load(_vector_pointer(context, builder, kind, array, start), align=1)


def _broadcast(builder: Any, value: Any, vector: Any) -> Any:
    lane = builder.trunc(value, vector.element)
    first = builder.insert_element(vector(ir.Undefined), lane, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, MASK_WORDS)(None))
