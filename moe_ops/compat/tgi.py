"""The hub's `moe` kernel is an early vLLM's, so these functions only put their arguments as `compat.vllm` has them."""

from typing import Any

from torch import Tensor

from ..functional import AnyWeight
from . import vllm


def fused_topk(hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return vllm.grouped_topk(hidden_states, gating_output, topk, renormalize)


def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str | None = "softmax",
    e_score_correction_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    arguments = hidden_states, gating_output, topk, renormalize, num_expert_group, topk_group, scoring_func or "softmax"
    return vllm.grouped_topk(*arguments, e_score_correction_bias=e_score_correction_bias)


def fused_experts(
    hidden_states: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    **options: Any,
) -> Tensor:
    return vllm.fused_experts(hidden_states, w1, w2, topk_weights, topk_ids, inplace=inplace, **options)


def fused_moe(
    hidden_states: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    inplace: bool = False,
    **options: Any,
) -> Tensor:
    return vllm.fused_moe(hidden_states, w1, w2, gating_output, topk, renormalize, inplace=inplace, **options)


def fused_marlin_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    g_idx1: Tensor | None = None,
    g_idx2: Tensor | None = None,
    sort_indices1: Tensor | None = None,
    sort_indices2: Tensor | None = None,
    w1_zeros: Tensor | None = None,
    w2_zeros: Tensor | None = None,
    num_bits: int = 8,
    is_k_full: bool = True,
) -> Tensor:
    """`gating_output` and `is_k_full` change no result: `g_idx` tells whether groups are whole."""
    if num_bits not in (4, 8):
        raise ValueError(f"num_bits must be 4 or 8, but is {num_bits}")
    type_id = vllm.scalar_type_id(num_bits, w1_zeros is not None and w1_zeros.numel() > 0)
    arguments = hidden_states, w1, w2, None, None, w1_scale, w2_scale, topk_weights, topk_ids, type_id
    return vllm.fused_marlin_moe(
        *arguments,
        g_idx1=g_idx1,
        g_idx2=g_idx2,
        sort_indices1=sort_indices1,
        sort_indices2=sort_indices2,
        w1_zeros=w1_zeros,
        w2_zeros=w2_zeros,
    )
