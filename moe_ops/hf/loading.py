"""`from_pretrained`: we read the experts and expand other quantised linears, and transformers loads the rest."""

import json
import math
import os
import statistics
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.utils import logging

from .. import quant
from ..checkpoints import Checkpoint, Layer, expand, find_layers, find_quantized_linears, read_linear
from ..checkpoints.files import HUB_OPTIONS, first
from ..checkpoints.linear import Stored
from .forward import NAME, projections
from .layout import find_experts
from .llama4 import route_llama4
from .preparation import prepare
from .quantizer import PackedConfig

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def from_pretrained(source: str | os.PathLike[str], quantize: str | None = None, **kwargs: Any) -> Any:
    """A transformers model, from a folder or a Hub id, whose experts run on moe_ops and stay packed.

    `quantize` is a format for the experts of an unquantised checkpoint, which are quantised one layer at a time.
    `kwargs` go to transformers' `from_pretrained`: `dtype`, `device_map`, `revision` and so on.
    """
    checkpoint = Checkpoint(source, **{name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs})
    _check_arguments(checkpoint, quantize, kwargs)
    wants_report = kwargs.pop("output_loading_info", False)
    model_class, kwargs = _configure(checkpoint, kwargs)
    layers = [Layer(checkpoint, prefix) for prefix in find_layers(checkpoint)]
    is_packed = bool(quantize or checkpoint.settings)
    if is_packed:
        kwargs["quantization_config"] = PackedConfig(_layer_bytes(layers, quantize))
    else:
        for layer in layers:
            layer.check_names()
    state = _state_dict(checkpoint, {key for layer in layers if is_packed for key in layer.keys})
    may_differ = kwargs.get("ignore_mismatched_sizes", False)
    kwargs["ignore_mismatched_sizes"] = True  # its own error names no tensor
    try:
        model, report = model_class.from_pretrained(None, state_dict=state, output_loading_info=True, **kwargs)
    except KeyError as error:  # it looks up names, such as the activation's, without checking them
        if f": {json.dumps(str(error.args[0]))}" not in json.dumps(checkpoint.config):
            raise
        raise ValueError(f"config.json gives the name {error}, which transformers does not have") from error
    del state
    if report["missing_keys"]:
        raise ValueError(f"{source} has no tensor {', '.join(sorted(report['missing_keys'])[:5])}")
    for name, found, wanted in () if may_differ else sorted(report["mismatched_keys"]):
        _check_shape(name, found, {name: wanted})
    model.name_or_path = model.config.name_or_path = str(source)
    route_llama4(model)
    if not find_experts(model):
        raise ValueError(f"{model_class.__name__} has no experts that take an experts_implementation")
    if is_packed:
        _load_experts(model, layers, quantize, kwargs.get("key_mapping"))
    prepare(model)
    return (model, report) if wants_report else model


class _Expanded:
    """A quantised linear's weight, in the guise of a safetensors slice: it is expanded when its turn comes."""

    def __init__(self, stored: Stored) -> None:
        self.linear = read_linear(stored)

    def __getitem__(self, index: Any) -> Tensor:
        return expand(self.linear)[index]

    def get_shape(self) -> list[int]:
        return list(self.linear.shape)

    def get_dtype(self) -> str:
        return "F32"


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
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"config.json gives the model_type {model_type!r}, which transformers does not have")
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None)
    config = kwargs.pop("config", None)
    if config is None:
        config_class: Any = transformers.CONFIG_MAPPING[model_type]
        fields = config_class._decode_special_floats(checkpoint.config)
        for section in (fields, fields.get("text_config") or {}):
            section.pop("quantization_config", None)
            section.pop("compression_config", None)
        try:
            config, kwargs = config_class.from_dict(fields, return_unused_kwargs=True, **kwargs)
        except Exception as error:  # its validators raise types of their own
            raise ValueError(f"config.json does not describe a {model_type} model: {error}") from error
    elif getattr(config, "quantization_config", None):
        raise ValueError("config must not have a quantization_config: the checkpoint's own is read")
    if dtype in (None, "auto"):
        on_disk = (_FLOATS.get(checkpoint.slice(key).get_dtype()) for key in checkpoint.keys if "embed" in key)
        dtype = config.dtype or first(checkpoint.text_config, "dtype") or next(filter(None, on_disk), torch.bfloat16)
    if generation := checkpoint.read_json("generation_config.json"):
        kwargs.setdefault("generation_config", transformers.GenerationConfig.from_dict(generation))
    named = getattr(transformers, (config.architectures or [""])[0], None)
    model_class = named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class, {**kwargs, "config": config, "dtype": dtype, "experts_implementation": NAME}


