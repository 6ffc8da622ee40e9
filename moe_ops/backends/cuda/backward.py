"""The steps of `backends/gradients.py` on Hopper: CUDA kernels for the GEMMs in 16 bits, and Triton for the rest."""

from typing import Any

import torch
from torch import Tensor

from ...contract import Activation, Weight
from .. import triton
from ..alignment import dense
from ..triton import activate_back, combine, dot_rows, sort_with_tiles, sum_segments  # noqa: F401
from ..triton.gemm_wgrad import GATHER_FIRST
from ..triton.launch import cdiv
from .extension import describe, library

_LONG = 2048  # rows of an expert, from which Triton's wgrad is a little faster wherever it gathers first
_THIN = 64  # a weight with no more rows or columns, such as an adapter, would leave most of a dgrad tile empty
# The fused kernel spares a pass over the pre-activations, but its gather has fewer stages than Triton's. On an H100 it
# takes 0.88 of the two kernels' time at a K of 2,048, and 1.2 at 7,168.
_MAX_FUSED_K = 4096


def dgrad(
    grad: Tensor,
    weight: Weight,
    columns: int,
    offsets: Tensor,
    tiles: Tensor | None,
    order: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    if order is not None or not _has_dgrad_kernel(grad, weight):
        return triton.dgrad(grad, weight, columns, offsets, tiles, order, top_k)
    out = grad.new_empty(grad.shape[0], columns)
    _launch(library().dgrad, offsets, out, grad=dense(grad), weights=weight.values)
    return out


def fuses_activation_grad(grad: Tensor, weight: Weight) -> bool:
    return grad.shape[1] <= _MAX_FUSED_K and _has_dgrad_kernel(grad, weight)


def _has_dgrad_kernel(grad: Tensor, weight: Weight) -> bool:
    values = weight.values
    if not (weight.format.is_dense and values.dtype == grad.dtype and _suits_tma(grad)):
        return False
    is_readable = values.is_contiguous() and values.data_ptr() % 16 == 0 and values.shape[2] % 8 == 0
    return is_readable and min(values.shape[1:]) > _THIN


def dgrad_through_activation(
    grad: Tensor,
    weight: Weight,
    saved: Tensor,
    offsets: Tensor,
    order: Tensor,
    router_weights: Tensor | None,
    activation: Activation,
    wants_h: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`dgrad` and `activate_back` as one kernel, where it `fuses_activation_grad`."""
    tokens = grad.shape[0]
    pairs = saved.shape[0]
    width = weight.values.shape[2]
    grad_saved = saved.new_empty(saved.shape)
    h = saved.new_empty(pairs, width) if wants_h else None
    n_tiles = cdiv(width, library().ACTIVATION_GRAD_BLOCK_N)
    dots = saved.new_zeros((n_tiles, tokens, pairs // tokens), dtype=torch.float32)
    _launch(
        library().dgrad_through_activation,
        offsets,
        grad_saved,
        grad=dense(grad),
        weights=weight.values,
        order=order,
        activation=activation,
        saved=dense(saved),
        router_weights=None if router_weights is None else router_weights.float().contiguous(),
        h=h,
        dots=dots,
    )
    return grad_saved, h, dots.sum(0)


def wgrad(
    left: Tensor, right: Tensor, offsets: Tensor, left_order: Tensor | None, right_order: Tensor | None, top_k: int
) -> Tensor:
    """At most one operand has an order. The kernel calls that one `a`."""
    transposes = right_order is not None
    experts = offsets.shape[0] - 1
    a, b, order = (right, left, right_order) if transposes else (left, right, left_order)
    is_vast = b.shape[0] >= _LONG * experts and b.shape[1] >= GATHER_FIRST
    if is_vast or not (_suits_tma(a) and _suits_tma(b)):
        return triton.wgrad(left, right, offsets, left_order, right_order, top_k)
    out = left.new_empty(experts, left.shape[1], right.shape[1])
    _launch(
        library().wgrad, offsets, out, a=dense(a), b=dense(b), order=dense(order), top_k=top_k, transposes=transposes
    )
    return out


def _suits_tma(rows: Tensor) -> bool:
    """Whether they are whole vectors of 16-bit floats."""
    return rows.element_size() == 2 and rows.shape[1] % 8 == 0 and rows.numel() > 0


def _launch(kernel: Any, offsets: Tensor, out: Tensor, **arguments: Any) -> None:
    target: Any = describe(out.device)
    with torch.cuda.device_of(out):
        kernel(
            **arguments,
            offsets=dense(offsets),
            out=out,
            work_counter=offsets.new_zeros(1),
            num_sms=target.device.num_sms,
            stream=torch._C._cuda_getCurrentRawStream(out.get_device()),
        )
