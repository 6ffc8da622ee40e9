"""The grouped GEMM."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ...contract import GemmCall, Weight
from ...quant.layout import expand_expert
from .rows import busy_experts, gather, sum_dtype

Linear = Callable[[Tensor], Tensor]


def plan_gemm(call: GemmCall) -> Callable[[GemmCall, Tensor], None]:
    return _run


def _run(call: GemmCall, out: Tensor) -> None:
    out.zero_()
    for expert, rows in busy_experts(call.group_offsets().clamp(0, call.num_rows)):
        linear = dequantized_linear(call.weight, expert, call.in_features, sum_dtype(out.dtype))
        inputs = gather(call.x, rows, call.order, call.top_k)
        if call.batch_invariant:  # BLAS rounds a row by its place among others, and by its alignment
            out[rows] = torch.cat([linear(row.clone()) for row in inputs.split(1)])
        else:
            out[rows] = linear(inputs)


def dequantized_linear(weight: Weight, expert: int, columns: int, dtype: torch.dtype) -> Linear:
    matrix = expand_expert(weight, expert, columns, dtype)
    bias = None if weight.bias is None else weight.bias[expert].to(dtype)
    return partial(functional.linear, weight=matrix, bias=bias)
