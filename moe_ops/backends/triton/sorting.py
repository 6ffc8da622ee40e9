"""A stable sort of slots by expert, without atomics, and the table of tiles that the GEMMs follow.

Skipped slots count as one more expert. Few slots take one launch: each expert has a program, which reads all the ids
twice, first to count the slots that come before its own, then to place its own. Many slots are divided into shares: one
launch counts each share's slots by expert, and after a prefix sum of those counts another places them.

An expert's M tiles form rasterisation groups of up to sixteen. A table row is (expert, the group's first row, end of
the expert's rows, rank in the group). An expert's tiles start at an index that depends only on its own offset, so no
program waits for another. That leaves some rows of the table empty.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..alignment import dense
from .launch import cdiv, launch

BLOCK = 4096
NUM_WARPS = 8
_SHARE = 128  # slots, each of which is compared with all the others
MAX_ONE_LAUNCH_SLOTS = 32768  # up to which more launches would cost the host more than they save the GPU
_GROUP_M = tl.constexpr(16)


class Sorted(NamedTuple):
    order: Tensor
    places: Tensor
    offsets: Tensor
    table: Any  # a tensor, or None without a `block_m`


def sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return sort_slots(topk_ids, num_experts, expert_map, 0)[:3]


def sort_slots(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None, block_m: int) -> Sorted:
    """With a `block_m`, also list the tiles of that height."""
    slots = topk_ids.numel()
    shapes = (slots,), topk_ids.shape, (num_experts + 1,)
    order, places, offsets = (topk_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)
    table = order.new_empty(_table_rows(slots, num_experts, block_m), 4) if block_m else None
    known = 0 if expert_map is None else expert_map.shape[0]
    tensors = dense(topk_ids), dense(expert_map), order, places, offsets, table
    if slots <= MAX_ONE_LAUNCH_SLOTS:
        launch(_sort, num_experts + 1, *tensors, slots, num_experts, known, block_m, BLOCK, num_warps=NUM_WARPS)
    else:
        shares = cdiv(slots, _SHARE)
        counts = order.new_zeros(1 + (num_experts + 1) * shares)
        launch(_count_shares, shares, *tensors[:2], counts, slots, num_experts, known, _SHARE)
        starts = counts.cumsum_(0)
        launch(_place_shares, shares + num_experts + 1, *tensors, starts, slots, num_experts, known, block_m, _SHARE)
    return Sorted(order, places, offsets, table)


def list_tiles(offsets: Tensor, rows: int, block_m: int) -> Tensor:
    """The table for offsets that came from the caller. Whatever they hold, no tile leaves the first `rows` rows."""
    experts = offsets.shape[0] - 1
    table = offsets.new_zeros(_table_rows(rows, experts, block_m), 4)
    launch(_list_tiles, experts, dense(offsets), table, rows, block_m, num_warps=1)
    return table


def _table_rows(rows: int, experts: int, block_m: int) -> int:
    return rows // block_m + min(experts, rows)


@triton.jit
def find_tile(table: tl.tensor, NUM_N_TILES: tl.constexpr, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tile scheduler: a program's expert, first row, end row and N tile. There is no work unless first < end.

    The M tiles of a group visit each N tile together, so that all but one find their weights in L2.
    """
    entry = table + 4 * (tl.program_id(0) // NUM_N_TILES)
    group_start = tl.load(entry + 1)
    end = tl.load(entry + 2)
    rank = tl.load(entry + 3)
    group_m = tl.maximum(tl.minimum((end - group_start + BLOCK_M - 1) // BLOCK_M, _GROUP_M), 1)
    tile_in_group = rank * NUM_N_TILES + tl.program_id(0) % NUM_N_TILES
    first = tl.where(rank < group_m, group_start + tile_in_group % group_m * BLOCK_M, end)
    return tl.load(entry).to(tl.int64), first, end, tile_in_group // group_m


@triton.jit(do_not_specialize=["num_slots", "num_experts", "known", "block_m"])
def _sort(
    ids: tl.tensor,
    expert_map: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    known: tl.tensor,
    block_m: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    before = tl.zeros((BLOCK,), tl.int32)
    own = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_slots, BLOCK):
        experts = _load_experts(ids, expert_map, first + tl.arange(0, BLOCK), num_slots, num_experts, known)
        before += (experts < expert).to(tl.int32)
        own += (experts == expert).to(tl.int32)
    start = tl.sum(before)
    end = tl.minimum(start + tl.sum(own), num_slots)
    _write_expert(offsets, table, expert, start, end, num_slots, num_experts, block_m)
    # Few slots are this expert's, so each 32 become the bits of a word, and only the bits that are set cost more.
    rows = 32 * tl.arange(0, BLOCK // 32)
    bits = tl.arange(0, 32)[None, :]
    for first in range(0, tl.where(end > start, num_slots, 0), BLOCK):
        slots = first + rows[:, None] + bits
        is_own = (_load_experts(ids, expert_map, slots, num_slots, num_experts, known) == expert) & (slots < num_slots)
        words = tl.sum(tl.where(is_own, 1 << bits, 0), 1)
        counts = _count_bits(words)
        place = start + tl.cumsum(counts, 0) - counts
        for _ in range(tl.max(counts)):
            slot = first + rows + _count_bits(~words & (words - 1))
            tl.store(order + place, slot, words != 0)
            tl.store(places + slot, tl.where(expert < num_experts, place, -1), words != 0)
            words &= words - 1
            place += 1
        start += tl.sum(counts)


@triton.jit(do_not_specialize=["num_slots", "num_experts", "known"])
def _count_shares(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    known: tl.tensor,
    SHARE: tl.constexpr,
) -> None:
    """`counts` is a zero, and then [experts + 1, shares], so its prefix sums are where each expert's shares start."""
    slots = tl.program_id(0) * SHARE + tl.arange(0, SHARE)
    experts = _load_experts(ids, expert_map, slots, num_slots, num_experts, known)
    is_same = (experts[None, :] == experts[:, None]) & (slots < num_slots)[None, :]
    cells = experts.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    tl.store(counts + 1 + cells, tl.sum(is_same.to(tl.int32), 1), slots < num_slots)


@triton.jit(do_not_specialize=["num_slots", "num_experts", "known", "block_m"])
def _place_shares(
    ids: tl.tensor,
    expert_map: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    known: tl.tensor,
    block_m: tl.tensor,
    SHARE: tl.constexpr,
) -> None:
    """A program for each share, and after those one for each expert."""
    shares = (num_slots + SHARE - 1) // SHARE
    if tl.program_id(0) < shares:
        slots = tl.program_id(0) * SHARE + tl.arange(0, SHARE)
        experts = _load_experts(ids, expert_map, slots, num_slots, num_experts, known)
        is_earlier = (experts[None, :] == experts[:, None]) & (slots[None, :] < slots[:, None])
        place = tl.load(starts + experts.to(tl.int64) * shares + tl.program_id(0)) + tl.sum(is_earlier.to(tl.int32), 1)
        tl.store(order + place, slots, slots < num_slots)
        tl.store(places + slots, tl.where(experts < num_experts, place, -1), slots < num_slots)
    else:
        expert = tl.program_id(0) - shares
        first = starts + expert.to(tl.int64) * shares
        _write_expert(offsets, table, expert, tl.load(first), tl.load(first + shares), num_slots, num_experts, block_m)


@triton.jit
def _write_expert(
    offsets: tl.tensor,
    table: tl.tensor,
    expert: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    block_m: tl.tensor,
) -> None:
    """Its offset and its tiles. The expert of the skipped slots empties the rest of the table."""
    tl.store(offsets + expert, start)
    if table is not None:
        stop = num_slots // block_m + tl.minimum(num_experts, num_slots)
        if expert < num_experts:
            stop = first_tile(expert + 1, end, block_m)
        _write_tiles(table, expert, start, tl.where(expert < num_experts, end, 0), stop, block_m)


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return ((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit
def _load_experts(
    ids: tl.tensor,
    expert_map: tl.tensor,
    slots: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    known: tl.tensor,
) -> tl.tensor:
    """Each slot's local expert, or `num_experts` if it is skipped. Ids are narrowed only once they are in range."""
    experts = tl.load(ids + slots, slots < num_slots, -1)
    if expert_map is not None:
        experts = tl.load(expert_map + experts, (experts >= 0) & (experts < known), -1)
    return tl.where((experts >= 0) & (experts < num_experts), experts, num_experts).to(tl.int32)


@triton.jit(do_not_specialize=["rows", "block_m"])
def _list_tiles(offsets: tl.tensor, table: tl.tensor, rows: tl.tensor, block_m: tl.tensor) -> None:
    expert = tl.program_id(0)
    start = tl.minimum(tl.maximum(tl.load(offsets + expert), 0), rows)
    end = tl.minimum(tl.maximum(tl.load(offsets + expert + 1), 0), rows)
    _write_tiles(table, expert, start, end, first_tile(expert + 1, end, block_m), block_m)


@triton.jit
def first_tile(expert: tl.tensor, start: tl.tensor, block_m: tl.tensor) -> tl.tensor:
    """The rows before an expert fill whole tiles, and at most one more for each earlier expert that has any."""
    return start // block_m + tl.minimum(expert, start)


@triton.jit
def _write_tiles(
    table: tl.tensor, expert: tl.tensor, start: tl.tensor, end: tl.tensor, stop: tl.tensor, block_m: tl.tensor
) -> None:
    first = first_tile(expert, start, block_m)
    for block in range(first, stop, 128):
        tiles = block + tl.arange(0, 128)
        ranks = (tiles - first) % _GROUP_M
        tl.store(table + 4 * tiles, expert, tiles < stop)
        tl.store(table + 4 * tiles + 1, start + (tiles - first - ranks) * block_m, tiles < stop)
        tl.store(table + 4 * tiles + 2, end, tiles < stop)
        tl.store(table + 4 * tiles + 3, ranks, tiles < stop)
