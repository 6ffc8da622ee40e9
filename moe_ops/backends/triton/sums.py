"""Sums over rows, in float32 and in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import cpu
from .launch import cdiv, dense, launch, power_of_two


def combine(y: Tensor, places: Tensor, topk_weights: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Without `topk_weights`, the plain sum."""
    if y.dtype == torch.float64:
        return cpu.combine(y, places, topk_weights)
    (tokens, top_k), columns = places.shape, y.shape[1]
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
