"""`grouped_mm`: with `sort_tokens` and `combine`, the parts of a layer whose activation cannot be fused."""

from typing import Any

import torch
from torch import Tensor

from ..backends import check_backend
from ..calls import GemmCall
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
    batch_invariant: bool = False,
    backend: str = "auto",
) -> GemmCall:
    weight = Weight(w, parse_format(w_format, "w_format"), w_bias, w_scale, w_zp, w_global_scale, w_perm, a_scale)
    return GemmCall(x, weight, offsets, order, top_k, batch_invariant, backend)


def check_grouped_mm(call: GemmCall) -> None:
    x, top_k = call.x, call.top_k
    check_backend(call.backend)
    check_tensor("x", x, ("rows", "inputs"), FLOATS, call.weight.values.device)
    check_weight("w", call.weight, ("experts", "outputs", call.in_features), x.dtype)
    check_tensor("offsets", call.offsets, (call.num_experts + 1,), (torch.int32,), x.device)
    if top_k < 1 or (call.order is None and top_k != 1):
        raise ValueError(f"top_k must be positive, and 1 without order, but is {top_k}")
    check_optional("order", call.order, (call.num_rows,), (torch.int32,), x.device)


def count_gemm_flops(call: GemmCall, needs: str = "x") -> int:
    """Of the forward, or with `needs` of the backward: a GEMM for each gradient but the bias's."""
    gemms = sum(not name.endswith("bias") for name in needs.split())
    return 2 * gemms * call.num_rows * call.out_features * call.in_features


def cast_gemm(dtype: torch.dtype, *tensors: Any, **_: Any) -> tuple[Any, ...]:
    return *lower_precision(dtype, *tensors[:2]), *tensors[2:]


def _fake(*tensors: Any, **options: Any) -> Tensor:
    check_grouped_mm(call := bind_grouped_mm(*tensors, **options))
    return call.x.new_empty(call.num_rows, call.out_features)


def _backward_flops(grad: Tensor, *tensors: Any, needs: str, **options: Any) -> int:
    return count_gemm_flops(bind_grouped_mm(*tensors, **options), needs)


# Row i of expert e is w[e] @ x[order[i] // top_k] + w_bias[e], or takes x[i] without order. Rows of no expert are 0.
_GROUPED_MM = """Tensor x, Tensor w, Tensor offsets, Tensor? order=None, Tensor? w_bias=None, Tensor? w_scale=None,
    Tensor? w_zp=None, Tensor? w_global_scale=None, Tensor? w_perm=None, Tensor? a_scale=None, *,
    str w_format='dense', int top_k=1, bool batch_invariant=False, str backend='auto'"""
define(
    f"grouped_mm({_GROUPED_MM}) -> Tensor",
    _fake,
    define_backward("grouped_mm", _GROUPED_MM, ("x", "w", "w_bias"), flops=_backward_flops),
    cast=cast_gemm,
    flops=lambda *tensors, **options: count_gemm_flops(bind_grouped_mm(*tensors, **options)),
)
