"""`linear`: x @ weight.T + bias, for a weight in any format. It is the grouped GEMM with one group and no gather."""

from typing import Any

import torch
from torch import Tensor

from ..backends import check_backend
from ..calls import GemmCall
from ..checks import FLOATS, as_rows, check_tensor
from ..gradients import define_backward
from ..registry import define, operators
from ..weights import bind_weight, check_weight
from .grouped_mm import cast_gemm, count_gemm_flops


def bind_linear(
    x: Tensor,
    weight: list[Tensor],
    bias: Tensor | None = None,
    *,
    weight_format: str = "dense",
    batch_invariant: bool = False,
    backend: str = "auto",
) -> GemmCall:
    if bias is not None:
        if bias.dim() != 1:
            raise ValueError(f"bias must have one value for each output, but has shape {list(bias.shape)}")
        bias = bias.unsqueeze(0)
    record = bind_weight("weight", weight, weight_format, bias)
    return GemmCall(as_rows("x", x), record, None, None, 1, batch_invariant, backend)


def check_linear(call: GemmCall) -> None:
    x, weight = call.x, call.weight
    check_backend(call.backend)
    check_tensor("x", x, ("rows", "inputs"), FLOATS, weight.values.device)
    check_weight("weight", weight._replace(bias=None), (1, "outputs", call.in_features), x.dtype)
    if weight.bias is not None:
        check_tensor("bias", weight.bias[0], (call.out_features,), FLOATS, x.device)


def dense_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, batch_invariant: bool, out: Tensor | None = None
) -> Tensor:
    """A router's or a gate's GEMM in `dtype`.

    PyTorch computes it, so that near ties fall as in the model's own router. Its sums depend on the batch, though.
    """
    if x.dtype != dtype or weight.dtype != dtype:
        x, weight = x.to(dtype), weight.to(dtype)
    if batch_invariant:
        result = operators.linear.default(x, [weight.unsqueeze(0)], bias, batch_invariant=True)
        return result if out is None else out.copy_(result)
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias.to(dtype), x, weight.T, out=out)


def _fake(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    check_linear(call := bind_linear(x, *arguments, **options))
    return x.new_empty(*x.shape[:-1], call.out_features)


def _backward_flops(grad: Tensor, *arguments: Any, needs: str, **options: Any) -> int:
    return count_gemm_flops(bind_linear(*arguments, **options), needs)


_LINEAR = """Tensor x, Tensor[] weight, Tensor? bias=None, *, str weight_format='dense', bool batch_invariant=False,
    str backend='auto'"""
define(
    f"linear({_LINEAR}) -> Tensor",
    _fake,
    define_backward("linear", _LINEAR, ("x", "weight", "bias"), flops=_backward_flops),
    cast=cast_gemm,
    flops=lambda *arguments, **options: count_gemm_flops(bind_linear(*arguments, **options)),
    per_token=("x",),
    takes_vectors=True,
)
