"""Quantises a GEMM's activations to 8 bits: code = x / scale, with a scale for each row or each group of a row.

A program takes as many whole groups as make about 2,048 values.

A format that allows one dynamic scale for the whole tensor gets one for each token: that is finer, takes one pass
less, and keeps rows from affecting each other.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...contract import Weight
from .launch import cdiv, launch, power_of_two
from .tiles import INPUT_GROUP

_LEAST_SCALE = tl.constexpr(2.0**-125)  # keeps the inverse of an all-zero row's scale finite


def quantize_inputs(x: Tensor, weight: Weight) -> tuple[Tensor, Tensor]:
    """Codes of the weight's type, and their float32 scales [rows, groups]."""
    rows, columns = x.shape
    span = min(INPUT_GROUP, columns) if weight.format.activations == "group" else columns
    codes = torch.empty_like(x, dtype=weight.values.dtype)
    scales = x.new_empty((rows, cdiv(columns, span)), dtype=torch.float32)
    width = power_of_two(span)
    height = max(1, 2048 // width)
    count = scales.numel()
    arguments = x, weight.input_scale, codes, scales, count, columns, span, height, width
    launch(_quantize, cdiv(count, height), *arguments, num_warps=4 if width <= 4096 else 16)
    return codes, scales


@triton.jit(do_not_specialize=["num_groups"], do_not_specialize_on_alignment=["static_scale"])
def _quantize(
    x: tl.tensor,
    static_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    num_groups: tl.tensor,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    in_row: tl.constexpr = triton.cdiv(COLUMNS, SPAN)
    largest: tl.constexpr = 127.0 if codes.dtype.element_ty == tl.int8 else 448.0
    groups = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    columns = (groups % in_row * SPAN)[:, None] + tl.arange(0, WIDTH)[None, :]
    offsets = (groups // in_row).to(tl.int64)[:, None] * COLUMNS + columns
    mask = (groups < num_groups)[:, None] & (columns < COLUMNS)
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    # No int8 code is a NaN, and the conversion to FP8 saturates. So a NaN scale, or under a static scale a NaN code,
    # carries what is not finite to the row's result.
    is_finite = tl.abs(values) < float("inf")
    if static_scale is None:
        largest_size = tl.max(tl.where(is_finite, tl.abs(values), float("inf")), 1)
        scale = tl.maximum(largest_size / largest, _LEAST_SCALE)
        scale = tl.where(largest_size < float("inf"), scale, float("nan"))
    else:
        scale = tl.load(static_scale) + tl.zeros((HEIGHT,), tl.float32)
        scale = tl.where(scale < _LEAST_SCALE, _LEAST_SCALE, scale)
        values = tl.where(is_finite, values, float("nan"))
    values *= (1 / scale)[:, None]
    if codes.dtype.element_ty == tl.int8:
        values = tl.floor(values + 0.5)
    tl.store(codes + offsets, values.to(codes.dtype.element_ty), mask)
    tl.store(scales + groups, scale, groups < num_groups)
