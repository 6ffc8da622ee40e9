"""Every operator in plain PyTorch: a matmul for each expert that has tokens, with one expert expanded at a time.

It reads the routing on the host, so it serves the CPU. Activations are never rounded to 8 bits here.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ...contract import Activation, ExpertsCall, Weight
from ...quant.layout import expand_expert

Linear = Callable[[Tensor], Tensor]

_PASS_ROWS = 64


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    return _run_experts


def _run_experts(call: ExpertsCall, out: Tensor, saved: Tensor | None = None) -> None:
    x, top_k, wide = call.hidden_states, call.topk_ids.shape[1], _wide(call.dtype)
    order, _, offsets = sort_tokens(call.topk_ids, call.num_experts, call.expert_map)
    tokens, weights = order.long() // top_k, call.topk_weights.flatten().to(wide)[order, None]
    total = torch.zeros(out.shape, dtype=wide, device=out.device)
    first = lru_cache(1)(lambda expert: _projection(call.w1, expert, call.hidden_size, wide))
    second = lru_cache(1)(lambda expert: _projection(call.w2, expert, call.intermediate_size, wide))
    for rows, counts in _passes(offsets, call.batch_invariant):
        inputs = x.index_select(0, tokens[rows]).to(wide)
        h = _project_each(first, counts, inputs * weights[rows] if call.weight_on_input else inputs)
        if saved is not None:
            saved[order[rows]] = h.to(call.dtype)
        y = _project_each(second, counts, activate(h, call.activation).to(call.dtype).to(wide))
        total.index_add_(0, tokens[rows], y if call.weight_on_input else y.mul_(weights[rows]))
    out.copy_(total)


def _passes(offsets: Tensor, is_invariant: bool) -> Iterator[tuple[slice, dict[int, int]]]:
    """Sorted rows that are computed together, and how many of them each expert has.

    Experts with few rows share a pass, or its small operations would take a fifth of the time. BLAS and vectorised
    functions round a row by its place among others, so invariant rows go one at a time.
    """
    start, counts = 0, {}
    for expert, rows in _busy_experts(offsets):
        if is_invariant:
            yield from ((slice(row, row + 1), {expert: 1}) for row in range(rows.start, rows.stop))
            continue
        counts[expert] = rows.stop - rows.start
        if rows.stop - start >= _PASS_ROWS:
            yield slice(start, rows.stop), counts
            start, counts = rows.stop, {}
    if counts:
        yield slice(start, start + sum(counts.values())), counts


def _project_each(projection: Callable[[int], Linear], counts: dict[int, int], x: Tensor) -> Tensor:
    parts = [projection(expert)(part) for expert, part in zip(counts, x.split(list(counts.values())), strict=True)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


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
        out[rows] = _projection(weight, expert, x.shape[1], _wide(x.dtype))(_gather(x, rows, order, top_k))
    return out


def combine(y: Tensor, places: Tensor, topk_weights: Tensor | None) -> Tensor:
    weights = torch.ones_like(places) if topk_weights is None else topk_weights
    total = torch.zeros(len(places), y.shape[1], dtype=_wide(y.dtype), device=y.device)
    for place, weight in zip(places.T, weights.T.to(total.dtype), strict=True):
        tokens = ((place >= 0) & (place < len(y))).nonzero()[:, 0]
        total[tokens] += y[place[tokens]] * weight[tokens, None]
    return total.to(y.dtype)


def sort_with_tiles(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None) -> tuple[Tensor | None, ...]:
    return *sort_tokens(topk_ids, num_experts, expert_map), None


def project_back(
    grad: Tensor,
    weight: Weight,
    columns: int,
    offsets: Tensor,
    tiles: None,
    order: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    out = grad.new_zeros(len(grad) * top_k, columns)
    for expert, rows in _busy_experts(offsets):
        out[rows] = _gather(grad, rows, order, top_k) @ expand_expert(weight, expert, columns, _wide(grad.dtype))
    return out


def sum_outer_products(
    left: Tensor, right: Tensor, offsets: Tensor, left_order: Tensor | None, right_order: Tensor | None, top_k: int
) -> Tensor:
    out = left.new_zeros(len(offsets) - 1, left.shape[1], right.shape[1])
    for expert, rows in _busy_experts(offsets):
        out[expert] = _gather(left, rows, left_order, top_k).T @ _gather(right, rows, right_order, top_k)
    return out


def sum_segments(
    x: Tensor, offsets: Tensor, order: Tensor | None, top_k: int, weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    owners, start = torch.repeat_interleave(offsets.diff()), int(offsets[0])
    rows = slice(start, start + len(owners))
    terms = _gather(x, rows, order, top_k)
    if weights is not None:
        terms = terms * _gather(weights.reshape(-1, 1), rows, order, 1).to(terms.dtype)
    return terms.new_zeros(len(offsets) - 1, x.shape[1]).index_add_(0, owners, terms).to(dtype)


def dot_rows(x: Tensor, y: Tensor, places: Tensor) -> Tensor:
    out = x.new_zeros(places.shape, dtype=_wide(x.dtype))
    for place, column in zip(places.T, out.T, strict=True):
        tokens = ((place >= 0) & (place < len(y))).nonzero()[:, 0]
        column[tokens] = (x[tokens].to(out.dtype) * y[place[tokens]].to(out.dtype)).sum(1)
    return out


def activate_back(
    grad: Tensor, saved: Tensor, places: Tensor, weights: Tensor | None, activation: Activation, wants_h: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    wide, slots = _wide(grad.dtype), (places.flatten() >= 0).nonzero()[:, 0]
    rows = places.flatten()[slots]
    before, upstream = saved[slots].to(wide), grad[rows].to(wide)
    factors = 1.0 if weights is None else weights.flatten()[slots, None].to(wide)
    h = activate(before, activation)
    grad_before, weighted, dots = torch.zeros_like(saved), torch.zeros_like(grad), h.new_zeros(len(saved))
    grad_before[rows] = _differentiate(before, upstream * factors, activation).to(grad.dtype)
    weighted[rows], dots[slots] = (h * factors).to(grad.dtype), (h * upstream).sum(1)
    return grad_before, weighted if wants_h else None, dots.view(places.shape)


def _differentiate(h: Tensor, grad: Tensor, activation: Activation) -> Tensor:
    """The gradient of `h`, from that of `activate(h)`."""
    if not activation.is_gated:
        return 2 * h.relu() * grad
    gate, up = (h[..., ::2], h[..., 1::2]) if activation.interleaved else h.chunk(2, -1)
    if activation.name == "swigluoai":
        alpha, limit = activation.alpha, activation.limit
        clamped = gate.clamp(max=limit)
        of_gate = torch.ops.aten.silu_backward(grad * (up.clamp(-limit, limit) + 1), alpha * clamped)
        of_up = grad * clamped * torch.sigmoid(alpha * clamped)
        halves = of_gate.masked_fill(gate > limit, 0), of_up.masked_fill(up.abs() > limit, 0)
    elif activation.name == "silu":
        halves = torch.ops.aten.silu_backward(grad * up, gate), grad * functional.silu(gate)
    else:
        form = "tanh" if activation.name == "gelu_tanh" else "none"
        of_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=form)
        halves = of_gate, grad * functional.gelu(gate, approximate=form)
    return torch.stack(halves, 2 if activation.interleaved else 1).flatten(1)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _largest(keys: Tensor, count: int) -> Tensor:
    """Like topk, but a tie goes to the lower index."""
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]


def _busy_experts(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if end > start:
            yield expert, slice(start, end)


def _gather(x: Tensor, rows: slice, order: Tensor | None, top_k: int) -> Tensor:
    return (x[rows] if order is None else x[order[rows] // top_k]).to(_wide(x.dtype))


def _projection(weight: Weight, expert: int, columns: int, dtype: torch.dtype) -> Linear:
    matrix = expand_expert(weight, expert, columns, dtype)
    bias = None if weight.bias is None else weight.bias[expert].to(dtype)
    return partial(functional.linear, weight=matrix, bias=bias)
