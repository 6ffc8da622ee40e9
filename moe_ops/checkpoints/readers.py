"""Which reader takes a linear. The tensors say whether it is quantised, so the settings' skip lists are not needed."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import FLOATS, Format
from . import auto_round, awq, compressed_tensors, fp4, fp8, gptq, modelopt
from .files import Checkpoint
from .linear import Entry, Linear, Stored
from .settings import Settings, with_dynamic


class Method(NamedTuple):
    read: Callable[[Stored], Linear]
    settings: Collection[str]  # those that it understands
    select: Callable[[Settings, Sequence[str]], Settings] = with_dynamic  # one linear's settings, from its names


METHODS = {
    "awq": Method(awq.read, awq.SETTINGS),
    "gptq": Method(gptq.read, gptq.SETTINGS),
    "auto-round": Method(auto_round.read, auto_round.SETTINGS, auto_round.select),
    "compressed-tensors": Method(compressed_tensors.read, compressed_tensors.SETTINGS, compressed_tensors.select),
    "fp8": Method(fp8.read, fp8.SETTINGS, modelopt.select_beside_fp8),
    "modelopt": Method(modelopt.read, modelopt.SETTINGS, modelopt.select),
    "mxfp4": Method(fp4.read_gpt_oss, ()),
}
_SPELLINGS = {
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "compressed_tensors": "compressed-tensors",
    "mxfp8": "fp8",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
OWN_METHOD = "moe_ops"

_SIGNS = {"qweight", "qzeros", "blocks", "weight_packed", "weight_scale", "weight_scale_inv", "weight_shape"}
# These describe activations, the KV cache or what other tensors say already. Any other tensor that a reader leaves
# unused may change what the weights mean.
_HARMLESS = re.compile(r"(input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)|[kv]_bias|weight_shape")
_MALFORMED = (AttributeError, KeyError, TypeError, re.error)
_UNPACKED = (*FLOATS, torch.int8, torch.uint8, torch.float8_e4m3fn)


def check_method(checkpoint: Checkpoint) -> None:
    """Refuse an unknown method at once, before its tensors' names can be taken for damage."""
    if checkpoint.method not in (*METHODS, *_SPELLINGS, OWN_METHOD, ""):
        raise ValueError(
            f"in {checkpoint.settings_file}, quant_method is {checkpoint.method!r}, "
            f"and moe_ops reads {', '.join(METHODS)}"
        )


def is_quantized(tensors: Mapping[str, Tensor]) -> bool:
    if "weight" in tensors:
        return tensors["weight"].dtype not in FLOATS
    return not _SIGNS.isdisjoint(tensors) or "scales" in tensors


def looks_quantized(checkpoint: Checkpoint, keys: Mapping[str, str]) -> bool:
    """For a module that may be anything."""
    if not _SIGNS.isdisjoint(keys):
        return True
    return "weight" in keys and checkpoint.slice(keys["weight"]).get_dtype() not in ("BF16", "F16", "F32", "F64", "I64")


def make_entry(checkpoint: Checkpoint, names: Sequence[str], keys: dict[str, str], tensors: dict[str, Tensor]) -> Entry:
    """`names` are those by which the settings may know the linear, with its name in the checkpoint first."""
    if not is_quantized(tensors):
        return Entry(names[0], keys, tensors, {})
    try:
        method = _SPELLINGS.get(checkpoint.method, checkpoint.method) or _infer_method(checkpoint.settings, tensors)
        if method not in METHODS:
            raise ValueError(
                f"cannot read {names[0]}: its tensors are quantised, "
                f"but {checkpoint.settings_file} has no quantization_config that says how"
            )
        spellings = [*names, *(name[6:] if name.startswith("model.") else f"model.{name}" for name in names)]
        settings = METHODS[method].select(checkpoint.settings | {"quant_method": method}, spellings)
    except _MALFORMED as error:
        raise _malformed(checkpoint, names[0], error) from error
    return Entry(names[0], keys, tensors, settings)


def read_linear(stored: Stored, needs_bias: bool = False) -> Linear:
    if stored.settings:
        method = METHODS[stored.choice("quant_method", stored.settings["quant_method"], METHODS)]
        try:
            linear = _read_quantized(stored, method)
        except _MALFORMED as error:
            raise _malformed(stored.checkpoint, stored.name, error) from error
    else:
        codes = stored.codes("weight", FLOATS)
        linear = Linear(Format("dense"), codes.shape, codes)
    bias = stored.get("bias", shape=linear.shape[:1]) if needs_bias or "bias" in stored.keys else None
    for suffix, key in stored.keys.items():
        if suffix not in stored.used and not _HARMLESS.fullmatch(suffix):
            raise ValueError(f"cannot read {stored.name}: {key} is no part of the {linear.format} layout")
    return linear._replace(bias=bias, name=stored.name)


def _read_quantized(stored: Stored, method: Method) -> Linear:
    settings = stored.settings
    linear = method.read(stored)
    stored.check_known(settings, method.settings)
    if "weight_zero_point" in stored.keys.keys() - stored.used:
        zeros = stored.get("weight_zero_point", dtypes=_UNPACKED).float()
        stored.require("weight_zero_point", zeros == 0, f"hold only zeros, since this {linear.format} is symmetric")
    return linear


def _malformed(checkpoint: Checkpoint, name: str, error: Exception) -> ValueError:
    return ValueError(
        f"cannot read {name}: in {checkpoint.settings_file}, a setting is missing or of the wrong kind ({error!r})"
    )


def _infer_method(settings: Settings, tensors: Mapping[str, Tensor]) -> str | None:
    """The files that sit beside config.json often leave the method out."""
    if "quant_algo" in settings:
        return "modelopt"
    if "config_groups" in settings:
        return "compressed-tensors"
    if not settings or "qweight" not in tensors or "scales" not in tensors:
        return "gptq" if settings and not _SIGNS.isdisjoint(tensors) else None  # whose reader names what is missing
    return "gptq" if tensors["qweight"].shape[-1:] == tensors["scales"].shape[-1:] else "awq"
