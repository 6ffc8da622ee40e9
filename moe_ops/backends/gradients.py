"""The operators' gradients, from six steps that `reference/`, `triton/` and `cuda/backward.py` each offer.

Row i is in the order of `sort_tokens` and belongs to expert e. With an `order`, it is read from `order[i] // top_k`.

    sort_with_tiles     what `sort_tokens` gives, and the tiles that `dgrad` would otherwise list each time
    dgrad               out[i] = grad[i] @ w[e], in any format; rows of no expert hold anything
    wgrad               out[e] = sum over i of outer(left[i], right[i])
    sum_segments        out[e] = sum over i of weights[order[i]] * x[i]
    dot_rows            out[t, j] = dot(x[t], y[places[t, j]]), or 0 for a place outside y
    activate_back       from the gradient of h = activation(saved): that of `saved` and h itself, both times the
                        router's weight, and each slot's dot(grad, h)

Where a back end `fuses_activation_grad`, its `dgrad_through_activation` is `dgrad` and `activate_back` in one.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..contract import ExpertsCall, GemmCall


def of_experts(backend: ModuleType, needs: list[str], grad: Tensor, saved: Tensor, call: ExpertsCall) -> list[Tensor]:
    """A slot's result is never rebuilt: its weight's gradient, dot(grad, w2 @ h), is also dot(grad @ w2, h)."""
    x, w1, w2, weights, top_k = call.hidden_states, call.w1, call.w2, call.topk_weights, call.topk_ids.shape[1]
    given: dict[str, Any] = {"hidden_states": x, "topk_weights": weights}
    given |= {"w1": w1.values, "w2": w2.values, "w1_bias": w1.bias, "w2_bias": w2.bias}
    if call.num_slots == 0 or call.known_experts == 0:
        return [given[name].new_zeros(given[name].shape) for name in needs]
    before, after = (weights, None) if call.weight_on_input else (None, weights)
    grad, found = grad.contiguous(), {}
    order, places, offsets, tiles = backend.sort_with_tiles(call.topk_ids, call.num_experts, call.expert_map)

    wants_h = "w2" in needs
    if hasattr(backend, "fuses_activation_grad") and backend.fuses_activation_grad(grad, w2):
        fused = backend.dgrad_through_activation
        grad_saved, h, dots = fused(grad, w2, saved, offsets, order, after, call.activation, wants_h)
    else:
        grad_h = backend.dgrad(grad, w2, call.intermediate_size, offsets, tiles, order, top_k)
        grad_saved, h, dots = backend.activate_back(grad_h, saved, places, after, call.activation, wants_h)
        del grad_h
    if "w2" in needs:
        found["w2"] = backend.wgrad(grad, h, offsets, order, None, top_k)
    del h
    if "w2_bias" in needs:
        found["w2_bias"] = backend.sum_segments(grad, offsets, order, top_k, after, given["w2_bias"].dtype)
    if "w1_bias" in needs:
        found["w1_bias"] = backend.sum_segments(grad_saved, offsets, None, 1, None, given["w1_bias"].dtype)
    if "topk_weights" in needs and after is not None and w2.bias is not None:
        dots += backend.dot_rows(grad, w2.bias, torch.searchsorted(offsets, places, out_int32=True, right=True) - 1)

    if "hidden_states" in needs or ("topk_weights" in needs and before is not None):
        grad_slots = backend.dgrad(grad_saved, w1, call.hidden_size, offsets, tiles)
        found["hidden_states"] = backend.combine(grad_slots, places, before)
        if before is not None:
            dots = backend.dot_rows(x, grad_slots, places)
        del grad_slots
    if "w1" in needs:
        if before is not None:
            grad_saved *= before.flatten()[order, None]
        found["w1"] = backend.wgrad(grad_saved, x, offsets, None, order, top_k)
    found["topk_weights"] = dots.to(weights.dtype)
    return [found[name] for name in needs]


def of_gemm(
    backend: ModuleType, grad: Tensor, call: GemmCall, wants_x: bool, wants_weight: bool, wants_bias: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    x, weight, top_k = call.x, call.weight, call.top_k
    grad = grad.contiguous()
    grad_x = grad_weight = grad_bias = None
    offsets = call.group_offsets().clamp(0, len(grad))  # whatever the caller's indices hold, reads stay in bounds
    order = None if call.order is None else call.order.clamp(0, len(grad) - 1)
    if wants_x:
        grad_x = backend.dgrad(grad, weight, call.in_features, offsets, None)
    if grad_x is not None and call.offsets is not None:
        rows = torch.arange(len(grad), dtype=torch.int32, device=grad.device)
        sources = (rows if order is None else order // top_k).where((rows >= offsets[0]) & (rows < offsets[-1]), -1)
        if order is None:
            grad_x.masked_fill_(sources[:, None] < 0, 0)
        else:
            grad_x = _scatter(backend, grad_x, sources[:, None], None, len(x))
    if wants_weight:
        grad_weight = backend.wgrad(grad, x, offsets, None, order, top_k)
    if wants_bias and weight.bias is not None:
        grad_bias = backend.sum_segments(grad, offsets, None, 1, None, weight.bias.dtype)
    return grad_x, grad_weight, grad_bias


def of_combine(
    backend: ModuleType, needs: list[str], grad: Tensor, y: Tensor, places: Tensor, topk_weights: Tensor
) -> list[Tensor]:
    found = {}
    if "y" in needs:
        found["y"] = _scatter(backend, grad, places, topk_weights, len(y))
    if "topk_weights" in needs:
        found["topk_weights"] = backend.dot_rows(grad, y, places).to(topk_weights.dtype)
    return [found[name] for name in needs]


def _scatter(backend: ModuleType, x: Tensor, targets: Tensor, weights: Tensor | None, rows: int) -> Tensor:
    """Add weights[t, j] * x[t] to row targets[t, j]. Targets may repeat, so a sort takes the place of atomics."""
    keys, order = targets.flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(rows + 1, dtype=keys.dtype, device=x.device), out_int32=True)
    return backend.sum_segments(x, offsets, order.int(), max(targets.shape[1], 1), weights, x.dtype)