def _layer_bytes(layers: list[Layer], quantize: str | None) -> int:
    def size(layer: Layer) -> float:
        tensors = [layer.checkpoint.tensor(key) for key in layer.keys]
        return sum(t.nbytes if quantize is None else t.numel() * bytes_per_weight for t in tensors)

    if quantize is not None:  # this also refuses a wrong format before anything is loaded
        bytes_per_weight = quant.quantize(torch.ones(1, 128, 1024), quantize).nbytes / (128 * 1024)
    return math.ceil(statistics.median(map(size, layers))) if layers else 0


def _state_dict(checkpoint: Checkpoint, skipped: set[str]) -> dict[str, Any]:
    expanded = {}
    for stored in find_quantized_linears(checkpoint, skipped):
        expanded[f"{stored.name}.weight"] = _Expanded(stored)
        skipped |= {key for suffix, key in stored.keys.items() if suffix != "bias"}
    state = {key: checkpoint.slice(key) for key in checkpoint.keys if key not in skipped}
    checkpoint.release()
    return state | expanded


def _load_experts(model: Any, layers: list[Layer], quantize: str | None, key_mapping: dict[str, str] | None) -> None:
    shapes, modules = vars(model.hf_quantizer).pop("shapes"), find_experts(model)
    renamings = [step for step in get_model_conversion_mapping(model, key_mapping) if isinstance(step, WeightRenaming)]
    by_module = {}
    for layer in layers:
        key = f"{layer.prefix}.{'output_linear.weight' if 'output_linear' in layer.names else 'down_proj'}"
        name = rename_source_key(key, renamings, [], model.base_model_prefix, shapes)[0]
        by_module[name.removesuffix(".down_proj")] = layer
    for name, parameter in model.named_parameters():
        _check_shape(name, parameter.shape, shapes)  # with a quantizer, transformers takes any shape
    for name, module in logging.tqdm(modules.items(), desc="Packing experts"):
        if name not in by_module:
            raise ValueError(f"{model.name_or_path} has no tensors for {name}, under any names that moe_ops knows")
        _fill(module, name, by_module[name], quantize, model.config.dtype, shapes)
    model.is_quantized = False  # it forbids casts and training, and packed experts allow both


def _fill(
    module: Any, name: str, layer: Layer, quantize: str | None, dtype: torch.dtype, shapes: dict[str, Any]
) -> None:
    if not (module.is_concatenated or layer.is_fused):
        raise ValueError(f"{name} interleaves gate and up rows, but {layer.prefix} stores them apart")
    device = module.room.device
    del module.room
    w1, w2, *biases = layer.read(interleaved=not module.is_concatenated, needs_bias=module.has_bias, device=device)
    module.has_bias = any(bias is not None for bias in biases)
    for projection, weight, bias in zip(projections(module), (w1, w2), biases, strict=True):
        experts, rows, columns = weight.shape
        held = (experts, columns, rows) if module.is_transposed else (experts, rows, columns)
        _check_shape(f"{name}.{projection}", held, shapes)
        if isinstance(weight, Tensor) and quantize is not None:
            weight = quant.quantize(weight, quantize)
        elif isinstance(weight, Tensor):
            weight = nn.Parameter((weight.mT if module.is_transposed else weight).to(dtype))
        setattr(module, projection, weight)
        setattr(module, f"{projection}_bias", None if bias is None else nn.Parameter(bias.to(dtype), False))


def _check_shape(name: str, shape: Any, shapes: dict[str, Any]) -> None:
    if tuple(shape) != tuple(shapes.get(name, shape)):
        raise ValueError(f"going by config.json, {name} must have shape {list(shapes[name])}, but has {list(shape)}")
