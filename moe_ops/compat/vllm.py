"""vLLM's functions. Its releases order the optional arguments differently, so those go by keyword here."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .. import functional
from ..functional import AnyWeight, route
from . import marlin
from .cache import converted
from .flags import translate
from .marlin import marlin_moe_permute_scales, moe_awq_to_marlin_zero_points
from .routing import moe_align_block_size

__all__ = [
    "awq_marlin_moe_repack",
    "fused_experts",
    "fused_marlin_moe",
    "fused_moe",
    "fused_topk",
    "gptq_marlin_moe_repack",
    "grouped_topk",
    "marlin_moe_permute_scales",
    "marlin_permute_bias",
    "moe_align_block_size",
    "moe_awq_to_marlin_zero_points",
    "scalar_type_id",
]

_ACTIVATIONS = {name: name for name in ("silu", "gelu", "gelu_tanh", "swigluoai")} | {"relu2_no_mul": "relu2"}
_FLAGS = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16")
_IN_CONFIG = ("w1_scale", "w2_scale", "w1_zp", "w2_zp", "a1_scale", "a2_scale", "block_shape", "w1_bias", "w2_bias")
_NOT_HONOURED = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "ocp_mx_scheme", "use_fp8_w8a16", "use_nvfp4_w4a16")


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    scoring_func: str = "softmax",
) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, ids, and `token_expert_indices`, which numbers the slots column by column."""
    weights, ids = grouped_topk(hidden_states, gating_output, topk, renormalize, scoring_func=scoring_func)
    tokens = ids.shape[0]
    slots = torch.arange(topk * tokens, dtype=torch.int32, device=ids.device).view(topk, tokens)
    return weights, ids.to(indices_type or torch.int32), slots.T.contiguous()


def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    *,
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if gating_output.shape[:1] != hidden_states.shape[:1]:
        raise ValueError(f"gating_output must have {len(hidden_states)} rows, but is {list(gating_output.shape)}")
    if bool(num_expert_group) != bool(topk_group):
        raise ValueError("num_expert_group and topk_group must be given together")
    options = scoring_func, renormalize, num_expert_group or 1, topk_group or 1, routed_scaling_factor
    weights, ids = route(gating_output, topk, e_score_correction_bias, *options)
    if is_padding is None:
        return weights, ids
    return weights.masked_fill(is_padding[:, None], 0), ids.masked_fill(is_padding[:, None], -1)


def fused_experts(
    hidden_states: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    inplace: bool = False,
    activation: str | Enum = "silu",
    is_act_and_mul: bool = True,
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    allow_deep_gemm: bool = False,
    allow_cutlass_block_scaled_grouped_gemm: bool = False,
    quant_config: Any = None,
    **quantization: Any,
) -> Tensor:
    """Takes a `FusedMoEQuantConfig`, or the flags and scales of older releases. `allow_*` change no result."""
    if quant_config is not None:
        if quantization:
            raise ValueError(f"{next(iter(quantization))} cannot be given beside quant_config")
        _refuse(**{name: getattr(quant_config, name, None) for name in _NOT_HONOURED})
        quantization = {name: getattr(quant_config, name) for name in (*_FLAGS, *_IN_CONFIG)}
        quantization["per_channel_quant"] = quant_config.per_act_token_quant
    w1, w2, options = _translate(w1, w2, **quantization)
    return functional.fused_experts(
        hidden_states,
        w1,
        w2,
        topk_weights,
        topk_ids,
        _activation(activation, is_act_and_mul),
        out=hidden_states if inplace else None,
        apply_router_weight_on_input=apply_router_weight_on_input,
        global_num_experts=global_num_experts,
        expert_map=expert_map,
        **options,
    )


