"""The expert cache's two steps. `backends/waves.py` gives their contract, and `reference/cache.py` the policy.

`_look_up` is one program, which holds the whole table in registers and plans every wave of a call. `_copy_misses` reads
host memory over the link: the missing experts' tensors are cut into chunks, which a few programs take in turn.
"""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..alignment import dense
from .launch import launch

# Together they keep 1 MiB of reads in flight, several times the link's bandwidth times its latency.
COPY_PROGRAMS = 64
CHUNK_BYTES = 16384
COPY_WARPS = 8

_SPARED = tl.constexpr(2**61)  # ranks an expert behind all others, whatever their times
_NEVER = tl.constexpr(2**62)


def look_up(ids: Tensor, table: Tensor, counters: Tensor, wave_size: int, overlaps: bool) -> tuple[Tensor, Tensor]:
    experts = table.shape[1]
    waves = triton.cdiv(experts, wave_size)
    pitch = triton.cdiv(experts + 1, 4) * 4  # rows start at multiples of 16 bytes
    maps = table.new_empty(waves, pitch, dtype=torch.int32)
    misses = table.new_empty(waves, pitch, dtype=torch.int32)
    is_small = ids.numel() <= 128 and experts <= 512  # one warp then needs no barrier for its reductions
    launch(
        _look_up,
        1,
        table,
        counters,
        dense(ids),
        maps,
        misses,
        ids.numel(),
        EXPERTS=experts,
        WAVE_SIZE=wave_size,
        OVERLAP=wave_size if overlaps else 0,
        PITCH=pitch,
        BLOCK_EXPERTS=max(triton.next_power_of_2(experts), 32),
        BLOCK_IDS=32 if is_small else 2048,
        num_warps=1 if is_small else 8,
    )
    return maps, misses


def copy_misses(sources: list[Tensor], cache: list[Tensor], map: Tensor, misses: Tensor) -> None:
    sizes = tuple(source.numel() // source.shape[0] for source in sources)
    widths = tuple(CHUNK_BYTES // source.element_size() for source in sources)
    starts = tuple(itertools.accumulate((triton.cdiv(*pair) for pair in zip(sizes, widths, strict=True)), initial=0))
    launch(
        _copy_misses,
        COPY_PROGRAMS,
        misses,
        map,
        _as_pointers(sources),
        _as_pointers(cache),
        TENSORS=len(sizes),
        SIZES=sizes,
        WIDTHS=widths,
        STARTS=starts,
        num_warps=COPY_WARPS,
    )


def _as_pointers(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Before sm_89, Triton refuses even a pointer to FP8."""
    return tuple(tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor for tensor in tensors)


@triton.jit(do_not_specialize=["num_ids"])
def _look_up(
    table: tl.tensor,
    counters: tl.tensor,
    ids: tl.tensor,
    maps: tl.tensor,
    misses: tl.tensor,
    num_ids: tl.tensor,
    EXPERTS: tl.constexpr,
    WAVE_SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_IDS: tl.constexpr,
) -> None:
    experts = tl.arange(0, BLOCK_EXPERTS)
    is_expert = experts < EXPERTS
    lines = tl.load(table + experts, is_expert, -1).to(tl.int32)
    times = tl.load(table + EXPERTS + experts, is_expert, 0)
    now = tl.load(counters)
    hits = tl.load(counters + 1)
    total_misses = tl.load(counters + 2)

    uses = tl.zeros((BLOCK_EXPERTS,), tl.int32)
    start = 0
    while start < num_ids:
        offsets = start + tl.arange(0, BLOCK_IDS)
        picks = tl.load(ids + offsets, offsets < num_ids, -1)
        is_known = (picks >= 0) & (picks < EXPERTS)
        uses += tl.histogram(tl.where(is_known, picks, 0).to(tl.int32), BLOCK_EXPERTS, mask=is_known)
        start += BLOCK_IDS
    is_needed = uses > 0

    for wave in range((EXPERTS + WAVE_SIZE - 1) // WAVE_SIZE):
        first = wave * WAVE_SIZE
        end = first + WAVE_SIZE
        now += 1
        is_own = is_needed & (experts >= first) & (experts < end)
        is_busy = is_needed & (experts >= first - OVERLAP) & (experts < end)
        is_missing = is_own & (times == 0)
        count = tl.sum(is_missing.to(tl.int32))
        hits += tl.sum(is_own.to(tl.int32)) - count
        total_misses += count
        tl.store(misses + wave * PITCH, count)

        copied = 0
        while copied < count:
            expert = tl.min(tl.where(is_missing, experts, EXPERTS))
            is_missing &= experts != expert
            copied += 1
            tl.store(misses + wave * PITCH + copied, expert)
            if tl.max(tl.where(experts == expert, lines, -1)) < 0:
                ranks = tl.where(is_needed & (experts >= end) & (times > 0), times + _SPARED, times)
                ranks = tl.where((lines >= 0) & ~is_busy, ranks, _NEVER)
                is_victim = experts == tl.argmin(ranks, 0)
                line = tl.max(tl.where(is_victim, lines, -1))
                lines = tl.where(experts == expert, line, tl.where(is_victim, -1, lines))
                times = tl.where(is_victim, 0, times)
        times = tl.where(is_own, now, times)
        tl.store(maps + wave * PITCH + experts, tl.where(is_own, lines, -1), is_expert)

    tl.debug_barrier()  # every warp has read what one of them now overwrites
    tl.store(table + experts, lines, is_expert)
    tl.store(table + EXPERTS + experts, times, is_expert)
    tl.store(counters, now)
    tl.store(counters + 1, hits)
    tl.store(counters + 2, total_misses)


@triton.jit
def _copy_misses(
    misses: tl.tensor,
    map: tl.tensor,
    sources: tl.tuple,
    cache: tl.tuple,
    TENSORS: tl.constexpr,
    SIZES: tl.constexpr,  # each tensor's elements in one expert
    WIDTHS: tl.constexpr,  # its elements in one chunk
    STARTS: tl.constexpr,  # its first chunk, and at the end the number of an expert's chunks
) -> None:
    total = tl.load(misses) * STARTS[TENSORS]
    work = tl.program_id(0)
    while work < total:
        expert = tl.load(misses + 1 + work // STARTS[TENSORS]).to(tl.int64)
        line = tl.load(map + expert).to(tl.int64)
        chunk = work % STARTS[TENSORS]
        for index in tl.static_range(TENSORS):
            if (chunk >= STARTS[index]) & (chunk < STARTS[index + 1]):
                source = sources[index] + expert * SIZES[index]
                target = cache[index] + line * SIZES[index]
                _copy_chunk(source, target, chunk - STARTS[index], SIZES[index], WIDTHS[index])
        work += tl.num_programs(0)


@triton.jit
def _copy_chunk(
    source: tl.tensor, target: tl.tensor, chunk: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    offsets = chunk * WIDTH + tl.arange(0, WIDTH)
    tl.store(target + offsets, tl.load(source + offsets, offsets < SIZE), offsets < SIZE)
