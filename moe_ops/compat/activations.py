"""vLLM's activations: by name and configuration, or as the caller's own function."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from torch import Tensor

from ..contract import Weight, ops
from ..functional import combine, sort_tokens
from .integers import describe

_NAMES = {name: name for name in ("silu", "gelu", "gelu_tanh", "swigluoai")}
_NAMES |= {"gelu_pytorch_tanh": "gelu_tanh", "relu2_no_mul": "relu2"}


def activation_options(activation: str | Enum, is_act_and_mul: bool = True, config: Any = None) -> dict[str, Any]:
    """The options of `fused_experts`. As in vLLM, only silu and swigluoai_uninterleave read `config`."""
    name = activation.value if isinstance(activation, Enum) else activation
    if not is_act_and_mul:
        name = name.removesuffix("_no_mul") + "_no_mul"
    limit = None if config is None else config.clamp_limit
    if limit is not None and name == "silu":
        return {"activation": "swiglu_clamped", "swiglu_limit": limit}
    if limit is not None and name == "swigluoai_uninterleave":
        if config.beta == 1:
            return {
                "activation": "swigluoai",
                "interleaved": False,
                "swiglu_alpha": config.alpha,
                "swiglu_limit": limit,
            }
        if config.beta == 0 and config.alpha == 1:
            return {"activation": "swiglu_clamped", "swiglu_limit": limit}
        raise ValueError(f"activation_config cannot be honoured with alpha {config.alpha} and beta {config.beta}")
    if name not in _NAMES:
        raise ValueError(f"activation must be one of {', '.join(_NAMES)}, but is {name!r}")
    return {"activation": _NAMES[name]}


def run_with_own_activation(
    x: Tensor,
    w1: Weight,
    w2: Weight,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    weight_on_input: bool,
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    """The layer as two grouped GEMMs. `activate` gets a row for each token-expert pair, in the order of `ids`."""
    order, places, offsets = sort_tokens(ids, w1.values.shape[0], expert_map)

    def gemm(pairs: Tensor, w: Weight) -> Tensor:
        return ops.grouped_mm.default(pairs, w.values, offsets, order, w.bias, top_k=1, **describe("w", w))

    ones = weights.new_ones(weights.shape)
    before, after = (weights, ones) if weight_on_input else (ones, weights)
    gate_up = gemm((x[:, None] * before[..., None]).to(x.dtype).flatten(0, 1), w1)
    h = activate(combine(gate_up, places.view(-1, 1), ones.view(-1, 1)))
    return combine(gemm(h, w2), places, after)
