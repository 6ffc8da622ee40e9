"""The grouped GEMM, which serves the gate-up and the down GEMM, `grouped_mm` and `linear`.

    out[i] = activation(w[e] @ x[order[i] // top_k] + bias[e]),  for the rows i of expert e

A program takes one M tile of an expert's rows, from the table of `sorting.py`, by one N tile of its weights, and sums
all of K. Gate and up rows are read in turn, so that each pair of accumulators lands in one thread.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...contract import Activation, Weight
from ..alignment import dense
from .activations import activate
from .launch import cdiv, describe_device, launch
from .quantize import quantize_inputs
from .sorting import find_tile
from .tiles import INPUT_GROUP, Gemm, Tile, quantizes_inputs
from .weights import (
    BAND_EXPONENTS,
    Stack,
    band_unit,
    describe_weight,
    find_bands,
    load_row_scales,
    load_stored,
    load_weights,
    scale_index,
)

_INPUT_GROUP = tl.constexpr(INPUT_GROUP)


class Settings(NamedTuple):
    top_k: int  # 0 when x is already in sorted order
    gated: bool
    weight_on_input: bool
    input_groups: int  # scales in a row of x
    width: int  # of one N tile in the result
    num_n_tiles: int
    has_halves: bool  # all gate rows come before the up rows
    whole_blocks: bool  # in each half, a program's rows share their FP8 scales
    # Triton 3.6 lets a wgmma run on while the next K tile overwrites the registers that hold its weights.
    # A use of the accumulators, though it does nothing, makes each K tile wait.
    awaits_wgmma: bool


def grouped_gemm(
    x: Tensor,
    weight: Weight,
    out: Tensor,
    table: Tensor,
    tile: Tile,
    order: Tensor | None,
    top_k: int = 0,
    activation: Activation | None = None,
    slot_weights: Tensor | None = None,
    saved: Tensor | None = None,
) -> None:
    """Fill the experts' rows of `out`. `slot_weights` scale the inputs of an activation, and otherwise the result."""
    x = dense(x)
    x_scale = None
    stack, layout = describe_weight(weight, x.shape[1])
    gemm = Gemm(weight.format, layout.rows, layout.columns, x.element_size())
    device = describe_device(x.device)
    if quantizes_inputs(gemm, device):
        x, x_scale = quantize_inputs(x, weight)
    gated = activation is not None and activation.is_gated
    has_halves = gated and activation is not None and not activation.interleaved
    width = tile.block_n // 2 if gated else tile.block_n
    parts = 1 if gated else layout.parts
    seams = math.gcd(layout.block_rows, out.shape[1]) if has_halves else layout.block_rows
    runs_wgmma = device.capability == 90 and not triton.knobs.runtime.interpret
    settings = Settings(
        top_k=top_k,
        gated=gated,
        weight_on_input=activation is not None,
        input_groups=0 if x_scale is None else x_scale.shape[1],
        width=width,
        num_n_tiles=parts * cdiv(out.shape[1] // parts, width),
        has_halves=has_halves,
        whole_blocks=layout.block_rows > 0 and seams % (width if has_halves else tile.block_n) == 0,
        awaits_wgmma=runs_wgmma and tile.swap_ab and x_scale is None,
    )
    launch(
        _grouped_gemm,
        table.shape[0] * settings.num_n_tiles,
        *(x, x_scale, stack, out, saved, table, dense(order), dense(slot_weights), out.shape[0]),
        *(layout, activation and activation.formula, settings, tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        enable_fp_fusion=False,  # or storing `saved` could change which operations fuse, and so the result's bits
    )


@triton.jit(do_not_specialize=["num_slots"])
def _grouped_gemm(
    x: tl.tensor,
    x_scale: tl.tensor,
    w: Stack,
    out: tl.tensor,
    saved: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    slot_weights: tl.tensor,
    num_slots: tl.tensor,
    W: tl.constexpr,
    ACTIVATION: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    expert, first, end, n_tile = find_tile(table, S.num_n_tiles, TILE.block_m)
    if first >= end:
        return
    places = first + tl.arange(0, TILE.block_m)
    has_place = places < end
    slots = places if order is None else tl.load(order + places, has_place, 0)
    if S.top_k:
        has_place &= (slots >= 0) & (slots < num_slots)
    sources = (slots // S.top_k if S.top_k else places).to(tl.int64)
    factors = None if slot_weights is None else tl.load(slot_weights + slots, has_place, 0.0).to(tl.float32)

    outputs: tl.constexpr = W.rows // 2 if S.gated else W.rows
    parts: tl.constexpr = 1 if S.gated else W.parts
    n_tiles_of_part: tl.constexpr = S.num_n_tiles // parts
    part = n_tile // n_tiles_of_part if parts > 1 else 0
    columns = part * (outputs // parts) + n_tile % n_tiles_of_part * S.width + tl.arange(0, S.width)
    has_column = columns < (part + 1) * (outputs // parts)
    if not S.gated:
        gate = _linear(x, x_scale, sources, has_place, factors, w, expert, columns, has_column, part, W, S, TILE)
        up = gate
    elif W.parts > 1 or (W.column_stride != 1 and S.has_halves):
        # The halves take different inputs, or reading them in turn would break up contiguous loads.
        gate = _linear(x, x_scale, sources, has_place, factors, w, expert, columns, has_column, 0, W, S, TILE)
        rows = columns + outputs
        up = _linear(x, x_scale, sources, has_place, factors, w, expert, rows, has_column, W.parts - 1, W, S, TILE)
    else:
        turns = n_tile * TILE.block_n + tl.arange(0, TILE.block_n)
        rows = turns if ACTIVATION.interleaved else turns // 2 + turns % 2 * outputs
        both = _linear(x, x_scale, sources, has_place, factors, w, expert, rows, turns < W.rows, 0, W, S, TILE)
        gate, up = both.reshape(TILE.block_m, S.width, 2).split()

    mask = has_place[:, None] & has_column[None, :]
    if saved is not None:
        saved += slots.to(tl.int64)[:, None] * W.rows
        if ACTIVATION.interleaved:
            tl.store(saved + turns[None, :], both, has_place[:, None] & (turns < W.rows)[None, :])
        else:
            tl.store(saved + columns[None, :], gate, mask)
            if S.gated:
                tl.store(saved + outputs + columns[None, :], up, mask)
    result = gate if ACTIVATION is None else activate(gate, up, ACTIVATION)
    tl.store(out + places.to(tl.int64)[:, None] * outputs + columns[None, :], result, mask)


@triton.jit
def _linear(
    x: tl.tensor,
    x_scale: tl.tensor,
    sources: tl.tensor,
    has_source: tl.tensor,
    factors: tl.tensor,
    w: Stack,
    expert: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    part: tl.tensor,
    W: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """x[sources] @ w[expert, rows].T + bias, in float32, with the router's `factors` before or after the bias."""
    dtype: tl.constexpr = x.dtype.element_ty
    sum_dtype: tl.constexpr = tl.int32 if dtype == tl.int8 else tl.float32
    acc = tl.full((TILE.block_m, rows.shape[0]), 0, sum_dtype)
    if TILE.swap_ab:
        acc = acc.T
    if dtype == tl.float16 and W.group_size and not W.has_fp8_scales:  # those times a 4-bit code are exact
        highest, lowest = find_bands(w, W, expert, rows, 1, 0, W.columns)
        for band in range(highest, lowest - 1, -BAND_EXPONENTS):
            acc *= 2.0**BAND_EXPONENTS
            acc = _main_loop(acc, x, x_scale, sources, has_source, w, expert, rows, has_row, part, band, W, S, TILE)
        scales = band_unit(lowest)
    else:
        acc = _main_loop(acc, x, x_scale, sources, has_source, w, expert, rows, has_row, part, None, W, S, TILE)
        scales = load_row_scales(w, W, expert, rows, has_row)[None, :]
    if TILE.swap_ab:
        acc = acc.T

    if dtype == tl.int8:
        scales *= tl.load(x_scale + sources, has_source, 0.0)[:, None]
    result = acc.to(tl.float32) * scales
    if factors is not None and S.weight_on_input:
        result *= factors[:, None]
    if w.bias is not None:
        result += tl.load(w.bias + expert * W.rows + rows, has_row, 0.0).to(tl.float32)[None, :]
    if factors is not None and not S.weight_on_input:
        result *= factors[:, None]
    return result


@triton.jit
def _main_loop(
    acc: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    sources: tl.tensor,
    has_source: tl.tensor,
    w: Stack,
    expert: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    part: tl.tensor,
    band: tl.tensor,
    W: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Adds every K tile to `acc`, which under `swap_ab` is transposed."""
    dtype: tl.constexpr = x.dtype.element_ty
    first_row = tl.min(rows) if S.whole_blocks else 0
    for start in range(0, W.columns, TILE.block_k):
        columns = start + tl.arange(0, TILE.block_k)
        mask = has_source[:, None]
        if w.perm is not None:
            columns = tl.load(w.perm + (expert * W.parts + part) * W.columns + columns, columns < W.columns, -1)
            mask &= (columns >= 0)[None, :]
        if w.perm is not None or W.columns % TILE.block_k:
            mask &= (columns < W.columns)[None, :]
        inputs = tl.load(x + sources[:, None] * W.columns + columns[None, :], mask, 0.0)
        if x_scale is None:
            weights = load_weights(w, W, expert, 0, rows, has_row, start, TILE.block_k, dtype, band is not None, band)
        else:
            weights = load_stored(w, W, expert, 0, rows, has_row, start, TILE.block_k)
        left, right = (weights, inputs.T) if TILE.swap_ab else (inputs, weights.T)
        if dtype.is_fp8():  # Hopper keeps too few bits of an FP8 sum, so each K tile is summed apart
            group = start // _INPUT_GROUP if S.input_groups > 1 else 0
            scales = tl.load(x_scale + sources * S.input_groups + group, has_source, 0.0)[:, None]
            if S.whole_blocks:  # as scalars, which spares a multiplication for each sum
                of_first = scales * tl.load(w.scale + scale_index(W, expert, first_row, start))
                if S.has_halves and rows.shape[0] > S.width:
                    of_up = scales * tl.load(w.scale + scale_index(W, expert, first_row + W.rows // 2, start))
                    scales = tl.where(tl.arange(0, rows.shape[0])[None, :] % 2 == 0, of_first, of_up)
                else:
                    scales = of_first
            elif W.group_size:
                scales *= tl.load(w.scale + scale_index(W, expert, rows, start), has_row, 0.0)[None, :]
            scales = scales.T if TILE.swap_ab else scales
            acc = tl.fma(tl.dot(left, right), scales.broadcast_to(acc.shape), acc)
        else:
            acc = tl.dot(left, right, acc, input_precision="ieee", out_dtype=acc.dtype)
            if S.awaits_wgmma:
                acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)
    return acc
