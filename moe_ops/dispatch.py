"""Binds the operators to the back ends. A call is checked and planned once for each shape."""

from typing import Any

import torch
from torch import Tensor

from . import contract
from .backends import gradients, lora, plans, waves
from .backends.choose import backward_backend, general_backend
from .backends.plan_cache import cached_plan, forget_plans  # noqa: F401 (tuning drops the plans that it has outdated)
from .backends.plans import Plan
from .contract import CachedCall, ExpertsCall, GemmCall, MoeCall

_MOE_OPTIONS = 15  # where the tensors end among the arguments of fused_moe


def _new_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype is dtype and x.is_contiguous():  # each keyword costs a microsecond
        return torch.empty_like(x)
    return x.new_empty(x.shape, dtype=dtype)


def _plan_experts(call: ExpertsCall, saves: bool = False) -> Plan:
    contract.check_experts(call)
    return plans.plan_experts(call, saves)


def _plan_saving(call: ExpertsCall) -> Plan:
    return _plan_experts(call, saves=True)


def _plan_cached(call: CachedCall) -> Plan:
    contract.check_cached(call)
    return waves.plan_cached(call)


def _plan_moe(call: MoeCall) -> Plan:
    contract.check_moe(call)
    return plans.plan_moe(call)


def _plan_gemm(call: GemmCall) -> Plan:
    check = contract.check_linear if call.offsets is None else contract.check_grouped_mm
    check(call)
    return plans.plan_gemm(call)


def _fused_experts(*tensors: Any, **options: Any) -> Tensor:
    call = contract.bind_experts(*tensors, **options)
    plan = cached_plan(_plan_experts, call, tensors, options)
    out = _new_like(tensors[0], call.dtype)
    plan(call, out)
    return out


def _fused_experts_forward(*tensors: Any, **options: Any) -> tuple[Tensor, Tensor]:
    call = contract.bind_experts(*tensors, **options)
    plan = cached_plan(_plan_saving, call, tensors, options)
    out = _new_like(tensors[0], call.dtype)
    saved = out.new_empty(call.num_slots, call.w1.values.shape[1])
    plan(call, out, saved)
    return out, saved


def _fused_experts_backward(grad: Tensor, saved: Tensor, *tensors: Any, needs: str, **options: Any) -> list[Tensor]:
    call = contract.bind_experts(*tensors, **options)
    if call.hidden_states_scale is not None:
        call = plans.take_tokens(call, slice(None))
    return gradients.of_experts(backward_backend(grad, call.backend), needs.split(), grad, saved, call)


def _fused_experts_out(*tensors: Any, out: Tensor, **options: Any) -> None:
    call = contract.bind_experts(*tensors, **options)
    plan = cached_plan(_plan_into, (call, out, tensors), (*tensors, out), options)
    plan(call, out, tensors)
    torch._C._increment_version((out,))  # the dispatcher does this only for its own operators


def _plan_into(arguments: tuple[ExpertsCall, Tensor, tuple[Any, ...]]) -> Plan:
    """A plan's tensors have fixed spans, so a later call compares only addresses to rule out an overlap."""
    call, out, tensors = arguments
    contract.check_experts(call)
    contract.check_out(call, out)
    contract.check_overlap(call, out)
    run = plans.plan_experts(call)
    out_span = contract.span_in_bytes(out)
    spans = [(index, contract.span_in_bytes(tensor)) for index, tensor in enumerate(tensors) if tensor is not None]
    may_alias = out.stride() == call.hidden_states.stride()

    def run_checked(call: ExpertsCall, out: Tensor, tensors: tuple[Any, ...]) -> None:
        start = out.data_ptr()
        for index, span in spans:
            distance = tensors[index].data_ptr() - start
            if -span < distance < out_span and not (index == 0 and distance == 0 and may_alias):
                contract.check_overlap(call, out)
        run(call, out)

    return run_checked


def _fused_experts_in_place(*tensors: Any, **options: Any) -> None:
    _fused_experts_out(*tensors, out=tensors[0], **options)


def _batched_experts(*tensors: Any, **options: Any) -> Tensor:
    call = contract.bind_batched(*tensors, **options)
    plan = cached_plan(_plan_experts, call, tensors, options, "batched")
    out = _new_like(tensors[0], call.dtype)
    plan(call, out.flatten(0, 1))
    return out


def _cached_experts(x: Tensor, w1: list[Tensor], w2: list[Tensor], *tensors: Any, **options: Any) -> None:
    call = contract.bind_cached(x, w1, w2, *tensors, **options)
    topk_weights, topk_ids, cache, *others = tensors
    form = len(w1), len(w2), len(cache)
    plan = cached_plan(_plan_cached, call, (x, *w1, *w2, topk_weights, topk_ids, *cache, *others), options, form)
    plan(call)
    torch._C._increment_version((*cache, call.table, call.counters, call.out))


