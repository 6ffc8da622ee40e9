"""Launches the streaming kernels, which are bound by the time it takes to read the weights."""

from collections.abc import Callable
from typing import NamedTuple

from ...contract import ExpertsCall
from . import limits
from .extension import device_of, library
from .records import DTYPES, Addresses, Projection, Scratch, Sorted, as_plan, tokens_per_expert

declines = limits.declines

_STRIP_ROWS = 16
_BATCH_BITS = 2048  # of a row, which a warp loads at once
_DIRECT_WARPS, _GROUPED_WARPS = 32, 8  # the most in a block
_SHARED_BYTES = 42 << 10


class Block(NamedTuple):
    strips: int  # of 16 rows
    splits: int  # warps that share a strip's inputs


def is_direct(call: ExpertsCall) -> bool:
    """Sorting pays once enough slots share an expert."""
    tokens, top_k = call.topk_ids.shape
    return top_k <= _DIRECT_WARPS and (tokens == 1 or (tokens_per_expert(call) <= 0.25 and tokens * top_k <= 64))


def capacity_for(call: ExpertsCall) -> int:
    likely = min(len(call.topk_ids), 2 * tokens_per_expert(call) + 3)
    return 8 if likely <= 8 else 16 if likely <= 16 else 32


def direct_splits(call: ExpertsCall, p: Projection, together: int) -> int:
    batches = -(-p.columns * p.bits // _BATCH_BITS)
    return max(1, min(batches, 8, _DIRECT_WARPS // together))


def grouped_block(call: ExpertsCall, p: Projection, capacity: int) -> Block:
    batches = -(-p.columns * p.bits // _BATCH_BITS)
    staged = capacity * (2 * _BATCH_BITS // p.bits + 64)
    warps = min(call.topk_ids.numel(), call.num_experts) * p.rows // _STRIP_ROWS
    wanted = 4 * 32 * device_of(call.hidden_states).multiprocessors
    splits = 1
    while warps * splits < wanted and 2 * splits <= min(batches, 4, _SHARED_BYTES // staged):
        splits *= 2
    return Block(_GROUPED_WARPS // splits, splits)


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    first, second = Projection(call, True, call.weight_on_input), Projection(call, False, not call.weight_on_input)
    return (_plan_direct if is_direct(call) and not call.batches else _plan_grouped)(call, first, second)


def _plan_direct(call: ExpertsCall, first: Projection, second: Projection) -> Callable[..., None]:
    project, scratch = library().stream_direct, Scratch()
    scratch.reserve(2 * call.topk_ids.numel() * call.intermediate_size)
    splits = direct_splits(call, first, 1), direct_splits(call, second, call.topk_ids.shape[1])

    def launch(call: ExpertsCall, at: Addresses) -> None:
        project(first.record(call.w1, at.x, at.scratch), at.slots, splits[0], at.queue)
        project(second.record(call.w2, at.scratch, at.out), at.slots, splits[1], at.queue)

    return as_plan(call, scratch, launch)


def _plan_grouped(call: ExpertsCall, first: Projection, second: Projection) -> Callable[..., None]:
    kernels, scratch, capacity = library(), Scratch(), capacity_for(call)
    order = Sorted(call, capacity, scratch)
    widths = second.columns, 0 if call.batches else second.rows
    h, y = (scratch.reserve(2 * call.topk_ids.numel() * width) for width in widths)
    blocks, dtype = [grouped_block(call, p, capacity) for p in (first, second)], DTYPES[call.dtype]

    def launch(call: ExpertsCall, at: Addresses) -> None:
        base, tiles = at.scratch, order.fill(kernels, call, at)
        target = at.out if call.batches else base + y
        kernels.stream_grouped(first.record(call.w1, at.x, base + h), tiles, *blocks[0], at.queue)
        kernels.stream_grouped(second.record(call.w2, base + h, target), tiles, *blocks[1], at.queue)
        if not call.batches:
            kernels.combine((base + y, dtype), second.rows, at.slots, base + order.places, False, at.out, at.queue)

    return as_plan(call, scratch, launch)
