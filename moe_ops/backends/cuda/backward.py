"""The steps of `backends/gradients.py` on Hopper: a CUDA kernel for the weights' gradients, and Triton for the rest."""

from typing import Any

import torch
from torch import Tensor

from .. import triton
from ..triton import activate_back, combine, dgrad, dot_rows, sort_with_tiles, sum_segments  # noqa: F401
from ..triton.gemm_wgrad import GATHER_FIRST
from ..triton.launch import dense
from .extension import describe, library

_LONG = 2048  # places of an expert, from which Triton is a little faster wherever it gathers first


def wgrad(
    left: Tensor, right: Tensor, offsets: Tensor, left_order: Tensor | None, right_order: Tensor | None, top_k: int
) -> Tensor:
    """At most one operand has an order. The kernel calls that one `a`."""
    transposes, experts = right_order is not None, offsets.shape[0] - 1
    a, b, order = (right, left, right_order) if transposes else (left, right, left_order)
    is_vast = b.shape[0] >= _LONG * experts and b.shape[1] >= GATHER_FIRST
    if is_vast or a.element_size() != 2 or a.shape[1] % 8 or b.shape[1] % 8 or b.numel() == 0:
        return triton.wgrad(left, right, offsets, left_order, right_order, top_k)
    out = left.new_empty(experts, left.shape[1], right.shape[1])
    target: Any = describe(a.device)
    with torch.cuda.device_of(a):
        library().wgrad(
            a=dense(a),
            b=dense(b),
            offsets=dense(offsets),
            order=dense(order),
            top_k=top_k,
            transposes=transposes,
            work_counter=offsets.new_zeros(1),
            out=out,
            num_sms=target.device.num_sms,
            stream=torch._C._cuda_getCurrentRawStream(a.get_device()),
        )
    return out
