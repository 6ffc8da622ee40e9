"""The steps that `backends/gradients.py` defines."""

import torch
from torch import Tensor

from ...contract import Activation, Weight
from ...quant.layout import expand_expert
from .activations import activate, differentiate
from .routing import sort_tokens
from .rows import add_rows, busy_experts, gather, sum_dtype


def sort_with_tiles(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None) -> tuple[Tensor | None, ...]:
    return *sort_tokens(topk_ids, num_experts, expert_map), None


def dgrad(
    grad: Tensor,
    weight: Weight,
    columns: int,
    offsets: Tensor,
    tiles: None,
    order: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    out = grad.new_zeros(len(grad) * top_k, columns)
    for expert, rows in busy_experts(offsets):
        out[rows] = gather(grad, rows, order, top_k) @ expand_expert(weight, expert, columns, sum_dtype(grad.dtype))
    return out


def wgrad(
    left: Tensor, right: Tensor, offsets: Tensor, left_order: Tensor | None, right_order: Tensor | None, top_k: int
) -> Tensor:
    out = left.new_zeros(len(offsets) - 1, left.shape[1], right.shape[1])
    for expert, rows in busy_experts(offsets):
        out[expert] = gather(left, rows, left_order, top_k).T @ gather(right, rows, right_order, top_k)
    return out


def sum_segments(
    x: Tensor, offsets: Tensor, order: Tensor | None, top_k: int, weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    owners, start = torch.repeat_interleave(offsets.diff()), int(offsets[0])
    rows = slice(start, start + len(owners))
    terms = gather(x, rows, order, top_k)
    if weights is not None:
        terms = terms * gather(weights.reshape(-1, 1), rows, order, 1).to(terms.dtype)
    return add_rows(terms.new_zeros(len(offsets) - 1, x.shape[1]), owners, terms).to(dtype)


def dot_rows(x: Tensor, y: Tensor, places: Tensor) -> Tensor:
    out = x.new_zeros(places.shape, dtype=sum_dtype(x.dtype))
    for place, column in zip(places.T, out.T, strict=True):
        tokens = ((place >= 0) & (place < len(y))).nonzero()[:, 0]
        column[tokens] = (x[tokens].to(out.dtype) * y[place[tokens]].to(out.dtype)).sum(1)
    return out


def activate_back(
    grad: Tensor, saved: Tensor, places: Tensor, weights: Tensor | None, activation: Activation, wants_h: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    wide, slots = sum_dtype(grad.dtype), (places.flatten() >= 0).nonzero()[:, 0]
    rows = places.flatten()[slots]
    before, upstream = saved[slots].to(wide), grad[rows].to(wide)
    factors = 1.0 if weights is None else weights.flatten()[slots, None].to(wide)
    h = activate(before, activation)
    grad_before, weighted, dots = torch.zeros_like(saved), torch.zeros_like(grad), h.new_zeros(len(saved))
    grad_before[rows] = differentiate(before, upstream * factors, activation).to(grad.dtype)
    weighted[rows], dots[slots] = (h * factors).to(grad.dtype), (h * upstream).sum(1)
    return grad_before, weighted if wants_h else None, dots.view(places.shape)
