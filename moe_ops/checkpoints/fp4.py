"""4-bit floats, two to a byte: gpt-oss's `mxfp4` method, and the tensors of other methods' MXFP4 and NVFP4."""

from typing import Any

import torch
from torch import Tensor

from ..contract import FLOATS, parse_format
from .linear import Codes, Linear, Stored, count_groups

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def read_gpt_oss(stored: Stored, settings: dict[str, Any]) -> Linear:
    return read_mxfp4(stored, "blocks", "scales")


def read_mxfp4(stored: Stored, values: str, *scales: str) -> Linear:
    codes, (rows, columns) = _read_codes(stored, values)
    scale = stored.get(*scales, shape=(rows, count_groups(columns, 32)), dtypes=(*EXPONENTS, *FLOATS))
    if scale.dtype in FLOATS:
        mantissa, exponent = scale.float().frexp()
        if not (mantissa == 0.5).all():
            raise stored.misfit(scales, "hold powers of two")
        scale = (exponent + 126).clamp(min=0).to(torch.uint8)
    return Linear(parse_format("mxfp4"), (rows, columns), codes, scale.view(torch.uint8))


def read_nvfp4(stored: Stored, values: str, global_scale: str, divides: bool) -> Linear:
    codes, (rows, columns) = _read_codes(stored, values)
    scale = stored.get("weight_scale", shape=(rows, count_groups(columns, 16)), dtypes=(torch.float8_e4m3fn,))
    factor: Tensor = stored.per_row(global_scale, rows=rows)
    return Linear(parse_format("nvfp4"), (rows, columns), codes, scale, None, 1 / factor if divides else factor)


def _read_codes(stored: Stored, suffix: str) -> tuple[Codes, tuple[int, int]]:
    shape = (None, None, 16) if suffix == "blocks" else (None, None)
    pairs = stored.get(suffix, shape=shape, dtypes=_PAIRS).view(torch.uint8).flatten(1)
    return Codes(pairs, 4), (len(pairs), 2 * pairs.shape[1])
