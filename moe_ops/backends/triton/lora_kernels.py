"""The kernels of LoRA's steps, whose math is in `backends/low_rank.py`.

A rank is small beside a layer's width, so each kernel takes as long as its rows take to pass through memory once. A
program takes one M tile of an expert's rows, except in `factor_grad`, where it takes all of them for a tile of columns,
so that the order of the sum is fixed. Ranks are padded to the tensor cores' 16, and large ones go in blocks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .activations import differentiate
from .sorting import first_tile


class Factor(NamedTuple):
    """The layout of a factor [experts, rank, columns]."""

    rank: int
    columns: int
    block: int  # of the rank
    expert_stride: int
    rank_stride: int
    column_stride: int


class Grouping(NamedTuple):
    num_experts: int
    padded_experts: int
    top_k: int
    block_m: int
    block_n: int
    num_stages: int


@triton.jit
def shrink(
    offsets: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    factor: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    F: tl.constexpr,
    G: tl.constexpr,
) -> None:
    rank_blocks: tl.constexpr = triton.cdiv(F.rank, F.block)
    expert, first, end = _find_m_tile(offsets, tl.program_id(0) // rank_blocks, G)
    if first >= end:
        return
    rows = first + tl.arange(0, G.block_m)
    has_row = rows < end
    sources = rows if order is None else tl.load(order + rows, has_row, 0) // G.top_k
    ranks = tl.program_id(0) % rank_blocks * F.block + tl.arange(0, F.block)
    acc = tl.full((G.block_m, F.block), 0, tl.float32)
    for start in range(0, F.columns, G.block_n):
        columns = start + tl.arange(0, G.block_n)
        inputs = _load_rows(x, sources, has_row, columns, F.columns)
        acc = tl.dot(inputs, _load_factor(factor, expert, ranks, columns, F).T, acc, input_precision="ieee")
    _store_rows(low, rows, has_row, ranks, F.rank, acc * scale)


@triton.jit
def expand(
    offsets: tl.tensor,
    y: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    F: tl.constexpr,
    COLUMNS: tl.constexpr,
    G: tl.constexpr,
) -> None:
    num_n_tiles: tl.constexpr = triton.cdiv(COLUMNS, G.block_n)
    expert, first, end = _find_m_tile(offsets, tl.program_id(0) // num_n_tiles, G)
    if first >= end:
        return
    rows = first + tl.arange(0, G.block_m)
    has_row = rows < end
    columns = tl.program_id(0) % num_n_tiles * G.block_n + tl.arange(0, G.block_n)
    acc = _load_updated(y, low, factor, expert, rows, has_row, columns, COLUMNS, F)
    if bias is not None:
        terms = tl.load(bias + expert * COLUMNS + columns, columns < COLUMNS, 0.0).to(tl.float32)[None, :]
        if weights is not None:
            terms *= tl.load(weights + tl.load(order + rows, has_row, 0), has_row, 0.0).to(tl.float32)[:, None]
        acc += terms
    tl.debug_barrier()  # in a narrow tile, several threads read each element
    _store_rows(y, rows, has_row, columns, COLUMNS, acc)


@triton.jit
def factor_grad(
    offsets: tl.tensor, x: tl.tensor, order: tl.tensor, low: tl.tensor, out: tl.tensor, F: tl.constexpr, G: tl.constexpr
) -> None:
    num_n_tiles: tl.constexpr = triton.cdiv(F.columns, G.block_n)
    rank_blocks: tl.constexpr = triton.cdiv(F.rank, F.block)
    columns = tl.program_id(0) % num_n_tiles * G.block_n + tl.arange(0, G.block_n)
    ranks = tl.program_id(0) // num_n_tiles % rank_blocks * F.block + tl.arange(0, F.block)
    expert = tl.program_id(0) // (num_n_tiles * rank_blocks)
    end = tl.load(offsets + expert + 1)
    acc = tl.full((G.block_n, F.block), 0, tl.float32)
    for first in range(tl.load(offsets + expert), end, G.block_m):
        rows = first + tl.arange(0, G.block_m)
        has_row = rows < end
        sources = rows if order is None else tl.load(order + rows, has_row, 0) // G.top_k
        inputs = _load_rows(x, sources, has_row, columns, F.columns)
        acc = tl.dot(inputs.T, _load_rows(low, rows, has_row, ranks, F.rank), acc, input_precision="ieee")
    out += expert.to(tl.int64) * F.expert_stride + columns[:, None] * F.column_stride + ranks[None, :] * F.rank_stride
    tl.store(out, acc, (columns < F.columns)[:, None] & (ranks < F.rank)[None, :])


@triton.jit
def activate_rows(
    offsets: tl.tensor,
    base: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    h: tl.tensor,
    grad_h: tl.tensor,
    grad_low: tl.tensor,
    grad_factor: tl.tensor,
    grad_base: tl.tensor,
    grad_weights: tl.tensor,
    next_factor: tl.tensor,
    next_scale: tl.tensor,
    next_low: tl.tensor,
    F: tl.constexpr,
    GRAD_F: tl.constexpr,
    NEXT_F: tl.constexpr,
    FORMULA: tl.constexpr,
    WEIGHT_ON_INPUT: tl.constexpr,
    SIZE: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """`activate`, or with `grad_h` `activate_back`, which must compute h again anyway."""
    expert, first, end = _find_m_tile(offsets, tl.program_id(0), G)
    if first >= end:
        return
    rows = first + tl.arange(0, G.block_m)
    has_row = rows < end
    slots = tl.load(order + rows, has_row, 0)
    row_weights = tl.load(weights + slots, has_row, 0.0).to(tl.float32)[:, None]
    before = row_weights if WEIGHT_ON_INPUT else 1.0
    after = 1.0 if WEIGHT_ON_INPUT else row_weights
    width: tl.constexpr = 2 * SIZE if FORMULA.is_gated else SIZE
    has_halves: tl.constexpr = FORMULA.is_gated and not FORMULA.interleaved
    acc = tl.full((G.block_m, 16 if next_low is None else NEXT_F.block), 0, tl.float32)
    dots = tl.full((G.block_m, G.block_n), 0, tl.float32)

    for start in tl.range(0, SIZE, G.block_n, num_stages=G.num_stages):
        columns = start + tl.arange(0, G.block_n)
        # Of the base's columns: the gates, or gates and ups in turn. Their end is that of the first half, if any.
        firsts = 2 * start + tl.arange(0, 2 * G.block_n) if FORMULA.interleaved else columns
        if has_halves and SIZE % G.block_n:
            firsts = tl.where(columns < SIZE, columns, width)
        linear_gate = _load_updated(base, low, factor, expert, rows, has_row, firsts, width, F)
        gate = _add_bias(linear_gate * before, bias, expert, firsts, width)
        if FORMULA.interleaved:
            linear_gate, linear_up = linear_gate.reshape(G.block_m, G.block_n, 2).split()
            gate, up = gate.reshape(G.block_m, G.block_n, 2).split()
        elif has_halves:
            linear_up = _load_updated(base, low, factor, expert, rows, has_row, SIZE + columns, width, F)
            up = _add_bias(linear_up * before, bias, expert, SIZE + columns, width)
        else:
            up = gate
        result, by_gate, by_up = differentiate(gate, up, FORMULA)
        if h is not None:
            _store_rows(h, rows, has_row, columns, SIZE, result * after)

        if grad_h is None:
            acc = _add_shrunk(acc, result * after, next_factor, expert, columns, NEXT_F)
        else:
            upstream = _load_updated(grad_h, grad_low, grad_factor, expert, rows, has_row, columns, SIZE, GRAD_F)
            grad_gate = upstream * after * by_gate
            grad_up = upstream * after * by_up
            if not WEIGHT_ON_INPUT:
                dots += upstream * result
            elif FORMULA.is_gated:
                dots += grad_gate * linear_gate + grad_up * linear_up
            else:
                dots += grad_gate * linear_gate
            grad_firsts = tl.interleave(grad_gate, grad_up) if FORMULA.interleaved else grad_gate
            _store_rows(grad_base, rows, has_row, firsts, width, grad_firsts)
            acc = _add_shrunk(acc, grad_firsts, next_factor, expert, firsts, NEXT_F)
            if has_halves:
                _store_rows(grad_base, rows, has_row, SIZE + columns, width, grad_up)
                acc = _add_shrunk(acc, grad_up, next_factor, expert, SIZE + columns, NEXT_F)

    if next_low is not None:
        _store_rows(next_low, rows, has_row, tl.arange(0, NEXT_F.block), NEXT_F.rank, acc * next_scale)
    if grad_h is not None:
        tl.store(grad_weights + slots, tl.sum(dots, 1), has_row)


@triton.jit
def _find_m_tile(offsets: tl.tensor, index: tl.tensor, G: tl.constexpr) -> tuple[tl.tensor, ...]:
    """An M tile's expert, first row and end row. There is no work unless first < end."""
    experts = tl.arange(0, G.padded_experts)
    exists = experts < G.num_experts
    has_begun = exists & (first_tile(experts, tl.load(offsets + experts, exists, 0), G.block_m) <= index)
    expert = tl.sum(has_begun.to(tl.int32)) - 1
    start = tl.load(offsets + expert)
    first = start + (index - first_tile(expert, start, G.block_m)) * G.block_m
    return expert.to(tl.int64), first, tl.load(offsets + expert + 1)


