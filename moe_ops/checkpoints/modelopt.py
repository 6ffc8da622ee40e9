"""NVIDIA ModelOpt's FP8 and NVFP4."""

from fnmatch import fnmatchcase
from typing import Any

from . import fp8
from .files import first
from .fp4 import read_nvfp4
from .linear import Linear, Stored

_FP8 = {"FP8": (None, "static"), "FP8_PER_CHANNEL_PER_TOKEN": (None, "token"), "FP8_PB_WO": ((128, 128), "")}


def read(stored: Stored, settings: dict[str, Any]) -> Linear:
    if str(settings.get("quant_algo")).upper() == "MIXED_PRECISION":
        layers = first(settings, "quantized_layers", default={})
        names = (stored.name, *stored.aliases)
        exact = [name for name in names if name in layers]
        matches = exact or [key for key in layers if "*" in key and any(fnmatchcase(name, key) for name in names)]
        if not matches:
            raise stored.refusal("quantized_layers does not list it")
        settings = layers[matches[0]]
    algorithm = stored.choice("quant_algo", settings.get("quant_algo"), ("NVFP4", "W4A16_NVFP4", *_FP8))
    if algorithm in _FP8:
        return fp8.read_tensors(stored, *_FP8[algorithm])
    stored.choice("group_size", first(settings, "group_size", default=16), (16,))
    return read_nvfp4(stored, "weight", "weight_scale_2", divides=False)
