"""4-bit floats, two to a byte: gpt-oss's `mxfp4` method, and the tensors of other methods' MXFP4 and NVFP4."""

import torch

from ..contract import FLOATS, parse_format
from .linear import Codes, Linear, Stored, count_groups

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def read_gpt_oss(stored: Stored) -> Linear:
    return read_mxfp4(stored, "blocks", "scales")


def read_mxfp4(stored: Stored, values: str, *scales: str) -> Linear:
    codes = _read_codes(stored, values)
    rows, columns = codes.shape
    scale = stored.get(*scales, shape=(rows, count_groups(columns, 32)), dtypes=(*EXPONENTS, *FLOATS))
    if scale.dtype in FLOATS:
        mantissa, exponent = scale.float().frexp()
        stored.require(scales, mantissa == 0.5, "hold powers of two")
        scale = (exponent + 126).clamp(min=0).to(torch.uint8)
    return Linear(parse_format("mxfp4"), codes.shape, codes, scale.view(torch.uint8))


def read_nvfp4(stored: Stored, values: str, global_scale: str, divides: bool) -> Linear:
    codes = _read_codes(stored, values)
    rows, columns = codes.shape
    scale = stored.get("weight_scale", shape=(rows, count_groups(columns, 16)), dtypes=(torch.float8_e4m3fn,))
    factor = stored.per_row(global_scale, rows=rows)
    return Linear(parse_format("nvfp4"), codes.shape, codes, scale, None, 1 / factor if divides else factor)


def _read_codes(stored: Stored, suffix: str) -> Codes:
    codes = stored.codes(suffix, _PAIRS, 4, (None, None, 16) if suffix == "blocks" else (None, None))
    return codes._replace(words=[pairs.view(torch.uint8).flatten(1) for pairs in codes.words])