@triton.jit
def _load_rows(x: tl.tensor, rows: tl.tensor, has_row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    mask = has_row[:, None] & (columns < WIDTH)[None, :]
    return tl.load(x + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], mask, 0.0)


@triton.jit
def _store_rows(
    x: tl.tensor, rows: tl.tensor, has_row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    mask = has_row[:, None] & (columns < WIDTH)[None, :]
    tl.store(x + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], values, mask)


@triton.jit
def _load_factor(
    factor: tl.tensor, expert: tl.tensor, ranks: tl.tensor, columns: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    factor += expert * F.expert_stride + ranks[:, None] * F.rank_stride + columns[None, :] * F.column_stride
    return tl.load(factor, (ranks < F.rank)[:, None] & (columns < F.columns)[None, :], 0.0)


@triton.jit
def _load_updated(
    y: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """A tile of y + low @ factor[expert], in float32."""
    acc = _load_rows(y, rows, has_row, columns, WIDTH).to(tl.float32)
    if low is not None:
        for start in range(0, F.rank, F.block):
            ranks = start + tl.arange(0, F.block)
            lows = _load_rows(low, rows, has_row, ranks, F.rank)
            acc = tl.dot(lows, _load_factor(factor, expert, ranks, columns, F), acc, input_precision="ieee")
    return acc


@triton.jit
def _add_bias(
    values: tl.tensor, bias: tl.tensor, expert: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        values += tl.load(bias + expert * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]
    return values


@triton.jit
def _add_shrunk(
    acc: tl.tensor, values: tl.tensor, factor: tl.tensor, expert: tl.tensor, columns: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    if factor is not None:
        factors = _load_factor(factor, expert, tl.arange(0, F.block), columns, F)
        acc = tl.dot(values.to(factors.dtype), factors.T, acc, input_precision="ieee")
    return acc
