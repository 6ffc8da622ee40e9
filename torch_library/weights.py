"""One projection's weights, in any format: E experts of N rows by K inputs.

    W[e, n, perm[k]] = (code[e, n, k] - zp) * scale * global_scale[e, n]

`docs/formats.md` gives each format's tensors.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import FLOATS, check_optional, check_tensor
from .formats import Format, parse_format


class Weight(NamedTuple):
    values: Tensor  # [E, N, K], or 4-bit codes packed as [E, N, ceil(K / 32), 4]
    format: Format
    bias: Tensor | None = None  # [E, N]
    scale: Tensor | None = None  # [E, groups, N], or in block FP8 [E, row blocks, groups]
    zp: Tensor | None = None  # like scale; without it, 8 in int4 and 0 in int8
    global_scale: Tensor | None = None  # [E, N], in the 4-bit float formats
    perm: Tensor | None = None  # [E, parts, K]: the input that each stored column takes, for 1 or 2 blocks of rows
    input_scale: Tensor | None = None  # one value, the static scale of this projection's input

    def tensors(self) -> list[Tensor]:
        """The weight as an operator's `Tensor[]`, which leaves out the bias."""
        held = (getattr(self, field) for field in self.format.tensors)
        return [tensor for tensor in held if tensor is not None]


def bind_weight(name: str, tensors: Sequence[Tensor], format: str, bias: Tensor | None) -> Weight:
    """The inverse of `Weight.tensors`."""
    parsed, pick_fields = _list_layout(name, format, len(tensors), len(tensors) == 3 and tensors[2].dtype)
    return Weight._make(pick_fields((*tensors, parsed, bias, None)))


@functools.cache
def _list_layout(name: str, text: str, count: int, third: torch.dtype | bool) -> tuple[Format, Callable[[Any], Any]]:
    """The format, and a function from (*tensors, format, bias, None) to the fields of a `Weight`."""
    format = parse_format(text, f"{name}_format")
    if not 1 <= count <= len(format.tensors):
        raise ValueError(f"{name} must list {', '.join(format.tensors)} in format '{text}', but has {count} tensors")
    fields = list(format.tensors)
    if "perm" in fields and third == torch.int32:  # zero points are int8, so this weight has an order without them
        fields.remove("zp")
    sources = [*fields[:count], "format", "bias"]
    return format, itemgetter(*(sources.index(field) if field in sources else -1 for field in Weight._fields))


def check_weight(name: str, weight: Weight, shape: tuple[int | str, int | str, int], dtype: torch.dtype) -> None:
    """Check the arguments that start with `name` against a shape [E, N, K] and the activations' dtype."""
    format, device, columns = weight.format, weight.values.device, shape[2]
    if format.is_dense and weight.values.dtype not in FLOATS:
        raise ValueError(f"{name} is {weight.values.dtype}, so {name}_format must name its format")
    stored = (*shape[:2], (columns + 31) // 32, 4) if format.is_packed else shape
    check_tensor(name, weight.values, stored, (format.dtype or dtype,), device)
    experts, rows = weight.values.shape[:2]
    if experts == 0 or rows == 0 or columns == 0:
        raise ValueError(f"{name} must not be empty, but has shape {list(weight.values.shape)}")
    check_optional(f"{name}_bias", weight.bias, (experts, rows), FLOATS, device)

    input_scale_name = f"a{name[1:]}_scale" if name in ("w", "w1", "w2") else f"{name}_input_scale"
    for field in Weight._fields[3:]:
        if getattr(weight, field) is not None and field not in format.tensors:
            argument = input_scale_name if field == "input_scale" else f"{name}_{field}"
            raise ValueError(f"{argument} has no meaning when {name}_format is '{format}'")
    if format.is_dense:
        return

    groups = (columns + format.group_size - 1) // format.group_size if format.group_size else 1
    if format.block_rows:
        grid = (experts, (rows + format.block_rows - 1) // format.block_rows, groups)
    else:
        grid = (experts, groups, rows)
    scale_dtypes = format.encoding.group_scale_dtypes if format.group_size else (torch.float32,)
    check_tensor(f"{name}_scale", weight.scale, grid, scale_dtypes, device)
    check_optional(f"{name}_zp", weight.zp, grid, (torch.int8,), device)
    if "global_scale" in format.tensors:
        check_tensor(f"{name}_global_scale", weight.global_scale, (experts, rows), (torch.float32,), device)
    if "input_scale" in format.tensors:
        shape_of_one = (1,) * weight.input_scale.dim() if weight.input_scale is not None else ()
        check_tensor(input_scale_name, weight.input_scale, shape_of_one, (torch.float32,), device)
    if weight.perm is not None:
        check_tensor(f"{name}_perm", weight.perm, (experts, "parts", columns), (torch.int32,), device)
        if weight.perm.shape[1] not in (1, 2) or rows % weight.perm.shape[1]:
            raise ValueError(f"{name}_perm must have one order for all rows, or one for each half of them")
