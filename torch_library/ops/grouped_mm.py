"""`grouped_mm`: with `sort_tokens` and `combine`, the parts of a layer whose activation cannot be fused."""

from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, check_optional, check_tensor
from ..formats import parse_format
from ..gradients import define_backward, lower_precision
from ..registry import define
from ..weights import Weight, check_weight


def bind_grouped_mm(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    order: Tensor | None = None,
    w_bias: Tensor | None = None,
    w_scale: Tensor | None = None,
    w_zp: Tensor | None = None,
    w_global_scale: Tensor | None = None,
    w_perm: Tensor | None = None,
    a_scale: Tensor | None = None,
    *,
    w_format: str = "dense",
    top_k: int = 1,
) -> tuple[Tensor, Weight, Tensor, Tensor | None, int]:
    """Checks the arguments, and returns x, the weight, offsets, order and top_k."""
    weight = Weight(w, parse_format(w_format, "w_format"), w_bias, w_scale, w_zp, w_global_scale, w_perm, a_scale)
    check_tensor("x", x, ("rows", "inputs"), FLOATS, w.device)
    check_weight("w", weight, ("experts", "outputs", x.shape[1]), x.dtype)
    check_tensor("offsets", offsets, (w.shape[0] + 1,), (torch.int32,), x.device)
    if top_k < 1 or (order is None and top_k != 1):
        raise ValueError(f"top_k must be positive, and 1 without order, but is {top_k}")
    check_optional("order", order, (x.shape[0] * top_k,), (torch.int32,), x.device)
    return x, weight, offsets, order, top_k


def _fake_grouped_mm(*tensors: Any, **options: Any) -> Tensor:
    x, weight, _, _, top_k = bind_grouped_mm(*tensors, **options)
    return x.new_empty(x.shape[0] * top_k, weight.values.shape[1])


def _cast_grouped_mm(dtype: torch.dtype, *tensors: Any, **_: Any) -> tuple[Any, ...]:
    return *lower_precision(dtype, *tensors[:2]), *tensors[2:]


# Row i of expert e is w[e] @ x[order[i] // top_k] + w_bias[e], or takes x[i] without order. Rows of no expert are 0.
_GROUPED_MM = """Tensor x, Tensor w, Tensor offsets, Tensor? order=None, Tensor? w_bias=None, Tensor? w_scale=None,
    Tensor? w_zp=None, Tensor? w_global_scale=None, Tensor? w_perm=None, Tensor? a_scale=None, *,
    str w_format='dense', int top_k=1"""
define(
    f"grouped_mm({_GROUPED_MM}) -> Tensor",
    _fake_grouped_mm,
    define_backward("grouped_mm", _GROUPED_MM, ("x", "w", "w_bias")),
    _cast_grouped_mm,
)
