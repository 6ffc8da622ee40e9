"""Launches the streaming kernels, which are bound by the time it takes to read the weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...contract import ExpertsCall, Weight
from . import limits
from .extension import describe, device_of, library, why_missing
from .records import DTYPES, Addresses, Projection, Record, Scratch, Sorted, as_plan, finish, tokens_per_expert

declines = limits.declines

_STRIP_ROWS = 16
_BATCH_BITS, _STEP_BITS = 2048, 1024  # of each row, that the direct and the grouped kernel load at a time
_DIRECT_WARPS = {4: 20, 8: 24, 16: 32}  # that a multiprocessor has registers for, by the bits of a weight
_GROUPED_WARP_BYTES = 2 * 2432 + 1024  # of shared memory at the most, for a warp's ring and its sums
_BRIEF_WEIGHTS, _BRIEF_STEPS = 700_000, 640  # for each multiprocessor: the most for the direct kernel, and for one wave
_MOST_UNSORTED = 32  # slots, which the grouped kernel groups by itself


def is_direct(call: ExpertsCall) -> bool:
    """The direct kernel saves a few microseconds, until slots share experts or the work outweighs that."""
    tokens, top_k = call.num_tokens, call.top_k
    if call.batches or top_k > _DIRECT_WARPS[4]:
        return False
    weights = tokens * top_k * (call.w1.values.shape[1] + call.intermediate_size) * call.hidden_size
    is_brief = weights <= _BRIEF_WEIGHTS * device_of(call.hidden_states).multiprocessors
    return tokens == 1 or (is_brief and tokens_per_expert(call) <= 0.75 and tokens * top_k <= _MOST_UNSORTED)


def direct_span(call: ExpertsCall, p: Projection) -> int:
    """The inputs of one warp. Best is to load a row all at once, unless large blocks then have to take turns."""
    tokens, top_k = call.num_tokens, call.top_k
    together, batch = 1 if p.is_first else top_k, _BATCH_BITS // p.bits
    batches, blocks = -(-p.columns // batch), p.rows // _STRIP_ROWS * tokens * top_k // together
    if batches * together <= 4:
        return batch // 2
    resident = _DIRECT_WARPS[p.bits] // -(-blocks // device_of(call.hidden_states).multiprocessors)
    if batches * together <= max(resident, 8 if p.bits == 4 else 16):
        return min(batch, p.columns)
    splits = max(1, max(8, resident) // together)
    return batch * -(-batches // splits)


def capacity_for(call: ExpertsCall) -> int:
    return 8 if call.num_tokens <= 8 or tokens_per_expert(call) <= 4 else 32


def _sorts(call: ExpertsCall) -> bool:
    return bool(call.batches) or call.num_slots > _MOST_UNSORTED or capacity_for(call) > 8


def _has_many_scales(weight: Weight) -> bool:
    """Sixteen rows of scales and zero points for each step. One wave of those is up to a tenth slower than several."""
    format = weight.format
    return format.kind == "nvfp4" or (format.kind == "int4" and 0 < format.group_size < 64)


class Block(NamedTuple):
    strips: int  # warps that take different rows
    splits: int  # warps that share a strip's inputs
    rounds: int  # strips that a warp takes in turn


def block_for(steps: int, capacity: int, load: float) -> Block:
    """`load` is the strips for each multiprocessor. A warp needs some four steps to repay its start."""
    if capacity > 8:  # staging many tokens is dear, so as many strips as possible share them
        return Block(8, 1, max(1, 4 // steps))
    if steps < 8:
        return Block(4, 1, max(1, 4 // steps))
    if load <= 12:  # all run at once, and small blocks spread more evenly
        return Block(2, 2, 1)
    if load <= 48 and steps >= 12:  # a few waves, of which the last must be short
        return Block(2, 4, max(1, 36 // steps))
    return Block(4, 2, 1)


def _grouped_settings(call: ExpertsCall, p: Projection, most_tiles: int) -> Record:
    """After brief work, a last wave of blocks would be a long tail. Such work is one wave, which the tiles divide."""
    device, capacity = device_of(call.hidden_states), capacity_for(call)
    steps, strips = -(-p.columns * p.bits // _STEP_BITS), p.rows // _STRIP_ROWS
    load = call.num_experts * min(1, tokens_per_expert(call)) * strips / device.multiprocessors
    spare = device.shared_bytes - 8 * _GROUPED_WARP_BYTES
    spare_of_half = spare - device.shared_bytes // 2 - 1024  # if two blocks take it all, no multiprocessor gets three
    is_brief = load * steps <= _BRIEF_STEPS and not _has_many_scales(call.w1 if p.is_first else call.w2)

    def room(staged_bytes: int, splits: int) -> int:
        return max(capacity, staged_bytes * p.bits // (2 * _STEP_BITS * splits))

    if is_brief and not _sorts(call) and spare_of_half >= 32 << 10:
        # Splits divide the work finely, but each needs some three steps.
        splits = max(count for count in (1, 2, 4, 8) if count == 1 or 3 * count <= steps)
        together, blocks = 8 // splits, max(2 * device.multiprocessors, most_tiles)
        return together, splits, -(-strips // together), blocks, room(spare_of_half, splits), device.shared_bytes

    together, splits, rounds = block_for(steps, capacity, load)
    shares = -(-strips // (together * rounds))
    needed = max(capacity, min(capacity, call.num_tokens) * -(-steps // splits))
    staged = min(needed, room(min((24 if capacity == 8 else 48) << 10, spare), splits))
    return together, splits, shares, 0 if _sorts(call) else shares * most_tiles, staged, device.shared_bytes


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    first, second = Projection(call, True, call.weight_on_input), Projection(call, False, not call.weight_on_input)
    return (_plan_direct if is_direct(call) else _plan_grouped)(call, first, second)


def _plan_direct(call: ExpertsCall, first: Projection, second: Projection) -> Callable[..., None]:
    project, scratch = library().stream_direct, Scratch()
    scratch.reserve(2 * call.num_slots * call.intermediate_size)
    spans = direct_span(call, first), direct_span(call, second)

    def launch(call: ExpertsCall, at: Addresses) -> None:
        project(first.record(call.w1, at.x, at.scratch), at.slots, spans[0], at.queue)
        project(second.record(call.w2, at.scratch, at.out), at.slots, spans[1], at.queue)

    return as_plan(call, scratch, launch)


def _plan_grouped(call: ExpertsCall, first: Projection, second: Projection) -> Callable[..., None]:
    kernels, scratch, capacity, slots = library(), Scratch(), capacity_for(call), call.num_slots
    order, sorts = Sorted(call, capacity, scratch), _sorts(call)
    unsorted = (*order.sizes, *[0] * len(order.offsets))
    h, y = (scratch.reserve(2 * slots * width) for width in (second.columns, 0 if call.batches else second.rows))
    settings, dtype = [_grouped_settings(call, p, order.sizes[1]) for p in (first, second)], DTYPES[call.dtype]

    def launch(call: ExpertsCall, at: Addresses) -> None:
        base = at.scratch
        tiles, places = (order.fill(kernels, call, at), base + order.places) if sorts else (unsorted, 0)
        target = at.out if call.batches else base + y
        kernels.stream_grouped(first.record(call.w1, at.x, base + h), at.slots, tiles, settings[0], at.queue)
        kernels.stream_grouped(second.record(call.w2, base + h, target), at.slots, tiles, settings[1], at.queue)
        finish(kernels, call, at, (target, dtype), places, weighted=False, discards=False)

    return as_plan(call, scratch, launch)


def declines_gemm(call: object) -> str | None:
    return "it computes whole experts only"


def unavailable() -> str | None:
    if not torch.cuda.is_available():
        return f"there is no GPU, and {missing}" if (missing := why_missing()) else "there is no GPU"
    device = torch.device("cuda", torch.cuda.current_device())
    return gpu if isinstance(gpu := describe(device), str) else None
