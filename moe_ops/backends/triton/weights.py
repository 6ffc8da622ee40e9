"""Reads a tile of one expert's weights, in any format. `torch_library/weights.py` defines the tensors."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...contract import Weight
from ..alignment import dense
from .launch import describe_device

# In its unit, a band's scales lie in [2^-9, 2^7). Times the largest code, 448, that is finite in float16, and times
# the least normal code, 2^-6, it loses one bit.
BAND_EXPONENTS = tl.constexpr(16)
_TOP_EXPONENT = tl.constexpr(6)
_LEAST_EXPONENT = tl.constexpr(127 - 70)  # smaller scales cannot change a float16 result
_NOT_FINITE = tl.constexpr(255)


class Stack(NamedTuple):
    """A weight's tensors, as one kernel argument. All but the first are small, and are made contiguous."""

    stored: Tensor  # not `values`, which names a member of every Triton tuple
    bias: Tensor | None
    scale: Tensor | None
    zp: Tensor | None
    global_scale: Tensor | None
    perm: Tensor | None


class Layout(NamedTuple):
    """What a kernel knows of a weight when it is compiled."""

    is_dense: bool
    is_integer: bool
    is_fp8: bool
    zero_point: int  # without a `zp` tensor
    has_exponent_scales: bool
    has_fp8_scales: bool
    group_size: int
    block_rows: int
    rows: int
    columns: int
    parts: int  # blocks of rows that have their own order of inputs
    packing: int  # columns in one stored element
    stored_columns: int
    expert_stride: int
    row_stride: int
    column_stride: int


def describe_weight(weight: Weight, columns: int) -> tuple[Stack, Layout]:
    format = weight.format
    values = weight.values.flatten(2)
    scale = dense(weight.scale)
    has_fp8_scales = scale is not None and scale.dtype == torch.float8_e4m3fn
    if describe_device(values.device).capability < 89:  # Triton refuses even a pointer to FP8 there
        values = values.view(torch.uint8) if format.is_fp8 else values
        scale = scale.view(torch.uint8) if has_fp8_scales else scale
    stack = Stack(values, dense(weight.bias), scale, dense(weight.zp), dense(weight.global_scale), dense(weight.perm))
    expert_stride, row_stride, column_stride = values.stride()
    layout = Layout(
        is_dense=format.is_dense,
        is_integer=format.is_integer,
        is_fp8=format.is_fp8,
        zero_point=format.zero_point,
        has_exponent_scales=format.has_exponent_scales,
        has_fp8_scales=has_fp8_scales,
        group_size=format.group_size,
        block_rows=format.block_rows,
        rows=values.shape[1],
        columns=columns,
        parts=1 if weight.perm is None else weight.perm.shape[1],
        packing=8 if format.is_packed else 1,
        stored_columns=values.shape[2],
        expert_stride=expert_stride,
        row_stride=row_stride,
        column_stride=column_stride,
    )
    return stack, layout


