"""`Experts.from_pretrained`: a layer's weights, with the activation that the model's config gives."""

import os
from collections.abc import Sequence
from typing import Any

from ..contract import ACTIVATIONS
from .config import activation_name
from .files import HUB_OPTIONS, Checkpoint
from .layer import Layer, Weights
from .stack import Device


def read_experts(
    source: str | os.PathLike[str],
    prefix: str,
    experts: Sequence[int] | None,
    tensor_parallel: tuple[int, int],
    device: Device,
    options: dict[str, Any],
) -> tuple[Weights, dict[str, Any]]:
    checkpoint = Checkpoint(source, **{name: options.pop(name) for name in HUB_OPTIONS if name in options})
    config = checkpoint.text_config
    options = {**({} if "activation" in options else _activation(config)), **options}
    if str(config.get("model_type")).startswith("llama4"):
        options.setdefault("apply_router_weight_on_input", True)
    layer = Layer(checkpoint, prefix, is_gated=options["activation"] != "relu2")
    is_gpt_oss = config.get("model_type") == "gpt_oss"
    interleaved = layer.is_fused and options.pop("interleaved", is_gpt_oss)
    if interleaved != (options["activation"] == "swigluoai"):
        options["interleaved"] = interleaved
    weights = layer.read(experts, tensor_parallel, interleaved=interleaved, needs_bias=is_gpt_oss, device=device)
    return weights, options


def _activation(config: dict[str, Any]) -> dict[str, Any]:
    name = activation_name(config)
    if name == "swigluoai":
        given = {key: float(config[key]) for key in ("swiglu_alpha", "swiglu_limit") if config.get(key) is not None}
        return {"activation": name, **given}
    clamp = next((key for key in ("swiglu_limit", "swiglu_limits", "mlp_gate_softcap") if config.get(key)), None)
    if clamp or name not in ACTIVATIONS:
        raise ValueError(
            f"config.json gives the activation {name!r}{f' with {clamp}' if clamp else ''}, which fused_experts "
            "does not have: pass activation=, or use moe_ops.hf.from_pretrained, which runs the model's own"
        )
    return {"activation": name}
