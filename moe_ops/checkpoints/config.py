"""What a model's config.json says of its experts, and what the model's family implies without saying it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..contract import ACTIVATIONS
from .settings import first

Config = dict[str, Any]

TOP_KS = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")

# Far above any real model, and low enough that nothing is slow to fail.
MAX_EXPERTS = 1 << 14
MAX_LAYERS = 1 << 10
_LIMITS = (
    (re.compile("|".join(EXPERT_COUNTS)), MAX_EXPERTS),
    (re.compile(r"(num|n)_(\w+_)?layers?|depth"), MAX_LAYERS),
)

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function", "activation")
_LIMIT_LISTS = ("swiglu_limits", "expert_swiglu_limit_list")
_SYNONYMS = {
    "swish": "silu",
    "swiglu": "silu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# Keys that would change what an expert computes, in a model that this file does not know.
_OF_OTHER_PARTS = "share|rout(er|ing)|scor(e|ing)|topk|aux|loss|attn|attention|dense|dropout|checkpoint|_factor$"
_BEARS_ON_ACTIVATION = re.compile(
    rf"^(?!.*({_OF_OTHER_PARTS}))"
    r"((?=.*(expert|moe|glu|mlp|ffn)).*(limit|clamp|clip|cap$|alpha|beta|_act$|activation)|activation_|hidden_act_)"
)
_BEARS_ON_OUTPUT = re.compile(r"(post_expert|expert_(out|output|post))_(norm|scale)$")


class Family(NamedTuple):
    activation: str | None = None  # what its code applies, whatever the config gives
    defaults: Config | None = None  # of its config class
    limited: str = ""  # the activation that SiLU becomes in a layer that has a limit
    has_bias: bool = False
    is_transposed: bool = False  # its module holds dense stacks as [E, K, N]
    weights_inputs: bool = False  # the router's weight multiplies an expert's input
    obstacle: str = ""  # why `Experts` cannot compute its layer


_CLAMPED = Family(defaults={"swiglu_limit": 10.0}, limited="swiglu_clamped")
_CAPPED = Family(limited="swiglu_capped")
_NORMALISED = Family(obstacle="a norm follows each expert")
_GEMMA = Family(defaults={"hidden_activation": "gelu_pytorch_tanh"})

# By the start of model_type.
_FAMILIES = {
    "aria": Family("silu", is_transposed=True),
    "bailing_hybrid": _CAPPED,
    "deepseek_v4": _CLAMPED,
    "diffusion_gemma": _GEMMA,
    "ergo": _NORMALISED,
    "gemma4": _GEMMA,
    "glm5_next": _CLAMPED,
    "gpt_oss": Family("swigluoai", has_bias=True, is_transposed=True),
    "hy_v4": _CLAMPED,
    "inkling2": Family(defaults={"mlp_gate_softcap": 4.0}),
    "lfm2_moe": Family("silu"),
    "llama4": Family(is_transposed=True, weights_inputs=True),
    "minimax_m3": Family("swigluoai"),
    "muse_spark": _NORMALISED,
    "nemotron_h": Family(defaults={"mlp_hidden_act": "relu2"}),
    "openai_privacy_filter": Family("swigluoai", has_bias=True, is_transposed=True),
    "step3p": _CAPPED,
}


def check_limits(config: Config) -> None:
    for _, section in _sections(config):
        for key, value in section.items():
            for pattern, limit in _LIMITS:
                counts = value if isinstance(value, list) else [value]
                if pattern.fullmatch(key) and any(isinstance(count, int | float) and count > limit for count in counts):
                    raise ValueError(f"in config.json, {key} is {value}, which is past the limit of {limit}")


def experts_config(config: Config, prefix: str = "") -> Config:
    """The part of a nested config that describes the experts under `prefix`, over the parts that enclose it.

    `model_types` lists the types of all those parts, from the innermost.
    """
    for key in _TEXT_SECTIONS:
        if not isinstance(config.get(key) or {}, dict):
            raise ValueError(f"config.json is damaged: {key} must be a JSON object, but is {config[key]!r}")

    def rank(item: tuple[tuple[str, ...], Config]) -> tuple[bool, int, bool, int]:
        path, section = item
        named = sum(key.removesuffix("_config") in re.split(r"[._]", prefix) for key in path)
        return bool(first(section, *EXPERT_COUNTS)), named, all(key in _TEXT_SECTIONS for key in path), len(path)

    path, _ = max(_sections(config), key=rank)
    parts = [config]
    for key in path:
        parts.append(parts[-1][key])
    merged: Config = {}
    for part in parts:
        merged |= {name: value for name, value in part.items() if value is not None or name not in merged}
    model_types = [str(part.get("model_type")) for part in reversed(parts)]
    return _with_own_limit(merged, prefix) | {"model_types": model_types}


def family_of(config: Config) -> Family:
    model_types = config.get("model_types") or [str(config.get("model_type"))]
    return next((f for name in model_types for start, f in _FAMILIES.items() if name.startswith(start)), Family())


def activation_name(config: Config) -> str:
    """As `fused_experts` names it, or as the config does if it has no such activation."""
    family = family_of(config)
    if family.activation is not None:
        return family.activation
    if config.get("swiglu_alpha") is not None:
        return "swigluoai"
    name = str(first((family.defaults or {}) | config, *_ACTIVATION_KEYS, default="silu")).lower()
    name = _SYNONYMS.get(name, name)
    has_limit = ((family.defaults or {}) | config).get("swiglu_limit")
    return family.limited if name == "silu" and family.limited and has_limit else name


def experts_options(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The options that make `Experts` compute the model's layer. Those that the caller has `given` count first."""
    family = family_of(config)
    config = (family.defaults or {}) | config
    obstacle = family.obstacle or next((f"{k} is set" for k in config if config[k] and _BEARS_ON_OUTPUT.search(k)), "")
    if obstacle:
        raise ValueError(
            f"going by config.json, {obstacle}, and Experts cannot compute that: "
            "use moe_ops.hf.from_pretrained, which runs the model's own code"
        )
    weights_inputs = family.weights_inputs or first(config, "apply_router_weight_on_input", "score_before_experts")
    options: dict[str, Any] = {"apply_router_weight_on_input": True} if weights_inputs else {}
    name = activation_name(config)
    parameters = {"swigluoai": ("swiglu_alpha", "swiglu_limit"), family.limited: ("swiglu_limit",)}.get(name, ())
    if given.get("activation", name) == name:
        options |= {key: float(config[key]) for key in parameters if config.get(key) is not None}
    if "activation" not in given:
        understood = (*parameters, *_ACTIVATION_KEYS)
        others = [k for k in config if k not in understood and _BEARS_ON_ACTIVATION.search(k) and _is_on(config[k])]
        if others or name not in ACTIVATIONS:
            extras = [key for key in (*parameters, *others) if key in config]
            raise ValueError(
                f"config.json gives the activation {name!r}{' with ' if extras else ''}{' and '.join(extras)}, which "
                "fused_experts does not have: pass activation=, or use moe_ops.hf.from_pretrained, which runs the "
                "model's own"
            )
    return options | {"activation": name} | given


def _with_own_limit(config: Config, prefix: str) -> Config:
    """Where the config lists a limit for each layer, give that of the layer under `prefix` as swiglu_limit."""
    numbers = [int(part) for part in prefix.split(".") if part.isdecimal()]
    for key in _LIMIT_LISTS:
        limits = config.get(key)
        if numbers and isinstance(limits, list) and numbers[-1] < len(limits):
            return config | {key: None, "swiglu_limit": limits[numbers[-1]]}
    return config


def _is_on(value: Any) -> bool:
    return any(value) if isinstance(value, list) else bool(value)


def _sections(config: Config) -> Iterator[tuple[tuple[str, ...], Config]]:
    """The config and each one inside it, with the keys that lead there."""
    pending: list[tuple[tuple[str, ...], Config]] = [((), config)]
    while pending:
        path, section = pending.pop(0)
        yield path, section
        for key, value in section.items():
            if isinstance(value, dict) and key not in ("quantization_config", "compression_config"):
                pending.append(((*path, key), value))
