"""`cached_experts`: `fused_experts` on weights that are slow to read, through a cache that it keeps up to date.

    cache      for each tensor of `cached_tensors`, one of its shape with `capacity` lines in place of E experts
    table      int64 [2, E]: each expert's line or -1, and the time of its last use. Every line belongs to one expert.
               A time of 0 means that the line does not hold that expert yet
    counters   int64 [3]: the time, hits and misses

A call that needs gradients reads the weights where they are, and leaves the cache alone.
"""

from typing import Any

import torch
from torch import Tensor

from ..activations import SWIGLU_ALPHA, SWIGLU_LIMIT
from ..calls import CachedCall
from ..checks import check_tensor
from ..registry import define
from ..weights import Weight, bind_weight
from .fused_experts import CHUNK_SIZE, bind_experts, call_fused_experts, check_experts, check_out, count_flops

_PER_EXPERT = ("values", "scale", "zp", "global_scale", "perm", "bias")


def cached_tensors(*weights: Weight) -> list[Tensor]:
    """The tensors that have a part for each expert, in the order of the operator's `cache`."""
    return [tensor for weight in weights for field in _PER_EXPERT if (tensor := getattr(weight, field)) is not None]


def with_tensors(w1: Weight, w2: Weight, tensors: list[Tensor]) -> tuple[Weight, Weight]:
    """The weights, with `tensors` in place of their `cached_tensors`."""
    supply = iter(tensors)

    def replace(weight: Weight) -> Weight:
        fields: dict[str, Any] = {field: next(supply) for field in _PER_EXPERT if getattr(weight, field) is not None}
        return weight._replace(**fields)

    return replace(w1), replace(w2)


def bind_cached(
    hidden_states: Tensor,
    w1: list[Tensor],
    w2: list[Tensor],
    topk_weights: Tensor,
    topk_ids: Tensor,
    cache: list[Tensor],
    table: Tensor,
    counters: Tensor,
    out: Tensor,
    expert_map: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    hidden_states_scale: Tensor | None = None,
    *,
    w1_format: str = "dense",
    w2_format: str = "dense",
    **options: Any,
) -> CachedCall:
    first = bind_weight("w1", w1, w1_format, w1_bias)
    second = bind_weight("w2", w2, w2_format, w2_bias)
    tensors = hidden_states, first.values, second.values, topk_weights, topk_ids, expert_map
    call = bind_experts(*tensors, hidden_states_scale=hidden_states_scale, **options)
    return CachedCall(call._replace(w1=first, w2=second), cache, table, counters, out)


def check_cached(call: CachedCall) -> None:
    experts, device = call.experts, call.experts.hidden_states.device
    check_experts(experts)
    check_out(experts, call.out)
    sources = cached_tensors(experts.w1, experts.w2)
    if len(call.cache) != len(sources):
        raise ValueError(f"cache must have the weights' {len(sources)} tensors, but has {len(call.cache)}")
    if not 1 <= call.capacity <= experts.num_experts:
        raise ValueError(f"cache must have from 1 to {experts.num_experts} lines, but has {call.capacity}")
    for index, (source, lines) in enumerate(zip(sources, call.cache, strict=True)):
        check_tensor(f"cache[{index}]", lines, (call.capacity, *source.shape[1:]), (source.dtype,), device)
    check_tensor("table", call.table, (2, experts.num_experts), (torch.int64,), device)
    check_tensor("counters", call.counters, (3,), (torch.int64,), device)
    if not all(tensor.is_contiguous() for tensor in (*sources, *call.cache, call.table, call.counters)):
        raise ValueError("the weights, cache, table and counters must be contiguous")


def _fake(*tensors: Any, **options: Any) -> None:
    check_cached(bind_cached(*tensors, **options))


def _differentiable(*tensors: Any, **options: Any) -> None:
    call = bind_cached(*tensors, **options)
    check_cached(call)
    call.out.copy_(call_fused_experts(call.experts))


define(
    f"""cached_experts(Tensor hidden_states, Tensor[] w1, Tensor[] w2, Tensor topk_weights, Tensor topk_ids,
    Tensor(a!)[] cache, Tensor(b!) table, Tensor(c!) counters, Tensor(d!) out, Tensor? expert_map=None,
    Tensor? w1_bias=None, Tensor? w2_bias=None, Tensor? hidden_states_scale=None, *, str w1_format='dense',
    str w2_format='dense', str activation='silu', bool? interleaved=None, float swiglu_alpha={SWIGLU_ALPHA},
    float swiglu_limit={SWIGLU_LIMIT}, bool apply_router_weight_on_input=False, SymInt global_num_experts=-1,
    ScalarType? out_dtype=None, int chunk_size={CHUNK_SIZE}, bool batch_invariant=False, str backend='auto') -> ()""",
    _fake,
    _differentiable,
    flops=lambda *tensors, **options: count_flops(bind_cached(*tensors, **options).experts),
)
