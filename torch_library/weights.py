"""One projection's weights, in any format: E experts of N rows by K inputs.

    W[e, n, perm[k]] = (code[e, n, k] - zp) * scale * global_scale[e, n]

`docs/formats.md` gives each format's tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .checks import FLOATS, check_optional, check_tensor
from .formats import Format

_FP8 = torch.float8_e4m3fn
_VALUE_DTYPES = {"int4": torch.int32, "mxfp4": torch.int32, "nvfp4": torch.int32, "int8": torch.int8, "fp8": _FP8}
_GROUP_SCALE_DTYPES = {"int4": FLOATS[:3], "int8": FLOATS[:3], "mxfp4": (torch.uint8,), "nvfp4": (_FP8,)}


class Weight(NamedTuple):
    values: Tensor  # [E, N, K], or 4-bit codes packed as [E, N, ceil(K / 32), 4]
    format: Format
    bias: Tensor | None = None  # [E, N]
    scale: Tensor | None = None  # [E, groups, N], or in block FP8 [E, row blocks, groups]
    zp: Tensor | None = None  # like scale; without it, 8 in int4 and 0 in int8
    global_scale: Tensor | None = None  # [E, N], in the 4-bit float formats
    perm: Tensor | None = None  # [E, parts, K]: the input that each stored column takes, for 1 or 2 blocks of rows
    input_scale: Tensor | None = None  # one value, the static scale of this projection's input


def check_weight(name: str, weight: Weight, shape: tuple[int | str, int | str, int], dtype: torch.dtype) -> None:
    """Check the arguments that start with `name` against a shape [E, N, K] and the activations' dtype."""
    format, device, columns = weight.format, weight.values.device, shape[2]
    if format.kind == "dense" and weight.values.dtype not in FLOATS:
        raise ValueError(f"{name} is {weight.values.dtype}, so {name}_format must name its format")
    stored = (*shape[:2], (columns + 31) // 32, 4) if format.is_packed else shape
    check_tensor(name, weight.values, stored, (_VALUE_DTYPES.get(format.kind, dtype),), device)
    experts, rows = weight.values.shape[:2]
    if experts == 0 or rows == 0 or columns == 0:
        raise ValueError(f"{name} must not be empty, but has shape {list(weight.values.shape)}")
    check_optional(f"{name}_bias", weight.bias, (experts, rows), FLOATS, device)

    is_integer, is_fp4 = format.kind in ("int4", "int8"), format.kind in ("mxfp4", "nvfp4")
    input_scale_name = f"a{name[1:]}_scale"
    for argument, tensor, is_used in (
        (f"{name}_scale", weight.scale, format.kind != "dense"),
        (f"{name}_zp", weight.zp, is_integer and not format.activations),
        (f"{name}_perm", weight.perm, is_integer and not format.activations),
        (f"{name}_global_scale", weight.global_scale, is_fp4),
        (input_scale_name, weight.input_scale, format.activations == "static"),
    ):
        if tensor is not None and not is_used:
            raise ValueError(f"{argument} has no meaning when {name}_format is '{format}'")
    if format.kind == "dense":
        return

    groups = (columns + format.group_size - 1) // format.group_size if format.group_size else 1
    if format.block_rows:
        grid = (experts, (rows + format.block_rows - 1) // format.block_rows, groups)
    else:
        grid = (experts, groups, rows)
    scale_dtypes = _GROUP_SCALE_DTYPES.get(format.kind) if format.group_size else None
    check_tensor(f"{name}_scale", weight.scale, grid, scale_dtypes or (torch.float32,), device)
    check_optional(f"{name}_zp", weight.zp, grid, (torch.int8,), device)
    if is_fp4:
        check_tensor(f"{name}_global_scale", weight.global_scale, (experts, rows), (torch.float32,), device)
    if format.activations == "static":
        shape_of_one = (1,) * weight.input_scale.dim() if weight.input_scale is not None else ()
        check_tensor(input_scale_name, weight.input_scale, shape_of_one, (torch.float32,), device)
    if weight.perm is not None:
        check_tensor(f"{name}_perm", weight.perm, (experts, "parts", columns), (torch.int32,), device)
        if weight.perm.shape[1] not in (1, 2) or rows % weight.perm.shape[1]:
            raise ValueError(f"{name}_perm must have one order for all rows, or one for each half of them")
