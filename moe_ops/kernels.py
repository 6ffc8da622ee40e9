"""Binds the operators to the back ends: check the arguments, choose, and run in chunks of tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import contract
from .backends.choose import choose, general_backend, load
from .contract import ExpertsCall

Plan = Callable[[ExpertsCall, Tensor], None]

# Checking and choosing cost more than a one-token layer takes, so their outcome is kept for each signature.
# A plan holds launch settings only, never a tensor.
_plans: dict[tuple[Any, ...], Plan] = {}
_MAX_PLANS = 4096


def forget_plans() -> None:
    _plans.clear()


def _prepare(tensors: tuple[Any, ...], options: dict[str, Any]) -> tuple[ExpertsCall, Plan]:
    call = contract.bind_experts(*tensors, **options)
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16) for t in tensors]
    signature = (*layouts, *options.items())
    plan = _plans.get(signature)
    if plan is None:
        contract.check_experts(call)
        if len(_plans) >= _MAX_PLANS:
            forget_plans()
        plan = _plans[signature] = _plan(call)
    return call, plan


def _plan(call: ExpertsCall) -> Plan:
    if call.topk_ids.numel() == 0:
        return _write_zeros
    tokens = len(call.hidden_states)
    chunks = -(-tokens // call.chunk_size)
    size = -(-tokens // chunks)
    first = _chunk(call, slice(size))
    run: Plan = load(choose(first).backend).plan_experts(first)
    if chunks == 1 and call.hidden_states_scale is None:
        return run

    def run_in_chunks(call: ExpertsCall, out: Tensor) -> None:
        for start in range(0, tokens, size):
            rows = slice(start, start + size)
            run(_chunk(call, rows), out[rows])

    return run_in_chunks


def _chunk(call: ExpertsCall, rows: slice) -> ExpertsCall:
    """Some of a call's tokens, with hidden states that came quantised expanded again."""
    x, scale = call.hidden_states[rows], call.hidden_states_scale
    if scale is not None:
        scale = scale[rows] if scale.shape[1] == 1 else scale[rows].repeat_interleave(128, 1)[:, : x.shape[1]]
        x = (x.float() * scale).to(call.dtype)
    weights, ids = call.topk_weights[rows], call.topk_ids[rows]
    return call._replace(hidden_states=x, hidden_states_scale=None, topk_weights=weights, topk_ids=ids)


def _write_zeros(call: ExpertsCall, out: Tensor) -> None:
    out.zero_()


def _fused_experts(*tensors: Any, **options: Any) -> Tensor:
    call, plan = _prepare(tensors, options)
    out = torch.empty_like(call.hidden_states, dtype=call.dtype, memory_format=torch.contiguous_format)
    plan(call, out)
    return out


def _fused_experts_out(*tensors: Any, out: Tensor, **options: Any) -> None:
    call, plan = _prepare(tensors, options)
    contract.check_out(call, out)
    contract.check_overlap(call, out)
    plan(call, out)
    torch.autograd.graph.increment_version(out)  # the dispatcher does this only for its own operators


def _fused_experts_in_place(*tensors: Any, **options: Any) -> None:
    _fused_experts_out(*tensors, out=tensors[0], **options)


def _route(logits: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return general_backend(logits.device).route(*contract.check_route(logits, *arguments, **options))


def _sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> tuple[Tensor, ...]:
    contract.check_sort_tokens(topk_ids, num_experts, expert_map)
    return general_backend(topk_ids.device).sort_tokens(topk_ids, num_experts, expert_map)


def _grouped_mm(x: Tensor, *tensors: Any, **options: Any) -> Tensor:
    return general_backend(x.device).grouped_mm(*contract.bind_grouped_mm(x, *tensors, **options))


def _combine(y: Tensor, places: Tensor, topk_weights: Tensor) -> Tensor:
    contract.check_combine(y, places, topk_weights)
    return general_backend(y.device).combine(y, places, topk_weights)


contract.implement("fused_experts", _fused_experts)
contract.implement("fused_experts.out", _fused_experts_out)
contract.implement("fused_experts_", _fused_experts_in_place)
contract.implement("route", _route)
contract.implement("sort_tokens", _sort_tokens)
contract.implement("grouped_mm", _grouped_mm)
contract.implement("combine", _combine)
