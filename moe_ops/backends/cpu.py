"""Every operator in plain PyTorch: a matmul for each expert that has tokens, with one expert expanded at a time.

It reads the routing on the host, so it serves the CPU. Activations are never rounded to 8 bits here.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ..contract import Activation, ExpertsCall, Weight
from ..quant.layout import expand_expert


def plan_experts(call: ExpertsCall) -> Callable[[ExpertsCall, Tensor], None]:
    return _run_experts


def _run_experts(call: ExpertsCall, out: Tensor) -> None:
    x, top_k, wide = call.hidden_states, call.topk_ids.shape[1], _wide(call.dtype)
    order, _, offsets = sort_tokens(call.topk_ids, call.num_experts, call.expert_map)
    weights = call.topk_weights.flatten().to(wide)
    total = torch.zeros(out.shape, dtype=wide, device=out.device)
    for expert, rows in _busy_experts(offsets):
        tokens, weight = order[rows] // top_k, weights[order[rows], None]
        inputs = x[tokens].to(wide) * weight if call.weight_on_input else x[tokens]
        h = activate(_project(inputs, call.w1, expert), call.activation).to(call.dtype)
        y = _project(h, call.w2, expert)
        total.index_add_(0, tokens, y if call.weight_on_input else y * weight)
    out.copy_(total)


def activate(h: Tensor, activation: Activation) -> Tensor:
    if not activation.is_gated:
        return h.relu().square()
    gate, up = (h[..., ::2], h[..., 1::2]) if activation.interleaved else h.chunk(2, -1)
    if activation.name == "swigluoai":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
    if activation.name == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation.name == "gelu_tanh" else "none") * up


def route(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None,
    scoring: str,
    renormalize: bool,
    num_groups: int,
    top_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    logits = logits.to(_wide(logits.dtype)).nan_to_num(nan=-1e30).clamp(-1e30, 1e30)
    scores = logits.softmax(1) if scoring == "softmax" else logits.sigmoid()
    # Logits order experts as scores do, and still differ where scores have saturated.
    keys = logits if bias is None else (scores + bias).nan_to_num(nan=-1e30).clamp(-1e30, 1e30)
    if num_groups > 1:
        groups = keys.unflatten(1, (num_groups, -1))
        of_groups = groups.topk(1 if bias is None else min(2, groups.shape[2])).values.sum(2)
        kept = torch.zeros_like(of_groups, dtype=torch.bool).scatter_(1, _largest(of_groups, top_groups), True)
        keys = groups.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    ids = _largest(keys, top_k)
    weights = scores.gather(1, ids)
    if renormalize:  # from logarithms, so that scores that underflow keep their proportions
        picked = logits.gather(1, ids)
        weights = (picked if scoring == "softmax" else functional.logsigmoid(picked)).softmax(1)
    return (weights * scale).contiguous(), ids.int().contiguous()


def sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = functional.pad(expert_map.long(), (0, 1), value=-1)[ids.where(known, len(expert_map))]
    is_local = (ids >= 0) & (ids < num_experts)
    experts, order = ids.where(is_local, num_experts).sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(num_experts + 1, device=ids.device), out_int32=True)
    return order.int(), order.argsort().where(is_local, -1).view(topk_ids.shape).int(), offsets


def grouped_mm(x: Tensor, weight: Weight, offsets: Tensor, order: Tensor | None, top_k: int) -> Tensor:
    out = x.new_zeros(len(x) * top_k, weight.values.shape[1])
    for expert, rows in _busy_experts(offsets):
        out[rows] = _project(x[rows] if order is None else x[order[rows] // top_k], weight, expert)
    return out


def combine(y: Tensor, places: Tensor, topk_weights: Tensor) -> Tensor:
    total = torch.zeros(len(places), y.shape[1], dtype=_wide(y.dtype), device=y.device)
    for place, weight in zip(places.T, topk_weights.T.to(total.dtype), strict=True):
        tokens = ((place >= 0) & (place < len(y))).nonzero()[:, 0]
        total[tokens] += y[place[tokens]] * weight[tokens, None]
    return total.to(y.dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _largest(keys: Tensor, count: int) -> Tensor:
    """Like topk, but a tie goes to the lower index."""
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]


def _busy_experts(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if end > start:
            yield expert, slice(start, end)


def _project(x: Tensor, weight: Weight, expert: int) -> Tensor:
    wide = _wide(x.dtype)
    y = x.to(wide) @ expand_expert(weight, expert, x.shape[1], wide).T
    return y if weight.bias is None else y + weight.bias[expert].to(wide)
