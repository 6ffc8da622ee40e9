"""vLLM's functions. Its releases order the optional arguments differently, so those go by keyword here."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .. import functional
from ..contract import ACTIVATIONS, FLOATS, check_optional, check_tensor, check_tokens
from ..functional import AnyWeight, route
from . import marlin, wna16
from .activations import activation_options, run_with_own_activation
from .flags import FLAGS, Projection, Scheme, translate
from .integers import describe, narrow_to_used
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
        quantization = {name: getattr(quant_config, name) for name in (*FLAGS, *_IN_CONFIG)}
        quantization["per_channel_quant"] = quant_config.per_act_token_quant
    options = activation_options(activation, is_act_and_mul)
    interleaved = ACTIVATIONS[options["activation"]].interleaved
    first, second = _translate(w1, w2, topk_ids, expert_map, interleaved, **quantization)
    if first.permutes_inputs:
        check_tensor("hidden_states", hidden_states, ("tokens", 2 * w1.shape[2]), FLOATS, w1.device)
    return functional.fused_experts(
        wna16.permute_inputs(hidden_states) if first.permutes_inputs else hidden_states,
        first.weight,
        second.weight,
        topk_weights,
        topk_ids,
        out=hidden_states if inplace else None,
        apply_router_weight_on_input=apply_router_weight_on_input,
        global_num_experts=global_num_experts,
        expert_map=expert_map,
        **options,
        **first.options,
        **second.options,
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
    activation_func: Callable[..., Any] | None = None,
    activation_config: Any = None,
    moe_sum: Callable[..., Tensor | None] | None = None,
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
    """For integer weights, which are converted on every call: `from_marlin` does that once.

    The last five named arguments change no result; `g_idx` tells whether groups are whole.
    """
    _refuse(**others)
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
    out = hidden_states if inplace else output
    check_tokens(hidden_states, topk_weights, topk_ids)
    experts = w1.shape[0]
    known = (w1 if expert_map is None else expert_map).shape[0]
    if w2.shape[0] != experts:
        raise ValueError(f"w2 must have the {experts} experts of w1, but has {w2.shape[0]}")
    if global_num_experts not in (-1, known):
        raise ValueError(f"global_num_experts is {global_num_experts}, but the ids can name {known} experts")

    used, ids, used_map = narrow_to_used(topk_ids, expert_map, experts)
    first = marlin.read_marlin("w1", w1, w1_scale, w1_zeros, g_idx1, sort_indices1, bits, used)
    second = marlin.read_marlin("w2", w2, w2_scale, w2_zeros, g_idx2, sort_indices2, bits, used)
    check_optional("bias1", bias1, (experts, first.values.shape[1]), FLOATS, w1.device)
    check_optional("bias2", bias2, (experts, second.values.shape[1]), FLOATS, w1.device)
    first = first._replace(bias=None if bias1 is None else marlin_permute_bias(bias1[used]))
    second = second._replace(bias=None if bias2 is None else marlin_permute_bias(bias2[used]))

    x, weights = hidden_states, topk_weights
    if not (mul_topk_weights_in_gemm2 or apply_router_weight_on_input):
        weights = torch.ones_like(weights)
    if moe_sum is not None:  # it adds up the pairs' results itself, so each pair runs as a token
        x = x.repeat_interleave(ids.shape[1], 0)
        weights = weights.reshape(-1, 1)
        ids = ids.reshape(-1, 1)

    if activation_func is None:
        options = activation_options(activation, config=activation_config)
        options.update(describe("w1", first), w1_bias=first.bias, expert_map=used_map)
        options.update(describe("w2", second), w2_bias=second.bias)
        options["apply_router_weight_on_input"] = apply_router_weight_on_input
        result = functional.fused_experts(x, first.values, second.values, weights, ids, **options)
    else:

        def activate(gate_up: Tensor) -> Tensor:
            h = gate_up.new_zeros(gate_up.shape[0], w2.shape[1] * 16)
            activation_func(activation, h, gate_up, topk_ids=topk_ids, expert_map=expert_map)
            return h

        routing = weights, ids, used_map, apply_router_weight_on_input
        result = run_with_own_activation(x, first, second, *routing, activate)

    check_optional("output", out, hidden_states.shape, (hidden_states.dtype,), hidden_states.device)
    if moe_sum is None:
        return result if out is None else out.copy_(result)
    out = torch.empty_like(hidden_states) if out is None else out
    summed = moe_sum(result.unflatten(0, topk_ids.shape), out, topk_ids, expert_map)
    return out if summed is None else summed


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
    topk_ids: Tensor,
    expert_map: Tensor | None,
    interleaved: bool,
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
    per_out_ch_quant: bool | None = None,  # the scales' shapes tell
    **others: Any,
) -> tuple[Projection, Projection]:
    flags = [name for name in FLAGS if others.pop(name, False)]
    _refuse(**others)
    if len(flags) > 1:
        raise ValueError(f"{' and '.join(flags)} cannot be set together")
    scheme = Scheme(flags[0] if flags else None, block_shape, per_channel_quant, topk_ids, expert_map)
    first = translate("w1", w1, w1_scale, w1_zp, a1_scale, scheme, interleaved)
    second = translate("w2", w2, w2_scale, w2_zp, a2_scale, scheme)
    first.options["w1_bias"] = w1_bias
    second.options["w2_bias"] = w2_bias
    return first, second


def _refuse(**options: Any) -> None:
    """Callers pass every option that their release has. One that is switched off asks for nothing."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} cannot be honoured by moe_ops")
