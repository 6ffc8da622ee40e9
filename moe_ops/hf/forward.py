"""The forward of transformers' experts modules, which stay as they are and lend us their weights and their gate."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.moe import _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from ..contract import ops
from ..functional import combine, sort_tokens, unwrap

NAME = "moe_ops"

_GATED = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Under expert parallelism, another rank's slot has the id `num_experts`, which the operators skip."""
    gate = fused_gate(module)
    if gate is None or getattr(module, "has_post_expert_norm", False):
        return _forward_in_parts(module, hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)
    return forward_fused(module, hidden_states, top_k_index, top_k_weights, gate)


def forward_fused(module: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor, options: dict[str, Any]) -> Tensor:
    up, down = projections(module)
    w1, w2 = _weight(module, up, "w1", options), _weight(module, down, "w2", options)
    x = _as_input(hidden_states, w1)
    return ops.fused_experts.default(x, w1, w2, weights, ids, **options).to(hidden_states.dtype)


def projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def fused_gate(module: Any) -> dict[str, Any] | None:
    """The options that make `fused_experts` compute the module's gate. That is any Python, so most are unknown."""
    act_fn = getattr(module, "act_fn", None)
    if not module.has_gate:
        return {"activation": "relu2"} if type(act_fn) is activations.ReLUSquaredActivation else None
    # Asked of the class: under torch.compile, getattr with a default finds no __func__ on a bound method.
    gate = None if "_apply_gate" in module.__dict__ else type(module)._apply_gate
    if gate is GptOssExperts._apply_gate:
        return {"activation": "swigluoai", "swiglu_alpha": module.alpha, "swiglu_limit": module.limit}
    if gate is FP8Experts._apply_gate:
        if any(getattr(module, name, None) is not None for name in ("swiglu_alpha", "limit", "gate_softcap")):
            return None
    elif gate is not _default_apply_gate:
        return None
    name = "silu" if act_fn is nn.functional.silu else _GATED.get(type(act_fn))
    return None if name is None else {"activation": name}


def _forward_in_parts(module: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    up, down = projections(module)
    first: dict[str, Any] = {}
    second: dict[str, Any] = {}
    w1, w2 = _weight(module, up, "w", first), _weight(module, down, "w", second)
    order, places, offsets = sort_tokens(ids, len(w1))
    h = ops.grouped_mm.default(_as_input(hidden_states, w1), w1, offsets, order, top_k=ids.shape[1], **first)
    h = module._apply_gate(h) if module.has_gate else module.act_fn(h)
    y = ops.grouped_mm.default(_as_input(h, w2), w2, offsets, **second)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, ids.flatten()[order].clamp(0, len(w1) - 1))
    return combine(y, places, weights)


def _as_input(x: Tensor, values: Tensor) -> Tensor:
    """Like transformers' own products, follow dense weights whose dtype differs from the activations'."""
    is_dense = values.is_floating_point() and values.element_size() > 1
    return x.to(values.dtype) if is_dense and not torch.is_autocast_enabled(x.device.type) else x


def _weight(module: Any, projection: str, name: str, options: dict[str, Any]) -> Tensor:
    """Return a projection's values, and add the operator arguments that describe them to `options`."""
    weight = getattr(module, projection)
    if module.has_bias:
        options[f"{name}_bias"] = getattr(module, f"{projection}_bias")
    if not isinstance(weight, Tensor):
        return unwrap(name, weight, options)
    if isinstance(module, FP8Experts) and weight.element_size() == 1:
        _describe_fp8(module, projection, name, options)
        return weight.detach()
    return weight.mT if module.is_transposed else weight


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
