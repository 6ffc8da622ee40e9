"""`route`, `sort_tokens` and `combine`."""

import torch
from torch import Tensor
from torch.nn import functional

from ...contract import Routing
from .rows import sum_dtype


def route(logits: Tensor, bias: Tensor | None, routing: Routing, out_weights: Tensor, out_ids: Tensor) -> None:
    top_k, scoring, renormalize, num_groups, top_groups, scale = routing
    logits = logits.to(sum_dtype(logits.dtype)).nan_to_num(nan=-1e30).clamp(-1e30, 1e30)
    # torch.sigmoid rounds the tail of a tensor in another way than the rest, so its bits would depend on the batch.
    scores = logits.softmax(1) if scoring == "softmax" else 1 / (1 + torch.exp(-logits))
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
    out_weights.copy_(weights * scale)
    out_ids.copy_(ids)


def sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = functional.pad(expert_map.long(), (0, 1), value=-1)[ids.where(known, len(expert_map))]
    is_local = (ids >= 0) & (ids < num_experts)
    experts, order = ids.where(is_local, num_experts).sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(num_experts + 1, device=ids.device), out_int32=True)
    return order.int(), order.argsort().where(is_local, -1).view(topk_ids.shape).int(), offsets


def combine(y: Tensor, places: Tensor, topk_weights: Tensor | None) -> Tensor:
    weights = torch.ones_like(places) if topk_weights is None else topk_weights
    total = torch.zeros(len(places), y.shape[1], dtype=sum_dtype(y.dtype), device=y.device)
    for place, weight in zip(places.T, weights.T.to(total.dtype), strict=True):
        tokens = ((place >= 0) & (place < len(y))).nonzero()[:, 0]
        total[tokens] += y[place[tokens]] * weight[tokens, None]
    return total.to(y.dtype)


def _largest(keys: Tensor, count: int) -> Tensor:
    """Like topk, but a tie goes to the lower index."""
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]
