"""What a model's config.json says of its experts, under the names that the model families give it."""

from typing import Any

from .files import first

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_SYNONYMS = {"swish": "silu", "gelu_python": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def activation_name(config: dict[str, Any]) -> str:
    """As `fused_experts` names it, or as the config does if it has no such activation."""
    if config.get("model_type") in ("gpt_oss", "openai_privacy_filter") or config.get("swiglu_alpha") is not None:
        return "swigluoai"
    name = str(first(config, "mlp_hidden_act", "hidden_activation", "hidden_act", default="silu"))
    return _SYNONYMS.get(name, name)
