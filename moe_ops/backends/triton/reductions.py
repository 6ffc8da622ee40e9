"""Sums over rows, in float32 and in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..alignment import dense
from .launch import cdiv, launch, power_of_two


def combine(y: Tensor, places: Tensor, topk_weights: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Without `topk_weights`, the plain sum."""
    if y.dtype == torch.float64:
        return reference.combine(y, places, topk_weights)
    tokens, top_k = places.shape
    columns = y.shape[1]
    is_direct = out is not None and out.is_contiguous() and out.data_ptr() % 16 == 0
    result = out if out is not None and is_direct else y.new_empty(tokens, columns)
    width = min(1024, power_of_two(columns))
    tensors = dense(y), dense(places), dense(topk_weights), result
    launch(_combine, tokens * cdiv(columns, width), *tensors, y.shape[0], top_k, columns, width)
    return result if out is None or is_direct else out.copy_(result)


@triton.jit(do_not_specialize=["num_rows"])
def _combine(
    y: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    blocks: tl.constexpr = triton.cdiv(COLUMNS, WIDTH)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for pick in tl.range(TOP_K, loop_unroll_factor=8):
        place = tl.load(places + token * TOP_K + pick)
        is_used = (place >= 0) & (place < num_rows)
        row = tl.load(y + place.to(tl.int64) * COLUMNS + columns, is_used & (columns < COLUMNS), 0.0).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + token * TOP_K + pick, is_used, 0.0).to(tl.float32)
        total += row
    tl.store(out + token * COLUMNS + columns, total, columns < COLUMNS)


def sum_segments(
    x: Tensor, offsets: Tensor, order: Tensor | None, top_k: int, weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """See `backends/gradients.py`."""
    segments = len(offsets) - 1
    columns = x.shape[1]
    out = x.new_empty((segments, columns), dtype=dtype)
    height = 32 if len(x) * top_k > 16 * segments else 1
    width = min(128 if height > 1 else 1024, power_of_two(columns))
    tensors = dense(x), dense(offsets), dense(order), dense(weights), out
    launch(_sum_segments, segments * cdiv(columns, width), *tensors, top_k, columns, height, width)
    return out


@triton.jit
def _sum_segments(
    x: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    blocks: tl.constexpr = triton.cdiv(COLUMNS, WIDTH)
    segment = tl.program_id(0) // blocks
    columns = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)
    end = tl.load(offsets + segment + 1)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(tl.load(offsets + segment), end, HEIGHT):
        rows = first + tl.arange(0, HEIGHT)
        slots = rows if order is None else tl.load(order + rows, rows < end, 0)
        starts = (slots // TOP_K).to(tl.int64) * COLUMNS
        mask = (rows < end)[:, None] & (columns < COLUMNS)[None, :]
        terms = tl.load(x + starts[:, None] + columns[None, :], mask, 0.0).to(tl.float32)
        if weights is not None:
            terms *= tl.load(weights + slots, rows < end, 0.0).to(tl.float32)[:, None]
        total += terms
    tl.store(out + segment.to(tl.int64) * COLUMNS + columns, tl.sum(total, 0), columns < COLUMNS)


def dot_rows(x: Tensor, y: Tensor, places: Tensor) -> Tensor:
    """See `backends/gradients.py`."""
    out = places.new_empty(places.shape, dtype=torch.float32)
    columns = x.shape[1]
    sizes = len(y), places.shape[1], columns, min(1024, power_of_two(columns))
    launch(_dot_rows, places.numel(), dense(x), dense(y), dense(places), out, *sizes)
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _dot_rows(
    x: tl.tensor,
    y: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    place = tl.load(places + slot).to(tl.int64)
    total = tl.zeros((WIDTH,), tl.float32)
    for start in range(0, COLUMNS, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        mask = (place >= 0) & (place < num_rows) & (columns < COLUMNS)
        left = tl.load(x + slot // TOP_K * COLUMNS + columns, mask, 0.0).to(tl.float32)
        total += left * tl.load(y + place * COLUMNS + columns, mask, 0.0).to(tl.float32)
    tl.store(out + slot, tl.sum(total))
