"""NVIDIA ModelOpt's FP8 and NVFP4."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from . import fp8
from .fp4 import read_nvfp4
from .linear import Linear, Stored
from .settings import Settings, with_dynamic

SETTINGS = ("quant_algo", "group_size", "quantized_layers", "config_groups")  # the last repeats the first

_FP8 = {"FP8": (None, "static"), "FP8_PER_CHANNEL_PER_TOKEN": (None, "token"), "FP8_PB_WO": ((128, 128), "")}


def select(settings: Settings, names: Sequence[str]) -> Settings:
    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        return settings
    own = _listed(settings, names)
    return settings if own is None else {key: value for key, value in settings.items() if key != "group_size"} | own


def select_beside_fp8(settings: Settings, names: Sequence[str]) -> Settings:
    """ModelOpt can requantise the experts of an `fp8` checkpoint, which keeps its quant_method."""
    own = _listed(settings, names)
    is_expert = any("experts" in name.split(".") for name in names)
    if is_expert and settings.get("moe_quant_algo") and not settings.get("quantized_layers"):
        own = {"quant_algo": settings["moe_quant_algo"]}
    return with_dynamic(settings, names) if own is None else {"quant_method": "modelopt"} | own


def read(stored: Stored) -> Linear:
    algorithm = stored.settings.get("quant_algo")
    if str(algorithm).upper() == "MIXED_PRECISION":
        raise stored.refusal("quantized_layers does not list it")
    algorithm = stored.choice("quant_algo", algorithm, ("NVFP4", "W4A16_NVFP4", *_FP8))
    if algorithm in _FP8:
        return fp8.read_tensors(stored, *_FP8[algorithm])
    stored.setting("group_size", (16,))
    return read_nvfp4(stored, "weight", "weight_scale_2", divides=False)


def _listed(settings: Settings, names: Sequence[str]) -> Settings | None:
    layers = settings.get("quantized_layers", {})
    exact = [name for name in names if name in layers]
    matches = exact or [key for key in layers if "*" in key and any(fnmatchcase(name, key) for name in names)]
    return layers[matches[0]] if matches else None
