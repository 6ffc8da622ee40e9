"""Launches the streaming kernels, which are bound by the time it takes to read the weights."""

from collections.abc import Callable
from typing import NamedTuple

from ...contract import ExpertsCall
from . import limits
from .extension import device_of, library
from .records import DTYPES, Addresses, Projection, Record, Scratch, Sorted, as_plan, tokens_per_expert

declines = limits.declines

_STRIP_ROWS, _STEP_BITS = 16, 1024
_WARP_BYTES = 3 * 2432 + 1024  # of shared memory at the most, for its ring and its sums
_UNSORTED = (0,) * 8
DEBUG = [0, 0]


class Block(NamedTuple):
    strips: int  # warps that take different rows
    splits: int  # warps that share a strip's inputs
    rounds: int  # strips that a warp takes in turn
    staged_bytes: int = 32 << 10
    stages: int = 3
    lead: int = 999


def is_direct(call: ExpertsCall) -> bool:
    """Sorting pays once enough slots share an expert."""
    tokens, top_k = call.topk_ids.shape
    fits = top_k <= min(24, device_of(call.hidden_states).shared_bytes // (_WARP_BYTES + 512))
    return fits and not call.batches and (tokens == 1 or (tokens_per_expert(call) <= 0.25 and tokens * top_k <= 64))


def capacity_for(call: ExpertsCall) -> int:
    return 8 if min(len(call.topk_ids), 2 * tokens_per_expert(call) + 3) <= 8 else 32


def block_for(call: ExpertsCall, p: Projection, capacity: int, together: int) -> Block:
    steps = -(-p.columns * p.bits // _STEP_BITS)
    if capacity > 1:
        return Block(8, 1, max(1, 8 // steps))
    splits = max(1, min(steps // 2, 8 // together))
    return Block(max(1, 4 // (splits * together)), splits, 2 if steps == 1 else 1)


def _settings(call: ExpertsCall, p: Projection, capacity: int, together: int = 1, index: int = 0) -> Record:
    block = block_for(call, p, capacity, together)
    steps = -(-p.columns * p.bits // (_STEP_BITS * block.splits))
    room = block.staged_bytes * p.bits // (2 * _STEP_BITS * block.splits * together)
    return *block[:3], block.stages, block.lead, max(capacity, min(room, min(capacity, len(call.topk_ids)) * steps)), device_of(call.hidden_states).shared_bytes, DEBUG[index]


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    first, second = Projection(call, True, call.weight_on_input), Projection(call, False, not call.weight_on_input)
    return (_plan_direct if is_direct(call) else _plan_sorted)(call, first, second)


def _plan_direct(call: ExpertsCall, first: Projection, second: Projection) -> Callable[..., None]:
    project, scratch = library().stream_project, Scratch()
    scratch.reserve(2 * call.topk_ids.numel() * call.intermediate_size)
    settings = _settings(call, first, 1), _settings(call, second, 1, call.topk_ids.shape[1], 1)

    def launch(call: ExpertsCall, at: Addresses) -> None:
        project(first.record(call.w1, at.x, at.scratch), at.slots, _UNSORTED, settings[0], at.queue)
        project(second.record(call.w2, at.scratch, at.out), at.slots, _UNSORTED, settings[1], at.queue)

    return as_plan(call, scratch, launch)


def _plan_sorted(call: ExpertsCall, first: Projection, second: Projection) -> Callable[..., None]:
    kernels, scratch, capacity = library(), Scratch(), capacity_for(call)
    order = Sorted(call, capacity, scratch)
    widths = second.columns, 0 if call.batches else second.rows
    h, y = (scratch.reserve(2 * call.topk_ids.numel() * width) for width in widths)
    settings, dtype = [_settings(call, p, capacity, 1, i) for i, p in enumerate((first, second))], DTYPES[call.dtype]

    def launch(call: ExpertsCall, at: Addresses) -> None:
        base, tiles = at.scratch, order.fill(kernels, call, at)
        target = at.out if call.batches else base + y
        kernels.stream_project(first.record(call.w1, at.x, base + h), at.slots, tiles, settings[0], at.queue)
        kernels.stream_project(second.record(call.w2, base + h, target), at.slots, tiles, settings[1], at.queue)
        if not call.batches:
            kernels.combine((base + y, dtype), second.rows, at.slots, base + order.places, False, at.out, at.queue)

    return as_plan(call, scratch, launch)
