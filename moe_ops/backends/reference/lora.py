"""The steps that `backends/low_rank.py` defines."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...contract import ExpertsCall
from ..low_rank import Rows, Shrink, Update
from . import activations
from .rows import busy_experts, gather, sum_dtype


def shrink(x: Tensor, by: Shrink, rows: Rows, gathers: bool) -> Tensor:
    low = x.new_zeros(len(rows.order), by.factor.shape[1])
    for expert, span in _spans(rows):
        inputs = gather(x, span, rows.order if gathers else None, rows.top_k)
        low[span] = inputs @ by.factor[expert].T.to(inputs.dtype) * by.scale
    return low


def expand(y: Tensor, update: Update | None, rows: Rows, bias: Tensor | None, weights: Tensor | None) -> None:
    for expert, span in _spans(rows):
        total = _updated(y, update, expert, span)
        if bias is not None:
            total = total + bias[expert] * _row_weights(weights, rows, span, total.dtype)
        y[span] = total


def factor_grad(low: Tensor, x: Tensor, rows: Rows, gathers: bool, out: Tensor) -> None:
    out.zero_()
    for expert, span in busy_experts(rows.offsets):
        out[expert] = gather(low, span, None, 1).T @ gather(x, span, rows.order if gathers else None, rows.top_k)


def activate(
    base: Tensor, update: Update | None, by: Shrink | None, rows: Rows, call: ExpertsCall
) -> tuple[Tensor, Tensor | None]:
    h = base.new_zeros(len(base), call.intermediate_size)
    for expert, span in _spans(rows):
        inputs, weights = _activation_inputs(_updated(base, update, expert, span), expert, span, rows, call)
        h[span] = activations.activate(inputs, call.activation) * weights
    return h, by and shrink(h, by, rows, gathers=False)


def activate_back(
    grad_h: Tensor,
    grad_update: Update | None,
    base: Tensor,
    update: Update | None,
    by: Shrink | None,
    rows: Rows,
    call: ExpertsCall,
    wants_h: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    grad_base = torch.zeros_like(base)
    weighted_h = torch.zeros_like(grad_h)
    grad_weights = base.new_zeros(call.topk_ids.shape, dtype=sum_dtype(base.dtype))
    for expert, span in busy_experts(rows.offsets):
        linear = _updated(base, update, expert, span)
        inputs, weights = _activation_inputs(linear, expert, span, rows, call)
        h = activations.activate(inputs, call.activation)
        upstream = _updated(grad_h, grad_update, expert, span)
        grad_inputs = activations.differentiate(inputs, upstream * weights, call.activation)
        grad_base[span] = grad_inputs
        weighted_h[span] = h * weights
        terms = grad_inputs * linear if call.weight_on_input else upstream * h
        grad_weights.view(-1)[rows.order[span]] = terms.sum(1)
    return grad_base, by and shrink(grad_base, by, rows, gathers=False), weighted_h if wants_h else None, grad_weights


def _spans(rows: Rows) -> Iterator[tuple[int, slice]]:
    """BLAS and vectorised functions round a row by its place among others, so invariant rows go one at a time."""
    for expert, span in busy_experts(rows.offsets):
        if rows.batch_invariant:
            yield from ((expert, slice(row, row + 1)) for row in range(span.start, span.stop))
        else:
            yield expert, span


def _updated(y: Tensor, update: Update | None, expert: int, span: slice) -> Tensor:
    values = gather(y, span, None, 1)
    if update is None:
        return values
    return torch.addmm(values, update.low[span].to(values.dtype), update.factor[expert].to(values.dtype))


def _row_weights(weights: Tensor | None, rows: Rows, span: slice, dtype: torch.dtype) -> Tensor | float:
    return 1.0 if weights is None else weights.flatten()[rows.order[span], None].to(dtype)


def _activation_inputs(
    linear: Tensor, expert: int, span: slice, rows: Rows, call: ExpertsCall
) -> tuple[Tensor, Tensor | float]:
    """The activation's inputs, and the router's weights unless those already hold them."""
    weights = _row_weights(call.topk_weights, rows, span, linear.dtype)
    inputs = linear * weights if call.weight_on_input else linear
    if call.w1.bias is not None:
        inputs = inputs + call.w1.bias[expert].to(linear.dtype)
    return inputs, 1.0 if call.weight_on_input else weights
