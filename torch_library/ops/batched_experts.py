"""`batched_experts`: the experts' MLPs on rows that a dispatcher has already grouped by expert.

out[e, i] = w2[e] @ activation(w1[e] @ x[e, i]) for i < expert_num_tokens[e]

The other rows are zeros, or without `zero_padding` hold anything. It is `fused_experts` with one slot for each row,
and takes its kernels, fake, gradients and other checks from there.
"""

from typing import Any

import torch
from torch import Tensor

from ..calls import BatchCounts, ExpertsCall
from ..checks import FLOATS, INDICES, check_optional, check_tensor
from ..registry import define
from .fused_experts import bind_experts, call_fused_experts, cast_experts, check_experts, count_flops

_ONE_CHUNK = 2**31 - 1  # scratch memory is about the input's size anyway


def bind_batched(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    counts: Tensor,
    *optional: Any,
    expected_tokens: int = 0,
    zero_padding: bool = True,
    **options: Any,
) -> ExpertsCall:
    """The call on [experts * capacity, hidden]. It checks the arguments that `check_experts` does not see."""
    call = bind_experts(x, w1, w2, None, None, None, *optional, chunk_size=_ONE_CHUNK, **options)
    scale = call.hidden_states_scale
    if expected_tokens < 0:
        raise ValueError(f"expected_tokens must be positive, or 0 for the capacity, but is {expected_tokens}")
    dtypes = FLOATS if scale is None else (torch.float8_e4m3fn, torch.int8)
    check_tensor("hidden_states", x, (*w1.shape[:1], "capacity", "hidden"), dtypes, x.device)
    check_tensor("expert_num_tokens", counts, x.shape[:1], INDICES, x.device)
    check_optional("hidden_states_scale", scale, (*x.shape[:2], "groups"), (torch.float32,), x.device)

    capacity = x.shape[1]
    expected = torch.sym_min(expected_tokens, capacity) if expected_tokens else capacity
    return call._replace(
        hidden_states=x.flatten(0, 1),
        hidden_states_scale=None if scale is None else scale.flatten(0, 1),
        batches=BatchCounts(counts.contiguous(), capacity, zero_padding, expected),
    )


def route_batches(call: ExpertsCall) -> ExpertsCall:
    """The call with router weights and ids that send each row that counts to its expert."""
    assert call.batches
    counts = call.batches.counts
    experts = torch.arange(call.num_experts, dtype=torch.int32, device=counts.device)
    rows = torch.arange(call.batches.capacity, dtype=torch.int32, device=counts.device)
    ids = experts[:, None].where(rows < counts[:, None], -1).view(-1, 1)
    return call._replace(topk_weights=torch.ones_like(ids, dtype=torch.float32), topk_ids=ids)


def _fake(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    check_experts(call := bind_batched(x, *arguments, **options))
    return x.new_empty(x.shape, dtype=call.dtype)


def _differentiable(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return call_fused_experts(route_batches(bind_batched(x, *arguments, **options))).view(x.shape)


define(
    """batched_experts(Tensor hidden_states, Tensor w1, Tensor w2, Tensor expert_num_tokens,
    Tensor? w1_bias=None, Tensor? w2_bias=None, Tensor? w1_scale=None, Tensor? w2_scale=None,
    Tensor? w1_zp=None, Tensor? w2_zp=None, Tensor? w1_global_scale=None, Tensor? w2_global_scale=None,
    Tensor? w1_perm=None, Tensor? w2_perm=None, Tensor? a1_scale=None, Tensor? a2_scale=None,
    Tensor? hidden_states_scale=None, *, SymInt expected_tokens=0, bool zero_padding=True,
    str w1_format='dense', str w2_format='dense', str activation='silu', bool? interleaved=None,
    float swiglu_alpha=1.702, float swiglu_limit=7.0, ScalarType? out_dtype=None, bool batch_invariant=False,
    str backend='auto') -> Tensor""",
    _fake,
    _differentiable,
    cast=cast_experts,
    flops=lambda *arguments, **options: count_flops(bind_batched(*arguments, **options)),
)
