"""`batched_experts`: the experts' MLPs on rows that a dispatcher has already grouped by expert.

out[e, i] = w2[e] @ activation(w1[e] @ x[e, i]) for i < expert_num_tokens[e]

The other rows are zeros, or without `zero_padding` hold anything. It is `fused_experts` with one slot for each row,
and takes its kernels, fake, gradients and other checks from there.
"""

from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, INDICES, check_optional, check_tensor
from ..registry import define, operators
from .fused_experts import ARGUMENTS, BatchCounts, bind_experts, cast_experts, check_experts

# The arguments of `fused_experts` that mean nothing here. Scratch memory is about the input's size, with no chunks.
_LEFT_OUT = (
    "topk_weights",
    "topk_ids",
    "expert_map",
    "apply_router_weight_on_input",
    "global_num_experts",
    "chunk_size",
)
_SHARED = [text for text in ARGUMENTS.split(",")[2:] if not any(name in text for name in _LEFT_OUT)]
_SCALE = [text.strip() for text in _SHARED].index("Tensor? hidden_states_scale=None")


def unbatch(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    counts: Tensor,
    *optional: Any,
    expected_tokens: int = 0,
    zero_padding: bool = True,
    **options: Any,
) -> tuple[tuple[Any, ...], dict[str, Any], BatchCounts]:
    """The tensors and options of `fused_experts`, with a routing that has only its shapes."""
    tensors, scale = list(optional), optional[_SCALE] if len(optional) > _SCALE else None
    if expected_tokens < 0:
        raise ValueError(f"expected_tokens must be positive, or 0 for the capacity, but is {expected_tokens}")
    dtypes = FLOATS if scale is None else (torch.float8_e4m3fn, torch.int8)
    check_tensor("hidden_states", x, (*w1.shape[:1], "capacity", "hidden"), dtypes, x.device)
    check_tensor("expert_num_tokens", counts, x.shape[:1], INDICES, x.device)
    check_optional("hidden_states_scale", scale, (*x.shape[:2], "groups"), (torch.float32,), x.device)
    if scale is not None:
        tensors[_SCALE] = scale.flatten(0, 1)

    experts, capacity, _ = x.shape
    # Back ends size their tiles for slots / global experts. Experts that are elsewhere make that the expected count.
    known = experts * torch.sym_max(capacity // expected_tokens, 1) if expected_tokens else experts
    ids, expert_map = (x.new_empty(shape, dtype=torch.int32) for shape in ((experts * capacity, 1), (known,)))
    standard = x.flatten(0, 1), w1, w2, torch.empty_like(ids, dtype=torch.float32), ids, expert_map, *tensors
    return standard, {**options, "chunk_size": 2**31 - 1}, BatchCounts(counts.contiguous(), capacity, zero_padding)


def route_batches(batches: BatchCounts, known: int) -> tuple[Tensor, Tensor, Tensor]:
    """Router weights, ids and a map of `known` experts, which send each row that counts to its expert."""
    counts, capacity, _ = batches
    steps = torch.arange(known + capacity, dtype=torch.int32, device=counts.device)
    ids = steps[: counts.shape[0], None].where(steps[:capacity] < counts[:, None], -1).view(-1, 1)
    return torch.ones_like(ids, dtype=torch.float32), ids, steps[:known]


def _fake(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    tensors, options, _ = unbatch(x, *arguments, **options)
    check_experts(call := bind_experts(*tensors, **options))
    return x.new_empty(x.shape, dtype=call.dtype)


def _differentiable(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    tensors, options, batches = unbatch(x, *arguments, **options)
    routing = route_batches(batches, tensors[5].shape[0])
    return operators.fused_experts.default(*tensors[:3], *routing, *tensors[6:], **options).view(x.shape)


_OPTIONAL = ",".join(_SHARED).replace("*,", "*, SymInt expected_tokens=0, bool zero_padding=True,")
define(
    f"batched_experts(Tensor hidden_states, Tensor w1, Tensor w2, Tensor expert_num_tokens,{_OPTIONAL}) -> Tensor",
    _fake,
    _differentiable,
    cast_experts,
)
