"""The input gradient of a grouped GEMM (dgrad), for a weight in any format.

    out[i] = grad[order[i] // top_k] @ w[e],  for the rows i of expert e

A program takes one M tile of an expert's rows by `block_n` of the weight's columns, and sums over all of the weight's
rows. Every scale varies along that sum, so all of them go to the weights.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...contract import Weight
from ..alignment import dense
from .launch import can_use_tma, cdiv, describe_device, launch
from .sorting import Sorted, find_tile, list_tiles, sort_slots
from .tiles import Gemm, choose_block_m, choose_dgrad_tile
from .weights import BAND_EXPONENTS, Stack, band_unit, describe_weight, find_bands, load_weights

_SCAN_ROWS = tl.constexpr(512)  # whose scales `find_bands` reads at a time


def sort_with_tiles(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None) -> Sorted:
    return sort_slots(topk_ids, num_experts, expert_map, choose_block_m(topk_ids.numel(), num_experts))


def dgrad(
    grad: Tensor,
    weight: Weight,
    columns: int,
    offsets: Tensor,
    tiles: Tensor | None,
    order: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """Under act-order, each half of the weight's rows can have its own order of inputs, and so its own result."""
    rows = grad.shape[0] * top_k
    stack, layout = describe_weight(weight, columns)
    gemm = Gemm(weight.format, layout.rows, columns, grad.element_size())
    tile = choose_dgrad_tile(gemm, choose_block_m(rows, weight.values.shape[0]), describe_device(grad.device))
    out = (grad.new_empty if weight.perm is None else grad.new_zeros)(rows, layout.parts, columns)
    table = list_tiles(offsets, rows, tile.block_m) if tiles is None else tiles
    num_n_tiles = layout.parts * cdiv(columns, tile.block_n)
    uses_tma = weight.format.is_dense and can_use_tma(weight.values)
    w_desc = TensorDescriptor.from_tensor(weight.values, [1, tile.block_k, tile.block_n]) if uses_tma else None
    grad = dense(grad)
    uses_tma = uses_tma and order is None and rows > 0 and can_use_tma(grad)
    grad_desc = TensorDescriptor.from_tensor(grad, [tile.block_m, tile.block_k]) if uses_tma else None
    arguments = grad, stack, grad_desc, w_desc, out, table, dense(order), layout, top_k, num_n_tiles, tile
    launch(_dgrad, table.shape[0] * num_n_tiles, *arguments, num_warps=tile.num_warps, num_stages=tile.num_stages)
    return out.view(rows, columns) if layout.parts == 1 else out.sum(1)


@triton.jit
def _dgrad(
    grad: tl.tensor,
    w: Stack,
    grad_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    out: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    W: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_N_TILES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    expert, first, end, n_tile = find_tile(table, NUM_N_TILES, TILE.block_m)
    if first >= end:
        return
    places = first + tl.arange(0, TILE.block_m)
    has_place = places < end
    sources = (places if order is None else tl.load(order + places, has_place, 0) // TOP_K).to(tl.int64)
    part = n_tile % W.parts
    first_column = n_tile // W.parts * TILE.block_n

    acc = tl.full((TILE.block_m, TILE.block_n), 0, tl.float32)
    if grad.dtype.element_ty == tl.float16 and w.scale is not None:
        scan_steps: tl.constexpr = triton.cdiv(W.rows, _SCAN_ROWS)
        highest, lowest = find_bands(w, W, expert, tl.arange(0, _SCAN_ROWS), scan_steps, first_column, TILE.block_n)
        for band in range(highest, lowest - 1, -BAND_EXPONENTS):
            acc *= 2.0**BAND_EXPONENTS
            acc = _main_loop(
                acc, grad, w, grad_desc, w_desc, expert, first, sources, has_place, part, first_column, band, W, TILE
            )
        acc *= band_unit(lowest)
    else:
        acc = _main_loop(
            acc, grad, w, grad_desc, w_desc, expert, first, sources, has_place, part, first_column, None, W, TILE
        )

    columns = first_column + tl.arange(0, TILE.block_n)
    has_column = columns < W.columns
    if w.perm is not None:
        columns = tl.load(w.perm + (expert * W.parts + part) * W.columns + columns, has_column, -1)
        has_column = (columns >= 0) & (columns < W.columns)
    starts = (places.to(tl.int64) * W.parts + part) * W.columns
    tl.store(out + starts[:, None] + columns[None, :], acc, has_place[:, None] & has_column[None, :])


@triton.jit
def _main_loop(
    acc: tl.tensor,
    grad: tl.tensor,
    w: Stack,
    grad_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    expert: tl.tensor,
    first: tl.tensor,
    sources: tl.tensor,
    has_place: tl.tensor,
    part: tl.tensor,
    first_column: tl.tensor,
    band: tl.tensor,
    W: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    height: tl.constexpr = W.rows // W.parts
    dtype: tl.constexpr = grad.dtype.element_ty
    rows = tl.arange(0, TILE.block_k)
    for start in range(0, height, TILE.block_k):
        has_row = rows < (height - start if height % TILE.block_k else TILE.block_k)
        first_row = part * height + start
        if grad_desc is None:
            mask = has_place[:, None] & has_row[None, :]
            inputs = tl.load(grad + sources[:, None] * W.rows + rows[None, :] + first_row, mask, 0.0)
        else:  # the next expert's rows come too, but their sums are not stored
            inputs = grad_desc.load([first, first_row])
        if w_desc is None:
            weights = load_weights(
                w, W, expert, first_row, rows, has_row, first_column, TILE.block_n, dtype, True, band
            )
        else:
            weights = w_desc.load([expert.to(tl.int32), first_row, first_column]).reshape(TILE.block_k, TILE.block_n)
        acc = tl.dot(inputs, weights, acc, input_precision="ieee")
    return acc
