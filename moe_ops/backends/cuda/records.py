"""The structs of `csrc/api.h`, as tuples. What a plan can know is computed once; a call adds only addresses."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...contract import Activation, ExpertsCall, Weight
from .extension import device_of

Record = tuple[Any, ...]

DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
KINDS = {"dense": 0, "int4": 1, "int8": 2, "fp8": 3, "mxfp4": 4, "nvfp4": 5}
_NONE, _RELU2, _SILU, _GATE = range(4)
_MOST_SHARES = 32
_NO_GROUPS = 31  # as a shift, it puts every input into group 0

# The odd polynomial inside the tanh. GELU's is a fit, within 3e-5 of the exact function everywhere.
_POLYNOMIALS = {
    "silu": (0.5, 0.0, 0.0),
    "gelu_tanh": (0.7978845608, 0.0356774081, 0.0),
    "gelu": (0.797507884, 0.037005646, -0.000351517),
}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def bits_of(weight: Weight) -> int:
    return 4 if weight.format.is_packed else 8 * weight.values.element_size()


def _activation(activation: Activation | None) -> Record:
    if activation is None or not activation.is_gated:
        return (_NONE if activation is None else _RELU2, False, 0.0, 0.0, 0.0, 0.0, 0.0)
    if activation.name == "swigluoai":
        return (_GATE, activation.interleaved, activation.alpha / 2, 0.0, 0.0, activation.limit, 1.0)
    function = _SILU if activation.name == "silu" and not activation.interleaved else _GATE
    return (function, activation.interleaved, *_POLYNOMIALS[activation.name], math.inf, 0.0)


class Projection:
    """One of a call's two products."""

    def __init__(self, call: ExpertsCall, is_first: bool, weighted: bool) -> None:
        weight = call.w1 if is_first else call.w2
        format, values = weight.format, weight.values
        self.rows, self.columns = values.shape[1], call.hidden_size if is_first else call.intermediate_size
        self.is_first = is_first
        self.bits = bits_of(weight)
        self.has_groups = bool(format.group_size)
        self.layout = (
            KINDS[format.kind],
            call.num_experts,
            self.rows,
            self.columns,
            *(stride * values.element_size() for stride in values.stride()[:2]),
            -(-self.columns // (format.group_size or self.columns)),
            format.group_size.bit_length() - 1 if self.has_groups else _NO_GROUPS,
            0 if weight.scale is None else DTYPES.get(weight.scale.dtype, 0),
        )
        self.bias_dtype = 0 if weight.bias is None else DTYPES[weight.bias.dtype]
        self.rest = (_activation(call.activation if is_first else None), DTYPES[call.dtype], weighted)

    def record(self, weight: Weight, source: int, target: int) -> Record:
        of_groups, of_rows = (weight.scale, weight.global_scale) if self.has_groups else (None, weight.scale)
        addresses = weight.values.data_ptr(), address(of_groups), address(weight.zp), address(of_rows)
        return (*self.layout, *addresses, (address(weight.bias), self.bias_dtype)), *self.rest, source, target


class Scratch:
    """The offsets of a call's buffers within its one allocation."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> int:
        offset = self.size
        self.size += -(-size // 256) * 256
        return offset


class Sorted:
    """What the sort leaves for the projections."""

    def __init__(self, call: ExpertsCall, capacity: int, scratch: Scratch) -> None:
        slots = call.num_slots
        most_tiles = min(slots, (slots + call.num_experts * (capacity - 1)) // capacity)
        self.sizes = capacity, call.num_experts * -(-call.batches.capacity // capacity) if call.batches else most_tiles
        self.offsets = [
            scratch.reserve(size) for size in (16 * self.sizes[1], 8, 4 * call.num_experts, *[4 * slots] * 4)
        ]
        self.places, self.shares = self.offsets[3], scratch.reserve(4 * _MOST_SHARES * call.num_experts)

    def record(self, base: int) -> Record:
        return (*self.sizes, *[base + offset for offset in self.offsets])

    def fill(self, kernels: Any, call: ExpertsCall, at: "Addresses") -> Record:
        """Launch the sort, or for batches the kernel that stands in for it. Returns the record."""
        tiles = self.record(at.scratch)
        if call.batches is None:
            kernels.sort(at.slots, tiles, at.scratch + self.shares, at.queue)
        else:
            kernels.list_batches(batches_record(call), tiles, at.queue)
        return tiles


def batches_record(call: ExpertsCall) -> Record:
    assert call.batches
    counts, capacity = call.batches[:2]
    return call.num_experts, capacity, counts.dtype == torch.int64, counts.data_ptr()


def finish(
    kernels: Any, call: ExpertsCall, at: "Addresses", y: Record, places: int, weighted: bool, discards: bool
) -> None:
    """Launch the combine. Batches are complete but for their padding."""
    if call.batches is None:
        kernels.combine(y, call.hidden_size, at.slots, places, weighted, discards, at.out, at.queue)
    elif call.batches.zero_padding:
        kernels.clear_padding(batches_record(call), call.hidden_size, at.out, at.queue)


class Addresses(NamedTuple):
    x: int
    out: int
    saved: int
    scratch: int
    slots: Record
    queue: Record


def as_plan(
    planned: ExpertsCall, scratch: Scratch, launch: Callable[[ExpertsCall, Addresses], None]
) -> Callable[..., None]:
    """Wraps a chain of launches in what they all need: dense inputs, scratch memory, the device and its stream."""
    device, overlaps = planned.hidden_states.get_device(), device_of(planned.hidden_states).architecture >= 90
    if planned.topk_ids is None:  # the kernels read no routing in the masked layout
        unread = planned.hidden_states.new_empty(planned.num_tokens, 1, dtype=torch.float32)
        routed = as_plan(planned._replace(topk_weights=unread, topk_ids=unread), scratch, launch)
        return lambda call, out: routed(
            call._replace(topk_weights=call.hidden_states, topk_ids=call.hidden_states), out
        )
    readable = _make_readable(planned)
    is_readable = all(before is after for before, after in zip(planned, readable, strict=True))
    mapped = 0 if planned.expert_map is None else len(planned.expert_map)
    counts = planned.topk_ids.shape[1], planned.num_experts, mapped, planned.topk_ids.dtype == torch.int64
    weights_dtype = DTYPES[readable.topk_weights.dtype]

    def run(call: ExpertsCall, out: Tensor, saved: Tensor | None = None) -> None:
        if torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):
                return run(call, out, saved)
        if not is_readable or call.hidden_states.data_ptr() % 16:  # chunks of one row differ in their alignment
            call = _make_readable(call)
        x, ids, weights = call.hidden_states, call.topk_ids, (call.topk_weights.data_ptr(), weights_dtype)
        target = out if _is_dense(out) else torch.empty_like(x)
        slots = (ids.shape[0], *counts, ids.data_ptr(), address(call.expert_map), weights)
        stream = torch._C._cuda_getCurrentRawStream(device)
        memory = torch._C._cuda_cudaCachingAllocator_raw_alloc(scratch.size, stream)  # a tensor would take 3 us more
        try:
            launch(call, Addresses(x.data_ptr(), target.data_ptr(), address(saved), memory, slots, (stream, overlaps)))
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(memory)
        if target is not out:
            out.copy_(target)

    return run


def _make_readable(call: ExpertsCall) -> ExpertsCall:
    """Copies the inputs whose layout or type the kernels do not take."""
    x, weights, expert_map = call.hidden_states, call.topk_weights, call.expert_map
    if expert_map is not None and expert_map.dtype != torch.int32:
        expert_map = expert_map.clamp(-1, call.num_experts).int()
    return call._replace(
        hidden_states=x if _is_dense(x) else x.clone(memory_format=torch.contiguous_format),
        topk_weights=(weights.float() if weights.dtype == torch.float64 else weights).contiguous(),
        topk_ids=call.topk_ids.contiguous(),
        expert_map=None if expert_map is None else expert_map.contiguous(),
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def tokens_per_expert(call: ExpertsCall) -> float:
    """On average. Under expert parallelism the slots spread over all ranks' experts."""
    return call.tokens_per_expert