def fused_moe(
    hidden_states: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    *,
    use_grouped_topk: bool = False,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    custom_routing_function: Callable[..., tuple[Tensor, Tensor]] | None = None,
    scoring_func: str | None = "softmax",
    e_score_correction_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Routing, and then `fused_experts` with `options`."""
    expert_map = options.get("expert_map")
    experts = (w1 if expert_map is None else expert_map).shape[0]
    if gating_output.shape[1:] != (experts,):
        raise ValueError(f"gating_output must score {experts} experts, but is {list(gating_output.shape)}")
    routing = hidden_states, gating_output, topk, renormalize
    if use_grouped_topk and not (num_expert_group and topk_group):
        raise ValueError("use_grouped_topk needs num_expert_group and topk_group")
    if custom_routing_function is not None and not use_grouped_topk:
        weights, ids = custom_routing_function(*routing)
    else:
        groups = (num_expert_group or 0, topk_group or 0) if use_grouped_topk else (0, 0)
        scoring = scoring_func or "softmax"
        weights, ids = grouped_topk(*routing, *groups, scoring, e_score_correction_bias=e_score_correction_bias)
    return fused_experts(hidden_states, w1, w2, weights, ids, **options)


def scalar_type_id(num_bits: int, has_zeros: bool) -> int:
    """The `id` of vLLM's `scalar_types.uint4` or `uint8`, or without zero points of `uint4b8` or `uint8b128`."""
    return num_bits << 8 | (0 if has_zeros else 1 << num_bits - 1) << 17 | 1 << 50


_MARLIN_TYPES = {scalar_type_id(bits, has_zeros): (bits, has_zeros) for bits in (4, 8) for has_zeros in (False, True)}


def fused_marlin_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    quant_type_id: int,
    *,
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    activation: str | Enum = "silu",
    expert_map: Tensor | None = None,
    g_idx1: Tensor | None = None,
    g_idx2: Tensor | None = None,
    sort_indices1: Tensor | None = None,
    sort_indices2: Tensor | None = None,
    w1_zeros: Tensor | None = None,
    w2_zeros: Tensor | None = None,
    output: Tensor | None = None,
    inplace: bool = False,
    mul_topk_weights_in_gemm2: bool = True,
    gating_output: Tensor | None = None,
    is_k_full: bool = True,
    workspace: Tensor | None = None,
    intermediate_cache13: Tensor | None = None,
    intermediate_cache2: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """For integer weights. The last five named arguments change no result; `g_idx` tells whether groups are whole."""
    _refuse(**others)
    if not mul_topk_weights_in_gemm2:
        raise ValueError("mul_topk_weights_in_gemm2=False cannot be honoured by moe_ops")
    if quant_type_id not in _MARLIN_TYPES:
        raise ValueError(
            f"quant_type_id must be that of uint4, uint4b8, uint8 or uint8b128, but is {quant_type_id}: "
            "load FP8 and FP4 experts with moe_ops.Experts.from_pretrained"
        )
    bits, has_zeros = _MARLIN_TYPES[quant_type_id]
    for name, zeros in (("w1_zeros", w1_zeros), ("w2_zeros", w2_zeros)):
        if has_zeros != (zeros is not None and zeros.numel() > 0):
            raise ValueError(f"{name} must be given for weights that have zero points, and only for those")
    if inplace and output is not None:
        raise ValueError("output cannot be given with inplace")
    return functional.fused_experts(
        hidden_states,
        converted(marlin.from_marlin, w1, w1_scale, w1_zeros, g_idx1, sort_indices1, bits, "w1"),
        converted(marlin.from_marlin, w2, w2_scale, w2_zeros, g_idx2, sort_indices2, bits, "w2"),
        topk_weights,
        topk_ids,
        _activation(activation),
        out=hidden_states if inplace else output,
        apply_router_weight_on_input=apply_router_weight_on_input,
        global_num_experts=global_num_experts,
        expert_map=expert_map,
        w1_bias=None if bias1 is None else converted(marlin_permute_bias, bias1),
        w2_bias=None if bias2 is None else converted(marlin_permute_bias, bias2),
    )


def gptq_marlin_moe_repack(
    b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int, *, perm: Tensor | None = None
) -> Tensor:
    return marlin.gptq_marlin_moe_repack(b_q_weight, perm, size_k, size_n, num_bits)


def awq_marlin_moe_repack(
    b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int, *, perm: Tensor | None = None
) -> Tensor:
    return marlin.awq_marlin_moe_repack(b_q_weight, perm, size_k, size_n, num_bits)


def marlin_permute_bias(s: Tensor) -> Tensor:
    return marlin.permute_scales(s)


def _translate(
    w1: AnyWeight,
    w2: AnyWeight,
    *,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    per_channel_quant: bool = False,
    **others: Any,
) -> tuple[AnyWeight, AnyWeight, dict[str, Any]]:
    flags = [name for name in _FLAGS if others.pop(name, False)]
    _refuse(**others)
    if len(flags) > 1:
        raise ValueError(f"{' and '.join(flags)} cannot be set together")
    scheme = flags[0] if flags else None, block_shape, per_channel_quant
    w1, first = translate("w1", w1, w1_scale, w1_zp, a1_scale, *scheme)
    w2, second = translate("w2", w2, w2_scale, w2_zp, a2_scale, *scheme)
    return w1, w2, {**first, **second, "w1_bias": w1_bias, "w2_bias": w2_bias}


def _activation(activation: str | Enum, is_act_and_mul: bool = True) -> str:
    name = (activation.value if isinstance(activation, Enum) else activation) + ("" if is_act_and_mul else "_no_mul")
    if name not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, but is {name!r}")
    return _ACTIVATIONS[name]


def _refuse(**options: Any) -> None:
    """Callers pass every option that their release has. One that is switched off asks for nothing."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} cannot be honoured by moe_ops")