@triton.jit
def load_stored(
    w: Stack,
    W: tl.constexpr,
    expert: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`WIDTH` columns of rows `first_row + rows`, as stored. The scalars are added last: only they move in a loop."""
    first_column //= W.packing
    columns = tl.arange(0, WIDTH // W.packing)
    offsets = rows.to(tl.int64)[:, None] * W.row_stride + columns.to(tl.int64)[None, :] * W.column_stride
    step = tl.cast(first_row, tl.int64) * W.row_stride + tl.cast(first_column, tl.int64) * W.column_stride
    mask = has_row[:, None]
    if W.columns % WIDTH:
        mask &= (first_column + columns < W.stored_columns)[None, :]
    return tl.load(w.stored + expert * W.expert_stride + offsets + step, mask, 0.0)


@triton.jit
def load_weights(
    w: Stack,
    W: tl.constexpr,
    expert: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    dtype: tl.constexpr,
    WITH_ROW_SCALES: tl.constexpr,
    band: tl.tensor,
) -> tl.tensor:
    """The same tile, dequantised to `dtype`. With a `band`, only its weights, in its unit: see `find_bands`."""
    values = load_stored(w, W, expert, first_row, rows, has_row, first_column, WIDTH)
    if not W.is_dense:
        half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16  # either holds every code exactly
        span: tl.constexpr = _gcd(W.group_size, WIDTH)  # a run of this many columns lies within one group
        firsts = (first_column + span * tl.arange(0, WIDTH // span))[None, :]
        mask = has_row[:, None] & (firsts < W.columns)

        if W.packing > 1:
            values = _unpack(values, W, half)
        elif W.is_fp8:
            values = _from_fp8(values, half)
        values = values.to(half).reshape(rows.shape[0], WIDTH // span, span)
        offset: tl.constexpr = 2**half.fp_mantissa_width if W.is_integer and W.packing > 1 else 0  # see _unpack
        if w.zp is not None:
            index = scale_index(W, expert, (first_row + rows)[:, None], firsts)
            values -= (tl.load(w.zp + index, mask, 0).to(tl.float32) + offset).to(half)[:, :, None]
        elif offset + W.zero_point:
            values -= offset + W.zero_point

        if W.group_size or WITH_ROW_SCALES:
            scales = _load_scales(w, W, expert, (first_row + rows)[:, None], firsts, mask, WITH_ROW_SCALES)
            if band is not None:
                scales = _scales_of_band(scales.to(tl.float32), band).to(dtype)
            elif w.global_scale is not None and not WITH_ROW_SCALES:
                scales = scales.to(dtype)  # which is exact
            if scales.dtype != dtype:
                scales = scales.to(tl.float32)
            values = values.to(scales.dtype) * scales[:, :, None]
        values = values.reshape(rows.shape[0], WIDTH)
    return values.to(dtype)


@triton.jit
def _load_scales(
    w: Stack,
    W: tl.constexpr,
    expert: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    WITH_ROW_SCALES: tl.constexpr,
) -> tl.tensor:
    """The scales of the weights at `rows` [R, 1] and `columns` [1, C], in a float type that holds them exactly."""
    scales = tl.load(w.scale + scale_index(W, expert, rows, columns), mask, 0.0)
    if W.has_exponent_scales:
        bits = tl.maximum(scales.to(tl.int32) << 23, 1 << 22)  # the byte 0 stands for a subnormal number
        scales = bits.to(tl.float32, bitcast=True)
    elif W.has_fp8_scales:
        scales = _from_fp8(scales, tl.float16)
    if WITH_ROW_SCALES and w.global_scale is not None:
        scales = scales.to(tl.float32) * tl.load(w.global_scale + expert * W.rows + rows, rows < W.rows, 0.0)
    return scales


@triton.jit
def find_bands(
    w: Stack,
    W: tl.constexpr,
    expert: tl.tensor,
    rows: tl.tensor,
    ROW_STEPS: tl.constexpr,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The highest and the lowest band of the scales of `WIDTH` columns of `rows`, and of `ROW_STEPS - 1` such runs.

    Float16 cannot hold every weight that a scale can express. So a GEMM sorts scales into bands of `BAND_EXPONENTS`
    binary exponents, and runs its main loop once for each band, from the highest, with that band's weights in a unit
    that suits them. Nearly always there is one band. A band is named by its highest exponent, as float32 biases it.
    """
    group_size: tl.constexpr = W.group_size if W.group_size else W.columns
    chunk: tl.constexpr = min(triton.next_power_of_2(triton.cdiv(WIDTH, group_size)), 16)
    end_column = tl.minimum(first_column + WIDTH, W.columns)
    highest = tl.full((rows.shape[0], chunk), _LEAST_EXPONENT, tl.int32)
    lowest = tl.full((rows.shape[0], chunk), _NOT_FINITE, tl.int32)
    for step in range(ROW_STEPS):
        step_rows = (rows + step * rows.shape[0])[:, None]
        for column in range(first_column // group_size * group_size, end_column, chunk * group_size):
            columns = (column + group_size * tl.arange(0, chunk))[None, :]
            mask = (step_rows < W.rows) & (columns < end_column)
            exponents = _exponents(_load_scales(w, W, expert, step_rows, columns, mask, True).to(tl.float32))
            counts = mask & (exponents >= _LEAST_EXPONENT) & (exponents != _NOT_FINITE)
            highest = tl.where(counts, tl.maximum(highest, exponents), highest)
            lowest = tl.where(counts, tl.minimum(lowest, exponents), lowest)
    top = tl.max(highest)
    spread = tl.maximum(top - tl.min(lowest), 0)
    return top, top - spread // BAND_EXPONENTS * BAND_EXPONENTS


@triton.jit
def band_unit(band: tl.tensor) -> tl.tensor:
    """What a weight of 1 stands for in a band."""
    return _power_of_two(band - _TOP_EXPONENT)


@triton.jit
def _scales_of_band(scales: tl.tensor, band: tl.tensor) -> tl.tensor:
    exponents = _exponents(scales)
    belongs = (exponents <= band) & (exponents > band - BAND_EXPONENTS) | (exponents == _NOT_FINITE)
    inverse_unit = _power_of_two(2 * 127 + _TOP_EXPONENT - band)
    return tl.where(belongs, scales * inverse_unit, 0.0)


@triton.jit
def _power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return (tl.cast(biased_exponent, tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _exponents(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True) >> 23 & 0xFF


@triton.jit
def load_row_scales(w: Stack, W: tl.constexpr, expert: tl.tensor, rows: tl.tensor, has_row: tl.tensor) -> tl.tensor:
    """The float32 factor that a whole row shares, which a GEMM applies to its accumulators."""
    if w.global_scale is not None:
        scales = tl.load(w.global_scale + expert * W.rows + rows, has_row, 0.0)
    elif w.scale is not None and W.group_size == 0:
        scales = tl.load(w.scale + expert * W.rows + rows, has_row, 0.0)
    else:
        scales = tl.full(rows.shape, 1.0, tl.float32)
    return scales


@triton.jit
def scale_index(W: tl.constexpr, expert: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    size: tl.constexpr = W.group_size if W.group_size else W.columns
    groups: tl.constexpr = triton.cdiv(W.columns, size)
    if W.block_rows:
        expert_scales: tl.constexpr = triton.cdiv(W.rows, W.block_rows) * groups
        index = expert * expert_scales + (rows // W.block_rows * groups + columns // size)
    else:
        index = expert * (groups * W.rows) + (columns // size * W.rows + rows)
    return index


@triton.constexpr_function
def _gcd(first: int, second: int) -> int:
    return math.gcd(first, second)


@triton.jit
def _unpack(words: tl.tensor, W: tl.constexpr, half: tl.constexpr) -> tl.tensor:
    """Words of `quant/layout.py` as 16-bit floats, built two at a time from their bits.

    An integer code is written into the mantissa of 2^mantissa_width, which the caller subtracts with the zero point.
    """
    height: tl.constexpr = words.shape[0]
    width: tl.constexpr = 8 * words.shape[1]
    mantissa: tl.constexpr = half.fp_mantissa_width
    pairs = words.reshape(height, width // 32, 1, 4) >> (4 * tl.arange(0, 4))[None, None, :, None]
    if W.is_integer:
        pairs = pairs & 0x000F000F | ((half.exponent_bias + mantissa) << mantissa) * 0x00010001
    else:
        pairs = (pairs & 0x00070007) << (mantissa - 1) | (pairs & 0x00080008) << 12
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(height, width).to(half, bitcast=True)
    if not W.is_integer:
        values *= tl.full((), 2.0 ** (half.exponent_bias - 1), half)
    return values


@triton.jit
def _from_fp8(codes: tl.tensor, half: tl.constexpr) -> tl.tensor:
    if codes.dtype == tl.uint8:
        bits = codes.to(tl.int16)
        is_nan = (bits & 0x7F) == 0x7F
        bits = (bits & 0x7F) << (half.fp_mantissa_width - 3) | (bits & 0x80) << 8
        bits = tl.where(is_nan, 0x7FFF, bits).to(tl.int16)
        codes = bits.to(half, bitcast=True) * tl.full((), 2.0 ** (half.exponent_bias - 7), half)
    return codes.to(half)
