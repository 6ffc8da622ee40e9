"""`from_pretrained`: opens any checkpoint that we read, and has transformers load it around our packed weights."""

import copy
import json
import os
from typing import Any

import torch
import transformers

from ..checkpoints import Checkpoint
from ..checkpoints.files import HUB_OPTIONS
from ..checkpoints.foreign import refusal
from ..checkpoints.readers import check_method
from ..checkpoints.settings import first
from .caching import parse_budget
from .forward import NAME
from .llama4 import route_llama4
from .matching import Matching, check_shape
from .preparation import prepare
from .quantizer import MoeOpsConfig
from .vacating import Request

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_AUTO_CLASSES = ("MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_MAPPING")


def from_pretrained(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    batch_invariant: bool = False,
    expert_cache: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """A transformers model, from a folder or a Hub id, whose experts run on moe_ops. Quantised weights stay packed.

    `quantize` is a format for the experts of an unquantised checkpoint, which are quantised one layer at a time.
    With `expert_cache`, a size such as "8GiB", the routed experts stay in host memory behind a cache of that size.
    `kwargs` go to transformers' `from_pretrained`: `dtype`, `device_map`, `revision` and so on.
    """
    if kwargs.get("gguf_file") is not None:
        raise refusal(kwargs["gguf_file"], "GGUF")
    if isinstance(kwargs.get("quantization_config"), MoeOpsConfig) and quantize is None:
        quantize = kwargs.pop("quantization_config").format
    budget = None if expert_cache is None else parse_budget(expert_cache, kwargs)
    packing = MoeOpsConfig(quantize)
    checkpoint = Checkpoint(source, **{name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs})
    check_method(checkpoint)
    _check_arguments(checkpoint, quantize, kwargs)
    wants_report = kwargs.pop("output_loading_info", False)
    model_class, kwargs = _configure(checkpoint, kwargs)
    state: dict[str, Any] = {}
    may_differ = kwargs.get("ignore_mismatched_sizes", False)
    request = Request(checkpoint, kwargs.get("key_mapping"), may_differ, budget, batch_invariant, state)
    kwargs["ignore_mismatched_sizes"] = True  # its own error names no tensor
    is_packed = bool(quantize or checkpoint.settings)
    try:
        reads_experts = (
            is_packed or budget is not None or not _suits_transformers(request, model_class, kwargs["config"])
        )
        if reads_experts:
            vars(packing)["request"] = request
            kwargs["quantization_config"] = packing
        else:
            state |= {key: checkpoint.slice(key) for key in checkpoint.keys}
            checkpoint.release()
        model, report = model_class.from_pretrained(None, state_dict=state, output_loading_info=True, **kwargs)
    except KeyError as error:  # it looks up names, such as the activation's, without checking them
        if f": {json.dumps(str(error.args[0]))}" not in json.dumps(checkpoint.config):
            raise
        raise ValueError(f"config.json gives the name {error}, which transformers does not have") from error
    finally:
        state.clear()
    if report["missing_keys"]:
        raise ValueError(f"{source} has no tensor {', '.join(sorted(report['missing_keys'])[:5])}")
    for name, found, wanted in () if may_differ else sorted(report["mismatched_keys"]):
        check_shape(name, found, {name: wanted})
    model.name_or_path = model.config.name_or_path = str(source)
    model._origin = checkpoint.origin()  # from where `export` copies the tokenizer
    if not is_packed and reads_experts:
        del model.config.quantization_config, model.hf_quantizer, model.quantization_method  # it only read the experts
    elif not is_packed:
        route_llama4(model)
        prepare(model, batch_invariant=batch_invariant)
    return (model, report) if wants_report else model


def _suits_transformers(request: Request, model_class: Any, config: Any) -> bool:
    """Whether transformers can load an unquantised checkpoint's experts. It stacks whatever it finds, so we check."""
    checkpoint = request.checkpoint
    with torch.device("meta"):
        skeleton = model_class(copy.deepcopy(config))
    route_llama4(skeleton)
    matching = Matching(skeleton, checkpoint, request.key_mapping)
    if request.may_differ:
        return True
    matching.check_size()
    layers = matching.layers(are_required=False)
    for linear, _ in matching.other_linears(layers):
        linear.read("cpu")  # which refuses it, since no settings say how it is quantised
    for name, layer in layers.items():
        layer.check_dense(matching.experts[name].has_bias)
    return all(matching.is_read_by_transformers(name, layer) for name, layer in layers.items())


def _check_arguments(checkpoint: Checkpoint, quantize: str | None, kwargs: dict[str, Any]) -> None:
    if quantize is not None and checkpoint.settings:
        raise ValueError(f"quantize cannot be {quantize!r}: {checkpoint.source} is quantised already")
    if kwargs.setdefault("experts_implementation", NAME) != NAME:
        raise ValueError(f"experts_implementation must be {NAME!r}: for another, use transformers' from_pretrained")
    if kwargs.get("quantization_config") is not None:
        raise ValueError("quantization_config cannot be given: use quantize")
    for name in ("distributed_config", "tp_plan", "tp_size", "device_mesh"):
        if kwargs.get(name) is not None and (quantize is not None or checkpoint.settings):
            raise ValueError(f"{name} cannot shard packed experts: Experts.from_pretrained reads one rank's share")


def _configure(checkpoint: Checkpoint, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's class, and `kwargs` with its configs. We parse those, since a byte-order mark stops transformers."""
    config_class = _find_config_class(checkpoint.config)
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None)
    config = kwargs.pop("config", None)
    if config is None:
        fields = _without_storage(config_class._decode_special_floats(checkpoint.config))
        fields["model_type"] = config_class.model_type
        try:
            config, kwargs = config_class.from_dict(fields, return_unused_kwargs=True, **kwargs)
        except Exception as error:  # its validators raise types of their own
            raise ValueError(f"config.json does not describe a {config_class.model_type} model: {error}") from error
    elif getattr(config, "quantization_config", None):
        raise ValueError("config must not have a quantization_config: the checkpoint's own is read")
    if generation := checkpoint.read_json("generation_config.json"):
        kwargs.setdefault("generation_config", transformers.GenerationConfig.from_dict(generation))
    if dtype in (None, "auto"):
        on_disk = (_FLOATS.get(checkpoint.slice(key).get_dtype()) for key in checkpoint.keys if "embed" in key)
        dtype = config.dtype or first(checkpoint.text_config, "dtype") or next(filter(None, on_disk), torch.bfloat16)
    return _find_model_class(config), {**kwargs, "config": config, "dtype": dtype, "experts_implementation": NAME}


def _without_storage(fields: dict[str, Any]) -> dict[str, Any]:
    """A config, without what it says of how the weights are stored."""
    return {
        key: _without_storage(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in ("quantization_config", "compression_config", "transformers_weights")
    }


def _find_config_class(fields: dict[str, Any]) -> Any:
    """A model such as Kimi K2 has a type of its own, but names an architecture that transformers has."""
    model_type = fields.get("model_type")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    model_class = _named_class(fields.get("architectures"))
    if model_class is None:
        raise ValueError(
            f"config.json gives the model_type {model_type!r} and the architectures {fields.get('architectures')}, "
            "and transformers has neither"
        )
    return model_class.config_class


def _find_model_class(config: Any) -> Any:
    mappings = (getattr(transformers, name) for name in _AUTO_CLASSES)
    by_config = (mapping[type(config)] for mapping in mappings if type(config) in mapping)
    model_class = _named_class(config.architectures) or next(by_config, None)
    if model_class is None:
        raise ValueError(f"transformers has no model for config.json's architectures, {config.architectures}")
    return model_class


def _named_class(architectures: Any) -> Any:
    named = (
        getattr(transformers, str(architectures[0]), None)
        if isinstance(architectures, list) and architectures
        else None
    )
    return named if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel) else None
