"""Binds the operators to the back ends: check the arguments, choose, and run in chunks of tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import contract
from .backends import gradients
from .backends.choose import backward_backend, choose, general_backend, load
from .contract import BatchCounts, ExpertsCall
from .quant.tokens import dequantize_tokens

Plan = Callable[..., None]  # run(call, out), or run(call, out, saved) if it was planned to save pre-activations

# Checking and choosing cost more than a one-token layer takes, so their outcome is kept for each signature.
# A plan holds launch settings only, never a tensor.
_plans: dict[tuple[Any, ...], Plan] = {}
_MAX_PLANS = 4096


def forget_plans() -> None:
    _plans.clear()


def _prepare(
    tensors: tuple[Any, ...], options: dict[str, Any], saves: bool = False, batches: BatchCounts | None = None
) -> tuple[ExpertsCall, Plan]:
    call = contract.bind_experts(*tensors, **options)
    if batches:
        call = call._replace(batches=batches)
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16) for t in tensors]
    signature = (saves, batches is None, *layouts, *options.items())
    plan = _plans.get(signature)
    if plan is None:
        contract.check_experts(call)
        if len(_plans) >= _MAX_PLANS:
            forget_plans()
        plan = _plans[signature] = _plan(call, saves)
    return call, plan


def _plan(call: ExpertsCall, saves: bool) -> Plan:
    if call.topk_ids.numel() == 0:
        return _write_zeros
    tokens, top_k = call.topk_ids.shape
    chunks = -(-tokens // call.chunk_size)
    size = -(-tokens // chunks)
    first = _chunk(call, slice(size))
    backend = _training_backend(first) if saves else choose(first).backend
    run: Plan = load(backend).plan_experts(first)
    if call.batches and backend not in ("streaming", "hopper"):  # those read the counts themselves
        run = functools.partial(_run_routed, run)
    if chunks == 1 and call.hidden_states_scale is None:
        return run

    def run_in_chunks(call: ExpertsCall, out: Tensor, *saved: Tensor) -> None:
        for start in range(0, tokens, size):
            rows, slots = slice(start, start + size), slice(start * top_k, (start + size) * top_k)
            run(_chunk(call, rows), out[rows], *(tensor[slots] for tensor in saved))

    return run_in_chunks


def _training_backend(call: ExpertsCall) -> str:
    """The streaming kernel cannot save pre-activations, so the next best serves in its place."""
    if (backend := choose(call).backend) != "streaming":
        return backend
    if call.backend == "streaming":
        raise ValueError("backend 'streaming' declines a call that needs gradients: use torch.no_grad(), or 'auto'")
    try:
        return choose(call._replace(backend="hopper")).backend
    except ValueError:
        return "triton"


def _chunk(call: ExpertsCall, rows: slice) -> ExpertsCall:
    """Some of a call's tokens, with hidden states that came quantised expanded again."""
    scale = None if call.hidden_states_scale is None else call.hidden_states_scale[rows]
    x = dequantize_tokens(call.hidden_states[rows], scale, call.dtype)
    weights, ids = call.topk_weights[rows], call.topk_ids[rows]
    return call._replace(hidden_states=x, hidden_states_scale=None, topk_weights=weights, topk_ids=ids)


def _run_routed(run: Plan, call: ExpertsCall, out: Tensor) -> None:
    assert call.batches and call.expert_map is not None
    weights, ids, expert_map = contract.route_batches(call.batches, call.expert_map.shape[0])
    run(call._replace(topk_weights=weights, topk_ids=ids, expert_map=expert_map), out)


def _write_zeros(call: ExpertsCall, out: Tensor, *saved: Tensor) -> None:
    out.zero_()


def _fused_experts(*tensors: Any, **options: Any) -> Tensor:
    call, plan = _prepare(tensors, options)
    out = torch.empty_like(call.hidden_states, dtype=call.dtype, memory_format=torch.contiguous_format)
    plan(call, out)
    return out


def _fused_experts_forward(*tensors: Any, **options: Any) -> tuple[Tensor, Tensor]:
    call, plan = _prepare(tensors, options, saves=True)
    out = torch.empty_like(call.hidden_states, dtype=call.dtype, memory_format=torch.contiguous_format)
    saved = out.new_empty(call.topk_ids.numel(), call.w1.values.shape[1])
    plan(call, out, saved)
    return out, saved


def _fused_experts_backward(grad: Tensor, saved: Tensor, *tensors: Any, needs: str, **options: Any) -> list[Tensor]:
    call = contract.bind_experts(*tensors, **options)
    if call.hidden_states_scale is not None:
        call = _chunk(call, slice(None))
    backend = backward_backend(grad, call.backend)
    return gradients.of_experts(backend, needs.split(), grad, saved, call)


def _fused_experts_out(*tensors: Any, out: Tensor, **options: Any) -> None:
    call, plan = _prepare(tensors, options)
    contract.check_out(call, out)
    contract.check_overlap(call, out)
    plan(call, out)
    torch.autograd.graph.increment_version(out)  # the dispatcher does this only for its own operators


def _fused_experts_in_place(*tensors: Any, **options: Any) -> None:
    _fused_experts_out(*tensors, out=tensors[0], **options)


def _batched_experts(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    tensors, options, batches = contract.unbatch(x, *arguments, **options)
    call, plan = _prepare(tensors, options, batches=batches)
    out = x.new_empty(x.shape, dtype=call.dtype)
    plan(call, out.flatten(0, 1))
    return out


def _route(logits: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return general_backend(logits.device).route(*contract.check_route(logits, *arguments, **options))


def _sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> tuple[Tensor, ...]:
    contract.check_sort_tokens(topk_ids, num_experts, expert_map)
    return general_backend(topk_ids.device).sort_tokens(topk_ids, num_experts, expert_map)


def _grouped_mm(x: Tensor, *tensors: Any, **options: Any) -> Tensor:
    return general_backend(x.device).grouped_mm(*contract.bind_grouped_mm(x, *tensors, **options))


def _grouped_mm_backward(grad: Tensor, *tensors: Any, needs: str, **options: Any) -> list[Tensor]:
    arguments = contract.bind_grouped_mm(*tensors, **options)
    return gradients.of_grouped_mm(backward_backend(grad), needs.split(), grad, *arguments)


def _combine_backward(grad: Tensor, *tensors: Tensor, needs: str) -> list[Tensor]:
    return gradients.of_combine(backward_backend(grad), needs.split(), grad, *tensors)


def _combine(y: Tensor, places: Tensor, topk_weights: Tensor) -> Tensor:
    contract.check_combine(y, places, topk_weights)
    return general_backend(y.device).combine(y, places, topk_weights)


contract.implement("fused_experts", _fused_experts)
contract.implement("fused_experts.out", _fused_experts_out)
contract.implement("fused_experts_", _fused_experts_in_place)
contract.implement("batched_experts", _batched_experts)
contract.implement("route", _route)
contract.implement("sort_tokens", _sort_tokens)
contract.implement("grouped_mm", _grouped_mm)
contract.implement("combine", _combine)
contract.implement("_fused_experts_forward", _fused_experts_forward)
contract.implement("_fused_experts_backward", _fused_experts_backward)
contract.implement("_grouped_mm_backward", _grouped_mm_backward)
contract.implement("_combine_backward", _combine_backward)
