"""The `fp8` method, and the FP8 tensors that compressed-tensors and ModelOpt store in the same way."""

from typing import Any

import torch

from ..contract import FLOATS, Format
from .fp4 import EXPONENTS, read_mxfp4
from .linear import Linear, Stored, as_factor, count_groups
from .settings import first

SETTINGS = (
    *("activation_scheme", "weight_block_size", "fmt", "scale_fmt", "expert_dtype", "store_dtype"),
    *("data_type", "packing_format", "extra_config"),  # AutoRound's
    *("format", "bits", "weight_scale_method", "weight_scale_semantics", "pack_dtype", "dynamic", "sym", "group_size"),
    *("quant_algo", "moe_quant_algo", "quantized_layers", "config_groups"),  # where some linears are ModelOpt's
)

# Despite its name, `weight_scale_inv` multiplies, unless weight_scale_semantics says otherwise.
_SCALES = ("weight_scale_inv", "weight_scale", "scale_inv", "scale", "qscale_weight")
_SCALE_DTYPES = (*FLOATS, *EXPONENTS)
_E4M3 = ("e4m3", "e4m3fn", "float8_e4m3fn", "fp8")


def read(stored: Stored) -> Linear:
    settings = stored.settings
    expert_dtype = settings.get("expert_dtype") or stored.checkpoint.text_config.get("expert_dtype")
    weight = stored.tensors.get("weight")
    if expert_dtype == "fp4" and weight is not None and weight.dtype != torch.float8_e4m3fn:
        return read_mxfp4(stored, "weight", *_SCALES)
    stored.setting("expert_dtype", ("fp8", "fp4"))
    stored.setting("store_dtype", _E4M3)
    stored.setting("fmt", _E4M3)
    stored.setting("format", _E4M3)
    stored.setting("bits", (8,))
    stored.setting("scale_fmt", ("float", "ue8m0"))
    stored.setting("weight_scale_method", ("tensor", "row", "block"))
    is_static = stored.setting("activation_scheme", ("dynamic", "static")) == "static"
    block = settings.get("weight_block_size")
    if block is None:  # writers differ on whether that means a scale for the whole matrix or 128x128
        rows = stored.codes("weight", (torch.float8_e4m3fn,)).shape[0]
        shape = [size for size in stored.views(*_SCALES, dtypes=_SCALE_DTYPES)[0].shape if size > 1]
        is_column = first(stored.tensors, *_SCALES).shape[:1] == (2,)
        is_plain = shape in ([], [rows]) or (stored.has_halves and shape == [2] and is_column)
        block = None if is_plain else (128, 128)
    linear = read_tensors(stored, block, "static" if is_static else "group" if block else "token")

    if "weight_scale_method" in settings and "weight_scale_semantics" not in settings:
        raise stored.refusal("weight_scale_semantics is missing, and GPTQModel's scales may multiply or divide")
    if linear.scale is not None and stored.setting("weight_scale_semantics", ("multiplier", "inverse")) == "inverse":
        stored.require(_SCALES, linear.scale != 0, "not be zero, since weight_scale_semantics makes it a divisor")
        return linear._replace(scale=1 / linear.scale)
    return linear


def read_tensors(stored: Stored, block: Any, activations: str) -> Linear:
    """`block` is the rows and columns that share a scale, or None for a scale per matrix or per row."""
    codes = stored.codes("weight", (torch.float8_e4m3fn,))
    rows, columns = codes.shape
    if block is None:
        format = Format("fp8")
        scale = stored.per_row(*_SCALES, rows=rows, dtypes=_SCALE_DTYPES)[..., None]
    else:
        if not isinstance(block, list | tuple) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
            raise stored.refusal(f"the block size must be two positive numbers, but is {block!r}")
        format = Format("fp8", block[1], block[0])
        scale = as_factor(stored.get(*_SCALES, dtypes=_SCALE_DTYPES))
        grid = [count_groups(rows, format.block_rows), count_groups(columns, format.group_size)]
        if [size for size in scale.shape[1:] if size > 1] != [size for size in grid if size > 1]:
            raise stored.misfit(_SCALES, f"have shape {grid}, but has {list(scale.shape[1:])}")
        scale = scale.reshape(-1, *grid).repeat_interleave(min(format.block_rows, rows), 1)[:, :rows]
    input_scale = stored.get("input_scale", "activation_scale").amax() if activations == "static" else None
    return Linear(format._replace(activations=activations), codes.shape, codes, scale, input_scale=input_scale)
