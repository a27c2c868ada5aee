"""Single-threaded numba loops over flat arrays, written for LLVM to vectorize.

Floats arrive as their bits: int32 for fp32, int16 for bf16. Two habits keep the vectors full.
Numba widens integer arithmetic to 64 bits, so results are narrowed with `i32` at once; and a
signed index would be tested for wrapping around, so indices are `u64`.

All jitted code lives in this file, because numba's disk cache notices changes to this file only.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, TypeAlias

import numba
import numpy as np
from numba.extending import intrinsic, overload

from isoshard.quant.formats import BLOCK, EXPONENT, MAGNITUDE, NAN_CODE, NAN_SCALE, ROUND_UP

Array: TypeAlias = Any
Scalar: TypeAlias = Any
Codec = tuple[int, int, int, int, bool]  # the fields of a Format
Bytes = tuple[Array, int, int, int]  # flat memory, rows, width and row stride
Addition = tuple[bool, float]  # whether to add the values onto the output, and times what

i32: Any = np.int32
u64: Any = np.uint64
f32: Any = np.float32
_NAN = 0x7FC00000
_helper = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def run(loop: Callable[..., None], floats: Array, *args: Any) -> None:
    """Run one of the loops below, compiling it or loading it from disk at first use."""
    _specialize(loop, floats.itemsize)(floats, *args)


@cache
def _specialize(loop: FunctionType, itemsize: int) -> Callable[..., None]:
    # Numba's cache has no lock: ranks that saved different signatures of one function at the same
    # time could swap their files. A name for each signature leaves them nothing to mix up.
    named = FunctionType(loop.__code__, loop.__globals__)
    named.__qualname__ = f"{loop.__name__}_{8 * itemsize}"
    try:
        return numba.njit(named, nogil=True, cache=True)
    except RuntimeError:  # no folder is writable
        return numba.njit(named, nogil=True)


def row_amax(x: Array, amax: Array, n: int, width: int) -> None:
    for row in range(n):
        amax[row] = min(_amax(x, row * width, width), EXPONENT)


def quantize_rows(x: Array, scale: Array, out: Bytes, codec: Codec) -> None:
    data, n, width, stride = out
    has_inf = codec[4]
    for row in range(n):
        factor = _float(scale[row])
        for j in range(width):
            bits = _load(x, u64(row * width + j))
            code, magnitude = _round(bits, factor, codec), i32(bits & MAGNITUDE)
            # Inf saturated, and its code follows the maximum's.
            special = i32(code + 1) if has_inf & (magnitude == EXPONENT) else i32(NAN_CODE)
            data[u64(row * stride + j)] = code if magnitude < EXPONENT else special


def quantize_row_blocks(x: Array, scales: Array, out: Bytes, codec: Codec, ceil: bool) -> None:
    data, n, width, stride = out
    blocks = (width + BLOCK - 1) // BLOCK
    for row in range(n):
        following = _scale_byte(_amax(x, row * width, min(BLOCK, width)), codec, ceil)
        for block in range(blocks):
            source, target = row * width + block * BLOCK, row * stride + block * BLOCK
            left = width - block * BLOCK
            scale = scales[u64(row * blocks + block)] = following
            # Work one block ahead, or the rounding would stall until its scale is known.
            following = _scale_byte(_amax(x, source + BLOCK, min(BLOCK, left - BLOCK)), codec, ceil)
            if left >= BLOCK:  # a constant size unrolls
                _round_block(x, source, data, target, BLOCK, _factor(scale, ceil), codec)
            else:
                _round_block(x, source, data, target, left, _factor(scale, ceil), codec)


def quantize_column_blocks(x: Array, scales: Array, out: Bytes, codec: Codec, ceil: bool) -> None:
    data, n, width, stride = out
    for block in range(n // BLOCK):
        rows = range(block * BLOCK, (block + 1) * BLOCK)
        amax, factors = np.zeros(width, np.int32), np.empty(width, np.float32)
        for row in rows:
            for j in range(width):
                magnitude = i32(_load(x, u64(row * width + j)) & MAGNITUDE)
                amax[u64(j)] = max(amax[u64(j)], magnitude)
        for j in range(width):
            scale = scales[u64(block * width + j)] = _scale_byte(amax[u64(j)], codec, ceil)
            factors[u64(j)] = _factor(scale, ceil)
        for row in rows:
            for j in range(width):
                bits = _load(x, u64(row * width + j))
                data[u64(row * stride + j)] = _round_in_block(bits, factors[u64(j)], codec)


def dequantize_rows(out: Array, scales: Array, data: Bytes, codec: Codec, add: Addition) -> None:
    codes, n, width, stride = data
    for row in range(n):
        factor = _float(scales[row])
        for j in range(width):
            value = _widen(codes[u64(row * stride + j)], codec) * factor
            _write(out, u64(row * width + j), value, add)


def dequantize_row_blocks(
    out: Array, scales: Array, data: Bytes, codec: Codec, add: Addition
) -> None:
    codes, n, width, stride = data
    blocks = (width + BLOCK - 1) // BLOCK
    for row in range(n):
        for block in range(blocks):
            source, target = row * stride + block * BLOCK, row * width + block * BLOCK
            factor = _scale_value(scales[u64(row * blocks + block)])
            for j in range(min(BLOCK, width - block * BLOCK)):
                _write(out, u64(target + j), _widen(codes[u64(source + j)], codec) * factor, add)


def dequantize_column_blocks(
    out: Array, scales: Array, data: Bytes, codec: Codec, add: Addition
) -> None:
    codes, n, width, stride = data
    for row in range(n):
        for j in range(width):
            factor = _scale_value(scales[u64(row // BLOCK * width + j)])
            value = _widen(codes[u64(row * stride + j)], codec) * factor
            _write(out, u64(row * width + j), value, add)


@_helper
def _amax(x: Array, start: int, size: int) -> Scalar:
    """The bits of the largest magnitude. As integers, magnitudes keep their order, NaN on top."""
    amax = i32(0)
    for j in range(size):
        amax = max(amax, i32(_load(x, u64(start + j)) & MAGNITUDE))
    return amax


@_helper
def _scale_byte(amax: Scalar, codec: Codec, ceil: bool) -> Scalar:
    exponent = i32(amax + (ROUND_UP if ceil else 0)) >> 23
    return max(i32(exponent - codec[3]), i32(0)) if amax < EXPONENT else i32(NAN_SCALE)


@_helper
def _factor(scale: Scalar, ceil: bool) -> Scalar:
    """What to multiply a block by; negative for a block that holds Inf or NaN."""
    return f32(1) if ceil & (scale == 0) else _float((254 - scale) << 23)


@_helper
def _round_block(
    x: Array, source: int, data: Array, target: int, size: int, factor: Scalar, codec: Codec
) -> None:
    for j in range(size):
        data[u64(target + j)] = _round_in_block(_load(x, u64(source + j)), factor, codec)


@_helper
def _round_in_block(bits: Scalar, factor: Scalar, codec: Codec) -> Scalar:
    code = _round(bits, factor, codec)
    return code if factor > 0 else i32(NAN_CODE)


@_helper
def _scale_value(scale: Scalar) -> Scalar:
    return _float(i32(_NAN) if scale == NAN_SCALE else max(i32(i32(scale) << 23), i32(1 << 22)))


@_helper
def _round(bits: Scalar, factor: Scalar, codec: Codec) -> Scalar:
    """An element's code, in the low byte. `reference._round` explains the method."""
    dropped, lowest = (23 - codec[0]) & 31, i32((128 - codec[1]) << 23)
    magnitude, limit = _float(bits & MAGNITUDE) * factor, f32(codec[2])
    magnitude = magnitude if magnitude < limit else limit
    exponent = max(i32(_bits(magnitude) & EXPONENT), lowest)
    steps = _bits(magnitude + _float(exponent + ((dropped << 23) + (-lowest >> dropped & 0xFF))))
    return i32((steps + _shift_right(exponent, dropped)) | ((bits >> 24) & 0x80))


