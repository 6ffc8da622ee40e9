"""Which reader takes a linear. The tensors say whether it is quantised, so the settings' skip lists are not needed."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ..contract import Format
from . import awq, compressed_tensors, fp4, fp8, gptq, modelopt
from .files import Checkpoint
from .linear import WORDS, Codes, Linear, Stored

READERS: dict[str, Callable[[Stored, dict[str, Any]], Linear]] = {
    "awq": awq.read,
    "gptq": gptq.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "modelopt": modelopt.read,
    "mxfp4": fp4.read_gpt_oss,
}

_SIGNS = {"qweight", "qzeros", "blocks", "weight_packed", "weight_scale", "weight_scale_inv", "weight_shape"}
# These describe activations, the KV cache or what the settings say already. Any other tensor that a reader leaves
# unused may change what the weights mean.
_HARMLESS = re.compile(r"(input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)|weight_(shape|zero_point)")


def check_method(checkpoint: Checkpoint) -> None:
    """Refuse an unknown method at once, before its tensors' names can be taken for damage. moe_ops is our own."""
    if checkpoint.method not in (*READERS, "moe_ops", ""):
        raise ValueError(
            f"in {checkpoint.settings_file}, quant_method is {checkpoint.method!r}, "
            f"and moe_ops reads {', '.join(READERS)}"
        )


def read_linear(stored: Stored, needs_bias: bool = False) -> Linear:
    if _is_quantized(stored):
        method = stored.choice("quant_method", stored.checkpoint.method or _infer_method(stored), READERS)
        try:
            linear = READERS[method](stored, stored.checkpoint.settings)
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise stored.refusal(f"a setting is missing or of the wrong kind ({error!r})") from error
    else:
        values = stored.get("weight", shape=(None, None))
        linear = Linear(Format("dense"), (len(values), values.shape[1]), Codes(values))
    bias = stored.get("bias", shape=linear.shape[:1]) if needs_bias or "bias" in stored.keys else None
    for suffix, key in stored.keys.items():
        if suffix not in stored.used and not _HARMLESS.fullmatch(suffix):
            raise ValueError(f"cannot read {stored.name}: {key} is no part of the {linear.format} layout")
    return linear._replace(bias=bias, name=stored.name)


def find_quantized_linears(checkpoint: Checkpoint, skipped: set[str]) -> Iterator[Stored]:
    """The quantised linears whose tensors are not among `skipped`."""
    for name, keys in checkpoint.modules.items():
        stored = Stored(checkpoint, name, keys)
        if skipped.isdisjoint(keys.values()) and (_SIGNS & keys.keys() or _is_quantized(stored)):
            yield stored


def _is_quantized(stored: Stored) -> bool:
    if "weight" in stored.keys:
        dtype = stored.checkpoint.slice(stored.keys["weight"]).get_dtype()
        return dtype not in ("BF16", "F16", "F32", "F64")
    return not _SIGNS.isdisjoint(stored.keys) or (bool(stored.aliases) and "scales" in stored.keys)


def _infer_method(stored: Stored) -> str:
    """The files that sit beside config.json often leave the method out."""
    checkpoint = stored.checkpoint
    if not checkpoint.settings:
        raise stored.refusal("there is no quantization_config, but its tensors are quantised")
    if "quant_algo" in checkpoint.settings:
        return "modelopt"
    if "config_groups" in checkpoint.settings:
        return "compressed-tensors"
    words, scales = stored.get("qweight", dtypes=WORDS), stored.get("scales")
    return "gptq" if words.shape[-1:] == scales.shape[-1:] else "awq"