def _fused_moe(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    call = contract.bind_moe(*arguments, **options)
    x, router, w1, w2, shared_w1, shared_w2, top_k = arguments[:7]
    shared_w1 = shared_w1 or ()  # AOTInductor passes None for an empty list
    shared_w2 = shared_w2 or ()
    tensors = x, *w1, *w2, *shared_w1, *shared_w2, router, *arguments[7:_MOE_OPTIONS]
    form = len(w1), len(w2), len(shared_w1), len(shared_w2), top_k, arguments[_MOE_OPTIONS:]
    plan = cached_plan(_plan_moe, call, tensors, options, form)
    experts = call.experts
    rows = experts.hidden_states
    out = _new_like(x, experts.dtype)
    logits = x.new_empty(rows.shape[0], router.shape[0], dtype=call.logits_dtype)
    plan(call, out if rows is x else out.view_as(rows), logits)
    return out, logits, experts.topk_weights, experts.topk_ids


def _bind_checked_lora(arguments: tuple[Any, ...], options: dict[str, Any]) -> contract.LoraCall:
    call = contract.bind_lora(*arguments, **options)
    x, w1, w2, *others = arguments
    cached_plan(_check_lora, call, (x, *w1, *w2, *others), options, (len(w1), len(w2)))
    return call


def _check_lora(call: contract.LoraCall) -> Plan:
    contract.check_lora(call)
    return lambda: None  # each of its GEMMs has a plan of its own


def _lora_experts(*arguments: Any, **options: Any) -> Tensor:
    return lora.run_in_chunks(_bind_checked_lora(arguments, options))


def _lora_experts_forward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    return lora.run(_bind_checked_lora(arguments, options))


def _lora_experts_backward(
    grad: Tensor, base: Tensor, w1_low: Tensor, w2_low: Tensor, *arguments: Any, needs: str, **options: Any
) -> list[Tensor]:
    return lora.gradients(needs.split(), grad, (base, w1_low, w2_low), contract.bind_lora(*arguments, **options))


def _grouped_mm(*tensors: Any, **options: Any) -> Tensor:
    call = contract.bind_grouped_mm(*tensors, **options)
    plan = cached_plan(_plan_gemm, call, tensors, options)
    out = call.x.new_empty(call.num_rows, call.out_features)
    plan(call, out)
    return out


def _linear(x: Tensor, weight: list[Tensor], bias: Tensor | None = None, **options: Any) -> Tensor:
    call = contract.bind_linear(x, weight, bias, **options)
    plan = cached_plan(_plan_gemm, call, (x, *weight, bias), options, "linear")
    out = x.new_empty(*x.shape[:-1], call.out_features)
    plan(call, out if call.x is x else contract.as_rows("out", out))
    return out


def _gemm_backward(grad: Tensor, call: GemmCall, needs: str, names: tuple[str, str, str]) -> dict[str, Tensor]:
    """`names` are the operator's own for x, the weight and the bias."""
    wanted = [name in needs.split() for name in names]
    found = gradients.of_gemm(backward_backend(grad, call.backend), grad, call, *wanted)
    return {name: tensor for name, tensor in zip(names, found, strict=True) if tensor is not None}


def _grouped_mm_backward(grad: Tensor, *tensors: Any, needs: str, **options: Any) -> list[Tensor]:
    found = _gemm_backward(grad, contract.bind_grouped_mm(*tensors, **options), needs, ("x", "w", "w_bias"))
    return [found[name] for name in needs.split()]


def _linear_backward(grad: Tensor, x: Tensor, *tensors: Any, needs: str, **options: Any) -> list[Tensor]:
    call = contract.bind_linear(x, *tensors, **options)
    found = _gemm_backward(contract.as_rows("grad", grad), call, needs, ("x", "weight", "bias"))
    shapes = {"x": x.shape, "weight": call.weight.values.shape, "bias": (call.out_features,)}
    return [found[name].view(shapes[name]) for name in needs.split()]


def _route(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    logits, bias, routing = contract.bind_route(*arguments, **options)
    picks = contract.new_picks(logits, routing.top_k, logits.dtype)
    general_backend(logits.device).route(logits, bias, routing, *picks)
    return picks


def _sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> tuple[Tensor, ...]:
    contract.check_sort_tokens(topk_ids, num_experts, expert_map)
    if expert_map is not None and len(expert_map) == 0:  # its null address would read as no map
        expert_map = expert_map.new_full((1,), -1)
    return general_backend(topk_ids.device).sort_tokens(topk_ids, num_experts, expert_map)


def _combine(y: Tensor, places: Tensor, topk_weights: Tensor) -> Tensor:
    contract.check_combine(y, places, topk_weights)
    return general_backend(y.device).combine(y, places, topk_weights)


def _combine_backward(grad: Tensor, *tensors: Tensor, needs: str) -> list[Tensor]:
    return gradients.of_combine(backward_backend(grad), needs.split(), grad, *tensors)


contract.implement("fused_experts", _fused_experts)
contract.implement("fused_experts.out", _fused_experts_out)
contract.implement("fused_experts_", _fused_experts_in_place)
contract.implement("batched_experts", _batched_experts)
contract.implement("cached_experts", _cached_experts)
contract.implement("fused_moe", _fused_moe)
contract.implement("linear", _linear)
contract.implement("lora_experts", _lora_experts)
contract.implement("route", _route)
contract.implement("sort_tokens", _sort_tokens)
contract.implement("grouped_mm", _grouped_mm)
contract.implement("combine", _combine)
contract.implement("_fused_experts_forward", _fused_experts_forward)
contract.implement("_fused_experts_backward", _fused_experts_backward)
contract.implement("_lora_experts_forward", _lora_experts_forward)
contract.implement("_lora_experts_backward", _lora_experts_backward)
contract.implement("_grouped_mm_backward", _grouped_mm_backward)
contract.implement("_linear_backward", _linear_backward)
contract.implement("_combine_backward", _combine_backward)
