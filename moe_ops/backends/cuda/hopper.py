"""Launches the Hopper kernel: sort, two projections and combine, with activations rounded to 8 bits where that pays."""

from collections.abc import Callable

import torch

from ...contract import ExpertsCall, Format, Weight
from . import limits
from .extension import describe, device_of, library, why_missing
from .records import (
    DTYPES,
    KINDS,
    Addresses,
    Projection,
    Record,
    Scratch,
    Sorted,
    address,
    as_plan,
    batches_record,
    finish,
    tokens_per_expert,
)

TILE_ROWS = 256
_KEPT_BYTES = 16 << 20  # of hidden states, past which L2 cannot keep them from one expert to the next
_SCHEMES = {"": 0, "static": 1, "token": 2, "tensor": 2, "group": 3}  # a scale for each token does no worse than one


def declines(call: ExpertsCall) -> str | None:
    return limits.declines(call) or lacks_kernel(call.hidden_states.device)


def lacks_kernel(device: torch.device) -> str | None:
    if isinstance(gpu := describe(device), str):
        return gpu
    if gpu.capability != (9, 0):
        return "the GPU is not a Hopper"
    return None if hasattr(library(), "hopper_project") else "the extension was built without sm_90a"


def is_expanded(format: Format) -> bool:
    """Whether codes become 16-bit floats in registers. That work hides the loads, so faster ones gain nothing."""
    return format.kind != "dense" and not format.activations


def capacity_for(call: ExpertsCall) -> int:
    """Room for a popular expert's tokens. Less room leaves more stages, and so more weights in flight.

    At 256, two blocks share each load of weights. That spares L2 and power, but only repays the wait for the wider of
    their tiles when an expert has many. Block FP8 has the coarsest widths.
    """
    formats = call.w1.format, call.w2.format
    is_coarse = any(format.block_rows or format.activations == "group" for format in formats)
    if not any(map(is_expanded, formats)) and tokens_per_expert(call) >= (1024 if is_coarse else 256):
        return 256
    likely = min(call.num_tokens, 2.5 * tokens_per_expert(call) + 8)
    return next((capacity for capacity in (16, 32, 64) if likely <= capacity), 128)


def rounding_of(call: ExpertsCall, weight: Weight) -> str:
    """How a projection's input is rounded to 8 bits, or empty if it is not."""
    format = weight.format
    has_halves = weight is call.w1 and call.activation.is_gated and not call.activation.interleaved
    # Upright tiles take one block's scale for 64 rows of each half.
    if has_halves and call.intermediate_size % 64 and 0 < format.block_rows < 2 * call.intermediate_size:
        return ""
    return format.activations


def sorts_rows(call: ExpertsCall) -> bool:
    """Whether to copy each token to its slots' places first. TMA can then load them, which repays many strips."""
    is_wide = call.w1.values.shape[1] >= 16 * TILE_ROWS
    return is_wide and tokens_per_expert(call) > 64 and not is_expanded(call.w1.format) and not call.batches


