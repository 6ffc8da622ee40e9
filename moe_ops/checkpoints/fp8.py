"""The `fp8` method, and the FP8 tensors that compressed-tensors and ModelOpt store in the same way."""

from typing import Any

import torch

from ..contract import FLOATS, Format
from .files import first
from .fp4 import EXPONENTS, read_mxfp4
from .linear import Codes, Linear, Stored, as_factor, count_groups

# Despite its name, `weight_scale_inv` multiplies.
_SCALES = ("weight_scale_inv", "weight_scale", "scale_inv", "scale", "qscale_weight")
_SCALE_DTYPES = (*FLOATS, *EXPONENTS)


def read(stored: Stored, settings: dict[str, Any]) -> Linear:
    is_fp4 = first({**stored.checkpoint.text_config, **settings}, "expert_dtype") == "fp4"
    if is_fp4 and "weight" in stored.keys and stored.checkpoint.slice(stored.keys["weight"]).get_dtype() != "F8_E4M3":
        return read_mxfp4(stored, "weight", *_SCALES)
    stored.choice("scale_fmt", first(settings, "scale_fmt", default="float"), ("float", "ue8m0"))
    scheme = first(settings, "activation_scheme", default="dynamic")
    is_static = stored.choice("activation_scheme", scheme, ("dynamic", "static")) == "static"
    block = settings.get("weight_block_size")
    if block is None:  # writers differ on whether that means a scale for the whole matrix or 128x128
        rows, scale = len(stored.get("weight", dtypes=(torch.float8_e4m3fn,))), _get_scale(stored)
        is_plain = scale.numel() == 1 or scale.shape in ((rows,), (rows, 1))
        block = None if is_plain or (stored.has_halves and scale.shape in ((2,), (2, 1))) else (128, 128)
    return read_tensors(stored, block, "static" if is_static else "group" if block else "token")


def read_tensors(stored: Stored, block: Any, activations: str) -> Linear:
    """`block` is the rows and columns that share a scale, or None for a scale per matrix or per row."""
    values = stored.get("weight", shape=(None, None), dtypes=(torch.float8_e4m3fn,))
    rows, columns = values.shape
    if block is None:
        format, scale = Format("fp8"), stored.per_row(*_SCALES, rows=rows, dtypes=_SCALE_DTYPES)[:, None]
    else:
        if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
            raise stored.refusal(f"the block size must be two positive numbers, but is {block!r}")
        format, scale = Format("fp8", block[1], block[0]), as_factor(_get_scale(stored))
        grid = [count_groups(rows, format.block_rows), count_groups(columns, format.group_size)]
        if [size for size in scale.shape if size > 1] != [size for size in grid if size > 1]:
            raise stored.misfit(_SCALES, f"have shape {grid}, but has {list(scale.shape)}")
        scale = scale.reshape(grid).repeat_interleave(format.block_rows, 0)[:rows]
    input_scale = stored.get("input_scale", "activation_scale").amax() if activations == "static" else None
    format = format._replace(activations=activations)
    return Linear(format, (rows, columns), Codes(values), scale, input_scale=input_scale)


def _get_scale(stored: Stored) -> torch.Tensor:
    return stored.get(*_SCALES, dtypes=_SCALE_DTYPES)
