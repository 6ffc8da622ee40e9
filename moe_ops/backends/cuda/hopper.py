"""Launches the Hopper kernel: sort, two projections and combine, with activations rounded to 8 bits where that pays."""

from collections.abc import Callable

import torch

from ...contract import ExpertsCall, Weight
from . import limits
from .extension import device_of, library
from .records import DTYPES, KINDS, Addresses, Projection, Record, Scratch, Sorted, address, as_plan, tokens_per_expert

TILE_ROWS = 256
_SCHEMES = {"": 0, "static": 1, "token": 2, "tensor": 2, "group": 3}  # a scale for each token does no worse than one


def declines(call: ExpertsCall) -> str | None:
    if reason := limits.declines(call):
        return reason
    return lacks_kernel(device_of(call.hidden_states).capability)


def lacks_kernel(capability: tuple[int, int]) -> str | None:
    if capability != (9, 0):
        return "the GPU is not a Hopper"
    return None if hasattr(library(), "hopper_project") else "the extension was built without sm_90a"


def capacity_for(call: ExpertsCall) -> int:
    """Room for a popular expert's tokens. Less room leaves more stages, and so more weights in flight."""
    likely = min(len(call.topk_ids), 2.5 * tokens_per_expert(call) + 8)
    return next((capacity for capacity in (16, 32, 64) if likely <= capacity), 128)


def rounding_of(call: ExpertsCall, weight: Weight) -> str:
    """How a projection's input is rounded to 8 bits, or empty if it is not."""
    format = weight.format
    has_halves = weight is call.w1 and call.activation.is_gated and not call.activation.interleaved
    # Upright tiles take one block's scale for 64 rows of each half.
    if has_halves and call.intermediate_size % 64 and 0 < format.block_rows < 2 * call.intermediate_size:
        return ""
    # Rounding would pass over every row of batches that are mostly empty, and few tokens gain nothing from it.
    if call.batches and not call.batch_invariant and tokens_per_expert(call) <= min(64, call.batches.capacity / 4):
        return ""
    return format.activations


class Rounded:
    """A projection's input in 8 bits, and its scales."""

    def __init__(self, scheme: str, rows: int, columns: int, scratch: Scratch, by_group: bool) -> None:
        groups = -(-columns // 128) if scheme == "group" else 1
        strides = {"": (0, 0), "static": (0, 0), "group": (1, rows) if by_group else (groups, 1)}.get(scheme, (1, 0))
        self.scheme, self.layout = scheme, (_SCHEMES[scheme], *strides)
        self.codes = scratch.reserve(rows * columns * bool(scheme))
        self.offset = scratch.reserve(4 * rows * groups * bool(scheme))

    def scales(self, weight: Weight, base: int) -> Record:
        return (*self.layout, address(weight.input_scale) if self.scheme == "static" else base + self.offset)


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    kernels, scratch, dtype = library(), Scratch(), DTYPES[call.dtype]
    (tokens, top_k), hidden, width = call.topk_ids.shape, call.hidden_size, call.intermediate_size
    # The combine applies the router's weights for free. But unweighted, a slot's result might overflow float16.
    weighs_last = not call.weight_on_input and call.dtype == torch.bfloat16
    first = Projection(call, True, call.weight_on_input)
    second = Projection(call, False, not call.weight_on_input and not weighs_last)
    blocks = device_of(call.hidden_states).multiprocessors

    order = Sorted(call, capacity_for(call), scratch)
    x8 = Rounded(rounding_of(call, call.w1), tokens, hidden, scratch, by_group=False)
    h8 = Rounded(rounding_of(call, call.w2), tokens * top_k, width, scratch, by_group=True)
    is_fused = _rounds_in_epilogue(call, x8.scheme, h8.scheme)
    h = h8.codes if is_fused else scratch.reserve(2 * tokens * top_k * width)
    y = scratch.reserve(0 if call.batches else 2 * tokens * top_k * hidden)
    kinds, unscaled = [KINDS[w.format.kind] for w in (call.w1, call.w2)], (0, 0, 0, 0)

    def launch(call: ExpertsCall, at: Addresses) -> None:
        base, tiles, count = at.scratch, order.fill(kernels, call, at), at.slots[0]
        slots = count * top_k
        x_scales, h_scales = x8.scales(call.w1, base), h8.scales(call.w2, base)
        if x8.scheme:
            kernels.quantize((at.x, dtype), count, hidden, kinds[0], base + x8.codes, x_scales, True, at.queue)
        projection = first.record(call.w1, base + x8.codes if x8.scheme else at.x, base + h)
        plan = (blocks, slots, x_scales, h_scales if is_fused else unscaled, at.saved)
        kernels.hopper_project(projection, tiles, plan, at.queue)
        if h8.scheme and not is_fused:
            kernels.quantize((base + h, dtype), slots, width, kinds[1], base + h8.codes, h_scales, False, at.queue)
        projection = second.record(call.w2, base + (h8.codes if h8.scheme else h), at.out if call.batches else base + y)
        kernels.hopper_project(projection, tiles, (blocks, slots, h_scales, unscaled, 0), at.queue)
        if not call.batches:
            kernels.combine((base + y, dtype), hidden, at.slots, base + order.places, weighs_last, at.out, at.queue)

    return as_plan(call, scratch, launch)


def _rounds_in_epilogue(call: ExpertsCall, x_scheme: str, h_scheme: str) -> bool:
    """A gated tile yields one whole group of 128. A token's scale would need all of its row."""
    if not (x_scheme and call.activation.is_gated and call.w1.format.kind == call.w2.format.kind == "fp8"):
        return False
    return h_scheme == "static" or (h_scheme == "group" and (x_scheme == "group" or call.w1.format.block_rows > 0))
