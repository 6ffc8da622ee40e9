"""What both families of CUDA kernels need of a call. They check nothing themselves."""

import torch

from ...contract import ExpertsCall, Weight
from .extension import describe

MAX_EXPERTS = 4096  # the sort keeps two counters for each in shared memory
_HALVES = (torch.bfloat16, torch.float16)


def declines(call: ExpertsCall) -> str | None:
    device = describe(call.hidden_states.device)
    if isinstance(device, str):
        return device
    if call.dtype not in _HALVES:
        return f"activations are {call.dtype}"
    if call.dtype == torch.bfloat16 and device.architecture < 80:
        return "the kernels that run here are for Turing, which has no bfloat16 instructions"
    if call.hidden_size % 32 or call.intermediate_size % 32:
        return f"sizes {call.hidden_size} and {call.intermediate_size} are not both multiples of 32"
    if call.num_experts > MAX_EXPERTS:
        return f"there are more than {MAX_EXPERTS} experts"
    for name, weight in (("w1", call.w1), ("w2", call.w2)):
        if reason := weight_problem(weight):
            return f"{name} {reason}"
    return None


def weight_problem(weight: Weight) -> str | None:
    return _format_problem(weight) or _layout_problem(weight)


def _format_problem(weight: Weight) -> str | None:
    format = weight.format
    if weight.perm is not None:
        return "has its inputs reordered"
    if weight.bias is not None and weight.bias.dtype == torch.float64:
        return "has a float64 bias"
    if format.block_rows and (format.block_rows, format.group_size) != (128, 128):
        return f"has blocks of {format.block_rows}x{format.group_size}, not 128x128"
    if format.kind in ("int4", "int8") and format.group_size:
        if format.group_size < 32 or format.group_size.bit_count() != 1:
            return f"has groups of {format.group_size}, which is not a power of two from 32"
        if weight.scale is not None and weight.scale.dtype not in _HALVES:
            return f"has group scales in {weight.scale.dtype}, not in 16 bits"
    return None


def _layout_problem(weight: Weight) -> str | None:
    values = weight.values
    if values.stride()[2:] != ((4, 1) if values.dim() == 4 else (1,)) and not values.is_contiguous():
        return "is transposed or strided: its rows are not contiguous"
    pitches = [stride * values.element_size() for stride in values.stride()[:2]]
    if any(number % 16 or number == 0 for number in (values.data_ptr(), *pitches)):
        return "has rows that do not start at distinct multiples of 16 bytes"
    if pitches[1] >= 2**22 or values.shape[1] >= 2**20:
        return "has rows that lie 4 MiB apart, or a million of them"
    for name in ("scale", "zp", "global_scale", "bias"):
        tensor = getattr(weight, name)
        is_read_in_vectors = name in ("scale", "zp") and not weight.format.block_rows
        if tensor is not None and (not tensor.is_contiguous() or (is_read_in_vectors and tensor.data_ptr() % 16)):
            return f"has a {name} that is not contiguous and aligned"
    return None
