"""The two products of the backward pass, which `backends/gradients.py` defines. Both gather their rows as they read."""

import triton
import triton.language as tl
from torch import Tensor

from ...contract import Weight
from .launch import cdiv, dense, describe_device, launch
from .sorting import find_tile, list_tiles
from .tiles import Projection, choose_back_tile, choose_outer_tile, tile_height
from .weights import Stack, describe_weight, load_row_scales, load_weights


def project_back(
    grad: Tensor, weight: Weight, columns: int, offsets: Tensor, order: Tensor | None = None, top_k: int = 1
) -> Tensor:
    """Under act-order, each half of the weight's rows can have its own order of inputs, and so its own result."""
    rows, (stack, layout) = len(grad) * top_k, describe_weight(weight, columns)
    projection = Projection(weight.format, layout.rows, columns, grad.element_size())
    tile = choose_back_tile(projection, tile_height(rows, len(weight.values)), describe_device(grad.device))
    out = (grad.new_empty if weight.perm is None else grad.new_zeros)(rows, layout.parts, columns)
    table, blocks = list_tiles(offsets, rows, tile.block_m), layout.parts * cdiv(columns, tile.block_n)
    arguments = dense(grad), stack, out, table, dense(order), layout, top_k, blocks, tile
    launch(_project_back, len(table) * blocks, *arguments, num_warps=tile.num_warps, num_stages=tile.num_stages)
    return out.view(rows, columns) if layout.parts == 1 else out.sum(1)


@triton.jit
def _project_back(
    grad: tl.tensor,
    w: Stack,
    out: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    W: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    expert, first, end, block = find_tile(table, BLOCKS)
    if first >= end:
        return
    places = first + tl.arange(0, TILE.block_m)
    has_place = places < end
    sources = (places if order is None else tl.load(order + places, has_place, 0) // TOP_K).to(tl.int64)
    part = block % W.parts
    first_column = block // W.parts * TILE.block_n

    height: tl.constexpr = W.rows // W.parts
    dtype: tl.constexpr = grad.dtype.element_ty
    rows = tl.arange(0, TILE.block_k)
    total = tl.full((TILE.block_m, TILE.block_n), 0, tl.float32)
    for start in range(0, height, TILE.block_k):
        has_row = rows < (height - start if height % TILE.block_k else TILE.block_k)
        first_row = part * height + start
        mask = has_place[:, None] & has_row[None, :]
        inputs = tl.load(grad + sources[:, None] * W.rows + rows[None, :] + first_row, mask, 0.0)
        weights = load_weights(w, W, expert, first_row, rows, has_row, first_column, TILE.block_n, dtype)
        if w.global_scale is not None or (w.scale is not None and W.group_size == 0):
            weights = (weights * load_row_scales(w, W, expert, first_row + rows, has_row)[:, None]).to(dtype)
        total = tl.dot(inputs, weights, total, input_precision="ieee")

    columns = first_column + tl.arange(0, TILE.block_n)
    has_column = columns < W.columns
    if w.perm is not None:
        columns = tl.load(w.perm + (expert * W.parts + part) * W.columns + columns, has_column, -1)
        has_column = (columns >= 0) & (columns < W.columns)
    starts = (places.to(tl.int64) * W.parts + part) * W.columns
    tl.store(out + starts[:, None] + columns[None, :], total, has_place[:, None] & has_column[None, :])


def sum_outer_products(
    left: Tensor, right: Tensor, offsets: Tensor, left_order: Tensor | None, right_order: Tensor | None, top_k: int
) -> Tensor:
    """One program sums all of an expert's rows for its tile, so the order is fixed and an idle expert gets zeros."""
    experts, height, width = len(offsets) - 1, left.shape[1], right.shape[1]
    rows = len(left) if left_order is None else len(left_order)
    tile = choose_outer_tile(rows // experts, left.element_size(), describe_device(left.device))
    out = left.new_empty(experts, height, width)
    tensors = dense(left), dense(right), out, dense(offsets), dense(left_order), dense(right_order)
    programs = experts * cdiv(height, tile.block_m) * cdiv(width, tile.block_n)
    options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
    launch(_sum_outer_products, programs, *tensors, height, width, top_k, tile, **options)
    return out


@triton.jit
def _sum_outer_products(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    left_order: tl.tensor,
    right_order: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    down: tl.constexpr = triton.cdiv(HEIGHT, TILE.block_m)
    across: tl.constexpr = triton.cdiv(WIDTH, TILE.block_n)
    expert, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top = tile // (16 * across) * 16  # sixteen rows of tiles advance together, to share L2
    band, within = tl.minimum(down - top, 16), tile % (16 * across)
    rows = (top + within % band) * TILE.block_m + tl.arange(0, TILE.block_m)
    columns = within // band * TILE.block_n + tl.arange(0, TILE.block_n)

    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    total = tl.full((TILE.block_m, TILE.block_n), 0, tl.float32)
    # Slots are read a step ahead. Read in the step that uses them, they would take half of the pipeline's stages.
    steps = tl.arange(0, TILE.block_k)
    order = right_order if left_order is None else left_order
    slots = steps if order is None else tl.load(order + start + steps, start + steps < end, 0)
    for first in range(start, end, TILE.block_k):
        places = first + steps
        lefts = _load_rows(left, places if left_order is None else slots // TOP_K, places < end, rows, HEIGHT)
        rights = _load_rows(right, places if right_order is None else slots // TOP_K, places < end, columns, WIDTH)
        if order is not None:
            slots = tl.load(order + places + TILE.block_k, places + TILE.block_k < end, 0)
        total = tl.dot(lefts.T, rights, total, input_precision="ieee")
    starts = (expert.to(tl.int64) * HEIGHT + rows) * WIDTH
    tl.store(out + starts[:, None] + columns[None, :], total, (rows < HEIGHT)[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def _load_rows(x: tl.tensor, rows: tl.tensor, has_row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    mask = has_row[:, None] & (columns < WIDTH)[None, :]
    return tl.load(x + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], mask, 0.0)
