"""The weight gradient of a grouped GEMM (wgrad).

    out[e] = left[rows of e].T @ right[rows of e],  where one of the two may be gathered

One program sums all of an expert's rows for a tile, so the order is fixed and an idle expert gets zeros. Such a sum is
often only a few steps long, so a program takes a run of tiles in one loop, and loads the next while it stores the last.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from ..alignment import dense
from .launch import can_use_tma, cdiv, describe_device, launch
from .reductions import combine
from .tiles import choose_wgrad_tile

# Gathering in the loop is about a tenth slower than copying by TMA. When the other operand has this many columns,
# that costs more than a pass that gathers first.
GATHER_FIRST = 4096
_GROUP_M = tl.constexpr(16)  # rows of tiles that cross the columns together, and so share L2


def wgrad(
    left: Tensor, right: Tensor, offsets: Tensor, left_order: Tensor | None, right_order: Tensor | None, top_k: int
) -> Tensor:
    """At most one operand has an order. The kernel calls that one `a`, and transposes its tiles if it is `right`."""
    experts = offsets.shape[0] - 1
    is_swapped = right_order is not None
    out = left.new_empty(experts, left.shape[1], right.shape[1])
    a, b, order = map(dense, (right, left, right_order) if is_swapped else (left, right, left_order))
    if b.shape[0] == 0:
        return out.zero_()
    tile = choose_wgrad_tile(a.element_size(), describe_device(a.device))
    a_desc = b_desc = out_desc = None
    if can_use_tma(a, b, out):
        if order is not None and b.shape[1] >= GATHER_FIRST:
            a, order = combine(a, (order // top_k)[:, None], None), None
        a_desc = create_ragged_descriptor(a, [tile.block_k, tile.block_m]) if order is None else None
        b_desc = create_ragged_descriptor(b, [tile.block_k, tile.block_n])
        sides = [tile.block_n // 2, tile.block_m] if is_swapped else [tile.block_m, tile.block_n // 2]
        out_desc = TensorDescriptor.from_tensor(out, [1, *sides])
    programs = cdiv(cdiv(a.shape[1], tile.block_m) * cdiv(b.shape[1], tile.block_n), tile.run)
    tensors = a, b, out, a_desc, b_desc, out_desc, dense(offsets), order
    settings = a.shape[1], b.shape[1], top_k, is_swapped, programs, tile
    launch(_wgrad, experts * programs, *tensors, *settings, num_warps=tile.num_warps, num_stages=tile.num_stages)
    return out


@triton.jit
def _wgrad(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    out_desc: tl.tensor_descriptor,
    offsets: tl.tensor,
    order: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    SWAPPED: tl.constexpr,
    PROGRAMS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    down: tl.constexpr = triton.cdiv(HEIGHT, TILE.block_m)
    across: tl.constexpr = triton.cdiv(WIDTH, TILE.block_n)
    expert = tl.program_id(0) // PROGRAMS
    tile = tl.program_id(0) % PROGRAMS
    start = tl.load(offsets + expert)
    count = tl.load(offsets + expert + 1) - start
    steps = tl.maximum((count + TILE.block_k - 1) // TILE.block_k, 1)

    # Slots are read a step ahead. Read in the step that uses them, they would take half of the pipeline's stages.
    # They are also read before that step's rows, or they would queue behind them.
    within = tl.arange(0, TILE.block_k)
    slots = within if order is None else tl.load(order + start + within, within < count, 0)
    first = 0
    acc = tl.full((TILE.block_m, TILE.block_n), 0, tl.float32)
    for _ in range((down * across - tile + PROGRAMS - 1) // PROGRAMS * steps):
        first_m_tile = tile // (_GROUP_M * across) * _GROUP_M
        tile_in_group = tile % (_GROUP_M * across)
        group_m = tl.minimum(down - first_m_tile, _GROUP_M)
        row = (first_m_tile + tile_in_group % group_m) * TILE.block_m
        column = tile_in_group // group_m * TILE.block_n
        places = start + first + within
        sources = places if order is None else slots.to(tl.uint32) // TOP_K
        is_last = first + TILE.block_k >= count
        following = tl.where(is_last, 0, first + TILE.block_k)
        if order is not None:
            slots = tl.load(order + start + following + within, following + within < count, 0)
        lefts = _load(a, a_desc, sources, start, count, first, row, HEIGHT, TILE.block_m)
        rights = _load(b, b_desc, places, start, count, first, column, WIDTH, TILE.block_n)
        first = following
        tile += tl.where(is_last, PROGRAMS, 0)
        acc = tl.dot(lefts.T, rights, acc, input_precision="ieee")
        if is_last:
            # In halves, which leaves shared memory for one more stage.
            result = acc.to(out.dtype.element_ty).reshape(TILE.block_m, 2, TILE.block_n // 2)
            halves = result.permute(0, 2, 1).split()
            for i in tl.static_range(2):
                if SWAPPED:
                    _store(out, out_desc, halves[i].T, expert, column + i * TILE.block_n // 2, row, WIDTH, HEIGHT)
                else:
                    _store(out, out_desc, halves[i], expert, row, column + i * TILE.block_n // 2, HEIGHT, WIDTH)
            acc = tl.full((TILE.block_m, TILE.block_n), 0, tl.float32)


@triton.jit
def _load(
    x: tl.tensor,
    desc: tl.tensor_descriptor,
    rows: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """A step's rows, with zeros for those past the expert's `count`."""
    if desc is None:
        columns = column + tl.arange(0, SPAN)
        mask = (first + tl.arange(0, rows.shape[0]) < count)[:, None]
        if COLUMNS % SPAN:
            mask &= (columns < COLUMNS)[None, :]
        values = tl.load(x + rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :], mask, 0.0)
    else:
        values = load_ragged(desc, start, count, [first, column])
    return values


@triton.jit
def _store(
    out: tl.tensor,
    desc: tl.tensor_descriptor,
    values: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if desc is None:
        rows = row + tl.arange(0, values.shape[0])
        columns = column + tl.arange(0, values.shape[1])
        starts = (expert.to(tl.int64) * ROWS + rows) * COLUMNS
        tl.store(
            out + starts[:, None] + columns[None, :], values, (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]
        )
    else:
        desc.store([expert, row, column], values.reshape(1, values.shape[0], values.shape[1]))