class Input:
    """Where a projection's input is prepared: its rows, in 8 bits if there is a scheme, and their scales."""

    def __init__(self, scheme: str, rows: int, columns: int, scratch: Scratch, by_group: bool) -> None:
        groups = -(-columns // 128) if scheme == "group" else 1
        strides = {"": (0, 0), "static": (0, 0), "group": (1, rows) if by_group else (groups, 1)}.get(scheme, (1, 0))
        self.scheme, self.layout = scheme, (_SCHEMES[scheme], *strides)
        self.rows = scratch.reserve(rows * columns * (1 if scheme else 2))
        self.offset = scratch.reserve(4 * rows * groups * bool(scheme))

    def scales(self, weight: Weight, base: int) -> Record:
        return (*self.layout, address(weight.input_scale) if self.scheme == "static" else base + self.offset)


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    kernels, scratch, dtype = library(), Scratch(), DTYPES[call.dtype]
    tokens, top_k, hidden, width = call.num_tokens, call.top_k, call.hidden_size, call.intermediate_size
    # The combine applies the router's weights for free. But unweighted, a slot's result might overflow float16.
    weighs_last = not call.weight_on_input and call.dtype == torch.bfloat16
    first = Projection(call, True, call.weight_on_input)
    second = Projection(call, False, not call.weight_on_input and not weighs_last)
    blocks = device_of(call.hidden_states).multiprocessors

    order = Sorted(call, capacity_for(call), scratch)
    x_scheme, h_scheme, copies = rounding_of(call, call.w1), rounding_of(call, call.w2), sorts_rows(call)
    by_place, is_fused = copies or bool(call.batches), _rounds_in_epilogue(call, x_scheme, h_scheme)
    x = Input(x_scheme, tokens * top_k if copies else tokens * bool(x_scheme), hidden, scratch, by_group=by_place)
    h = Input(h_scheme, tokens * top_k, width, scratch, by_group=True)
    rounds_h = bool(h_scheme) and not is_fused
    results = scratch.reserve(2 * tokens * top_k * width) if rounds_h else h.rows
    y = scratch.reserve(0 if call.batches else 2 * tokens * top_k * hidden)
    keeps_x = top_k > 1 and tokens * hidden * (1 if x_scheme else 2) <= _KEPT_BYTES
    keeps_y = hidden % 64 == 0 and not call.batches  # the combine frees whole lines of L2
    awaited = 0 if rounds_h else -(-first.rows // TILE_ROWS)
    kinds, unscaled = [KINDS[w.format.kind] for w in (call.w1, call.w2)], (0, 0, 0, 0)

    def launch(call: ExpertsCall, at: Addresses) -> None:
        base, tiles, count, source = at.scratch, order.fill(kernels, call, at), at.slots[0], at.x
        slots, places = count * top_k, base + order.places
        x_scales, h_scales = x.scales(call.w1, base), h.scales(call.w2, base)
        if x_scheme or copies:
            source = base + x.rows
            prepared = *_filled(call, count), top_k, places if copies else 0, source, x_scales
            kernels.prepare((at.x, dtype), hidden, kinds[0], prepared, True, at.queue)
        plan = blocks, slots * by_place, 0, keeps_x, x_scales, h_scales if is_fused else unscaled, at.saved
        kernels.hopper_project(first.record(call.w1, source, base + results), tiles, plan, at.queue)
        if rounds_h:
            prepared = *_filled(call, slots), 1, 0, base + h.rows, h_scales
            kernels.prepare((base + results, dtype), width, kinds[1], prepared, False, at.queue)
        plan = blocks, slots, awaited, keeps_y, h_scales, unscaled, 0
        target = at.out if call.batches else base + y
        kernels.hopper_project(second.record(call.w2, base + h.rows, target), tiles, plan, at.queue)
        finish(kernels, call, at, (target, dtype), places, weighs_last, keeps_y)

    return as_plan(call, scratch, launch)


def _filled(call: ExpertsCall, rows: int) -> Record:
    """Which of some rows hold a token, as batches, and how many a popular batch has."""
    if call.batches is None:
        return (1, rows, False, 0), rows
    return batches_record(call), min(call.batches.capacity, int(2 * tokens_per_expert(call)) + 4)


def _rounds_in_epilogue(call: ExpertsCall, x_scheme: str, h_scheme: str) -> bool:
    """A gated tile yields one whole group of 128. A token's scale would need all of its row."""
    if not (x_scheme and call.activation.is_gated and call.w1.format.kind == call.w2.format.kind == "fp8"):
        return False
    return h_scheme == "static" or (h_scheme == "group" and (x_scheme == "group" or call.w1.format.block_rows > 0))


def declines_gemm(call: object) -> str | None:
    return "it computes whole experts only"


def unavailable() -> str | None:
    if not torch.cuda.is_available():
        return f"there is no GPU, and {missing}" if (missing := why_missing()) else "there is no GPU"
    device = torch.device("cuda", torch.cuda.current_device())
    return lacks_kernel(device)
