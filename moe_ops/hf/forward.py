"""The forward of transformers' experts modules, which stay as they are and lend us their weights and their gate."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import FP8Experts

from ..contract import LoRA, ops
from ..functional import combine, grouped_mm, lora_experts, sort_tokens, suit_chunks_to_training, unwrap
from ..quant import QuantizedWeight
from .gates import fused_gate
from .layout import projections, settle

NAME = "moe_ops"


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, loras: dict[str, LoRA] | None = None
) -> Tensor:
    """Under expert parallelism, another rank's slot has the id `num_experts`, which the operators skip.

    `loras` come from the wrappers of `lora.py`, by the name of the weight.
    """
    options = expert_options(module)
    if options is None:
        return _forward_in_parts(module, hidden_states, top_k_index, top_k_weights, loras).to(hidden_states.dtype)
    up, down = projections(module)
    if "cached" in module._modules:
        weight = module.cached.w1
        x = _as_input(hidden_states, weight) if isinstance(weight, Tensor) else hidden_states
        return module.cached(x, top_k_weights, top_k_index, **options).to(hidden_states.dtype)
    if loras:
        base = _whole_weight(module, up, "w1", options), _whole_weight(module, down, "w2", options)
        x = _as_input(hidden_states, base[0]) if isinstance(base[0], Tensor) else hidden_states
        out = lora_experts(x, *base, top_k_weights, top_k_index, loras.get(up), loras.get(down), **options)
        return out.to(hidden_states.dtype)
    w1 = _weight(module, up, "w1", options)
    w2 = _weight(module, down, "w2", options)
    x = _as_input(hidden_states, w1)
    suit_chunks_to_training(x, options)
    return ops.fused_experts.default(x, w1, w2, top_k_weights, top_k_index, **options).to(hidden_states.dtype)


def expert_options(module: Any) -> dict[str, Any] | None:
    """The operators' options for an experts module, or None if no fused operator computes it."""
    options = fused_gate(module)
    if options is None or getattr(module, "has_post_expert_norm", False):
        return None
    if getattr(module, "weights_input", False):
        options["apply_router_weight_on_input"] = True
    if module.__dict__.get("batch_invariant"):
        options["batch_invariant"] = True
    return options


def held_weight(module: Any, projection: str, name: str, options: dict[str, Any]) -> Any:
    """Return a projection as [experts, outputs, inputs], and add its bias to `options`."""
    weight = getattr(module, projection)
    config = module.__dict__.get("config")
    if isinstance(weight, Tensor) and config is not None and "quantization_config" in config.__dict__:
        _refuse_if_misread(config.quantization_config)
    if module.has_bias:
        options[f"{name}_bias"] = getattr(module, f"{projection}_bias")
    if isinstance(weight, Tensor) and not isinstance(module, FP8Experts) and module.is_transposed:
        settle(module, weight)
        return weight.mT
    return weight


def _refuse_if_misread(settings: Any) -> None:
    """For these methods, transformers' own loader leaves the experts random or wrongly scaled, and does not raise."""
    method = getattr(settings, "quant_method", None)
    layout = getattr(getattr(settings, "quantization_config", None), "format", None)
    if method in ("awq", "gptq", "auto-round") or layout == "nvfp4-pack-quantized":
        raise ValueError("transformers cannot read this checkpoint's experts: load it with moe_ops.hf.from_pretrained")


def _forward_in_parts(
    module: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor, loras: dict[str, LoRA] | None
) -> Tensor:
    up, down = projections(module)
    first: dict[str, Any] = {"batch_invariant": module.__dict__.get("batch_invariant", False)}
    second = first.copy()
    w1, w2 = _weight(module, up, "w", first), _weight(module, down, "w", second)
    order, places, offsets = sort_tokens(ids, len(w1))
    h = ops.grouped_mm.default(_as_input(hidden_states, w1), w1, offsets, order, top_k=ids.shape[1], **first)
    if loras and up in loras:
        h = h + _low_rank(hidden_states.to(h.dtype), loras[up], offsets, order, ids.shape[1])
    h = module._apply_gate(h) if module.has_gate else module.act_fn(h)
    y = ops.grouped_mm.default(_as_input(h, w2), w2, offsets, **second)
    if loras and down in loras:
        y = y + _low_rank(h.to(y.dtype), loras[down], offsets, None, 1)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, ids.flatten()[order].clamp(0, len(w1) - 1))
    return combine(y, places, weights)


def _low_rank(x: Tensor, lora: LoRA, offsets: Tensor, order: Tensor | None, top_k: int) -> Tensor:
    low = grouped_mm(x, lora.a.to(x.dtype), offsets, order, top_k, batch_invariant=True)
    return grouped_mm(low * lora.scale, lora.b.to(x.dtype).contiguous(), offsets, batch_invariant=True)


def _whole_weight(module: Any, projection: str, name: str, options: dict[str, Any]) -> Any:
    """Like `held_weight`, but transformers' FP8 weights come with their scales, as a `QuantizedWeight`."""
    weight = held_weight(module, projection, name, options)
    if not isinstance(weight, Tensor) or weight.element_size() > 1:
        return weight
    found: dict[str, Any] = {}
    _describe_fp8(module, projection, "w", found)
    return QuantizedWeight(
        found["w_format"], weight.shape[2], weight, found["w_scale"], input_scale=found.get("a_scale")
    )


def _as_input(x: Tensor, values: Tensor) -> Tensor:
    """Like transformers' own products, follow dense weights whose dtype differs from the activations'."""
    is_dense = values.is_floating_point() and values.element_size() > 1
    return x.to(values.dtype) if is_dense and not torch.is_autocast_enabled(x.device.type) else x


def _weight(module: Any, projection: str, name: str, options: dict[str, Any]) -> Tensor:
    """Return a projection's values, and add the operator arguments that describe them to `options`."""
    weight = held_weight(module, projection, name, options)
    if not isinstance(weight, Tensor):
        return unwrap(name, weight, options)
    if isinstance(module, FP8Experts) and weight.element_size() == 1:
        _describe_fp8(module, projection, name, options)
        return weight.detach()
    return weight


def _describe_fp8(module: Any, projection: str, name: str, options: dict[str, Any]) -> None:
    weight, scale = getattr(module, projection), getattr(module, f"{projection}_scale_inv").detach()
    rows, block = weight.shape[1], module.block_size
    # transformers stacks the gate's blocks on the up's, and nothing records a short block at their seam.
    if weight.dtype != torch.float8_e4m3fn or (block and projection == "gate_up_proj" and rows % (2 * block[0])):
        raise ValueError(
            f"{projection} is {weight.dtype} {list(weight.shape)} with blocks of {block}, which must be packed "
            "before it can run: load the model with moe_ops.hf.from_pretrained"
        )
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    if block:
        format, scheme = f"fp8-b{block[0]}x{block[1]}", "group"
    else:
        scale = scale.reshape(len(weight), 1, -1)
        format, scheme, scale = "fp8", "token", scale.repeat_interleave(rows // scale.shape[2], 2)
    if module.activation_scheme == "static":
        scheme = "static"
        options[f"a{name[1:]}_scale"] = getattr(module, f"{projection}_activation_scale").detach().amax().float()
    options[f"{name}_format"], options[f"{name}_scale"] = f"{format}-{scheme}", scale
