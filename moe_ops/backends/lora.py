"""`lora_experts` and its gradients: the base's two grouped GEMMs on any back end, and the steps of `low_rank.py`.

The router's weight goes to h, before the second GEMM rounds its result: unweighted, that might overflow float16.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..contract import ExpertsCall, GemmCall, LoRA, LoraCall, Weight
from . import plans, reference
from .choose import backward_backend, load_module
from .low_rank import Rows, Shrink, Update
from .plan_cache import cached_plan


def run_in_chunks(call: LoraCall) -> Tensor:
    experts = call.experts
    if experts.num_tokens <= experts.chunk_size:
        return run(call)[0]
    out = experts.hidden_states.new_empty(experts.hidden_states.shape)
    for start in range(0, experts.num_tokens, experts.chunk_size):
        tokens = slice(start, start + experts.chunk_size)
        out[tokens] = run(call._replace(experts=plans.take_tokens(experts, tokens)))[0]
    return out


def run(call: LoraCall) -> tuple[Tensor, ...]:
    """The result, and what `LoraCall.saved_widths` lists."""
    experts, w1_lora, w2_lora = call
    x = experts.hidden_states
    if experts.num_slots == 0 or experts.known_experts == 0:
        return x.new_zeros(x.shape), *(x.new_zeros(experts.num_slots, width) for width in call.saved_widths)
    backend, steps = _backends(experts)
    order, places, offsets = backend.sort_tokens(experts.topk_ids, experts.num_experts, experts.expert_map)
    rows = Rows(order, offsets, experts.top_k, experts.batch_invariant)

    base = _base_gemm(experts, x, experts.w1, offsets, order)
    w1_low = None if w1_lora is None else steps.shrink(x, Shrink(w1_lora.a, w1_lora.scale), rows, gathers=True)
    w2_shrink = None if w2_lora is None else Shrink(w2_lora.a, w2_lora.scale)
    h, w2_low = steps.activate(base, _forward_update(w1_low, w1_lora), w2_shrink, rows, experts)
    y = _base_gemm(experts, h, _without_static_scale(experts.w2), offsets, None)
    del h
    if w2_lora is not None or experts.w2.bias is not None:
        steps.expand(y, _forward_update(w2_low, w2_lora), rows, experts.w2.bias, _output_weights(experts))
    lows = [x.new_empty(experts.num_slots, 0) if low is None else low for low in (w1_low, w2_low)]
    return backend.combine(y, places, None), base, *lows


def gradients(needs: Sequence[str], grad: Tensor, saved: Sequence[Tensor], call: LoraCall) -> list[Tensor]:
    experts, w1_lora, w2_lora = call
    x, w1, w2, top_k = experts.hidden_states, experts.w1, experts.w2, experts.top_k
    given = _trainable(call)
    if experts.num_slots == 0 or experts.known_experts == 0:
        return [given[name].new_zeros(given[name].shape) for name in needs]
    base, w1_low, w2_low = saved
    grad = grad.contiguous()
    backend = backward_backend(grad, experts.backend)
    steps = _backends(experts)[1]
    order, places, offsets, tiles = backend.sort_with_tiles(experts.topk_ids, experts.num_experts, experts.expert_map)
    rows = Rows(order, offsets, top_k)
    found = {}

    def find_factor(name: str, low: Tensor, other: Tensor, gathers: bool) -> None:
        if name in needs:
            found[name] = given[name].new_empty(given[name].shape)
            steps.factor_grad(low, other, rows, gathers, found[name] if name.endswith("_a") else found[name].mT)

    grad_h = backend.dgrad(grad, w2, experts.intermediate_size, offsets, tiles, order, top_k)
    grad_h_update = None
    if w2_lora is not None:
        grad_h_update = Update(steps.shrink(grad, Shrink(w2_lora.b.mT, w2_lora.scale), rows, gathers=True), w2_lora.a)
        find_factor("w2_lora_b", w2_low, grad, gathers=True)
    w1_shrink = None if w1_lora is None else Shrink(w1_lora.b.mT, w1_lora.scale)
    wants_h = "w2" in needs or "w2_lora_a" in needs
    grad_base, grad_w1_low, h, grad_weights = steps.activate_back(
        grad_h, grad_h_update, base, _forward_update(w1_low, w1_lora), w1_shrink, rows, experts, wants_h
    )
    if grad_h_update is not None:
        find_factor("w2_lora_a", grad_h_update.low, h, gathers=False)
    if "w2" in needs:
        found["w2"] = backend.wgrad(grad, h, offsets, order, None, top_k)
    del grad_h, h

    if "w2_bias" in needs:
        dtype = given["w2_bias"].dtype
        found["w2_bias"] = backend.sum_segments(grad, offsets, order, top_k, _output_weights(experts), dtype)
    if "w1_bias" in needs:
        found["w1_bias"] = backend.sum_segments(grad_base, offsets, None, 1, None, given["w1_bias"].dtype)
    if "topk_weights" in needs:
        if w2.bias is not None and not experts.weight_on_input:
            owners = torch.searchsorted(offsets, places, out_int32=True, right=True) - 1
            grad_weights += backend.dot_rows(grad, w2.bias, owners)
        found["topk_weights"] = grad_weights.to(experts.topk_weights.dtype)

    if experts.weight_on_input:
        row_weights = experts.topk_weights.flatten()[order, None]
        grad_base *= row_weights
        if w1_lora is not None:
            grad_w1_low *= row_weights
    find_factor("w1_lora_b", w1_low, grad_base, gathers=False)
    find_factor("w1_lora_a", grad_w1_low, x, gathers=True)
    if "w1" in needs:
        found["w1"] = backend.wgrad(grad_base, x, offsets, None, order, top_k)
    if "hidden_states" in needs:
        grad_rows = backend.dgrad(grad_base, w1, experts.hidden_size, offsets, tiles)
        del grad_base
        if w1_lora is not None:
            steps.expand(grad_rows, Update(grad_w1_low, w1_lora.a), rows, None, None)
        found["hidden_states"] = backend.combine(grad_rows, places, None)
    return [found[name] for name in needs]


def _backends(call: ExpertsCall) -> tuple[ModuleType, ModuleType]:
    """For the sort and the combine, and for the low-rank steps."""
    name = "reference" if backward_backend(call.hidden_states, call.backend) is reference else "triton"
    return load_module(name), load_module(f"{name}.lora")


def _base_gemm(call: ExpertsCall, x: Tensor, weight: Weight, offsets: Tensor, order: Tensor | None) -> Tensor:
    top_k = 1 if order is None else call.top_k
    gemm = GemmCall(x, weight._replace(bias=None), offsets, order, top_k, call.batch_invariant, call.backend)
    form = weight.format, top_k, call.batch_invariant, call.backend
    plan = cached_plan(plans.plan_gemm, gemm, (x, *weight.tensors(), offsets, order), {}, form)
    out = x.new_empty(gemm.num_rows, gemm.out_features)
    plan(gemm, out)
    return out


def _without_static_scale(weight: Weight) -> Weight:
    """That scale was measured on h without the router's weight or an update, so each row takes its own."""
    if weight.input_scale is None:
        return weight
    return weight._replace(format=weight.format._replace(activations="token"), input_scale=None)


def _forward_update(low: Any, lora: LoRA | None) -> Update | None:
    return None if lora is None else Update(low, lora.b.mT)


def _output_weights(call: ExpertsCall) -> Tensor | None:
    return None if call.weight_on_input else call.topk_weights


def _trainable(call: LoraCall) -> dict[str, Any]:
    experts = call.experts
    given = {"hidden_states": experts.hidden_states, "topk_weights": experts.topk_weights}
    for name, weight, lora in (("w1", experts.w1, call.w1_lora), ("w2", experts.w2, call.w2_lora)):
        given |= {name: weight.values, f"{name}_bias": weight.bias}
        if lora is not None:
            given |= {f"{name}_lora_a": lora.a, f"{name}_lora_b": lora.b}
    return given