@_helper
def _widen(code: Scalar, codec: Codec) -> Scalar:
    mantissa_bits, bias, largest, _, has_inf = codec
    shifted = _shift_left(i32(code & 0x7F), 23 - mantissa_bits)
    normal = _float(shifted + ((127 - bias) << 23))
    # Below the smallest normal value there is no leading one, and the exponent is one higher.
    subnormal = normal + normal - _float((128 - bias) << 23)
    bits = _bits(subnormal if subnormal < normal else normal)
    inf = _bits(f32(largest)) + (1 << 21) if has_inf else -1
    special = i32(EXPONENT) if bits == i32(inf) else i32(_NAN)
    return _float((special if bits > _bits(f32(largest)) else bits) | i32((code & 0x80) << 24))


@_helper
def _write(out: Array, index: Scalar, value: Scalar, add: Addition) -> None:
    if add[0]:
        value = _float(_load(out, index)) + value * f32(add[1])
    _store(out, index, _bits(value))


@_helper
def _float(bits: Scalar) -> Scalar:
    return i32(bits).view(np.float32)


@_helper
def _bits(value: Scalar) -> Scalar:
    return f32(value).view(np.int32)


# Shifts by a variable count, which LLVM cannot narrow back to 32 bits by itself.
@intrinsic
def _shift_right(context: Any, value: Any, count: Any) -> Any:
    return numba.int32(numba.int32, numba.int32), lambda _, ir, __, args: ir.lshr(*args)


@intrinsic
def _shift_left(context: Any, value: Any, count: Any) -> Any:
    return numba.int32(numba.int32, numba.int32), lambda _, ir, __, args: ir.shl(*args)


def _load(x: Array, index: Scalar) -> Scalar:
    """An element's bits as fp32."""


def _store(out: Array, index: Scalar, bits: Scalar) -> None:
    """Round fp32 bits to the array's format."""


@overload(_load, jit_options={"forceinline": True})
def _load_for(x, index):  # type: ignore[no-untyped-def]
    shift = 32 - x.dtype.bitwidth
    return lambda x, index: i32(x[index] << shift)


@overload(_store, jit_options={"forceinline": True})
def _store_for(out, index, bits):  # type: ignore[no-untyped-def]
    def fp32(out, index, bits):  # type: ignore[no-untyped-def]
        out[index] = bits

    def bf16(out, index, bits):  # type: ignore[no-untyped-def]
        nearest_even = i32(bits + 0x7FFF + ((bits >> 16) & 1))
        out[index] = (i32(_NAN) if i32(bits & MAGNITUDE) > EXPONENT else nearest_even) >> 16

    return fp32 if out.dtype.bitwidth == 32 else bf16
