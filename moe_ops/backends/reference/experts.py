"""The experts' MLPs."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from ...contract import ExpertsCall
from .activations import activate
from .gemm import Linear, dequantized_linear
from .routing import sort_tokens
from .rows import add_rows, busy_experts, sum_dtype

_PASS_ROWS = 64


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    return _run_experts


def _run_experts(call: ExpertsCall, out: Tensor, saved: Tensor | None = None) -> None:
    x, top_k, wide = call.hidden_states, call.topk_ids.shape[1], sum_dtype(call.dtype)
    # Sorted by global id, so that the order of a token's sum does not depend on where its experts are stored.
    local = range(call.num_experts) if call.expert_map is None else call.expert_map.tolist()
    kept = [id if 0 <= index < call.num_experts else -1 for id, index in enumerate(local)]
    kept_map = None if call.expert_map is None else call.expert_map.new_tensor(kept)
    order, _, offsets = sort_tokens(call.topk_ids, len(local), kept_map)
    tokens, weights = order.long() // top_k, call.topk_weights.flatten().to(wide)[order, None]
    total = torch.zeros(out.shape, dtype=wide, device=out.device)
    first = lru_cache(1)(lambda id: dequantized_linear(call.w1, local[id], call.hidden_size, wide))
    second = lru_cache(1)(lambda id: dequantized_linear(call.w2, local[id], call.intermediate_size, wide))
    for rows, counts in _passes(offsets, call.batch_invariant):
        inputs = x.index_select(0, tokens[rows]).to(wide)
        h = _project_each(first, counts, inputs * weights[rows] if call.weight_on_input else inputs)
        if saved is not None:
            saved[order[rows]] = h.to(call.dtype)
        y = _project_each(second, counts, activate(h, call.activation).to(call.dtype).to(wide))
        add_rows(total, tokens[rows], y if call.weight_on_input else y.mul_(weights[rows]))
    out.copy_(total)


def _passes(offsets: Tensor, is_invariant: bool) -> Iterator[tuple[slice, dict[int, int]]]:
    """Sorted rows that are computed together, and how many of them each expert has.

    Experts with few rows share a pass, or its small operations would take a fifth of the time. BLAS and vectorised
    functions round a row by its place among others, so invariant rows go one at a time.
    """
    start, counts = 0, {}
    for expert, rows in busy_experts(offsets):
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
